// Every domain, the baselines, and the sample neighbours.

const TITLES = {
  linear_auc: "Linear AUC",
  nonlinear_auc: "Non-linear AUC",
  transfer: "Transfer",
  precision: "Precision",
  neighbours: "Neighbours kept",
  kept_auc: "Kept AUC",
  ratio: "Ratio",
};

function changeColumn(figure) {
  const place = data.figures.indexOf(figure);
  const was = (one) => element("span", { class: "was" }, `${fixed(one.before[place])} → `);
  const cell = (one) => (one.after[place] === null ? "" : [was(one), fixed(one.after[place])]);
  return { title: TITLES[figure], key: (one) => one.after[place], cell };
}

const COLUMNS = [
  { title: "Domain", key: (one) => one.name, cell: domainLink },
  { title: "Verdict", key: (one) => one.verdict, cell: (one) => fill(badge(one.verdict), { title: one.reason }, []) },
  { title: "Start", key: (one) => one.start, cell: (one) => one.start },
  { title: "Alpha", key: (one) => one.alpha, cell: (one) => one.alpha },
  { title: "Rows", key: (one) => one.rows, cell: (one) => whole(one.rows) },
  ...["linear_auc", "nonlinear_auc", "transfer", "precision"].map(changeColumn),
  { title: "Recall", key: (one) => one.recall, cell: (one) => one.recall?.toFixed(3) },
];

function drawDomains() {
  const holder = element("div");
  const refresh = (changes) => {
    Object.assign(state, changes);
    holder.replaceChildren(domainTable(refresh));
  };
  refresh({});
  const search = element("input", {
    type: "search",
    value: state.query,
    placeholder: "Find a name or a verdict",
    "aria-label": "Find a domain",
    input: (event) => refresh({ query: event.target.value }),
  });
  const chosen = state.domain;
  return [
    domains.length > 20 && element("div", { class: "controls" }, search),
    chosen && element("p", {}, domainLink(chosen), " ", badge(chosen.verdict), chosen.reason),
    holder,
  ];
}

function domainTable(refresh) {
  const query = state.query.trim().toLowerCase();
  const found = domains.filter((one) => one.name.toLowerCase().includes(query) || one.verdict.startsWith(query));
  const { column: sorted, sign } = state.sort ?? {};
  if (sorted) {
    found.sort((...pair) => {
      const [a, b] = pair.map(sorted.key);
      return (a === null) - (b === null) || sign * ((a > b) - (a < b));
    });
  }
  const header = COLUMNS.map((column) => {
    const click = () => refresh({ sort: { column, sign: column === sorted ? -sign : 1 } });
    return element("button", { click }, column.title);
  });
  const shown = new Set([...found.slice(0, state.rows), ...found.filter((one) => one === state.domain)]);
  const rows = [...shown].map((one) => ({ chosen: one === state.domain, cells: COLUMNS.map(({ cell }) => cell(one)) }));
  const drawn = table(header, rows, 3);
  header[COLUMNS.indexOf(sorted)]?.parentNode.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const more = element("button", { class: "more", click: () => refresh({ rows: 5 * state.rows }) }, "Show more");
  const count = `${whole(rows.length)} of ${whole(found.length)}`;
  return element("div", {}, drawn, rows.length < found.length && element("div", { class: "controls" }, more, count));
}

function drawBaselines() {
  const asked = state.domain ? [state.domain] : sources;
  const methods = [...new Set(asked.flatMap((one) => Object.keys(one.baselines)))];
  const some = asked.filter((one) => methods.every((method) => one.baselines[method]));
  const maps = [
    ["raw", (one) => one.before],
    ["chosen", (one) => one.after],
    ...methods.map((method) => [method, (one) => one.baselines[method]]),
  ];
  const rows = maps.map(([name, figuresOf]) => {
    const means = data.figures.map((_, place) => {
      // Every map is averaged over the same domains, so one that lacks a figure in any of them has no mean.
      const values = some.filter((one) => one.before[place] !== null).map((one) => figuresOf(one)[place]);
      return values.length && !values.includes(null) ? values.reduce((sum, one) => sum + one) / values.length : null;
    });
    return { chosen: name === "chosen", cells: [name, ...means.map(fixed)] };
  });
  return [
    element("h3", {}, some.length === 1 ? some[0].name : `Mean of ${whole(some.length)} source domains`),
    table(["Map", ...data.figures.map((figure) => TITLES[figure])], rows),
    note(
      "Neighbours kept are a row's 10 nearest in its own domain. The ratio is kept AUC over linear AUC, ",
      "and there is none where a map cost more than 10% of the kept AUC.",
    ),
  ];
}

function drawNeighbours() {
  const shown = featured(4, (one) => one.examples?.length);
  if (!shown.length) return note("No sample neighbours were kept for this domain.");
  const cards = shown.map((one) => one.examples.slice(0, 4 / shown.length).map((example) => neighbours(one, example)));
  return [element("div", { class: "halves" }, cards), !state.domain && pickMore(shown)];
}

function neighbours(domain, [query, before, after]) {
  const label = ([, labels]) => labels[state.column] ?? null;
  const cell = (row) => {
    const same = label(row) !== null && label(row) === label(query);
    return element(
      "span",
      {},
      label(row) !== null && [element("bdi", { class: same && "match" }, label(row)), " "],
      element("bdi", { class: label(row) !== null && "was" }, row[0]),
    );
  };
  const like = [element("bdi", { class: "name" }, query[0]), label(query) !== null && ` (${label(query)})`];
  const rows = before.map((row, rank) => ({ cells: [cell(row), cell(after[rank])] }));
  const title = element("p", {}, "Like ", like, " of ", domainLink(domain), target && `, in ${target.name}`);
  return element("div", { class: "example" }, title, table(["Raw", "Aligned"], rows, 2));
}
