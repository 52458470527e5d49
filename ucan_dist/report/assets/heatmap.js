// Draws heatmaps of each domain's mean along each dimension, raw and aligned.

function drawMeans() {
  const rows = domains.filter((domain) => domain.means);
  const sizes = Int32Array.from(rows.flatMap((domain) => domain.means.flat()), Math.abs).sort();
  // The colour scale ends at the 99th percentile, so that a few extreme cells do not wash out the rest.
  const scaleEnd = Math.max(1, sizes[Math.floor(0.99 * sizes.length)]);
  const names = rows.map((domain) => {
    const label = { title: domain.name, "aria-label": domain.name };
    const attributes = { class: domain === state.domain && "chosen", ...label, click: () => choose(domain) };
    return element("button", attributes, shortName(domain));
  });
  const maps = ["Raw", "Aligned"].map((name, side) => heatmap(rows, name, side, scaleEnd));
  const body = element("div", { class: "heat rows" }, element("div", {}, names), maps);
  const chosen = names[rows.indexOf(state.domain)];
  if (chosen) requestAnimationFrame(() => (body.scrollTop = chosen.offsetTop - body.clientHeight / 2));
  const titles = ["", "Raw", "Aligned"].map((name) => element("figcaption", {}, element("b", {}, name)));
  const scale = [`−${fixed(scaleEnd / 100)}`, element("span", { class: "ramp" }), `+${fixed(scaleEnd / 100)}`];
  const scrolls = rows.length > 22 ? ` Scroll for all ${integer(rows.length)} domains, the worst first.` : "";
  const words = `1 is the size of a typical coordinate.${scrolls}`;
  return [
    element("div", { class: "heat" }, titles),
    body,
    element("div", { class: "controls was" }, scale, element("span", {}, words)),
  ];
}

/** Draws one pixel for each cell, which the style sheet stretches. `side` is 0 for raw and 1 for aligned. */
function heatmap(rows, name, side, scaleEnd) {
  const [width, height] = [data.dimensions.length, rows.length];
  const canvas = element("canvas", { width, height, role: "img", "aria-label": `${name} domain means` });
  const [low, middle, high] = ["series-0", "panel", "series-5"].map((variable) =>
    colour(variable).match(/\w\w/g).map((pair) => parseInt(pair, 16)),
  );
  const image = new ImageData(width, height);
  rows.flatMap((domain) => domain.means[side]).forEach((value, cell) => {
    const [end, share] = [value < 0 ? low : high, Math.min(1, Math.abs(value) / scaleEnd)];
    image.data.set([...middle.map((from, channel) => from + share * (end[channel] - from)), 255], 4 * cell);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return explorable(canvas, (x, y) => {
    const [domain, column] = [rows[Math.floor(y * height)], Math.floor(x * width)];
    const value = domain?.means[side][column];
    if (value === undefined) return null;
    return { text: `${domain.name} · dimension ${data.dimensions[column]} · ${fixed(value / 100)}`, domain };
  });
}
