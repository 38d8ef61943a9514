"""A launching thread that spins until a kernel has written to pinned memory, as DeepEP's does for the token counts."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import column, columns, groups
from nsys_diagnose.core.intervals import first_after
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.events.waits import MAX_WAKE_NS, MIN_WAIT_NS

NAME = "spin until a kernel has written its result"


def find(calls: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """start_ns, end_ns, thread and name: from such a kernel's launch to its end, if the next call is near that.

    The kernel writes shortly before it ends, so that call can come first.
    """
    awaited = catalogue.named(ops.select("name", "end_ns", "thread", "call"), "name", catalogue.AWAITED_KERNEL)
    done_ns, threads, launches = columns(awaited.filter(pl.col("call") != NO_CALL), "end_ns", "thread", "call")
    times = calls.select("start_ns", "end_ns", "thread")
    found = [times.clear()]
    for thread, rows in groups(threads):
        called_ns = column(frames.filtered(times, thread=thread), "start_ns")
        start_ns, end_ns = column(calls, "end_ns")[launches[rows]], done_ns[rows]
        timely = (end_ns - start_ns >= MIN_WAIT_NS) & (np.abs(first_after(called_ns, start_ns) - end_ns) <= MAX_WAKE_NS)
        waits = pl.DataFrame({"start_ns": start_ns[timely], "end_ns": end_ns[timely]})
        found.append(waits.with_columns(thread=pl.lit(thread, pl.Int64)))
    return pl.concat(found).with_columns(name=pl.lit(NAME))
