// Draws each section, and draws it again when the reader chooses something.

const DRAWERS = {
  tiles: drawTiles,
  pictures: drawPictures,
  training: drawTraining,
  curves: drawCurves,
  means: drawMeans,
  domains: drawDomains,
  alpha: drawAlphas,
  baselines: drawBaselines,
  neighbours: drawNeighbours,
};
const chooser = document.getElementById("chosen");
const byName = sources.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));

/** Changes the state, and draws the named sections, or all of them. One that fails says so in its place. */
function update(changes, ...names) {
  Object.assign(state, changes);
  for (const mount of document.querySelectorAll("[data-draws]")) {
    if (names.length && !names.includes(mount.dataset.draws)) continue;
    try {
      keepingFocus(mount, () => mount.replaceChildren(element("div", {}, DRAWERS[mount.dataset.draws]())));
    } catch (error) {
      mount.replaceChildren(element("p", {}, badge("failed"), `This part could not be drawn: ${error}`));
      reportError(error);
    }
  }
}

/** Narrows the page to the source with this name. Any other name, or null, shows all domains. */
function show(name) {
  const domain = byName.find((source) => source.name === name) ?? null;
  chooser.selectedIndex = byName.indexOf(domain) + 1;
  update({ domain });
}

/** Shows one domain, as a step that the browser's Back button undoes. The target, like null, stands for all domains. */
function choose(domain) {
  const name = domain && domain !== target ? domain.name : null;
  if (name === (state.domain?.name ?? null)) return;
  history.pushState({ name }, "");
  show(name);
}

/** Shows the domain of the present step in the browser's history. A link to a section begins a step without one. */
function followHistory() {
  const step = history.state ?? { name: state.domain?.name ?? null };
  history.replaceState(step, "");
  show(step.name);
}

fill(chooser, { change: () => choose(byName[chooser.selectedIndex - 1] ?? null) }, [
  element("option", {}, "All domains"),
  byName.map((domain) => element("option", { value: domain.name, title: domain.name }, shortName(domain))),
]);
chooser.hidden = false;

for (const link of document.querySelectorAll("[data-domain]")) {
  link.addEventListener("click", () => {
    choose(domains.find((domain) => domain.name === JSON.parse(link.dataset.domain)));
    const tiles = document.querySelector("[data-draws=tiles]");
    tiles.scrollIntoView();
    focusOn(tiles);
  });
}
// Paper cannot be scrolled or clicked, so it gets every domain.
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details")) details.open = true;
  update({ rows: domains.length });
});
addEventListener("popstate", followHistory);
matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", () => update({}));
followHistory();
