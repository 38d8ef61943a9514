// One bar for each step, stacked by cause.

function drawSteps(steps, causes) {
  const meanNs = (group, cause) => (group.ledger[cause] ?? 0) / group.count;
  const present = Object.keys(causes).filter((cause) => steps.some((group) => group.ledger[cause]));
  const totalsNs = steps.map((group) => present.reduce((sum, cause) => sum + meanNs(group, cause), 0));
  const longestNs = Math.max(...totalsNs);
  const [size, unit] = timeUnit(longestNs);
  const grouped = steps[0].count > 1;
  const traces = present.map((cause) => ({
    type: "bar",
    name: causes[cause].label,
    showlegend: steps.some((group) => meanNs(group, cause) >= MIN_LEGEND_SHARE * longestNs),
    x: steps.map((group) => group.first),
    y: steps.map((group) => meanNs(group, cause) / size),
    marker: { color: causes[cause].colour, line: { width: 0 } },
    customdata: totalsNs.map((time) => time / size),
    hovertemplate: `step %{x}: %{y:.3~r} of its %{customdata:.3~r} ${unit}`,
  }));
  const drawn = drawChart("steps-chart", traces, {
    height: 300,
    barmode: "stack",
    bargap: steps.length > 120 ? 0 : 0.12,
    xaxis: themedAxis({
      title: { text: grouped ? `Step (each bar is the mean of ${steps[0].count})` : "Step" },
      dtick: steps.length < 12 && !grouped ? 1 : undefined,
    }),
    yaxis: themedAxis({ title: { text: unit } }),
  });
  const chart = document.getElementById("steps-chart");
  chart.on("plotly_click", ({ points }) => dispatchEvent(new CustomEvent("showsteps", { detail: steps[points[0].pointIndex] })));
  return drawn;
}
