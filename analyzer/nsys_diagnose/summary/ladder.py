"""The utilisation ladder: from "the job had a GPU" down to "the GPU did the model's arithmetic"."""

from collections import Counter

import polars as pl

from nsys_diagnose import units
from nsys_diagnose.causes import Reason
from nsys_diagnose.kernels import roofline
from nsys_diagnose.result import Rung
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.trace import OpKind

MIN_COVERAGE = 0.5  # of the kernel time; profiles of less cannot speak for the rest
POOR_SM_ACTIVITY, NECESSARY_SM_ACTIVITY, TOP_DRAM_ACTIVITY = 0.5, 0.8, 0.8  # DCGM's guides

_SAMPLE = "capture with --gpu-metrics-devices=all"
_PROFILE = "give an ncu file that covers half the kernel time"
_SAMPLED_RUNGS = (
    ("sm_active", "SM activity", "SMs that have a warp, over wall time."),
    ("occupancy", "Occupancy", "Warps resident, of those that fit."),
    ("tensor_active", "Tensor activity", "Cycles in which the tensor pipe works."),
    ("dram_active", "DRAM activity", "Cycles in which DRAM moves data."),
)


def rung(
    key: str, name: str, definition: str, value: float | None, source: str, missing: str, reading: str | None = None
) -> Rung:
    known = value is not None
    return Rung(
        id=key,
        name=name,
        definition=definition,
        value=None if value is None else round(value, 6),
        source=source if known else None,
        reading=reading if known else None,
        how_to_get=None if known else missing,
    )


def kernel_active(study: Study) -> float:
    """As nvidia-smi counts it: collective kernels are kernels, and copies are not."""
    active_ns = study.time_ns(Reason.COMPUTE)
    for scope in study.scopes if study.time_ns(Reason.COLLECTIVE) else ():
        collectives = Spans.cover(scope.timeline.ops.filter(kind=int(OpKind.COLLECTIVE)))
        active_ns += (scope.timeline.ledger.pieces[Reason.COLLECTIVE].clip(scope.window) & collectives).total_ns
    return active_ns / study.window_ns


def _over_wall_time(study: Study, shares: list[tuple[int, float | None]]) -> float | None:
    """The mean of a per-kernel share, weighted by time in the trace, spread over the whole window."""
    known = [(time_ns, share) for time_ns, share in shares if share is not None]
    known_ns = sum(time_ns for time_ns, _ in known)
    if not known_ns or known_ns < MIN_COVERAGE * sum(time_ns for time_ns, _ in shares):
        return None
    return sum(time_ns * share for time_ns, share in known) / known_ns * kernel_active(study)


def _sampled(study: Study) -> dict[str, float]:
    """Means over the window, and over the GPUs that were sampled."""
    sums: Counter[str] = Counter()
    gpus: Counter[str] = Counter()
    for scope in study.scopes:
        samples = study.trace.metrics.filter(pl.col("start_ns").is_between(*scope.window), gpu=scope.timeline.index)
        means = dict(samples.group_by("metric").agg(pl.col("value").mean()).iter_rows())
        if {"dram_read", "dram_write"} <= means.keys():
            means["dram_active"] = means["dram_read"] + means["dram_write"]
        if {"tensor_active", "clock_hz"} <= means.keys() and (peak_hz := scope.timeline.gpu.clock_hz):
            # An idle GPU clocks down, so the clock counts in proportion to the tensor work done at it.
            both = samples.filter(metric="tensor_active").join(samples.filter(metric="clock_hz"), on="start_ns")
            if both.height:
                means["flops"] = both.select((pl.col("value") * pl.col("value_right")).mean()).item() / peak_hz
        sums.update(means)
        gpus.update(means.keys())
    return {metric: total / gpus[metric] for metric, total in sums.items()}


def _sm_reading(activity: float) -> str:
    if activity < POOR_SM_ACTIVITY:
        return "Poor: under 50%."
    if activity < NECESSARY_SM_ACTIVITY:
        return "Under the 80% that effective use needs."
    return "Over 80%, which is necessary but not sufficient."


def _flop_share(study: Study, sampled: dict[str, float]) -> tuple[float | None, str]:
    shares = []
    for group in study.kernels.groups:
        profile = group.profile
        share = roofline.arithmetic_share(profile) if profile else None
        if profile and share and profile.duration_ns and profile.clock_hz and group.total_ns and group.gpu:
            # The same FLOPs, in the trace's time rather than ncu's, against the peak at full clock.
            share *= (
                profile.duration_ns
                * group.count
                / group.total_ns
                * profile.clock_hz
                / (group.gpu.clock_hz or profile.clock_hz)
            )
        shares.append((group.total_ns, share))
    if (counted := _over_wall_time(study, shares)) is not None:
        return counted, "ncu's FLOP counts over the trace's time"
    return sampled.get("flops"), "GPU metrics: tensor activity times clock over peak clock"


def _in_use(study: Study) -> float | None:
    if not (capture_ns := study.trace.capture_ns):
        return None
    return min(sum(scope.timeline.extent.length_ns for scope in study.scopes) / len(study.scopes) / capture_ns, 1)


def _sampled_rungs(sampled: dict[str, float]) -> list[Rung]:
    readings = {"sm_active": _sm_reading(sampled.get("sm_active", 0))}
    if dram := sampled.get("dram_active"):
        readings["dram_active"] = f"{units.percent(dram / TOP_DRAM_ACTIVITY)} of the practical top, which is 80%."
    return [
        rung(key, name, definition, sampled.get(key), "GPU metrics", _SAMPLE, readings.get(key))
        for key, name, definition in _SAMPLED_RUNGS
    ]


def measured_rungs(study: Study) -> list[Rung]:
    groups, sampled = study.kernels.groups, _sampled(study)
    fill = _over_wall_time(study, [(group.total_ns, group.sm_fill) for group in groups])

    def speed_of_light(key: str) -> Rung:
        shares = [
            (group.total_ns, group.profile.speed_of_light.get(key) if group.profile else None) for group in groups
        ]
        definition = f"The busiest {key} unit's share of its peak, over wall time."
        return rung(
            f"{key}_sol",
            f"{key.capitalize()} Speed of Light",
            definition,
            _over_wall_time(study, shares),
            "ncu",
            _PROFILE,
        )

    return [
        rung(
            "in_use",
            "GPU in use",
            "Of the capture, from the first GPU operation to the last.",
            _in_use(study),
            "the trace",
            "use an export that gives the capture's length",
        ),
        rung(
            "kernel_active",
            "Kernel active",
            "Of the window, some kernel runs. nvidia-smi shows this.",
            kernel_active(study),
            "the trace",
            "",
        ),
        rung(
            "sm_fill",
            "SM fill",
            "SMs that get a block, over wall time.",
            fill,
            "an estimate from grid sizes",
            "trace graphs by node, in an export that has the GPU's properties",
        ),
        *_sampled_rungs(sampled),
        speed_of_light("compute"),
        speed_of_light("memory"),
        rung(
            "flops",
            "FLOP utilisation",
            "FLOPs executed, of the peak at full clock.",
            *_flop_share(study, sampled),
            f"{_PROFILE}, or {_SAMPLE}",
        ),
    ]
