"""Which of a GPU's operations come from CUDA graphs."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Flags, Ints, among, categories, column, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.parts import Parts
from nsys_diagnose.events.build import GpuTimeline
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.model.trace import COMPUTE_KINDS, OpKind


def in_graphs(gpu: GpuTimeline, calls: pl.DataFrame) -> Flags:
    """For each operation, whether a graph's launch issued it."""
    codes = [code for code, name in enumerate(categories(calls["name"])) if catalogue.GRAPH_LAUNCH_CALL.search(name)]
    if not codes:
        return blocks.full(gpu.ops.height, False, np.bool_)
    names = column(calls, "name")
    return blocks.mapped(lambda call: (call != NO_CALL) & np.isin(names[call], codes), column(gpu.ops, "call"))


def runs_in_graphs(gpu: GpuTimeline, calls: pl.DataFrame, parts: Parts) -> bool:
    """Whether CUDA graphs, traced whole or by node, take most of the compute time in `parts`."""

    def time_ns(kind: Ints, start_ns: Ints, end_ns: Ints, captured: Flags) -> Ints:
        counts = among(kind, COMPUTE_KINDS) & inside.contains(start_ns)
        signed_ns: Ints = (end_ns - start_ns) * counts * np.where(captured | (kind == OpKind.GRAPH), 1, -1)
        return signed_ns

    inside = Spans.of(*np.array(parts).reshape(-1, 2).T)
    return blocks.summed(time_ns, *columns(gpu.ops, "kind", "start_ns", "end_ns"), in_graphs(gpu, calls)) > 0


def graph_starts_ns(gpu: GpuTimeline, calls: pl.DataFrame) -> Ints:
    """When each launch of a graph began to run, in order."""
    nodes = frames.taken(gpu.ops.select("call", "start_ns"), in_graphs(gpu, calls))
    return np.sort(column(frames.totals(nodes, ["call"], pl.col("start_ns").min()), "start_ns"))
