"""Kernels that start while the collective before them on their stream still runs, and then wait for it.

With programmatic dependent launch, such a kernel's record begins early. It hides nothing of the collective.
"""

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import among, column, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import GpuTimeline
from nsys_diagnose.model.trace import COMPUTE_KINDS, OpKind


def without_early_starts(gpu: GpuTimeline, compute: Spans) -> Spans:
    """`compute`, less the time in which every running kernel is such a one."""
    collectives = gpu.ops_of([OpKind.COLLECTIVE]).select("start_ns", "pid", "stream", free_ns="end_ns")
    if collectives.is_empty():
        return compute
    ops, streams = gpu.ops.select("start_ns", "end_ns", "pid", "stream"), collectives["stream"].unique().to_list()
    kind, stream = columns(gpu.ops, "kind", "stream")

    def early(rows: slice) -> pl.DataFrame:
        found = rows.start + np.flatnonzero(among(kind[rows], COMPUTE_KINDS) & np.isin(stream[rows], streams))
        own: pl.DataFrame = ops[found].with_columns(row=pl.Series(found))
        own = own.join_asof(collectives, on="start_ns", by=["pid", "stream"], check_sortedness=False)
        return own.filter(pl.col("start_ns") < pl.col("free_ns"), pl.col("free_ns") <= pl.col("end_ns"))

    if (held := frames.joined(blocks.each(early, ops.height))).is_empty():
        return compute
    working = among(kind, COMPUTE_KINDS)
    working[column(held, "row")] = False
    waiting = Spans.union(*columns(held, "start_ns", "free_ns")) - Spans.union(*columns(held, "free_ns", "end_ns"))
    return compute - (waiting - Spans.cover(frames.taken(ops, working)))
