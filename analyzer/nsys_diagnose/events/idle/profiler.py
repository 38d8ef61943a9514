"""When the profiler held a launching thread up."""

import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.core.units import US
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.model.trace import THREADS_PER_PID

MAX_RELEASE_NS = 200 * US  # a call that waited for the profiler returns within this of the end of its work


def held_by_flushes(overhead: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """CUPTI flushes on a thread of its own, and a call that needs room for its record waits until that is done."""
    if overhead.is_empty():
        return overhead
    pid = (pl.col("thread") // THREADS_PER_PID).alias("pid")
    flushes = overhead.select(pid, "end_ns", began_ns="start_ns", done_ns="end_ns").sort("end_ns")
    every = timeline.calls_with_blocking.select("start_ns", "end_ns", "thread", "blocking")
    slow = frames.filtered(every, pl.col("end_ns") - pl.col("start_ns") > MAX_RELEASE_NS, blocking=False)
    calls = slow.select("start_ns", "end_ns", "thread", pid).sort("end_ns")
    held = calls.join_asof(flushes, on="end_ns", by="pid", tolerance=MAX_RELEASE_NS, check_sortedness=False)
    held = held.with_columns(start_ns=pl.max_horizontal("start_ns", "began_ns"))
    return held.filter(pl.col("done_ns") - pl.col("start_ns") > MAX_RELEASE_NS).sort("start_ns")
