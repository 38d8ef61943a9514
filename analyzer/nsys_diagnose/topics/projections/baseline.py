"""The job as it ran, in the terms that a projection starts from."""

from dataclasses import replace
from functools import cached_property
from typing import Protocol

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.events.joining.alignment import MAX_SKEW_NS, Shift
from nsys_diagnose.findings.rule import MAJORITY_SHARE, TraceNeeds
from nsys_diagnose.hardware.gpus import model
from nsys_diagnose.hardware.links import peer_link
from nsys_diagnose.hardware.lookup import GIB
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.memory import Memory
from nsys_diagnose.model.parallelism import Axis
from nsys_diagnose.model.trace import Gpu, OpKind
from nsys_diagnose.program.copies import moves_parameters
from nsys_diagnose.program.pacing import Pace
from nsys_diagnose.replay.loader_limits import LoaderLimits
from nsys_diagnose.topics.kernels.breakdown import Breakdown
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.kernels import Kernels
from nsys_diagnose.topics.operators.operators import Operators
from nsys_diagnose.topics.projections import scale_out
from nsys_diagnose.topics.projections.kernel_times import (
    Role,
)
from nsys_diagnose.topics.projections.move import Target

MAX_GROUPS, PROJECTED_SHARE = 500, 0.995  # of the kernels, the longest are projected, and the others follow their mean
GRADIENT_AXES = ("data", "sharded")


class BaselineNeeds(TraceNeeds, Protocol):
    kernels: Kernels
    operators: Operators
    breakdown: Breakdown | None
    memory: dict[int, Memory]
    axes: tuple[Axis, ...]
    is_off_link: bool
    shifts: list[Shift]
    loader_limits: LoaderLimits
    pace: Pace | None


class Baseline:
    def __init__(self, run: BaselineNeeds) -> None:
        self.run = run

    @cached_property
    def gpu(self) -> Gpu:
        gpu = (self.run.window.leader or self.run.window.gpus[0]).device
        sold = model(gpu.name).memory_gb
        return replace(gpu, memory_bytes=sold[0] * GIB) if not gpu.memory_bytes and len(sold) == 1 else gpu

    @property
    def memory(self) -> Memory | None:
        return next(iter(self.run.memory.values()), None)

    @property
    def ranks(self) -> int:
        """The job's GPUs, traced or not."""
        run = self.run
        return max(len(run.window.gpus), run.capture.world_size or 1, *(axis.size or 1 for axis in run.axes))

    @property
    def has_batch(self) -> bool:
        """Whether it runs a model."""
        return self.run.program.mode is not None or any(own.family == Family.ATTENTION for own in self.groups)

    @cached_property
    def groups(self) -> list[KernelGroup]:
        timed = [own for own in self.run.kernels.by_time if own.total_ns and own.family != Family.COLLECTIVE]
        left_ns, chosen = PROJECTED_SHARE * sum(own.total_ns for own in timed), []
        for group in timed[:MAX_GROUPS]:
            chosen += [group] * (left_ns > 0)
            left_ns -= group.total_ns
        return chosen

    @cached_property
    def parameter_copies(self) -> list[OpKind]:
        """The kinds of copy that no batch makes larger."""
        kinds = (OpKind.H2D, OpKind.DEVICE_COPY)
        return [kind for kind in kinds if moves_parameters(self.run.timeline, self.run.window.ops(kind))]

    @property
    def _passes(self) -> dict[tuple[str, int], float]:
        return self.run.breakdown.pass_shares if self.run.breakdown else {}

    def pass_ns(self, wanted: Pass) -> float:
        return sum(own.total_ns * self._passes.get((own.name, wanted), 0) for own in self.groups)

    def role(self, group: KernelGroup) -> Role:
        program = self.run.program
        return Role(
            is_model=program.mode is not None or program.framework.runs_models,
            precision=program.precision.value if program.precision else "fp32",
            optimizer_share=self._passes.get((group.name, Pass.OPTIMIZER), 0),
            tokens=None,
        )

    def axis_share(self, *kinds: str) -> float:
        axes = self.run.axes
        return sum(own.total_ns for own in axes if own.kind in kinds) / max(sum(own.total_ns for own in axes), 1)

    def by_link(self, target: Target) -> float:
        """The factor on a collective's time from the other GPU's link, unless the job does not use this one's."""
        ranks = max(self.ranks, 2)
        spans_machines = any(abs(own.skew_ns) > MAX_SKEW_NS for own in self.run.shifts)
        if not peer_link(self.gpu.name, ranks) or self.run.is_off_link or spans_machines:
            return 1
        now, then = (scale_out.ring_of(own, ranks) for own in (self.gpu, target.gpu or self.gpu))
        return now.bus_bytes_per_s / then.bus_bytes_per_s

    @property
    def sees_loader(self) -> bool:
        """Whether the CPU time that was recorded can account for the stall. Workers are often not traced."""
        loader = self.run.loader_limits
        return (loader.load or 0) >= MAJORITY_SHARE * loader.stall_share
