"""Whether launches of one kernel and shape take different times, as they do on a throttled or shared GPU."""

import statistics

import polars as pl

from nsys_diagnose.core.units import US
from nsys_diagnose.model.trace import COMPUTE_KINDS
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.window import GpuWindow

LIKE = ("name", "grid", "block")
SAMPLE_OPS = 20_000  # at each end of the window; enough for medians, and quick on any trace
TIME_SLICE_NS = 500 * US  # the least that a preempted kernel loses: slices last a millisecond or two


def _ends(gpu: GpuWindow) -> tuple[pl.DataFrame, pl.DataFrame]:
    count = min(gpu.ops.height // 3, SAMPLE_OPS)
    # One grid can serve several layers, so both ends have to hold the same ones.
    if gpu.step_count > 1 and (each := gpu.ops.height // gpu.step_count) <= SAMPLE_OPS:
        count = max(count // each, 1) * each
    first, last = (
        ops.filter(pl.col("kind").is_in(COMPUTE_KINDS)).select(*LIKE, time_ns=DURATION_NS)
        for ops in (gpu.ops.head(count), gpu.ops.tail(count))
    )
    return first, last


def lengthening(gpu: GpuWindow) -> float:
    """The time of like kernels at the end of the window over that at its start, less one."""
    ends = _ends(gpu)

    def at(quantile: float) -> float:
        first, last = (ops.group_by(LIKE).agg(pl.col("time_ns").quantile(quantile), pl.len()) for ops in ends)
        both = first.join(last, on=LIKE, suffix="_last")
        before_ns, after_ns = ((both[name] * both["len"]).sum() for name in ("time_ns", "time_ns_last"))
        return float(after_ns) / float(before_ns) - 1 if before_ns else 0

    # A lower clock lengthens the short launches and the long ones alike. One overrun moves only one of these.
    return statistics.median(map(at, (0.1, 0.5, 0.9)))


def stretched_share(gpu: GpuWindow) -> float:
    """The share of kernel time by which some launches outlast their like by a time slice, and at least twofold."""
    ops, time_ns = pl.concat(_ends(gpu)), pl.col("time_ns")
    # A product's grid does not show its inner dimension, but its place in the model does.
    usual_ns = time_ns.median().over(*LIKE, pl.col("name").shift().alias("after"))
    excess_ns = (time_ns - usual_ns).filter(time_ns - usual_ns > usual_ns.clip(lower_bound=TIME_SLICE_NS))
    return float(ops.select(excess_ns.sum()).item() / max(ops["time_ns"].sum(), 1))
