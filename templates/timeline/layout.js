// Which lanes stand where: groups that fold, each with a strip for every row of its lanes.

const STRIP_PX = { heading: 22, row: 17, stream: 24, band: 40, metric: 26 };
const OPEN_GPUS = 4; // with more, each shows only its time by cause until it is opened
const OPEN_STREAMS = 8; // of one GPU, the busiest
const OPEN_THREADS = 4;
const THREAD_TABLES = ["calls", "mpi", "os", "overhead", "ranges"];

function laneStrips(lane) {
  if (lane.table.name === "causes") return [{ kind: "band", lane, row: lane.rows[0], label: lane.name, gpu: lane.owner }];
  return lane.rows.map((row, depth) => ({ kind: lane.table.name === "ops" && !depth ? "stream" : "row", lane, row, depth, label: depth ? "" : lane.name }));
}

function gpuGroups(data, gpu, number) {
  const streams = [...data.lanes("ops", number)].sort((one, other) => other.count - one.count);
  const strips = (lanes) => lanes.sort((one, other) => one.first - other.first).flatMap(laneStrips);
  const [band = { kind: "band", label: "GPU time by cause", gpu: number }] = data.lanes("causes", number).flatMap(laneStrips);
  const metrics = gpu.metrics.map((metric) => ({ kind: "metric", metric, label: metric.name }));
  const open = data.gpus.length <= OPEN_GPUS;
  const groups = [{ title: gpu.key, note: gpu.name ?? "", open, always: [band], strips: [...strips(streams.slice(0, OPEN_STREAMS)), ...metrics] }];
  const quiet = streams.slice(OPEN_STREAMS);
  return quiet.length ? [...groups, { title: gpu.key, note: `${quiet.length} quieter streams`, open: false, strips: strips(quiet) }] : groups;
}

function threadGroup(data, thread, number) {
  const strips = THREAD_TABLES.flatMap((name) => data.lanes(name, number)).flatMap(laneStrips);
  const open = number < OPEN_THREADS && (thread.leader !== null || !number);
  return { title: thread.title, note: [thread.role, thread.process].filter(Boolean).join("; "), open, strips };
}

class TimelineLayout {
  constructor(data) {
    const run = { always: ["segments", "steps", "others", "path"].flatMap((name) => data.lanes(name)).flatMap(laneStrips), strips: [] };
    this.groups = [
      run,
      ...data.gpus.flatMap((gpu, number) => gpuGroups(data, gpu, number)),
      ...data.threads.map((thread, number) => threadGroup(data, thread, number)),
    ];
    for (const group of this.groups) if (group.title) group.heading = { kind: "heading", group };
    this.arrange();
  }

  arrange() {
    this.strips = this.groups.flatMap((group) => [group.heading ?? [], group.always ?? [], group.open ? group.strips : []].flat());
    this.height = 0;
    for (const strip of this.strips) {
      [strip.top, strip.height] = [this.height, STRIP_PX[strip.kind]];
      this.height += strip.height;
    }
  }

  stripAt(y) {
    return y < 0 ? undefined : this.strips[firstPlace(this.strips.length, (place) => this.strips[place].top + this.strips[place].height > y)];
  }

  // The strip that holds an event, or its group's heading while that is folded. With `unfold`, the group is opened.
  stripOf({ lane, index }, unfold = false) {
    const holds = (strip) => strip.lane === lane && strip.row[firstPlace(strip.row.length, (place) => strip.row[place] >= index)] === index;
    for (const group of this.groups) {
      const [shown, folding] = [group.always?.find(holds), group.strips.find(holds)];
      if (folding && unfold && !group.open) this.toggle(group);
      if (shown ?? folding) return shown ?? (group.open ? folding : group.heading);
    }
  }

  toggle(group) {
    group.open = !group.open;
    this.arrange();
  }
}
