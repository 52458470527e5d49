// Draws the interactive tables: every domain, the baselines, and the sample neighbours.

const TITLES = {
  linear_auc: "Linear AUC",
  nonlinear_auc: "Non-linear AUC",
  transfer: "Transfer",
  precision: "Precision",
  neighbours: "Neighbours kept",
  kept_auc: "Kept AUC",
  ratio: "Ratio",
};

/** Returns a column whose cells read "raw → aligned", and which sorts by the aligned figure. */
function changeColumn(figure) {
  const key = (domain) => figureOf(domain.after, figure);
  const was = (domain) => element("span", { class: "was" }, `${fixed(figureOf(domain.before, figure))} → `);
  const cell = (domain) => (key(domain) === null ? "" : [was(domain), fixed(key(domain))]);
  return { title: TITLES[figure], key, cell };
}

const verdictWithReason = (domain) => fill(badge(domain.verdict), { title: domain.reason }, []);

/** A domain's gain is null, or its outcome, its size, and its text with the interval. */
const outcomeWithGain = ({ gain }) => gain && fill(badge(gain[0]), { title: gain[2] }, []);

const COLUMNS = [
  { title: "Domain", key: (domain) => domain.name, cell: domainLink },
  { title: "Verdict", key: (domain) => domain.verdict, cell: verdictWithReason },
  changeColumn("precision"),
  { title: "Against raw", key: (domain) => domain.gain?.[1] ?? null, cell: outcomeWithGain },
  ...["transfer", "linear_auc", "nonlinear_auc"].map(changeColumn),
  { title: "Rows", key: (domain) => domain.rows, cell: (domain) => integer(domain.rows) },
  { title: "Start", key: (domain) => domain.start, cell: (domain) => domain.start },
  { title: "Alpha", key: (domain) => domain.alpha, cell: (domain) => domain.alpha },
  { title: "Recall", key: (domain) => domain.recall, cell: (domain) => domain.recall?.toFixed(3) },
];

function drawDomains() {
  const holder = element("div");
  const refresh = (changes) => {
    Object.assign(state, changes);
    keepingFocus(holder, () => holder.replaceChildren(domainTable(refresh)));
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

/** Returns the domains that match the reader's search, in the chosen order. `refresh` draws the table again. */
function domainTable(refresh) {
  const query = state.query.trim().toLowerCase();
  const matches = domains.filter(({ name, verdict }) => name.toLowerCase().includes(query) || verdict.startsWith(query));
  const { column: sorted, sign } = state.sort ?? {};
  if (sorted) {
    matches.sort((...pair) => {
      const [a, b] = pair.map(sorted.key);
      return (a === null) - (b === null) || sign * ((a > b) - (a < b));
    });
  }
  const header = COLUMNS.map((column) => {
    const click = () => refresh({ sort: { column, sign: column === sorted ? -sign : 1 } });
    return element("button", { click }, column.title);
  });
  const shown = new Set([...matches.slice(0, state.rows), ...matches.filter((domain) => domain === state.domain)]);
  const rows = [...shown].map((domain) => ({
    chosen: domain === state.domain,
    cells: COLUMNS.map(({ cell }) => cell(domain)),
  }));
  const drawn = table(header, rows, 2);
  header[COLUMNS.indexOf(sorted)]?.parentNode.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const more = element("button", { class: "more", click: () => refresh({ rows: 5 * state.rows }) }, "Show more");
  const count = `${integer(rows.length)} of ${integer(matches.length)}`;
  return element("div", {}, drawn, rows.length < matches.length && element("div", { class: "controls" }, more, count));
}

function drawBaselines() {
  const asked = state.domain ? [state.domain] : sources;
  const methods = [...new Set(asked.flatMap((domain) => Object.keys(domain.baselines)))];
  const compared = asked.filter((domain) => methods.every((method) => domain.baselines[method]));
  const maps = [
    ["raw", (domain) => domain.before],
    ["chosen", (domain) => domain.after],
    ...methods.map((method) => [method, (domain) => domain.baselines[method]]),
  ];
  const rows = maps.map(([name, figuresOf]) => {
    const means = Object.keys(TITLES).map((figure) => {
      // Every map is averaged over the same domains, so one that lacks a figure in any of them has no mean.
      const measured = compared.filter((domain) => figureOf(domain.before, figure) !== null);
      return meanOf(measured.map((domain) => figureOf(figuresOf(domain), figure)));
    });
    return { chosen: name === "chosen", cells: [name, ...means.map(fixed)] };
  });
  return [
    element("h3", {}, compared.length === 1 ? compared[0].name : `Mean of ${integer(compared.length)} source domains`),
    table(["Map", ...Object.values(TITLES)], rows),
    note(
      "Neighbours kept are a row's 10 nearest in its own domain. The ratio is kept AUC over linear AUC, ",
      "and there is none where a map cost more than 10% of the kept AUC.",
    ),
  ];
}

function drawNeighbours() {
  const shown = featured(4, (domain) => domain.examples?.length);
  if (!shown.length) return note("No sample neighbours were kept for this domain.");
  const cards = shown.map((domain) =>
    domain.examples.slice(0, 4 / shown.length).map((example) => neighbours(domain, example)),
  );
  return [element("div", { class: "halves" }, cards), !state.domain && pickMore(shown)];
}

/** Returns a table of one query's nearest target rows, in which those with the query's label are marked. */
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
  const rows = after.map((row, rank) => ({ cells: [before[rank] ? cell(before[rank]) : "", cell(row)] }));
  const title = element("p", {}, "Like ", like, " of ", domainLink(domain), target && `, in ${target.name}`);
  return element("div", { class: "example" }, title, table(["Raw", "Aligned"], rows, 2));
}
