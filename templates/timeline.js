// The timeline: a band of shares by cause, above lanes of events.

const HOST_STYLES = {
  call: { label: "CUDA call", colour: "#7f8c9b" },
  blocked: { label: "host blocked on the GPU", colour: "#3f4f73" },
  os: { label: "OS or MPI call", colour: "#c9b79c" },
  nvtx: { label: "NVTX range", colour: "#b9cfe3" },
  nvtxAlternate: { label: "NVTX range", colour: "#d6e3ef" },
  many: { label: "many short events", colour: "#9aa5a0" },
};
const LANE_PX = 22;
const BAND_PX = 110;
const CHARACTER_PX = 7;

function bandTraces(view, causes, toAxis) {
  return Object.entries(view.shares).map(([cause, shares]) => ({
    x: view.edges.map(toAxis),
    y: [...shares, shares.at(-1)],
    yaxis: "y2",
    name: causes[cause].label,
    legendgroup: causes[cause].label,
    showlegend: shares.reduce((sum, share) => sum + share) >= MIN_LEGEND_SHARE * shares.length,
    stackgroup: "band",
    mode: "lines",
    line: { shape: "hv", width: 0, color: causes[cause].colour },
    fillcolor: causes[cause].colour,
    hoverinfo: "skip",
  }));
}

function metricTraces(view, toAxis) {
  const middles = view.edges.slice(1).map((edge, bin) => toAxis((edge + view.edges[bin]) / 2));
  return Object.entries(view.metrics).map(([name, values], series) => ({
    name,
    x: middles,
    y: values,
    yaxis: "y3",
    mode: "lines",
    connectgaps: true,
    line: { width: 1.5, color: SERIES_COLOURS[series], dash: ["solid", "dot", "solid", "dash"][series] },
    hovertemplate: "%{y:.0%}",
  }));
}

// One thick line for each style, broken between events: thousands of bars would be slow to draw.
function laneTraces(view, causes, toAxis) {
  const traces = new Map();
  view.lanes.forEach((lane, row) =>
    lane.start.forEach((start, index) => {
      // Neighbouring ranges would read as one in a single colour.
      const style = lane.style[index] === "nvtx" && index % 2 ? "nvtxAlternate" : lane.style[index];
      if (!traces.has(style)) {
        const { label, colour } = causes[style] ?? HOST_STYLES[style];
        traces.set(style, {
          x: [], y: [], hovertext: [],
          name: label,
          legendgroup: label,
          showlegend: style in HOST_STYLES && style !== "nvtxAlternate",
          mode: "lines",
          line: { color: colour, width: LANE_PX - 5, simplify: false },
          hoverinfo: "text",
        });
      }
      const trace = traces.get(style);
      const length = lane.length[index];
      const at = ((view.origin + start) / 1e9).toFixed(6);
      const text = `${plain(lane.texts[lane.text[index]])}<br>${duration(length)} at ${at} s`;
      const [from, to] = [Math.max(start, 0), Math.min(start + length, view.length)];
      // Long events get more points, since only points answer to the pointer.
      const pieces = 1 + Math.ceil(((to - from) / view.length) * 40);
      for (let piece = 0; piece <= pieces; piece++) {
        trace.x.push(toAxis(from + ((to - from) * piece) / pieces));
        trace.y.push(row);
        trace.hovertext.push(text);
      }
      for (const values of [trace.x, trace.y, trace.hovertext]) values.push(null);
    }),
  );
  return [...traces.values()];
}

// Names on the events that are wide enough for them in the visible range.
function eventLabels(view, causes, toAxis, [low, high], widthPx) {
  const labels = [];
  view.lanes.forEach((lane, row) =>
    lane.start.forEach((start, index) => {
      const [from, to] = [Math.max(toAxis(start), low), Math.min(toAxis(start + lane.length[index]), high)];
      const room = Math.floor((((to - from) / (high - low)) * widthPx) / CHARACTER_PX) - 1;
      const style = lane.style[index];
      if (room < 4 || style === "many") return;
      const name = lane.name.startsWith("Idle") ? causes[style].label : lane.texts[lane.text[index]];
      labels.push({
        x: (from + to) / 2,
        y: row,
        text: plain(name.length > room ? `${name.slice(0, room - 1)}…` : name),
        showarrow: false,
        font: { size: 11, color: causes[style]?.ink ?? (style === "blocked" ? "#fff" : "#000") },
      });
    }),
  );
  return labels;
}

async function drawTimeline(id, causes) {
  const chart = document.getElementById("timeline-chart");
  const view = JSON.parse(await unpack(`view-${id}`));
  const toAxis = (ns) => (view.origin + ns) / 1e9;
  const range = [toAxis(0), toAxis(view.length)];
  const lanesPx = Math.max(view.lanes.length, 1) * LANE_PX;
  const metricsPx = Object.keys(view.metrics).length ? BAND_PX : 0;
  const plotPx = lanesPx + BAND_PX + metricsPx + 12;
  const labels = (visible) => eventLabels(view, causes, toAxis, visible, chart.clientWidth - 160);
  const height = plotPx + 110;
  const layout = themedLayout({
    height,
    margin: { l: 140, r: 16, t: 66, b: 44 },
    hovermode: "closest",
    xaxis: themedAxis({ range, title: { text: "Seconds since the capture began" }, showgrid: false, tickformat: "~f", ticks: "outside" }),
    yaxis: themedAxis({
      domain: [0, lanesPx / plotPx],
      range: [view.lanes.length - 0.5, -0.5],
      tickvals: view.lanes.map((_, row) => row),
      ticktext: view.lanes.map((lane) => plain(lane.name)),
      fixedrange: true,
    }),
    yaxis2: themedAxis({ domain: [1 - BAND_PX / plotPx, 1], range: [0, 1], tickformat: ".0%", dtick: 0.5, fixedrange: true, title: { text: "GPU time" } }),
    yaxis3: themedAxis({
      visible: metricsPx > 0,
      domain: [(lanesPx + 12) / plotPx, (lanesPx + Math.max(metricsPx - 8, 13)) / plotPx],
      rangemode: "tozero", tickformat: ".0%", nticks: 4, fixedrange: true, title: { text: "GPU metrics" },
    }),
    shapes: (view.marked ?? []).map((ns) => ({
      type: "line", x0: toAxis(ns), x1: toAxis(ns), yref: "paper", y0: 0, y1: 1,
      line: { color: themeColour("--text"), width: 1.5, dash: "dash" },
    })),
    annotations: labels(range),
  });
  chart.style.height = `${height}px`;
  await Plotly.newPlot(chart, [...bandTraces(view, causes, toAxis), ...metricTraces(view, toAxis), ...laneTraces(view, causes, toAxis)], layout, CHART_CONFIG);
  chart.on("plotly_relayout", (change) => {
    if (!("annotations" in change)) Plotly.relayout(chart, { annotations: labels(chart.layout.xaxis.range) });
  });
  const notes = [...new Set(view.lanes.map((lane) => lane.note).filter(Boolean))];
  document.getElementById("timeline-note").textContent = [`This view spans ${duration(view.length)}.`, ...notes].join(" ");
  chart.dataset.view = id;
}

function moveTimeline(move) {
  const chart = document.getElementById("timeline-chart");
  const [low, high] = chart.layout.xaxis.range;
  const [before, after] = { in: [0.25, -0.25], out: [-0.5, 0.5], left: [-0.5, -0.5], right: [0.5, 0.5] }[move];
  Plotly.relayout(chart, { "xaxis.range": [low + before * (high - low), high + after * (high - low)] });
}

function setUpTimeline(causes) {
  const select = document.getElementById("timeline-view");
  const draw = () => drawTimeline(select.value, causes);
  select.addEventListener("change", draw);
  for (const link of document.querySelectorAll("a[data-view]")) {
    link.addEventListener("click", () => {
      select.value = link.dataset.view;
      draw();
    });
  }
  for (const button of document.querySelectorAll("button[data-move]")) {
    button.addEventListener("click", () => moveTimeline(button.dataset.move));
  }
  return draw;
}
