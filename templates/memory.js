// The memory that one GPU holds over the capture.

const MIN_CAPACITY_SHARE = 0.25; // with less in use, a line for the capacity would flatten the rest

function drawMemory({ series, capacity_bytes: capacity }) {
  const peak = Math.max(...series.map((level) => level.reserved_bytes));
  const [size, unit] = peak >= 1e9 ? [1e9, "GB"] : [1e6, "MB"];
  const seconds = series.map((level) => level.start_ns / 1e9);
  const line = (name, values, style) => ({
    type: "scatter",
    mode: "lines",
    name,
    x: seconds,
    y: values.map((value) => value / size),
    line: { shape: "hv", ...style },
    hovertemplate: `%{y:.3~r} ${unit}`,
  });
  const traces = [line("reserved", series.map((level) => level.reserved_bytes), { color: SERIES_COLOURS[1] })];
  if (series[0].allocated_bytes !== null) {
    traces.push(line("in tensors", series.map((level) => level.allocated_bytes), { color: SERIES_COLOURS[0] }));
  }
  if (capacity && peak >= MIN_CAPACITY_SHARE * capacity) {
    traces.push(line("capacity", series.map(() => capacity), { color: SERIES_COLOURS[5], dash: "dash" }));
  }
  return drawChart("memory-chart", traces, {
    height: 260,
    xaxis: themedAxis({ title: { text: "Seconds since the capture began" } }),
    yaxis: themedAxis({ title: { text: unit }, rangemode: "tozero" }),
  });
}
