"""Kernels that take far longer in the trace than alone under Nsight Compute, and what ran with them."""

from typing import NamedTuple

import polars as pl

from nsys_diagnose.catalogue.families import UNTUNABLE_FAMILIES
from nsys_diagnose.core import frames, units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.units import US
from nsys_diagnose.findings import names
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import KERNEL_KINDS, OpKind
from nsys_diagnose.program.window import Window
from nsys_diagnose.topics.kernels.groups import KernelGroup

MIN_RATIO = 4  # throttled clocks explain up to about half of this
MIN_EXCESS_NS = 20 * US  # a launch; less can be the wait of a dependent launch that started early
EXPLAINS = 0.5  # of the excess
MAX_EXAMINED = 20  # by excess; each costs a pass over the trace
_RUNNING = (*KERNEL_KINDS, OpKind.GRAPH)


class Slowdown(NamedTuple):
    group: KernelGroup
    alone_ns: float
    """The longest launch under Nsight Compute."""
    by_faults: bool
    """Whether page faults explain it. If not, nothing in the trace does."""

    @property
    def traced_ns(self) -> float:
        """The mean launch in the trace."""
        return self.group.total_ns / self.group.count

    @property
    def excess_ns(self) -> float:
        """The time beyond `alone_ns`, over all the launches."""
        return self.group.total_ns - self.alone_ns * self.group.count

    @property
    def in_words(self) -> str:
        ratio = f"{self.traced_ns / self.alone_ns:,.0f} times its {units.duration(self.alone_ns)}"
        return f"{units.duration(self.traced_ns)} a launch in the trace, {ratio} under Nsight Compute"

    def as_fact(self) -> Fact | None:
        return fact(names.kernel(self.group.name), self.in_words, traced_ns=self.traced_ns, profiled_ns=self.alone_ns)


def _examined(window: Window, candidate: Slowdown) -> Slowdown | None:
    group, faulting_ns, shared_ns, shortest_ns = candidate.group, 0, 0, candidate.traced_ns
    own = (pl.col("name") == group.name) & (pl.col("grid") == group.packed[0]) & (pl.col("block") == group.packed[1])
    for gpu in (gpu for gpu in window.gpus if gpu.device.name == group.gpu_name or not gpu.device.name):
        kernels = frames.mapped(
            lambda part: part.filter(pl.col("kind").is_in(_RUNNING)).select("start_ns", "end_ns", own=own),
            gpu.timeline.ops,
        )
        launches = frames.filtered(kernels, pl.col("own"), gpu.parts.hold_start)
        if launches.is_empty():
            continue
        running, times_ns = Spans.cover(launches), (launches["end_ns"] - launches["start_ns"]).to_numpy()
        faulting_ns += (running & gpu.timeline.faults).total_ns
        shared_ns += (running & Spans.cover(frames.filtered(kernels, ~pl.col("own")))).total_ns
        shared_ns += int(times_ns.sum()) - running.total_ns  # beside other launches of itself
        shortest_ns = min(shortest_ns, int(times_ns.min()))
    if faulting_ns >= EXPLAINS * candidate.excess_ns:
        return candidate._replace(by_faults=True)
    # Streams share the GPU on purpose. If some launches are as short as the profile, the rest are larger problems.
    if shared_ns >= EXPLAINS * candidate.excess_ns or shortest_ns < MIN_RATIO * candidate.alone_ns:
        return None
    return candidate


def find_slowdowns(window: Window, groups: list[KernelGroup]) -> tuple[Slowdown, ...]:
    """The groups that are far slower than their profiles, the worst first."""
    candidates = [
        Slowdown(group, max(profile.duration_ns or 0 for profile in group.profiles), by_faults=False)
        for group in groups
        if group.profiles and group.count and group.family not in UNTUNABLE_FAMILIES
    ]
    timed = (own for own in candidates if own.alone_ns)
    slow = [own for own in timed if own.traced_ns >= max(MIN_RATIO * own.alone_ns, own.alone_ns + MIN_EXCESS_NS)]
    slow.sort(key=lambda candidate: -candidate.excess_ns)
    return tuple(filter(None, (_examined(window, candidate) for candidate in slow[:MAX_EXAMINED])))
