"""A diagnosis's tables of kernels, operators and segments as polars frames."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import polars as pl

from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.errors import refuse_if_forked
from nsys_diagnose.model.result import DiagnosisFields

_KERNELS = {
    **dict.fromkeys(("name", "short_name", "family"), pl.String),
    **dict.fromkeys(("count", "total_ns"), pl.Int64),
    **dict.fromkeys(("share", "sm_fill", "occupancy", "bound_share"), pl.Float64),
    "tensor_cores": pl.Boolean,
    "bound": pl.String,
}
_OPERATORS = {
    **dict.fromkeys(("name", "family"), pl.String),
    "shapes": pl.List(pl.List(pl.Int64)),
    **dict.fromkeys(("count", "total_ns"), pl.Int64),
    # A long run's FLOPs pass the range of a 64-bit integer.
    **dict.fromkeys(
        ("share", "flops", "bytes", "flops_per_s", "bytes_per_s", "flops_per_byte", "roof_share"), pl.Float64
    ),
    **dict.fromkeys(("precision", "bound"), pl.String),
    "upper_bound": pl.Boolean,
}
_SEGMENTS = {
    **dict.fromkeys(("device", "kind"), pl.String),
    **dict.fromkeys(("start_ns", "end_ns", "step_ns", "step_count", "loop", "first_step"), pl.Int64),
    "judged": pl.Boolean,
    **dict.fromkeys(("bottleneck", "window"), pl.String),
    **{f"{cause}_ns": pl.Int64 for cause in Cause},
}


def _frame(rows: Iterable[dict[str, Any]], schema: dict[str, Any]) -> pl.DataFrame:
    refuse_if_forked()
    listed = list(rows)
    return pl.DataFrame({name: [row.get(name) for row in listed] for name in schema}, schema, strict=False)


def kernels_frame(diagnosis: DiagnosisFields) -> pl.DataFrame:
    rows = (asdict(kernel) | (asdict(kernel.counters) if kernel.counters else {}) for kernel in diagnosis.kernels)
    return _frame(rows, _KERNELS)


def operators_frame(diagnosis: DiagnosisFields) -> pl.DataFrame:
    rows = (vars(row) | {"shapes": row.shapes and list(map(list, row.shapes))} for row in diagnosis.operators)
    return _frame(rows, _OPERATORS)


def segments_frame(diagnosis: DiagnosisFields) -> pl.DataFrame:
    rows = (vars(row) | {f"{cause}_ns": row.ledger_ns.get(cause, 0) for cause in Cause} for row in diagnosis.segments)
    return _frame(rows, _SEGMENTS)
