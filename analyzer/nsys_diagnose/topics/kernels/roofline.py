"""Place a profiled launch under its roofs, and say what bounds it."""

import re
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from nsys_diagnose.catalogue import families
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.hardware.gpus import may_be_geforce
from nsys_diagnose.hardware.peaks import flops_per_clock, tensor_pipe_rates
from nsys_diagnose.model.options import Job
from nsys_diagnose.model.profile import Profile
from nsys_diagnose.model.trace import Gpu

LEVELS = ("dram", "l2", "l1")
COMPUTE, LATENCY = "compute", "latency"
LATENCY_BELOW = 0.6  # NVIDIA's rule: with every unit under this, none of them is the limit
MEMORY_TIE = 0.1  # a memory unit this close to the SM's figure is what keeps the SM's load/store pipe busy
PRACTICAL_TOP = 0.9  # of a peak; well-tuned kernels get no further
MIN_TENSOR_ACTIVE = 0.05  # kernels with no matrix work read up to 4% on the tensor pipe
_FP32_ACCUMULATION = r"s(884|1688|16816)|f16f16_f16f32|flash_(fwd|bwd)|fmha"  # in the names of FP16 kernels
_ROOF_KEYS = {"tf32": "tensor_tf32", "fp16": "tensor_fp16", "bf16": "tensor_bf16", "fp8": "tensor_fp8"}


class Bound(NamedTuple):
    by: str
    """compute, latency, or a memory level."""
    share: float
    """Of the peak of the busiest resource."""


def _tensor_type(profile: Profile, rates: dict[str, int]) -> str:
    named = profile.tensor_type or families.precision(profile.name) or "fp16"
    key = f"tensor_{'tf32' if named == 'fp32' else named}"
    return key if key in rates else "tensor_fp16"


def on_tensor_cores(profile: Profile) -> bool | None:
    """None if neither counters nor the name tell."""
    named = families.uses_tensor_cores(profile.name)
    if profile.tensor_counted:
        return any(key.startswith("tensor") for key in profile.flops)
    if profile.tensor_active is None:
        return named
    return profile.tensor_active >= MIN_TENSOR_ACTIVE or bool(named and profile.tensor_active)


@lru_cache(maxsize=2**10)  # asked for every profiled launch
def _rates(
    capability: tuple[int, int] | None, gpu_name: str | None, name: str
) -> tuple[dict[str, int], dict[str, int]]:
    """FLOPs a clock on one SM: for the kernel of this name, and what the tensor pipe's activity is a share of."""
    rates, pipe_rates = flops_per_clock(capability, gpu_name), tensor_pipe_rates(capability, gpu_name)
    if "tensor_fp16" in rates and not re.search(_FP32_ACCUMULATION, name):
        rates["tensor_fp16"] = pipe_rates["tensor_fp16"]
    return rates, pipe_rates


def completed(profile: Profile, gpu: Gpu | None) -> Profile:
    """With peaks from the architecture where the report lacks them, and tensor FLOPs estimated if not counted."""
    capability = profile.capability or (gpu.capability if gpu else None)
    gpu_name = profile.gpu_name or (gpu.name if gpu else None)
    rates, pipe_rates = _rates(capability, gpu_name, profile.name)
    sm_count = profile.sm_count or (gpu.sm_count if gpu else None)
    if not sm_count and rates and profile.clock_hz and "fp32" in profile.peak_flops:
        sm_count = round(profile.peak_flops["fp32"] / profile.clock_hz / rates["fp32"])
    dram = {"dram": float(gpu.memory_bytes_per_s)} if gpu and gpu.memory_bytes_per_s else {}
    peak_rates = dram | profile.peak_bytes_per_s
    cycles_per_s = (sm_count or 0) * (profile.clock_hz or 0)
    peaks = {key: rate * cycles_per_s for key, rate in rates.items() if cycles_per_s} | profile.peak_flops
    profile = replace(profile, capability=capability, sm_count=sm_count, peak_bytes_per_s=peak_rates, peak_flops=peaks)
    adds_in_fp32 = on_tensor_cores(profile) and re.search(_FP32_ACCUMULATION, profile.name)
    if adds_in_fp32 and may_be_geforce(capability, gpu_name):
        is_settled = gpu_name and cycles_per_s and (profile.tensor_counted or profile.tensor_active)
        profile = replace(profile, may_be_halved=not is_settled)
    if not (rates and cycles_per_s and (active := profile.tensor_active)):
        return profile
    if profile.tensor_counted or not profile.duration_ns or not on_tensor_cores(profile):
        return profile
    if (key := _tensor_type(profile, rates)) not in rates:
        return profile
    estimate = active * pipe_rates[key] * cycles_per_s * profile.duration_ns / SECOND
    return replace(profile, flops=profile.flops | {key: estimate}, flops_estimated=(key,))


def main_precision(profile: Profile) -> str | None:
    """The precision whose work would take longest at its own roof."""
    done = {key: count for key, count in profile.flops.items() if count}
    known = all(key in profile.peak_flops for key in done)
    return max(sorted(done), key=lambda key: done[key] / (profile.peak_flops[key] if known else 1), default=None)


def lacks_tensor_flops(profile: Profile) -> bool:
    """Whether it runs on tensor cores with only its scalar FLOPs known, which are a trifle of its work."""
    return bool(on_tensor_cores(profile)) and not any(key.startswith("tensor") for key in profile.flops)


def with_given_peaks(profile: Profile, job: Job, main: Profile) -> Profile:
    """With the user's peaks as its roofs. That of FLOPs is for `--precision`, or else for the `main` kernel's."""
    key = _ROOF_KEYS.get(job.precision, job.precision) if job.precision else main_precision(main)
    flops = {key: job.peak_tflops * 1e12} if key and job.peak_tflops else {}
    rates = {"dram": job.peak_gb_per_s * 1e9} if job.peak_gb_per_s else {}
    return replace(profile, peak_flops=profile.peak_flops | flops, peak_bytes_per_s=profile.peak_bytes_per_s | rates)


def _rate_share(amount: float | None, peak: float | None, duration_ns: float | None) -> float | None:
    return amount / duration_ns * SECOND / peak if amount is not None and peak and duration_ns else None


def arithmetic_share(profile: Profile) -> float | None:
    key = main_precision(profile)
    if key is None:
        return 0.0 if profile.flops else None
    return _rate_share(profile.flops[key], profile.peak_flops.get(key), profile.duration_ns)


def level_share(profile: Profile, level: str) -> float | None:
    measured = _rate_share(profile.moved_bytes.get(level), profile.peak_bytes_per_s.get(level), profile.duration_ns)
    return profile.speed_of_light.get(level, measured)


def may_be_at_half_rate(profile: Profile) -> bool:
    """Whether a GeForce would be bound by its tensor cores, where any other GPU would have room."""
    return profile.may_be_halved and LATENCY_BELOW <= 2 * profile.speed_of_light.get("compute", 0) <= 1


def bound(profile: Profile) -> Bound | None:
    levels = {level: share for level in LEVELS if (share := level_share(profile, level)) is not None}
    # A GeForce's tensor pipe reads half busy when FP32 accumulation has it at its limit, so the FLOPs count too.
    known = [share for share in (profile.speed_of_light.get("compute"), arithmetic_share(profile)) if share is not None]
    compute = max(known, default=None)
    memory = profile.speed_of_light.get("memory", max(levels.values(), default=None))
    if compute is None or memory is None:
        # One side alone settles it only near its peak. The SM's own figure never does: loads keep it busy too.
        level = max(levels, key=levels.__getitem__, default="memory")
        alone = max(Bound(COMPUTE, arithmetic_share(profile) or 0), Bound(level, memory or 0), key=attrgetter("share"))
        return alone._replace(share=min(alone.share, 1)) if alone.share >= LATENCY_BELOW else None
    if max(compute, memory) < LATENCY_BELOW:
        return None if may_be_at_half_rate(profile) else Bound(LATENCY, max(compute, memory))
    if memory < compute - MEMORY_TIE or (arithmetic_share(profile) or 0) >= memory:
        return Bound(COMPUTE, min(compute, 1))
    # L1's figure is over its active cycles only, so it can exceed the memory total without being its source.
    level = min(levels, key=lambda level: abs(levels[level] - memory), default="memory")
    return Bound(level, min(memory, 1))


def headroom(profile: Profile | None, only_essential: bool = False) -> float:
    """The share of its time that a kernel could lose before a unit is at its practical top. 1 if unknown.

    With `only_essential`, only arithmetic and DRAM count: a fix for wasted cache traffic relieves the caches.
    """
    if profile is None:
        return 1.0
    shares = [arithmetic_share(profile), level_share(profile, "dram"), profile.tensor_active]
    if not only_essential and (limit := bound(profile)):
        shares.append(limit.share)
    return max(1 - max(share or 0 for share in shares) / PRACTICAL_TOP, 0)
