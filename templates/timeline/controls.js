// How the pointer, the keys, the buttons and the report's links move the timeline.

const ZOOM_FACTOR = 2;
const WHEEL_PX_TO_DOUBLE = 250;
const WHEEL_LINE_PX = 30;
const PAN_SHARE = 0.25;
const DRAG_PX = 4; // a shorter move is a click
const SCROLL_REST_MS = 400; // until then a wheel that was scrolling the page goes on doing so
const SEARCH_DELAY_MS = 150;

function pointOf(timeline, event) {
  const { left, top } = timeline.canvas.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

function hover(timeline, pointer) {
  const { strip, time, event } = pointer ? timeline.pointedAt(...pointOf(timeline, pointer)) : {};
  const tip = timeline.part("tip");
  const point = !event && time !== undefined && describePoint(timeline.data, strip, time, timeline.styles);
  showDescription(tip, event ? describeEvent(timeline.data, event) : point);
  timeline.canvas.style.cursor = event || strip?.group ? "pointer" : "";
  if (pointer) {
    const above = pointer.clientY + 20 + tip.offsetHeight > innerHeight;
    tip.style.left = `${Math.max(Math.min(pointer.clientX + 14, document.documentElement.clientWidth - tip.offsetWidth - 4), 0)}px`;
    tip.style.top = `${Math.max(above ? pointer.clientY - tip.offsetHeight - 12 : pointer.clientY + 20, 0)}px`;
  }
  if (event?.index !== timeline.hovered?.index || event?.table !== timeline.hovered?.table) timeline.redraw();
  timeline.hovered = event;
}

function click(timeline, [x, y]) {
  const { strip, event } = timeline.pointedAt(x, y);
  if (y < RULER_PX && x > LABELS_PX) {
    const [first, last] = timeline.data.bounds;
    const [from, to] = timeline.view;
    timeline.pan((first + ((x - LABELS_PX) / timeline.plotPx) * (last - first) - (from + to) / 2) / (to - from));
  } else if (strip?.group) {
    timeline.layout.toggle(strip.group);
    timeline.cursor = strip;
    timeline.redraw();
  } else timeline.choose(event);
}

function listenToPointer(timeline) {
  const { canvas, frame } = timeline;
  let drag = null;
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    drag = { from: pointOf(timeline, event), view: timeline.view, scrollTop: frame.scrollTop, marks: event.shiftKey };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!drag) return hover(timeline, event);
    const [x, y] = pointOf(timeline, event);
    drag.moved ||= Math.hypot(x - drag.from[0], y - drag.from[1]) > DRAG_PX;
    if (!drag.moved) return;
    hover(timeline, null);
    if (drag.marks) timeline.marked = [drag.from[0], x].map((edge) => timeline.timeAt(edge)).sort((one, other) => one - other);
    else frame.scrollTop = drag.scrollTop + drag.from[1] - y;
    const shift = drag.marks ? 0 : ((drag.from[0] - x) / timeline.plotPx) * (drag.view[1] - drag.view[0]);
    timeline.setView(drag.view.map((time) => time + shift));
  });
  canvas.addEventListener("pointerup", () => {
    if (drag && !drag.moved) click(timeline, drag.from);
    else if (drag?.marks) timeline.show(timeline.marked);
    drag = null;
  });
  canvas.addEventListener("pointercancel", () => (drag = null));
  canvas.addEventListener("pointerleave", () => hover(timeline, null));
  canvas.addEventListener("dblclick", () => timeline.chosen && timeline.show([timeline.chosen.start, timeline.chosen.end], 0.5));
  frame.addEventListener("scroll", () => timeline.redraw());
}

// The wheel zooms, but never traps a reader who is scrolling past.
function listenToWheel(timeline) {
  let scrolledMs = -Infinity;
  addEventListener("wheel", (event) => event.defaultPrevented || (scrolledMs = event.timeStamp), { passive: true });
  const onWheel = (event) => {
    const [x] = pointOf(timeline, event);
    const [across, down] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? WHEEL_LINE_PX : 1));
    const pans = event.shiftKey || Math.abs(across) > Math.abs(down);
    const { view, data } = timeline;
    const idle = down > 0 && (view[1] - view[0] >= data.bounds[1] - data.bounds[0] || !timeline.addressTimer);
    if (x < LABELS_PX || (!pans && !event.ctrlKey && (idle || event.timeStamp - scrolledMs < SCROLL_REST_MS))) return;
    event.preventDefault();
    hover(timeline, null);
    if (pans) timeline.pan((across || down) / timeline.plotPx);
    else timeline.zoom(2 ** (down / WHEEL_PX_TO_DOUBLE), timeline.timeAt(x));
  };
  timeline.canvas.addEventListener("wheel", onWheel, { passive: false });
}

function moveCursor(timeline, direction) {
  const { strips } = timeline.layout;
  const strip = strips[Math.min(Math.max(strips.indexOf(timeline.cursor) + direction, 0), strips.length - 1)];
  const event = timeline.eventNear(strip, timeline.anchor(), (timeline.view[1] - timeline.view[0]) / 2);
  timeline.choose(event);
  const title = strip.group ? `${strip.group.title}: Enter ${strip.group.open ? "folds" : "opens"} it` : `${strip.lane?.name ?? strip.label}: no event in view`;
  if (!event) showDescription(timeline.part("chosen"), { title, facts: [] });
  timeline.cursor = strip;
  timeline.scrollTo(strip);
}

function chooseNeighbour(timeline, direction) {
  const { chosen, cursor, data } = timeline;
  if (!chosen || !cursor?.row) return timeline.pan(direction * PAN_SHARE);
  const index = cursor.row[firstPlace(cursor.row.length, (place) => cursor.row[place] >= chosen.index) + direction];
  if (index !== undefined) timeline.choose(data.event(chosen.table, index), true);
}

function timelineActions(timeline) {
  const { data, layout } = timeline;
  return {
    in: () => timeline.zoom(1 / ZOOM_FACTOR),
    out: () => timeline.zoom(ZOOM_FACTOR),
    earlier: () => timeline.pan(-PAN_SHARE),
    later: () => timeline.pan(PAN_SHARE),
    run: () => {
      timeline.marked = data.views.window;
      timeline.setView(data.views.run ?? data.bounds);
    },
    ...Object.fromEntries(["window", "step", "path"].filter((name) => data.views[name]).map((name) => [name, () => timeline.show(data.views[name])])),
    up: () => moveCursor(timeline, -1),
    down: () => moveCursor(timeline, 1),
    previous: () => chooseNeighbour(timeline, -1),
    next: () => chooseNeighbour(timeline, 1),
    partner: () => timeline.chosen && timeline.choose(data.partnerOf(timeline.chosen) ?? timeline.chosen, true),
    clear: () => timeline.choose(null),
    open: () => {
      if (timeline.cursor?.group) layout.toggle(timeline.cursor.group);
      else if (timeline.chosen) timeline.show([timeline.chosen.start, timeline.chosen.end], 0.5);
      timeline.redraw();
    },
  };
}

const TIMELINE_KEYS = {
  w: "in", "+": "in", "=": "in", s: "out", "-": "out", a: "earlier", d: "later", home: "run", l: "partner", enter: "open",
  arrowup: "up", arrowdown: "down", arrowleft: "previous", arrowright: "next", escape: "clear",
};

function listenToSearch(timeline) {
  const [{ search }, box] = [timeline, timeline.part("search")];
  let timer;
  const update = (direction) => {
    clearTimeout(timer);
    if (box.value.trim().toLowerCase() !== search.query) search.find(box.value);
    const match = direction && search.step(direction, timeline.view);
    if (match) timeline.choose(match, true);
    timeline.part("status").textContent = search.status();
    timeline.keepAddress();
    timeline.redraw();
  };
  box.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(update, SEARCH_DELAY_MS);
  });
  box.addEventListener("keydown", (event) => event.key === "Enter" && update(event.shiftKey ? -1 : 1));
  for (const button of document.querySelectorAll("[data-match]")) button.addEventListener("click", () => update(Number(button.dataset.match)));
}

function showSteps(timeline, first, count = 1, loop = 0) {
  const { data } = timeline;
  const [from, to] = [first, first + count - 1].map((number) => (!loop && data.stepSpan(number)) || data.otherStepSpan(number, loop || data.mainLoop));
  const { number } = data.tables.steps;
  const lacking = from && to && !timeline.data.isDetailed(from[0], to[1]) ? "Here the page has density, not every event." : "";
  timeline.part("status").textContent = from && to ? lacking : loop ? `Loop ${loop} has no step ${first} in this page.` : `The steady steps are ${number[0]} to ${number.at(-1)}.`;
  if (from && to) timeline.show([from[0], to[1]]);
}

// A link names a view, a step, or a span in nanoseconds with the GPU to look at.
function followLink(timeline, actions, { view, step, span, gpu }) {
  timeline.choose(null);
  if (view) actions[view]?.();
  if (step) showSteps(timeline, Number(step));
  if (!span) return;
  const [from, to] = span.split(":").map((time) => Number(time) - timeline.data.originS * 1e9);
  timeline.show([from, to], gpu ? 0.5 : 0.05);
  const owner = timeline.data.gpus.findIndex(({ key }) => key === gpu);
  const there = owner < 0 ? [] : ["ops", "causes"].flatMap((name) => timeline.data.around(name, owner, (from + to) / 2));
  const misfit = (event) => Math.abs(event.start - from) + Math.abs(event.end - to);
  if (there.length) timeline.choose(there.sort((one, other) => misfit(one) - misfit(other))[0], true);
}

function showLegend(timeline) {
  const styles = new Set(["compute", ...Object.values(timeline.data.tables).flatMap((table) => [...new Set(table.looks.map((look) => look.style))])]);
  for (const [style, { label, colour }] of Object.entries(timeline.styles)) {
    if (!label || !styles.has(style)) continue;
    const [item, swatch] = [document.createElement("li"), Object.assign(document.createElement("span"), { className: "swatch" })];
    swatch.style.background = colour;
    item.append(swatch, capitalised(label));
    timeline.part("legend").append(item);
  }
}

async function startTimeline({ causes, full_names: fullNames, loops, main_loop: mainLoop }) {
  const [description, bytes] = await Promise.all([inflated("timeline-description").json(), inflated("timeline-columns").arrayBuffer()]);
  document.getElementById("timeline-widget").hidden = false;
  const timeline = new Timeline(new TimelineData(description, new Uint8Array(bytes)), causes, fullNames);
  timeline.data.mainLoop = mainLoop;
  const actions = timelineActions(timeline);
  listenToPointer(timeline);
  listenToWheel(timeline);
  listenToSearch(timeline);
  showLegend(timeline);
  timeline.frame.addEventListener("keydown", (event) => {
    const action = !(event.ctrlKey || event.metaKey || event.altKey) && actions[TIMELINE_KEYS[event.key.toLowerCase()]];
    if (!action) return;
    event.preventDefault();
    action();
  });
  for (const button of document.querySelectorAll("[data-action]")) {
    button.hidden = !actions[button.dataset.action];
    button.addEventListener("click", () => actions[button.dataset.action]());
  }
  const stepBox = timeline.part("step");
  stepBox.parentElement.hidden = !timeline.data.tables.steps;
  const loopBox = timeline.part("loop");
  loopBox.append(...loops.map((loop) => new Option(`of loop ${loop}`, loop === mainLoop ? 0 : loop, false, loop === mainLoop)));
  loopBox.hidden = loops.length < 2;
  const goToStep = () => stepBox.value && showSteps(timeline, Math.round(stepBox.valueAsNumber), 1, Number(loopBox.value));
  for (const box of [stepBox, loopBox]) box.addEventListener("change", goToStep);
  stepBox.addEventListener("keydown", (event) => event.key === "Enter" && goToStep());
  timeline.part("copy").addEventListener("click", async () => {
    history.replaceState(null, "", timeline.address);
    const copied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
    timeline.part("status").textContent = copied ? "The link to this view is copied." : "Copy the link from the address bar.";
  });
  // The view is an entry of its own in the history, so Back returns to where the link was.
  const arrive = (move) => {
    move();
    history.pushState(null, "", timeline.address);
    timeline.reveal();
    timeline.frame.focus({ preventScroll: true });
  };
  for (const link of document.querySelectorAll("a[href='#timeline']:is([data-span], [data-step], [data-view])")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      arrive(() => followLink(timeline, actions, link.dataset));
    });
  }
  addEventListener("showsteps", ({ detail }) => arrive(() => showSteps(timeline, detail.first, detail.count)));
  addEventListener("hashchange", () => timeline.followAddress());
  new ResizeObserver(() => timeline.redraw()).observe(timeline.frame);
  timeline.frame.timeline = timeline; // for tests, the benchmark and the browser's console
  timeline.draw();
  timeline.followAddress();
  return () => timeline.draw();
}
