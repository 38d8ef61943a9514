"""Across the GPUs of one job: who waits for whom, and why."""

from collections import Counter

import numpy as np
import polars as pl

from nsys_diagnose import patterns, units
from nsys_diagnose.causes import LABELS, Cause, Reason
from nsys_diagnose.result import Rank, Ranks, Straggler
from nsys_diagnose.rules.base import MOSTLY
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.alignment import Shift
from nsys_diagnose.timeline.host import NO_THREAD
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.windows import Scope

MIN_WAIT_SHARE = 0.02  # of the window; less waiting than this is jitter
STRAGGLER_SHARE = 0.6  # of all waiting must be for one GPU; otherwise the ranks take turns at being last
EXPLAINED_SHARE = 0.4  # of the wait; a smaller excess is not what made the straggler late


def label(scope: Scope) -> str:
    gpu = scope.timeline.gpu
    return gpu.key.replace("gpu", "GPU ") if gpu.rank is None else f"rank {gpu.rank}"


def _waits(meetings: pl.DataFrame) -> Spans:
    return Spans.cover(meetings.drop_nulls("met_ns").select("start_ns", end_ns="met_ns"))


def _rank(scope: Scope, meetings: pl.DataFrame) -> Rank:
    gpu, own = scope.timeline, meetings.filter(gpu=scope.timeline.index)
    running, waiting = Spans.cover(own).clip(scope.window), _waits(own).clip(scope.window)
    compute = gpu.ledger.pieces[Reason.COMPUTE]
    bubbles = _waits(patterns.named(own, "name", patterns.POINT_TO_POINT_KERNEL)).clip(scope.window) - compute
    waited_for = meetings.filter(pl.col("gpu") != gpu.index, late=gpu.index)
    return Rank(
        device=gpu.gpu.key,
        compute_ns=compute.clip(scope.window).total_ns,
        collective_ns=running.total_ns,
        waiting_ns=waiting.total_ns,
        transfer_ns=(Spans.cover(own.drop_nulls("met_ns")).clip(scope.window) - waiting).total_ns,
        hidden_ns=(running & compute).total_ns,
        bubble_ns=bubbles.total_ns,
        host_communication_ns=gpu.ledger.pieces[Reason.HOST_COLLECTIVE].clip(scope.window).total_ns,
        caused_wait_ns=int(waited_for.select((pl.col("met_ns") - pl.col("start_ns")).sum()).item()),
    )


def _held_up_by(study: Study, late: Scope, meetings: pl.DataFrame) -> Cause:
    """What the straggler did more of than the others or, before its first operation, what its host did."""
    gpu = late.timeline
    awaited = _waits(meetings.filter(pl.col("gpu") != gpu.index, late=gpu.index))
    if 2 * awaited.clip(gpu.extent).total_ns < awaited.total_ns:
        call = gpu.ops["call"][0]
        if call < 0:
            return Cause.UNEXPLAINED
        # Before the thread's first record, this capture saw nothing of it.
        thread = int(study.trace.calls["thread"][call])
        seen = Spans.of([study.trace.calls.filter(thread=thread)["start_ns"][0]], [gpu.extent.start_ns])
        host_ns = Counter({Cause.UNEXPLAINED: (awaited - seen).total_ns})
        for reason, spans in study.timeline.host.explain(awaited & seen, thread, NO_THREAD, follow=False).items():
            host_ns[reason.cause] += spans.total_ns
        return max(Cause, key=lambda cause: host_ns[cause])
    shares = {
        scope.timeline.index: {
            cause: time_ns / max(scope.window.length_ns, 1)
            for cause, time_ns in scope.timeline.ledger.by_cause(scope.window).items()
        }
        for scope in study.scopes
    }
    own = shares.pop(gpu.index)
    others = {cause: float(np.median([other[cause] for other in shares.values()])) for cause in Cause}
    main = max((cause for cause in Cause if cause != Cause.COMMUNICATION), key=lambda cause: own[cause] - others[cause])
    explains = (own[main] - others[main]) * late.window.length_ns >= EXPLAINED_SHARE * awaited.total_ns
    return main if explains else Cause.UNEXPLAINED


def _straggler(study: Study, rows: list[Rank], meetings: pl.DataFrame) -> Straggler | None:
    late, row = max(zip(study.scopes, rows, strict=True), key=lambda pair: pair[1].caused_wait_ns)
    all_ns = sum(own.caused_wait_ns for own in rows)
    if not all_ns or row.caused_wait_ns < max(STRAGGLER_SHARE * all_ns, MIN_WAIT_SHARE * study.window_ns):
        return None
    return Straggler(
        device=row.device,
        cause=_held_up_by(study, late, meetings).value,
        wait_share=round(row.caused_wait_ns / all_ns, 4),
    )


def _summary(study: Study, rows: list[Rank], straggler: Straggler | None) -> str:
    labels = {scope.timeline.gpu.key: label(scope) for scope in study.scopes}
    matched_ns = sum(row.waiting_ns + row.transfer_ns for row in rows)
    if not matched_ns:
        return "No collective kernels were matched across GPUs, so waiting cannot be told from transfer."
    waiting = sum(row.waiting_ns for row in rows) / matched_ns
    if straggler is None:
        return f"{units.percent(waiting)} of the time in collectives is waiting, and no one rank is the cause."
    worst = max(rows, key=lambda row: row.waiting_ns)
    share = worst.waiting_ns / (worst.waiting_ns + worst.transfer_ns)
    why = {
        Cause.COMPUTE.value: "held up by more compute than the others",
        Cause.UNEXPLAINED.value: "for a reason that its capture does not show",
    }.get(straggler.cause, f"held up by {LABELS[straggler.cause]}")
    late, waiter = (labels[key][0].upper() + labels[key][1:] for key in (straggler.device, worst.device))
    verb = "mostly waits" if share > MOSTLY else "waits most"
    return (
        f"{late} comes late, {why}. {waiter} {verb}: "
        f"{units.duration(worst.waiting_ns)} of its {units.duration(worst.collective_ns)} in collectives."
    )


def _alignment(shifts: list[Shift]) -> str:
    if not shifts:
        return "One capture recorded all the GPUs, so they need no aligning."
    matched = [shift for shift in shifts if shift.matched]
    if len(matched) < 2:
        return "The files are aligned by capture start alone, which is as exact as the nodes' clocks."
    count, spread_ns = min(shift.matched for shift in matched), max(shift.spread_ns for shift in matched)
    fit = f"whose ends then agree to within {units.duration(spread_ns)}" if count > 1 else "too few to check the fit"
    rest = f" {len(shifts) - len(matched)} files have only their capture start." if len(matched) < len(shifts) else ""
    return f"The files are aligned by capture start and {units.count(count, 'matching collective')}, {fit}.{rest}"


def ranks(study: Study, shifts: list[Shift]) -> Ranks | None:
    if len(study.scopes) < 2:
        return None
    meetings = study.meetings
    rows = [_rank(scope, meetings) for scope in study.scopes]
    straggler, collective_ns = _straggler(study, rows, meetings), sum(row.collective_ns for row in rows)
    shares = np.array(
        [row.compute_ns / max(scope.window.length_ns, 1) for row, scope in zip(rows, study.scopes, strict=True)]
    )
    return Ranks(
        summary=_summary(study, rows, straggler),
        alignment=_alignment(shifts),
        straggler=straggler,
        imbalance=round(float(shares.max() / shares.mean() - 1), 4) if shares.any() else None,
        hidden_share=round(sum(row.hidden_ns for row in rows) / collective_ns, 4) if collective_ns else None,
        bubble_share=round(sum(row.bubble_ns for row in rows) / max(study.window_ns, 1), 4),
        rows=tuple(rows),
    )
