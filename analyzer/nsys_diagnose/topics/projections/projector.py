"""Turn a target into a change that the replay can make, and say what it rests on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import polars as pl

from nsys_diagnose.catalogue.families import MATRIX_FAMILIES, Family
from nsys_diagnose.catalogue.meanings import ONE_GENERATION_KERNEL, is_library
from nsys_diagnose.core import blocks, units
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.core.units import SECOND, US
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE, MIN_FINDING_SHARE, TraceNeeds
from nsys_diagnose.hardware.gpus import host_link, model
from nsys_diagnose.hardware.links import MACHINE_GPUS, peer_link
from nsys_diagnose.hardware.lookup import GIB, is_same_model, short_name
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import ByScenario, Change, KernelKey, Rescale, Scaling
from nsys_diagnose.model.memory import Memory
from nsys_diagnose.model.parallelism import Axis
from nsys_diagnose.model.speedup import Speedup
from nsys_diagnose.model.trace import Gpu, OpKind
from nsys_diagnose.program.copies import DURATION_NS, moves_parameters
from nsys_diagnose.program.graphs import runs_in_graphs
from nsys_diagnose.program.pacing import Pace
from nsys_diagnose.replay.gains import DIGITS, MAX_RANGE_RATIO, speedup_range
from nsys_diagnose.replay.loader_limits import BUSY_SPEED, MAX_BUSY_SHARE, LoaderLimits, loader_thread_share
from nsys_diagnose.topics.kernels.breakdown import Breakdown
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.kernels import Kernels
from nsys_diagnose.topics.kernels.traits import group_precision
from nsys_diagnose.topics.loading.advice import waits_for_video
from nsys_diagnose.topics.memory.pressure import failure_count
from nsys_diagnose.topics.operators.operators import OperatorGroup, Operators
from nsys_diagnose.topics.projections import limits, scale_out
from nsys_diagnose.topics.projections.kernel_times import (
    KERNEL_FLOOR_NS,
    UNCHANGED,
    Role,
    from_family,
    from_shapes,
    pooled,
)
from nsys_diagnose.topics.projections.move import BITS, Declined, Target, usable

MAX_GROUPS, PROJECTED_SHARE = 500, 0.995  # of the kernels, the longest are projected, and the others follow their mean
COLLECTIVE_LATENCY_NS = 40 * US  # a tiny one takes up to this long on any link
UNKNOWN_TOKENS = ByScenario(64, 8, 1)  # in a decode step whose batch the trace does not give
MIN_PRECISION_SHARE = 0.05  # of the kernels' time, for a missing precision to be worth a note
_LARGER_PREFILLS = (
    "Most of the time is prefill, which gains only if the engine's limit on a step's tokens rises as much."
)
_GRADIENT_AXES = ("data", "sharded")
_NONE = UNCHANGED.times(0)


class ProjectorNeeds(TraceNeeds, Protocol):
    kernels: Kernels
    operators: Operators
    breakdown: Breakdown | None
    memory: dict[int, Memory]
    axes: tuple[Axis, ...]
    is_off_link: bool
    loader_limits: LoaderLimits
    pace: Pace | None


@dataclass(frozen=True)
class Projection:
    change: Rescale
    known_share: float
    """Of the kernels' time, that whose work shapes or counters give."""
    fits: bool | None
    notes: tuple[str, ...]


def _mean(weighted: list[tuple[float, ByScenario]]) -> ByScenario:
    total = sum(weight for weight, _ in weighted)
    return (
        ByScenario(*(sum(weight * own[row] for weight, own in weighted) / total for row in range(3)))
        if total
        else UNCHANGED
    )


class Projector:
    def __init__(self, run: ProjectorNeeds) -> None:
        self._run, self._made = run, dict[Target, Projection]()

    @cached_property
    def gpu(self) -> Gpu:
        gpu = (self._run.window.leader or self._run.window.gpus[0]).device
        sold = model(gpu.name).memory_gb
        return replace(gpu, memory_bytes=sold[0] * GIB) if not gpu.memory_bytes and len(sold) == 1 else gpu

    @property
    def memory(self) -> Memory | None:
        return next(iter(self._run.memory.values()), None)

    @property
    def ranks(self) -> int:
        """The job's GPUs, traced or not."""
        run = self._run
        return max(len(run.window.gpus), run.capture.world_size or 1, *(axis.size or 1 for axis in run.axes))

    @property
    def has_batch(self) -> bool:
        """Whether it runs a model."""
        return self._run.program.mode is not None or any(own.family == Family.ATTENTION for own in self._groups)

    @cached_property
    def _groups(self) -> list[KernelGroup]:
        timed = [own for own in self._run.kernels.by_time if own.total_ns and own.family != Family.COLLECTIVE]
        left_ns, chosen = PROJECTED_SHARE * sum(own.total_ns for own in timed), []
        for group in timed[:MAX_GROUPS]:
            chosen += [group] * (left_ns > 0)
            left_ns -= group.total_ns
        return chosen

    @cached_property
    def _calls(self) -> dict[KernelKey, list[OperatorGroup]]:
        return grouped(((own.kernel, *own.packed), own) for own in self._run.operators.groups)

    @property
    def _passes(self) -> dict[tuple[str, int], float]:
        return self._run.breakdown.pass_shares if self._run.breakdown else {}

    def _pass_ns(self, wanted: Pass) -> float:
        return sum(own.total_ns * self._passes.get((own.name, wanted), 0) for own in self._groups)

    @cached_property
    def _tokens(self) -> ByScenario:
        gpu = self._run.window.generator
        counts = gpu.tokens.of("decode")["decode_requests"].drop_nulls() if gpu and gpu.tokens else ()
        return UNCHANGED.times(max(sum(counts) / len(counts), 1)) if len(counts) else UNKNOWN_TOKENS

    @cached_property
    def _decode_shares(self) -> dict[KernelKey, float]:
        """Of each launch shape's time. One kernel can serve prefills too, whose work grows with the requests."""
        gpu = self._run.window.generator
        if gpu is None or gpu.tokens is None or gpu.tokens.recomputes:
            return {}
        ops, decode, key = gpu.ops, gpu.tokens.decode, ("name", "grid", "block")

        def totals(rows: slice) -> pl.DataFrame:
            decodes = pl.Series(decode.contains(column(ops[rows], "start_ns")))
            times = ops[rows].select(*key, all_ns=DURATION_NS, decode_ns=DURATION_NS * decodes)
            return times.group_by(key).sum()

        summed = pl.concat(blocks.each(totals, ops.height)).group_by(key).sum()
        return {row[:3]: row[4] / max(row[3], 1) for row in summed.iter_rows()}

    def _role(self, group: KernelGroup) -> Role:
        program = self._run.program
        return Role(
            is_model=program.mode is not None or program.framework.runs_models,
            precision=program.precision.value if program.precision else "fp32",
            optimizer_share=self._passes.get((group.name, Pass.OPTIMIZER), 0),
            tokens=None,
        )

    def _kernels(self, target: Target) -> tuple[dict[KernelKey, ByScenario], ByScenario, float]:
        """Each one's factors, their mean, and the share of the time whose work is known."""
        factors, known_ns = [], 0.0
        for group in self._groups:
            key, role = (group.name, *group.packed), self._role(group)
            shaped = ((call.total_ns, from_shapes(call, group, role, target)) for call in self._calls.get(key, ()))
            parts = [(float(time_ns), own) for time_ns, own in shaped if own]
            if rest_ns := max(group.total_ns - sum(time_ns for time_ns, _ in parts), 0):
                decoding = self._decode_shares.get(key, 0)
                roles = [(1 - decoding, role), (decoding, role._replace(tokens=self._tokens))]
                parts += [(rest_ns * share, from_family(group, own, target)) for share, own in roles if share]
            known_ns += group.total_ns - rest_ns * (group.profile is None or not target.gpu)
            factors.append((group, _mean(parts)))
        drawn_in = list(zip(self._groups, pooled(factors, target), strict=True))
        return (
            {(group.name, *group.packed): own for group, own in drawn_in},
            _mean([(group.total_ns, own) for group, own in drawn_in]),
            known_ns / max(sum(own.total_ns for own in self._groups), 1),
        )

    def _axis_share(self, *kinds: str) -> float:
        axes = self._run.axes
        return sum(own.total_ns for own in axes if own.kind in kinds) / max(sum(own.total_ns for own in axes), 1)

    def _by_link(self, target: Target) -> float:
        """The factor on a collective's time from the other GPU's link, unless the job does not use this one's."""
        ranks = max(self.ranks, 2)
        if not peer_link(self.gpu.name, ranks) or self._run.is_off_link:
            return 1
        now, then = (scale_out.ring_of(own, ranks) for own in (self.gpu, target.gpu or self.gpu))
        return now.bus_bytes_per_s / then.bus_bytes_per_s

    def _collectives(self, target: Target) -> Scaling:
        """Gradients have the same size at any batch, and travel further on more GPUs. Activations do the reverse."""
        gpu, ranks, gradients = target.gpu or self.gpu, max(self.ranks, 2), self._axis_share(*_GRADIENT_AXES)
        now, then = (scale_out.ring_of(gpu, own, ranks) for own in (ranks, target.gpus or ranks))
        size_bytes = now.bus_bytes_per_s  # any that takes far longer than a latency
        by_ranks = then.all_reduce_ns(size_bytes) / now.all_reduce_ns(size_bytes)
        factor = self._by_link(target) * (gradients * by_ranks + (1 - gradients) * target.batch)
        doubt = scale_out.LINK_DOUBT if factor != 1 else UNCHANGED
        return Scaling(0 if target.gpus == 1 else COLLECTIVE_LATENCY_NS, doubt.times(factor))

    def _transfers(self, target: Target) -> dict[OpKind, Scaling]:
        gpu, batch = target.gpu or self.gpu, target.batch
        before, after = (usable(own, "fp32") for own in (self.gpu, gpu))
        copies = Scaling(KERNEL_FLOOR_NS, UNCHANGED.times(batch))
        memory = before[1].bytes_per_s / after[1].bytes_per_s if before and after else 1
        inside, between = Scaling(KERNEL_FLOOR_NS, UNCHANGED.times(memory * batch)), self._collectives(target)
        rates = {OpKind.H2D: 1, OpKind.DEVICE_COPY: memory}
        return {
            **dict.fromkeys((OpKind.H2D, OpKind.D2H, OpKind.MIGRATION), copies),
            **dict.fromkeys((OpKind.DEVICE_COPY, OpKind.MEMSET), inside),
            **dict.fromkeys((OpKind.COLLECTIVE, OpKind.PEER), between),
            **{kind: Scaling(KERNEL_FLOOR_NS, UNCHANGED.times(rates[kind])) for kind in self._of_parameters},
        }

    @cached_property
    def _of_parameters(self) -> list[OpKind]:
        """The kinds of copy that no batch makes larger."""
        kinds = (OpKind.H2D, OpKind.DEVICE_COPY)
        return [kind for kind in kinds if moves_parameters(self._run.timeline, self._run.window.ops(kind))]

    def _gradient_bytes(self) -> tuple[ByScenario, str]:
        run, peaks = self._run, usable(self.gpu, "fp32")
        if run.job.parameters:
            return scale_out.GRADIENT_BYTES.times(run.job.parameters), "from --parameters"
        # DDP with one rank issues its all-reduces, and NCCL then has nothing to launch.
        issued = run.timeline.host.messages.filter(run.window.gpus[0].parts.hold_start, group_size=1)
        if size_bytes := run.window.per_step(int(issued["size_bytes"].sum())):
            return ByScenario(size_bytes, size_bytes, size_bytes), "going by the collectives that it issues alone"
        accumulated = scale_out.accumulated_bytes(run.timeline.host, run.window.gpus[0].parts)
        if accumulated.expected and (share := run.window.per_step(1)):
            return accumulated.times(share), "going by the shapes of those that autograd accumulates"
        updates = (
            own
            for own in self._groups
            if own.family == Family.OPTIMIZER or self._role(own).optimizer_share > MAJORITY_SHARE
        )
        moving_ns = sum(max(own.total_ns - KERNEL_FLOOR_NS * own.count, own.total_ns / 10) for own in updates)
        if not (peaks and (step_ns := run.window.per_step(moving_ns))):
            raise Declined("the trace does not show the gradients' size; give --parameters")
        moved_bytes = step_ns / SECOND * peaks[1].bytes_per_s
        source = "going by the optimizer's time; --parameters would give their size"
        return ByScenario(*(moved_bytes / passes for passes in scale_out.OPTIMIZER_PASSES)), source

    @property
    def _sees_loader(self) -> bool:
        """Whether the CPU time that was recorded can account for the stall. Workers are often not traced."""
        loader = self._run.loader_limits
        return (loader.load or 0) >= MAJORITY_SHARE * loader.stall_share

    @cached_property
    def _loader_share(self) -> float:
        """A loader that keeps up today leaves no stall. Ranges that never close may only be waiting for room."""
        if self._run.loader_limits.stall_share >= MIN_FINDING_SHARE:
            return 0
        share = loader_thread_share(self._run.window, self._run.timeline)
        return share if share < MAX_BUSY_SHARE else 0

    def _scaled_out(self, target: Target, kernel_factor: float) -> tuple[ByScenario, ByScenario, list[str]]:
        """`added_share` and `least_share` of a `Rescale`, and what they assume."""
        run, loader, added, least = self._run, self._run.loader_limits, _NONE, _NONE
        if not target.gpus or target.gpus == self.ranks:
            return added, least, []
        ring = scale_out.ring_of(target.gpu or self.gpu, target.gpus, self.ranks)
        notes = [
            f"It assumes {ring.in_words}."
            if run.program.trains
            else "It assumes replicas of today's job that share no work, and enough of it for all."
        ]
        if run.program.trains and not self._axis_share(*_GRADIENT_AXES) and target.gpus > 1:
            (size, source), window = self._gradient_bytes(), run.window
            if not (compute_ns := window.per_step(window.time_ns(Cause.COMPUTE))):
                raise Declined("the window is not made of one loop's steps; give --window")
            backward_ns = (window.per_step(self._pass_ns(Pass.BACKWARD)) or 0) * kernel_factor
            added = scale_out.exposed_ns(ring, size, backward_ns).times(1 / compute_ns)
            sizes = " to ".join(map(units.size, sorted({min(size), max(size)})))
            notes.append(f"Each step's gradients are {sizes}, {source}.")
        sharing = min(target.gpus, MACHINE_GPUS) / min(self.ranks, MACHINE_GPUS)
        if loader.load and loader.cpus and self._sees_loader:
            share = loader.load / loader.cpus * sharing * target.batch
            least = ByScenario(*(share / speed if share / speed > 1 else 0 for speed in BUSY_SPEED))
            used = f"{units.figure(loader.load)} of {loader.cpus} CPUs"
            notes.append(f"The GPUs of a machine share its CPUs, and the traced processes now keep {used} busy.")
        elif loader.stall_share >= MIN_ACTION_SHARE:
            notes.append(
                "Each GPU is given a loader as fast as today's. If they share its disk or cores, less is gained."
            )
        return added, least, notes

    def _check(self, target: Target) -> None:
        run = self._run
        if run.replay is None or run.lost.too_many or not run.replay.trusted:
            raise Declined("the replay does not explain this trace's timing well enough")
        if not self._groups:
            raise Declined("the window has no kernels")
        for gpu in (target.gpu, *(own.device for own in run.window.gpus)) if target.gpu else ():
            if not usable(gpu, "fp32"):
                name = f"the {short_name(gpu.name)}" if gpu.name else "this GPU"
                raise Declined(f"the peaks or the bandwidth of {name} are not known")
        if target.gpu and waits_for_video(run.window, run.timeline):
            raise Declined("the time goes to a video decoder, and GPUs differ in their decoding engines")
        if target.batch > 1 and not target.gpu and any(failure_count(run.timeline, gpu) for gpu in run.window.gpus):
            raise Declined("allocations already fail at today's batch")
        if run.pace and (target.batch != 1 or target.gpus):
            raise Declined("the loop waits for its input, which sets its throughput")
        if target.gpus and not self.has_batch:
            raise Declined("the trace shows neither training nor inference, so how the work would divide is not known")
        if target.gpus and run.axes and self.ranks == 1:
            raise Declined("this is one rank of a job whose size the trace does not give; diagnose all ranks together")
        if target.gpus and not self._sees_loader and run.loader_limits.stall_share > MAJORITY_SHARE:
            raise Declined("the loader is the limit, and the trace does not show how much of the machine it takes")
        sizes = [own.size or self.ranks for own in run.axes if own.kind not in _GRADIENT_AXES]
        if target.gpus and sizes and target.gpus % min(max(sizes), self.ranks):
            raise Declined(f"one copy of the model takes {max(sizes)} GPUs; give a multiple of that")

    def _notes(self, target: Target) -> list[str]:
        run, notes = self._run, list[str]()
        if target.gpu:
            all_ns = sum(own.total_ns for own in self._groups)
            matrix = [own for own in self._groups if own.family in MATRIX_FAMILIES]
            times = grouped((group_precision(own) or self._role(own).precision, own.total_ns) for own in matrix)
            used = {name for name, own in times.items() if name in BITS and sum(own) >= MIN_PRECISION_SHARE * all_ns}
            notes += limits.missing_precisions(target.gpu, used)
            links = {host_link(own.name) for own in (self.gpu, target.gpu)}
            if len(links) > 1 and run.window.share(Cause.H2D_TRANSFER, Cause.D2H_TRANSFER) >= MIN_ACTION_SHARE:
                notes.append("Copies keep today's rate. Its link to the host differs: h2d=N and d2h=N try others.")
            if run.window.share(Cause.COMMUNICATION) >= MIN_ACTION_SHARE:
                notes.append(
                    "Collectives keep today's rate."
                    if self._by_link(target) == 1
                    else "Collectives are taken to follow the rate of the link between such GPUs in one machine."
                )
            custom = (own for own in self._groups if not is_library(own.name))
            if (
                sum(own.total_ns for own in custom if ONE_GENERATION_KERNEL.search(own.name))
                >= MIN_ACTION_SHARE * all_ns
            ):
                notes.append("Kernels' names show instructions that not every GPU has, so they may need rewriting.")
            if run.window.share(Reason.SWITCHED_OUT) >= MIN_ACTION_SHARE:
                notes.append("Unless the plan is made first, it assumes a GPU that is shared as this one is.")
            if run.capture.slowing_options:
                notes.append("Recording each operator slowed the host, so a gain that it limits is too low.")
        if target.batch != 1 and run.program.trains:
            notes.append("Another batch size changes the optimisation: tune the learning rate, and check convergence.")
        if target.batch > 1 and run.window.generator:
            notes.append(
                "It assumes enough requests, and a dense model: more tokens also read more of a mixture's experts."
            )
        if (
            target.batch > 1
            and run.program.framework.engine
            and (tokens := run.window.generator and run.window.generator.tokens)
        ):
            notes += [_LARGER_PREFILLS] * (tokens.prefill.total_ns > tokens.decode.total_ns)
        if target.batch != 1 and not self.has_batch:
            notes.append("It takes every kernel's work to grow with the batch.")
        return notes

    def project(self, target: Target) -> Projection:
        """Raises `Declined`."""
        if target.gpu and all(is_same_model(target.gpu, own.device) for own in self._run.window.gpus):
            target = replace(target, gpu=None)
        if target not in self._made:
            self._check(target)
            kernels, mean, known_share = self._kernels(target)
            added, least, assumed = self._scaled_out(target, mean.expected)
            if target.gpu and not target.gpus and (share := self._loader_share * target.batch):
                least, busy = ByScenario(share, share, share), units.percent(self._loader_share)
                if share > mean.optimistic or (target.precision and share >= MIN_FINDING_SHARE):
                    assumed = [f"A thread of the loader is busy {busy} of the time now, which bounds the gain."]
            # The host's work may be for each sample, but most of it is for each launch.
            host_work = ByScenario(max(target.batch, 1) ** 0.5, 1, min(target.batch, 1) ** 0.5)
            work = target.batch * (target.gpus or self.ranks) / self.ranks
            most = math.inf if target.gpu or work <= 1 else work
            change = Rescale(work, kernels, mean, self._transfers(target), target.batch, host_work, added, least, most)
            fits, room = limits.fits(self.memory, self.gpu, target.gpu or self.gpu, target.batch)
            notes = tuple(filter(None, [room, *self._notes(target), *assumed]))
            self._made[target] = Projection(change, round(known_share, DIGITS), fits, notes)
        return self._made[target]

    def speedup(self, projection: Projection, fixes: tuple[Change, ...] = (), made: tuple[Change, ...] = ()) -> Speedup:
        """With `fixes`, over the job once the changes `made` are. Raises `Declined` if that has no usable range."""
        assert self._run.replay
        alone = speedup_range(self._run.replay, (projection.change,), made)
        if alone.high > MAX_RANGE_RATIO * alone.low:
            span = f"{units.factor(alone.low)} to {units.factor(alone.high)}"
            shapes = (
                "operators' shapes" if self._run.program.framework.name == "PyTorch" else "Nsight Compute's counters"
            )
            gpu = self._run.window.gpus[0]
            if "shapes" in shapes and runs_in_graphs(gpu.timeline, self._run.timeline.host.calls, gpu.parts):
                shapes += ", recorded with CUDA graphs turned off,"
            elif self._run.kernels.opaque_graph_ns > MAJORITY_SHARE * self._run.kernels.all_ns:
                shapes = "tracing the graphs' nodes"
            remedy = f": the kernels' work is not known, and {shapes} would give it" * (
                projection.known_share < MAJORITY_SHARE and not projection.change.added_share.expected
            )
            raise Declined(f"it could be anything from {span}{remedy}")
        return speedup_range(self._run.replay, (*fixes, projection.change), made) if fixes else alone
