// Hiding against meaning kept, for each setting that the search tried.

const MEANINGS = { precision: "Precision", transfer: "Transfer", neighbours: "Neighbours kept" };
const CHART = { width: 280, height: 210, left: 46, right: 272, top: 10, bottom: 172 };

const trialsOf = (domain) =>
  domain.tried
    .map(([alpha, others, step, chosen, auc, precision, transfer, neighbours]) => {
      return { alpha, others, step, chosen, auc, precision, transfer, neighbours };
    })
    .sort((a, b) => (a.alpha ?? Number.MAX_VALUE) - (b.alpha ?? Number.MAX_VALUE));
const alphaName = (alpha) => (alpha === null ? "start alone" : `α ${alpha}`);

function drawAlphas() {
  const shown = featured(8, (one) => one.tried?.length);
  if (!shown.length) return note("No search was made for this domain.");
  const keys = Object.keys(MEANINGS);
  const scored = (domain) => keys.find((key) => trialsOf(domain).some((one) => one[key] !== null)) ?? keys.at(-1);
  const options = ["By labels, where there are any", ...Object.values(MEANINGS)];
  const choice = select("Meaning kept", options, keys.indexOf(state.meaning) + 1, (place) =>
    update({ meaning: keys[place - 1] ?? null }, "alpha"),
  );
  const charts = shown.map((one) => {
    const caption = element("figcaption", {}, domainLink(one), " ", badge(one.verdict));
    return element("figure", {}, caption, chart(trialsOf(one), state.meaning ?? scored(one)));
  });
  return [
    element("div", { class: "controls" }, element("label", {}, "Meaning kept: ", choice), tally()),
    element("div", { class: "multiples" }, charts),
    state.domain ? trialTable(trialsOf(state.domain)) : pickMore(shown),
  ];
}

function tally() {
  const counts = new Map();
  for (const { alpha } of sources) counts.set(alpha, (counts.get(alpha) ?? 0) + 1);
  const commonest = [...counts].sort((a, b) => b[1] - a[1]).slice(0, 5);
  const words = commonest.map(([alpha, count]) => `${alphaName(alpha)} for ${whole(count)}`);
  return element("span", { class: "was" }, `Chosen: ${words.join(", ")}`);
}

const pickMore = (shown) =>
  shown.length < sources.length && note("These are the worst and the largest. Choose any other at the top of the page.");

function trialTable(trials) {
  const rows = trials.map((one) => ({
    chosen: one.chosen,
    cells: [
      [alphaName(one.alpha), one.others, one.chosen && "chosen"].filter(Boolean).join(", "),
      whole(one.step),
      ...[one.auc, one.precision, one.transfer, one.neighbours].map(fixed),
    ],
  }));
  return table(["Setting", "Scored at step", "Non-linear AUC", ...Object.values(MEANINGS)], rows);
}

function chart(all, meaning) {
  const trials = all.filter((one) => one.auc !== null && one[meaning] !== null);
  if (!trials.length) return note("Too few rows or labels to score the settings on.");
  const { width, height, left, right, top, bottom } = CHART;
  const values = trials.map((one) => one[meaning]);
  // In tenths, and at least two of them, so that noise does not look like a difference.
  const high = Math.min(10, Math.max(2, Math.ceil(10 * Math.max(...values) + 0.2)));
  const low = Math.max(0, Math.min(high - 2, Math.floor(10 * Math.min(...values) - 0.2)));
  const first = Math.min(0.47, ...trials.map((one) => one.auc - 0.03));
  const x = (auc) => left + ((right - left) * (auc - first)) / (1.03 - first);
  const y = (value) => bottom - ((bottom - top) * (10 * value - low)) / (high - low);
  const text = (x, y, anchor, words, more = {}) => shape("text", { x, y, "text-anchor": anchor, ...more }, words);
  const across = [0.5, 0.6, 0.7, 0.8, 0.9, 1].map((auc) => [
    shape("line", { x1: x(auc), x2: x(auc), y1: top, y2: bottom }),
    text(x(auc), bottom + 15, "middle", auc.toFixed(1)),
  ]);
  const up = [low / 10, (low + high) / 20, high / 10].map((value) => [
    shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    text(left - 5, y(value) + 4, "end", fixed(value)),
  ]);
  const spots = trials.map((one) => ({ ...one, cx: x(one.auc), cy: y(one[meaning]) }));
  const path = !spots.some((one) => one.others) && shape("polyline", { points: spots.map((one) => [one.cx, one.cy]) });
  const dots = spots.toSorted((a, b) => a.chosen - b.chosen).map(({ cx, cy, chosen, ...one }) => {
    const words = `${alphaName(one.alpha)} ${one.others}: AUC ${fixed(one.auc)}, ${meaning} ${fixed(one[meaning])}`;
    return [
      chosen && shape("circle", { cx, cy, r: 7.5, class: "ring" }),
      shape("circle", { cx, cy, r: 4, class: chosen && "chosen" }, shape("title", {}, words)),
    ];
  });
  const names = spotNames(spots).map(({ x, y, words, chosen }) =>
    text(x, y, "middle", words, { class: chosen && "chosen" }),
  );
  return shape(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Hiding against ${meaning}` },
    across,
    up,
    text((left + right) / 2, height - 6, "middle", "Domain AUC, non-linear probe"),
    text(-(top + bottom) / 2, 10, "middle", MEANINGS[meaning], { transform: "rotate(-90)" }),
    path,
    dots,
    names,
  );
}

/** Each name goes to the first free place beside its spot, the chosen one's first. With none free it is left out. */
function spotNames(spots) {
  const taken = spots.map((one) => ({ x: one.cx, y: one.cy + 4, half: 5 }));
  for (const spot of spots.toSorted((a, b) => b.chosen - a.chosen)) {
    const words = alphaName(spot.alpha) + (spot.chosen ? ", chosen" : "");
    const half = (spot.chosen ? 3.3 : 2.9) * words.length;
    const beside = [[0, -11], [0, 19], [half + 10, 4], [-half - 10, 4], [half, -11], [-half, 19], [0, 31], [0, -23]];
    const free = beside
      .map(([dx, dy]) => ({ x: Math.max(CHART.left + half, Math.min(CHART.width - half, spot.cx + dx)), y: spot.cy + dy }))
      .filter(({ y }) => y > 9 && y < CHART.bottom + 3)
      .find(({ x, y }) => taken.every((one) => Math.abs(one.x - x) > one.half + half || Math.abs(one.y - y) > 11));
    if (free) taken.push({ ...free, half, words, chosen: spot.chosen });
  }
  return taken.slice(spots.length);
}
