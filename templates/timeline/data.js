// The timeline's events, as report/timeline/packing.py packs them. Times are nanoseconds since `originS`.

const MAX_ROWS = 48; // of one lane; events that overlap more deeply share the last
const NO_EVENT = -1;

// The first place in [0, count) at which `holds` is true. It must stay true from there on.
function firstPlace(count, holds) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (holds(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

function readColumn(bytes, { offset, count, width }) {
  const values = new Float64Array(count);
  for (let plane = width - 1; plane >= 0; plane--) {
    const first = offset + plane * count;
    if (plane) for (let place = 0; place < count; place++) values[place] = values[place] * 256 + bytes[first + place];
    else for (let place = 0; place < count; place++) {
      const half = values[place] * 128 + (bytes[first + place] >> 1);
      values[place] = bytes[first + place] & 1 ? -half - 1 : half;
    }
  }
  return values;
}

function runningSum(values) {
  for (let place = 1; place < values.length; place++) values[place] += values[place - 1];
  return values;
}

// Each event takes the first row that is free, so nested ranges stack by depth.
function packRows({ start, end }, first, count) {
  const [rowOf, freeFrom, sizes] = [new Uint8Array(count), [-Infinity], [0]];
  for (let place = 0; place < count; place++) {
    let row = 0;
    while (row < MAX_ROWS - 1 && freeFrom[row] > start[first + place]) row++;
    [rowOf[place], freeFrom[row], sizes[row]] = [row, end[first + place], (sizes[row] ?? 0) + 1];
  }
  const rows = sizes.map((size) => new Int32Array(size));
  sizes.fill(0);
  for (let place = 0; place < count; place++) rows[rowOf[place]][sizes[rowOf[place]]++] = first + place;
  return rows;
}

function readTable(name, packed, bytes, tickNs) {
  const [start, end] = [readColumn(bytes, packed.start), readColumn(bytes, packed.length)];
  for (let event = 0, from = 0; event < start.length; event++) {
    start[event] = from + start[event] * tickNs;
    end[event] = start[event] + end[event] * tickNs;
    from = packed.nested ? start[event] : end[event];
  }
  const table = { name, scope: packed.scope, start, end, look: Int32Array.from(readColumn(bytes, packed.look)) };
  table.looks = packed.looks.map(([text, style, note, loop]) => ({ text, style, note, loop }));
  for (const linked of ["call", "number"]) if (packed[linked]) table[linked] = runningSum(readColumn(bytes, packed[linked]));
  let next = 0;
  table.lanes = packed.lanes.map((lane) => {
    const first = next;
    next += lane.count;
    const density = lane.density.map(({ style, percent }) => ({ style, percent: readColumn(bytes, percent) }));
    return { ...lane, table, first, density, rows: packRows(table, first, lane.count) };
  });
  return table;
}

class TimelineData {
  constructor(description, bytes) {
    Object.assign(this, description, { originS: description.origin_s, tables: {}, lanesOf: new Map() });
    for (const [name, packed] of Object.entries(description.tables)) {
      this.tables[name] = readTable(name, packed, bytes, description.tick_ns);
      for (const lane of this.tables[name].lanes) {
        const key = `${name} ${lane.owner}`;
        this.lanesOf.set(key, [...(this.lanesOf.get(key) ?? []), lane]);
      }
    }
    for (const metric of this.gpus.flatMap((gpu) => gpu.metrics)) metric.percent = readColumn(bytes, metric.percent);
    const { calls, ops } = this.tables;
    if (calls) calls.firstOp = new Int32Array(calls.start.length).fill(NO_EVENT);
    if (calls) calls.opCount = new Int32Array(calls.start.length);
    if (calls) calls.opTime = new Float64Array(calls.start.length);
    ops.call.forEach((call, op) => {
      if (call === NO_EVENT) return;
      if (!calls.opCount[call]++ || ops.start[op] < ops.start[calls.firstOp[call]]) calls.firstOp[call] = op;
      calls.opTime[call] += ops.end[op] - ops.start[op];
    });
  }

  lanes(tableName, owner = 0) {
    return this.lanesOf.get(`${tableName} ${owner}`) ?? [];
  }

  // An event, as everything else refers to it.
  event(table, index) {
    const lane = table.lanes[firstPlace(table.lanes.length, (place) => table.lanes[place].first + table.lanes[place].count > index)];
    const look = table.looks[table.look[index]];
    const text = table.number ? `${look.text[0].toUpperCase()}${look.text.slice(1)} ${table.number[index]}` : look.text;
    return { table, lane, index, look, text, start: table.start[index], end: table.end[index] };
  }

  // The place in `row` of the first event that ends after `time`.
  placeAfter(table, row, time) {
    return firstPlace(row.length, (place) => table.end[row[place]] > time);
  }

  // The events of one owner's lanes that hold a moment, outermost first.
  around(tableName, owner, time) {
    return this.lanes(tableName, owner).flatMap(({ table, rows }) =>
      rows
        .map((row) => row[this.placeAfter(table, row, time)])
        .filter((index) => index !== undefined && table.start[index] <= time)
        .sort((one, other) => one - other)
        .map((index) => this.event(table, index)),
    );
  }

  // A thread that is in no range takes those of another that launches on its stream, as autograd's does.
  rangesAt(thread, time) {
    const { leader } = this.threads[thread];
    const peers = this.threads.flatMap((other, number) => (leader !== null && other.leader === leader ? [number] : []));
    for (const member of [thread, ...peers]) {
      const ranges = this.around("ranges", member, time);
      if (ranges.length) return ranges;
    }
    return [];
  }

  launchOf(op) {
    const call = op.table.call[op.index];
    return call === NO_EVENT ? null : this.event(this.tables.calls, call);
  }

  firstOpOf(call) {
    return call.table.opCount[call.index] ? this.event(this.tables.ops, call.table.firstOp[call.index]) : null;
  }

  // The kernel of a launch, or the launch of a kernel.
  partnerOf(event) {
    return event.table.name === "ops" ? this.launchOf(event) : event.table.name === "calls" ? this.firstOpOf(event) : null;
  }

  // The operation that starts first on a GPU from `time` on.
  nextOp(gpu, time) {
    const { ops } = this.tables;
    const firsts = this.lanes("ops", gpu)
      .map(({ first, count }) => [first + firstPlace(count, (place) => ops.start[first + place] >= time), first + count])
      .filter(([index, last]) => index < last)
      .map(([index]) => index);
    return firsts.length ? this.event(ops, firsts.reduce((best, index) => (ops.start[index] < ops.start[best] ? index : best))) : null;
  }

  // Whether the page has every event between two times.
  isDetailed(from, to = from) {
    const stretch = this.detailed[firstPlace(this.detailed.length, (place) => this.detailed[place][1] > from)];
    return !this.bins || (stretch !== undefined && stretch[0] <= from && to <= stretch[1]);
  }

  // A step's span or, where the page lacks that step, the span between the two around it.
  stepSpan(number) {
    const { steps } = this.tables;
    const place = firstPlace(steps.number.length, (index) => steps.number[index] >= number);
    if (steps.number[place] === number) return [steps.start[place], steps.end[place]];
    return place > 0 && place < steps.number.length ? [steps.end[place - 1], steps.start[place]] : null;
  }

  // For the steps that are not the main loop's steady ones. With no `loop`, it is the first that has this step.
  otherStepSpan(number, loop) {
    const { others } = this.tables;
    const isIt = (own, index) => own === number && (!loop || others.looks[others.look[index]].loop === loop);
    const index = others?.number.findIndex(isIt) ?? -1;
    return index < 0 ? null : [others.start[index], others.end[index]];
  }

  timestamp(time, digits = this.tick_ns === 1 ? 9 : 7) {
    return (this.originS + time / 1e9).toFixed(digits);
  }

  timeOf(seconds) {
    return Math.round((seconds - this.originS) * 1e9);
  }
}
