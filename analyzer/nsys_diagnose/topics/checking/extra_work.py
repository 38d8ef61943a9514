"""Runs of operations that would not be launched at all with a library's setting turned off."""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import column, columns, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Skip

# The other causes are not that work's doing, even where they fall inside it.
CAUSES = (
    Cause.COMPUTE,
    Cause.DEVICE_MEMORY,
    Cause.D2H_TRANSFER,
    Cause.LAUNCH_OVERHEAD,
    Cause.SYNC,
    Cause.HOST_CODE,
    Cause.ALLOCATION,
)
ExtraWork = Mapping[int, pl.DataFrame]
"""By GPU index, a row for each run: start_ns and end_ns on the GPU, and from_ns and to_ns on its thread."""


def runs_between(ops: pl.DataFrame, calls: pl.DataFrame, first: Iterable[int], last: Iterable[int]) -> pl.DataFrame:
    """From each row in `first` to that in `last`. On the GPU, a run has the gaps on both sides."""
    firsts, lasts = np.fromiter(first, np.int64), np.fromiter(last, np.int64)
    before, after = ops[np.maximum(firsts - 1, 0)], ops[np.minimum(lasts + 1, ops.height - 1)]
    opening, closing = ops[firsts], ops[lasts]
    follows, goes_on = (
        column(before, "thread") == column(opening, "thread"),
        column(after, "thread") == column(closing, "thread"),
    )
    returned_ns = column(calls, "end_ns")[column(before, "call")]
    return pl.DataFrame(
        {
            "start_ns": np.where(follows, np.minimum(before["end_ns"], opening["start_ns"]), opening["start_ns"]),
            "end_ns": np.maximum(column(closing, "end_ns"), column(after, "start_ns")),
            "thread": opening["thread"],
            "from_ns": np.where(follows, np.minimum(returned_ns, opening["launch_ns"]), opening["launch_ns"]),
            "to_ns": np.where(goes_on & (lasts + 1 < ops.height), after["launch_ns"], closing["end_ns"]),
        }
    )


def on_gpus(work: ExtraWork) -> dict[int, Spans]:
    return {gpu: Spans.cover(runs) for gpu, runs in work.items()}


def skipped(work: ExtraWork) -> Skip:
    thread, from_ns, to_ns = columns(pl.concat(work.values()).sort("from_ns"), "thread", "from_ns", "to_ns")
    return Skip({own: Spans.union(from_ns[rows], to_ns[rows]) for own, rows in groups(thread)})
