"""The lanes of a timeline view: host threads, NVTX ranges, streams and idle gaps, each within a cap."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from nsys_diagnose.analysis.structure.window import GpuWindow
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.core import parallel
from nsys_diagnose.core.arrays import Ints, among, column, groups
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.findings.names import ProgramNames
from nsys_diagnose.model.causes import IDLE_REASONS
from nsys_diagnose.model.detail import Event, Lane
from nsys_diagnose.model.nesting import RangeTree
from nsys_diagnose.model.redaction import clipped
from nsys_diagnose.model.trace import THREADS_PER_PID, CallKind, OpKind

MAX_THREADS = 4  # with the streams and NVTX levels below, as many lanes as a screen holds
MAX_STREAMS = 6
MAX_RANGES_PER_EVENT = 50  # beyond this many times a lane's cap, ranges too short to see are not even merged
MAX_NVTX_DEPTH = 3
_CAUSE_OF_OP = {int(kind): kind.reason.cause.value for kind in OpKind}

Shown = Callable[[str], str]
"""From an event's name to its text."""


def _events(frame: pl.DataFrame, style: pl.Expr, shown: Shown) -> list[Event]:
    rows = frame.select("start_ns", "end_ns", "name", style=style).iter_rows()
    return [Event(start_ns, end_ns, event_style, shown(name)) for start_ns, end_ns, name, event_style in rows]


def _lane(name: str, frame: pl.DataFrame, rows: Ints, style: pl.Expr, shown: Shown, span: Span, cap: int) -> Lane:
    """Every event if they fit; otherwise the long ones as they are, and the rest merged where they crowd."""
    if len(rows) <= cap:
        return Lane(name, _events(frame[rows], style, shown))
    start_ns, end_ns, grain_ns = column(frame, "start_ns"), column(frame, "end_ns"), span.length_ns // cap + 1
    is_long = parallel.in_slices(lambda part: end_ns[rows[part]] - start_ns[rows[part]] >= grain_ns, len(rows))
    long = np.flatnonzero(np.concatenate(is_long))[:cap]
    short = np.delete(rows, long)

    def crowds(part: slice) -> Spans:
        """Each is tagged with the place of its first event."""
        part_rows = short[part]
        return Spans.union(start_ns[part_rows], end_ns[part_rows] + grain_ns, part.start + np.arange(len(part_rows)))

    runs = Spans.merge(parallel.in_slices(crowds, len(short)))
    counts = np.diff(runs.tag, append=len(short))
    merged = zip(runs.start_ns.tolist(), (runs.end_ns - grain_ns).tolist(), counts.tolist(), strict=True)
    events = [Event(first_ns, last_ns, "many", f"{count:,} short events") for first_ns, last_ns, count in merged]
    return Lane(name, events + _events(frame[rows[long]], style, shown), "Short events are merged where they crowd.")


def _busiest(keys: Ints, count: int) -> list[tuple[int, Ints]]:
    return sorted(groups(keys), key=lambda group: (-len(group[1]), group[1][0]))[:count]


def _nvtx_lanes(timeline: Timeline, names: ProgramNames, thread: int, span: Span, cap: int) -> list[Lane]:
    ranges = timeline.threads.range_index.overlapping(span)
    wanted = column(ranges, "thread") == thread
    if thinned := wanted.sum() > MAX_RANGES_PER_EVENT * cap:
        wanted &= column(ranges, "end_ns") - column(ranges, "start_ns") >= span.length_ns // (
            MAX_RANGES_PER_EVENT * cap
        )
    tree = RangeTree(ranges[np.flatnonzero(wanted)])
    start_ns, end_ns = column(tree.ranges, "start_ns"), column(tree.ranges, "end_ns")
    levels = [rows for _, rows in groups(tree.depth)]
    # Of the ranges that fill the whole view, only the innermost tells the reader anything.
    filling = sum(
        len(level) == 1 and start_ns[level[0]] <= span.start_ns and end_ns[level[0]] >= span.end_ns for level in levels
    )
    levels = levels[max(filling - 1, 0) :][:MAX_NVTX_DEPTH]
    name = f"NVTX {thread % THREADS_PER_PID}"
    lanes = [_lane(name, tree.ranges, level, pl.lit("nvtx"), names.range, span, cap) for level in levels]
    return [replace(lane, note="The shortest NVTX ranges are left out.") if thinned else lane for lane in lanes]


def _host_lanes(timeline: Timeline, names: ProgramNames, pids: list[int], span: Span, cap: int) -> list[Lane]:
    indexes, lanes = timeline.indexes, []
    calls = indexes.calls.overlapping(span)
    launchers = [thread for thread in timeline.threads.group_leaders if thread // THREADS_PER_PID in pids]
    active = [
        (thread, rows) for thread, rows in _busiest(column(calls, "thread"), len(launchers) + 64) if thread in launchers
    ]
    active = sorted(active[:MAX_THREADS], key=lambda group: launchers.index(group[0]))
    style = pl.when("blocking").then(pl.lit("blocked")).otherwise(pl.lit("call"))
    for thread, rows in active or [(thread, np.empty(0, dtype=np.int64)) for thread in launchers[:1]]:
        tid = thread % THREADS_PER_PID
        lanes += _nvtx_lanes(timeline, names, thread, span, cap)
        rows = rows[~among(column(calls, "kind")[rows], [CallKind.OTHER, CallKind.QUERY])]
        lanes.append(_lane(f"CUDA calls {tid}", calls, rows, style, clipped, span, cap))
        for label, index in (("MPI", indexes.mpi_calls), ("OS calls", indexes.os_calls)):
            events = index.overlapping(span)
            if len(event_rows := np.flatnonzero(column(events, "thread") == thread)):
                lanes.append(_lane(f"{label} {tid}", events, event_rows, pl.lit("os"), clipped, span, cap))
    return lanes


def _gap_lane(gpu: GpuWindow, span: Span, cap: int) -> Lane:
    pieces = [gpu.ledger.pieces[reason].clip(span) for reason in IDLE_REASONS]
    total = sum(map(len, pieces))
    candidates = (spans.longest(cap) for spans in pieces)
    kept = Spans.merge(Spans.of(spans.start_ns, spans.end_ns, tag) for tag, spans in enumerate(candidates)).longest(cap)
    texts = [(reason.cause.value, reason.text) for reason in IDLE_REASONS]
    rows = zip(kept.start_ns.tolist(), kept.end_ns.tolist(), kept.tag.tolist(), strict=True)
    events = [Event(start_ns, end_ns, *texts[tag]) for start_ns, end_ns, tag in rows]
    return Lane(
        "Idle, by cause", events, f"The idle lane has the longest {cap:,} of {total:,} gaps." if total > cap else None
    )


def lanes_of(timeline: Timeline, names: ProgramNames, gpu: GpuWindow, span: Span, cap: int) -> list[Lane]:
    ops = gpu.timeline.op_index.overlapping(span)
    style = pl.col("kind").replace_strict(_CAUSE_OF_OP, return_dtype=pl.String)
    streams = sorted(_busiest(column(ops, "stream"), MAX_STREAMS), key=lambda group: group[1][0])

    def shown(name: str) -> str:
        return clipped(names.kernel(name))

    return [
        *_host_lanes(timeline, names, ops["pid"].unique().to_list(), span, cap),
        *(_lane(f"Stream {stream}", ops, rows, style, shown, span, cap) for stream, rows in streams),
        _gap_lane(gpu, span, cap),
    ]
