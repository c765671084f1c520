const MOST_ARROWS = 40;
const NARROW_CHART = 620; // below this width the roofs are named under the chart, not beside it
const LEVELS = { dram: "DRAM", l2: "L2", tensors: "its tensors" };
let zoomed = null;

const levelOf = (layer) => byId("level").value || layer.point.level;
const intensityOf = (layer) => layer.point?.intensities[levelOf(layer)];
const runIn = (precision) => data.runs.findLast((run) => run.precision === precision);

// Repeated blocks land on one spot, and one marker stands for them all. The longest come first.
function stacks(layers) {
  const place = (layer) => [layer.cause, layer.precision, intensityOf(layer).toPrecision(3), layer.point.tflops.toPrecision(3)].join();
  return byTime(grouped(layers.filter(intensityOf), place));
}

// A diamond runs in 8 bits, a hollow point stands under L2's roof, and a pale one is an estimate.
function marker({ x = 0, y = 0, radius = 5, colour = "var(--faint)", narrow, hollow, pale }) {
  const paint = hollow ? { fill: colour, "fill-opacity": 0.12, stroke: colour, "stroke-width": 2.5 } : { fill: colour, stroke: "var(--paper)" };
  const look = { class: "point", opacity: pale ? 0.5 : 0.85, ...paint };
  const reach = radius * 1.25;
  return narrow ? shape("path", { d: `M${x - reach} ${y}l${reach} ${-reach}l${reach} ${reach}l${-reach} ${reach}z`, ...look }) : shape("circle", { cx: x, cy: y, r: radius, ...look });
}

// Each has its corners, its look, and its name. A flat one has its height too, as `tflops`.
function roofLines(moving, [left, right]) {
  const { roofs, slopes } = view.run.chart;
  const others = moving ? ["fp16", "int8"].map((precision) => runIn(precision).chart.roofs[0]) : [];
  const [main] = roofs;
  const flat = grouped([...roofs, ...others], (roof) => roof.label).map(([roof]) => ({
    xs: [Math.min(left, roof.ridge), roof.ridge, Math.max(right, roof.ridge)],
    ys: [(Math.min(left, roof.ridge) * roof.bandwidth_gbs) / 1000, roof.tflops, roof.tflops],
    look: { class: roof === main ? "roof main" : "roof", "stroke-dasharray": roof.attainable ? "2 3" : null },
    label: roof.label,
    tflops: roof.tflops,
  }));
  const sloping = slopes.map(({ level, label, bandwidth_gbs }) => {
    const rate = bandwidth_gbs / 1000;
    const start = Math.min(left, main.tflops / rate);
    const look = { class: "roof main", "stroke-dasharray": level === "l2" ? "7 5" : null };
    return { xs: [start, main.tflops / rate, main.ridge], ys: [start * rate, main.tflops, main.tflops], look, label };
  });
  return [...flat.sort((a, b) => b.tflops - a.tflops), ...sloping];
}

// Flat roofs are named to the right of the axes, and sloping ones in the corner above them, where no point is.
function roofLabels({ box, placeY }, lines, [low, high]) {
  let lowest = 0;
  const flat = lines.filter(({ tflops }) => tflops > low && tflops < high).map(({ tflops, label }) => {
    lowest = Math.max(placeY(tflops) + 4, lowest + 14);
    return shape("text", { class: "roof-label", x: box.right + 5, y: lowest }, label);
  });
  const sloping = lines.filter(({ tflops }) => !tflops).reverse().map(({ look, label }, row) => [
    shape("path", { d: `M${box.left + 8} ${box.top + 10 + 16 * row}h22`, ...look }),
    shape("text", { class: "roof-label", x: box.left + 35, y: box.top + 14 + 16 * row }, label),
  ]);
  return [...flat, ...sloping];
}

function ridgeMark({ box, placeX, placeY }) {
  const { ridge, tflops } = view.run.chart.roofs[0];
  const x = placeX(ridge);
  if (x > box.right || x < box.left + 70) return [];
  return [
    shape("path", { class: "roof", "stroke-dasharray": "4 4", d: `M${x} ${placeY(tflops)}V${box.bottom}` }),
    shape("text", { x: x - 4, y: box.bottom - 5, "text-anchor": "end" }, `ridge ${figure(ridge)}`),
  ];
}

// Layers are paired by a node and the work that they share, as two engines name their layers differently.
function arrows({ placeX, placeY }) {
  const selected = new Set(view.matching.flatMap((layer) => layer.nodes));
  const quantized = runIn("int8").layers.filter((layer) => layer.precision === "int8" && intensityOf(layer));
  const after = new Map(quantized.flatMap((layer) => layer.nodes.map((node) => [node, layer])));
  const twinOf = (layer) => layer.nodes.map((node) => after.get(node)).find((twin) => twin?.macs === layer.macs);
  const moved = runIn("fp16").layers.filter((layer) => layer.nodes.some((node) => selected.has(node)) && twinOf(layer));
  return stacks(moved).slice(0, MOST_ARROWS).map(([from]) => {
    const [[x1, y1], [x2, y2]] = [from, twinOf(from)].map((layer) => [placeX(intensityOf(layer)), placeY(layer.point.tflops)]);
    const barb = (turn) => `M${x2} ${y2}l${[Math.cos, Math.sin].map((along) => -7 * along(Math.atan2(y2 - y1, x2 - x1) + turn))}`;
    return shape("path", { class: "arrow", d: `M${x1} ${y1}L${x2} ${y2}${barb(0.4)}${barb(-0.4)}` });
  });
}

function drawStack(frame, stack, radius) {
  const [layer] = stack;
  const { point } = layer;
  const [x, y] = [frame.placeX(intensityOf(layer)), frame.placeY(point.tflops)];
  if (layer.basis === "measured" && point.forecast_tflops) {
    frame.area.append(shape("path", { class: "whisker", d: `M${x} ${y}V${frame.placeY(point.forecast_tflops)}m-4 0h8` }));
  }
  const look = { colour: data.causes[layer.cause].colour, narrow: point.narrow, hollow: levelOf(layer) === "l2", pale: layer.basis === "estimate" };
  frame.area.append(marker({ x, y, radius, ...look }));
  const text = () =>
    `${foldedName(stack)}${stack.length > 1 ? ` ×${stack.length}` : ""}\n${kindOf(layer)}, ${describedTime(timeOf(stack), layer.basis)}, ` +
    `limit: ${data.causes[layer.cause].label}\n${figure(intensityOf(layer))} FLOPs a byte of ${LEVELS[levelOf(layer)]}`;
  return { x, y, radius, text, selected: stack.includes(view.chosen), choose: () => choose(layer) };
}

function pointKeys(layers) {
  const some = (test) => layers.some(test);
  const causes = Object.entries(data.causes).filter(([cause]) => some((layer) => layer.cause === cause));
  const hollow = some((layer) => levelOf(layer) === "l2");
  return [
    chartKey([["", "Limit:"], ...causes.map(([, { label, colour }]) => [swatch(marker({ colour })), label])]),
    chartKey([
      ["", "Size is time."],
      some((layer) => !layer.point.narrow) && [swatch(marker({})), "float"],
      some((layer) => layer.point.narrow) && [swatch(marker({ narrow: true })), "8 bits"],
      hollow && [swatch(marker({ hollow })), "counts L2's bytes, under L2's roof"],
      some((layer) => layer.basis === "estimate") && [swatch(marker({ pale: true })), "estimate, inside an opaque region"],
      some((layer) => layer.basis === "measured") && [swatch(shape("path", { class: "whisker", d: "M0 7V-5m-4 0h8" })), "its forecast"],
    ]),
  ];
}

function wholeRanges() {
  const { x_range: [left, right], y_range: y } = view.run.chart;
  const intensities = view.run.layers.map(intensityOf).filter(Boolean);
  return { x: rangeOf([2 * left, right / 6, ...intensities], 2), y };
}

// Around the layers that hold nine tenths of the selection's time.
function zoomToHeaviest() {
  const all = stacks(view.matching);
  let left = 0.9 * timeOf(all.flat());
  const heaviest = all.filter((stack) => (left -= timeOf(stack)) + timeOf(stack) > 0).map(([layer]) => layer);
  return heaviest.length ? { x: rangeOf(heaviest.map(intensityOf), 1.6), y: rangeOf(heaviest.map((layer) => layer.point.tflops), 1.6) } : null;
}

function setZoom(ranges) {
  zoomed = ranges;
  drawRoofline();
}

function drawRoofline() {
  const width = printing ? PAPER_WIDTH : widthOf(byId("roofline"));
  const narrow = width < NARROW_CHART;
  const ranges = zoomed ?? wholeRanges();
  const moving = byId("arrows").checked;
  const lines = roofLines(moving, ranges.x);
  const shown = stacks(view.matching);
  const gutter = narrow ? 14 : 10 + 6.7 * Math.max(...lines.map(({ tflops, label }) => (tflops ? label.length : 0)));
  const yLabel = `TFLOP/s, ${basisOf(view.matching).replace("estimate", "partly estimated")}`;
  const frame = logFrame({ width, height: narrow || printing ? 340 : 440, ...ranges, xLabel: "FLOPs for each byte moved", yLabel, gutter });
  filled(frame.area, {}, [lines.map(({ xs, ys, look }) => frame.line(xs, ys, look)), ridgeMark(frame)]);
  if (!narrow) filled(frame.svg, {}, roofLabels(frame, lines, ranges.y));
  const longest = timeOf(stacks(view.run.layers)[0] ?? []);
  const spots = shown.map((stack) => drawStack(frame, stack, (narrow ? 0.7 : 1) * (3.5 + 9 * Math.sqrt(timeOf(stack) / longest))));
  const ring = spots.filter((spot) => spot.selected).map(({ x, y, radius }) => shape("circle", { class: "ring chosen", cx: x, cy: y, r: radius + 6 }));
  filled(frame.area, {}, [moving && arrows(frame), ring]);
  const { left, right, top, bottom } = frame.box;
  const visible = spots.filter(({ x, y }) => x >= left && x <= right && y >= top && y <= bottom);
  const roofKey = narrow && chartKey(lines.map(({ look, label }) => [swatch(shape("path", { d: "M-11 0H11", ...look })), label]));
  showChart(byId("roofline"), frame, visible, roofKey, shown.length && pointKeys(shown.map(([layer]) => layer)));
  zoomByDragging(frame, setZoom);

  const absent = view.matching.filter((layer) => layer.ms && !intensityOf(layer));
  const share = percent(timeOf(absent) / (view.run.ms || 1));
  byId("chart-note").textContent = absent.length ? `Not on the chart, for want of known FLOPs or bytes: ${counted(absent.length, "layer")}, with ${share} of the time.` : "";
  byId("zoom").textContent = zoomed ? "Zoom out" : "Zoom to the slowest layers";
}
