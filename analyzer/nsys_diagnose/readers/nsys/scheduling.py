"""When each thread was on a CPU."""

import polars as pl

from nsys_diagnose.readers.events import MAX_TIME_NS, usable_times
from nsys_diagnose.readers.nsys.export import THREAD, Export, unpack_ids
from nsys_diagnose.readers.tables import Columns

_UNKNOWN, _RUNNING = 0, 1  # a thread's state as it leaves its CPU; most captures leave it unknown
_COLUMNS: Columns = {
    "start_ns": ("start", pl.Int64),
    **THREAD,
    "cpu": ("cpu", pl.Int32),
    "arrives": ("isSchedIn", pl.Int64),
    "state": ("threadState", pl.Int64),
}


def read_turns(export: Export) -> pl.DataFrame:
    """A thread that is on a CPU when the capture starts or stops has only one event for that turn."""
    usable = {"start", "cpu", "isSchedIn", "globalTid"} <= export.file.columns("SCHED_EVENTS")
    events = export.file.read("SCHED_EVENTS" if usable else "", _COLUMNS, unpack_ids)
    time_ns, arrives, state = pl.col("start_ns"), pl.col("arrives") != 0, pl.col("state")
    events = events.drop_nulls(["thread", "cpu", "arrives"]).filter(time_ns.is_between(-MAX_TIME_NS, MAX_TIME_NS))
    events = events.sort("thread", "start_ns", "arrives")
    first, last = (pl.col("thread").ne_missing(pl.col("thread").shift(by)) for by in (1, -1))
    next_state = pl.when(~last).then(state.shift(-1))
    turns = events.select(
        start_ns=pl.when(arrives).then(time_ns).otherwise(time_ns.min()),
        end_ns=pl.when(~arrives).then(time_ns).when(last).then(time_ns.max()).otherwise(time_ns.shift(-1)),
        thread="thread",
        cpu="cpu",
        runnable=pl.when(arrives & (next_state != _UNKNOWN)).then(next_state == _RUNNING),
        # Two arrivals in a row mean that the departure between them was lost.
        whole=pl.when(arrives).then(last | ~arrives.shift(-1)).otherwise(first & (state.fill_null(0) <= _RUNNING)),
    )
    return turns.filter("whole", usable_times()).drop("whole").sort("start_ns", "thread")
