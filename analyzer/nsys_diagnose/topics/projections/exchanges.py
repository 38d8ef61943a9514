"""What copies and collectives take after a move, and what more GPUs add to a step."""

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.core import units
from nsys_diagnose.core.units import SECOND, US
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE
from nsys_diagnose.hardware.links import MACHINE_GPUS
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import NONE_WON, ByScenario, Scaling
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.replay.loader_limits import BUSY_SPEED
from nsys_diagnose.topics.projections import scale_out
from nsys_diagnose.topics.projections.baseline import GRADIENT_AXES, Baseline
from nsys_diagnose.topics.projections.kernel_times import (
    KERNEL_FLOOR_NS,
    UNCHANGED,
)
from nsys_diagnose.topics.projections.move import Declined, Target, usable

COLLECTIVE_LATENCY_NS = 40 * US  # a tiny one takes up to this long on any link


def _collectives(base: Baseline, target: Target) -> Scaling:
    """Gradients have the same size at any batch, and travel further on more GPUs. Activations do the reverse."""
    gpu, ranks, gradients = target.gpu or base.gpu, max(base.ranks, 2), base.axis_share(*GRADIENT_AXES)
    now, then = (scale_out.ring_of(gpu, own, ranks) for own in (ranks, target.gpus or ranks))
    size_bytes = now.bus_bytes_per_s  # any that takes far longer than a latency
    by_ranks = then.all_reduce_ns(size_bytes) / now.all_reduce_ns(size_bytes)
    factor = base.by_link(target) * (gradients * by_ranks + (1 - gradients) * target.batch)
    doubt = scale_out.LINK_DOUBT if factor != 1 else UNCHANGED
    return Scaling(0 if target.gpus == 1 else COLLECTIVE_LATENCY_NS, doubt.times(factor))


def transfer_scalings(base: Baseline, target: Target) -> dict[OpKind, Scaling]:
    gpu, batch = target.gpu or base.gpu, target.batch
    before, after = (usable(own, "fp32") for own in (base.gpu, gpu))
    copies = Scaling(KERNEL_FLOOR_NS, UNCHANGED.times(batch))
    memory = before[1].bytes_per_s / after[1].bytes_per_s if before and after else 1
    inside, between = Scaling(KERNEL_FLOOR_NS, UNCHANGED.times(memory * batch)), _collectives(base, target)
    rates = {OpKind.H2D: 1, OpKind.DEVICE_COPY: memory}
    return {
        **dict.fromkeys((OpKind.H2D, OpKind.D2H, OpKind.MIGRATION), copies),
        **dict.fromkeys((OpKind.DEVICE_COPY, OpKind.MEMSET), inside),
        **dict.fromkeys((OpKind.COLLECTIVE, OpKind.PEER), between),
        **{kind: Scaling(KERNEL_FLOOR_NS, UNCHANGED.times(rates[kind])) for kind in base.parameter_copies},
    }


def _gradient_bytes(base: Baseline) -> tuple[ByScenario, str]:
    run, peaks = base.run, usable(base.gpu, "fp32")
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
        own for own in base.groups if own.family == Family.OPTIMIZER or base.role(own).optimizer_share > MAJORITY_SHARE
    )
    moving_ns = sum(max(own.total_ns - KERNEL_FLOOR_NS * own.count, own.total_ns / 10) for own in updates)
    if not (peaks and (step_ns := run.window.per_step(moving_ns))):
        raise Declined("the trace does not show the gradients' size; give --parameters")
    moved_bytes = step_ns / SECOND * peaks[1].bytes_per_s
    source = "going by the optimizer's time; --parameters would give their size"
    return ByScenario(*(moved_bytes / passes for passes in scale_out.OPTIMIZER_PASSES)), source


def scaled_out(base: Baseline, target: Target, kernel_factor: float) -> tuple[ByScenario, ByScenario, list[str]]:
    """`added_share` and `least_share` of a `Rescale`, and what they assume."""
    run, loader, added, least = base.run, base.run.loader_limits, NONE_WON, NONE_WON
    if not target.gpus or target.gpus == base.ranks:
        return added, least, []
    ring = scale_out.ring_of(target.gpu or base.gpu, target.gpus, base.ranks)
    notes = [
        f"It assumes {ring.in_words}."
        if run.program.trains
        else "It assumes replicas of today's job that share no work, and enough of it for all."
    ]
    if run.program.trains and not base.axis_share(*GRADIENT_AXES) and target.gpus > 1:
        (size, source), window = _gradient_bytes(base), run.window
        if not (compute_ns := window.per_step(window.time_ns(Cause.COMPUTE))):
            raise Declined("the window is not made of one loop's steps; give --window")
        backward_ns = (window.per_step(base.pass_ns(Pass.BACKWARD)) or 0) * kernel_factor
        added = scale_out.exposed_ns(ring, size, backward_ns).times(1 / compute_ns)
        sizes = " to ".join(map(units.size, sorted({min(size), max(size)})))
        notes.append(f"Each step's gradients are {sizes}, {source}.")
    sharing = min(target.gpus, MACHINE_GPUS) / min(base.ranks, MACHINE_GPUS)
    if loader.load and loader.cpus and base.sees_loader:
        share = loader.load / loader.cpus * sharing * target.batch
        least = ByScenario(*(share / speed if share / speed > 1 else 0 for speed in BUSY_SPEED))
        used = f"{units.figure(loader.load)} of {loader.cpus} CPUs"
        notes.append(f"The GPUs of a machine share its CPUs, and the traced processes now keep {used} busy.")
    elif loader.stall_share >= MIN_ACTION_SHARE:
        notes.append("Each GPU is given a loader as fast as today's. If they share its disk or cores, less is gained.")
    return added, least, notes
