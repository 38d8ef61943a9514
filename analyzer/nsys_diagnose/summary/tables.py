"""Totals by device, kernel, kind of transfer and NVTX range."""

from collections import defaultdict

import numpy as np
import polars as pl

from nsys_diagnose.causes import BUSY_REASONS, IDLE_REASONS, Reason
from nsys_diagnose.result import Device, NvtxRange, Transfer
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.intervals import Span, among, column, groups
from nsys_diagnose.timeline.launches import at_calls
from nsys_diagnose.timeline.ledger import Ledger
from nsys_diagnose.timeline.transfers import DURATION_NS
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
    reach_ns = pl.col("end_ns").cum_max().shift().over("thread", "label")
    return ranges.filter(reach_ns.is_null() | (pl.col("end_ns") > reach_ns))


def nvtx_ranges(study: Study) -> tuple[NvtxRange, ...]:
    if not study.scopes or study.trace.ranges.is_empty():
        return ()
    teams = {thread: team[0] for team in study.timeline.threads.teams for thread in team}
    ranges = _outermost(study.trace.ranges.select("start_ns", "end_ns", "thread", "label", "library"))
    start_ns, end_ns = column(ranges, "start_ns"), column(ranges, "end_ns")
    rows_of = dict(groups(column(ranges.select(pl.col("thread").replace(teams)), "thread")))
    gpu_ns, idle_ns = np.zeros(ranges.height, dtype=np.int64), np.zeros(ranges.height, dtype=np.int64)

    late = defaultdict(list)
    for thread, spans in study.host_time(_HOST_LATE):
        late[teams[thread]].append(spans)
    for team, parts in late.items():
        if (rows := rows_of.get(team)) is not None:
            idle_ns[rows] += sum(spans.covered_between(start_ns[rows], end_ns[rows]) for spans in parts)
    for scope in study.scopes:
        ops = scope.ops
        call, time_ns = column(ops, "call"), column(ops, "end_ns") - column(ops, "start_ns")
        for thread, own in groups(at_calls(study.trace.calls, "thread", call, -1)):
            if (rows := rows_of.get(teams.get(thread, thread))) is not None:
                own = own[np.argsort(call[own], kind="stable")]
                launch_ns, sums_ns = (
                    column(study.trace.calls, "start_ns")[call[own]],
                    np.append(0, np.cumsum(time_ns[own])),
                )
                gpu_ns[rows] += (
                    sums_ns[np.searchsorted(launch_ns, end_ns[rows])]
                    - sums_ns[np.searchsorted(launch_ns, start_ns[rows])]
                )

    low_ns, high_ns = (
        min(scope.window.start_ns for scope in study.scopes),
        max(scope.window.end_ns for scope in study.scopes),
    )
    host_ns = np.clip(end_ns, low_ns, high_ns) - np.clip(start_ns, low_ns, high_ns)
    totals = (
        ranges.with_columns(host_ns=pl.Series(host_ns), gpu_ns=pl.Series(gpu_ns), idle_ns=pl.Series(idle_ns))
        .filter((pl.col("host_ns") > 0) | (pl.col("gpu_ns") > 0))
        .group_by("label")
        .agg(pl.len(), pl.col("host_ns", "gpu_ns", "idle_ns").sum(), pl.col("library").all())
        .sort(
            "library", pl.col("gpu_ns") + pl.col("idle_ns"), "host_ns", "label", descending=[False, True, True, False]
        )
    )
    return tuple(
        NvtxRange(name=study.names.range(label), count=count, host_ns=host, gpu_ns=gpu, idle_ns=idle)
        for label, count, host, gpu, idle, _ in totals.head(MAX_RANGES).iter_rows()
    )
