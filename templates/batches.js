// The time of a step against its tokens, for each kind of step.

function drawBatches(points) {
  const [size, unit] = timeUnit(Math.max(...points.map((point) => point.step_ns)));
  const traces = ["prefill", "decode", "mixed"].flatMap((kind, place) => {
    const own = points.filter((point) => point.kind === kind);
    const trace = {
      type: "scatter",
      mode: "markers",
      name: kind,
      showlegend: true,
      x: own.map((point) => point.tokens),
      y: own.map((point) => point.step_ns / size),
      customdata: own.map((point) => point.count),
      marker: { color: SERIES_COLOURS[place], size: 9, symbol: ["square", "circle", "diamond"][place] },
      hovertemplate: `%{x} tokens: %{y:.3~r} ${unit}, the mean of %{customdata}`,
    };
    return own.length ? [trace] : [];
  });
  const layout = themedLayout({
    height: 300,
    xaxis: themedAxis({ title: { text: "Tokens in a step" }, type: "log", dtick: "D2" }),
    yaxis: themedAxis({ title: { text: unit }, rangemode: "tozero" }),
  });
  const chart = document.getElementById("batch-chart");
  chart.style.height = `${layout.height}px`;
  return Plotly.newPlot(chart, traces, layout, CHART_CONFIG);
}
