"""Totals by device, kernel, kind of transfer and NVTX range."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose import parallel
from nsys_diagnose.arrays import Ints, among, column, groups, translated
from nsys_diagnose.causes import BUSY_REASONS, IDLE_REASONS, Reason
from nsys_diagnose.result import Device, NvtxRange, Transfer
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.host import NO_THREAD
from nsys_diagnose.timeline.intervals import Span, Spans
from nsys_diagnose.timeline.launches import at_calls, in_launch_order
from nsys_diagnose.timeline.ledger import Ledger
from nsys_diagnose.timeline.transfers import DURATION_NS
from nsys_diagnose.timeline.windows import Scope
from nsys_diagnose.trace import KERNEL_KINDS, OpKind
from nsys_diagnose.units import SECOND

MAX_RANGES = 200  # names; programs that put values into names can have millions
_TRANSFER_KINDS = (OpKind.H2D, OpKind.D2H, OpKind.PEER, OpKind.MIGRATION, OpKind.DEVICE_COPY, OpKind.MEMSET)
# Once work is queued, what the host does no longer matters.
_HOST_LATE = tuple(set(IDLE_REASONS) - {Reason.START_LATENCY, Reason.QUEUED, Reason.PAGE_FAULT, Reason.CLOCK})


def _ledger_ns(ledger: Ledger, span: Span) -> dict[str, int]:
    return {cause.value: time_ns for cause, time_ns in ledger.by_cause(span).items()}


def devices(study: Study) -> tuple[Device, ...]:
    found = []
    for scope in study.scopes:
        gpu, window = scope.timeline, scope.window
        kernel = among(column(scope.ops, "kind"), KERNEL_KINDS)
        by_reason = gpu.ledger.by_reason(window)
        found.append(
            Device(
                key=gpu.gpu.key,
                id=gpu.gpu.ordinal,
                rank=gpu.gpu.rank,
                name=gpu.gpu.name,
                window_start_ns=window.start_ns,
                window_ns=window.length_ns,
                kernel_count=int(kernel.sum()),
                kernel_time_ns=int((column(scope.ops, "end_ns") - column(scope.ops, "start_ns"))[kernel].sum()),
                busy_ns=sum(by_reason[reason] for reason in BUSY_REASONS),
                ledger_ns=_ledger_ns(gpu.ledger, window),
                before_ns=_ledger_ns(gpu.ledger, Span(gpu.extent.start_ns, window.start_ns)),
                after_ns=_ledger_ns(gpu.ledger, Span(window.end_ns, gpu.extent.end_ns)),
                clock_offset_ns=gpu.clock.offset_ns,
                shift_ns=gpu.gpu.shift_ns,
            )
        )
    return tuple(found)


def transfers(study: Study) -> tuple[Transfer, ...]:
    frames = []
    for scope in study.scopes:
        ops = scope.ops.filter(pl.col("kind").is_in(_TRANSFER_KINDS))
        hidden_ns = scope.timeline.ledger.pieces[Reason.COMPUTE].covered_between(
            column(ops, "start_ns"), column(ops, "end_ns")
        )
        frames.append(
            ops.select("name", "pageable", "size_bytes", total_ns=DURATION_NS, hidden_ns=pl.Series(hidden_ns))
        )
    if not frames:
        return ()
    totals = pl.concat(frames).group_by("name", "pageable").agg(pl.len(), pl.all().sum())
    return tuple(
        Transfer(
            kind=name,
            pageable=pageable,
            count=count,
            size_bytes=size_bytes,
            total_ns=total_ns,
            exposed_ns=total_ns - hidden_ns,
            bytes_per_s=round(size_bytes / total_ns * SECOND) if total_ns else None,
        )
        for name, pageable, count, size_bytes, total_ns, hidden_ns in totals.sort(
            "total_ns", "name", "pageable", descending=True
        ).iter_rows()
    )


def _outermost(ranges: pl.DataFrame) -> pl.DataFrame:
    """A range inside another of the same name would count its time twice."""
    reach_ns = pl.col("end_ns").cum_max().shift().over("label")
    return ranges.filter(reach_ns.is_null() | (pl.col("end_ns") > reach_ns))


class _Team(NamedTuple):
    """What the threads that share a stream did to one GPU."""

    late: list[Spans]
    """Sets that share no time."""
    launch_ns: Ints
    launched_ns: Ints
    """Before each launch, and after the last: the duration of all operations launched so far."""


def _by_team(study: Study, calls: Ints) -> list[tuple[int, Ints | slice]]:
    """Each team's lead, and which of `calls` it made. Most programs are one team, which then needs no copies."""
    threads = at_calls(study.trace.calls, "thread", calls, NO_THREAD)
    lead = translated(threads, study.timeline.threads.leads, NO_THREAD, np.int64)
    found = [(int(lead[0]), slice(None))] if len(lead) and lead.min() == lead.max() else groups(lead)
    return [(own_lead, rows) for own_lead, rows in found if own_lead != NO_THREAD]


def _late(study: Study, scope: Scope) -> dict[int, list[Spans]]:
    """By lead. The largest set stays apart, since merging would copy nearly every gap of the trace."""
    found = defaultdict(list)
    for reason in _HOST_LATE:
        spans = scope.timeline.ledger.pieces[reason].clip(scope.window)
        for lead, rows in _by_team(study, study.call_of(scope, reason, spans.tag)):
            found[lead].append(spans[rows])
    ranked = {lead: sorted(parts, key=len) for lead, parts in found.items()}
    return {lead: [parts[-1], Spans.merge(parts[:-1])] for lead, parts in ranked.items()}


def _teams(study: Study) -> defaultdict[int, list[_Team]]:
    """By thread."""
    found = defaultdict(list)
    for scope in study.scopes:
        late, ops = _late(study, scope), in_launch_order(scope.ops, None, "start_ns", "end_ns")
        call = column(ops, "call")
        rows_of = dict(_by_team(study, call))
        for lead in late.keys() | rows_of.keys():
            rows = rows_of.get(lead, slice(0))
            launched_ns = np.append(0, column(ops, "end_ns")[rows])
            launched_ns[1:] -= column(ops, "start_ns")[rows]
            launch_ns = column(study.trace.calls, "start_ns")[call[rows]]
            team = _Team(late.get(lead, []), launch_ns, np.cumsum(launched_ns, out=launched_ns))
            for thread in study.timeline.threads.team(lead):
                found[thread].append(team)
    return found


def _range_totals(ranges: pl.DataFrame, teams: list[_Team], window: Span, part: slice) -> pl.DataFrame:
    """`ranges` are one thread's."""
    ranges = ranges[part]
    start_ns, end_ns = column(ranges, "start_ns"), column(ranges, "end_ns")
    gpu_ns, idle_ns = np.zeros(ranges.height, dtype=np.int64), np.zeros(ranges.height, dtype=np.int64)
    for team in teams:
        for late in team.late:
            idle_ns += late.covered_between(start_ns, end_ns)
        gpu_ns += team.launched_ns[np.searchsorted(team.launch_ns, end_ns)]
        gpu_ns -= team.launched_ns[np.searchsorted(team.launch_ns, start_ns)]
    times = {"host_ns": np.clip(end_ns, *window) - np.clip(start_ns, *window), "gpu_ns": gpu_ns, "idle_ns": idle_ns}
    rows = (
        ranges.select("label", "library")
        .hstack(pl.DataFrame(times))
        .filter((pl.col("host_ns") > 0) | (pl.col("gpu_ns") > 0))
    )
    return rows.group_by("label").agg(pl.len(), pl.col(*times).sum(), pl.col("library").all())


def nvtx_ranges(study: Study) -> tuple[NvtxRange, ...]:
    if not study.scopes or study.trace.ranges.is_empty():
        return ()
    window = Span(min(own.window.start_ns for own in study.scopes), max(own.window.end_ns for own in study.scopes))
    teams, ranges = _teams(study), study.trace.ranges.select("start_ns", "end_ns", "thread", "label", "library")
    parts = []
    for thread, rows in groups(column(ranges, "thread")):
        own = _outermost(ranges[rows]).rechunk()
        parts += parallel.in_slices(partial(_range_totals, own, teams.get(thread, []), window), own.height)
    totals = (
        pl.concat(parts)
        .group_by("label")
        .agg(pl.col("len", "host_ns", "gpu_ns", "idle_ns").sum(), pl.col("library").all())
        .sort(
            "library", pl.col("gpu_ns") + pl.col("idle_ns"), "host_ns", "label", descending=[False, True, True, False]
        )
    )
    return tuple(
        NvtxRange(name=study.names.range(label), count=count, host_ns=host, gpu_ns=gpu, idle_ns=idle)
        for label, count, host, gpu, idle, _ in totals.head(MAX_RANGES).iter_rows()
    )
