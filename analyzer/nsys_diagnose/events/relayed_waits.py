"""A launching thread that sleeps until another thread's sync returns, as under a server's asynchronous scheduler."""

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import among, column, columns, groups
from nsys_diagnose.events.waits import MIN_TIMELY_SHARE, MIN_WAIT_NS, MIN_WAITS
from nsys_diagnose.model.trace import SYNC_KINDS, THREADS_PER_PID

MAX_RELAY_SHARE = 0.1  # of the sleep: the news passes through queues, and perhaps another process
NAME = "wait for another thread's sync"


def relayed_waits(calls: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """start_ns, end_ns, thread and name: from a launcher's last call to the return of the sync that wakes it."""
    launchers = blocks.distinct(column(ops, "thread")).tolist()
    times = calls.select("start_ns", "end_ns", "thread")
    syncs = frames.taken(times, among(column(calls, "kind"), SYNC_KINDS))
    syncs = syncs.filter(~pl.col("thread").is_in(launchers), pl.col("end_ns") - pl.col("start_ns") >= MIN_WAIT_NS)
    found = [times.clear()]
    for pid, rows in groups(column(syncs, "thread") // THREADS_PER_PID):
        returned_ns = np.sort(column(syncs, "end_ns")[rows])
        for thread in (own for own in launchers if own // THREADS_PER_PID == pid and len(rows) >= MIN_WAITS):
            start_ns, end_ns = columns(frames.filtered(times, thread=thread), "start_ns", "end_ns")
            after = np.searchsorted(start_ns, returned_ns).clip(1, len(start_ns) - 1)
            slept_ns, delay_ns = returned_ns - end_ns[after - 1], start_ns[after] - returned_ns
            timely = (slept_ns >= MIN_WAIT_NS) & (delay_ns >= 0) & (delay_ns <= MAX_RELAY_SHARE * slept_ns)
            timely[:-1] &= np.diff(after) > 0
            if timely.sum() >= max(MIN_WAITS, MIN_TIMELY_SHARE * len(rows)):
                waits = {"start_ns": end_ns[after - 1][timely], "end_ns": returned_ns[timely]}
                found.append(pl.DataFrame(waits).with_columns(thread=pl.lit(thread, pl.Int64)))
    return pl.concat(found).with_columns(name=pl.lit(NAME))
