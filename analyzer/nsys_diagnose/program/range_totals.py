"""For each NVTX range name: its time on the host, the GPU work launched in it, and the idle time that it caused."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Ints, column, columns, groups_or_whole
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.keyed import Lanes
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.launches import NO_THREAD, in_launch_order
from nsys_diagnose.events.threads import Threads
from nsys_diagnose.model.causes import Cause, Queue, Reason
from nsys_diagnose.program.window import GpuWindow, Window

# Once work is queued, what the host does no longer matters.
HOST_LATE = tuple(reason for reason in Reason if reason.queue == Queue.EMPTY and reason.cause != Cause.UNEXPLAINED)


def _outermost(ranges: pl.DataFrame) -> pl.DataFrame:
    """A range inside another of the same name would count its time twice."""
    outermost = np.ones(ranges.height, np.bool_)
    reach: list[pl.DataFrame] = []
    """For each thread and name, the latest end in the blocks before."""
    for rows in blocks.slices(ranges.height):
        own = pl.concat([*reach, ranges[rows].select("thread", "label", "end_ns")])
        lanes = own.select(pl.col("thread").rank("dense").cast(pl.Int64) * 2**32 + pl.col("label").to_physical())
        order = np.argsort(key := column(lanes, "thread"), kind="stable")
        key, end_ns = key[order], column(own, "end_ns")[order]
        (ends,) = Lanes(key, end_ns).places(key, end_ns)
        flags = np.ones(own.height, dtype=np.bool_)
        flags[order[1:]] = ends[1:] > np.maximum.accumulate(ends)[:-1]
        outermost[rows], reach = flags[rows.start - rows.stop :], [own.group_by("thread", "label").max()]
    return frames.taken(ranges, outermost)


class _GroupActivity(NamedTuple):
    """What the threads of one stream group did to one GPU."""

    late: list[Spans]
    """When the GPU waited for them, in sets that share no time."""
    launch_ns: Ints
    launched_ns: Ints
    """Before each launch, and after the last: the duration of all operations launched so far."""


_ByLeader = dict[int, list[_GroupActivity]]


def _by_stream_group(threads: Threads, thread: Ints) -> list[tuple[int, Ints | slice]]:
    """Each group's leader, and its rows of `thread`."""
    return [(leader, rows) for leader, rows in groups_or_whole(threads.leaders_of(thread)) if leader != NO_THREAD]


def _late(timeline: Timeline, gpu: GpuWindow) -> dict[int, list[Spans]]:
    """By group leader."""
    by_leader = defaultdict(list)
    for reason in HOST_LATE:
        spans = gpu.pieces(reason)
        for leader, rows in _by_stream_group(timeline.threads, gpu.threads_behind(reason, spans, timeline.host.calls)):
            by_leader[leader].append(spans[rows])
    return by_leader


def _activity_by_leader(timeline: Timeline, window: Window) -> _ByLeader:
    by_leader = defaultdict(list)
    for gpu in window.gpus:
        late, ops = _late(timeline, gpu), in_launch_order(gpu.ops, None, "start_ns", "end_ns", "thread", "launch_ns")
        rows_of = dict(_by_stream_group(timeline.threads, column(ops, "thread")))
        for leader in late.keys() | rows_of.keys():
            own = frames.taken(ops.drop("call", "thread"), rows_of.get(leader, slice(0)))
            launched_ns = blocks.accumulated(np.add, own, gpu.timeline.own_ns, first=[0])
            by_leader[leader].append(_GroupActivity(late.get(leader, []), column(own, "launch_ns"), launched_ns))
    return by_leader


def _times(threads: Threads, activities: _ByLeader, analysed: Spans, ranges: pl.DataFrame) -> pl.DataFrame:
    start_ns, end_ns = columns(ranges, "start_ns", "end_ns")
    gpu_ns, idle_ns = np.zeros(ranges.height, dtype=np.int64), np.zeros(ranges.height, dtype=np.int64)
    for leader, rows in _by_stream_group(threads, column(ranges, "thread")):
        for activity in activities.get(leader, ()):
            for late in filter(len, activity.late):
                idle_ns[rows] += late.covered_between(start_ns[rows], end_ns[rows])
            gpu_ns[rows] += activity.launched_ns[np.searchsorted(activity.launch_ns, end_ns[rows])]
            gpu_ns[rows] -= activity.launched_ns[np.searchsorted(activity.launch_ns, start_ns[rows])]
    times = {"host_ns": analysed.covered_between(start_ns, end_ns), "gpu_ns": gpu_ns, "idle_ns": idle_ns}
    timed = ranges.select("label", "library", count=pl.lit(1, pl.UInt32)).hstack(pl.DataFrame(times))
    return timed.filter((pl.col("host_ns") > 0) | (pl.col("gpu_ns") > 0))


def range_totals(timeline: Timeline, window: Window) -> pl.DataFrame:
    """label, count, host_ns, gpu_ns and idle_ns: the program's ranges first, each kind with the costliest first."""
    if not window.gpus or timeline.host.ranges.is_empty():
        return pl.DataFrame()
    analysed = Spans.union(*np.array([part for gpu in window.gpus for part in gpu.parts]).T)
    activities = _activity_by_leader(timeline, window)
    ranges = _outermost(timeline.host.ranges.select("start_ns", "end_ns", "thread", "label", "library"))
    sums = pl.col("count", "host_ns", "gpu_ns", "idle_ns").sum(), pl.col("library").all()
    totals = frames.totals(ranges, ["label"], *sums, first=partial(_times, timeline.threads, activities, analysed))
    cost_ns = pl.col("gpu_ns") + pl.col("idle_ns")
    return totals.sort("library", cost_ns, "host_ns", "label", descending=[False, True, True, False]).drop("library")
