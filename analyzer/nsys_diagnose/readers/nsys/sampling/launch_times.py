"""Find when some operations were launched. The host can be far ahead of a GPU, and on another clock."""

import numpy as np
import polars as pl

from nsys_diagnose.core import parallel
from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.readers.events import usable_times
from nsys_diagnose.readers.nsys.budget import CALLS, Budget
from nsys_diagnose.readers.nsys.export import THREAD, TIMES
from nsys_diagnose.readers.nsys.partial import Bounds, call_key
from nsys_diagnose.readers.tables import Chunk, Columns, Tables

_COLUMNS: Columns = {**TIMES, **THREAD, "id": ("correlationId", pl.Int64)}


def launch_times(tables: Tables, calls: Ints, edges_ns: Ints, budget: Budget) -> tuple[Ints, list[Bounds | None]]:
    """`edges_ns` in the host's time, and what each chunk of calls covers. `calls` has a key for each edge but the last.

    An operation without a launch record is taken to lag as much as the one before it.
    """
    wanted = pl.Series(calls[calls >= THREADS_PER_PID]).implode()

    def search(chunk: Chunk) -> tuple[pl.DataFrame, Bounds | None]:
        rows = chunk().filter(usable_times())
        ends = rows.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
        keyed = rows.select("start_ns", call=call_key(pl.col("id"), pl.col("thread") // THREADS_PER_PID))
        return keyed.filter(pl.col("call").is_in(wanted)), Bounds(ends[0], ends[1]) if rows.height else None

    found = parallel.each(search, tables.chunks(CALLS, _COLUMNS), budget.thread_count)
    if not found:
        return edges_ns, []
    launches = pl.concat(rows for rows, _ in found).group_by("call").min()
    edges = pl.DataFrame({"call": calls, "edge_ns": edges_ns[:-1]}).join(
        launches, "call", "left", maintain_order="left"
    )
    lag_ns = edges.select((pl.col("edge_ns") - pl.col("start_ns")).forward_fill().backward_fill().fill_null(0))
    launched_ns = edges_ns - np.append(lag_ns.to_series(), min(lag_ns.item(-1, 0), 0))
    return np.maximum.accumulate(launched_ns), [bounds for _, bounds in found]
