"""The verdict, for the window and for each phase."""

from collections import Counter
from collections.abc import Mapping

from nsys_diagnose.analysis.compute.groups import KernelGroup
from nsys_diagnose.analysis.compute.kernels import Kernels
from nsys_diagnose.analysis.compute.roofline import bound
from nsys_diagnose.analysis.structure.choice import ranges_called
from nsys_diagnose.analysis.structure.phases import PhaseSpans
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.analysis.timeline.lost_records import LostRecords
from nsys_diagnose.core import units
from nsys_diagnose.findings.names import ProgramNames
from nsys_diagnose.model.causes import CAUSES, Cause
from nsys_diagnose.model.profile import BOUND_LABELS
from nsys_diagnose.model.redaction import Names
from nsys_diagnose.model.result import Phase, Verdict
from nsys_diagnose.model.selection import Selection

GPU_BOUND, INCONCLUSIVE, NO_GPU_ACTIVITY = "gpu_bound", "inconclusive", "no_gpu_activity"
MINOR_SHARE = 0.1  # a cause below this does not define a run whose GPU mostly computes
BOUND_COMPUTE_SHARE = 0.75  # with less, many small causes together explain the run


def bottleneck_of(ledger_ns: Mapping[Cause, int]) -> str:
    total_ns = sum(ledger_ns.values())
    largest = max((cause for cause in Cause if cause != Cause.COMPUTE), key=lambda cause: ledger_ns[cause])
    if not total_ns:
        return INCONCLUSIVE
    if ledger_ns[largest] < MINOR_SHARE * total_ns and ledger_ns[Cause.COMPUTE] >= BOUND_COMPUTE_SHARE * total_ns:
        return GPU_BOUND
    return INCONCLUSIVE if largest in (Cause.UNEXPLAINED, Cause.PROFILER) else largest.value


def _counters_only(groups: list[KernelGroup]) -> str:
    times_ns: Counter[str] = Counter()
    for group in groups:
        if group.profile and (limit := bound(group.profile)):
            times_ns[limit.by] += round(group.profiled_ns)
    all_ns = sum(round(group.profiled_ns) for group in groups)
    no_trace = "With no trace, idle time cannot be judged."
    if not all_ns or not +times_ns:
        return f"These counters do not show what bounds the kernels. {no_trace}"
    by = max(sorted(times_ns), key=times_ns.__getitem__)
    share = units.percent(min(times_ns[by] / all_ns, 1))
    return f"{share} of the profiled kernel time is bound by {BOUND_LABELS[by]}. {no_trace}"


def _judgement(window: Window, lost: LostRecords, kernels: Kernels) -> tuple[str, str]:
    if lost.too_many:
        share = units.percent(lost.share)
        return INCONCLUSIVE, f"This trace cannot tell: the GPU records of {share} of the launches are missing."
    if not window.gpus and (groups := kernels.groups):
        return INCONCLUSIVE, _counters_only(groups)
    if not window.gpus and lost.launch_count:
        return INCONCLUSIVE, "This trace cannot tell: the program launched work, but none of it was recorded on a GPU."
    if not window.gpus:
        return NO_GPU_ACTIVITY, "The program launched no GPU work during this capture."
    bottleneck = bottleneck_of({cause: window.time_ns(cause) for cause in Cause})
    subject = "The GPU" if len(window.gpus) == 1 else "The average GPU"
    compute = units.percent(window.share(Cause.COMPUTE))
    if bottleneck == GPU_BOUND and (faulting := window.faulting_ns() / window.total_ns) >= MINOR_SHARE:
        return (
            bottleneck,
            f"{subject} runs kernels {compute} of the time, but {units.percent(faulting)} is spent in page faults.",
        )
    if bottleneck == GPU_BOUND:
        return (
            bottleneck,
            f"{subject} computes {compute} of the time: to go faster, the kernels must do less or run faster.",
        )
    if bottleneck == INCONCLUSIVE:
        cause = max((Cause.UNEXPLAINED, Cause.PROFILER), key=window.time_ns)
        share = units.percent(window.share(cause))
        return bottleneck, f"This trace cannot tell: the largest loss, {share} of the time, is {cause.label}."
    cause = CAUSES[bottleneck]
    return (
        bottleneck,
        f"{subject} {cause.phrase} {units.percent(window.share(cause))} of the time, and computes {compute}.",
    )


def _window_text(window: Window, timeline: Timeline, selection: Selection) -> str:
    if not window.gpus:
        return "none"
    gpu = window.leader or window.gpus[0]
    length = units.duration(gpu.span.length_ns)
    if selection.kind == "auto" and window.leader:
        whole = units.duration(gpu.timeline.extent.length_ns)
        steps = units.count(gpu.step_count, "step" if gpu.loop and gpu.loop.source == "nvtx" else "inferred step")
        return f"{'steady state' if gpu.step_count > 1 else 'after warm-up'}: {steps}, {length} of the GPU's {whole}"
    if selection.kind in ("auto", "full"):
        return f"first GPU operation to last, {length}" + (" (no loop was found)" if selection.kind == "auto" else "")
    chosen = "as chosen"
    if (
        selection.range_name
        and (count := ranges_called(timeline.host.ranges, selection.range_name, "window").height) > 1
    ):
        chosen = f"the first of {count:,} ranges to the last, with all between (Phases has the ranges alone)"
    return f"{units.timestamp(gpu.span.start_ns)} to {units.timestamp(gpu.span.end_ns)}, {chosen}"


def verdict(window: Window, timeline: Timeline, lost: LostRecords, kernels: Kernels, selection: Selection) -> Verdict:
    bottleneck, summary = _judgement(window, lost, kernels)
    return Verdict(
        bottleneck=bottleneck,
        summary=summary,
        window=_window_text(window, timeline, selection),
        compute_share=round(window.share(Cause.COMPUTE), 4),
        idle_share=round(window.idle_share, 4),
    )


def _phase_name(phase: PhaseSpans, names: Names) -> str:
    if phase.label is not None:
        return names.range(phase.label)
    if phase.number is None:
        return "everything else"
    kind = f"other work {phase.number}" if phase.number else "main loop"
    return f"{kind} ({units.count(phase.kernels_per_step, 'kernel')} a step)"


def phases(window: Window, lost: LostRecords, names: ProgramNames) -> tuple[Phase, ...]:
    rows = []
    for gpu in [window.leader] if window.leader else window.gpus[:1]:
        for phase in gpu.phases:
            ledger_ns = dict.fromkeys(Cause, 0)
            for reason, spans in gpu.ledger.pieces.items():
                ledger_ns[reason.cause] += int(spans.covered_between(phase.spans.start_ns, phase.spans.end_ns).sum())
            rows.append(
                Phase(
                    name=_phase_name(phase, names),
                    bottleneck=INCONCLUSIVE if lost.too_many else bottleneck_of(ledger_ns),
                    start_ns=int(phase.spans.start_ns[0]),
                    total_ns=phase.spans.total_ns,
                    step_count=phase.step_count,
                    ledger_ns={cause.value: time_ns for cause, time_ns in ledger_ns.items()},
                )
            )
    return tuple(rows)
