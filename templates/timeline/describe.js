// What the timeline says of an event: a title, and facts whose parts are text or other events.

const PATH_DEPTH = 8; // ranges named; the innermost say most

function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

function when(data, { start, end }) {
  return `${duration(end - start)}, from ${data.timestamp(start)} s`;
}

function rangeFact(ranges) {
  const parts = ranges.slice(-PATH_DEPTH).flatMap((range) => [" › ", range]);
  return parts.length ? [["In", ...(ranges.length > PATH_DEPTH ? ["…", ...parts] : parts.slice(1))]] : [];
}

function onGpu(data, event) {
  const { key, shift } = data.gpus[event.lane.owner];
  const stream = event.table.name === "ops" ? `, ${event.lane.name.toLowerCase()}` : "";
  const steps = ["steps", "others"].flatMap((name) => data.around(name, 0, event.start)).flatMap((step) => [", in ", step]);
  const ownTime = shift ? [["In its own file", `from ${data.timestamp(event.start - shift)} s`]] : [];
  return [["Time", when(data, event)], ...ownTime, ["On", key + stream, ...steps]];
}

function opFacts(data, op) {
  const [launch, shape] = [data.launchOf(op), op.look.note ? [["Size", op.look.note]] : []];
  if (!launch) return [...onGpu(data, op), ...shape, ["Launch", "not recorded"]];
  const lag = op.start >= launch.end ? `${duration(op.start - launch.end)} after the call returned` : "before the call returned";
  return [
    ...onGpu(data, op),
    ...shape,
    ["Launch", launch, `: ${when(data, launch)}`],
    ["Started", lag],
    ["Thread", data.threads[launch.lane.owner].title],
    ...rangeFact(data.rangesAt(launch.lane.owner, launch.start)),
  ];
}

function causeFacts(data, gap) {
  const facts = [["Evidence", capitalised(gap.look.note)], ...onGpu(data, gap)];
  const middle = (gap.start + gap.end) / 2;
  const running = data.around("ops", gap.lane.owner, middle)[0];
  if (running) return [...facts, ["Running", running]];
  const next = data.nextOp(gap.lane.owner, gap.end);
  if (!next || !data.isDetailed(gap.end, next.start)) return facts;
  const thread = data.launchOf(next)?.lane.owner;
  if (thread === undefined) return [...facts, ["Next to run", next]];
  const calls = ["mpi", "overhead", "calls", "os"].flatMap((name) => data.around(name, thread, middle)).flatMap((call) => [" › ", call]);
  return [...facts, ["Next to run", next], ["Launched by", data.threads[thread].title], ...(calls.length ? [["Meanwhile in", ...calls.slice(1)]] : []), ...rangeFact(data.rangesAt(thread, middle))];
}

function launchedIn(data, range) {
  if (!data.isDetailed(range.start, range.end)) return [];
  let [count, time] = [0, 0];
  for (const { table, first, count: calls } of data.lanes("calls", range.lane.owner)) {
    const [from, to] = [range.start, range.end].map((edge) => first + firstPlace(calls, (place) => table.start[first + place] >= edge));
    for (let call = from; call < to; call++) [count, time] = [count + table.opCount[call], time + table.opTime[call]];
  }
  return count ? [["Launched on this thread", `${counted(count, "operation")}, which ran for ${duration(time)}`]] : [];
}

function hostFacts(data, event) {
  const { title, process } = data.threads[event.lane.owner];
  const facts = [["Time", when(data, event)], ["Thread", `${title}; ${process}`]];
  if (event.table.name === "ranges") {
    const outer = data.around("ranges", event.lane.owner, event.start).filter((range) => range.index < event.index);
    return [...facts, ...rangeFact(outer), ...launchedIn(data, event)];
  }
  const op = data.partnerOf(event);
  const more = op && event.table.opCount[event.index] - 1;
  if (event.look.note) facts.push(["Blocking", `It ${event.look.note}`]);
  if (op) facts.push(["Launched", op, `: ${when(data, op)}${more ? `, and ${counted(more, "more operation")}` : ""}`]);
  return [...facts, ...rangeFact(data.rangesAt(event.lane.owner, event.start))];
}

function counted(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

function describeEvent(data, event) {
  const { name, scope } = event.table;
  if (name === "ops") return { title: event.text, facts: opFacts(data, event) };
  if (scope === "thread") return { title: event.text, facts: hostFacts(data, event) };
  if (name === "causes") return { title: capitalised(event.text), facts: causeFacts(data, event) };
  const title = name === "path" ? `Critical path: ${event.text}, ${event.look.note}` : capitalised(event.text);
  return { title, facts: [["Time", when(data, event)], ...(name === "segments" ? [["Holds", event.look.note]] : [])] };
}

// For a point with no event of its own under it.
function describePoint(data, strip, time, styles) {
  const binned = ({ start, width }, percent) => percent[Math.floor((time - start) / width)];
  if (strip.kind === "metric") {
    const { name, bins, percent } = strip.metric;
    const value = binned(bins, percent);
    return value >= 0 ? { title: `${name}: ${value}%`, facts: [["Mean of", `the samples in ${duration(bins.width)}`]] } : null;
  }
  if (strip.kind === "heading" || time < data.bounds[0] || time >= data.bounds[1]) return null;
  if (strip.lane?.table.name === "path") return { title: PATH_ELSEWHERE, facts: [] };
  const [first, last] = strip.kind === "band" ? data.gpus[strip.gpu].extent : [0, 0];
  if (data.isDetailed(time)) return first <= time && time < last ? { title: "Compute", facts: [["Evidence", "A kernel or graph was running"]] } : null;
  const shares = new Map();
  for (const { style, percent } of strip.lane?.density ?? []) shares.set(style, (shares.get(style) ?? 0) + binned(data.bins, percent));
  const facts = [...shares].filter(([, share]) => share).map(([style, share]) => [capitalised(styles[style].label ?? style), `${share}% of ${duration(data.bins.width)}`]);
  return { title: "Density only: this page lacks the single events here", facts };
}

// Names reach the page as text nodes only. With `choose`, other events become buttons.
function showDescription(element, description, choose) {
  const part = (value) => {
    if (typeof value === "string" || !choose) return value.text ?? value;
    return withChildren("button", { type: "button", onclick: () => choose(value) }, value.text);
  };
  element.hidden = !description;
  if (!description) return;
  const facts = description.facts.flatMap(([label, ...parts]) => [withChildren("dt", {}, label), withChildren("dd", {}, ...parts.map(part))]);
  element.replaceChildren(withChildren("b", {}, description.title), ...(facts.length ? [withChildren("dl", {}, ...facts)] : []));
}
