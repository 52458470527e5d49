// Holds the page's data and state, and the helpers that build elements. Text only ever enters the page as a text node.
// `data` comes from ucan_dist/report/script_data.py.

const data = JSON.parse(document.getElementById("data").textContent);
const { domains } = data;
const target = domains.find((domain) => domain.verdict === "target");
const sources = domains.filter((domain) => domain !== target);
/** What the reader has chosen: a domain, a label column, a label, and the domain table's search, order and length. */
const state = { domain: null, column: 0, label: null, query: "", sort: null, rows: 20 };

/** Writes control characters, and those that change the direction of text, as escapes. */
const printable = (text) =>
  String(text).replace(
    /[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu,
    (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
const fixed = (value) => (value == null ? "–" : value.toFixed(2));
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const integer = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;
/** Returns one figure, by its name, from the list in which a domain's figures are sent. */
const figureOf = (figures, name) => figures[data.figures.indexOf(name)];
/** Returns the mean, or null if there are no values or one of them is missing. */
const meanOf = (values) =>
  !values.length || values.includes(null) ? null : values.reduce((sum, value) => sum + value) / values.length;
/** Returns the name for a place that has room for one short line. */
const shortName = (domain) => domain.short ?? domain.name;
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/**
 * Gives a node its attributes and children, and returns it. An attribute that is a function listens to the event of
 * its name. Attributes and children that are false or null are left out.
 */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) {
    if (child != null && child !== false) node.append(child instanceof Node ? child : printable(child));
  }
  return node;
}

const element = (name, attributes = {}, ...children) => fill(document.createElement(name), attributes, children);
const shape = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const note = (...children) => element("p", { class: "note" }, ...children);
const badge = (verdict) => element("span", { class: `badge ${verdict}` }, verdict);
const domainLink = (domain) =>
  element("button", { class: "domain", title: domain.name, click: () => choose(domain) }, domain.name);

/** Returns a drop-down menu that calls `picked` with the index of the reader's choice. */
function select(label, options, chosen, picked) {
  const choices = options.map((text, index) => element("option", { selected: index === chosen }, text));
  return element("select", { "aria-label": label, change: (event) => picked(event.target.selectedIndex) }, choices);
}

/** Returns a table. Each row is `{cells, chosen}`. Columns from `right` on are aligned to the right. */
function table(header, rows, right = 1) {
  const line = (kind, cells, chosen) =>
    element(
      "tr",
      { class: chosen && "chosen" },
      cells.map((cell, index) => element(kind, { class: index >= right && "right" }, cell)),
    );
  const body = element("tbody", {}, rows.map((row) => line("td", row.cells, row.chosen)));
  return element("div", { class: "scroll" }, element("table", {}, element("thead", {}, line("th", header)), body));
}

/**
 * Calls `redraw`, which replaces what is inside `container`, and then gives the keyboard's focus back to the control
 * that had it. If that control is gone, the container takes the focus, so that the reader keeps their place.
 */
function keepingFocus(container, redraw) {
  const focused = document.activeElement;
  const identity = (node) => `${node.parentNode?.localName} ${node.getAttribute("aria-label") ?? node.textContent}`;
  const alike = () =>
    [...container.querySelectorAll(focused.localName)].filter((node) => identity(node) === identity(focused));
  const hadFocus = container.contains(focused);
  const place = hadFocus ? alike().indexOf(focused) : -1;
  redraw();
  if (hadFocus) focusOn(alike()[place] ?? alike()[0] ?? container);
}

function focusOn(node) {
  if (node.tabIndex < 0) node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

/**
 * Returns the chosen domain, or else up to `limit` sources: the worst for half of them, and the largest for the rest.
 * Only domains that pass `hasData` are returned.
 */
function featured(limit, hasData) {
  if (state.domain) return [state.domain].filter(hasData);
  const candidates = sources.filter(hasData);
  const worst = candidates.slice(0, limit / 2);
  return [...new Set([...worst, ...candidates.toSorted((a, b) => b.rows - a.rows)])].slice(0, limit);
}

/**
 * Gives a plot a tooltip, and lets a click choose the domain under the pointer. `describe` takes the pointer's
 * position, as shares of the node's width and height, and returns `{text, domain}` or null.
 */
function explorable(node, describe) {
  const tip = document.getElementById("tip");
  const under = (event) => describe(event.offsetX / node.clientWidth, event.offsetY / node.clientHeight);
  node.addEventListener("pointermove", (event) => {
    const hovered = under(event);
    tip.hidden = !hovered;
    tip.textContent = printable(hovered?.text);
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  });
  node.addEventListener("pointerleave", () => (tip.hidden = true));
  node.addEventListener("click", (event) => {
    tip.hidden = true;
    choose(under(event)?.domain ?? state.domain);
  });
  return node;
}
