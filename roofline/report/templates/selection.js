// The one selection that every view is drawn from: a run, the layers of it that match the filters, and a chosen layer.
let data;
const view = { run: null, matching: [], chosen: null };
const filters = { search: "", limit: "", bound: "", family: "", precision: "", module: "", finding: "" };
const FACETS = {
  limit: { any: "Any limit", of: (layer) => layer.cause, label: (cause) => data.causes[cause].label },
  bound: { any: "Any bound", of: (layer) => layer.bound, label: (bound) => `${bound}-bound` },
  family: { any: "Any kind", of: (layer) => (layer.kind === "unmatched" ? "unmatched" : layer.family), label: String },
  precision: { any: "Any type", of: (layer) => (view.run.types_known ? layer.precision : ""), label: (type) => type.toUpperCase() },
  module: { of: (layer) => layer.module, label: String },
};

// Joins each row of explorer.py to the figures that it shares with its like.
function layersOf(run) {
  const shared = run.figures.map(({ layer, ...rest }) => ({ ...layer, ...rest }));
  return run.rows.map(([figures, block, module, path, name, region, findings, nodes, tensors], index) =>
    Object.assign(Object.create(shared[figures]), { index, block, module: run.modules[module], path, name: name || path, region: run.regions[region], findings, nodes, tensors }),
  );
}

const BASES = { forecast: "forecast times", measured: "measured times", estimate: "measured times, and estimates inside opaque regions" };
const kindOf = (layer) => `${view.run.types_known ? layer.precision.toUpperCase() : ""} ${FACETS.family.of(layer)}`.trim();
const timeOf = (layers) => sum(layers, (layer) => layer.ms);
const isFiltered = () => view.matching.length < view.run.layers.length;
const byTime = (groups) => groups.map((group) => [timeOf(group), group]).sort(([a], [b]) => b - a).map(([, group]) => group);

// A sum is only as good as its weakest term.
const basisOf = (layers) => ["estimate", "forecast"].find((basis) => layers.some((layer) => layer.basis === basis && layer.ms)) ?? layers[0]?.basis ?? "forecast";
const describedTime = (ms, basis) => `${basis === "estimate" ? "an estimated" : `a ${basis}`} ${durationAs(ms, basis)}`;
const dot = (cause) => element("i", { class: "dot", style: `background:${data.causes[cause].colour}` });
const NO_FILTERS = { ...filters };

function matchingLayers() {
  const words = filters.search.toLowerCase().split(/\s+/).filter(Boolean);
  const set = Object.keys(FACETS).filter((key) => filters[key]);
  const found = (layer) => {
    const text = [layer.path, layer.name, ...layer.nodes, ...layer.ops].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const advised = (layer) => !filters.finding || layer.findings.includes(Number(filters.finding));
  return view.run.layers.filter((layer) => set.every((key) => FACETS[key].of(layer) === filters[key]) && advised(layer) && (!words.length || found(layer)));
}

function setFilters(changes) {
  Object.assign(filters, changes);
  view.matching = matchingLayers();
  if (!view.matching.includes(view.chosen)) view.chosen = null;
  table.rows = FIRST_ROWS;
  drawAll();
}

const clearFilters = () => setFilters(NO_FILTERS);

// The chosen layer follows to the other run, by a node that it has there too.
function showRun(run) {
  view.chosen = view.chosen && (run.layers.find((layer) => layer.nodes.includes(view.chosen.nodes[0])) ?? null);
  view.run = run;
  table.open.clear();
  setFilters({});
}

function choose(layer) {
  view.chosen = layer;
  if (layer && !view.matching.includes(layer)) clearFilters();
  else drawAll();
  byId("detail").scrollTop = 0;
}

function drawControls() {
  const buttons = data.runs.map((run, index) => {
    const label = run.label + (basisOf(run.layers) === "forecast" ? "" : ", measured");
    return element("button", { id: `run-${index}`, "aria-pressed": run === view.run, onclick: () => showRun(run) }, label);
  });
  refill(byId("runs"), buttons);
  for (const [key, { any, of, label }] of Object.entries(FACETS).filter(([key]) => byId(key))) {
    const values = [...new Set([...view.run.layers.map(of), filters[key]])].filter(Boolean).sort();
    refill(byId(key), new Option(any, ""), values.map((value) => new Option(label(value), value)));
  }
  for (const key of Object.keys(filters).filter(byId)) {
    if (byId(key).value !== filters[key]) byId(key).value = filters[key];
    byId(key).classList.toggle("set", Boolean(filters[key]));
  }
  byId("count").textContent = describedSelection();
  byId("clear").hidden = !Object.values(filters).some(Boolean);
}

function describedSelection() {
  const { label, layers } = view.run;
  const set = Object.entries(filters).filter(([, value]) => value);
  const named = set.map(([key, value]) => FACETS[key]?.label(value) ?? `“${key === "finding" ? data.actions[value] : value}”`);
  const count = `${label}: ${whole(view.matching.length)} of ${counted(layers.length, "layer")}${set.length ? ` (${named.join(", ")})` : ""}`;
  if (!view.matching.length) return `${count}.`;
  if (!isFiltered()) return `${count}, with ${BASES[basisOf(layers)]}.`;
  const ms = timeOf(view.matching);
  return `${count}, with ${describedTime(ms, basisOf(view.matching))}: ${percent(ms / (view.run.ms || 1))} of the time.`;
}
