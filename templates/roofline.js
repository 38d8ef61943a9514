// The roofline for one memory level, or Speed of Light where there are no FLOP counts.

const LEVEL_NAMES = { dram: "DRAM", l2: "L2", l1: "L1", sol: "Speed of Light" };
const SERIES_SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "star"];
const TERA = 1e12;

function percentText(share) {
  return `${Number((share * 100).toPrecision(2))}%`;
}

function pointTrace(name, series, points, x, y, longestNs) {
  return {
    name,
    x: points.map(x),
    y: points.map(y),
    mode: "markers",
    cliponaxis: false,
    marker: {
      color: SERIES_COLOURS[series % SERIES_COLOURS.length],
      symbol: SERIES_SYMBOLS[series % SERIES_SYMBOLS.length] + (points[0].modelled ? "-open" : ""),
      size: points.map((point) => 8 + 24 * Math.sqrt(point.time_ns / longestNs)),
      opacity: 0.75,
      line: { width: points[0].modelled ? 2 : 1, color: themeColour("--text") },
    },
    hoverinfo: "text",
    hovertext: points.map((point) =>
      [
        plain(point.kernel),
        `${duration(point.time_ns)} in all`,
        point.bound && `bound by ${point.bound}; busiest unit ${percentText(point.bound_share)}`,
        point.flops_per_s && `${Number((point.flops_per_s / TERA).toPrecision(3))} TFLOP/s${point.modelled ? ", modelled" : point.estimated ? ", estimated" : ""}`,
        point.roof_share && `${percentText(point.roof_share)} of its roof`,
      ].filter(Boolean).join("<br>"),
    ),
  };
}

function roofChart(roofline, level, longestNs) {
  const points = roofline.points.filter((point) => point.flops_per_byte[level]);
  const [peaks, bandwidth] = [roofline.peak_flops_per_s, roofline.peak_bytes_per_s[level]];
  const ridges = bandwidth ? Object.values(peaks).map((peak) => peak / bandwidth) : [];
  const intensities = [...points.map((point) => point.flops_per_byte[level]), ...ridges];
  const [left, right] = [Math.min(...intensities) / 4, Math.max(...intensities) * 8];
  const keys = [...new Set([...points.map((point) => point.precision), ...Object.keys(peaks)])];
  const traces = [];
  const line = (name, x, y, colour, dash) => ({ name, x, y, mode: "lines", line: { color: colour, width: 2, dash }, hoverinfo: "name" });
  if (bandwidth) {
    const end = ridges.length ? Math.max(...ridges) : right;
    const name = `${LEVEL_NAMES[level]}, ${Math.round(bandwidth / 1e9).toLocaleString("en")} GB/s`;
    traces.push(line(name, [left, end], [(left * bandwidth) / TERA, (end * bandwidth) / TERA], themeColour("--text")));
  }
  keys.forEach((key, series) => {
    const own = points.filter((point) => point.precision === key);
    const peak = peaks[key] / TERA;
    if (peak) {
      const name = `${roofline.names[key]} roof, ${Number(peak.toPrecision(3))} TFLOP/s`;
      const colour = SERIES_COLOURS[series % SERIES_COLOURS.length];
      traces.push(line(name, [bandwidth ? peaks[key] / bandwidth : left, right], [peak, peak], colour, own.length ? "solid" : "dot"));
    }
    if (own.length) {
      const [x, y] = [(point) => point.flops_per_byte[level], (point) => point.flops_per_s / TERA];
      traces.push(pointTrace(`${roofline.names[key]} ${own[0].modelled ? "operators, modelled" : "kernels"}`, series, own, x, y, longestNs));
    }
  });
  const axis = (text, range) => themedAxis({ type: "log", title: { text }, range, dtick: 1, tickformat: "~g" });
  return [traces, { xaxis: axis(`FLOP a byte of ${LEVEL_NAMES[level]} traffic`, [left, right].map(Math.log10)), yaxis: axis("TFLOP/s") }];
}

function speedOfLightChart(roofline, longestNs) {
  const points = roofline.points.filter((point) => point.compute_share !== null && point.memory_share !== null);
  const traces = [...new Set(points.map((point) => point.bound))].map((bound, series) => {
    const own = points.filter((point) => point.bound === bound);
    return pointTrace(`bound by ${bound}`, series, own, (point) => point.memory_share, (point) => point.compute_share, longestNs);
  });
  const axis = (text) => themedAxis({ title: { text }, range: [0, 1.03], tickformat: ".0%" });
  const latency = { type: "rect", x0: 0, y0: 0, x1: 0.6, y1: 0.6, layer: "below", fillcolor: themeColour("--panel"), line: { width: 0 } };
  const label = { x: 0.01, y: 0.57, xanchor: "left", text: "latency-bound", showarrow: false };
  return [traces, { xaxis: axis("Busiest memory unit"), yaxis: axis("Busiest compute unit"), shapes: [latency], annotations: [label] }];
}

async function drawOperatorRoofline(roofline) {
  const chart = document.getElementById("operator-chart");
  const [traces, settings] = roofChart(roofline, "dram", Math.max(1, ...roofline.points.map((point) => point.time_ns)));
  settings.xaxis.title.text = "FLOP a byte of the least DRAM traffic";
  chart.style.height = "460px";
  await Plotly.newPlot(chart, traces, themedLayout({ height: 460, hovermode: "closest", ...settings }), CHART_CONFIG);
}

function setUpRoofline(roofline) {
  const [select, chart] = ["roofline-level", "roofline-chart"].map((id) => document.getElementById(id));
  const shows = (level) => (point) => (level === "sol" ? point.compute_share !== null && point.memory_share !== null : point.flops_per_byte[level]);
  const levels = Object.keys(LEVEL_NAMES).filter((level) => roofline.points.some(shows(level)));
  select.append(...levels.map((level) => new Option(LEVEL_NAMES[level], level)));
  select.closest("p").hidden = levels.length < 2;
  const longestNs = Math.max(1, ...roofline.points.map((point) => point.time_ns));
  const draw = async () => {
    if (!levels.length) return;
    const [traces, settings] = select.value === "sol" ? speedOfLightChart(roofline, longestNs) : roofChart(roofline, select.value, longestNs);
    chart.style.height = "460px";
    await Plotly.newPlot(chart, traces, themedLayout({ height: 460, hovermode: "closest", ...settings }), CHART_CONFIG);
    chart.dataset.level = select.value;
  };
  select.addEventListener("change", draw);
  return draw;
}
