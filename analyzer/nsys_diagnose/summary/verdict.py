"""The verdict, for the window and for each phase."""

from collections import Counter
from collections.abc import Mapping

from nsys_diagnose import units
from nsys_diagnose.causes import LABELS, Cause
from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.kernels.roofline import bound
from nsys_diagnose.result import Phase, Verdict
from nsys_diagnose.rules.unified_memory import faulting_ns
from nsys_diagnose.selection import Selection
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.windows import ranges_called

GPU_BOUND, INCONCLUSIVE, NO_GPU_ACTIVITY = "gpu_bound", "inconclusive", "no_gpu_activity"
MINOR_SHARE = 0.1  # a cause below this does not define a run whose GPU mostly computes
BOUND_COMPUTE_SHARE = 0.75  # with less, many small causes together are the story

_PHRASES = {
    Cause.DATA_STALL: "waits for input data",
    Cause.LAUNCH_OVERHEAD: "waits between short kernels",
    Cause.SYNC: "idles after blocking calls",
    Cause.H2D_TRANSFER: "waits for uploads",
    Cause.D2H_TRANSFER: "waits for downloads",
    Cause.COMMUNICATION: "waits for communication",
    Cause.HOST_CODE: "waits for host code",
    Cause.ALLOCATION: "waits for allocations",
    Cause.INITIALIZATION: "waits for set-up",
    Cause.UNIFIED_MEMORY: "waits for page migrations",
    Cause.DEVICE_MEMORY: "copies or clears its own memory",
    Cause.DEVICE_WAIT: "holds queued work without running it",
}


def bottleneck_of(ledger_ns: Mapping[Cause, int]) -> str:
    total_ns = sum(ledger_ns.values())
    largest = max((cause for cause in Cause if cause != Cause.COMPUTE), key=lambda cause: ledger_ns[cause])
    if not total_ns:
        return INCONCLUSIVE
    if ledger_ns[largest] < MINOR_SHARE * total_ns and ledger_ns[Cause.COMPUTE] >= BOUND_COMPUTE_SHARE * total_ns:
        return GPU_BOUND
    return INCONCLUSIVE if largest in (Cause.UNEXPLAINED, Cause.PROFILER) else largest.value


def _counters_only(groups: list[Group]) -> str:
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
    return f"{share} of the profiled kernel time is bound by {LABELS[by]}. {no_trace}"


def _judgement(study: Study) -> tuple[str, str]:
    if study.too_much_lost:
        lost = units.percent(study.lost_share)
        return INCONCLUSIVE, f"This trace cannot tell: the GPU records of {lost} of the launches are missing."
    if not study.scopes and (groups := study.kernels.groups):
        return INCONCLUSIVE, _counters_only(groups)
    if not study.scopes and study.launch_count:
        return INCONCLUSIVE, "This trace cannot tell: the program launched work, but none of it was recorded on a GPU."
    if not study.scopes:
        return NO_GPU_ACTIVITY, "The program launched no GPU work during this capture."
    bottleneck = bottleneck_of({cause: study.time_ns(cause) for cause in Cause})
    subject = "The GPU" if len(study.scopes) == 1 else "The average GPU"
    compute = units.percent(study.share(Cause.COMPUTE))
    if bottleneck == GPU_BOUND and (faulting := faulting_ns(study) / study.window_ns) >= MINOR_SHARE:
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
        cause = max((Cause.UNEXPLAINED, Cause.PROFILER), key=study.time_ns)
        share = units.percent(study.share(cause))
        return bottleneck, f"This trace cannot tell: the largest loss, {share} of the time, is {LABELS[cause]}."
    cause = Cause(bottleneck)
    return (
        bottleneck,
        f"{subject} {_PHRASES[cause]} {units.percent(study.share(cause))} of the time, and computes {compute}.",
    )


def _window_text(study: Study, selection: Selection) -> str:
    if not study.scopes:
        return "none"
    scope = study.leader or study.scopes[0]
    length = units.duration(scope.window.length_ns)
    if selection.kind == "auto" and study.leader:
        whole = units.duration(scope.timeline.extent.length_ns)
        steps = units.count(scope.step_count, "step" if scope.loop and scope.loop.source == "nvtx" else "inferred step")
        return f"{'steady state' if scope.step_count > 1 else 'after warm-up'}: {steps}, {length} of the GPU's {whole}"
    if selection.kind in ("auto", "full"):
        return f"first GPU operation to last, {length}" + (" (no loop was found)" if selection.kind == "auto" else "")
    chosen = "as chosen"
    if selection.range_name and (count := ranges_called(study.trace.ranges, selection.range_name, "window").height) > 1:
        chosen = f"the first of {count:,} ranges to the last, with all between (Phases has the ranges alone)"
    return f"{units.timestamp(scope.window.start_ns)} to {units.timestamp(scope.window.end_ns)}, {chosen}"


def verdict(study: Study, selection: Selection) -> Verdict:
    bottleneck, summary = _judgement(study)
    return Verdict(
        bottleneck=bottleneck,
        summary=summary,
        window=_window_text(study, selection),
        compute_share=round(study.share(Cause.COMPUTE), 4),
        idle_share=round(study.idle_share, 4),
    )


def phases(study: Study) -> tuple[Phase, ...]:
    found = []
    for scope in [study.leader] if study.leader else study.scopes[:1]:
        for phase in scope.phases:
            ledger_ns = dict.fromkeys(Cause, 0)
            for reason, spans in scope.timeline.ledger.pieces.items():
                ledger_ns[reason.cause] += int(spans.covered_between(phase.spans.start_ns, phase.spans.end_ns).sum())
            found.append(
                Phase(
                    name=study.names.range(phase.name) if phase.from_nvtx else phase.name,
                    bottleneck=INCONCLUSIVE if study.too_much_lost else bottleneck_of(ledger_ns),
                    start_ns=int(phase.spans.start_ns[0]),
                    total_ns=phase.spans.total_ns,
                    step_count=phase.step_count,
                    ledger_ns={cause.value: time_ns for cause, time_ns in ledger_ns.items()},
                )
            )
    return tuple(found)
