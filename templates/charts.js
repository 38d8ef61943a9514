// What all charts share: unpacking, the theme, and text that stays text.

const MIN_LEGEND_SHARE = 0.001; // a smaller part cannot be seen in the chart
const TOOLBAR_PX = 40; // it stands in the right margin, where it covers neither legend nor data
const SERIES_COLOURS = ["#1f77d0", "#e0730b", "#2e9d5c", "#b04fc4", "#d0453a", "#8a8f98"];
const CHART_CONFIG = {
  displaylogo: false,
  showSendToCloud: false,
  responsive: true,
  showTips: false,
  modeBarButtonsToRemove: ["select2d", "lasso2d", "autoScale2d", "zoomIn2d", "zoomOut2d"],
};

function inflated(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function loadPlotly() {
  const script = document.createElement("script");
  script.textContent = await inflated("plotly-js").text();
  document.head.append(script);
}

function withChildren(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Plotly reads labels as markup. It decodes exactly these three entities.
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function timeUnit(ns) {
  return ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : ns >= 1e3 ? [1e3, "µs"] : [1, "ns"];
}

function duration(ns) {
  const [size, unit] = timeUnit(ns);
  return `${Number((ns / size).toPrecision(3))} ${unit}`;
}

function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(name).trim();
}

// Plotly follows the window's width only while a chart is visible.
function fitCharts(fold) {
  for (const chart of fold.open ? fold.querySelectorAll(".js-plotly-plot") : []) Plotly.relayout(chart, { autosize: true });
}
addEventListener("toggle", (event) => fitCharts(event.target), true);

function themedAxis(settings) {
  return { gridcolor: themeColour("--line"), zeroline: false, automargin: true, ...settings };
}

// A chart is drawn again for each theme and for paper. It keeps its zoom while `view` stays, and loses its listeners.
function drawChart(id, traces, settings, view = id) {
  const chart = document.getElementById(id);
  const kept = chart.dataset.view === view ? chart._fullLayout : null;
  const layout = themedLayout(settings);
  const zoom = {};
  for (const axis of kept ? ["xaxis", "yaxis"] : []) {
    if (!kept[axis].autorange && String(kept[axis].range) !== String(layout[axis].range)) zoom[`${axis}.range`] = kept[axis].range;
  }
  chart.dataset.view = view;
  chart.style.height = `${settings.height}px`;
  const drawn = Plotly.newPlot(chart, traces, layout, CHART_CONFIG);
  // Set apart from the layout, so that a double click still leads back to the whole.
  return Object.keys(zoom).length ? Plotly.relayout(chart, zoom) : drawn;
}

function themedLayout(settings) {
  return {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: themeColour("--text"), family: getComputedStyle(document.body).fontFamily, size: 12 },
    margin: { l: 60, r: TOOLBAR_PX, t: 30, b: 44 },
    modebar: { orientation: "v", bgcolor: "rgba(0,0,0,0)", color: themeColour("--muted"), activecolor: themeColour("--link") },
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", traceorder: "normal" },
    showlegend: true,
    hoverlabel: { namelength: -1 },
    ...settings,
  };
}
