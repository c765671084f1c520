const SHARE_ROWS = 8;

const estimateTag = (basis) => basis === "estimate" && element("span", { class: "tag" }, "estimate");

function causeBar(layers, longest) {
  const parts = byTime(grouped(layers, (layer) => `${layer.cause} ${layer.basis}`)).map((part) => {
    const [{ cause, basis }] = part;
    const style = `width:${(100 * timeOf(part)) / longest}%;background:${data.causes[cause].colour}`;
    return element("i", { class: basis === "estimate" ? "estimated" : null, title: data.causes[cause].label, style });
  });
  return element("div", { class: "bar" }, parts);
}

// Choosing a row narrows the selection to it, and choosing it again widens it.
function drawShares(key) {
  const { of } = FACETS[key];
  const groups = byTime(grouped(view.matching, of));
  const rest = groups.length > SHARE_ROWS + 1 ? groups.splice(SHARE_ROWS) : [];
  const longest = Math.max(timeOf(groups[0] ?? []), timeOf(rest.flat())) || 1;
  const row = (layers, label) =>
    element(
      "tr",
      { class: layers.includes(view.chosen) ? "selected" : null },
      element("th", { scope: "row" }, label, " ", element("span", { class: "faint key" }, `×${whole(layers.length)}`), estimateTag(basisOf(layers))),
      element("td", {}, causeBar(layers, longest)),
      element("td", { class: "number" }, durationAs(timeOf(layers), basisOf(layers))),
      element("td", { class: "number faint" }, percent(timeOf(layers) / (view.run.ms || 1))),
    );
  const rows = groups.map((layers) => {
    const value = of(layers[0]);
    const onclick = () => setFilters({ [key]: filters[key] === value ? "" : value });
    return row(layers, element("button", { class: "link", id: `${key}-${encodeURIComponent(value)}`, "aria-pressed": filters[key] === value, onclick }, breakable(value)));
  });
  refill(byId(`by-${key}`), element("tbody", {}, rows, rest.length && row(rest.flat(), `${whole(rest.length)} others`)));
}

// The layers outside the selection keep their places, but are pale.
function drawTimeline() {
  const matching = new Set(view.matching);
  let end = 0;
  const spans = view.run.layers.map((layer) => ({ layer, start: end, end: (end += (1000 * layer.ms) / (view.run.ms || 1)) }));
  const outline = (own, top, height) => own.map(({ start, end }) => `M${start} ${top}H${end - (end - start > 4 ? 1 : 0)}v${height}H${start}z`).join("");
  const band = (top, height, look) =>
    grouped(spans, ({ layer }) => `${matching.has(layer)} ${Object.values(look(layer))}`).map((own) =>
      shape("path", { d: outline(own, top, height), opacity: matching.has(own[0].layer) ? 1 : 0.12, ...look(own[0].layer) }),
    );
  const type = (layer) => (layer.kind === "overhead" ? "conversion" : /[48]$/.test(layer.precision) && layer.precision !== "int64" ? "narrow" : "float");
  const svg = shape(
    "svg",
    { viewBox: "0 0 1000 56", preserveAspectRatio: "none" },
    band(0, 36, (layer) => ({ fill: data.causes[layer.cause].colour, class: layer.basis === "estimate" ? "estimated" : null })),
    band(39, 17, (layer) => ({ class: type(layer) })),
    view.chosen && shape("path", { class: "chosen", d: outline([spans[view.chosen.index]], 0, 56), fill: "var(--ink)", stroke: "var(--ink)" }),
  );
  svg.onclick = (event) => {
    const { left, width } = svg.getBoundingClientRect();
    const span = spans.find(({ end }) => end >= (1000 * (event.clientX - left)) / width);
    if (span) choose(span.layer);
  };
  refill(byId("timeline"), svg);
}

function drawBreakdowns() {
  byId("shares-note").textContent = `These are ${BASES[basisOf(view.matching)]}. Choose a row to see only its layers.`;
  const causes = byTime(grouped(view.matching, (layer) => layer.cause)).map(([{ cause }]) => cause);
  refill(byId("shares-key"), "Limit: ", causes.map((cause) => [element("span", { class: "key" }, dot(cause), data.causes[cause].label), " "]));
  drawShares("family");
  drawShares("module");
  drawTimeline();
}
