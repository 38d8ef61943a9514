"""The GPU's clock falls during the run. What that cost is measured on the kernels that ran at both speeds."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.core import frames, units
from nsys_diagnose.core.arrays import Floats, Ints, column, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import amount, fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.missing_records import has_gpu_metrics
from nsys_diagnose.findings.rule import MAJORITY_SHARE, NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import ALL_WON, UNKNOWN_WON, Rebalance
from nsys_diagnose.model.trace import COMPUTE_KINDS
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.like_kernels import LIKE, lengthening
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.replay.gains import Basis

SMOOTHING_SAMPLES = 5  # a clock counts once it is the median of so many samples
FALLEN = 0.95  # of the highest clock so far; boost steps of 15 MHz come and go above this
FULL = 0.98  # of the highest clock: the kernels that the others are set against
MIN_COMPARED_SHARE = 0.5  # of the slowed kernels' time must have like kernels at the full clock, to call it measured

SUSPECT_LENGTHENING = 0.05  # like kernels differ by less between the two ends of a steady run

_UNDER_LOAD = (
    "Run `nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE` during the job: it names the reason.",
    "For a power cap, raise the limit with `nvidia-smi -pl` if the board allows it; for heat, improve cooling or "
    "use another GPU. If it is cool and at its highest power limit already, there is nothing to fix.",
)
_LIGHT_LOAD = ("Lock the clock with `nvidia-smi -lgc`, or give the GPU enough work to keep it up.",)


@dataclass(frozen=True)
class ClockFall:
    full_hz: float
    low_hz: float
    """The median over the slowed kernels' time."""
    first_ns: int
    lost_ns: int
    measured: bool
    """Otherwise `lost_ns` takes kernels to slow as much as the clock, which memory-bound ones do not."""
    busy_share: float
    """Compute's share of the time from the first slowed kernel to the last."""
    steps_ns: tuple[float, float] | None
    """The median step at the full and at the low clock."""


def _clock_under_kernels(gpu: GpuWindow) -> tuple[Ints, Floats]:
    """Times and rates. An idle GPU lowers its clock at no cost, so only samples taken under a kernel count."""
    samples = gpu.timeline.metrics.filter(pl.col("value") > 0, metric="clock_hz")
    samples = samples.filter(gpu.ledger.pieces[Reason.COMPUTE].contains(column(samples, "start_ns")))
    smooth = samples["value"].rolling_median(SMOOTHING_SAMPLES, min_samples=1, center=True)
    return column(samples, "start_ns"), smooth.to_numpy()


def _mean_during(times_ns: Ints, values: Floats, start_ns: Ints, end_ns: Ints) -> Floats:
    """Of the samples in each interval, or with none, what its neighbours suggest."""
    first, last = np.searchsorted(times_ns, start_ns), np.searchsorted(times_ns, end_ns)
    sums = np.append(0, np.cumsum(values))
    between = np.interp(start_ns - times_ns[0], times_ns - times_ns[0], values)
    means: Floats = np.where(last > first, (sums[last] - sums[first]) / np.maximum(last - first, 1), between)
    return means


def _steps_ns(gpu: GpuWindow, times_ns: Ints, clock_hz: Floats, full_hz: float) -> tuple[float, float] | None:
    step_hz, step_ns = _mean_during(times_ns, clock_hz, gpu.edges_ns[:-1], gpu.edges_ns[1:]), np.diff(gpu.edges_ns)
    fast_ns, slow_ns = step_ns[step_hz >= FULL * full_hz], step_ns[step_hz < FALLEN * full_hz]
    return (float(np.median(fast_ns)), float(np.median(slow_ns))) if len(fast_ns) and len(slow_ns) else None


@once
def _clock_fall(gpu: GpuWindow) -> ClockFall | None:
    """None if no kernel of the window ran below a clock that earlier kernels had. A clock that ramps up is no fall."""
    times_ns, clock_hz = _clock_under_kernels(gpu)
    if len(times_ns) < SMOOTHING_SAMPLES:
        return None
    top_hz = np.maximum.accumulate(clock_hz)

    def with_clocks(ops: pl.DataFrame) -> pl.DataFrame:
        kernels = ops.filter(pl.col("kind").is_in(COMPUTE_KINDS)).select(
            *LIKE, "start_ns", "end_ns", time_ns=DURATION_NS
        )
        during = columns(kernels, "start_ns", "end_ns")
        return kernels.with_columns(
            hz=_mean_during(times_ns, clock_hz, *during), top_hz=_mean_during(times_ns, top_hz, *during)
        )

    kernels = frames.mapped(with_clocks, gpu.timeline.ops)
    hz, time_ns = pl.col("hz"), pl.col("time_ns")
    slowed = frames.filtered(kernels, hz < FALLEN * pl.col("top_hz"), gpu.parts.hold_start, time_ns > 0)
    if slowed.is_empty():
        return None
    full_hz = float(np.median(clock_hz[clock_hz >= FULL * slowed["top_hz"].to_numpy().max()]))
    usual = frames.filtered(kernels, hz >= FULL * full_hz).group_by(LIKE).agg(usual_ns=time_ns.median())
    alike = slowed.group_by(LIKE).agg(pl.len(), time_ns.sum(), most_ns=(time_ns * (1 - hz / pl.col("top_hz"))).sum())
    # A kernel that slowed by more than the clock had another reason too.
    compared = alike.join(usual, on=LIKE).with_columns(
        lost_ns=(time_ns - pl.col("len") * pl.col("usual_ns")).clip(0, pl.col("most_ns"))
    )
    slowed_ns = float(slowed["time_ns"].sum())
    measured = compared["time_ns"].sum() >= MIN_COMPARED_SHARE * slowed_ns
    sensitivity = float(compared["lost_ns"].sum()) / float(compared["most_ns"].sum()) if measured else 1
    running = gpu.parts.clip(Spans.cover(slowed))  # kernels that ran side by side lost their time together
    return ClockFall(
        full_hz=full_hz,
        low_hz=float(np.quantile(slowed["hz"], 1 / 2, weights=slowed["time_ns"], method="inverted_cdf")),
        first_ns=running.hull.start_ns,
        lost_ns=round(sensitivity * float(alike["most_ns"].sum()) * running.total_ns / slowed_ns),
        measured=measured,
        busy_share=gpu.pieces(Reason.COMPUTE).clip(running.hull).total_ns / max(running.hull.length_ns, 1),
        steps_ns=_steps_ns(gpu, times_ns, clock_hz, full_hz),
    )


def throttled_ns(gpu: GpuWindow) -> int:
    return fall.lost_ns if (fall := _clock_fall(gpu)) else 0


def _mhz(rate_hz: float) -> str:
    return f"{rate_hz / 10**6:,.0f} MHz"


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    window, several = run.window, len(run.window.gpus) > 1
    falls = [(gpu, fall) for gpu in window.gpus if (fall := _clock_fall(gpu))]
    gpu, fall = max(falls, key=lambda pair: pair[1].lost_ns)
    edges_ns = {one.index: np.array(one.span) for one in window.gpus}
    lost = {one.index: throttled_ns(one) / max(one.by_cause[Cause.COMPUTE], 1) for one in window.gpus}
    loaded, drop = fall.busy_share >= MAJORITY_SHARE, 1 - fall.low_hz / fall.full_hz
    fast_ns, slow_ns = fall.steps_ns or (None, None)
    steps = (
        f", and steps went from {units.duration(fast_ns)} to {units.duration(slow_ns)}" if fast_ns and slow_ns else ""
    )
    since = units.timestamp(fall.first_ns - gpu.device.shift_ns)
    measured = all(its.measured for _, its in falls)
    won = np.array(ALL_WON if measured else UNKNOWN_WON)[:, None]
    return Recommendation(
        title="Prevent GPU clock throttling",
        seen=f"The clock{f' of {gpu.device.key}' if several else ''} fell {units.percent(drop)}{steps}. "
        f"Slower kernels cost {'' if measured else 'up to '}{amount(window, sum(map(throttled_ns, window.gpus)))}.",
        why="A clock that falls under load points to power or thermal throttling; the trace does not say which."
        if loaded
        else "The GPU was mostly idle at the time, and a lightly loaded GPU lowers its clock to save power.",
        confidence="measured" if measured else "likely",
        facts=(
            fact(
                "Clock",
                f"{_mhz(fall.full_hz)} until {since}, and then a median of {_mhz(fall.low_hz)}",
                full_hz=fall.full_hz,
                low_hz=fall.low_hz,
                fall_share=drop,
                full_clock_step_ns=fast_ns,
                low_clock_step_ns=slow_ns,
            ),
            fact("GPUs affected", f"{len(falls)} of {len(window.gpus)}" if several else None, gpu_count=len(falls)),
        ),
        actions=_UNDER_LOAD if loaded else _LIGHT_LOAD,
        confirm="In a new trace with GPU metrics, the clock should be level, and late steps as short as early ones.",
        fixes=(Rebalance(edges_ns, {index: 1 - share * won for index, share in lost.items()}),),
        basis=Basis.PREDICTED if measured else Basis.BOUNDED,
        assumption="the GPU holds its earlier clock through the window",
    )


def _not_checkable(run: Needs) -> NotCheckable | None:
    if not (unsampled := [gpu for gpu in run.window.gpus if len(_clock_under_kernels(gpu)[0]) < SMOOTHING_SAMPLES]):
        return None
    flag = "--gpu-metrics-devices=all" if has_gpu_metrics(gpu.device for gpu in unsampled) else None
    if not (looping := [gpu for gpu in unsampled if gpu.step_count > 1]):
        return NotCheckable("The clock was not sampled, and no steps can be compared.", flag, is_wanted=False)
    is_suspect = (growth := max(map(lengthening, looping))) >= SUSPECT_LENGTHENING
    signs = (
        f"The same kernels take {units.percent(growth)} longer at the end of the window."
        if is_suspect
        else f"The kernels' sum grows by under {SUSPECT_LENGTHENING:.0%} in the window, but it could be low throughout."
    )
    return NotCheckable(f"The clock was not sampled. {signs}", flag, is_suspect)


def _remark(run: Needs) -> str | None:
    gpu = run.window.leader or run.window.gpus[0]
    _, clock_hz = _clock_under_kernels(gpu)
    if (highest_hz := gpu.device.clock_hz) and (usual_hz := float(np.median(clock_hz))) < FALLEN * highest_hz:
        return f"Kernels ran at {_mhz(usual_hz)}, under the GPU's {_mhz(highest_hz)}."
    return None


RULE = LedgerRule(
    "clock-throttling",
    "Clock throttling",
    Cause.COMPUTE,
    _recommend,
    _not_checkable,
    _remark,
    inside_kernels_ns=lambda run: sum(map(throttled_ns, run.window.gpus)),
)
