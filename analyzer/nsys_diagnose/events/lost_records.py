"""How many GPU records are missing from a stretch of time, and whether it can still be analysed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.events.build import GpuTimeline, Timeline
from nsys_diagnose.events.launches import NO_CALL, pids_at
from nsys_diagnose.model.trace import EventCounts, OpKind

MAX_LOST_SHARE = 0.1  # of the launches or the time; with more of the records lost, any ledger is a guess
WHOLESALE_SHARE = 0.5  # with most of a run missing, what is left need not be its workload
# The profiler also produces events that it never keeps: up to 10 for each one collected, in 93 sound traces.
WHOLESALE_EVENT_RATIO = 20
MIN_UNPAIRED_SHARE = 0.01  # dropped events part launches from their operations; with fewer parted, counts prove nothing


@dataclass(frozen=True)
class LostRecords:
    count: int
    launch_count: int
    """Calls that should have left a GPU record."""
    events: EventCounts | None = None
    """The profiler's counts, where they show that most launch calls are missing as well."""
    graph_node_share: float = 0.0
    """Of the time, that in which the GPU probably ran nodes of CUDA graphs that have no record."""

    @property
    def share(self) -> float:
        if self.events:
            return 1 - self.events.collected / self.events.produced
        return self.count / max(self.launch_count, 1)

    @property
    def lacks_graph_nodes(self) -> bool:
        return self.graph_node_share > MAX_LOST_SHARE

    @property
    def too_many(self) -> bool:
        """Whether so many are lost that the time cannot be analysed."""
        return self.share > MAX_LOST_SHARE or self.lacks_graph_nodes

    @property
    def wholesale(self) -> bool:
        return self.share > WHOLESALE_SHARE


def _unpaired(timeline: Timeline) -> int:
    """Launches without an operation, and operations without a launch."""
    orphans = (pl.col("call") == NO_CALL) & (pl.col("kind") != OpKind.MIGRATION)
    return len(timeline.lost_calls) + sum(int(gpu.ops.select(orphans.sum()).item()) for gpu in timeline.gpus)


@once
def lost_in_trace(timeline: Timeline) -> LostRecords:
    events, launch_count = timeline.event_counts, sum(map(len, timeline.launch_calls.values()))
    dropped = (
        events is not None
        and events.produced > WHOLESALE_EVENT_RATIO * events.collected
        and _unpaired(timeline) > MIN_UNPAIRED_SHARE * launch_count
    )
    return LostRecords(len(timeline.lost_calls), launch_count, events if dropped else None)


def _launch_rows(timeline: Timeline, gpu: GpuTimeline, span: Span) -> tuple[int, int]:
    """The rows of calls whose work would have run in `span`. The host can be far ahead, so order decides, not time."""
    start_ns, latest = column(gpu.ops, "start_ns"), gpu.latest_call
    first = max(int(np.searchsorted(start_ns, span.start_ns, "right")) - 1, 0)
    after = int(np.searchsorted(start_ns, span.end_ns))
    by_time = np.searchsorted(column(timeline.host.calls, "start_ns"), span)
    last_row = latest[after] if after < len(latest) else latest[-1] + 1
    return int(min(by_time[0], latest[first])), int(min(by_time[1], last_row))


def count_lost_records(timeline: Timeline, analysed: Sequence[tuple[GpuTimeline, Span]]) -> LostRecords:
    """In these spans of these GPUs, or in the whole trace if its loss is wholesale or there are none."""
    whole = lost_in_trace(timeline)
    if whole.wholesale or not whole.count or not analysed:
        return whole
    homes, lost_count, launch_count = set[int]().union(*(gpu.pids for gpu in timeline.gpus)), 0, 0
    lost_pids = pids_at(timeline.host.calls, timeline.lost_calls)
    for pid, launches in timeline.launch_calls.items():
        # A process that ran on no GPU may have meant any.
        rows = [_launch_rows(timeline, gpu, span) for gpu, span in analysed if pid in gpu.pids or pid not in homes]
        inside = Spans.union(*np.array(rows, dtype=np.int64).reshape(-1, 2).T)
        launch_count += int((launches.searchsorted(inside.end_ns) - launches.searchsorted(inside.start_ns)).sum())
        lost_count += int(inside.contains(timeline.lost_calls[lost_pids == pid]).sum())
    return LostRecords(lost_count, launch_count)
