"""The events that a diagnosis carries for its timeline, its Perfetto file and its frames. JSON leaves them out.

Every name in here is already as it may be shown, so no view of it can get round `--redact`. Frames have the columns of
`schemas.py` unless they say otherwise, and all times are on the axis that the ranks share.
"""

from dataclasses import dataclass
from typing import Protocol

import polars as pl

from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.core.intervals import Span
from nsys_diagnose.core.parts import Parts
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Fix
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.model.result import WhatIf

ON_HOST = -1  # in place of a GPU's number
PATH_SCHEMA = {"start_ns": pl.Int64, "end_ns": pl.Int64, "cause": pl.String, "gpu": pl.Int64}


@dataclass(frozen=True)
class StepLedgers:
    """The steady steps of the GPU that stands for the job. Each array has one value a step."""

    first: int
    """The number of the first of them. The loop's own first step is number 0."""
    start_ns: Ints
    duration_ns: Ints
    times_ns: dict[Cause, Ints]


@dataclass(frozen=True)
class LoopSteps:
    """Every step of one run of a loop, from its first warm-up step to its last."""

    loop: int
    first: int
    """The number of the first of them."""
    warm_up_count: int
    start_ns: Ints
    end_ns: int


@dataclass(frozen=True)
class GpuDetail:
    key: str
    extent: Span
    window: Parts
    ops: pl.DataFrame
    """`name` is a row of `Detail.op_names`. `call` is the row of the launch in `Detail.calls`, or negative."""
    ledger: Ledger
    first_step: int
    step_edges_ns: Ints
    """The start of each steady step, and the end of the last, in the main loop."""
    loops: tuple[LoopSteps, ...]
    metrics: pl.DataFrame


class FollowUp(Protocol):
    """Questions that are answered only if asked, from what the run still holds. `gpu` is a number in `Detail.gpus`."""

    def launch_traits(self, gpu: int) -> pl.DataFrame:
        """For each operation: family, pass, and the file, line and function that launched it."""

    def what_if(self, fixes: tuple[Fix, ...]) -> WhatIf: ...


@dataclass(frozen=True)
class Detail:
    gpus: tuple[GpuDetail, ...]
    op_names: pl.DataFrame
    """name and short_name."""
    threads: pl.DataFrame
    """Those with an event, launching threads first: thread, pid, tid, name, role, `process` (the keys of the GPUs
    that its process uses), `leader` (the first thread of its stream group, or null if it launches nothing) and
    `system_only` (whether all its events are OS calls and the profiler's)."""
    calls: pl.DataFrame
    """With `blocking`."""
    ranges: pl.DataFrame
    os_calls: pl.DataFrame
    mpi_calls: pl.DataFrame
    overhead: pl.DataFrame
    path: pl.DataFrame
    """The critical path through the replayed steps, with PATH_SCHEMA. `gpu` is a number in `gpus`, or ON_HOST."""
    steps: StepLedgers | None
    follow_up: FollowUp | None = None


def range_name() -> pl.Expr:
    """A library's ranges go by their label, since their names differ only in counters and arguments."""
    return (
        pl.when("library").then(pl.col("label").cast(pl.String)).otherwise(pl.col("name").cast(pl.String)).alias("name")
    )
