// Draws scatter plots of rows on their principal components: before and after alignment, and over training.

/** How many colours in page.css stay distinct under colour blindness. Further series are drawn as triangles. */
const COLOURS = 7;
/** The most grey points, and the most coloured ones, in a small plot. More would be slower to draw. */
const SMALL_POINTS = 2500;

/** Lists every plotted row, with the domains interleaved so that none hides the others. */
const points = domains
  .filter((domain) => domain.points)
  .flatMap((domain) => {
    const count = domain.points[0].length / 2;
    return Array.from({ length: count }, (_, row) => ({ domain, row, turn: (row + 0.5) / count }));
  })
  .sort((a, b) => a.turn - b.turn);

const labelOf = (point) => point.domain.labels[state.column]?.[point.row] ?? null;
const isShown = (point) => !state.domain || point.domain === state.domain || point.domain === target;
const marks = (seriesOf) =>
  points.map((point, at) => ({ point, at, series: isShown(point) ? seriesOf(point) : undefined }));

/** Returns a colouring: its name, its legend, and each point's series, which is undefined for a grey point. */
function byDomain() {
  const drawn = domains.filter((domain) => domain.points);
  const named = drawn.length <= COLOURS ? drawn : [target, ...featured(COLOURS - 1, (domain) => domain.points)];
  const series = new Map(named.filter((domain) => domain?.points).map((domain, index) => [domain, index]));
  const entries = [...series].map(([domain, index]) =>
    legendEntry(index, shortName(domain) + (domain === target ? " (target)" : ""), domain === state.domain, () =>
      choose(domain === state.domain ? null : domain),
    ),
  );
  return {
    name: "domain",
    marks: marks((point) => series.get(point.domain)),
    legend: legend(entries, drawn.length > series.size && `${integer(drawn.length - series.size)} others`),
  };
}

/** Returns the colouring by label. If there are too many labels to tell apart, only the commonest get a colour. */
function byLabel() {
  const counts = new Map();
  for (const point of points) counts.set(labelOf(point), (counts.get(labelOf(point)) ?? 0) + 1);
  const unlabelled = counts.delete(null);
  const commonest = [...counts].sort((a, b) => b[1] - a[1]).slice(0, counts.size <= 2 * COLOURS ? undefined : COLOURS);
  const series = new Map(commonest.map(([label], index) => [label, index]));
  const entries = [...series].map(([label, index]) =>
    legendEntry(index, label, label === state.label, () =>
      update({ label: label === state.label ? null : label }, "pictures", "training"),
    ),
  );
  const rest = [counts.size > series.size && `${integer(counts.size - series.size)} others`, unlabelled && "no label"];
  return {
    name: data.columns[state.column],
    marks: marks((point) => ([null, labelOf(point)].includes(state.label) ? series.get(labelOf(point)) : undefined)),
    legend: legend(entries, rest.filter(Boolean).join(", or ")),
  };
}

const legend = (entries, rest) =>
  element("div", { class: "legend" }, entries, rest ? element("span", { class: "was" }, swatch(), rest) : null);
const legendEntry = (series, text, pressed, click) =>
  element("button", { "aria-pressed": String(pressed), title: text, click }, swatch(series), element("bdi", {}, text));
const seriesColour = (series) => colour(series === undefined ? "faint" : `series-${series}`);

function swatch(series) {
  const canvas = element("canvas", { width: 24, height: 24 });
  const context = canvas.getContext("2d");
  context.fillStyle = seriesColour(series);
  mark(context, series, 12, 13, 8);
  return canvas;
}

function mark(context, series, x, y, radius) {
  context.beginPath();
  if (series >= COLOURS) {
    context.moveTo(x, y - 1.5 * radius);
    context.lineTo(x + 1.4 * radius, y + radius);
    context.lineTo(x - 1.4 * radius, y + radius);
  } else {
    context.arc(x, y, radius, 0, 2 * Math.PI);
  }
  context.fill();
}

/** Holds, for each frame, all points' x and all points' y, as shares of the plot's side. Both axes have one scale. */
const positions = (data.frames ?? []).map((_, frame) => {
  const axes = [0, 1].map((axis) => points.map(({ domain, row }) => domain.points[frame][2 * row + axis]));
  const ranges = axes.map((values) => [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), 0)));
  const span = 1.1 * Math.max(1, ...ranges.map(([low, high]) => high - low));
  return ranges.map(([low, high], axis) => axes[axis].map((value) => 0.5 + (value - (low + high) / 2) / span));
});

/** Returns a canvas with one frame's points. The coloured points are drawn over the grey ones. */
function scatter(frame, name, colouring, small) {
  const size = small ? 340 : 600;
  const label = `${name}, coloured by ${colouring.name}`;
  const canvas = element("canvas", { class: "scatter", width: size, height: size, role: "img", "aria-label": label });
  const context = canvas.getContext("2d");
  const [xs, ys] = positions[frame];
  const colours = new Map([undefined, ...Array(2 * COLOURS).keys()].map((series) => [series, seriesColour(series)]));
  const [grey, coloured] = [true, false].map((wanted) => {
    const layer = colouring.marks.filter((entry) => (entry.series === undefined) === wanted);
    const stride = small ? Math.ceil(layer.length / SMALL_POINTS) : 1;
    return layer.filter((_, index) => index % stride === 0);
  });
  const radius = (coloured.length > 3000 ? 2.4 : 3.8) * (small ? 0.7 : 1);
  for (const { point, at, series } of [...grey, ...coloured]) {
    // A chosen domain with few points would be lost among the others, so its points are larger and opaque.
    const stressed = series !== undefined && point.domain === state.domain && point.domain.points[0].length < 200;
    let [opacity, growth] = [0.8, 1];
    if (series === undefined) [opacity, growth] = [0.45, 0.7];
    if (stressed) [opacity, growth] = [1, 1.5];
    context.globalAlpha = opacity;
    context.fillStyle = colours.get(series);
    mark(context, series, xs[at] * size, ys[at] * size, radius * growth);
  }
  return explorable(canvas, (x, y) => {
    let [nearest, nearestDistance] = [null, 0.03];
    for (const [at, point] of points.entries()) {
      const distance = Math.hypot(xs[at] - x, ys[at] - y);
      if (distance < nearestDistance) [nearest, nearestDistance] = [point, distance];
    }
    const words = nearest && [nearest.domain.name, labelOf(nearest)].filter((word) => word !== null);
    return nearest && { text: words.join(" · "), domain: nearest.domain };
  });
}

const colourings = () => (data.columns.length ? [byDomain(), byLabel()] : [byDomain()]);

function drawPictures() {
  const picked = (column) => update({ column, label: null }, "pictures", "training", "neighbours");
  const halves = colourings().map((colouring, index) => {
    const choice = index && data.columns.length > 1 ? select("Label", data.columns, state.column, picked) : null;
    const ends = [[0, "Raw"], [data.frames.length - 1, "Aligned"]].map(([frame, name]) => {
      const share = ` · ${percent(data.frames[frame].variance)} of variance`;
      const caption = element("figcaption", {}, element("b", {}, name), share);
      return element("figure", {}, caption, scatter(frame, name, colouring, false));
    });
    const title = element("h3", { class: "by" }, "Coloured by ", choice ?? colouring.name);
    return element("div", {}, title, element("div", { class: "pair" }, ends), colouring.legend);
  });
  const unlabelled = note("No column is kept, so there are no labels to colour by.");
  return element("div", { class: "halves" }, halves, halves.length < 2 && unlabelled);
}

function drawTraining() {
  const lengths = new Set(sources.map((domain) => domain.steps).filter(Boolean));
  const [steps] = lengths;
  const during = data.snapshots.map((share) =>
    lengths.size === 1 ? `Step ${integer(Math.floor(share * steps))}` : `${100 * share}% trained`,
  );
  const both = colourings();
  const frames = ["Raw", "Start", ...during, "Aligned"].map((name, frame) =>
    element(
      "figure",
      {},
      element("figcaption", {}, element("b", {}, name), ` · ${percent(data.frames[frame].at_home)}`),
      both.map((colouring) => scatter(frame, name, colouring, true)),
    ),
  );
  const words = [
    "The percentage is how many of a row's 10 nearest come from its own domain, among all the drawn rows and in all ",
    `dimensions. With the domains fully mixed it would be ${percent(data.mixed)}.`,
  ];
  return [element("div", { class: "film" }, frames), both.map((colouring) => colouring.legend), note(words)];
}
