"""When a projection is declined, and what the reader must know of one that is made."""

from nsys_diagnose.catalogue.families import MATRIX_FAMILIES
from nsys_diagnose.catalogue.meanings import ONE_GENERATION_KERNEL, is_library
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE
from nsys_diagnose.hardware.gpus import host_link
from nsys_diagnose.hardware.lookup import short_name
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.ledger import MINOR_SHARE
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.topics.kernels.traits import group_precision
from nsys_diagnose.topics.loading.advice import waits_for_video
from nsys_diagnose.topics.memory.pressure import failure_count
from nsys_diagnose.topics.projections import limits
from nsys_diagnose.topics.projections.baseline import GRADIENT_AXES, Baseline
from nsys_diagnose.topics.projections.kernel_times import onto_tensor_cores
from nsys_diagnose.topics.projections.move import BITS, Declined, Target, usable

MIN_NOTED_SHARE = 0.05  # of the time, for a missing precision or another link to be worth a note
NEEDS_REWRITING = "Kernels' names show instructions that not every GPU has, so they may need rewriting."
ONTO_TENSOR_CORES = "It assumes that the library moves the larger problems to tensor cores, which these do not use."
_LARGER_PREFILLS = (
    "Most of the time is prefill, which gains only if the engine's limit on a step's tokens rises as much."
)


def check(base: Baseline, target: Target) -> None:
    """Raises `Declined`."""
    run = base.run
    if run.replay is None or run.lost.too_many or not run.replay.trusted:
        raise Declined("the replay does not explain this trace's timing well enough")
    if not base.groups:
        raise Declined("the window has no kernels")
    for gpu in (target.gpu, *(own.device for own in run.window.gpus)) if target.gpu else ():
        if not usable(gpu, "fp32"):
            name = f"the {short_name(gpu.name)}" if gpu.name else "this GPU"
            raise Declined(f"the peaks or the bandwidth of {name} are not known")
    if target.gpu and waits_for_video(run.window, run.timeline):
        raise Declined("the time goes to a video decoder, and GPUs differ in their decoding engines")
    if target.batch > 1 and not target.gpu and any(failure_count(run.timeline, gpu) for gpu in run.window.gpus):
        raise Declined("allocations already fail at today's batch")
    if target.batch > 1 and run.window.generator and run.kernels.opaque_graph_ns > MAJORITY_SHARE * run.kernels.all_ns:
        raise Declined("the kernels of the CUDA graphs were not recorded, so the weights' share of a step is not known")
    if (target.batch > 1 or target.gpus) and run.window.share(Reason.PREEMPTED) >= MINOR_SHARE:
        raise Declined("the job is short of CPUs, and the trace does not show how its other threads' work would grow")
    if run.pace and (target.batch != 1 or target.gpus):
        raise Declined("the loop waits for its input, which sets its throughput")
    if target.gpus and not base.has_batch:
        raise Declined("the trace shows neither training nor inference, so how the work would divide is not known")
    if target.gpus and run.axes and base.ranks == 1:
        raise Declined("this is one rank of a job whose size the trace does not give; diagnose all ranks together")
    if target.gpus and not base.sees_loader and run.loader_limits.stall_share > MAJORITY_SHARE:
        raise Declined("the loader is the limit, and the trace does not show how much of the machine it takes")
    sizes = [own.size or base.ranks for own in run.axes if own.kind not in GRADIENT_AXES]
    if target.gpus and sizes and target.gpus % min(max(sizes), base.ranks):
        raise Declined(f"one copy of the model takes {max(sizes)} GPUs; give a multiple of that")


def notes_on(base: Baseline, target: Target) -> list[str]:
    run, notes = base.run, list[str]()
    if target.gpu:
        all_ns = sum(own.total_ns for own in base.groups)
        matrix = [own for own in base.groups if own.family in MATRIX_FAMILIES]
        times = grouped((group_precision(own) or base.role(own).precision, own.total_ns) for own in matrix)
        used = {name for name, own in times.items() if name in BITS and sum(own) >= MIN_NOTED_SHARE * all_ns}
        notes += limits.missing_precisions(target.gpu, used)
        links = {host_link(own.name) for own in (base.gpu, target.gpu)}
        if len(links) > 1 and run.window.share(Cause.H2D_TRANSFER, Cause.D2H_TRANSFER) >= MIN_NOTED_SHARE:
            notes.append(
                "Copies keep today's rate. Its link to the host differs: --what-if h2d=N and d2h=N try others."
            )
        exchange_ns = sum(own.total_ns for own in run.axes)  # hidden now, it can show beside faster kernels
        if max(run.window.share(Cause.COMMUNICATION), exchange_ns / max(run.window.elapsed_ns, 1)) >= MIN_ACTION_SHARE:
            notes.append(
                "Collectives keep the rate that they have on this GPU."
                if base.by_link(target) == 1
                else "Collectives are taken to follow the rate of the link between such GPUs in one machine."
            )
        custom = (own for own in base.groups if not is_library(own.name))
        if sum(own.total_ns for own in custom if ONE_GENERATION_KERNEL.search(own.name)) >= MIN_ACTION_SHARE * all_ns:
            notes.append(NEEDS_REWRITING)
        if run.window.share(Reason.SWITCHED_OUT) >= MIN_ACTION_SHARE:
            notes.append("Unless the plan is made first, it assumes a GPU that is shared as this one is.")
        if run.capture.slowing_options:
            notes.append("Recording each operator slowed the host, which hides differences between GPUs.")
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
    moving = (own for own in base.groups if onto_tensor_cores(own, base.role(own), target).expected < 1)
    if target.batch > 1 and sum(own.total_ns for own in moving) >= MIN_ACTION_SHARE * run.kernels.all_ns:
        notes.append(ONTO_TENSOR_CORES)
    uploads = run.window.share(Cause.H2D_TRANSFER) * (OpKind.H2D not in base.parameter_copies)
    if target.batch != 1 and uploads >= MIN_ACTION_SHARE and not run.activity.has_loader:
        notes.append("It takes the uploads to grow with the batch. If they are weights, more is gained.")
    if target.batch != 1 and not base.has_batch:
        notes.append("It takes every kernel's work to grow with the batch.")
    return notes
