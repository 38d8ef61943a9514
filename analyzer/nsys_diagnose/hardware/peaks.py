"""A GPU's dense peaks: published, or derived from its SMs, its clock and its architecture's rates."""

from typing import NamedTuple

from nsys_diagnose.hardware.gpus import Capability, architecture, capability_of, model
from nsys_diagnose.model.options import Job
from nsys_diagnose.model.trace import Gpu

_FIRST_TENSOR_CORES, _FIRST_INT8, _FIRST_BF16 = (7, 0), (7, 2), (8, 0)  # TF32 came with BF16
MHZ = 10**6


class Peaks(NamedTuple):
    tflops: dict[str, float]
    """The peak of each precision, at the boost clock, with tensor cores where they apply and FP32 accumulation."""
    gb_per_s: float | None
    derived: bool
    """Whether it is SMs times clock times the architecture's rate, and not a published figure."""

    def flops_per_s(self, precision: str) -> float | None:
        """The peak in one precision. None for one that the GPU lacks, or whose peak is not known."""
        tflops = self.tflops.get("fp16" if precision == "bf16" and "tf32" in self.tflops else precision)
        return tflops * 1e12 if tflops else None


def has_tensor_cores(capability: Capability | None, gpu_name: str | None = None) -> bool | None:
    """Whether the chip has any. None if neither its capability nor its name tells."""
    if not model(gpu_name).tensor_cores:
        return False
    known = capability or capability_of(gpu_name)
    return known >= _FIRST_TENSOR_CORES if known else None


def flops_per_clock(capability: Capability | None, gpu_name: str | None = None) -> dict[str, int]:
    """The rates of one SM. An unknown architecture has none, and a unit that the chip lacks has no key.

    With a name, the rates are that model's when it accumulates in FP32, as autocast does. With none, they are the
    architecture's best.
    """
    row, capability = model(gpu_name), capability or capability_of(gpu_name) or (0, 0)
    best = architecture(capability).per_clock
    if not best or not has_tensor_cores(capability, gpu_name):
        return {key: rate for key, rate in best.items() if not key.startswith("tensor")}
    divisor = 2 if row.geforce else row.tensor_divisor
    rates = {key: rate // divisor if key.startswith("tensor") else rate for key, rate in best.items()}
    if capability >= _FIRST_INT8:
        rates["tensor_int8"] = 2 * best["tensor_fp16"] // row.tensor_divisor  # a GeForce's integers are not slowed
    if capability >= _FIRST_BF16:
        rates["tensor_bf16"] = rates["tensor_fp16"]
    return {key: rate for key, rate in (rates | row.per_clock).items() if rate}


def tensor_pipe_rates(capability: Capability | None, gpu_name: str | None) -> dict[str, int]:
    """What the tensor pipe's activity is a share of. A GeForce's reads half busy at its FP32-accumulating limit."""
    return flops_per_clock(capability or capability_of(gpu_name), None if model(gpu_name).geforce else gpu_name)


def _derived_tflops(rates: dict[str, int], cycles_per_s: float) -> dict[str, float]:
    # With no tensor cores, libraries do 16-bit work at the FP32 rate if the FP16 units are slower.
    best = {"fp64": rates["fp64"], "fp32": rates["fp32"], "fp16": max(rates.get("fp16", 0), rates["fp32"])}
    best |= {key: rates[f"tensor_{key}"] for key in ("fp64", "tf32", "fp16", "fp8", "fp4") if f"tensor_{key}" in rates}
    return {key: float(f"{rate * cycles_per_s / 1e12:.4g}") for key, rate in best.items()}


def gpu_peaks(gpu: Gpu) -> Peaks | None:
    """The published peaks or, where there are none, derived ones, for which the trace overrules the row."""
    row, rates = model(gpu.name), flops_per_clock(gpu.capability, gpu.name)
    traced_gb_per_s = gpu.memory_bytes_per_s / 1e9 if gpu.memory_bytes_per_s else None
    if row.tflops:
        return Peaks(row.tflops, row.gb_per_s or traced_gb_per_s, derived=False)
    traced_hz = None if architecture(gpu.capability or capability_of(gpu.name)).top_mhz else gpu.clock_hz
    cycles_per_s = (gpu.sm_count or row.sms or 0) * (traced_hz or (row.mhz or 0) * MHZ)
    if not (rates and cycles_per_s):
        return None
    gb_per_s = (traced_gb_per_s or row.gb_per_s) if traced_hz else (row.gb_per_s or traced_gb_per_s)
    return Peaks(_derived_tflops(rates, cycles_per_s), gb_per_s, derived=True)


def top_clock_hz(gpu: Gpu) -> int | None:
    top_mhz = architecture(gpu.capability).top_mhz
    return top_mhz * MHZ if top_mhz else gpu.clock_hz


def peak_bytes_per_s(gpu: Gpu, job: Job | None = None) -> float | None:
    """The bandwidth of one GPU's memory: as the user gave it, as published, or as the export records it."""
    peaks = gpu_peaks(gpu)
    gb_per_s = (job.peak_gb_per_s if job else None) or (peaks.gb_per_s if peaks else None)
    return gb_per_s * 1e9 if gb_per_s else gpu.memory_bytes_per_s


def sm_cycles_per_s(gpu: Gpu) -> float | None:
    """SMs times their clock. A published FP32 peak gives it, where the table has neither."""
    peaks, lanes = gpu_peaks(gpu), flops_per_clock(gpu.capability, gpu.name).get("fp32")
    return flops_per_s / lanes if peaks and lanes and (flops_per_s := peaks.flops_per_s("fp32")) else None
