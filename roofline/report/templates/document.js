const DASHES = [null, "7 4", "2 3", "8 3 2 3"];

function lookOf(curve, palette) {
  const dashes = { "stroke-dasharray": DASHES[curve.style % DASHES.length] };
  if (curve.shown === "guide") return { class: "guide", ...dashes };
  return { fill: "none", stroke: palette[curve.colour % palette.length], "stroke-width": 2, ...dashes };
}

// Ticks at the sizes themselves, where they are few.
function sizeTicks(chart) {
  const sizes = [...new Set(chart.curves.filter((curve) => curve.shown === "data").flatMap((curve) => curve.x))].sort((a, b) => a - b);
  return sizes.length <= 16 && sizes.every(Number.isInteger) ? sizes : null;
}

function drawLines(host, chart, palette) {
  const values = (axis) => chart.curves.flatMap((curve) => curve[axis]).filter((value) => value > 0);
  const ranges = { x: rangeOf(values("x"), 1.15), y: rangeOf(values("y"), 1.25) };
  const width = printing ? PAPER_WIDTH / 1.7 : widthOf(host);
  const frame = logFrame({ width, height: 300, ...ranges, xLabel: chart.x_label, yLabel: chart.y_label, xTicks: sizeTicks(chart) });
  const spots = [];
  const keys = chart.curves.map((curve) => {
    const look = lookOf(curve, palette);
    const places = curve.x.map((x, i) => ({ cx: frame.placeX(x), cy: frame.placeY(curve.y[i]) }));
    if (curve.shown === "chosen") {
      filled(frame.area, {}, places.map((place) => shape("circle", { class: "ring chosen", r: 9, ...place })));
      return [swatch(shape("circle", { class: "ring", r: 6 })), curve.label];
    }
    frame.area.append(frame.line(curve.x, curve.y, look));
    if (curve.shown === "data") {
      filled(frame.area, {}, places.map((place) => shape("circle", { class: "point", r: 3.5, fill: look.stroke, ...place })));
      spots.push(...places.map(({ cx, cy }, i) => ({ x: cx, y: cy, text: () => `${curve.label}\n${curve.hover[i]}: ${rough(curve.y[i])} ${chart.y_label}` })));
    }
    return [swatch(shape("path", { d: "M-11 0H11", ...look })), curve.label];
  });
  showChart(host, frame, spots, chartKey(keys));
}

whenDataIsRead(({ charts, palette }) => {
  const draw = () => charts.forEach((chart, index) => drawLines(byId(`chart-${index}`), chart, palette));
  draw();
  redrawOnResize(draw);
});
