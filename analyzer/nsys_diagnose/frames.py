"""A diagnosis's gaps, steps and kernels as polars frames."""

from dataclasses import asdict

import polars as pl

from nsys_diagnose.causes import Cause
from nsys_diagnose.detail import Detail
from nsys_diagnose.errors import InputError
from nsys_diagnose.result import Diagnosis

_TIMES = {"start_ns": pl.Int64, "duration_ns": pl.Int64}
_GAPS = {"device": pl.String, **_TIMES, "cause": pl.String, "evidence": pl.String}
_KERNELS = {
    **dict.fromkeys(("name", "short_name", "family"), pl.String),
    **dict.fromkeys(("count", "total_ns"), pl.Int64),
    **dict.fromkeys(("share", "sm_fill", "occupancy", "bound_share"), pl.Float64),
    "tensor_cores": pl.Boolean,
    "bound": pl.String,
}


def _events(diagnosis: Diagnosis) -> Detail:
    if diagnosis._detail is None:
        raise InputError("a saved result does not hold single gaps and steps; diagnose the trace itself")
    return diagnosis._detail


def gaps_frame(diagnosis: Diagnosis) -> pl.DataFrame:
    parts = [
        pl.DataFrame({"start_ns": spans.start_ns, "duration_ns": spans.length_ns}).select(
            pl.lit(device).alias("device"), pl.all(), cause=pl.lit(reason.cause.value), evidence=pl.lit(reason.text)
        )
        for device, reason, spans in _events(diagnosis).gaps
    ]
    return pl.concat([pl.DataFrame(schema=_GAPS), *parts]).sort("device", "start_ns")


def steps_frame(diagnosis: Diagnosis) -> pl.DataFrame:
    leader = _events(diagnosis).leader
    if leader is None or diagnosis.steps is None:
        return pl.DataFrame(schema={"step": pl.Int64, **_TIMES, **{f"{cause}_ns": pl.Int64 for cause in Cause}})
    ledger, edges_ns = leader
    times_ns = {f"{cause}_ns": time_ns for cause, time_ns in ledger.between(edges_ns).items()}
    frame = pl.DataFrame({"start_ns": edges_ns[:-1], "duration_ns": edges_ns[1:] - edges_ns[:-1], **times_ns})
    return frame.select((pl.int_range(pl.len()) + diagnosis.steps.series[0].first).alias("step"), pl.all())


def kernels_frame(diagnosis: Diagnosis) -> pl.DataFrame:
    rows = [asdict(kernel) | (asdict(kernel.counters) if kernel.counters else {}) for kernel in diagnosis.kernels]
    return pl.DataFrame([[row.get(name) for name in _KERNELS] for row in rows], schema=_KERNELS, orient="row")
