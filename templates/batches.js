// Steps against their batch: as measured for each kind of step, and as projected.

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
  return drawChart("batch-chart", traces, {
    height: 300,
    xaxis: themedAxis({ title: { text: "Tokens in a step" }, type: "log", dtick: "D2" }),
    yaxis: themedAxis({ title: { text: unit }, rangemode: "tozero" }),
  });
}

function drawProjectedBatches(points) {
  const traces = [["throughput", "throughput"], ["latency", "time of a step"]].map(([key, name], place) => ({
    type: "scatter",
    mode: "lines+markers",
    name,
    x: points.map((point) => point.batch),
    y: points.map((point) => point[key]),
    text: points.map((point) => (point.fits === false ? ", but it does not fit" : "")),
    marker: { color: SERIES_COLOURS[place], size: 9, symbol: points.map((point) => (point.fits === false ? "x" : "circle")) },
    hovertemplate: "%{y:.3~r}× at %{x} times the batch%{text}",
  }));
  return drawChart("projection-chart", traces, {
    height: 300,
    xaxis: themedAxis({ title: { text: "Times today's batch" }, type: "log", tickvals: points.map((point) => point.batch) }),
    yaxis: themedAxis({ title: { text: "Times today's" }, rangemode: "tozero" }),
  });
}
