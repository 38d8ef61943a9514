"""A GPU's kernels in the order of their launches, and how alike two stretches of them are."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.analysis.timeline.launches import NO_CALL, at_calls
from nsys_diagnose.core.arrays import Flags, Ints, among, column
from nsys_diagnose.model import catalogue
from nsys_diagnose.model.trace import COMPUTE_KINDS, THREADS_PER_PID, OpKind

# Steps of one kind share this much of their kernels; the rest are variants that libraries pick by shape.
MIN_SIMILARITY = 0.7
MIN_TUNED_SHARE = 0.25  # of the kernels; with fewer after the last trial, tuning goes on throughout the run


@dataclass(frozen=True)
class LaunchSequence:
    """The kernels and graphs of the process that uses a GPU most."""

    pid: int
    kernels: pl.DataFrame
    """name, start_ns, end_ns, launch_ns; sorted by launch_ns."""
    handover_ns: Ints
    """When the host fed the GPU or waited for it: uploads, blocking calls and graph launches."""

    def __len__(self) -> int:
        return self.kernels.height

    def between(self, first: int, last: int) -> "LaunchSequence":
        return LaunchSequence(self.pid, self.kernels[first:last], self.handover_ns)

    def after_tuning(self) -> "LaunchSequence":
        """An autotuner's trials repeat like a loop, and are none."""
        tuning = catalogue.named(self.kernels.select("name").with_row_index(), "name", catalogue.AUTOTUNE_KERNEL)
        rest = self.between(tuning["index"][-1] + 1, len(self)) if tuning.height else self
        return rest if len(rest) >= MIN_TUNED_SHARE * len(self) else self

    def process_ranges(self, ranges: pl.DataFrame) -> pl.DataFrame:
        in_process = column(ranges, "thread") // THREADS_PER_PID == self.pid
        return ranges if in_process.all() else ranges.filter(in_process)

    @property
    def codes(self) -> Ints:
        return column(self.kernels, "name")

    @property
    def launch_ns(self) -> Ints:
        return column(self.kernels, "launch_ns")

    @property
    def time_ns(self) -> Ints:
        return column(self.kernels, "end_ns") - column(self.kernels, "start_ns")

    def fingerprints(self, firsts: Ints, lasts: Ints) -> Ints:
        """Equal for stretches that hold the same kernels in any order."""
        codes = self.codes
        weights = np.random.default_rng(0).integers(2**36, size=int(codes.max()) + 1)
        sums = np.append(0, np.cumsum(weights[codes]))
        prints: Ints = sums[lasts] - sums[firsts]
        return prints


def similarity(ours: Ints, theirs: Ints) -> float:
    """The share of the longer run of kernel codes that the other run has too, in any order."""
    size = int(max(ours.max(initial=0), theirs.max(initial=0))) + 1
    shared = np.minimum(np.bincount(ours, minlength=size), np.bincount(theirs, minlength=size)).sum()
    return float(shared / max(len(ours), len(theirs), 1))


def kernel_sequence(ops: pl.DataFrame, calls: pl.DataFrame, blocking: Flags) -> LaunchSequence:
    """`blocking` marks the rows of `calls` that wait for the GPU."""
    kernels = ops.select("pid", "call", "name", "start_ns", "end_ns").filter(among(column(ops, "kind"), COMPUTE_KINDS))
    work = kernels.group_by("pid").agg(time_ns=(pl.col("end_ns") - pl.col("start_ns")).sum()).sort("time_ns", "pid")
    pid = work["pid"][-1] if work.height else 0
    kernels = kernels.filter(pid=pid) if work.height > 1 else kernels
    call = column(kernels, "call")
    if (call == NO_CALL).all():
        launch_ns = column(kernels, "start_ns")
    else:  # a kernel without a record keeps its place behind the one that ran before it
        launch_ns = at_calls(calls, "start_ns", call, missing=int(column(calls, "start_ns")[0]) - 1)
        launch_ns = np.where(call == NO_CALL, np.maximum.accumulate(launch_ns), launch_ns)
    kernels = kernels.drop("pid", "call").with_columns(launch_ns=pl.Series(launch_ns))
    if not kernels["launch_ns"].is_sorted():
        kernels = kernels.sort("launch_ns", maintain_order=True)

    feeds = ops.select("kind", "call").filter(pl.col("kind").is_in([OpKind.H2D, OpKind.GRAPH]))
    turns = np.unique(np.concatenate([np.flatnonzero(blocking), column(feeds, "call"), call[1:][np.diff(call) == 0]]))
    turns = turns[turns != NO_CALL]
    turns = turns[column(calls, "thread")[turns] // THREADS_PER_PID == pid]
    return LaunchSequence(pid, kernels.rechunk(), column(calls, "start_ns")[turns])
