// Charts on log-log axes, as SVG. Their colours are the style sheet's, so they follow the theme.
const PAPER_WIDTH = 700;
const LEAST_WIDTH = 240; // a hidden frame has none
const REACH = 28; // in pixels: a pointer this near a point is on it

const widthOf = (host) => Math.max(host.clientWidth, LEAST_WIDTH);
const tickLabel = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 5, notation: value >= 1e5 ? "compact" : "standard" });

// The finest round numbers that leave room for their labels.
function logTicks([low, high], place, room) {
  const decades = Array.from({ length: Math.ceil(Math.log10(high / low)) + 2 }, (_, i) => 10 ** (Math.floor(Math.log10(low)) + i));
  const between = (steps) => decades.flatMap((decade) => steps.map((step) => step * decade));
  const evenly = (count) => between(Array.from({ length: count }, (_, i) => 1 + (9 * i) / count));
  const choices = [evenly(180), evenly(90), evenly(45), evenly(18), evenly(9), between([1, 1.5, 2, 3, 5, 7]), between([1, 2, 5]), decades];
  const roomy = (ticks) => ticks.every((tick, i) => !i || Math.abs(place(tick) - place(ticks[i - 1])) >= room);
  const inRange = choices.map((ticks) => ticks.filter((tick) => tick >= low && tick <= high));
  return inRange.find(roomy) ?? spaced(inRange.at(-1), place, room);
}

function spaced(ticks, place, room) {
  const kept = [];
  for (const tick of ticks) if (!kept.length || Math.abs(place(tick) - place(kept.at(-1))) >= room) kept.push(tick);
  return kept;
}

function logScale([low, high], from, to) {
  const place = (value) => from + ((to - from) * Math.log(value / low)) / Math.log(high / low);
  place.invert = (pixel) => low * (high / low) ** ((pixel - from) / (to - from));
  return place;
}

// Empty axes. What is added to `area` is cut off at them. `gutter` is room for labels on their right.
function logFrame({ width, height, x, y, xLabel, yLabel, xTicks, gutter = 14 }) {
  const box = { left: 56, right: width - gutter, top: 10, bottom: height - 40 };
  const [placeX, placeY] = [logScale(x, box.left, box.right), logScale(y, box.bottom, box.top)];
  const size = { width: box.right - box.left, height: box.bottom - box.top };
  const area = shape("svg", { x: box.left, y: box.top, ...size, viewBox: `${box.left} ${box.top} ${size.width} ${size.height}` });
  const svg = shape(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, "aria-hidden": true },
    (xTicks ? spaced(xTicks, placeX, 40) : logTicks(x, placeX, 48)).map((tick) => [
      shape("path", { class: "grid", d: `M${placeX(tick)} ${box.top}V${box.bottom}` }),
      shape("text", { x: placeX(tick), y: box.bottom + 16, "text-anchor": "middle" }, tickLabel(tick)),
    ]),
    logTicks(y, placeY, 30).map((tick) => [
      shape("path", { class: "grid", d: `M${box.left} ${placeY(tick)}H${box.right}` }),
      shape("text", { x: box.left - 5, y: placeY(tick) + 4, "text-anchor": "end" }, tickLabel(tick)),
    ]),
    shape("text", { x: (box.left + box.right) / 2, y: height - 5, "text-anchor": "middle" }, xLabel),
    shape("text", { transform: `translate(11 ${(box.top + box.bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, yLabel),
    area,
  );
  const line = (xs, ys, attributes) => shape("polyline", { points: xs.map((value, i) => `${placeX(value)},${placeY(ys[i])}`).join(" "), ...attributes });
  return { svg, area, box, width, placeX, placeY, line };
}

function rangeOf(values, margin) {
  const [low, high] = values.reduce(([least, most], value) => [Math.min(least, value), Math.max(most, value)], [Infinity, 0]);
  return [low / margin, high * margin];
}

const swatch = (...shapes) => shape("svg", { width: 22, height: 16, viewBox: "-11 -8 22 16", "aria-hidden": true }, shapes);
const chartKey = (entries) => element("p", { class: "chart-key" }, entries.filter(Boolean).map(([mark, label]) => element("span", {}, mark, label)));

function positionIn(frame, event) {
  const bounds = frame.svg.getBoundingClientRect();
  return [event.clientX - bounds.left, event.clientY - bounds.top].map((offset) => (offset * frame.width) / bounds.width);
}

// Shows a frame, and lets a mouse, a finger or the arrow keys read its spots: each an x, a y, a text and perhaps a `choose`.
function showChart(host, frame, spots, ...keys) {
  const tip = element("div", { class: "tip", role: "status" });
  const cursor = shape("circle", { class: "ring", r: 0 });
  frame.svg.append(cursor);
  refill(filled(host, { tabindex: 0, role: "group" }, []), frame.svg, tip, ...keys);
  let current = spots.find((spot) => spot.selected);

  function point(spot) {
    tip.textContent = spot?.text() ?? "";
    filled(cursor, { r: spot ? 8 : 0, cx: spot?.x, cy: spot?.y }, []);
    if (!spot) return;
    current = spot;
    tip.style.left = 0;
    tip.style.left = `${Math.max(0, Math.min(spot.x - tip.offsetWidth / 2, host.clientWidth - tip.offsetWidth - 1))}px`;
    tip.style.top = `${spot.y + 18}px`;
  }

  function nearest(event) {
    const [x, y] = positionIn(frame, event);
    const distance = (spot) => Math.hypot(spot.x - x, spot.y - y);
    return spots.filter((spot) => distance(spot) < REACH).sort((a, b) => distance(a) - distance(b))[0];
  }

  frame.svg.onpointermove = (event) => event.pointerType === "mouse" && point(nearest(event));
  frame.svg.onpointerleave = host.onblur = () => point(undefined);
  frame.svg.onclick = (event) => {
    const spot = nearest(event);
    point(spot);
    spot?.choose?.();
  };
  host.onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (step) point(spots.at(current ? (spots.indexOf(current) + step) % spots.length : 0));
    else if (event.key === "Enter") current?.choose?.();
  };
}

// Calls `zoom` with the ranges of a box that the mouse drags.
function zoomByDragging(frame, zoom) {
  frame.svg.onpointerdown = (down) => {
    if (down.pointerType !== "mouse" || down.button) return;
    const start = positionIn(frame, down);
    const marked = frame.area.appendChild(shape("path", { class: "dragged" }));
    const corners = (event) => positionIn(frame, event).map((end, axis) => [start[axis], end].sort((a, b) => a - b));
    const drag = (event) => {
      const [[left, right], [top, bottom]] = corners(event);
      marked.setAttribute("d", `M${left} ${top}H${right}V${bottom}H${left}Z`);
    };
    const drop = (event) => {
      removeEventListener("pointermove", drag);
      marked.remove();
      const [xs, ys] = corners(event);
      if (xs[1] - xs[0] > 10 && ys[1] - ys[0] > 10) zoom({ x: xs.map(frame.placeX.invert), y: ys.map(frame.placeY.invert).reverse() });
    };
    addEventListener("pointermove", drag);
    addEventListener("pointerup", drop, { once: true });
  };
}
