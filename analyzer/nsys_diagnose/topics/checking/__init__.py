"""Work that a library does beside the program's own: timing algorithms, and checking gradients."""

from functools import partial

import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings.rule import TraceNeeds
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.like_kernels import LIKE
from nsys_diagnose.topics.checking import anomaly_detection, autotuning

RULES = (autotuning.RULE, anomaly_detection.RULE)


def extra_shares(run: TraceNeeds) -> dict[tuple[str, int, int], float]:
    """For each kernel, grid and block: the share of its time in such work, which is no fault of the kernel."""
    parts = []
    for gpu in run.window.gpus:
        if runs := [
            work[gpu.index] for work in (autotuning.trials(run), anomaly_detection.checks(run)) if gpu.index in work
        ]:
            parts.append(
                frames.totals(
                    gpu.ops,
                    LIKE,
                    pl.col("time_ns", "extra_ns").sum(),
                    first=partial(_timed, Spans.merge(map(Spans.cover, runs))),
                )
            )
    totals = pl.concat(parts).group_by(LIKE).sum().filter(pl.col("extra_ns") > 0).rows() if parts else []
    return {(name, grid, block): extra_ns / time_ns for name, grid, block, time_ns, extra_ns in totals}


def _timed(extra: Spans, ops: pl.DataFrame) -> pl.DataFrame:
    return ops.with_columns(
        time_ns=DURATION_NS, extra_ns=DURATION_NS * pl.Series(extra.contains(column(ops, "start_ns")))
    )
