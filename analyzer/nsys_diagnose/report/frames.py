"""A diagnosis's gaps, steps and kernels as polars frames."""

from dataclasses import asdict

import polars as pl

from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.detail import Detail
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.result import DiagnosisFields

_TIMES = {"start_ns": pl.Int64, "duration_ns": pl.Int64}
_GAPS = {"device": pl.String, **_TIMES, "cause": pl.String, "evidence": pl.String}
_KERNELS = {
    **dict.fromkeys(("name", "short_name", "family"), pl.String),
    **dict.fromkeys(("count", "total_ns"), pl.Int64),
    **dict.fromkeys(("share", "sm_fill", "occupancy", "bound_share"), pl.Float64),
    "tensor_cores": pl.Boolean,
    "bound": pl.String,
}


def _required(detail: Detail | None) -> Detail:
    if detail is None:
        raise InputError("a saved result does not hold single gaps and steps; diagnose the trace itself")
    return detail


def gaps_frame(detail: Detail | None) -> pl.DataFrame:
    parts = [
        pl.DataFrame({"start_ns": spans.start_ns, "duration_ns": spans.length_ns}).select(
            pl.lit(device).alias("device"), pl.all(), cause=pl.lit(reason.cause.value), evidence=pl.lit(reason.text)
        )
        for device, reason, spans in _required(detail).gaps
    ]
    return pl.concat([pl.DataFrame(schema=_GAPS), *parts]).sort("device", "start_ns")


def steps_frame(detail: Detail | None) -> pl.DataFrame:
    if (steps := _required(detail).steps) is None:
        return pl.DataFrame(schema={"step": pl.Int64, **_TIMES, **{f"{cause}_ns": pl.Int64 for cause in Cause}})
    times_ns = {f"{cause}_ns": time_ns for cause, time_ns in steps.times_ns.items()}
    frame = pl.DataFrame({"start_ns": steps.start_ns, "duration_ns": steps.duration_ns, **times_ns})
    return frame.select((pl.int_range(pl.len()) + steps.first).alias("step"), pl.all())


def kernels_frame(diagnosis: DiagnosisFields) -> pl.DataFrame:
    rows = [asdict(kernel) | (asdict(kernel.counters) if kernel.counters else {}) for kernel in diagnosis.kernels]
    return pl.DataFrame([[row.get(name) for name in _KERNELS] for row in rows], schema=_KERNELS, orient="row")
