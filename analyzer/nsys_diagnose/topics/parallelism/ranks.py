"""Which rank waits for which in collectives and MPI calls, and what held up the one that came last."""

from collections import Counter
from typing import Protocol

import numpy as np
import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import among, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import GpuTimeline
from nsys_diagnose.events.joining.alignment import MAX_SKEW_NS, Shift
from nsys_diagnose.events.launches import NO_THREAD
from nsys_diagnose.findings.rule import MAJORITY_SHARE, TraceNeeds
from nsys_diagnose.model.causes import CAUSES, Cause, Reason
from nsys_diagnose.model.result import Rank, Ranks, Straggler
from nsys_diagnose.model.trace import Gpu
from nsys_diagnose.program.collectives import Collectives, waiting_spans
from nsys_diagnose.program.window import GpuWindow, Window
from nsys_diagnose.topics.parallelism.pipeline import pipeline_bubbles

MIN_WAIT_SHARE = 0.02  # of the window; less waiting than this is jitter
MIN_WAITING_PART = 0.1  # of the time in collectives; with less, the ranks arrive as good as together
STRAGGLER_SHARE = 0.6  # of all waiting must be for one GPU; otherwise a different rank is last each time
EXPLAINED_SHARE = 0.4  # of the wait; a smaller excess is not what made the straggler late


class RankNeeds(TraceNeeds, Protocol):
    shifts: list[Shift]


def _rank_times(gpu: GpuWindow, collectives: Collectives, bubbles: Spans) -> Rank:
    ops = collectives.ops.filter(gpu=gpu.index)
    running, waiting = gpu.parts.clip(Spans.cover(ops)), gpu.parts.clip(waiting_spans(ops))
    compute = gpu.pieces(Reason.COMPUTE)
    mpi_calls = collectives.mpi_calls.filter(gpu=gpu.index)
    mpi_waiting = gpu.parts.clip(waiting_spans(mpi_calls))
    waited_for = collectives.exchanges.filter(pl.col("gpu") != gpu.index, last_gpu=gpu.index)
    return Rank(
        device=gpu.device.key,
        compute_ns=compute.total_ns,
        collective_ns=running.total_ns,
        waiting_ns=waiting.total_ns,
        transfer_ns=(gpu.parts.clip(Spans.cover(ops.drop_nulls("last_arrival_ns"))) - waiting).total_ns,
        hidden_ns=(running & compute).total_ns,
        bubble_ns=bubbles.total_ns,
        host_communication_ns=gpu.pieces(Reason.HOST_COLLECTIVE).total_ns,
        mpi_waiting_ns=mpi_waiting.total_ns,
        mpi_transfer_ns=(gpu.parts.clip(Spans.cover(mpi_calls.drop_nulls("last_arrival_ns"))) - mpi_waiting).total_ns,
        caused_wait_ns=int(waited_for.select((pl.col("last_arrival_ns") - pl.col("start_ns")).sum()).item()),
    )


def _late_to_start(run: TraceNeeds, gpu: GpuTimeline, awaited: Spans) -> Cause:
    """What the host did while the other ranks waited for this GPU's first operation."""
    if (thread := gpu.ops["thread"][0]) == NO_THREAD:
        return Cause.UNEXPLAINED
    # Before the thread's first record, this capture saw nothing of it.
    threads_of_calls, start_ns = columns(run.timeline.host.calls, "thread", "start_ns")
    seen = Spans.of([start_ns[np.argmax(among(threads_of_calls, [thread]))]], [gpu.extent.start_ns])
    host_ns = Counter({Cause.UNEXPLAINED: (awaited - seen).total_ns})
    late = awaited & seen
    threads = np.full(len(late), thread), np.full(len(late), NO_THREAD)
    for reason, spans in run.activity.explain(late, *threads, np.zeros(len(late), dtype=np.bool_)).items():
        host_ns[reason.cause] += spans.total_ns
    return max(Cause, key=lambda cause: host_ns[cause])


def _excess_cause(window: Window, late: GpuWindow, awaited_ns: int) -> Cause:
    """What the straggler did more of than the others."""
    shares = {
        gpu.index: {cause: time_ns / max(gpu.parts.total_ns, 1) for cause, time_ns in gpu.by_cause.items()}
        for gpu in window.gpus
    }
    late_shares = shares.pop(late.index)
    excess = {cause: late_shares[cause] - np.median([other[cause] for other in shares.values()]) for cause in Cause}
    main = max((cause for cause in Cause if cause != Cause.COMMUNICATION), key=lambda cause: excess[cause])
    return main if excess[main] * late.parts.total_ns >= EXPLAINED_SHARE * awaited_ns else Cause.UNEXPLAINED


def _find_straggler(run: TraceNeeds, rows: list[Rank]) -> Straggler | None:
    window = run.window
    late, row = max(zip(window.gpus, rows, strict=True), key=lambda pair: pair[1].caused_wait_ns)
    all_ns = sum(rank.caused_wait_ns for rank in rows)
    if not all_ns or row.caused_wait_ns < max(STRAGGLER_SHARE * all_ns, MIN_WAIT_SHARE * window.total_ns):
        return None
    if all_ns < MIN_WAITING_PART * sum(rank.transfer_ns + rank.mpi_transfer_ns for rank in rows):
        return None
    awaited = waiting_spans(run.collectives.exchanges.filter(pl.col("gpu") != late.index, last_gpu=late.index))
    if 2 * awaited.clip(late.timeline.extent).total_ns < awaited.total_ns:
        cause = _late_to_start(run, late.timeline, awaited)
    else:
        cause = _excess_cause(window, late, awaited.total_ns)
    return Straggler(device=row.device, cause=cause.value, wait_share=round(row.caused_wait_ns / all_ns, 4))


def _label(gpu: Gpu) -> str:
    return gpu.key.replace("gpu", "GPU ") if gpu.rank is None else f"rank {gpu.rank}"


def _summary(window: Window, rows: list[Rank], straggler: Straggler | None) -> str:
    labels = {gpu.device.key: _label(gpu.device) for gpu in window.gpus}
    on_gpu = {row.device: (row.waiting_ns, row.waiting_ns + row.transfer_ns) for row in rows}
    in_mpi = {row.device: (row.mpi_waiting_ns, row.mpi_waiting_ns + row.mpi_transfer_ns) for row in rows}
    place, times_ns = max(
        [("collectives", on_gpu), ("MPI calls", in_mpi)],
        key=lambda kind: sum(waiting_ns if straggler else all_ns for waiting_ns, all_ns in kind[1].values()),
    )
    waiting_ns, matched_ns = map(sum, zip(*times_ns.values(), strict=True))
    if not matched_ns:
        return "No collectives or MPI calls were matched across GPUs, so waiting cannot be told from transfer."
    if straggler is None:
        is_pipeline = any(row.bubble_ns for row in rows)
        cause = "the ranks take turns, as in a pipeline" if is_pipeline else "no one rank is the cause"
        share_text = units.percent(waiting_ns / matched_ns)
        return f"{share_text} of the time in {place} is spent waiting for a later rank, and {cause}."
    worst = max(times_ns, key=lambda device: times_ns[device][0])
    waiting_ns, matched_ns = times_ns[worst]
    why = {
        Cause.COMPUTE.value: "held up by more compute than the others",
        Cause.UNEXPLAINED.value: "for a reason that its capture does not show",
    }.get(straggler.cause, f"held up by {CAUSES[straggler.cause].label}")
    late, waiter = (labels[key][0].upper() + labels[key][1:] for key in (straggler.device, worst))
    verb = "mostly waits" if waiting_ns > MAJORITY_SHARE * matched_ns else "waits most"
    return (
        f"{late} comes late, {why}. {waiter} {verb}: "
        f"{units.duration(waiting_ns)} of its {units.duration(matched_ns)} in {place}."
    )


def _alignment(shifts: list[Shift]) -> str:
    if not shifts:
        return "One capture recorded all the GPUs, so they need no aligning."
    matched = [shift for shift in shifts if shift.matched]
    if len(matched) < 2:
        return "The files are aligned by capture start alone, which is as exact as the nodes' clocks."
    count, spread_ns = min(shift.matched for shift in matched), max(shift.spread_ns for shift in matched)
    unmatched = len(shifts) - len(matched)
    fit = f"whose ends then agree to within {units.duration(spread_ns)}" if count > 1 else "too few to check the fit"
    rest = f" For {units.count(unmatched, 'file')}, only the capture's start is known." if unmatched else ""
    if (skew_ns := max(abs(shift.skew_ns) for shift in matched)) > MAX_SKEW_NS:
        rest += f" The nodes' clocks disagree by {units.duration(skew_ns)}, so the collectives alone decided."
    return f"The files are aligned by capture start and {units.count(count, 'matching collective')}, {fit}.{rest}"


def rank_table(run: RankNeeds) -> Ranks | None:
    window = run.window
    if len(window.gpus) < 2:
        return None
    bubbles = pipeline_bubbles(window, run.collectives)
    rows = [_rank_times(gpu, run.collectives, bubbles.get(gpu.index, Spans.of())) for gpu in window.gpus]
    unknown, lost = run.lost.too_many, "Too many records are lost to tell who waits for whom."
    straggler = None if unknown else _find_straggler(run, rows)
    collective_ns = sum(row.collective_ns for row in rows)
    shares = np.array([row.compute_ns / max(gpu.parts.total_ns, 1) for row, gpu in zip(rows, window.gpus, strict=True)])
    return Ranks(
        summary=lost if unknown else _summary(window, rows, straggler),
        alignment=_alignment(run.shifts),
        straggler=straggler,
        imbalance=round(float(shares.max() / shares.mean() - 1), 4) if shares.any() else None,
        hidden_share=round(sum(row.hidden_ns for row in rows) / collective_ns, 4) if collective_ns else None,
        bubble_share=round(sum(row.bubble_ns for row in rows) / max(window.total_ns, 1), 4),
        rows=tuple(rows),
    )
