"""Kernels finish faster than the host can launch them."""

from dataclasses import replace

import numpy as np

from nsys_diagnose.core import blocks, frames, units
from nsys_diagnose.core.arrays import Flags, among, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.idle.host_gaps import MAX_DISPATCH_NS
from nsys_diagnose.events.launches import pids_at
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact, how_many, leading
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.result import Fact
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.replay.edges import CAPTURABLE_KINDS
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.idle import launch_facts
from nsys_diagnose.topics.idle.capture_advice import capture_actions
from nsys_diagnose.topics.idle.graph_gaps import by_place, lies_inside_graphs
from nsys_diagnose.topics.idle.uncapturable import SLOW_LAUNCH_NS, without_a_graph
from nsys_diagnose.topics.kernels.traits import TraitNeeds

MAX_GAP_RATIO = 2  # a gap can hold a launch call and the dispatch before it
_NEEDLESS_SYNCS = {
    "OpenACC": (
        "Syncs on an idle queue come with the data clauses and regions inside the loop, even where those move nothing. "
        "Take them out, and keep one `data` region around the loop.",
    ),
    PLAIN_CUDA: ("Take out the syncs that have nothing to wait for.",),
}
_DOUBLE = "Double the batch or the problem size: a launch-bound step takes far less than twice as long."
_TIME_A_PART = "Make the change for one run of launches first: a new trace should show shorter gaps between them."
_ONLY_IF_REPEATED = "No loop was found here, and a graph pays only if the same launches run again."
_SYNCS_FIRST = "Blocking calls or allocations leave runs of under two launches on average: take them out first."
_SYNCS_BETWEEN = "Blocking calls or allocations split these launches: take them out, or capture the runs between them."
_OF_A_PART = " (these counts are for the loop or pass with most of this cost)"


def _is_mostly_split(runs: Fact | None, count: int) -> bool:
    return runs is not None and runs.numbers["longest_run_launches"] < MIN_ACTION_SHARE * count


def _capturable_gaps(run: TraitNeeds, cost: TimeCost, gpu: GpuWindow) -> Spans:
    """Those within a stream's run of launches. A far longer gap than dispatch takes has some other cause."""
    kind, stream, call = columns(gpu.timeline.ops, "kind", "stream", "call")
    stops = blocks.true_rows(run.timeline.blocking)
    stops = stops[np.isin(pids_at(run.timeline.host.calls, stops), list(gpu.timeline.pids))]

    def is_held(gaps: Spans) -> Flags:
        before, after = np.maximum(gaps.tag - 1, 0), gaps.tag
        held = among(kind[before], CAPTURABLE_KINDS) & among(kind[after], CAPTURABLE_KINDS)
        held &= (stream[before] == stream[after]) & (
            stops.searchsorted(call[before]) == stops.searchsorted(call[after])
        )
        return held

    held = Spans.merge(cost.pieces(gpu, reason).where(is_held) for reason in Cause.LAUNCH_OVERHEAD.reasons)
    return held.coalesced().where(lambda own: own.length_ns <= MAX_GAP_RATIO * MAX_DISPATCH_NS)


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    home = cost.home
    durations_ns, spacings_ns, launches = launch_facts.kernel_launches(home, run.timeline)
    count = len(durations_ns)
    in_graphs = sum(map(len, launches)) < MAJORITY_SHARE * count or not count
    host_late = cost.is_mostly(Reason.DISPATCH)
    each = home.per_step(count)
    median_ns, pace = blocks.median(durations_ns) if count else None, None
    if len(spacings_ns) and host_late and not in_graphs:  # a host that is ahead is paced by its full queue
        spacing_ns = int(spacings_ns.sum()) / len(spacings_ns)
        shorter = float((durations_ns < spacing_ns).mean())
        value = f"one kernel launch every {units.duration(spacing_ns)} "
        value += f"from the first to the last (gaps over {units.duration(MAX_DISPATCH_NS)} aside); "
        value += f"{units.percent(shorter)} of the kernels are shorter than that"
        pace = fact("Launch rate", value, launch_interval_ns=spacing_ns, shorter_share=shorter)
    runs = None if in_graphs else launch_facts.capturable_runs(run.timeline, launches[0])
    is_chopped = runs is not None and runs.numbers["mean_run_launches"] < 2
    is_split = runs is not None and runs.numbers["longest_run_launches"] < (1 - MIN_ACTION_SHARE) * (each or count)
    updating, fewer = (None, ()) if in_graphs else launch_facts.optimizer_launches(run, launches[0])
    needless = launch_facts.needless_syncs(run, home)
    slow = frames.filtered(run.timeline.host.calls, DURATION_NS >= SLOW_LAUNCH_NS)
    calls = run.evidence.by_event(cost, "Slow calls", slow, Reason.DISPATCH)
    calls = None if leading(calls, MIN_ACTION_SHARE) and lies_inside_graphs(run, cost) else calls
    # Each gap can be a launch's own latency, while the host's rate decides when the next one comes.
    path = run.critical_path.by_cause
    host_paced = bool(path) and path.get(Cause.COMPUTE, 0) < MIN_ACTION_SHARE * run.window.share(Cause.COMPUTE)
    grows = bool(home.generator and home.generator.tokens and home.generator.tokens.recomputes)
    proposed = Recommendation(
        title="Capture the launches in a CUDA graph",
        seen=f"The GPU was idle between short operations for {cost.in_words}.",
        why=(
            "The queue was empty while the launching thread was in a launch, or in a short gap between two calls "
            "or two threads. Tracing slows launches, so expect a smaller gain outside the profiler."
            if host_late
            else "The host issues operations more slowly than they run, so each starts on an idle GPU. Tracing slows "
            "launches, so expect a smaller gain outside the profiler."
            if host_paced
            else "There are many operations, and each takes up to some microseconds to start once it is launched "
            "and the one before has ended. That is most or all of this time."
        ),
        facts=(
            fact(
                "Kernels",
                how_many(home, count) + _OF_A_PART * bool(run.window.stretches),
                kernel_count=count,
                kernels_per_step=each,
            ),
            fact("Median kernel", None if median_ns is None else units.duration(median_ns), median_ns=median_ns),
            pace,
            runs,
            updating,
            needless,
            calls if leading(calls, MIN_ACTION_SHARE) else None,
            launch_facts.short_waits(run, cost),
            None if in_graphs else launch_facts.changing_shapes(home),
            run.evidence.by_range(cost, Reason.DISPATCH) if host_late else None,
        ),
        frames=run.hot_frames.during(run.evidence.idle_by_thread(cost, [Reason.DISPATCH])) if host_late else (),
        actions=(
            *(run.program.framework.actions(_NEEDLESS_SYNCS) if needless else ()),
            *[_ONLY_IF_REPEATED] * (home.leader is None),
            *[_SYNCS_FIRST if is_chopped else _SYNCS_BETWEEN] * (is_chopped or is_split),
            *capture_actions(run, home),
            *fewer,
        ),
        confirm=_DOUBLE if host_late and home.share(Cause.COMPUTE) < MAJORITY_SHARE else _TIME_A_PART,
        fixes=(Fix(FixKind.GRAPH),),
        # With no loop to show that they repeat, launches that follow readbacks may well depend on the values.
        basis=Basis.BOUNDED if grows or (home.leader is None and _is_mostly_split(runs, count)) else Basis.PREDICTED,
        is_large=True,
        assumption="each run of launches becomes one graph launch" + ", which needs a KV cache first" * grows,
    )
    if other := without_a_graph(run, cost, proposed, calls, count):
        return other
    proposed = by_place(run, cost, proposed)
    if proposed.fixes == (Fix(FixKind.GRAPH),) and proposed.basis == Basis.PREDICTED:
        proposed = replace(proposed, only_in={gpu.index: _capturable_gaps(run, cost, gpu) for gpu in run.window.gpus})
    return run.evidence.with_doubt(cost, Reason.DISPATCH, proposed) if host_late else proposed


RULE = LedgerRule("launch-overhead", "Launch overhead", Cause.LAUNCH_OVERHEAD, _recommend)
