"""Managed memory migrates on demand, and the GPU waits for the pages."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.events.interruptions import ON_DEMAND
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import LISTED, amount, fact, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, needs_calls
from nsys_diagnose.findings.rule import (
    MAJORITY_SHARE,
    MIN_ACTION_SHARE,
    MIN_FINDING_SHARE,
    NotCheckable,
    Recommendation,
)
from nsys_diagnose.hardware.gpus import is_integrated
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import UNKNOWN_WON, ByScenario, HostMeanwhile, Shorten
from nsys_diagnose.model.trace import COMPUTE_KINDS, MigrationReason, OpKind, Profiler
from nsys_diagnose.program.copies import large_copy_rate, pinned_rate, total_bytes
from nsys_diagnose.program.window import GpuWindow, Window
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels.traits import TraitNeeds

# Pessimistic, expected and optimistic: the share of the stalls in which kernels made no progress, and the share of the
# link's rate that a prefetch reaches, since the driver also maps the pages.
PREFETCH_SCENARIOS = ((0.75, 0.4), (0.95, 0.6), (1, 1))
MAX_EARLY_SHARE = 1 / 3  # of the steps; the rest then show that the faults do not come back
_PREFETCH = "Call `cudaMemPrefetchAsync` before the kernels, or the host code, that will touch the data."
_EARLIER = (
    "The program calls `cudaMemPrefetchAsync`. Have it cover every buffer that faults, and issue it earlier and on "
    "another stream, so that it overlaps compute."
)
_NOTHING_TO_HIDE = "The program prefetches already, and has too little compute to hide that behind."
_FEWER_PAGES = "Pages that went to the host come back: touch the data from the host less often."
_SENT_AWAY = (
    "The program's own prefetches send {} to the host, and pages then come back: prefetch to the host only what it "
    "reads."
)
_BESIDE_KERNELS = (
    "The faults inside kernels come mostly while the host touches managed memory, and no prefetch mends those: "
    "synchronise before it does. If both use the same values, that is also a race."
)
_HOST_FAULT = ~pl.col("inbound") & (pl.col("reason") == MigrationReason.FAULT)
_FILL_THERE = "{} moves to the GPU: whatever of it the host only initialises, fill with a kernel instead."
_READ_LESS = "{} moves to the host: reduce or check results on the GPU, and read only what the host needs."
_EXPLICIT = (
    "Allocate with `cudaMalloc`, and copy from pinned memory only what each side needs. Windows' driver, which also "
    "serves WSL, moves managed memory at launches and syncs, and takes no hints."
)


@once
def _faulting_ns(run: Needs) -> int:
    return run.window.faulting_ns()


def _moved_bytes(gpu: GpuWindow, which: pl.Expr) -> int:
    return total_bytes(gpu.timeline.migrations.filter(which, gpu.parts.hold_start))


def _prefetched(window: Window) -> tuple[int, float]:
    """The time that faults cost, and the time that their pages need at the link's full rate."""
    stalled_ns, link_ns = window.faulting_ns(), 0.0
    for gpu in window.gpus:
        stalled_ns += gpu.ledger.within_cause(Cause.UNIFIED_MEMORY, gpu.parts.clip(gpu.timeline.faults)).total_ns
        seen = large_copy_rate(gpu.timeline.migrations) or 0
        link_ns += _moved_bytes(gpu, ON_DEMAND) / max(pinned_rate(gpu.timeline)[0], seen) * units.SECOND
    return stalled_ns, link_ns


def _early_steps(window: Window) -> str | None:
    """The leading steps to which the faults are confined, if the loop then goes on without."""
    if (gpu := window.leader) is None or window.stretches or len(window.gpus) > 1:
        return None
    paging = Spans.merge([gpu.timeline.faults, Spans.cover(gpu.ops_of(OpKind.MIGRATION))])
    reached_ns = paging.covered_between(np.full(gpu.step_count, gpu.edges_ns[0]), gpu.edges_ns[1:])
    count = int(np.searchsorted(reached_ns, (1 - MIN_FINDING_SHARE) * gpu.parts.clip(paging).total_ns)) + 1
    if count > MAX_EARLY_SHARE * gpu.step_count:
        return None
    return "timed step" if count == 1 else f"{count:,} timed steps"


def _bounces(gpu: GpuWindow) -> bool:
    """Whether much of what moves to the GPU does so after pages have begun to leave it."""
    moves = gpu.timeline.migrations.filter(gpu.parts.hold_start)
    inbound = moves.filter("inbound")
    left_ns = moves.filter(~pl.col("inbound"))["start_ns"].min()
    later_bytes = total_bytes(inbound.filter(pl.col("start_ns") > left_ns)) if left_ns is not None else 0
    return later_bytes > MIN_ACTION_SHARE * total_bytes(inbound)


def _move_less(window: Window) -> Iterator[str]:
    sizes_bytes = [sum(_moved_bytes(gpu, pl.col("inbound") == way) for gpu in window.gpus) for way in (True, False)]
    if any(map(_bounces, window.gpus)):
        asked = ~pl.col("inbound") & (pl.col("reason") == MigrationReason.PREFETCH)
        asked_bytes = sum(_moved_bytes(gpu, asked) for gpu in window.gpus)
        yield (
            _SENT_AWAY.format(units.size(asked_bytes))
            if asked_bytes > MAJORITY_SHARE * sizes_bytes[1]
            else _FEWER_PAGES
        )
        return
    for action, size_bytes in zip((_FILL_THERE, _READ_LESS), sizes_bytes, strict=True):
        if size_bytes > MIN_ACTION_SHARE * sum(sizes_bytes):
            yield action.format(units.size(size_bytes))


def _touched_beside_kernels(window: Window) -> Iterator[str]:
    """Where kernels mostly fault while the host takes pages away from them."""
    taken_ns = 0
    for gpu in window.gpus:
        touches = gpu.timeline.migrations.filter(_HOST_FAULT, gpu.parts.hold_start)
        kernels = Spans.cover(gpu.ops_of(*COMPUTE_KINDS)) if touches.height else Spans.of()
        taken_ns += gpu.faulting_ns(kernels[kernels.touches(Spans.cover(touches))])
    if taken_ns > MAJORITY_SHARE * window.faulting_ns():
        yield _BESIDE_KERNELS


def _actions(run: TraitNeeds, cost_ns: int) -> tuple[str, ...]:
    fewer = (*_move_less(run.window), *_touched_beside_kernels(run.window))
    if not run.capture.prefetches_managed_memory:
        return _PREFETCH, *fewer
    can_hide = run.window.time_ns(Cause.COMPUTE) >= MAJORITY_SHARE * cost_ns
    return _EARLIER if can_hide else _NOTHING_TO_HIDE, *fewer


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    window = run.window
    migrations, inside_ns = window.ops(OpKind.MIGRATION), _faulting_ns(run)
    moved = f"{units.size(total_bytes(migrations))} in {units.count(migrations.height, 'migration')}"
    cost_ns = cost.time_ns(Cause.UNIFIED_MEMORY) + inside_ns
    demanded_bytes, evicted_bytes = (
        sum(_moved_bytes(gpu, which) for gpu in window.gpus)
        for which in (ON_DEMAND, pl.col("reason") == MigrationReason.EVICTION)
    )
    inside = f" {units.percent(inside_ns / cost_ns)} of that lies inside kernels, which may compute meanwhile, "
    inside += "and is listed under compute."
    exposed = run.evidence.worst_instances(cost, Cause.UNIFIED_MEMORY.reasons)
    slowed = [own for own in run.kernels.slowdowns if own.by_faults][:LISTED]
    faults = {gpu.index: gpu.parts.clip(gpu.timeline.faults) for gpu in window.gpus}
    stalls = {index: Spans.merge([spans, faults[index]]) for index, spans in cost.spans().items()}
    # Only its own faults hold the host up. Its other work goes on while pages move.
    touched = _HOST_FAULT.fill_null(True)
    host_runs_on = sum(_moved_bytes(gpu, touched) for gpu in window.gpus) < MIN_ACTION_SHARE * total_bytes(migrations)
    has_faults = any(map(len, faults.values()))
    paging = "Page migrations and faults" if has_faults else "Page migrations, and the waits between them,"
    proposed = Recommendation(
        title="Reduce page migrations of managed memory",
        seen=f"{paging} took {'up to ' * bool(inside_ns)}{amount(window, cost_ns)}.{inside if inside_ns else ''}",
        why="Pages moved, or waited to be moved, while no kernel ran, or kernels stalled on page faults.",
        facts=(
            fact("Moved", moved, size_bytes=total_bytes(migrations), migration_count=migrations.height),
            fact("Evicted", units.size(evicted_bytes) if evicted_bytes else None, size_bytes=evicted_bytes),
            time_fact(
                "Faults inside kernels", window, inside_ns, ", with the gaps inside each burst. It counts as compute"
            ),
            *(own.as_fact() for own in slowed),
        ),
        actions=_actions(run, cost_ns),
        confirm="In a new trace, migrations should hold up the GPU for less time"
        + (", and the kernels that faulted should be shorter." if inside_ns else "."),
        fixes=(Shorten(stalls, UNKNOWN_WON, host=HostMeanwhile.WORKS if host_runs_on else HostMeanwhile.HELD_UP),),
        basis=Basis.BOUNDED,
        assumption="no migration or fault is exposed" if has_faults else "this time goes; faults were not timed",
        instances=run.evidence.faulting_kernels(least_ns=exposed[0].duration_ns if exposed else 0),
        kernels=tuple(own.group.name for own in slowed),
    )
    if early := _early_steps(window):
        return replace(
            proposed,
            title="Leave the first steps' page faults out of the timing",
            why=f"Nearly all of that is in the first {early}. After that, the pages are where they are needed.",
            actions=("A long run needs no fix: start `--window` after these steps, to see the loop without them.",),
            confirm="The report on that window should have no such finding.",
            fixes=(),
            assumption=None,
        )
    if evicted_bytes > MAJORITY_SHARE * demanded_bytes:
        return replace(
            proposed,
            title="Make the working set fit in the GPU's memory",
            why="The GPU's memory is full: pages are evicted to make room for others, and fault when next used.",
            actions=(
                "Use a smaller batch or problem, narrower types, or more GPUs. Prefetching does not stop evictions.",
            ),
        )
    if run.capture.platform.has_windows_driver:
        return replace(proposed, title="Replace managed memory with explicit copies", actions=(_EXPLICIT,))
    stalled_ns, link_ns = _prefetched(window)
    if not demanded_bytes or stalled_ns <= MAJORITY_SHARE * cost_ns:
        return proposed if run.capture.prefetches_managed_memory else replace(proposed, title="Prefetch managed memory")
    won = ByScenario(*(max(share - link_ns / rate / stalled_ns, 0) for share, rate in PREFETCH_SCENARIOS))
    at_link_rate = f"{units.size(demanded_bytes)}, which the link can carry in {units.duration(link_ns)}"
    return replace(
        proposed,
        title="Prefetch managed memory",
        why="Kernels stalled on pages that were not on the GPU, while the driver fetched them a few at a time.",
        facts=(*proposed.facts, fact("Fetched on demand", at_link_rate, size_bytes=demanded_bytes, time_ns=link_ns)),
        actions=(_PREFETCH,),
        fixes=(Shorten(faults, won),),
        basis=Basis.PREDICTED,
        assumption="the same pages are prefetched just before their kernels, no faster than the link allows",
    )


def _not_checkable(run: TraitNeeds) -> NotCheckable | None:
    flag = "--cuda-um-gpu-page-faults=true"
    if run.capture.profiler == Profiler.PYTORCH:
        return NotCheckable("Page migrations and faults were not recorded.", flag, is_wanted=False)
    has_faults = any(len(gpu.faults) or gpu.migrations["reason"].count() for gpu in run.timeline.gpus)
    if run.capture.uses_managed_memory and not has_faults and not run.capture.platform.has_windows_driver:
        reason = "The program allocates managed memory, and page faults inside kernels were not recorded."
        if any(is_integrated(gpu.device) for gpu in run.timeline.gpus):
            return NotCheckable(f"{reason} This GPU shares the host's memory, so no page has to move.")
        # The directives' runtimes allocate some for themselves.
        is_used = not run.program.framework.uses_directives or run.window.ops(OpKind.MIGRATION).height > 0
        return NotCheckable(reason, flag, is_wanted=is_used)
    return None if has_faults else needs_calls(run)


RULE = LedgerRule(
    "unified-memory", "Unified memory", Cause.UNIFIED_MEMORY, _recommend, _not_checkable, inside_kernels_ns=_faulting_ns
)
