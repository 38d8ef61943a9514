"""Which of a GPU's operations come from CUDA graphs."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Flags, Ints, categories, column
from nsys_diagnose.events.build import GpuTimeline
from nsys_diagnose.events.launches import NO_CALL


def in_graphs(gpu: GpuTimeline, calls: pl.DataFrame) -> Flags:
    """For each operation, whether a graph's launch issued it."""
    codes = [code for code, name in enumerate(categories(calls["name"])) if catalogue.GRAPH_LAUNCH_CALL.search(name)]
    if not codes:
        return blocks.full(gpu.ops.height, False, np.bool_)
    names = column(calls, "name")
    return blocks.mapped(lambda call: (call != NO_CALL) & np.isin(names[call], codes), column(gpu.ops, "call"))


def graph_starts_ns(gpu: GpuTimeline, calls: pl.DataFrame) -> Ints:
    """When each launch of a graph began to run, in order."""
    nodes = frames.taken(gpu.ops.select("call", "start_ns"), in_graphs(gpu, calls))
    return np.sort(column(frames.totals(nodes, ["call"], pl.col("start_ns").min()), "start_ns"))
