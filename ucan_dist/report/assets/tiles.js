// Draws the four headline figures: those of the chosen domain, or their means over all sources.

const TILES = {
  precision: "Neighbours with the same label",
  transfer: "Label transfer, AUC",
  linear_auc: "Domain found by a linear probe",
  nonlinear_auc: "By a non-linear probe",
};

function drawTiles() {
  const chosen = state.domain;
  const tiles = Object.entries(TILES).flatMap(([figure, title]) => {
    // Both means are over the same sources, so that they can be compared.
    const measured = (chosen ? [chosen] : sources).filter(({ after }) => figureOf(after, figure) !== null);
    const withRaw = measured.filter(({ before }) => figureOf(before, figure) !== null);
    return measured.length ? [tile(title, figure, withRaw.length ? withRaw : measured)] : [];
  });
  if (!chosen) return tiles.length ? [element("h3", {}, "Raw → aligned, over all sources"), tileRow(tiles)] : [];
  const gain = chosen.gain && [badge(chosen.gain[0]), `Its gain over the raw vectors is ${chosen.gain[2]}.`];
  const name = element("bdi", { class: "name" }, chosen.name);
  return [element("p", {}, name, " ", badge(chosen.verdict), chosen.reason, " ", gain), tileRow(tiles)];
}

const tileRow = (tiles) => element("div", { class: "tiles" }, tiles);

function tile(title, figure, measured) {
  const mean = (side, name) => meanOf(measured.map((domain) => figureOf(domain[side], name)));
  let yardstick = "AUC; 0.50 is hidden";
  if (figure === "precision") yardstick = `${fixed(mean("after", "chance"))} by chance`;
  if (figure === "transfer") yardstick = "0.50 by chance";
  const before = element("span", {}, `${fixed(mean("before", figure))} → `);
  return element(
    "div",
    {},
    element("h3", {}, title),
    element("p", { class: "figure" }, before, fixed(mean("after", figure))),
    note(yardstick, !state.domain && `; mean of ${integer(measured.length)}`),
  );
}
