// The page's data, its state, and the means of making elements. Text only ever enters the page as a text node.

const data = JSON.parse(document.getElementById("data").textContent);
const { domains } = data;
const target = domains.find((one) => one.verdict === "target");
const sources = domains.filter((one) => one !== target);
const state = { domain: null, column: 0, label: null, query: "", sort: null, rows: 20 };

const printable = (text) =>
  String(text).replace(
    /[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu,
    (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
const fixed = (value) => (value == null ? "–" : value.toFixed(2));
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const whole = (value) => value.toLocaleString("en");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Attributes that are functions listen to the event of their name. Children that are false or null are left out. */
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

function select(label, options, chosen, picked) {
  const choices = options.map((text, place) => element("option", { selected: place === chosen }, text));
  return element("select", { "aria-label": label, change: (event) => picked(event.target.selectedIndex) }, choices);
}

/** Each row is `{cells, chosen}`. Columns from `right` on are aligned to the right. */
function table(header, rows, right = 1) {
  const line = (kind, cells, chosen) =>
    element(
      "tr",
      { class: chosen && "chosen" },
      cells.map((cell, place) => element(kind, { class: place >= right && "right" }, cell)),
    );
  const body = element("tbody", {}, rows.map((row) => line("td", row.cells, row.chosen)));
  return element("div", { class: "scroll" }, element("table", {}, element("thead", {}, line("th", header)), body));
}

/** The chosen domain, or else up to `most` sources: the worst for half of them, and the largest for the rest. */
function featured(most, has) {
  if (state.domain) return [state.domain].filter(has);
  const some = sources.filter(has);
  const worst = some.filter((one) => one.verdict !== "verified").slice(0, most / 2);
  return [...new Set([...worst, ...some.toSorted((a, b) => b.rows - a.rows)])].slice(0, most);
}

/** `describe` takes the pointer's place, as shares of the node's width and height, and gives `{text, domain}`. */
function explorable(node, describe) {
  const tip = document.getElementById("tip");
  const under = (event) => describe(event.offsetX / node.clientWidth, event.offsetY / node.clientHeight);
  node.addEventListener("pointermove", (event) => {
    const found = under(event);
    tip.hidden = !found;
    tip.textContent = printable(found?.text);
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
