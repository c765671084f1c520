// From the roofline to the forecast or the measured time, as cost/gap.py splits it.
const SMALL_CAUSE = 0.01; // of the time

function summedGap(layers) {
  const causes_ms = {};
  for (const { gap } of layers) {
    for (const [cause, ms] of Object.entries(gap.causes_ms)) causes_ms[cause] = (causes_ms[cause] ?? 0) + ms;
  }
  const total = (key) => sum(layers, (layer) => layer.gap[key]);
  const timed = layers.some((layer) => layer.gap.unexplained_ms !== null);
  return { roofline_ms: total("roofline_ms"), causes_ms, forecast_ms: total("forecast_ms"), unexplained_ms: timed ? total("unexplained_ms") : null };
}

const endOf = (gap) => gap.forecast_ms + (gap.unexplained_ms ?? 0);

// The largest first, and the small ones as one.
function rankedCauses(gap) {
  const causes = Object.entries(gap.causes_ms).map(([cause, ms]) => ({ ...data.gap_causes[cause], ms })).sort((a, b) => b.ms - a.ms);
  const small = causes.filter(({ ms }) => Math.abs(ms) < SMALL_CAUSE * endOf(gap));
  const shows = ({ ms }) => Math.abs(ms) >= (SMALL_CAUSE / 10) * endOf(gap);
  if (small.length < 2) return causes.filter(shows);
  const rest = { label: counted(small.length, "small cause"), colour: "var(--conversion)", ms: sum(small, ({ ms }) => ms) };
  return [...causes.filter((cause) => !small.includes(cause)), rest].filter(shows);
}

// A waterfall. `basis` is that of its end, and `brief` leaves out what each cause means.
function gapTable(gap, basis, brief) {
  let reached = gap.roofline_ms;
  const step = (cause) => ({ ...cause, from: reached, to: (reached += cause.ms), time: `${cause.ms < 0 ? "−" : "+"}${roughDuration(Math.abs(cause.ms))}` });
  const total = (label, time, meaning) => ({ label, time, meaning, total: true, colour: "var(--ink)", from: 0, to: reached, ms: reached });
  const rows = [
    total("Roofline", duration(gap.roofline_ms), "The time at the data sheet's peaks."),
    ...rankedCauses(gap).map(step),
    total("Forecast", roughDuration(gap.forecast_ms)),
  ];
  if (gap.unexplained_ms !== null) {
    const meaning = gap.unexplained_ms < 0 ? "It ran faster than its forecast." : "It took this much beyond its forecast, for no known cause.";
    rows.push(step({ label: "Unexplained", colour: "var(--float)", ms: gap.unexplained_ms, meaning }));
    rows.push(total(basis === "estimate" ? "Estimate" : "Measured", durationAs(endOf(gap), basis)));
  }
  const longest = Math.max(...rows.map((row) => row.to)) || 1;
  const across = (ms) => `${(100 * Math.max(ms, 0)) / longest}%`;
  const share = (part) => (part <= -0.005 ? "−" : "") + percent(Math.abs(part));
  const cells = ({ label, meaning, colour, from, to, time, ms }) => [
    element("th", { scope: "row", title: brief ? meaning : null }, label, !brief && meaning && element("small", {}, meaning)),
    element("td", {}, element("i", { style: `margin-left:${across(Math.min(from, to))};width:${across(Math.abs(to - from))};background:${colour}` })),
    element("td", { class: "number" }, time),
    !brief && element("td", { class: "number faint" }, share(ms / (endOf(gap) || 1))),
  ];
  return element("table", { class: "gap" }, element("tbody", {}, rows.map((row) => element("tr", { class: row.total ? "total" : null }, cells(row)))));
}

function drawGap() {
  const gap = isFiltered() ? summedGap(view.matching) : view.run.gap;
  const timed = gap.unexplained_ms !== null;
  const basis = isFiltered() || !timed ? basisOf(view.matching) : "measured";
  const known = view.matching.some((layer) => layer.demand);
  byId("gap-title").textContent = `What can be won back: from the roofline to the ${timed ? "measured time" : "forecast"}`;
  const subject = isFiltered() ? "The selection" : "The model";
  const times = `${subject} takes ${describedTime(endOf(gap), basis)}, against a roofline of ${duration(gap.roofline_ms)}.`;
  const causes = known ? "The causes are the forecast's, and add up before rounding." : "What it asks of the GPU is not known, so no cause can be named.";
  const unknown = timeOf(view.matching.filter((layer) => !layer.bound));
  const rest = known && timed && unknown ? ` What is unexplained includes ${duration(unknown)} in layers whose work is not known.` : "";
  byId("gap-summary").textContent = view.matching.length ? `${times} ${causes}${rest}` : "No layer matches.";
  refill(byId("gap"), known && gapTable(gap, basis, false));
}
