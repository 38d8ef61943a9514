"""Host work on a thread that launches nothing, which the launching thread starts early and waits for later."""

from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import Floats, Ints, columns
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.loading import MAX_WAKE_NS
from nsys_diagnose.model.trace import THREADS_PER_PID, OsKind
from nsys_diagnose.program.copies import DURATION_NS


class HelperWaits(NamedTuple):
    """One row for each gap between two events of a chain that holds such a wait."""

    gap: Ints
    starter: Ints
    """The last event before the helper began."""
    helper: Ints
    waited_ns: Ints


def helper_waits(timeline: Timeline, thread: Ints, time_ns: Ints, end_ns: Ints, host_code_ns: Floats) -> HelperWaits:
    """A wait is for the longest range of the process's other threads that ends just before it does.

    The chain's events are at `time_ns`, and the thread's own time after each lasts until `end_ns`.
    """
    recent = pl.col("end_ns").is_between(time_ns[0], time_ns[-1]) & (DURATION_NS >= MAX_WAKE_NS)
    own = pl.col("thread").is_in(np.unique(thread).tolist())
    waits = frames.filtered(timeline.host.os_calls, recent, own, kind=int(OsKind.WAIT))
    if waits.is_empty():
        return HelperWaits(*np.empty((4, 0), dtype=np.int64))
    launches = pl.col("thread").is_in(list(timeline.threads.group_leaders))
    in_process = pl.col("thread") // THREADS_PER_PID == int(thread[0]) // THREADS_PER_PID
    work = frames.filtered(timeline.host.ranges, recent, in_process, ~launches, ~pl.col("library"))
    work = work.select("end_ns", began_ns="start_ns", helper="thread").sort("end_ns", -pl.col("began_ns"))
    waits = waits.select("start_ns", "end_ns").sort("end_ns").join_asof(work, on="end_ns", tolerance=MAX_WAKE_NS)
    start_ns, done_ns, began_ns, helper = columns(waits.drop_nulls(), "start_ns", "end_ns", "began_ns", "helper")
    gap, starter = (np.searchsorted(time_ns, own_ns, "right") - 1 for own_ns in (start_ns, began_ns))
    # Work that began within the gap is as long as the gap, whatever comes before it.
    kept = (starter >= 0) & (starter < gap) & (done_ns <= end_ns[gap])
    kept &= 2 * host_code_ns[gap] >= done_ns - start_ns  # otherwise the wait has another cause, such as a loader
    waited_ns = np.minimum(done_ns - start_ns, host_code_ns[gap].astype(np.int64))
    rows = np.flatnonzero(kept)[np.unique(gap[kept], return_index=True)[1]]
    return HelperWaits(gap[rows], starter[rows], helper[rows], waited_ns[rows])
