"""The utilisation table's metrics, and those that the trace, sampled GPU metrics and Nsight Compute measure."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, units
from nsys_diagnose.core.arrays import GOLDEN, Floats, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.findings.missing_records import has_gpu_metrics
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.result import Metric
from nsys_diagnose.model.trace import CaptureInfo, OpKind, block_counts
from nsys_diagnose.program.window import GpuWindow, Window
from nsys_diagnose.topics.kernels import roofline
from nsys_diagnose.topics.kernels.groups import clock_ratio, fits_in
from nsys_diagnose.topics.kernels.kernels import Kernels

PROBES = 2**16  # give a share to about a thousandth
MIN_COVERAGE = 0.5  # of the kernel time; profiles of less cannot speak for the rest

POOR_SM_ACTIVITY, NECESSARY_SM_ACTIVITY, TOP_DRAM_ACTIVITY = 0.5, 0.8, 0.8  # DCGM's guides
_SAMPLE = "capture with nsys profile --gpu-metrics-devices=all"
_OTHER_SET = "capture with a --gpu-metrics-set that has it: this trace's GPU metrics do not"
_TOO_OLD = "capture on a GPU from Turing on: nsys cannot sample this one's metrics"
_PROFILE = "give an ncu file that covers half the kernel time"
_THROUGHPUT = "Nsight Compute's {} throughput, as a share of its peak, averaged over the window."
# By id: the name and the definition.
_METRICS = {
    "computing": (
        "Computing",
        "Share of the window in which a compute kernel runs. Collectives and copies do not count.",
    ),
    "kernel_active": (
        "Kernel active",
        "Share of the window in which any kernel runs, even a collective that only waits. nvidia-smi shows this "
        "for all processes together.",
    ),
    "sm_fill": ("SM fill", "Share of the SMs that get a block, averaged over the window."),
    "sm_active": ("SM activity", "Share of the SMs that have a warp, averaged over the window."),
    "occupancy": ("Occupancy", "Share of the warp slots that are filled, averaged over the window."),
    "tensor_active": ("Tensor activity", "Share of the window's cycles in which the tensor cores work."),
    "dram_active": ("DRAM activity", "Share of the window's cycles in which DRAM moves data."),
    "compute_sol": ("Compute Speed of Light", _THROUGHPUT.format("compute")),
    "memory_sol": ("Memory Speed of Light", _THROUGHPUT.format("memory")),
    "flops": ("FLOP utilisation", "Share of the peak FLOP/s at full clock that was executed."),
    "mfu": ("MFU", "Model FLOPs utilisation: share of the dense peak FLOP/s that the model's FLOPs take."),
    "hfu": ("HFU", "Hardware FLOPs utilisation: as MFU, with the recomputed forward pass."),
    "mbu": ("MBU", "Model bandwidth utilisation: share of the peak bandwidth spent reading weights and KV cache."),
    "in_use": (
        "Span of GPU work",
        "Share of the recorded time from a GPU's first operation to its last, on average. Idle time counts too.",
    ),
}


def _kernel_active(window: Window) -> float:
    """As nvidia-smi counts it: collective kernels are kernels, and copies are not."""
    active_ns = window.time_ns(Reason.COMPUTE)
    for gpu in window.gpus if window.time_ns(Reason.COLLECTIVE) else ():
        collectives = Spans.cover(gpu.timeline.ops_of([OpKind.COLLECTIVE]))
        active_ns += (gpu.pieces(Reason.COLLECTIVE) & collectives).total_ns
    return active_ns / window.total_ns


def _over_wall_time(window: Window, shares: list[tuple[int, float | None]]) -> float | None:
    """The mean of a per-kernel share, weighted by time in the trace, spread over the whole window."""
    known = [(time_ns, share) for time_ns, share in shares if share is not None]
    known_ns = sum(time_ns for time_ns, _ in known)
    if not known_ns or known_ns < MIN_COVERAGE * sum(time_ns for time_ns, _ in shares):
        return None
    return sum(time_ns * share for time_ns, share in known) / known_ns * _kernel_active(window)


@cache
def _probes() -> Floats:
    """Places in a window, spread evenly and with no period that a loop could share."""
    return np.sort(np.arange(PROBES) * GOLDEN % 1)


def _beyond_all_sms_ns(gpu: GpuWindow, sm_count: int) -> float:
    """The kernels' time, each weighted by its fill, for which there were no SMs left. It is found at some moments."""
    ops, span = gpu.ops.select("start_ns", "end_ns", "grid"), gpu.span
    probes_ns = span.start_ns + (_probes() * span.length_ns).astype(np.int64)
    changes = np.zeros(PROBES + 1)
    for rows in blocks.slices(ops.height):
        start_ns, end_ns, grid = columns(ops[rows], "start_ns", "end_ns", "grid")
        taken = np.minimum(block_counts(grid), sm_count)
        for times_ns, sign in ((start_ns, 1), (end_ns, -1)):
            changes += sign * np.bincount(np.searchsorted(probes_ns, times_ns), taken, PROBES + 1)
    return float((np.cumsum(changes[:-1]) - sm_count).clip(0).mean()) / sm_count * span.length_ns


def _sm_fill(window: Window, kernels: Kernels) -> float | None:
    """Kernels that run at once fill SMs side by side, as far as there are any left."""
    if not (alone := _over_wall_time(window, [(group.total_ns, group.sm_fill) for group in kernels.groups])):
        return alone
    active = _kernel_active(window)
    summed_ns = alone / active * sum(group.total_ns for group in kernels.groups)
    beyond_ns = sum(_beyond_all_sms_ns(gpu, gpu.device.sm_count) for gpu in window.gpus if gpu.device.sm_count)
    return min(max(summed_ns - beyond_ns, 0) / window.total_ns, active)


def _speed_of_light(window: Window, kernels: Kernels, unit: str) -> float | None:
    """Nsight Compute's share of the peak for the compute or the memory units, over the whole window."""
    alone = [(group, group.profile.speed_of_light.get(unit) if group.profile else None) for group in kernels.groups]
    return _over_wall_time(window, [(own.total_ns, share and share * kernels.own_share(own)) for own, share in alone])


def _sampled_means(window: Window) -> dict[str, float]:
    """Means over the window, and over the GPUs that were sampled."""
    by_gpu: list[tuple[str, float]] = []
    for gpu in window.gpus:
        samples = gpu.timeline.metrics.filter(gpu.parts.hold_start)
        means = dict(samples.group_by("metric").agg(pl.col("value").mean()).iter_rows())
        if {"dram_read", "dram_write"} <= means.keys():
            means["dram_active"] = means["dram_read"] + means["dram_write"]
        if {"tensor_active", "clock_hz"} <= means.keys() and (peak_hz := gpu.device.clock_hz):
            # An idle GPU clocks down, so the clock counts in proportion to the tensor work done at it.
            both = samples.filter(metric="tensor_active").join(samples.filter(metric="clock_hz"), on="start_ns")
            if both.height:
                means["flops"] = both.select((pl.col("value") * pl.col("value_right")).mean()).item() / peak_hz
        by_gpu += means.items()
    return {metric: sum(own) / len(own) for metric, own in grouped(by_gpu).items()}


def in_use_share(window: Window, capture: CaptureInfo) -> float | None:
    if not (capture_ns := capture.duration_ns):
        return None
    extents = [gpu.timeline.extent for gpu in window.gpus]
    return min(sum(extent.length_ns for extent in extents) / len(extents) / capture_ns, 1)


def _counted_flop_share(window: Window, kernels: Kernels) -> float | None:
    """FLOPs that Nsight Compute counted, as a share of the peak at full clock."""
    shares = []
    for group in kernels.groups:
        profile = group.profile
        share = roofline.arithmetic_share(profile) if profile else None
        if profile and share and profile.duration_ns and profile.clock_hz and group.total_ns and group.gpu:
            # The same FLOPs, in the trace's time rather than ncu's, against the peak at full clock. Where most
            # launches are too short for them, they are smaller problems, and only ncu's own ratio is known.
            mean_ns, faster = group.total_ns / group.count, clock_ratio(profile, group.gpu) or 1
            share *= (profile.duration_ns / mean_ns / faster) if fits_in(profile, group.gpu, mean_ns) else 1
        shares.append((group.total_ns, share))
    return _over_wall_time(window, shares)


def _counted_source(kernels: Kernels) -> str:
    """It states its peak, which is neither the roofline's, at ncu's clock, nor the published one."""
    source = "ncu's FLOP counts over the trace's time"
    for group in kernels.groups:
        if group.profile and group.gpu and (key := roofline.main_precision(group.profile)):
            peak = group.profile.peak_flops.get(key, 0) * (clock_ratio(group.profile, group.gpu) or 1)
            if peak:
                return f"{source}, and the main kernel's peak at full clock, {units.figure(peak / 1e12)} TFLOP/s"
    return source


def metric(key: str, value: float | None, source: str, missing: str = "", reading: str | None = None) -> Metric:
    """One row. `missing` says how to get a value that is not known."""
    name, definition = _METRICS[key]
    row = partial(Metric, id=key, name=name, definition=definition)
    if value is None:
        return row(value=None, source=None, reading=None, how_to_get=missing)
    return row(value=round(value, 6), source=source, reading=reading, how_to_get=None)


def _reading(key: str, activity: float) -> str | None:
    if key == "dram_active" and activity:
        return f"{units.percent(activity / TOP_DRAM_ACTIVITY)} of the practical maximum, which is 80%."
    if key != "sm_active":
        return None
    if activity < POOR_SM_ACTIVITY:
        return "Poor: under 50%."
    if activity < NECESSARY_SM_ACTIVITY:
        return "Under the 80% that effective use needs."
    return "Over 80%, which is necessary but not sufficient."


def measured_metrics(window: Window, kernels: Kernels) -> Iterator[Metric]:
    """The rows from "it computed" down to "its units did arithmetic"."""
    sampled, can_sample = _sampled_means(window), has_gpu_metrics(gpu.device for gpu in window.gpus)
    yield metric("computing", window.share(Cause.COMPUTE), "the trace")
    yield metric("kernel_active", _kernel_active(window), "the trace")
    fill = _sm_fill(window, kernels)
    lacks = "trace graphs by node" if kernels.opaque_graph_ns else "use a trace that has grids and the GPU's properties"
    yield metric("sm_fill", fill, "grid sizes, as an estimate", lacks)
    missing = _OTHER_SET if sampled else _SAMPLE if can_sample else _TOO_OLD
    for key in ("sm_active", "occupancy", "tensor_active", "dram_active"):
        yield metric(key, sampled.get(key), "GPU metrics", missing, _reading(key, sampled.get(key, 0)))
    for unit in ("compute", "memory"):
        yield metric(f"{unit}_sol", _speed_of_light(window, kernels, unit), "ncu", _PROFILE)
    flops, source = _counted_flop_share(window, kernels), _counted_source(kernels)
    if flops is None:
        flops, source = sampled.get("flops"), "GPU metrics: tensor activity times clock over peak clock"
    # A GPU can boost beyond the clock that its export gives.
    yield metric("flops", flops and min(flops, 1), source, f"{_PROFILE}, or {_SAMPLE}" if can_sample else _PROFILE)
