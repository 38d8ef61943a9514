"""The verdict on the window."""

from typing import Protocol

import numpy as np

from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.mappings import grouped, largest, sums
from nsys_diagnose.core.once import once
from nsys_diagnose.core.text import sentence_case
from nsys_diagnose.findings.hot_frames import HotFrames
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_FINDING_SHARE, START_UP_CAUSES, Detection
from nsys_diagnose.model.causes import CAUSES, Cause, Reason
from nsys_diagnose.model.fixes import WORTHWHILE, Fix
from nsys_diagnose.model.ledger import GPU_BOUND, INCONCLUSIVE, MINOR_SHARE, NO_GPU_ACTIVITY, bottleneck_of
from nsys_diagnose.model.options import Selection
from nsys_diagnose.model.profile import BOUND_LABELS
from nsys_diagnose.model.result import Straggler, Verdict
from nsys_diagnose.model.trace import COMPUTE_KINDS, OpKind
from nsys_diagnose.program.window import GpuWindow, Window
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.roofline import bound
from nsys_diagnose.topics.operators.operators import Operators
from nsys_diagnose.topics.verdict.places import stretch_name
from nsys_diagnose.topics.verdict.pricing import GainNeeds
from nsys_diagnose.topics.verdict.ranking import Gains
from nsys_diagnose.topics.verdict.window_text import window_text

UPLOADS_PER_KERNEL = 100  # no program works like that
MAX_OTHERS_SHARE = 0.75  # of a straggler's loss; if the others lose more, the problem is the whole job's
MIN_AFTERWARDS_NS = units.SECOND  # a process can take half of this just to exit
MOSTLY_COMPUTE_SHARE = 2 / 3  # removing all else would then gain 1.5 times at most


class VerdictNeeds(GainNeeds, Protocol):
    selection: Selection
    fixes: tuple[Fix, ...]
    gains: Gains
    hot_frames: HotFrames
    operators: Operators
    straggler: Straggler | None


def _counters_only(groups: list[KernelGroup]) -> str:
    limits = ((group, bound(group.profile)) for group in groups if group.profile)
    times_ns = sums((limit.by, round(group.profiled_ns)) for group, limit in limits if limit)
    all_ns = sum(round(group.profiled_ns) for group in groups)
    no_trace = "With no trace, idle time cannot be judged."
    if not any(times_ns.values()):
        return f"These counters do not show what bounds the kernels. {no_trace}"
    [(by, time_ns)] = largest(times_ns, 1)
    if (untold_ns := all_ns - sum(times_ns.values())) > time_ns:
        untold = units.percent(untold_ns / all_ns)
        return f"These counters do not show what bounds {untold} of the profiled kernel time. {no_trace}"
    share = units.percent(min(time_ns / all_ns, 1))
    return f"{share} of the profiled kernel time is bound by {BOUND_LABELS[by]}. {no_trace}"


@once
def limit_of(run: VerdictNeeds) -> str:
    """The largest loss, unless the first fix is for something nearly as large that holds the run up more."""
    window, path = run.window, run.critical_path.by_cause
    largest_loss = bottleneck_of({cause: window.time_ns(cause) for cause in Cause})
    first = next((CAUSES[own.cause] for own in run.gains.findings[:1] if own.worth_fixing), None)
    if first is None or largest_loss not in CAUSES or largest_loss == Cause.WAITING_FOR_REQUESTS:
        return largest_loss
    if first == Cause.COMPUTE:
        return GPU_BOUND if window.share(Cause.COMPUTE) >= MOSTLY_COMPUTE_SHARE else largest_loss
    loss = CAUSES[largest_loss]
    # Waiting is charged to what is waited for, however small that is in the ledger.
    waits = any(own.cause == loss and own.gain_counted_under == run.gains.findings[0].id for own in run.gains.findings)
    is_comparable = waits or window.share(first) >= MAJORITY_SHARE * window.share(loss)
    return first.value if is_comparable and path.get(first, 0) > path.get(loss, 0) else largest_loss


def _only_loads(window: Window) -> bool:
    if window.leader:
        return False
    uploads = window.ops(OpKind.H2D).height
    return uploads >= UPLOADS_PER_KERNEL and uploads >= UPLOADS_PER_KERNEL * window.ops(*COMPUTE_KINDS).height


def _bottleneck_and_summary(run: VerdictNeeds) -> tuple[str, str]:
    window, lost = run.window, run.lost
    if lost.lacks_graph_nodes:
        unrecorded = "the GPU was probably running kernels of CUDA graphs that were not recorded"
        share = units.percent(lost.graph_node_share)
        return INCONCLUSIVE, f"This trace cannot tell: for {share} of the time, {unrecorded}."
    if lost.events:
        dropped = f"Nsight Systems dropped {units.percent(lost.share)} of the CUDA events"
        return INCONCLUSIVE, f"This trace cannot tell: {dropped}{', and all GPU work' * (not window.gpus)}."
    if lost.too_many:
        share = units.percent(lost.share)
        return INCONCLUSIVE, f"This trace cannot tell: the GPU records of {share} of the launches are missing."
    if not window.gpus and (groups := run.kernels.groups):
        return INCONCLUSIVE, _counters_only(groups)
    if not window.gpus and lost.launch_count:
        return INCONCLUSIVE, "This trace cannot tell: the program launched work, but none of it was recorded on a GPU."
    if not window.gpus and run.timeline.host.calls.is_empty():
        return NO_GPU_ACTIVITY, "This trace holds no CUDA events: CUDA was either not traced or not used."
    if not window.gpus:
        return NO_GPU_ACTIVITY, "The program launched no GPU work during this capture."
    bottleneck = limit_of(run)
    summary = _summary(run, bottleneck, any(step.added < WORTHWHILE for step in run.gains.plan[:1]))
    if window.is_cold:
        cold = "This capture holds only set-up and one cold pass, which says little about a warm run."
        continued = summary if summary.startswith("GPU") else summary[0].lower() + summary[1:]
        start_up = bottleneck in START_UP_CAUSES
        return INCONCLUSIVE if start_up else bottleneck, f"{cold} In that pass, {continued}"
    if _only_loads(window):
        summary += (
            " It makes many uploads and hardly any launches, so the capture may hold only the loading of a model."
        )
    if bottleneck == Cause.INITIALIZATION and not window.recurs(Cause.INITIALIZATION):
        share = units.percent(window.share(Cause.INITIALIZATION))
        return INCONCLUSIVE, f"This window shows start-up more than work: {share} of it goes to loading and set-up."
    return bottleneck, summary


def _working_ledger(window: Window) -> dict[Cause, int]:
    return {cause: window.time_ns(cause) for cause in Cause} | {Cause.WAITING_FOR_REQUESTS: 0}


def _while_working(window: Window) -> str:
    bottleneck, working_ns = bottleneck_of(_working_ledger(window)), max(window.working_ns, 1)
    compute = f"computes {units.percent(window.time_ns(Cause.COMPUTE) / working_ns)}"
    if bottleneck not in CAUSES:
        return f"it {compute} of the time"
    cause = CAUSES[bottleneck]
    return f"it {cause.phrase} {units.percent(window.time_ns(cause) / working_ns)} of the time, and {compute} of it"


def _kernels_limit(run: VerdictNeeds) -> str:
    """What bounds the kernels, where the trace shows that for most of their time."""
    if any(own.id == "memory-bound-decode" and own.share > MAJORITY_SHARE for own in run.gains.findings):
        return ", bound by memory bandwidth as it reads the weights for each token"
    profiled = [(own.total_ns, found.by) for own in run.kernels.groups if own.profile and (found := bound(own.profile))]
    shaped = [(own.total_ns, own.bound) for own in run.operators.groups if (own.roof_share or 0) > MAJORITY_SHARE]
    by_bound = sums((str(by), time_ns) for time_ns, by in profiled or shaped)
    for limit, words in (("compute", "arithmetic"), ("dram", "memory bandwidth")):
        if by_bound.get(limit, 0) > MAJORITY_SHARE * run.kernels.all_ns:
            return f", mostly in kernels that are bound by {words}"
    is_all = run.window.share(Cause.COMPUTE) >= 1 - MINOR_SHARE
    return ": to go much faster, the kernels must do less or run faster" * is_all


def _alone_with(run: VerdictNeeds, cause: Cause) -> GpuWindow | None:
    """The straggler, if this makes it late and the other GPUs have far less of it."""
    if not (run.straggler and run.straggler.cause == cause != Cause.COMMUNICATION):
        return None
    late = next(gpu for gpu in run.window.gpus if gpu.device.key == run.straggler.device)
    others = Window([gpu for gpu in run.window.gpus if gpu is not late])
    return late if others.share(cause) < MAX_OTHERS_SHARE * Window([late]).share(cause) else None


def _summary(run: VerdictNeeds, bottleneck: str, is_masked: bool) -> str:
    window = run.window
    subject = "The GPU" if len(window.gpus) == 1 else "The average GPU"
    compute = units.percent(window.share(Cause.COMPUTE))
    if bottleneck == GPU_BOUND and (faulting := window.faulting_ns() / window.total_ns) >= MINOR_SHARE:
        faults = f"{units.percent(faulting)} of the time is spent in page faults"
        first_ns = window.faulting_ns(Spans.of(*window.leader.edges_ns[:2, None])) if window.leader else 0
        early = ", mostly in the first timed step" * (first_ns > MAJORITY_SHARE * window.faulting_ns())
        return f"{subject} runs kernels {compute} of the time, but {faults}{early}."
    loss = bottleneck_of({cause: window.time_ns(cause) for cause in Cause})
    if bottleneck == GPU_BOUND and loss in CAUSES:
        besides = f"It also {CAUSES[loss].phrase} {units.percent(window.share(CAUSES[loss]))} of it."
        if is_masked:
            return f"{subject} computes {compute} of the time. {besides} Each of the two hides the other, so fix both."
        return f"{subject} computes {compute} of the time, so the kernels have most to give. {besides}"
    first = next(iter(run.gains.findings), None)
    if bottleneck == GPU_BOUND and first and first.cause != Cause.COMPUTE and first.share >= MINOR_SHARE:
        lost = units.percent(first.share)
        return f"{subject} computes {compute} of the time. The first fix is for a loss of {lost}."
    if bottleneck == GPU_BOUND:
        return f"{subject} computes {compute} of the time{_kernels_limit(run)}."
    cause = CAUSES.get(bottleneck) or max((Cause.UNEXPLAINED, Cause.PROFILER), key=window.time_ns)
    share = units.percent(window.share(cause))
    if bottleneck == INCONCLUSIVE:
        return f"This trace cannot tell: the largest loss, {share} of the time, is {cause.label}."
    if cause == Cause.WAITING_FOR_REQUESTS:
        return f"{subject} {cause.phrase} {share} of the time. While it has one, {_while_working(window)}."
    if late := _alone_with(run, cause):
        name, own_share = late.device.label, units.percent(Window([late]).share(cause))
        holds_up = f"{sentence_case(name)} {cause.phrase} {own_share} of the time, and the others wait for it."
        return f"{holds_up} {subject} computes {compute} of the time."
    summary = f"{subject} {cause.phrase} {share} of the time, and computes {compute} of it."
    if window.faulting_ns() > MAJORITY_SHARE * window.time_ns(Cause.COMPUTE):
        summary += " Most of the kernels' time is page faults."
    if loss in CAUSES and loss != cause:
        larger = f"It {CAUSES[loss].phrase} for longer ({units.percent(window.share(CAUSES[loss]))})"
        return f"{summary} {larger}, but less of that is on the critical path."
    return summary


def _behind(window: Window, cause: Cause, detections: list[Detection]) -> str:
    """What the trace shows behind the cause, as a sentence that follows the summary."""
    for detection in detections:
        if detection.explains.get(cause, 0) > MAJORITY_SHARE * window.time_ns(cause):
            return f" Most of {'their' if cause == Cause.COMPUTE else 'the lost'} time is {detection.explanation}."
        if detection.cause == cause and (reading := detection.recommendation.other_reading):
            return f" {reading}"
    if cause == Cause.HOST_CODE and window.time_ns(Reason.HOST_PAGING) > MAJORITY_SHARE * window.time_ns(cause):
        return " Most of the lost time comes after the last launch."
    return ""


def _where(window: Window, cause: Cause) -> str:
    """Where most of the cause is, if that is not the main loop."""
    by_name = grouped((stretch_name(window, own), own.window) for own in window.stretches)
    for name, parts in by_name.items():
        is_most = sum(part.time_ns(cause) for part in parts) > MAJORITY_SHARE * window.time_ns(cause)
        if is_most and not any(
            part.leader and window.leader and part.leader.loop is window.leader.loop for part in parts
        ):
            return f" That loss is mostly in {name}."
    return ""


def _afterwards(run: VerdictNeeds) -> str:
    """Host work after the last GPU operation is outside every window, and can dwarf it."""
    gpus, threads = run.timeline.gpus, run.timeline.threads.group_leaders
    if not gpus or run.selection.kind != "auto" or (samples := run.timeline.cpu_samples).is_empty():
        return ""
    first_ns, done_ns = min(gpu.extent.start_ns for gpu in gpus), max(gpu.extent.end_ns for gpu in gpus)
    last_ns = int(column(samples, "start_ns")[np.isin(column(samples, "thread"), list(threads))].max(initial=done_ns))
    if last_ns - done_ns < max(done_ns - first_ns, MIN_AFTERWARDS_NS):
        return ""
    hot = run.hot_frames.during((thread, Spans.of([done_ns], [last_ns])) for thread in threads)
    where = f", sampled mostly in {hot[0].function}" if hot and hot[0].share > MAJORITY_SHARE else ""
    rest = units.duration(last_ns - done_ns)
    return f" That leaves out the {rest} for which the host runs on after the last GPU operation{where}."


def _paging_before(window: Window) -> str:
    """Paging that ends with the warm-up is in no finding, and can take longer than all that follows."""
    if not window.gpus or window.gpus[0].chosen:
        return ""
    gpu = window.leader or window.gpus[0]
    time_ns = gpu.timeline.faults.time_in(Span(gpu.timeline.extent.start_ns, gpu.span.start_ns))
    paging = f" Before the window, page faults on managed memory take {units.duration(time_ns)}."
    return paging * (time_ns > MAJORITY_SHARE * gpu.parts.total_ns)


def verdict_on(run: VerdictNeeds) -> Verdict:
    window = run.window
    bottleneck, summary = _bottleneck_and_summary(run)
    if cause := Cause.COMPUTE if bottleneck == GPU_BOUND else CAUSES.get(bottleneck):
        summary += _behind(window, cause, run.detections)
    summary += _where(window, CAUSES[bottleneck]) if bottleneck in CAUSES else ""
    summary += _paging_before(window) + _afterwards(run)
    serves = window.share(Cause.WAITING_FOR_REQUESTS) >= MIN_FINDING_SHARE and not run.lost.too_many
    return Verdict(
        bottleneck=bottleneck,
        summary=summary,
        window=window_text(window, run.selection, run.timeline),
        compute_share=round(window.share(Cause.COMPUTE), 4),
        idle_share=round(window.idle_share, 4),
        duty_cycle=round(window.working_ns / window.total_ns, 4) if serves else None,
        working_bottleneck=bottleneck_of(_working_ledger(window)) if serves else None,
    )
