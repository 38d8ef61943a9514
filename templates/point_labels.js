// Names beside the points of a scatter chart, placed so that they cover no point, no other name and no line to a name.

const LABEL_FONT_PX = 11;
const LABEL_HEIGHT_PX = 17;
const MAX_LABEL_CHARS = 32;
const MAX_LABELS = 20; // with more, the lines to them become a thicket
const LABEL_DISTANCES_PX = [8, 24, 44, 68, 96, 130];
const LABEL_ANGLES = [0, 90, 45, 180, 135, -90, -45, -135, 22, 68, 112, 158, -22, -68, -112, -158].map((degrees) => (degrees * Math.PI) / 180);
const LINE_STEP_PX = 4; // lines are tested as dots, closer than any label is high
const SAME_SPOT_PX = 7; // closer points cannot be told apart, so they share a label and a click

// Kernels' names differ at both ends.
function clippedInTheMiddle(name) {
  const [chars, half] = [[...name], MAX_LABEL_CHARS / 2];
  return chars.length > MAX_LABEL_CHARS ? `${chars.slice(0, half - 1).join("")}…${chars.slice(-half).join("")}` : name;
}

// The points in view, in groups that lie on one spot. Earlier points lead their groups.
function spotsOf(chart, points) {
  const { xaxis, yaxis, _size: area } = chart._fullLayout;
  const spots = [];
  for (const point of points) {
    const [x, y] = [xaxis.d2p(point.x), yaxis.d2p(point.y)];
    if (!(x >= -1 && x <= area.w + 1 && y >= -1 && y <= area.h + 1)) continue;
    const spot = spots.find((other) => Math.hypot(other.x - x, other.y - y) < SAME_SPOT_PX);
    if (spot) spot.points.push(point);
    else spots.push({ x, y, radius: point.size / 2, points: [point] });
  }
  return spots;
}

function boxesMeet(a, b) {
  return Math.abs(a.x - b.x) < (a.width + b.width) / 2 && Math.abs(a.y - b.y) < (a.height + b.height) / 2;
}

function dotsAlong(from, to) {
  const count = Math.min(Math.ceil(Math.hypot(to.x - from.x, to.y - from.y) / LINE_STEP_PX), 2000) || 1; // zoom makes lines of any length
  const along = (axis, step) => from[axis] + ((to[axis] - from[axis]) * step) / count;
  return Array.from({ length: count }, (_, step) => ({ x: along("x", step), y: along("y", step), width: 2, height: 2 }));
}

// The places for a label, the nearest first. Its line ends on the side that faces the spot.
function* placesAround(spot, width, area) {
  for (const distance of LABEL_DISTANCES_PX) {
    for (const angle of LABEL_ANGLES) {
      const [across, down, reach] = [Math.cos(angle), Math.sin(angle), spot.radius + distance];
      const side = Math.abs(across) < 0.01 ? 0 : Math.sign(across);
      const end = { x: spot.x + across * reach, y: spot.y + down * (reach + LABEL_HEIGHT_PX / 2) };
      const box = { x: end.x + (side * width) / 2, y: end.y, width, height: LABEL_HEIGHT_PX };
      const inside = box.x >= width / 2 && box.x <= area.w - width / 2 && box.y >= box.height / 2 && box.y <= area.h - box.height / 2;
      if (inside) yield { box, end, side, line: dotsAlong(spot, end) };
    }
  }
}

// Plotly annotations, named by their points' numbers. Earlier points choose first; one with no room for its name gets its number.
function pointLabels(chart, points) {
  const { xaxis, yaxis, _size: area, font } = chart._fullLayout;
  const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: `${LABEL_FONT_PX}px ${font.family}` });
  const spots = spotsOf(chart, points);
  const ends = (trace) => trace.x.map((x, index) => ({ x: xaxis.d2p(x), y: yaxis.d2p(trace.y[index]) }));
  const roofs = chart.data.filter((trace) => trace.mode === "lines").flatMap((trace) => dotsAlong(...ends(trace)));
  const taken = spots.map(({ x, y, radius }) => ({ x, y, width: 2 * radius, height: 2 * radius }));
  const [labels, boxes] = [[], []];
  const meets = (box, others) => others.some((other) => boxesMeet(box, other));
  for (const spot of spots.slice(0, MAX_LABELS)) {
    const [point, more] = [spot.points[0], spot.points.length > 1 ? ` and ${spot.points.length - 1} more` : ""];
    for (const text of [`${point.number}. ${clippedInTheMiddle(point.name)}${more}`, `${point.number}${more}`]) {
      const places = [...placesAround(spot, ruler.measureText(text).width + 8, area)];
      const free = places.filter(({ box, line }) => !meets(box, taken) && !line.some((dot) => meets(dot, boxes)));
      if (!free.length) continue;
      const { box, end, side, line } = free.find((place) => !meets(place.box, roofs)) ?? free[0];
      taken.push(box, ...line);
      boxes.push(box);
      const place = { x: xaxis.d2r(point.x), y: yaxis.d2r(point.y), ax: end.x - spot.x, ay: end.y - spot.y, xanchor: ["right", "center", "left"][side + 1] };
      const look = { font: { size: LABEL_FONT_PX }, bgcolor: themeColour("--page"), borderpad: 0, arrowhead: 0, arrowwidth: 1, arrowcolor: themeColour("--muted") };
      labels.push({ text: plain(text), name: String(point.number), captureevents: true, standoff: spot.radius, ...place, ...look });
      break;
    }
  }
  return labels;
}
