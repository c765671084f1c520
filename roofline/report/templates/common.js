const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const PLOT_CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["zoomIn2d", "zoomOut2d", "pan2d", "zoom2d", "resetScale2d"]] };

// Plotly reads some HTML in its labels, and node names come from the model.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function plotLayout(xTitle, yTitle) {
  const axis = (text) => ({ type: "log", title: { text: plain(text), standoff: 6 }, gridcolor: colour("line"), tickformat: ",~r", automargin: true });
  return {
    xaxis: axis(xTitle),
    yaxis: axis(yTitle),
    font: { color: colour("ink"), family: "system-ui, sans-serif" },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 10, r: 10, t: 24, b: 10 },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
    modebar: { bgcolor: "rgba(0,0,0,0)", color: colour("faint"), activecolor: colour("ink") },
    hovermode: "closest",
  };
}

// A chart holds its colours, so it is drawn again when the theme or the medium changes.
function drawInEveryTheme(draw) {
  draw();
  for (const query of ["(prefers-color-scheme: dark)", "print"]) matchMedia(query).addEventListener("change", draw);
}
