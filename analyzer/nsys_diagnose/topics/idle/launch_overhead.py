"""Kernels finish faster than the host can launch them."""

from dataclasses import replace

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import FUSABLE_OPTIMIZERS, GRAPH_LAUNCH_CALL
from nsys_diagnose.core import blocks, frames, units
from nsys_diagnose.core.arrays import Ints, among, column, columns, run_starts
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host_gaps import MAX_DISPATCH_NS
from nsys_diagnose.events.launches import NO_CALL, at_calls, pids_at
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import LISTED, fact, for_one_gpu, how_many, leading
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import UNKNOWN_WON, Fix, FixKind, Shorten
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import KERNEL_KINDS, SYNC_KINDS, CallKind, OpKind, OsKind
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.idle.capture_advice import capture_actions
from nsys_diagnose.topics.idle.graph_gaps import by_place, lies_inside_graphs
from nsys_diagnose.topics.kernels.traits import TraitNeeds
from nsys_diagnose.topics.loading.advice import VIDEO

_FEWER_COPIES = "Pack neighbouring buffers into one, and copy or clear that with one call."
_NEEDLESS_SYNCS = {
    "OpenACC": (
        "Syncs on an idle queue come with the data clauses and regions inside the loop. Take those out, so that only "
        "a `data` region around the loop moves data.",
    ),
    PLAIN_CUDA: ("Take out the syncs that have nothing to wait for.",),
}
_DOUBLE = "Double the batch or the problem size: a launch-bound step takes far less than twice as long."
_TIME_A_PART = "Make the change for one run of launches first: a new trace should show shorter gaps between them."
MIN_NEEDLESS_SHARE = 0.05  # of the window
_ONLY_IF_REPEATED = "No loop was found here, and a graph pays only if the same launches run again."
_SYNCS_FIRST = "Blocking calls or allocations leave runs of under two launches on average: take them out first."
_SYNCS_BETWEEN = "Blocking calls or allocations split these launches: take them out, or capture the runs between them."
MIN_GRAPH_LAUNCHES = 10  # in work that does not repeat; fewer are single calls that are slow, and no sequence
_MOVES = (OpKind.H2D, OpKind.D2H, OpKind.DEVICE_COPY, OpKind.MEMSET)
SLOW_LAUNCH_NS = 100 * units.US  # twenty times a usual one
_MANY_TENSORS = {
    "step": "update all tensors at once (`foreach=True` on the optimizer, in PyTorch 2)",
    "zero_grad": "call `zero_grad(set_to_none=True)`",
}
_OWN_OPTIMIZER = "update all tensors at once (`foreach=True` if the optimizer takes it, else `torch._foreach_*` in it)"
_OF_A_PART = " (these counts are for the loop or pass with most of this cost)"
_ONE_KERNEL = (
    "A step is one kernel between MPI calls, which a graph cannot hold. Give each launch more work: a larger part of "
    "the problem for each rank, or several iterations between exchanges."
)


def _launches(window: Window, timeline: Timeline) -> tuple[Ints, Ints, list[Ints]]:
    """Each kernel's duration; the time between closely spaced launches; and each GPU's launch calls."""
    start_ns, durations, spacings, launches = column(timeline.host.calls, "start_ns"), [], [], []

    def spacings_ns(before: Ints, after: Ints) -> Ints:
        apart_ns = start_ns[after] - start_ns[before]
        return apart_ns[apart_ns <= MAX_DISPATCH_NS]

    for gpu in window.gpus:
        kernel = among(column(gpu.ops, "kind"), KERNEL_KINDS)
        times_ns = columns(gpu.ops, "start_ns", "end_ns")
        durations.append(blocks.mapped(lambda own, start, end: (end - start)[own], kernel, *times_ns))
        calls = blocks.in_order(blocks.taken(column(gpu.ops, "call"), kernel))
        launches.append(blocks.mapped(lambda call, first: call[first & (call != NO_CALL)], calls, run_starts(calls)))
        spacings.append(blocks.mapped(spacings_ns, launches[-1][:-1], launches[-1][1:]))
    return blocks.concatenated(*durations), blocks.concatenated(*spacings), launches


def _capturable_runs(timeline: Timeline, launches: Ints) -> Fact | None:
    """A graph cannot hold a blocking call or an allocation, so those end a run."""
    label = "Capturable launch sequences"
    calls = timeline.host.calls
    if len(launches) < 2:
        return None
    stops = np.flatnonzero(timeline.blocking | among(column(calls, "kind"), (CallKind.ALLOCATE, CallKind.FREE)))
    stops = stops[pids_at(calls, stops) == pids_at(calls, launches[:1])]
    runs = np.diff(np.searchsorted(launches, np.concatenate([[0], stops, [calls.height]]).astype(launches.dtype)))
    if runs.max() == len(launches):
        return fact(
            label,
            "no blocking call or allocation interrupts the launches",
            longest_run_launches=len(launches),
            mean_run_launches=len(launches),
        )
    lengths, counts = np.unique(runs[runs > 0], return_counts=True)
    longest = zip(lengths[::-1][:LISTED], counts[::-1], strict=False)
    listed = ", ".join(f"{length:,} ({units.count(count, 'time')})" for length, count in longest)
    return fact(
        label,
        f"launches between blocking calls or allocations: {listed}",
        longest_run_launches=runs.max(),
        mean_run_launches=runs[runs > 0].mean(),
    )


def _is_mostly_split(runs: Fact | None, count: int) -> bool:
    return runs is not None and runs.numbers["longest_run_launches"] < MIN_ACTION_SHARE * count


def _changing_shapes(window: Window) -> Fact | None:
    """A graph replays the grids that it was captured with."""
    if (gpu := window.leader) is None or gpu.step_count < 2:
        return None
    first, last = (
        gpu.timeline.ops_in(Span(*edges_ns.tolist())).filter(kind=int(OpKind.KERNEL)).select("name", "grid")
        for edges_ns in (gpu.edges_ns[:2], gpu.edges_ns[-2:])
    )
    changed = last.join(first, on="name", how="semi").join(first, on=["name", "grid"], how="anti").height
    remedy = "a static KV cache" if gpu.tokens else "inputs padded to a few sizes"
    value = f"the last step has {units.count(changed, 'launch', 'launches')} with a grid that the first lacks, "
    return fact("Shapes change", f"{value}so a graph needs {remedy} first" if changed else None, launch_count=changed)


def _optimizer_launches(run: TraitNeeds, launches: Ints) -> tuple[Fact | None, tuple[str, ...]]:
    """Updating one tensor at a time can make most of a step's launches, with hardly any of its GPU time."""
    ranges = catalogue.named(run.timeline.host.ranges, "label", catalogue.OPTIMIZER_WORK_RANGE)
    if ranges.is_empty() or not len(launches):
        return None, ()
    times_ns = at_calls(run.timeline.host.calls, "start_ns", launches)
    shares = {
        own: Spans.cover(catalogue.named(ranges, "label", own)).contains(times_ns).mean() for own in _MANY_TENSORS
    }
    if (share := float(sum(shares.values()))) < MIN_ACTION_SHARE:
        return None, ()
    main = [own for own in shares if shares[own] >= MIN_ACTION_SHARE * share]
    share = float(sum(shares[own] for own in main))
    changes = _MANY_TENSORS | (
        {"step": _OWN_OPTIMIZER} if run.program.framework.optimizers - FUSABLE_OPTIMIZERS else {}
    )
    action = f"A smaller change removes many of them: {', and '.join(changes[own] for own in main)}."
    label = f"In the optimizer's {' and '.join(main)}"
    return fact(label, f"{units.percent(share)} of the launches", share=share), (action,)


def _follows_mpi(run: TraitNeeds, window: Window) -> bool:
    """Whether a step is one kernel and an exchange, which leaves a graph nothing to join."""
    steps = window.per_step(sum(gpu.ops_of(*KERNEL_KINDS).height for gpu in window.gpus))
    return bool(steps and round(steps) == 1 and (window.per_step(run.collectives.mpi_calls.height) or 0) >= 1)


def _for_slow_launches(
    cost: TimeCost, proposed: Recommendation, name: str, calls: Fact | None, is_single: bool
) -> Recommendation:
    """The time is inside the calls, and not between them."""
    if is_single:
        action = "The driver loads a kernel at its first launch: run it once before the part that is timed."
    elif GRAPH_LAUNCH_CALL.search(name):
        action = (
            "Tracing each node slows a graph's launch: time a run without the profiler. If it stays, launch earlier."
        )
    else:
        action = (
            "Look for other threads that call CUDA at the same time, since they share a lock, and launch less often."
        )
    return replace(
        proposed,
        title="Leave first launches out of the timing" if is_single else f"{name}: shorten these slow calls",
        seen=f"The GPU waited for launches for {cost.in_words}, mostly inside {name}.",
        why=f"With nothing queued, the thread was in calls that each took over {units.duration(SLOW_LAUNCH_NS)}.",
        facts=(calls, *proposed.facts[:1]),
        actions=(action,),
        confirm="In a new trace, these calls should take some microseconds.",
        fixes=(Shorten(cost.spans(Reason.DISPATCH), UNKNOWN_WON),),
        basis=Basis.BOUNDED,
        assumption="the calls return at once",
    )


def _blocked(run: TraitNeeds, cost: TimeCost) -> Fact | None:
    """Waits that are too short to be told from dispatch one by one."""
    launching = pl.col("thread").is_in(run.timeline.threads.group_leaders)
    waits = frames.filtered(run.timeline.host.os_calls, launching, kind=int(OsKind.WAIT))
    share = run.evidence.share_in(cost, waits, Reason.DISPATCH) if waits.height else 0
    value = (
        f"for {units.percent(share)} of this time the launching thread is blocked, as when threads take turns at a "
        "lock or at the GIL. Launching from one thread may gain more than a graph"
    )
    return fact("Short waits", value if share >= MIN_ACTION_SHARE else None, share=share)


def _needless_syncs(run: TraitNeeds, window: Window) -> Fact | None:
    """They wait for an idle stream, so they block nothing. They still take a launch's time, and no graph holds one."""
    calls = run.timeline.host.calls
    rows = blocks.rows_where(
        lambda kind, blocking: among(kind, SYNC_KINDS) & ~blocking, column(calls, "kind"), run.timeline.blocking
    )
    syncs = frames.filtered(frames.taken(calls.select("start_ns", "end_ns"), rows), window.gpus[0].parts.hold_start)
    time_ns = syncs.select(DURATION_NS.sum()).item() if syncs.height else 0
    if time_ns < MIN_NEEDLESS_SHARE * window.total_ns:
        return None
    value = f"{how_many(window, syncs.height)}, which take the host {for_one_gpu(window, time_ns)}"
    return fact("Syncs with nothing to wait for", value, call_count=syncs.height, time_ns=time_ns)


def _with_blocking_calls(cost: TimeCost) -> dict[int, Spans]:
    """The ledger counts the time that a blocking copy takes to issue as synchronisation."""
    own = cost.spans()
    return {gpu.index: Spans.merge([own[gpu.index], gpu.pieces(Reason.SYNC_RETURN)]) for gpu in cost.window.gpus}


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    home = cost.home
    durations_ns, spacings_ns, launches = _launches(home, run.timeline)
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
    runs = None if in_graphs else _capturable_runs(run.timeline, launches[0])
    is_chopped = runs is not None and runs.numbers["mean_run_launches"] < 2
    is_split = runs is not None and runs.numbers["longest_run_launches"] < (1 - MIN_ACTION_SHARE) * (each or count)
    updating, fewer = (None, ()) if in_graphs else _optimizer_launches(run, launches[0])
    needless = _needless_syncs(run, home)
    slow = frames.filtered(run.timeline.host.calls, DURATION_NS >= SLOW_LAUNCH_NS)
    calls = run.evidence.by_event(cost, "Slow calls", slow, Reason.DISPATCH)
    calls = None if leading(calls, MIN_ACTION_SHARE) and lies_inside_graphs(run, cost) else calls
    proposed = Recommendation(
        title="Capture the launches in a CUDA graph",
        seen=f"The GPU was idle between short operations for {cost.in_words}.",
        why=(
            "The queue was empty while the launching thread was in a launch, or in a short gap between two calls. "
            "Tracing slows launches, so expect a smaller gain outside the profiler."
            if host_late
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
            _blocked(run, cost),
            None if in_graphs else _changing_shapes(home),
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
        basis=Basis.BOUNDED if home.leader is None and _is_mostly_split(runs, count) else Basis.PREDICTED,
        is_large=True,
        assumption="each run of launches becomes one graph launch",
    )
    if host_late and (name := leading(calls)):
        return _for_slow_launches(cost, proposed, name, calls, is_single=not home.leader and count < MIN_GRAPH_LAUNCHES)
    if count < MIN_GRAPH_LAUNCHES <= (others := home.ops(*_MOVES).height) and not home.ops(OpKind.GRAPH).height:
        return replace(
            proposed,
            title="Make fewer, larger copies",
            why="Each copy or memset takes microseconds to issue and to start, and there are many.",
            facts=(fact("Copies and memsets", how_many(home, others), count=others), proposed.facts[0]),
            actions=(_FEWER_COPIES,),
            confirm="In a new trace, the table of transfers should show fewer of them, with the same bytes.",
            fixes=(Shorten(_with_blocking_calls(cost), UNKNOWN_WON),),
            basis=Basis.BOUNDED,
            assumption="the gaps between them go",
        )
    decoding = catalogue.named(run.timeline.host.ranges, "label", catalogue.VIDEO_DECODER_RANGE)
    if host_late and run.evidence.share_in(cost, decoding, Reason.DISPATCH) >= MAJORITY_SHARE:
        return replace(
            proposed,
            title="Overlap the decoder's own launches",
            why="The launching thread was inside a video decoder, whose launches the program cannot capture.",
            facts=(run.evidence.by_range(cost, Reason.DISPATCH),),
            actions=(VIDEO.more_workers,),
            counted_under=(Cause.HOST_CODE, Cause.DATA_STALL),
            confirm="With two decoders, the frames should come faster.",
            fixes=(Shorten(cost.spans(), UNKNOWN_WON),),
            basis=Basis.BOUNDED,
            assumption="another decoder's work fills these gaps",
        )
    if run.collectives.mpi_calls.height and _follows_mpi(run, home):
        return replace(
            proposed,
            title="Launch less often",
            actions=(_ONE_KERNEL,),
            fixes=(Shorten(cost.spans(), UNKNOWN_WON),),
            basis=Basis.BOUNDED,
            assumption="these gaps go",
        )
    proposed = by_place(run, cost, proposed)
    return run.evidence.with_doubt(cost, Reason.DISPATCH, proposed) if host_late else proposed


RULE = LedgerRule("launch-overhead", "Launch overhead", Cause.LAUNCH_OVERHEAD, _recommend)
