// Draw the timeline. An event is a box where it is wide enough; elsewhere a pixel is filled as high as events fill its time.

const LABELS_PX = 150; // the column of lane names
const RULER_PX = 38; // the map of the whole run, above the times
const MAP_PX = 12;
const BOX_PX = 3; // a narrower event could not be told from its border
const TEXT_PX = 40; // a narrower box has no room for a name
const DIGIT_PX = 7;
const TICK_PX = 130; // between times on the ruler, at least
const HATCH_PX = 8;
const PATH_ELSEWHERE = "The critical path is worked out only for a typical stretch of the analysed window";
const HOST_STYLES = {
  call: { label: "CUDA call", colour: "#8fa0b3", ink: "#000" },
  blocked: { label: "CUDA call that waits for the GPU", colour: "#4a5d8f", ink: "#fff" },
  system: { label: "OS call", colour: "#c9b79c", ink: "#000" },
  step: { colour: "#c5ccd4", ink: "#000" },
  segment: { colour: "#c5ccd4", ink: "#000" },
  analysed: { colour: "#56606b", ink: "#fff" },
  unmatched: { colour: "#b4b8bd", ink: "#000", faint: true },
};
// Neighbours would read as one in a single colour, so the name picks among these.
const SHADES = {
  range: { ink: "#000", colours: ["#b9cfe3", "#d7c9e8", "#c2ddd0", "#ecd9b8", "#e6c4c9", "#cfd8a8"] },
  compute: { ink: "#fff", colours: ["#2e7d4f", "#1f6b52", "#47793a"] },
};

function pixelOf(colour, alpha = 255) {
  const [red, green, blue] = colour.replace(/^#(.)(.)(.)$/, "#$1$1$2$2$3$3").match(/\w\w/g).map((digits) => parseInt(digits, 16));
  return new Uint32Array(Uint8Array.of(red, green, blue, alpha).buffer)[0];
}

class Palette {
  constructor(causes) {
    [this.pixels, this.inks, this.firstOf] = [[], [], {}];
    for (const [style, { colour, ink, faint }] of Object.entries({ ...causes, ...HOST_STYLES, range: {} })) {
      this.firstOf[style] = this.pixels.length;
      for (const shade of SHADES[style]?.colours ?? [colour]) {
        this.pixels.push(pixelOf(shade, faint ? 70 : 255));
        this.inks.push(faint ? null : (SHADES[style]?.ink ?? ink));
      }
    }
  }

  // For each look of a table: the colour of its box, and the plainer one of a pixel that it shares.
  colour(table, isMatch = () => true) {
    const shadeOf = ({ text, style }) => (SHADES[style] && table.name !== "path" ? [...text].reduce((sum, char) => sum + char.codePointAt(0), 0) % SHADES[style].colours.length : 0);
    table.shades ??= Uint8Array.from(table.looks, shadeOf);
    table.mixed = Uint8Array.from(table.looks, (look) => this.firstOf[isMatch(look) ? look.style : "unmatched"]);
    table.boxed = table.mixed.map((colour, look) => (colour === this.firstOf.unmatched ? colour : colour + table.shades[look]));
  }
}

// One drawing. Widths and heights are in the device's pixels.
class Painting {
  constructor(timeline) {
    const { canvas, data, palette, view, scale } = timeline;
    Object.assign(this, { timeline, data, palette, view, scale, context: canvas.getContext("2d"), texts: [] });
    this.left = Math.round(LABELS_PX * scale);
    this.width = Math.max(canvas.width - this.left, 1);
    this.perNs = this.width / (view[1] - view[0]);
    if (timeline.image?.width !== this.width || timeline.image.height !== canvas.height) timeline.image = new ImageData(this.width, canvas.height);
    this.pixels = new Uint32Array(timeline.image.data.buffer).fill(0);
    this.cover = new Float32Array(this.palette.pixels.length * (this.width + 1));
    this.filled = new Float32Array(this.width);
    this.used = new Uint8Array(this.palette.pixels.length);
    const edges = (x) => [this.timeAt(x), this.timeAt(x + 1)].map((time) => Math.min(Math.max(time, data.bounds[0]), data.bounds[1] - 1));
    this.sparse = Uint8Array.from({ length: this.width }, (_, x) => {
      const [from, to] = edges(x);
      return from < to && !data.isDetailed(from, to);
    });
    this.theme = Object.fromEntries(["text", "muted", "line", "panel", "page", "link"].map((name) => [name, themeColour(`--${name}`)]));
  }

  timeAt(x) {
    return this.view[0] + x / this.perNs;
  }

  xOf(time) {
    return Math.min(Math.max((time - this.view[0]) * this.perNs, -this.width), 2 * this.width);
  }

  fill(from, to, top, bottom, pixel) {
    const { pixels, width } = this;
    const last = Math.min(bottom, pixels.length / width);
    for (let y = Math.max(top, 0); y < last; y++) for (let x = from; x < to; x++) pixels[y * width + x] = pixel;
  }

  addCover(colour, from, to) {
    const base = colour * (this.width + 1);
    for (let x = Math.floor(from); x < to; x++) this.cover[base + x] += Math.min(to, x + 1) - Math.max(from, x);
    this.used[colour] = 1;
  }

  // Returns the events that are wide enough for a box. The others, or with `all` every one, go into `cover`.
  gather({ lane, row }, all) {
    const { start, end, look, mixed } = lane.table;
    const { perNs, width, cover, used } = this;
    const [[from, to], boxes, boxPx] = [this.view, [], BOX_PX * this.scale];
    for (let place = this.data.placeAfter(lane.table, row, from); place < row.length; place++) {
      const index = row[place];
      if (start[index] >= to) break;
      const left = Math.max((start[index] - from) * perNs, 0);
      const right = Math.min((end[index] - from) * perNs, width);
      const colour = mixed[look[index]];
      const x = left | 0;
      if (right <= x + 1) {
        cover[colour * (width + 1) + x] += right - left + 1e-6; // one with no length is seen too
        used[colour] = 1;
      } else if (right - left < boxPx) this.addCover(colour, left, right);
      else {
        boxes.push({ index, left: Math.round(left), right: Math.round(right) });
        if (all) this.addCover(colour, left, right);
      }
    }
    return boxes;
  }

  // The mean of binned percentages under a pixel, as a share. Negative with no value.
  meanAt(x, bins, percent) {
    const [from, to] = [x, x + 1].map((edge) => (this.timeAt(edge) - bins.start) / bins.width);
    let [sum, weight] = [0, 0];
    for (let bin = Math.max(Math.floor(from), 0); bin < Math.min(to, percent.length); bin++) {
      const part = percent[bin] < 0 ? 0 : Math.min(to, bin + 1) - Math.max(from, bin);
      [sum, weight] = [sum + part * percent[bin], weight + part];
    }
    return weight ? sum / weight / 100 : -1;
  }

  // Where the page lacks events, the density of all of them takes the place of the few that it has.
  useDensity({ lane, depth }) {
    const stride = this.width + 1;
    for (let x = 0; x < this.width; x++) {
      if (!this.sparse[x]) continue;
      for (let colour = 0; colour < this.used.length; colour++) this.cover[colour * stride + x] = 0;
      for (const { style, percent } of depth ? [] : (lane?.density ?? [])) {
        const colour = this.palette.firstOf[this.timeline.search.query ? "unmatched" : style];
        this.cover[colour * stride + x] += Math.max(this.meanAt(x, this.data.bins, percent), 0);
        this.used[colour] = 1;
      }
    }
  }

  // What no other cause takes of a GPU's time is compute.
  addCompute(gpu) {
    const [from, to] = this.data.gpus[gpu].extent.map((time) => this.xOf(time));
    const [stride, compute] = [this.width + 1, this.palette.firstOf[this.timeline.search.query ? "unmatched" : "compute"]];
    const others = [...this.used.keys()].filter((colour) => this.used[colour]);
    for (let x = Math.max(Math.floor(from), 0); x < Math.min(to, this.width); x++) {
      let left = Math.min(to, x + 1) - Math.max(from, x);
      for (const colour of others) left -= this.cover[colour * stride + x];
      if (left > 0.005) this.cover[compute * stride + x] += left;
    }
    this.used[compute] = 1;
  }

  // Colours pile up from the bottom. A pixel with any event in it gets at least one dot.
  stack(top, bottom) {
    const [stride, height, { cover, filled }] = [this.width + 1, bottom - top, this];
    filled.fill(0);
    this.used.forEach((isUsed, colour) => {
      for (let x = 0; isUsed && x < this.width; x++) {
        const share = cover[colour * stride + x];
        if (share <= 0) continue;
        const below = filled[x] && Math.max(Math.round(filled[x] * height), 1);
        filled[x] = Math.min(filled[x] + share, 1);
        this.fill(x, x + 1, bottom - Math.max(Math.round(filled[x] * height), 1), bottom - below, this.palette.pixels[colour]);
      }
      if (isUsed) cover.fill(0, colour * stride, (colour + 1) * stride);
    });
    this.used.fill(0);
  }

  events(strip, top, bottom) {
    const isBand = strip.kind === "band";
    const boxes = strip.lane ? this.gather(strip, isBand) : [];
    if (this.data.bins) this.useDensity(strip);
    if (isBand) this.addCompute(strip.gpu);
    this.stack(top, bottom);
    const [pathFrom, pathTo] = this.data.views.path ?? [];
    if (strip.lane?.table.name === "path" && (pathTo < this.view[0] || pathFrom > this.view[1])) {
      this.texts.push({ text: PATH_ELSEWHERE, left: 0, right: this.width, y: (top + bottom) / 2, ink: this.theme.muted });
    }
    for (const { index, left, right } of boxes) {
      const { table } = strip.lane;
      const colour = table.boxed[table.look[index]];
      this.fill(left, right, top, bottom, this.palette.pixels[colour]);
      if (!isBand && right - left > 2 * BOX_PX * this.scale) this.fill(right - 1, right, top, bottom, 0);
      const brief = table.number && right - left < 2 * TEXT_PX * this.scale && String(table.number[index]);
      if (right - left < (brief ? DIGIT_PX * (brief.length + 1) : TEXT_PX) * this.scale) continue;
      const ink = this.palette.inks[colour] ?? this.theme.muted;
      this.texts.push({ text: brief || this.data.event(table, index).text, left, right, y: (top + bottom) / 2, ink });
    }
  }

  metric({ metric }, top, bottom) {
    const colour = this.palette.firstOf.call;
    for (let x = 0; x < this.width; x++) this.cover[colour * (this.width + 1) + x] = Math.max(this.meanAt(x, metric.bins, metric.percent), 0);
    this.used[colour] = 1;
    this.stack(top, bottom);
  }

  hatch() {
    const [pixel, step, height] = [pixelOf(this.theme.muted, 80), Math.round(HATCH_PX * this.scale), this.pixels.length / this.width];
    this.sparse.forEach((isSparse, x) => {
      for (let y = step - 1 - (x % step); isSparse && y < height; y += step) this.pixels[y * this.width + x] = pixel;
    });
  }

  // From here on, sizes are in CSS pixels.
  cssX(time) {
    return (this.left + this.xOf(time)) / this.scale;
  }

  write(text, x, y, room, ink) {
    const { context } = this;
    const width = context.measureText(text).width;
    const kept = width <= room ? text : `${text.slice(0, Math.max(Math.floor((text.length * room) / width) - 2, 1))}…`;
    context.fillStyle = ink;
    context.fillText(kept, x, y, room);
    return Math.min(width, room);
  }

  labels(strips, fullWidth) {
    const { context, theme, timeline } = this;
    for (const { text, left, right, y, ink } of this.texts) {
      this.write(text, (this.left + left) / this.scale + 3, y / this.scale, (right - left) / this.scale - 6, ink);
    }
    for (const strip of strips) {
      const [top, { group }] = [timeline.topOf(strip), strip];
      context.fillStyle = theme.panel;
      if (group) context.fillRect(0, top + 2, fullWidth, strip.height - 3);
      const middle = top + strip.height / 2;
      const used = group ? this.write(`${group.open ? "▾" : "▸"} ${group.title}`, 4, middle, fullWidth - 8, theme.text) : 0;
      if (group) this.write(group.note, used + 16, middle, Math.max(fullWidth - used - 20, 1), theme.muted);
      else this.write(strip.label, 16, middle, LABELS_PX - 20, theme.muted);
      context.strokeStyle = theme.link;
      if (strip === timeline.cursor) context.strokeRect(1.5, top + 0.5, LABELS_PX - 4, strip.height - 1);
    }
  }

  // An outline round an event and its partner, and a line from the launch to the operation.
  tie(event) {
    const { context, timeline } = this;
    const ends = [event, this.data.partnerOf(event)].filter(Boolean).map((own) => {
      const strip = timeline.layout.stripOf(own);
      const [x, top] = [this.cssX(own.start), timeline.topOf(strip)];
      context.strokeRect(x, top + 0.5, Math.max(this.cssX(own.end) - x, 1), strip.height - 1);
      return [x, top + strip.height / 2];
    });
    context.beginPath();
    for (const [x, y] of ends) context.lineTo(x, y);
    context.stroke();
  }

  marks(fullWidth, fullHeight) {
    const { context, timeline } = this;
    context.save();
    context.beginPath();
    context.rect(LABELS_PX, 0, fullWidth, fullHeight);
    context.clip();
    [context.strokeStyle, context.lineWidth] = [this.theme.text, 1.5];
    for (const event of [timeline.chosen, timeline.hovered]) if (event) this.tie(event);
    context.setLineDash([5, 4]);
    context.beginPath();
    for (const x of (timeline.marked ?? []).map((time) => this.cssX(time))) {
      context.moveTo(x, 0);
      context.lineTo(x, fullHeight);
    }
    context.stroke();
    context.restore();
  }

  ruler(fullWidth) {
    const { context, theme, data, view } = this;
    const room = fullWidth - LABELS_PX;
    context.fillStyle = theme.page;
    context.fillRect(0, 0, fullWidth, RULER_PX);
    const onMap = ([from, to], colour, top, height, least) => {
      const [left, right] = [from, to].map((time) => Math.min(Math.max((time - data.bounds[0]) / (data.bounds[1] - data.bounds[0]), 0), 1) * room);
      context.fillStyle = colour;
      context.fillRect(LABELS_PX + Math.min(left, room - least), top, Math.max(right - left, least), height);
    };
    onMap(data.bounds, theme.line, 1, MAP_PX - 6, 1);
    for (const stretch of data.bins ? data.detailed : []) onMap(stretch, theme.muted, 1, MAP_PX - 6, 1);
    onMap(view, theme.link, MAP_PX - 4, 4, 3);
    this.write(data.bins ? "Trace (dark: every event)" : "Place in the trace", 4, MAP_PX / 2 + 1, LABELS_PX - 8, theme.muted);
    this.write(`${duration(view[1] - view[0])} in view`, 4, RULER_PX - 11, LABELS_PX - 8, theme.text);
    const least = ((view[1] - view[0]) * TICK_PX) / room;
    const decade = 10 ** Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].map((factor) => factor * decade).find((length) => length >= least);
    const digits = Math.max(9 - Math.floor(Math.log10(step)), 0);
    for (let time = Math.ceil(view[0] / step) * step; time < view[1]; time += step) {
      const [x, text] = [Math.round(this.cssX(time)), `${data.timestamp(time, digits)} s`];
      context.fillStyle = theme.muted;
      context.fillRect(x, RULER_PX - 18, 1, 18);
      if (x + 4 + context.measureText(text).width < fullWidth) this.write(text, x + 4, RULER_PX - 11, TICK_PX, theme.text);
    }
  }

  // A mark on the ruler for each pixel that has a match, however short that is.
  matches(fullWidth) {
    const { context, timeline, view } = this;
    const pixelNs = (view[1] - view[0]) / (fullWidth - LABELS_PX);
    context.fillStyle = this.theme.link;
    for (let time = timeline.search.nextStart(view[0]); time < view[1]; time = timeline.search.nextStart(time + pixelNs)) {
      context.fillRect(this.cssX(time) - 1, RULER_PX - 4, 2, 4);
    }
  }

  paint() {
    const { context, timeline, scale } = this;
    const [fullWidth, fullHeight] = [context.canvas.width / scale, context.canvas.height / scale];
    const strips = timeline.layout.strips.filter((strip) => timeline.topOf(strip) + strip.height > RULER_PX && timeline.topOf(strip) < fullHeight);
    this.hatch();
    for (const strip of strips) {
      const [top, bottom] = [1, strip.height].map((y) => Math.round((timeline.topOf(strip) + y) * scale));
      if (strip.kind === "metric") this.metric(strip, top, bottom);
      else if (strip.kind !== "heading") this.events(strip, top, bottom);
    }
    context.setTransform(scale, 0, 0, scale, 0, 0);
    context.clearRect(0, 0, fullWidth, fullHeight);
    context.putImageData(timeline.image, this.left, 0);
    [context.font, context.textBaseline] = [`11px ${getComputedStyle(document.body).fontFamily}`, "middle"];
    this.labels(strips, fullWidth);
    this.marks(fullWidth, fullHeight);
    this.ruler(fullWidth);
    this.matches(fullWidth);
  }
}
