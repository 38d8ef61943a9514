// The timeline's state: what is in view, what is chosen, and the address that keeps it.

const MAX_HEIGHT_PX = 620; // taller timelines scroll
const PRINT_HEIGHT_PX = 700; // with its heading, what a sheet holds
const MIN_VIEW_NS = 200;
const NEAR_PX = 3; // how far the pointer may miss an event
const ADDRESS_DELAY_MS = 200; // browsers limit how often the address may change
const ADDRESS = /^#timeline=(-?[\d.]+)s:(-?[\d.]+)s(?:&(.*))?$/;

class Timeline {
  constructor(data, causes, fullNames) {
    const part = (name) => document.getElementById(`timeline-${name}`);
    Object.assign(this, { data, part, frame: part("frame"), canvas: part("canvas"), styles: { ...causes, ...HOST_STYLES } });
    this.palette = new Palette(causes);
    this.layout = new TimelineLayout(data);
    this.search = new TimelineSearch(data, this.palette, fullNames);
    this.view = this.within(data.views.run ?? data.bounds);
    this.marked = String(data.views.window) === String(data.views.run) ? null : data.views.window;
  }

  topOf(strip) {
    return RULER_PX + strip.top - (this.printing ? 0 : this.frame.scrollTop);
  }

  get plotPx() {
    return Math.max(this.frame.clientWidth - LABELS_PX, 1);
  }

  timeAt(x) {
    return this.view[0] + ((x - LABELS_PX) / this.plotPx) * (this.view[1] - this.view[0]);
  }

  draw() {
    this.printing = document.documentElement.classList.contains("printing");
    const fullPx = RULER_PX + this.layout.height + 2;
    const heightPx = Math.min(fullPx, this.printing ? PRINT_HEIGHT_PX : MAX_HEIGHT_PX);
    this.frame.style.height = this.canvas.style.height = `${heightPx}px`;
    this.canvas.parentElement.style.height = `${this.printing ? heightPx : fullPx}px`;
    this.part("cut").hidden = fullPx <= PRINT_HEIGHT_PX;
    this.scale = this.printing ? 2 : devicePixelRatio;
    const [width, height] = [this.frame.clientWidth, heightPx].map((size) => Math.round(size * this.scale));
    if (this.canvas.width !== width || this.canvas.height !== height) Object.assign(this.canvas, { width, height });
    if (width > LABELS_PX * this.scale) new Painting(this).paint();
  }

  redraw() {
    this.pending ??= requestAnimationFrame(() => {
      this.pending = null;
      this.draw();
    });
  }

  // A view never leaves the trace.
  within([from, to]) {
    const [first, last] = this.data.bounds;
    const length = Math.max(Math.min(to - from, last - first), MIN_VIEW_NS);
    const start = Math.max(Math.min(from, last - length), first);
    return [start, start + length];
  }

  get address() {
    const { chosen, search, data } = this;
    const extras = new URLSearchParams(search.query ? { find: search.query } : {});
    if (chosen) extras.set("event", `${Object.keys(data.tables).find((name) => data.tables[name] === chosen.table)}.${chosen.index}`);
    return `#timeline=${this.view.map((time) => `${data.timestamp(time, 9)}s`).join(":")}${extras.size ? `&${extras}` : ""}`;
  }

  keepAddress() {
    clearTimeout(this.addressTimer);
    this.addressTimer = setTimeout(() => history.replaceState(null, "", this.address), ADDRESS_DELAY_MS);
  }

  setView(span) {
    this.view = this.within(span);
    if (this.chosen && (this.chosen.end < this.view[0] || this.chosen.start > this.view[1])) this.choose(null);
    this.redraw();
    this.keepAddress();
  }

  // The details lie under the lanes, so on a low screen they go before the section's heading.
  reveal() {
    document.getElementById("timeline").scrollIntoView();
    if (this.chosen) this.part("chosen").scrollIntoView({ block: "nearest" });
  }

  followAddress() {
    clearTimeout(this.addressTimer);
    const [, first, last, rest] = ADDRESS.exec(location.hash) ?? [];
    const [from, to] = [first, last].map((seconds) => this.data.timeOf(Number(seconds)));
    if (!(from < to)) return;
    const extras = new URLSearchParams(rest);
    const [name, index] = (extras.get("event") ?? "").split(".");
    const table = Object.hasOwn(this.data.tables, name) && this.data.tables[name];
    this.view = this.within([from, to]);
    this.search.find((this.part("search").value = extras.get("find") ?? ""));
    this.part("status").textContent = this.search.status();
    this.choose(table && /^\d+$/.test(index) && index < table.start.length ? this.data.event(table, Number(index)) : null);
    this.draw();
    if (this.chosen) this.scrollTo(this.cursor);
    this.reveal();
  }

  zoom(factor, time = this.anchor()) {
    const [from, to] = this.view;
    const limited = Math.max(factor, MIN_VIEW_NS / (to - from));
    this.setView([time - (time - from) * limited, time + (to - time) * limited]);
  }

  pan(share) {
    this.setView(this.view.map((time) => time + share * (this.view[1] - this.view[0])));
  }

  // Where keys zoom and search from: the chosen event while it is in view, or else the middle.
  anchor() {
    const middle = this.chosen && (this.chosen.start + this.chosen.end) / 2;
    return this.chosen && middle >= this.view[0] && middle <= this.view[1] ? middle : (this.view[0] + this.view[1]) / 2;
  }

  // Show a span with a margin, given as a share of its length, and dashed lines at its ends.
  show([from, to], margin = 0.05) {
    const room = Math.max((to - from) * margin, MIN_VIEW_NS);
    this.marked = [from, to];
    this.setView([from - room, to + room]);
  }

  scrollTo(strip) {
    const below = this.topOf(strip) + strip.height - this.frame.clientHeight;
    this.frame.scrollTop += Math.min(this.topOf(strip) - RULER_PX, Math.max(below, 0));
  }

  // With `bring`, the view moves, and zooms in if the event would be too small to see.
  choose(event, bring = false) {
    this.chosen = event;
    showDescription(this.part("chosen"), event && describeEvent(this.data, event), (other) => this.follow(other));
    if (event) this.cursor = this.layout.stripOf(event, true);
    if (event && bring) {
      const length = Math.min(this.view[1] - this.view[0], Math.max((event.end - event.start) * 100, MIN_VIEW_NS));
      const seen = length === this.view[1] - this.view[0] && event.end > this.view[0] && event.start < this.view[1];
      if (!seen) this.setView([event.start - length / 2, event.start + length / 2]);
      this.draw();
      this.scrollTo(this.cursor);
    }
    if (event) this.keepAddress();
    this.redraw();
  }

  follow(event) {
    this.choose(event, true);
    this.frame.focus({ preventScroll: true });
  }

  // The event of a strip that holds a time, or else the nearest within `reachNs`.
  eventNear({ lane, row }, time, reachNs) {
    if (!lane) return null;
    const { table } = lane;
    const place = this.data.placeAfter(table, row, time);
    const distance = (index) => Math.max(table.start[index] - time, time - table.end[index], 0);
    const [nearest] = [row[place], row[place - 1]].filter((index) => index !== undefined).sort((one, other) => distance(one) - distance(other));
    return nearest !== undefined && distance(nearest) <= reachNs ? this.data.event(table, nearest) : null;
  }

  pointedAt(x, y) {
    const strip = y < RULER_PX ? undefined : this.layout.stripAt(y - RULER_PX + this.frame.scrollTop);
    if (!strip || x < LABELS_PX) return { strip };
    const [time, pixelNs] = [this.timeAt(x), (this.view[1] - this.view[0]) / this.plotPx];
    const detailed = this.data.isDetailed(time);
    const event = this.eventNear(strip, time, !detailed ? 0 : strip.kind === "band" ? pixelNs / 2 : NEAR_PX * pixelNs);
    return { strip, time, event };
  }
}
