"""Why each of the main profiled kernels is as slow as it is, and what to try on it next."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.core.mappings import largest
from nsys_diagnose.findings import names
from nsys_diagnose.findings.rule import Detection
from nsys_diagnose.hardware.occupancy import limiters
from nsys_diagnose.model.breakdown import KernelExplanation
from nsys_diagnose.model.fixes import savings_of
from nsys_diagnose.model.profile import BOUND_LABELS, Profile
from nsys_diagnose.model.result import Finding
from nsys_diagnose.topics.kernels import roofline
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.kernels import Kernels
from nsys_diagnose.topics.kernels.rules.poor_cache_reuse import MIN_TRAFFIC_RATIO, data_bytes
from nsys_diagnose.topics.kernels.slowdowns import Slowdown

MAX_KERNELS, MIN_SHARE = 8, 0.01  # the rest cannot matter to the run
MAX_STALLS, MIN_STALL_SHARE = 3, 0.1  # smaller reasons are the background of any kernel
AT_ITS_LIMIT = 0.8  # NVIDIA's rule: a unit this busy is the limit, and stalls are then only its queue
DIGITS = 4


class KernelFindings:
    def __init__(self, findings: tuple[Finding, ...], detections: Iterable[Detection]) -> None:
        recommended = {detection.id: detection.recommendation for detection in detections}
        self._changing: defaultdict[tuple[str, int, int], dict[str, None]] = defaultdict(dict)
        self._in_any_shape: defaultdict[str, list[str]] = defaultdict(list)
        self._best: dict[str, Finding] = {}
        for finding in findings:
            savings = savings_of(recommended[finding.id].fixes)
            for saving in savings:
                self._changing[saving.name, saving.grid, saving.block][finding.id] = None
            for name in () if savings else recommended[finding.id].kernels:
                self._in_any_shape[name].append(finding.id)
            for name in recommended[finding.id].kernels if finding.worth_fixing else ():
                self._best.setdefault(name, finding)

    def of(self, name: str, packed: tuple[int, int]) -> tuple[str, ...]:
        """Their ids in rank order. One library kernel serves many operators, so the grid and block must match too."""
        return (*self._in_any_shape.get(name, ()), *self._changing.get((name, *packed), ()))

    def best_listing(self, name: str) -> Finding | None:
        """The first finding that is worth fixing and lists this kernel."""
        return self._best.get(name)


class _Stall(NamedTuple):
    waits: str
    """Completes "Warps spend 30% of their cycles ..." """
    remedy: str | None = None


_STALLS = {
    "long_scoreboard": _Stall(
        "waiting for global memory", "Fetch less, or earlier: reuse what is loaded, or keep more loads in flight."
    ),
    "short_scoreboard": _Stall(
        "waiting for shared memory or special functions",
        "Keep reused values in registers, and check for bank conflicts.",
    ),
    "barrier": _Stall(
        "at barriers", "Even out the warps' work between barriers, or use fewer barriers or smaller blocks."
    ),
    "membar": _Stall("at memory fences", "Remove fences, or narrow their scope to the block."),
    "lg_throttle": _Stall(
        "queuing for global loads and stores", "Issue fewer, wider accesses, and keep reused data close."
    ),
    "mio_throttle": _Stall(
        "queuing for shared memory", "Use fewer, wider loads, and compute more results in each thread."
    ),
    "tex_throttle": _Stall(
        "queuing for the texture unit", "Fetch fewer, wider values; on a GeForce, look for FP64 too."
    ),
    "math_pipe_throttle": _Stall(
        "queuing for a busy arithmetic pipe", "Do less arithmetic, or do it in a narrower type."
    ),
    "wait": _Stall("waiting for their last instruction", "Give each thread independent work, or run more warps."),
    "no_instruction": _Stall("waiting for instructions", "Unroll less, or give so short a kernel more work."),
    "branch_resolving": _Stall("resolving branches", "Take branches out of the inner loop."),
    "imc_miss": _Stall("waiting for constants", "Give each launch more work: the first read of a constant misses."),
    "drain": _Stall("waiting for their last stores", "Coalesce the final stores, and spread them through the kernel."),
    "gmma": _Stall("waiting for the tensor cores"),
    "not_selected": _Stall("ready, behind another warp"),
    "sleeping": _Stall("asleep"),
}
_AT_LIMIT = {
    "compute": "Do less arithmetic, or a faster kind of it.",
    "dram": "Move fewer bytes: read nothing twice, use narrower types, or fuse it with its neighbours.",
    "l2": "Ask L2 for less: coalesce accesses, and reuse data in shared memory.",
    "l1": "Load less: reuse values in registers, with several results for each thread.",
}


def _rounded(share: float | None) -> float | None:
    return None if share is None else round(share, DIGITS)


def _main_stalls(profile: Profile) -> dict[str, float]:
    ranked = largest(profile.stalls, MAX_STALLS)
    return {reason: round(share, DIGITS) for reason, share in ranked if share >= MIN_STALL_SHARE}


def _limit_text(profile: Profile) -> str | None:
    if not (limit := roofline.bound(profile)) and roofline.may_be_at_half_rate(profile):
        share = profile.speed_of_light["compute"]
        return (
            f"These counters cannot tell what bounds it. Its SMs read {units.percent(share)} busy, but a GeForce's "
            f"tensor cores add in FP32 at half rate, where that can be {units.percent(2 * share)} of their peak."
        )
    if not limit:
        return None
    if limit.by == roofline.LATENCY:
        most = units.percent(limit.share)
        return f"It is bound by latency, or by too few blocks: over all SMs, no unit is over {most} of its peak."
    text = f"It is bound by {BOUND_LABELS[limit.by]}, at {units.percent(limit.share)} of the peak"
    if limit.by != roofline.COMPUTE and (arithmetic := roofline.arithmetic_share(profile)):
        text += f"; its arithmetic is at {units.percent(min(arithmetic, 1))}"
    return f"{text}."


def _stall_text(profile: Profile) -> str | None:
    parts = [
        f"{units.percent(share)} {'' if number else 'of their cycles '}"
        f"{_STALLS.get(reason, _Stall('stalled')).waits} ({reason.replace('_', ' ')})"
        for number, (reason, share) in enumerate(_main_stalls(profile).items())
    ]
    return f"Warps spend {'; '.join(parts)}." if parts else None


def _cache_text(profile: Profile, size_bytes: float | None) -> str | None:
    parts = [f"{level.upper()} hits {units.percent(rate)}" for level, rate in profile.hit_rates.items()]
    if size_bytes and (moved_bytes := profile.moved_bytes.get("dram", 0)) >= MIN_TRAFFIC_RATIO * size_bytes:
        parts.append(f"DRAM moves {units.size(moved_bytes)} for about {units.size(size_bytes)} of data")
    return f"{', '.join(parts)}." if parts else None


def _occupancy_text(group: KernelGroup, profile: Profile) -> str | None:
    if (achieved := profile.achieved_occupancy) is None:
        return None
    text = f"Occupancy is {units.percent(achieved)}"
    if group.occupancy:
        held_by = " and ".join(limiters(group.block_limits, group.occupancy))
        text += f" of a possible {units.percent(group.occupancy)}" + (f", limited by {held_by}" if held_by else "")
    return text + ("; the grid is under one wave." if (group.waves or 1) < 1 else ".")


def counter_advice(group: KernelGroup, profile: Profile) -> str | None:
    """What to try next on a kernel that no finding names."""
    limit = roofline.bound(profile)
    # Stalls tell what to do only while issue slots stay empty, which they do not in a compute-bound kernel.
    stalls_tell = limit and profile.stalls and limit.by != roofline.COMPUTE and limit.share < AT_ITS_LIMIT
    if limit and limit.by in _AT_LIMIT and not stalls_tell:
        return _AT_LIMIT[limit.by]
    if limit and limit.by == roofline.LATENCY and (group.waves or 1) < 1:
        return "Give each launch more work: there are too few blocks to fill the GPU."
    if not limit and roofline.may_be_at_half_rate(profile):
        return "Profile it with --set full, and export with --page raw, which names the GPU and counts tensor work."
    if not profile.stalls:
        return "Profile it with --set full, and export with --page raw, to see what its warps wait for."
    remedies = (_STALLS[reason].remedy for reason in _main_stalls(profile) if reason in _STALLS)
    return next(filter(None, remedies), None)


def _slowdown_text(slowdown: Slowdown | None) -> str | None:
    if not slowdown:
        return None
    cause = "it stalls on page faults" if slowdown.by_faults else "the trace does not show why"
    return f"It takes {slowdown.in_words}: {cause}. What follows is from that faster run."


def explain_kernels(kernels: Kernels, findings: KernelFindings) -> tuple[KernelExplanation, ...]:
    profiled = sorted((group for group in kernels.groups if group.profiles), key=lambda own: -kernels.weight_ns(own))
    explained: dict[str, KernelExplanation] = {}
    for group in profiled:
        share, profile = kernels.weight_ns(group) / kernels.all_ns, group.profile
        if share < MIN_SHARE or len(explained) == MAX_KERNELS:
            break
        if group.name in explained or not profile:
            continue
        limit, size_bytes = roofline.bound(profile), data_bytes(group, profile)
        finding = findings.best_listing(group.name)
        sentences = (
            _slowdown_text(kernels.slowdown(group)),
            _limit_text(profile),
            _stall_text(profile),
            _cache_text(profile, size_bytes),
            _occupancy_text(group, profile),
        )
        if not any(sentences):
            continue
        explained[group.name] = KernelExplanation(
            kernel=names.kernel(group.name),
            share=round(share, DIGITS),
            summary=" ".join(filter(None, sentences)),
            next_step=f"{finding.title}; see that finding." if finding else counter_advice(group, profile),
            traced_ns=round(group.total_ns / group.count) if group.count else None,
            profiled_ns=round(profile.duration_ns) if profile.duration_ns else None,
            bound=limit.by if limit else None,
            bound_share=_rounded(limit.share) if limit else None,
            stalls=_main_stalls(profile),
            l1_hit_rate=_rounded(profile.hit_rates.get("l1")),
            l2_hit_rate=_rounded(profile.hit_rates.get("l2")),
            achieved_occupancy=_rounded(profile.achieved_occupancy),
            theoretical_occupancy=_rounded(group.occupancy),
            dram_bytes=round(profile.moved_bytes["dram"]) if "dram" in profile.moved_bytes else None,
            data_bytes=round(size_bytes) if size_bytes else None,
        )
    return tuple(explained.values())
