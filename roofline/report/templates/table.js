// A row is a list of layers: one, or the same layer of repeated blocks.
const FIRST_ROWS = 25;
const MORE_ROWS = 200;
const PRINTED_ROWS = 300;
const LONGEST_NAME = 150;
const UNREMARKABLE = /uantizeLinear$|^(Reshape|Flatten|Squeeze|Unsqueeze|Identity|Cast)$/;
const table = { sort: "time", descending: true, rows: FIRST_ROWS, open: new Set() };

// Keeps both ends, and more of the last, where a name differs from its neighbours'.
const shortened = (name) => (name.length > LONGEST_NAME ? `${name.slice(0, LONGEST_NAME / 3)}…${name.slice((-2 * LONGEST_NAME) / 3)}` : name);

// As a shell would list them: {2..5}, {q,k,v}, or * where they are too many.
function alternatives(words) {
  const numbers = words.map((word) => (/^\d+$/.test(word) ? Number(word) : NaN)).sort((a, b) => a - b);
  if (words.length > 2 && numbers.every((number, i) => number === numbers[0] + i)) return `{${numbers[0]}..${numbers.at(-1)}}`;
  return words.length <= 4 && words.every(Boolean) && words.join().length <= 20 ? `{${words}}` : "*";
}

// The words that all share at each end, and between them what differs: "h.0" and "h.11" give "h.{0,11}".
function merged(texts) {
  const split = [...new Set(texts)].map((text) => text.split(/(\d+|[._ -])/).filter(Boolean));
  if (split.length === 1) return texts[0];
  const [first] = split;
  const most = split.reduce((least, words) => Math.min(least, words.length), first.length);
  let [head, tail] = [0, 0];
  while (head < most && split.every((words) => words[head] === first[head])) head++;
  while (head + tail < most && split.every((words) => words.at(-1 - tail) === first.at(-1 - tail))) tail++;
  const differing = split.map((words) => words.slice(head, words.length - tail).join(""));
  return [...first.slice(0, head), alternatives(differing), ...first.slice(first.length - tail)].join("");
}

function foldedName(layers) {
  const paths = layers.map((layer) => layer.path.split("/"));
  const alike = paths.filter((levels) => levels.length === paths[0].length);
  const name = paths[0].map((_, level) => merged(alike.map((levels) => levels[level]))).join("/");
  return shortened(name) + (alike.length < paths.length ? " and others" : "");
}

function columns() {
  const { layers } = view.run;
  const basis = basisOf(layers);
  const total = (key) => (row) => sum(row, (layer) => layer[key]);
  const number = (title, value, format, wide = true) => ({ title, value, format, numeric: true, wide });
  const rate = (title, key, scale) => number(title, (row) => (row[0].bound && row[0].basis === "measured" && total(key)(row) / timeOf(row) / scale) || 0, (value) => (value ? figure(value) : ""));
  const ifKnown = (format) => (value, row) => (row[0].bound ? format(value) : "");
  const limits = (row) => byTime(grouped(row, (layer) => layer.cause))[0][0].cause;
  const limit = (cause) => [dot(cause), data.causes[cause].label];
  const time = (ms, row) => [row.some((layer) => layer.match_estimated) && "~", durationAs(ms, basisOf(row)), basisOf(row) === "estimate" && element("br", {}), estimateTag(basisOf(row))];
  const timeTitle = { forecast: "Forecast", measured: "Measured", estimate: "Time" }[basis];
  return {
    order: number("#", (row) => row[0].index + 1, whole),
    name: { title: "Layer", value: (row) => row[0].path, format: (_, row) => nameCell(row, limit(limits(row))) },
    limit: { title: layers.some((layer) => layer.counters) ? "Limit, counted" : "Limit", value: limits, format: limit, wide: true },
    ...(basis !== "measured" && { intensity: number("FLOP/B", (row) => row[0].intensity, ifKnown(figure)) }),
    ...(basis === "forecast" && { dram: number("DRAM", total("dram_bytes"), ifKnown((bytes) => scaled(bytes, "B"))) }),
    ...(basis === "measured" && { tflops: rate("TFLOP/s", "flops", 1e9), gbs: rate("GB/s", "bytes", 1e6) }),
    roofline: number("Roofline", total("roofline_ms"), ifKnown(duration)),
    ...(basis !== "forecast" && { forecast: number("Forecast", total("forecast_ms"), ifKnown(roughDuration)) }),
    time: number(timeTitle, timeOf, time, false),
    share: number("Share", timeOf, (ms) => percent(ms / (view.run.ms || 1)), false),
  };
}

const isFolded = (row) => row.length > 1;
const rowId = (row) => (isFolded(row) ? `block-${row[0].block}` : `layer-${row[0].index}`);

// What is fused in it, where that is more than one operator.
function operators(layer) {
  const ops = [...new Set(layer.ops)].filter((op) => !UNREMARKABLE.test(op));
  return ops.length > 1 ? `: ${ops.slice(0, 3).join(" + ")}${ops.length > 3 ? " + …" : ""}` : "";
}

function nameCell(row, limit) {
  const open = table.open.has(row[0].block);
  const copies = isFolded(row) && element("span", { class: "copies" }, ` ×${whole(row.length)}`);
  return [
    element("button", { class: "link", id: rowId(row), "aria-expanded": isFolded(row) ? open : null }, breakable(foldedName(row)), copies),
    element("small", {}, `${kindOf(row[0])}${operators(row[0])}`, element("span", { class: "limit-below" }, " · ", limit)),
  ];
}

// A folded row opens and closes as well.
function chooseRow(row) {
  if (isFolded(row) && !table.open.delete(row[0].block)) table.open.add(row[0].block);
  choose(row[0]);
  byId(rowId(row))?.focus();
}

function drawHead(specs) {
  const cells = specs.map(([key, { title, numeric, wide }]) => {
    const onclick = () => {
      Object.assign(table, { sort: key, descending: table.sort === key ? !table.descending : Boolean(numeric) && key !== "order" });
      drawAll();
    };
    const sorted = table.sort === key ? (table.descending ? "descending" : "ascending") : null;
    return element("th", { scope: "col", class: cellClass(key, numeric, wide), "aria-sort": sorted }, element("button", { class: "link", id: `sort-${key}`, onclick }, title));
  });
  refill(byId("layers").tHead.rows[0], cells);
}

const cellClass = (key, numeric, wide) => [numeric ? "number" : key, wide && "wide"].filter(Boolean).join(" ");

function sortedRows({ value, numeric }) {
  const keyed = grouped(view.matching, (layer) => layer.block).map((row) => [value(row), row]);
  keyed.sort(([a], [b]) => (numeric ? a - b : a < b ? -1 : +(a > b)) * (table.descending ? -1 : 1));
  return keyed.map(([, row]) => row);
}

// Paper gets the rows that the screen keeps behind "Show more", and says how many even it leaves out.
function drawTable() {
  const all = columns();
  if (!(table.sort in all)) table.sort = "time";
  const specs = Object.entries(all);
  const rows = sortedRows(all[table.sort]);
  const drawn = (row, ...classes) => {
    const cells = specs.map(([key, { value, format, numeric, wide }]) => element("td", { class: cellClass(key, numeric, wide) }, format(value(row), row)));
    const selected = row.includes(view.chosen) && !(isFolded(row) && table.open.has(row[0].block));
    return element("tr", { class: [...classes, selected && "selected"].filter(Boolean).join(" "), onclick: () => chooseRow(row) }, cells);
  };
  const kept = Math.max(table.rows, PRINTED_ROWS);
  const body = rows.map((row, position) => {
    const later = position >= table.rows && !row.includes(view.chosen) && "later";
    if (later && position >= kept) return [];
    const members = isFolded(row) && table.open.has(row[0].block) ? row.slice(0, MORE_ROWS) : [];
    const rest = members.length && row.length - members.length;
    const more = rest && element("tr", {}, element("td", { colspan: specs.length, class: "faint" }, `and ${whole(rest)} more like them: search to find one`));
    return [drawn(row, later), ...members.map((layer) => drawn([layer], "member", later)), more];
  });
  drawHead(specs);
  refill(byId("layers").tBodies[0], body);
  byId("more").hidden = rows.length <= table.rows;
  byId("more").textContent = `Show more: ${whole(rows.length - table.rows)} left`;
  const unprinted = rows.slice(kept).flat();
  byId("unprinted").textContent = unprinted.length ? `Not printed: ${counted(rows.length - kept, "more row")}, with ${percent(timeOf(unprinted) / view.run.ms)} of the time. --csv lists every layer.` : "";
  byId("layers-note").textContent =
    "A row with ×N is the same layer of N repeated blocks, and adds them up. " +
    (all.intensity ? "FLOP/B is the work for each byte of its tensors. " : "TFLOP/s and GB/s are what it achieved. ") +
    (all.time.title === "Time" ? "A time is measured, unless it is marked as an estimate. " : "") +
    (all.dram ? "DRAM is what crosses it, by the forecast. " : "") +
    (view.matching.some((layer) => layer.match_estimated) ? "~ marks kernels that were matched only by their place and kind." : "");
}

// The focus moves on to the first new row, as the button itself may be gone.
function showMore() {
  const next = byId("layers").querySelector(".later button")?.id;
  const shown = table.rows;
  table.rows += MORE_ROWS;
  drawTable();
  (byId(next) ?? byId("layers").querySelectorAll("tbody tr:not(.member) button")[shown]).focus();
}
