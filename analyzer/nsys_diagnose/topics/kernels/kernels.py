"""The kernels of the window, with what Nsight Compute measured of them, and warnings where the two do not fit."""

from dataclasses import dataclass, replace
from functools import cached_property

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import categories
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.findings import names
from nsys_diagnose.model.options import Job
from nsys_diagnose.model.profile import Profile
from nsys_diagnose.model.result import DataWarning
from nsys_diagnose.model.trace import unpack_block
from nsys_diagnose.program.window import Window
from nsys_diagnose.topics.kernels.groups import KernelGroup, join, trace_groups
from nsys_diagnose.topics.kernels.roofline import with_given_peaks
from nsys_diagnose.topics.kernels.slowdowns import Slowdown, find_slowdowns

LISTED_MISMATCHES = 3  # a warning stays one sentence


@dataclass(frozen=True)
class Kernels:
    groups: list[KernelGroup]
    """Those of the trace, in the window or not, then those that only Nsight Compute saw."""
    unjoined: dict[str, str]
    """By name, why profiles were not joined to the trace."""
    traced: bool
    """Whether there is a trace with GPU work."""
    analysed_ns: int
    """What findings are shares of: the window or, with no trace, the profiled time."""
    opaque_graph_ns: int
    """The time of the graphs that were traced whole."""
    peaks_given: bool = False
    """Whether the user's peaks stand in for those at the profile's clock."""
    slowdowns: tuple[Slowdown, ...] = ()

    @cached_property
    def all_ns(self) -> float:
        """The weight of all groups, and at least 1."""
        return max(sum(map(self.weight_ns, self.groups)), 1)

    @property
    def by_time(self) -> list[KernelGroup]:
        return sorted(self.groups, key=lambda group: (-group.total_ns, -group.profiled_ns))

    def slowdown(self, group: KernelGroup) -> Slowdown | None:
        return next((own for own in self.slowdowns if own.group is group), None)

    def own_share(self, group: KernelGroup) -> float:
        """Of a group's time, the part that its code accounts for. Tuning cannot touch the rest."""
        excess_ns = slowdown.excess_ns if (slowdown := self.slowdown(group)) else group.overrun_ns
        return 1 - max(excess_ns, group.early_ns) / max(group.total_ns, 1)

    def weight_ns(self, group: KernelGroup) -> float:
        """How much a group matters: its time in the trace or, with no trace, under Nsight Compute."""
        return group.total_ns if self.traced else group.profiled_ns


def _merged(groups: list[KernelGroup]) -> list[KernelGroup]:
    """One group for all GPUs of a model."""
    by_model: dict[object, KernelGroup] = {}
    for group in sorted(groups, key=lambda group: -group.total_ns):
        first = by_model.setdefault((group.name, group.packed, group.gpu and group.gpu.name), group)
        if first is not group:
            first.count += group.count
            first.total_ns += group.total_ns
            first.chained_ns += group.chained_ns
            first.early_ns += group.early_ns
            first.overrun_ns += group.overrun_ns
            first.longest_ns = max(first.longest_ns, group.longest_ns)
    return list(by_model.values())


def _with_given_peaks(groups: list[KernelGroup], job: Job) -> list[KernelGroup]:
    profiled = [group for group in groups if group.profiles]
    longest = max(profiled, key=lambda group: (group.total_ns, group.profiled_ns), default=None)
    if not longest or not (main := longest.profile):
        return groups
    return [replace(group, profiles=[with_given_peaks(own, job, main) for own in group.profiles]) for group in groups]


def group_kernels(window: Window, profiles: list[Profile], collective_pattern: str | None, job: Job) -> Kernels:
    traced = _merged([group for gpu in window.gpus for group in trace_groups(gpu, collective_pattern)])
    profiled_only, unjoined = join(traced, profiles, collective_pattern)
    every = traced + profiled_only
    if job.peak_tflops or job.peak_gb_per_s:
        every = _with_given_peaks(every, job)
    return Kernels(
        groups=every,
        unjoined=unjoined,
        traced=bool(window.gpus),
        analysed_ns=window.total_ns if window.gpus else round(sum(group.profiled_ns for group in every)),
        opaque_graph_ns=sum(group.total_ns for group in every if group.family == Family.GRAPH),
        slowdowns=find_slowdowns(window, every[: len(traced)]),
        peaks_given=bool(job.peak_tflops),
    )


def kernel_names(kernels: Kernels, timeline: Timeline) -> list[str]:
    """The full names of all that was traced or profiled, those with most time first."""
    traced = (name for gpu in timeline.gpus[:1] for name in categories(gpu.ops["name"]))
    return list(dict.fromkeys([*(group.name for group in kernels.by_time), *traced]))


def _listed(parts: list[str]) -> str:
    more = f"; and {len(parts) - LISTED_MISMATCHES:,} more" if len(parts) > LISTED_MISMATCHES else ""
    return "; ".join(parts[:LISTED_MISMATCHES]) + more


def mismatch_warnings(kernels: Kernels) -> tuple[DataWarning, ...]:
    unjoined = [f"{names.kernel(name)}: {why}" for name, why in kernels.unjoined.items()]
    doubtful = [f"{names.kernel(own.group.name)}: {own.in_words}" for own in kernels.slowdowns if not own.by_faults]
    sentences = [
        f"Profiles of {units.count(len(parts), 'kernel')} {what} ({_listed(parts)})."
        for parts, what in ((unjoined, "were not joined to the trace"), (doubtful, "may be of a smaller problem"))
        if parts
    ]
    return (DataWarning(code="ncu_mismatch", message=" ".join(sentences)),) if sentences and kernels.traced else ()


def other_build_warnings(kernels: Kernels) -> tuple[DataWarning, ...]:
    """The compiler fixes a kernel's registers, so one binary has the same in both tools."""
    counts = ((own, own.profile.registers, unpack_block(own.packed[1])[1]) for own in kernels.by_time if own.profile)
    differing = dict.fromkeys(
        f"{names.kernel(own.name)}: {profiled:.0f} there, {traced} here"
        for own, profiled, traced in counts
        if profiled and traced and profiled != traced
    )
    message = (
        f"Nsight Compute profiled another build: a thread's registers differ ({_listed(list(differing))}). Its "
        "counters may not describe the traced kernels."
    )
    return (DataWarning(code="ncu_other_build", message=message),) if differing else ()


def unknown_gpu_warnings(kernels: Kernels) -> tuple[DataWarning, ...]:
    """The rules that depend on the architecture pass over such kernels."""
    unknown = [group for group in kernels.groups if group.profiles and not group.rates]
    if not unknown:
        return ()
    counted = units.count(len({group.name for group in unknown}), "profiled kernel")
    if capability := next(filter(None, (group.capability for group in unknown)), None):
        cause = "Compute capability {}.{} is not one that this version knows".format(*capability)
        remedy = ""
    else:
        cause = "The ncu file has no usable compute capability (its CC column)"
        remedy = " Export it again with --page raw, and do not save it from a spreadsheet."
    unchecked = f"{cause}, so {counted} may lack peaks, and could not be checked for precision and tensor cores."
    return (DataWarning(code="ncu_unknown_gpu", message=unchecked + remedy),)
