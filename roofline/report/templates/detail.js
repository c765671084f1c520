const MOST_LISTED = 60;
const BUSY = 0.6; // a unit that is counted as less busy than this is not saturated

// Of the FLOPs under the tensor cores' ceiling and those under the CUDA cores', the part that takes longer.
const bindingFlops = (layer) => layer.compute_ms * layer.peak_tflops * 1e9;

function whyLimit({ cause, counters }) {
  const use = counters && { l2: counters.l2_use, tensor: counters.tensor_use, cuda: counters.issue_use }[cause];
  if (!(use < BUSY && use > 0)) return data.causes[cause].meaning;
  return `No unit is saturated, so it mostly waits on latency. The busiest on the chip, at ${percent(use)}: ${data.causes[cause].label}.`;
}

function whyBound(layer) {
  if (!layer.bound) return "Its work or its types are not known, so it has no bound.";
  if (!layer.flops) return "It computes nothing, so only its bytes count.";
  if (!layer.peak_tflops || !layer.bytes) return `Taken as a whole it is ${layer.bound}-bound.`;
  const side = layer.bound === "compute" ? "above" : "below";
  const ridge = figure((1000 * layer.peak_tflops) / data.bandwidth_gbs);
  const flops = Math.abs(bindingFlops(layer) - layer.matrix_flops) < 1e-6 * layer.flops ? "matrix" : "vector";
  return `On the classic roofline it is ${layer.bound}-bound: ${figure(bindingFlops(layer) / layer.bytes)} ${flops} FLOPs a byte is ${side} the ridge of ${ridge}.`;
}

function facts(pairs) {
  const given = pairs.filter(([, value]) => value);
  return element("dl", {}, given.map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

const listed = (format, pairs) => pairs.filter(([, value]) => value != null).map(([name, value]) => `${name} ${format(value)}`).join(", ");

function listing(title, lines) {
  const shown = lines.length > MOST_LISTED ? [...lines.slice(0, MOST_LISTED), `and ${whole(lines.length - MOST_LISTED)} more`] : lines;
  return lines.length ? [element("h4", {}, title), element("ul", {}, shown.map((line) => element("li", {}, line)))] : [];
}

function measurement(layer) {
  const { counters } = layer;
  const [region, regionMs] = layer.region ?? [];
  return [
    ["Opaque region", region && `It is one predicted kernel of ${shortened(region)}${regionMs ? `, which took a measured ${duration(regionMs)} in all` : ""}.`],
    ["Achieved", layer.achieved_gbs && `${figure(layer.achieved_tflops ?? 0)} TFLOP/s, ${figure(layer.achieved_gbs)} GB/s of its tensors`],
    ["Busy, counted", counters && listed(percent, [["DRAM", counters.dram_use], ["L2", counters.l2_use], ["tensor cores", counters.tensor_use], ["instruction issue", counters.issue_use]])],
    ["Match", layer.match_estimated && "Estimated: its kernels are known only by their place and kind."],
    ["As profiled", layer.profiled_ms && duration(layer.profiled_ms) + (layer.spread_ms ? `, with a spread of ${duration(layer.spread_ms)}` : "")],
    ["Note", layer.reason],
  ];
}

function arithmetic(layer) {
  const { demand } = layer;
  const operandBytes = sum(layer.operands, (operand) => operand.bytes);
  const terms = layer.operands.map((operand) => whole(operand.bytes)).join(" + ");
  const bytes = operandBytes && layer.bytes > operandBytes ? `(${terms}) × ${whole(layer.bytes / operandBytes)} trips` : terms;
  const parts = demand && [["launch", demand.launch_ms], ["tensor cores", demand.tensor_ms], ["CUDA cores", demand.cuda_ms + demand.epilogue_ms], ["L2", demand.l2_ms], ["DRAM", demand.dram_ms]];
  return [
    ["MACs", layer.macs && `${layer.arithmetic ? `${layer.arithmetic} = ` : ""}${whole(layer.macs)}`],
    ["FLOPs", layer.flops && `2 × ${whole(layer.macs)} + ${whole(layer.flops - 2 * layer.macs)} = ${whole(layer.flops)}`],
    ["Bytes", layer.bytes && `${bytes ? `${bytes} = ` : ""}${whole(layer.bytes)}`],
    ["Compute time", layer.flops && (layer.peak_tflops ? `${whole(bindingFlops(layer))} ÷ ${figure(layer.peak_tflops)} TFLOP/s = ` : "") + duration(layer.compute_ms)],
    ["Memory time", layer.bytes && `bytes ÷ ${figure(data.bandwidth_gbs)} GB/s = ${duration(layer.memory_ms)}`],
    ["Roofline", layer.bound && `${duration(layer.roofline_ms)}, the larger of the two`],
    [`Traffic, ${layer.counters ? "counted" : "forecast"}`, listed((size) => scaled(size, "B"), [["DRAM", layer.dram_bytes], ["L2", layer.l2_bytes]])],
    ["Each part alone, forecast", parts && listed(roughDuration, parts.filter(([, ms]) => ms))],
    ["Engine's name", layer.name !== layer.path && !layer.nodes.includes(layer.name) && layer.name],
    ["Tactic", layer.tactic],
  ];
}

// Until one is chosen, it shows the first of the layers that take longest together.
function drawDetail() {
  const blocks = grouped(view.matching, (layer) => layer.block);
  const layer = view.chosen ?? byTime(blocks)[0]?.[0];
  byId("detail").classList.toggle("chosen", Boolean(view.chosen));
  if (!layer) return refill(byId("detail"), element("p", { class: "faint" }, "No layer matches."));
  const copies = blocks.find((block) => block.includes(layer)).length;
  const tensors = layer.operands.map((o, i) => `${o.role} ${o.shape.join("×") || "scalar"} ${o.dtype}: ${whole(o.bytes)} B${layer.tensors[i] ? `, ${layer.tensors[i]}` : ""}`);
  const nodes = layer.ops.map((op, i) => (layer.nodes[i] ? `${op}: ${layer.nodes[i]}` : `${op}, whose name is in --json`));
  return refill(
    byId("detail"),
    view.chosen ? element("button", { id: "close", onclick: closeDetail }, "Close") : element("p", { class: "faint" }, "From the slowest row. Choose any other layer."),
    element("h3", {}, breakable(shortened(layer.path))),
    element("p", {}, `${kindOf(layer)}: `, element("b", {}, describedTime(layer.ms, layer.basis)), copies > 1 ? `, as one of ${whole(copies)} alike.` : "."),
    element("p", {}, dot(layer.cause), whyLimit(layer)),
    layer.demand && layer.forecast_ms && gapTable(layer.gap, layer.basis, true),
    facts(measurement(layer)),
    element("h4", {}, "Its arithmetic"),
    element("p", {}, whyBound(layer)),
    facts(arithmetic(layer)),
    listing("Kernels", layer.kernels),
    listing("Tensors", tensors),
    listing("ONNX nodes", nodes),
  );
}

// The focus goes back to the layer's row, without a jump down to it.
function closeDetail() {
  const row = byId("layers").querySelector(".selected button")?.id;
  const inside = byId("detail").contains(document.activeElement);
  choose(null);
  if (inside) byId(row)?.focus({ preventScroll: true });
}
