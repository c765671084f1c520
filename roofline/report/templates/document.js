drawInEveryTheme(() =>
  data.charts.forEach((chart, index) => {
    const traces = chart.curves.map((curve) => ({
      x: curve.x,
      y: curve.y,
      name: plain(curve.label.length > 44 ? `…${curve.label.slice(-43)}` : curve.label),
      text: curve.hover.map(plain),
      mode: curve.guide ? "lines" : "lines+markers",
      hovertemplate: curve.guide ? "" : "%{text}: %{y:,.3~r}",
      hoverinfo: curve.guide ? "skip" : "all",
      hoverlabel: { namelength: -1 },
      line: {
        color: curve.guide ? colour("ink") : data.palette[curve.colour % data.palette.length],
        dash: ["solid", "dash", "dot", "dashdot"][curve.style % 4],
      },
    }));
    const layout = plotLayout(chart.x_label, chart.y_label);
    const sizes = [...new Set(chart.curves.flatMap((curve) => curve.x))];
    if (!chart.curves.some((curve) => curve.guide) && sizes.length <= 12) layout.xaxis.tickvals = sizes;
    else layout.xaxis.dtick = 1;
    layout.yaxis.dtick = "D2";
    Plotly.react(`chart-${index}`, traces, layout, PLOT_CONFIG);
  }),
);
