// Views are made anew each time, so the focus is put back by its id. The history's entry keeps the selection for Back.
function drawAll() {
  const focused = document.activeElement?.id;
  drawControls();
  drawRoofline();
  drawGap();
  drawBreakdowns();
  drawTable();
  drawDetail();
  byId(focused)?.focus({ preventScroll: true });
  history.replaceState({ run: view.run.label, filters }, "");
}

// Selects the layers that a piece of advice is about, in the run on show if it has them.
function linkAdvice(button) {
  const { finding } = button.dataset;
  const holder = () => [view.run, ...data.runs].find((run) => run.layers.some((layer) => layer.findings.includes(Number(finding))));
  button.hidden = !holder();
  button.onclick = () => {
    Object.assign(filters, NO_FILTERS, { finding });
    showRun(holder());
    byId("explorer").scrollIntoView();
    byId("clear").focus({ preventScroll: true });
  };
}

function linkControls() {
  for (const key of Object.keys(filters).filter(byId)) byId(key).oninput = () => setFilters({ [key]: byId(key).value });
  byId("clear").onclick = () => {
    clearFilters();
    byId("runs").querySelector("[aria-pressed=true]").focus({ preventScroll: true });
  };
  byId("more").onclick = showMore;
  byId("zoom").onclick = () => setZoom(zoomed ? null : zoomToHeaviest());
  byId("arrows").onchange = drawRoofline;
  byId("level").onchange = () => setZoom(null);
  byId("arrows-option").hidden = !runIn("fp16") || !runIn("int8")?.layers.some((layer) => layer.precision === "int8");
  byId("level").hidden = data.runs.every((run) => run.chart.slopes.length < 2);
  addEventListener("keydown", (event) => event.key === "Escape" && view.chosen && closeDetail());
}

// So that nothing is scrolled to a place under the bar.
function trackStickyBar() {
  const bar = byId("selection");
  const height = () => (getComputedStyle(bar).position === "sticky" ? bar.offsetHeight : 0);
  new ResizeObserver(() => document.documentElement.style.setProperty("--selection-height", `${height()}px`)).observe(bar);
}

whenDataIsRead((read) => {
  data = read;
  for (const run of data.runs) {
    run.layers = layersOf(run);
    run.ms = timeOf(run.layers);
  }
  Object.assign(filters, history.state?.filters);
  showRun(data.runs.find((run) => run.label === history.state?.run) ?? data.runs[data.first]);
  linkControls();
  document.querySelectorAll("[data-finding]").forEach(linkAdvice);
  trackStickyBar();
  redrawOnResize(drawRoofline);
});
