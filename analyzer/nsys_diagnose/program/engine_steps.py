"""The steps that an engine's own ranges mark, with the requests and tokens that their names give."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue import engines
from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import column, columns
from nsys_diagnose.program.sequence import LaunchSequence, Role

COUNTS = dict.fromkeys(("prefill_requests", "prefill_tokens", "decode_requests"), pl.Int64)


def engine_steps(sequence: LaunchSequence, ranges: pl.DataFrame) -> pl.DataFrame:
    """In order: the fields of `StepCounts`, label, kind, the `first` and `end` position, and start_ns on the GPU.

    A step has the launches from the start of its range to the start of the next step's.
    """
    markers = sequence.process_ranges(catalogue.named(ranges, "name", engines.STEP_RANGE))
    if markers.is_empty() or not len(sequence):
        return pl.DataFrame()
    markers = markers.select("start_ns", "end_ns", pl.col("name", "label").cast(pl.String))
    counts = pl.DataFrame(
        [(name, *own) for name in markers["name"].unique() if (own := engines.step_counts(name))],
        {"name": pl.String, **COUNTS, "speculates": pl.Boolean},
        orient="row",
    )
    prefills, decodes = pl.col("prefill_requests") > 0, pl.col("decode_requests").fill_null(1) > 0
    steps = markers.join(counts, on="name", maintain_order="left").sort("start_ns", maintain_order=True)
    steps = steps.filter(pl.col("end_ns") >= sequence.launch_ns[0], prefills | decodes)
    end = pl.col("first").shift(-1, fill_value=len(sequence))
    steps = steps.with_columns(first=pl.Series(np.searchsorted(sequence.launch_ns, column(steps, "start_ns"))))
    kernels = sequence.positions(Role.KERNEL)
    opening, closing = (np.searchsorted(kernels, own) for own in columns(steps.with_columns(end=end), "first", "end"))
    start_ns = np.maximum.accumulate(blocks.taken(sequence.start_ns, kernels[opening[closing > opening]]))
    kind = pl.when(~prefills).then(pl.lit("decode")).when(decodes).then(pl.lit("mixed")).otherwise(pl.lit("prefill"))
    return steps.filter(closing > opening).select(
        *COUNTS, "speculates", "label", "first", end=end, kind=kind, start_ns=pl.Series(start_ns)
    )
