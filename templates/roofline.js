// The roofline for one memory level, or Speed of Light. A click on a point or its name shows its advice.

const SERIES_SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "star"];
const TERA = 1e12;
const ROOFLINE_HEIGHT_PX = 540;
const POINTER_PX = 1.5; // no click is more exact
const LATENCY_BELOW = 0.6;

function pointTrace(name, series, points, modelled) {
  return {
    name,
    x: points.map((point) => point.x),
    y: points.map((point) => point.y),
    customdata: points.map((point) => point.number),
    mode: "markers",
    cliponaxis: false,
    marker: {
      color: SERIES_COLOURS[series % SERIES_COLOURS.length],
      symbol: SERIES_SYMBOLS[series % SERIES_SYMBOLS.length] + (modelled ? "-open" : ""),
      size: points.map((point) => point.size),
      opacity: 0.7,
      line: { width: modelled ? 2 : 1, color: themeColour("--text") },
    },
    hoverinfo: "text",
    hovertext: points.map((point) => [`${point.number}. ${point.name}`, ...point.figures.map((pair) => pair.join(": "))].map(plain).join("<br>")),
  };
}

function roofChart({ level, bandwidth, peaks, modelled }, points) {
  const ridges = bandwidth ? Object.values(peaks).map((peak) => peak / bandwidth) : [];
  const intensities = [...points.map((point) => point.x), ...ridges];
  const [left, right] = [Math.min(...intensities) / 4, Math.max(...intensities) * 8];
  const [roofs, markers] = [[], []];
  const line = (name, x, y, colour, dash) => ({ name, x, y, mode: "lines", line: { color: colour, width: 2, dash }, hoverinfo: "skip" });
  if (bandwidth) {
    const end = ridges.length ? Math.max(...ridges) : right;
    const name = `${level} roof, ${Math.round(bandwidth / 1e9).toLocaleString("en")} GB/s`;
    roofs.push(line(name, [left, end], [(left * bandwidth) / TERA, (end * bandwidth) / TERA], themeColour("--text")));
  }
  [...new Set([...points.map((point) => point.series), ...Object.keys(peaks)])].forEach((key, series) => {
    const [own, peak] = [points.filter((point) => point.series === key), peaks[key] / TERA];
    if (peak) {
      const name = `${key} roof, ${Number(peak.toPrecision(3))} TFLOP/s`;
      const colour = SERIES_COLOURS[series % SERIES_COLOURS.length];
      roofs.push(line(name, [bandwidth ? peaks[key] / bandwidth : left, right], [peak, peak], colour, own.length ? "solid" : "dot"));
    }
    if (own.length) markers.push(pointTrace(`${key} ${modelled ? "operators, modelled" : "kernels"}`, series, own, modelled));
  });
  const axis = (text, range) => themedAxis({ type: "log", title: { text }, range, dtick: 1, tickformat: "~g" });
  // With room for names below the lowest point, and above the highest roof.
  const rates = [...points.map((point) => point.y), ...Object.values(peaks).map((peak) => peak / TERA)];
  const [bottom, top] = [Math.min(...rates) / 5, Math.max(...rates) * 3];
  const intensity = `Arithmetic intensity (FLOP/byte of ${modelled ? "modelled " : ""}${level} traffic)`;
  return [[...roofs, ...markers], { xaxis: axis(intensity, [left, right].map(Math.log10)), yaxis: axis("TFLOP/s", [bottom, top].map(Math.log10)) }];
}

function speedOfLightChart(points) {
  const keys = [...new Set(points.map((point) => point.series))];
  const traces = keys.map((key, series) => pointTrace(key, series, points.filter((point) => point.series === key)));
  const axis = (text) => themedAxis({ title: { text }, range: [0, 1.03], tickformat: ".0%" });
  const label = { text: "latency-bound", textposition: "top left", font: { color: themeColour("--muted") } };
  const latency = { type: "rect", x0: 0, y0: 0, x1: LATENCY_BELOW, y1: LATENCY_BELOW, layer: "below", fillcolor: themeColour("--panel"), line: { width: 0 }, label };
  return [traces, { xaxis: axis("Busiest memory unit, share of its peak"), yaxis: axis("Busiest compute unit, share of its peak"), shapes: [latency] }];
}

// Of points that share a spot, only the one that was clicked starts open.
function pointAdvice(point, open) {
  const link = ([anchor, text], className = "") => withChildren("a", { href: `#${anchor}`, className }, text);
  const line = (...children) => withChildren("p", {}, ...children);
  const findings = point.findings.flatMap((found, index) => [index ? "; " : "Findings that would change it: ", link(found)]);
  return withChildren(
    "details",
    { open },
    withChildren("summary", {}, withChildren("b", { className: "name" }, `${point.number}. ${point.name}`)),
    withChildren("p", { className: "note" }, point.figures.map((pair) => pair.join(": ")).join(" · ")),
    line(...(findings.length ? [...findings, "."] : ["No finding would change it."])),
    ...(point.next_step ? [line(point.next_step)] : []),
    ...(point.kernel ? [line("In the table of kernels: ", link(point.kernel, "name"))] : []),
  );
}

// Plotly prefers the smallest point near the pointer. Here a distance counts in the point's own size.
function pointAt(chart, points, { clientX, clientY }) {
  const [{ xaxis, yaxis }, box] = [chart._fullLayout, chart.getBoundingClientRect()];
  const [x, y] = [clientX - box.left - xaxis._offset, clientY - box.top - yaxis._offset];
  const away = (point) => Math.max(Math.hypot(xaxis.d2p(point.x) - x, yaxis.d2p(point.y) - y), POINTER_PX) / point.size;
  return points.reduce((best, point) => (away(point) < away(best) ? point : best));
}

async function drawPoints(chart, panel, view) {
  panel.replaceChildren();
  chart.hidden = !view.points.length;
  if (chart.hidden) return;
  const longestNs = Math.max(1, ...view.points.map((point) => point.time_ns));
  // Points come with the longest first, so a small one is drawn over a large one.
  const points = view.points.map((point) => ({ ...point, y: view.level ? point.y / TERA : point.y, size: 7 + 13 * Math.sqrt(point.time_ns / longestNs) }));
  const [traces, settings] = view.level ? roofChart(view, points) : speedOfLightChart(points);
  await drawChart(chart.id, traces, { height: ROOFLINE_HEIGHT_PX, hovermode: "closest", ...settings }, view.level ?? "Speed of Light");
  panel.append(withChildren("p", { className: "note" }, "Click a point, or open its name in the table, for its advice. Drag to zoom in on a crowd."));

  const shown = () => points.filter((point) => chart.data.some((trace) => trace.visible !== "legendonly" && trace.customdata?.includes(point.number)));
  const choose = (number) => {
    const spot = spotsOf(chart, shown()).find((own) => own.points.some((point) => point.number === number));
    if (!spot) return;
    panel.replaceChildren(withChildren("div", { className: "callout" }, ...spot.points.map((point) => pointAdvice(point, point.number === number))));
    panel.querySelector("[open]").scrollIntoView({ block: "nearest" });
  };
  // Zooming, resizing and the legend all move the points, and each ends in a new plot.
  let placed = null;
  const label = () => {
    const annotations = pointLabels(chart, shown());
    if (placed === JSON.stringify(annotations)) return null;
    placed = JSON.stringify(annotations);
    return Plotly.relayout(chart, { annotations });
  };
  await label();
  for (const event of ["plotly_afterplot", "plotly_relayout"]) chart.on(event, label);
  chart.on("plotly_click", ({ event }) => choose(pointAt(chart, shown(), event).number));
  chart.on("plotly_clickannotation", (event) => choose(Number(event.annotation.name)));
}

function drawOperatorRoofline(view) {
  return drawPoints(document.getElementById("operator-chart"), document.getElementById("operator-choice"), view);
}

function setUpRoofline(views) {
  const [select, chart, panel] = ["level", "chart", "choice"].map((part) => document.getElementById(`roofline-${part}`));
  const draw = async () => {
    const level = select?.value ?? Object.keys(views)[0];
    for (const table of document.querySelectorAll("#roofline .level")) table.hidden = table.dataset.level !== level;
    await drawPoints(chart, panel, views[level]);
    chart.dataset.level = level;
  };
  select?.addEventListener("change", draw);
  return draw;
}
