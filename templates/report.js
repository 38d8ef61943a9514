// Start the report's charts, and keep them in step with the theme.

async function startCharts() {
  const data = await inflated("chart-data").json();
  const drawers = document.getElementById("timeline-widget") ? [await startTimeline(data)] : [];
  if (document.getElementById("plotly-js")) await loadPlotly();
  if (data.steps.length) drawers.push(() => drawSteps(data.steps, data.causes));
  if (data.batches.length > 1) drawers.push(() => drawBatches(data.batches));
  if (data.projected.length > 2) drawers.push(() => drawProjectedBatches(data.projected));
  if (data.memory) drawers.push(() => drawMemory(data.memory));
  if (data.roofline) drawers.push(setUpRoofline(data.roofline));
  if (data.operators) drawers.push(() => drawOperatorRoofline(data.operators));
  const drawAll = () => Promise.all(drawers.map((draw) => draw()));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  addEventListener("repaint", drawAll);
  await drawAll();
  document.body.dataset.ready = "true";
}

startCharts();
