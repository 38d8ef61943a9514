"""The host does long work of its own while the GPU has nothing queued."""

from dataclasses import replace

import numpy as np

from nsys_diagnose import catalogue
from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.frames import filtered
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import largest
from nsys_diagnose.events.idle.host import SLOW_CALL_NS
from nsys_diagnose.events.launches import NO_THREAD
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import LISTED, breakdown, fact, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE, MIN_STATED_DOUBT, Recommendation
from nsys_diagnose.model.causes import BUSY_REASONS, Cause, Reason
from nsys_diagnose.model.fixes import FACTOR_RANGE, UNKNOWN_WON, WORTHWHILE, Fix, FixKind, HostTime, Shorten, halved
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import OsKind, Profiler
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.critical_path import CriticalPath
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.idle.host_signs import signs_in
from nsys_diagnose.topics.loading.advice import VIDEO
from nsys_diagnose.topics.serving.host_remedy import FASTER_HOST, host_remedy
from nsys_diagnose.topics.serving.host_time import SETTINGS, UNNAMED, host_time

MIN_PATH_SHARE = 0.05  # of the critical path; host code that copies or kernels run beside can still set the pace
ENOUGH_GPU_WORK = 0.5  # of the host work; with less than this to hide behind, overlap is not the remedy
EXAMINED_LAUNCHES, MIN_TURN_SHARE = 20_000, 0.01  # forward and backward threads take turns by whole passes
MIN_RARE_STEPS = 2  # between two long gaps; closer together, they are simply part of a step
_HALVED = halved(FixKind.HOST, HostTime.WORK)
_IF_HALVED = "this work takes half the time"
_OVERLAP = "Launch the next GPU work first and do this work while it runs, or move it to another thread or process."
_ON_A_THREAD = (
    "Move this work to another thread or process, with buffers of its own. The kernels alone are too short to hide it."
)
_SHORTEN = "Make this code faster, or run it on several threads: the GPU has too little work to hide it behind."
_ON_THE_PATH = "Make this code faster, or run it on several threads."
_PREFETCH = "prefetch them to the host with `cudaMemPrefetchAsync` before reading them"
_COPY_BACK = "copy them to the host with one `cudaMemcpy` before reading them"
_ONLY_A_CHECK = (
    "If this is a check that real runs leave out, it needs no fix: choose the part before it with `--window`."
)
_LESS_OUTPUT = "Write only what is needed, or on another thread. To leave the output out, end `--window` before it."
_BEFORE_UPLOADS = "The launching thread issued nothing until it uploaded data."
_SIDE_BY_SIDE = (
    "Several threads launch side by side. Each gap is placed on the one that launches next, and the trace does not "
    "show which of them sets the pace."
)
_OR_A_LOADER = "That work comes before an upload, and could be data loading."
_OR_THE_ENGINE = "The host is inside a video decoder, and may itself be waiting for the GPU's decoding engine."
_IF_A_LOADER = "If it is data loading, load the next batches in background workers meanwhile."
_BROADCAST = "Time in a broadcast is mostly spent waiting for the rank whose host is slowest."
_FIND_THE_GIL = "Capture again with `python-gil` in `--trace`."
_NAME_IT = "The trace does not say what this code is: {}."
_HOW_TO_NAME = {
    Profiler.NSYS: "wrap the suspects in NVTX ranges, or capture with CPU sampling",
    Profiler.PYTORCH: "wrap the suspects in `record_function`, or record with `with_stack=True`",
}


def _hidden(run: Needs) -> bool:
    """Whether most of the host work on the critical path leaves no GPU idle."""
    alone = (Window([gpu]) for gpu in run.window.gpus)
    idle = max((own.time_ns(Cause.HOST_CODE, Reason.AFTER_SYNC) / max(own.working_ns, 1) for own in alone), default=0)
    return idle < MAJORITY_SHARE * run.critical_path.own_work_share


def _sets_the_pace(run: Needs, cost: TimeCost) -> bool:
    """Whether it is on the critical path, and would be in the way if the copies beside it were gone."""
    on_path = run.window.leader and run.critical_path.own_work_share >= MIN_PATH_SHARE and _hidden(run)
    if not on_path or run.replay is None:
        return False
    no_copies = tuple(Fix(kind, factor=max(FACTOR_RANGE)) for kind in (FixKind.H2D, FixKind.D2H))  # their calls stay
    return run.replay.time_left(no_copies) >= WORTHWHILE * run.replay.time_left((*no_copies, _HALVED))


def _on_the_path(path: CriticalPath) -> Fact | None:
    share = path.own_work_share
    ranges = {label: part for (label, cause), part in path.by_range.items() if label and cause == Cause.HOST_CODE}
    listed = ", ".join(f"\u201c{names.range(label)}\u201d" for label, _ in largest(ranges, LISTED))
    value = f"{units.percent(share)} of its length{f', in {listed}' if listed else ''}"
    return fact("All host code on the critical path", value, share=share)


def _rare_gaps(window: Window, gaps: Spans) -> Fact | None:
    """A cost "a step" hides that it all comes in a few of them."""
    if window.leader is None or not len(gaps):
        return None
    long = gaps[gaps.length_ns >= MAJORITY_SHARE * gaps.length_ns.max()]
    loops = [own.segment.loop for own in window.stretches if own.segment.loop and long.time_in(own.segment.span)]
    step_count = sum(len(loop.edges_ns) - 1 for loop in loops) or window.leader.step_count
    every, mean_ns = step_count / len(long), long.total_ns / len(long)
    if every < MIN_RARE_STEPS or long.total_ns < MAJORITY_SHARE * gaps.total_ns:
        return None
    value = f"mostly {units.count(len(long), 'gap')} of about {units.duration(mean_ns)}, one in {every:.0f} steps"
    return fact("When", value, gap_count=len(long), mean_ns=mean_ns, steps_per_gap=every)


def _of_the_first_thread(run: Needs, cost: TimeCost) -> Fact | None:
    """Threads that launch side by side on one stream: a gap goes to whichever launches next, which may not matter."""
    gpu, threads = run.window.gpus[0], run.timeline.threads
    thread = column(gpu.ops.head(EXAMINED_LAUNCHES), "thread")
    leader = threads.leaders_of(thread)
    is_lone = (thread[:-2] == thread[2:]) & (thread[1:-1] != thread[2:])  # between two launches of another thread
    turns = is_lone & (leader[1:-1] == leader[2:]) & (leader[2:] != NO_THREAD)
    if np.count_nonzero(turns) < MIN_TURN_SHARE * len(thread) or not turns.any():
        return None
    gaps = cost.pieces(gpu, Reason.HOST_WORK)
    times_ns = threads.time_by_label(np.full(len(gaps), leader[2:][turns][0]), gaps)
    shown_ns = {names.range(label): time_ns for label, time_ns in times_ns.items()}
    return breakdown("Meanwhile the thread that launched first is in", shown_ns, gaps.total_ns, quote=True)


def _remedy(cost: TimeCost, work_ns: float, decodes_video: bool) -> tuple[str, tuple[str, ...], Fix, str]:
    """Title, actions, fix and assumption."""
    if decodes_video:
        return "Decode video in parallel", (VIDEO.more_workers, VIDEO.cheaper), _HALVED, "frames come twice as fast"
    if cost.time_ns(*BUSY_REASONS) < ENOUGH_GPU_WORK * work_ns:
        return "Shorten the host's work between launches", (_SHORTEN,), _HALVED, _IF_HALVED
    overlapped = Fix(FixKind.HOST, HostTime.OVERLAPPED_WORK)
    return (
        "Overlap the host's work with the GPU's",
        (_OVERLAP if cost.time_ns(Cause.COMPUTE) >= ENOUGH_GPU_WORK * work_ns else _ON_A_THREAD,),
        overlapped,
        "this work runs beside the GPU's, and beside any wait for it or for other ranks",
    )


def _for_slow_calls(run: Needs, cost: TimeCost, calls: Fact) -> Recommendation:
    name, evidence = next(iter(calls.shares)), run.evidence
    return Recommendation(
        title=f"{name}: call it less often",
        seen=f"The GPU waited for the host for {cost.in_words}, mostly inside CUDA calls such as {name}.",
        why="With nothing queued, the launching thread was inside a CUDA call that launches no work, and took long.",
        facts=(calls, evidence.by_range(cost, Reason.SLOW_CALL)),
        frames=run.hot_frames.during(evidence.idle_by_thread(cost, [Reason.SLOW_CALL])),
        actions=("Make the call once and keep its answer, or make it only every so many steps.",),
        confirm="Skip the call for one run, and compare the times.",
        fixes=(Shorten(cost.spans(Reason.SLOW_CALL)),),
        assumption="these calls go",
    )


def _for_engine(run: Needs, cost: TimeCost, proposed: Recommendation) -> Recommendation:
    """Its operator changes options, and not code."""
    setting = run.program.framework.setting
    times_ns = host_time(run.timeline, run.evidence.idle_by_thread(cost, [Reason.HOST_WORK]))
    doing = breakdown("The host was at", times_ns, cost.time_ns(Reason.HOST_WORK))
    main = [work for work, share in (doing.shares if doing else {}).items() if share >= MIN_ACTION_SHARE]
    actions = [setting(SETTINGS[work]) for work in main if work in SETTINGS]
    prefill_ns = sum(cost.within_ns(gpu, gpu.tokens.prefill) for gpu in run.window.gpus if gpu.tokens)
    in_prefill = prefill_ns > MAJORITY_SHARE * cost.total_ns
    return replace(
        proposed,
        title=f"Shorten the engine's host time between steps: {main[0]}"
        if main and main[0] != UNNAMED
        else "Shorten the engine's host time between steps",
        facts=(doing, *proposed.facts),
        actions=tuple(
            dict.fromkeys(
                (*actions, *[_BROADCAST] * ("broadcast" in main), FASTER_HOST, host_remedy(run, in_prefill)[1])
            )
        ),
        confirm="In a new trace, the gap before each step should be shorter.",
        fixes=(_HALVED,),
        assumption=_IF_HALVED,
        basis=Basis.ASSUMED,
    )


def _after_last_launch(run: Needs, cost: TimeCost, proposed: Recommendation) -> Recommendation:
    """The GPU only serves the host's page faults."""
    writes = Spans.merge(run.activity.os_time(thread, OsKind.WRITE) for thread in run.timeline.threads.group_leaders)
    writing_ns = sum((own & writes).total_ns for own in cost.spans(Reason.HOST_PAGING).values())
    writing = writing_ns / cost.time_ns(Reason.HOST_PAGING)
    fetch = _COPY_BACK if run.capture.platform.has_windows_driver else _PREFETCH
    proposed = replace(
        proposed,
        title="Speed up the host's reading of managed memory",
        seen=f"The GPU was idle for {cost.in_words}, mostly after the last launch.",
        why=(
            "The program went on reading managed memory, which the GPU only served. The trace does not show how "
            "much of that time is page faults, and how much the host's own work."
        ),
        actions=(
            f"Reduce the results on the GPU, and read only the outcome. Or {fetch}, which saves only the faults.",
            _ONLY_A_CHECK,
        ),
        confirm="Skip this code for one run, or capture with `--cuda-um-cpu-page-faults=true` to count the faults.",
        fixes=(),
        assumption=None,
    )
    if writing < MAJORITY_SHARE:
        return proposed
    return replace(
        proposed,
        title="Write less output, or write it in the background",
        why=f"The host spent {units.percent(writing)} of that time writing files, from managed memory.",
        facts=(fact("In file writes", units.duration(writing_ns), time_ns=writing_ns), *proposed.facts),
        actions=(_LESS_OUTPUT,),
    )


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    slow = filtered(run.timeline.host.calls, DURATION_NS >= SLOW_CALL_NS)
    slow_calls = run.evidence.by_event(cost, "CUDA calls", slow, Reason.SLOW_CALL)
    if slow_calls and cost.is_mostly(Reason.SLOW_CALL):
        return _for_slow_calls(run, cost, slow_calls)
    path, evidence = run.critical_path, run.evidence
    cost_ns, host = cost.time_ns(Cause.HOST_CODE), run.timeline.host
    ranges = evidence.by_range(cost, Reason.HOST_WORK)
    os_calls = evidence.by_event(cost, "OS calls", host.os_calls, Reason.HOST_WORK)
    frames = run.hot_frames.during(evidence.idle_by_thread(cost, [Reason.HOST_WORK]))
    # The critical path also has the work that the ledger charges to a sync before it.
    work_ns = max(cost_ns, path.own_work_share * run.window.working_ns)
    decoding = catalogue.named(host.ranges, "label", catalogue.VIDEO_DECODER_RANGE)
    decodes_video = evidence.share_in(cost, decoding, Reason.HOST_WORK) >= MAJORITY_SHARE
    title, actions, fix, assumption = _remedy(cost, work_ns, decodes_video)
    gaps = cost.worst_pieces(Reason.HOST_WORK)
    signs = signs_in(run, cost)
    main = next((sign for sign in signs[:1] if sign.share >= MAJORITY_SHARE), None)
    if main and main.shortens:
        fix, assumption = _HALVED, _IF_HALVED
    # Where a root cause has most of the host's work, that work is other code, and not this fix's to shorten.
    is_the_rest = cost.time_ns(Reason.HOST_WORK) < MAJORITY_SHARE * run.window.time_ns(Reason.HOST_WORK)
    proposed = Recommendation(
        title=main.title if main and not decodes_video else title,
        seen=f"The GPU waited for host code for {cost.in_words}.",
        why=(
            "The launching thread was inside a video decoder. It may be waiting for the GPU's decoding engine, whose "
            "work this trace does not show."
            if decodes_video
            else "The launching thread had issued nothing for longer than it needs to dispatch an operation."
        ),
        facts=(
            _rare_gaps(run.window, gaps),
            time_fact("Inside slow CUDA calls", run.window, cost.time_ns(Reason.SLOW_CALL), f": {slow_calls.value}")
            if slow_calls and cost.share(Reason.SLOW_CALL) >= MIN_ACTION_SHARE * cost.share(Cause.HOST_CODE)
            else None,
            evidence.gil_signs(cost, Reason.HOST_WORK),
            ranges,
            evidence.by_event(
                cost, "The decoder's calls, as far as they were recorded", decoding.filter("library"), Reason.HOST_WORK
            ),
            os_calls,
            _on_the_path(path) if work_ns > cost_ns / MAJORITY_SHARE else None,
        ),
        frames=frames,
        actions=(
            *[_NAME_IT.format(_HOW_TO_NAME[run.capture.profiler])] * (not (ranges or os_calls or frames)),
            *(sign.action for sign in signs),
            *(() if main and not decodes_video else actions),
        ),
        confirm="Skip or stub this code for one run, and compare the times.",
        fixes=(Shorten(cost.spans(), UNKNOWN_WON) if is_the_rest else fix,),
        other_reading=_OR_THE_ENGINE if decodes_video else None,
        assumption="half of this wait goes" if is_the_rest else assumption,
        basis=Basis.ASSUMED if fix.is_assumed or is_the_rest else Basis.PREDICTED,
    )
    if (gil := evidence.gil_signs(cost, Reason.HOST_WORK)) and gil.numbers["share"] > MAJORITY_SHARE:
        return replace(
            proposed,
            title="Find out whether the launching thread waits for the GIL",
            why="The launching thread was off its CPU for most of this time, so it has little work there to shorten.",
            confidence="inferred",
            actions=(_FIND_THE_GIL,),
            confirm="The new report should name the thread that holds it.",
            fixes=(Shorten(cost.spans(), UNKNOWN_WON),),
            assumption="these waits go",
            basis=Basis.BOUNDED,
        )
    if run.program.framework.serves_tokens:
        return _for_engine(run, cost, proposed)
    if cost.time_ns(Reason.HOST_PAGING) > cost.time_ns(Reason.HOST_WORK):
        return _after_last_launch(run, cost, proposed)
    if _hidden(run):
        return replace(
            proposed,
            title="Shorten the host work on the critical path",
            seen=f"Host code is {units.percent(path.own_work_share)} of the critical path.",
            why="For most of it the GPU has other work, but later launches wait for it.",
            facts=(_on_the_path(path),),
            actions=(_ON_THE_PATH,),
            fixes=(_HALVED,),
            assumption=_IF_HALVED,
            basis=Basis.ASSUMED,
        )
    if first := _of_the_first_thread(run, cost):
        why, facts = f"{proposed.why} {_SIDE_BY_SIDE}", (first, *proposed.facts)
        return replace(proposed, confidence="inferred", why=why, facts=facts)
    if not (ranges or frames) and evidence.loader_doubt(cost, Reason.HOST_WORK) >= MIN_STATED_DOUBT:
        why = f"{_BEFORE_UPLOADS} Little else in the trace says whether it is a loader, and a range around it would."
        actions = (*proposed.actions, _IF_A_LOADER)
        return replace(proposed, confidence="inferred", why=why, actions=actions, other_reading=_OR_A_LOADER)
    return proposed if frames else evidence.with_doubt(cost, Reason.HOST_WORK, proposed)


RULE = LedgerRule("host-code", "Host code", Cause.HOST_CODE, _recommend, sets_the_pace=_sets_the_pace)
