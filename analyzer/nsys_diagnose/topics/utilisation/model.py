"""MFU, HFU and MBU: the model's FLOPs and bytes over the GPUs' peaks."""

from typing import Protocol

from nsys_diagnose.catalogue.families import MATRIX_FAMILIES, Family
from nsys_diagnose.core import units
from nsys_diagnose.events.lost_records import LostRecords
from nsys_diagnose.hardware.peaks import peak_bytes_per_s
from nsys_diagnose.model.options import Job
from nsys_diagnose.model.result import Metric
from nsys_diagnose.program.window import Window
from nsys_diagnose.topics.kernels.kernels import Kernels
from nsys_diagnose.topics.kernels.traits import TraitNeeds
from nsys_diagnose.topics.operators.operators import Operators, peak_flops_per_s
from nsys_diagnose.topics.serving.step_work import decode_bytes
from nsys_diagnose.topics.utilisation.metrics import MIN_COVERAGE, metric
from nsys_diagnose.topics.verdict.ranking import Gains

TRAINING_FLOPS, RECOMPUTING_FLOPS, INFERENCE_FLOPS = 6, 8, 2  # for each parameter and token
HEALTHY_MFU, GOOD_MBU = 0.35, 0.6
FULL_COVERAGE = 0.97  # of the matrix kernels' time; less could move MFU by a point
_GIVE_FLOPS = "give --flops-per-step, or --parameters and --tokens-per-step; or capture operators' shapes"
_GIVE_BYTES = "for decoding, give --weight-bytes and --kv-cache-bytes"
_BYTES_FROM = {
    "given": "for each GPU, as given",
    "shapes": "in a decode step, from operators' shapes",
    "uploads": "of weights, estimated from the uploads",
}
_GIVE_STEPS = "give --step-marker: no steps were found"


class ModelNeeds(TraitNeeds, Protocol):
    operators: Operators
    gains: Gains
    lost_in_trace: LostRecords


def _share_of_peak(amount: float, time_ns: float | None, peak_per_s: float | None) -> float | None:
    return amount / (time_ns / units.SECOND) / peak_per_s if amount and time_ns and peak_per_s else None


def _given_flops(job: Job, forward_only: bool) -> float:
    """The FLOPs of a step from the user's figures, or 0."""
    per_token = INFERENCE_FLOPS if forward_only else TRAINING_FLOPS
    return job.flops_per_step or per_token * (job.parameters or 0) * (job.tokens_per_step or 0)


def _peak_flops(window: Window, precision: str | None, job: Job) -> tuple[float | None, str]:
    """The peak of all the GPUs together, and its source; or None, and what to give."""
    if job.peak_tflops:
        return job.peak_tflops * 1e12 * len(window.gpus), f"a given peak of {job.peak_tflops:g} TFLOP/s"
    if not precision:
        return None, "give --precision, which the kernels' names do not show"
    peaks = [peak_flops_per_s(gpu.device, precision) or 0 for gpu in window.gpus]
    if not all(peaks):
        return None, f"give --peak-tflops: this GPU's dense {precision.upper()} peak is not known"
    return sum(peaks), f"the dense {precision.upper()} peak of {peaks[0] / 1e12:g} TFLOP/s"


def _matrix_coverage(operators: Operators, kernels: Kernels) -> float:
    """The share of the time that may hold matrix work for which shapes give the FLOPs. An opaque graph may hold any."""
    known_ns = sum(group.total_ns for group in operators.matrix_groups)
    possible = (*MATRIX_FAMILIES, Family.MATRIX_VECTOR, Family.GRAPH)
    return known_ns / max(known_ns, sum(group.total_ns for group in kernels.groups if group.family in possible), 1)


def _shapes_source(operators: Operators, coverage: float, gpu_peak: float) -> str:
    covered = f"which cover {units.percent(operators.modelled_share)} of the GPU's working time"
    if coverage < FULL_COVERAGE:
        covered += f" and only {units.percent(coverage)} of the matrix kernels', so the true figure is higher"
    if any(group.upper_bound for group in operators.matrix_groups):
        covered += "; where the trace does not record a mask or a group's rows, all of them are counted"
    if any((group.peak_flops_per_s or 0) > gpu_peak for group in operators.matrix_groups):
        covered += "; work in a narrower type counts at no more than this peak"
    return f"with FLOPs modelled from operators' shapes, {covered}"


def flop_metrics(run: ModelNeeds) -> list[Metric]:
    """MFU and, for a job that recomputes, HFU: from the user's figures, or else from operators' shapes."""
    window, job, step_ns = run.window, run.job, run.window.leader.step_ns if run.window.leader else None
    forward_only = run.program.infers
    flops = _given_flops(job, forward_only)
    precision = run.program.precision.value if run.program.precision else None
    own_peak, source = _peak_flops(window, precision, job)
    peak, half = own_peak, _peak_flops(window, "fp16", job)
    # The field quotes MFU against the 16-bit peak. Against FP32's, a job that wastes the tensor cores looks excellent.
    if precision in ("fp32", "tf32") and not job.precision and own_peak and (half[0] or 0) > own_peak:
        peak, source = half
    coverage = _matrix_coverage(run.operators, run.kernels)
    from_shapes = not (flops and step_ns) and coverage >= MIN_COVERAGE
    missing = source if from_shapes or (flops and step_ns) else _GIVE_STEPS if flops else _GIVE_FLOPS
    mfu = _share_of_peak(flops, step_ns, peak)
    hfu = mfu and mfu * RECOMPUTING_FLOPS / TRAINING_FLOPS
    if from_shapes and peak:  # shapes count all that ran, a recomputed forward pass too
        gpu_peak = peak / len(window.gpus)
        hfu = min(run.operators.matrix_flops(gpu_peak) / (window.total_ns / units.SECOND * gpu_peak), 1)
        mfu = hfu * TRAINING_FLOPS / RECOMPUTING_FLOPS if job.recompute else hfu
        source += f", {_shapes_source(run.operators, coverage, gpu_peak)}"
    is_healthy = (mfu or 0) >= HEALTHY_MFU
    if job.inference:
        reading = "If this is decoding, which memory bounds, MBU says more."
    elif forward_only:
        assumed = f" A parameter counts for {INFERENCE_FLOPS} FLOPs a token." if job.parameters and step_ns else ""
        reading = f"The trace shows no backward pass, so the usual figures for training do not apply.{assumed}"
    elif from_shapes and coverage < FULL_COVERAGE and not is_healthy:
        reading = "It is a lower bound, so it cannot be held against the 35 to 50% that is healthy for training."
    elif not job.peak_tflops and precision == "fp32" and peak == own_peak:
        reading = "This is of the FP32 peak. The usual 35 to 50% is of the tensor cores' far higher one."
    else:
        reading = f"{'At or over' if is_healthy else 'Under'} the 35 to 50% that is healthy for training."
    if mfu and peak and own_peak and peak > own_peak:
        own_share = units.percent(min(mfu * peak / own_peak, 1))
        reading += f" It computes in {str(precision).upper()}, and reaches {own_share} of that lower peak."
    row = metric("mfu", mfu, source, missing, reading)
    return [row, metric("hfu", hfu, source, missing)] if job.recompute else [row]


def bandwidth_metric(run: ModelNeeds) -> Metric:
    """MBU: of the decode steps or, where none were recognised, of the user's bytes in a step of the main loop."""
    gpus, leader, job = run.window.gpus, run.window.leader, run.job
    peaks = [peak_bytes_per_s(gpu.device, job) or 0 for gpu in gpus]
    peak, moved_bytes = sum(peaks) if all(peaks) else 0, (job.weight_bytes or 0) + (job.kv_cache_bytes or 0)
    mbu = _share_of_peak(moved_bytes, leader.step_ns if leader else None, peak)
    source = f"a peak of {units.rate(peak / len(gpus))}"
    if (size := decode_bytes(run)) and (gpu := run.window.generator) and gpu.tokens:
        mbu, moved_bytes = size.roof_share(float(gpu.tokens.token_ns.mean())), size.total
        source = f"{units.size(size.total)} {_BYTES_FROM[size.source]}, and {source}"
    missing = _GIVE_BYTES if not moved_bytes else "give --peak-gb-per-s" if leader else _GIVE_STEPS
    reading = f"{'At or over' if (mbu or 0) >= GOOD_MBU else 'Under'} the 60% that is good for decoding."
    return metric("mbu", mbu, source, missing, reading)
