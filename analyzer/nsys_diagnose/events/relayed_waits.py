"""A launching thread that sleeps until another thread's sync returns."""

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Ints, among, column, columns, groups
from nsys_diagnose.core.intervals import FOREVER_NS
from nsys_diagnose.core.units import MS
from nsys_diagnose.events.waits import MIN_TIMELY_SHARE, MIN_WAIT_NS, MIN_WAITS
from nsys_diagnose.model.trace import SYNC_KINDS, THREADS_PER_PID

MAX_RELAY_SHARE = 0.1  # of the sleep: the news passes through queues, and perhaps another process
MIN_JOIN_NS = 10 * MS  # one such sleep is evidence enough only if it is long,
MAX_JOIN_DELAY_SHARE = 0.02  # and ends this promptly
NAME = "wait for another thread's sync"


def _woken(
    times: pl.DataFrame, thread: int, returned_ns: Ints, least_ns: int, delay_share: float, most_ns: Ints | int
) -> pl.DataFrame:
    """The thread's gaps, of a length between the two, that end soon after one of these sorted returns."""
    start_ns, end_ns = columns(frames.filtered(times, thread=thread), "start_ns", "end_ns")
    after = np.searchsorted(start_ns, returned_ns).clip(1, len(start_ns) - 1)
    slept_ns, delay_ns = returned_ns - end_ns[after - 1], start_ns[after] - returned_ns
    timely = (slept_ns >= least_ns) & (slept_ns <= most_ns) & (delay_ns >= 0) & (delay_ns <= delay_share * slept_ns)
    timely[:-1] &= np.diff(after) > 0
    waits = pl.DataFrame({"start_ns": end_ns[after - 1][timely], "end_ns": returned_ns[timely]})
    return waits.with_columns(thread=pl.lit(thread, pl.Int64))


def relayed_waits(calls: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """start_ns, end_ns, thread and name: from a launcher's last call to the return of the sync that wakes it.

    That sync is a helper's, as under a server's asynchronous scheduler.
    """
    launchers = blocks.distinct(column(ops, "thread")).tolist()
    times = calls.select("start_ns", "end_ns", "thread")
    syncs = frames.taken(times, among(column(calls, "kind"), SYNC_KINDS))
    syncs = syncs.filter(~pl.col("thread").is_in(launchers), pl.col("end_ns") - pl.col("start_ns") >= MIN_WAIT_NS)
    found = [times.clear()]
    for pid, rows in groups(column(syncs, "thread") // THREADS_PER_PID):
        returned_ns = np.sort(column(syncs, "end_ns")[rows])
        for thread in (own for own in launchers if own // THREADS_PER_PID == pid and len(rows) >= MIN_WAITS):
            waits = _woken(times, thread, returned_ns, MIN_WAIT_NS, MAX_RELAY_SHARE, FOREVER_NS)
            found += [waits] * (waits.height >= max(MIN_WAITS, MIN_TIMELY_SHARE * len(rows)))
    return pl.concat(found).with_columns(name=pl.lit(NAME))


def barrier_waits(calls: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """The same for threads that drive a GPU each, and meet at a barrier once all their syncs have returned."""
    times = calls.select("start_ns", "end_ns", "thread")
    found, drivers = [times.clear()], np.empty(0, np.int64)
    if len(blocks.distinct(column(ops, "gpu"))) > 1:
        busiest = frames.counts(ops, "gpu", "thread").sort("len", "thread").unique("gpu", keep="last")
        drivers = np.unique(column(busiest, "thread"))
    lasts = pl.col("end_ns") - pl.col("start_ns") >= MIN_JOIN_NS
    for threads in (drivers[rows].tolist() for _, rows in groups(drivers // THREADS_PER_PID) if len(rows) > 1):
        syncs = frames.filtered(calls, lasts, pl.col("kind").is_in(SYNC_KINDS), pl.col("thread").is_in(threads))
        for thread in threads if syncs.height else ():
            began_ns, ended_ns = columns(syncs.filter(pl.col("thread") != thread).sort("end_ns"), "start_ns", "end_ns")
            # Short syncs return so often that one would end any gap.
            found.append(_woken(times, thread, ended_ns, MIN_JOIN_NS, MAX_JOIN_DELAY_SHARE, 2 * (ended_ns - began_ns)))
    return pl.concat(found).with_columns(name=pl.lit(NAME))
