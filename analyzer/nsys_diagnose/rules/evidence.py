"""Where in the trace, and where in the program, a cause's time was lost."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from nsys_diagnose import units
from nsys_diagnose.arrays import column
from nsys_diagnose.causes import BUSY_REASONS, Reason
from nsys_diagnose.naming import clipped
from nsys_diagnose.result import Instance
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.intervals import Span, Spans
from nsys_diagnose.timeline.launches import NO_CALL
from nsys_diagnose.timeline.windows import Scope
from nsys_diagnose.trace import THREADS_PER_PID

INSTANCES = 5  # enough to see whether the worst is alone
LISTED = 3  # names in one line of a breakdown
MIN_LISTED_SHARE = 0.02  # of a breakdown's total
MAX_PATH_DEPTH = 6  # ranges in an instance's path; the innermost ones say most


def breakdown(times_ns: Mapping[str, int], total_ns: int, quote: bool = False) -> str | None:
    """As in "read 61%, open 20%"."""
    ranked = sorted(times_ns.items(), key=lambda item: (-item[1], item[0]))[:LISTED]
    marks = "\u201c\u201d" if quote else ("", "")
    shown = [
        f"{marks[0]}{clipped(name)}{marks[1]} {units.percent(min(time_ns / total_ns, 1))}"
        for name, time_ns in ranked
        if time_ns >= MIN_LISTED_SHARE * total_ns > 0
    ]
    return "; ".join(shown) or None


def by_range(study: Study, *reasons: Reason) -> str | None:
    times_ns: Counter[str] = Counter()
    if not study.trace.ranges.is_empty():
        for thread, spans in study.host_time(reasons):
            times_ns.update(study.timeline.threads.time_by_label(thread, spans))
    shown_ns = {
        study.names.range(label): time_ns for label, time_ns in sorted(times_ns.items(), key=lambda item: item[::-1])
    }
    return breakdown(shown_ns, sum(map(study.time_ns, reasons)), quote=True)


def time_by_name(study: Study, events: pl.DataFrame, reasons: Iterable[Reason]) -> Counter[str]:
    """How the idle time for `reasons` divides among the named `events` of the threads that caused it."""
    times_ns: Counter[str] = Counter()
    for thread, spans in study.host_time(reasons) if events.height else ():
        own = events.filter(thread=thread)
        overlap_ns = pl.Series(spans.covered_between(column(own, "start_ns"), column(own, "end_ns")))
        for name, time_ns in own.select("name", time_ns=overlap_ns).group_by("name").sum().iter_rows():
            times_ns[study.names.call(name)] += time_ns
    return +times_ns


def by_event(study: Study, events: pl.DataFrame, *reasons: Reason) -> str | None:
    return breakdown(time_by_name(study, events, reasons), sum(map(study.time_ns, reasons)))


def _host_call(study: Study, thread: int, span: Span) -> str | None:
    """The call that fills most of `span` on `thread`."""
    overlap_ns = pl.col("end_ns").clip(upper_bound=span.end_ns) - pl.col("start_ns").clip(lower_bound=span.start_ns)
    for index in study.timeline.indexes:
        for name in index.overlapping(span).filter(overlap_ns * 2 >= span.length_ns, thread=thread)["name"]:
            return study.names.call(name)
    return None


def describe(study: Study, scope: Scope, reason: Reason, span: Span, tag: int) -> Instance:
    calls, ops = study.trace.calls, scope.timeline.ops
    call = int(study.call_of(scope, reason, np.array([tag]))[0])
    row = int(np.searchsorted(column(ops, "start_ns"), span.end_ns)) if reason == Reason.LOST_LEAD else tag
    op = ops.row(min(row, ops.height - 1), named=True)
    thread, path, host_call = None, [], None
    if call != NO_CALL:
        thread = int(calls["thread"][call])
        # Running or queued work is placed by its launch; a late host by where it was meanwhile.
        at_call = reason in (*BUSY_REASONS, Reason.LOST_LEAD, Reason.QUEUED, Reason.START_LATENCY)
        path = study.timeline.threads.path_at(thread, calls["start_ns"][call] if at_call else sum(span) // 2)
        host_call = calls["name"][call] if at_call else _host_call(study, thread, span)
    return Instance(
        device=scope.timeline.gpu.key,
        start_ns=span.start_ns - scope.timeline.gpu.shift_ns,
        duration_ns=span.length_ns,
        pid=study.trace.own_pid(op["pid"] if thread is None else thread // THREADS_PER_PID),
        tid=None if thread is None else thread % THREADS_PER_PID,
        stream=op["stream"],
        nvtx_path=tuple(map(study.names.range, path[-MAX_PATH_DEPTH:])),
        host_call=host_call,
        operation=study.short_names[op["name"]],
        evidence=reason.text,
    )


def longest(spans: Spans, count: int) -> Spans:
    """The `count` longest, in time order. Of equals, the earliest."""
    if len(spans) <= count:
        return spans
    length_ns = spans.length_ns
    rows = np.flatnonzero(length_ns >= np.partition(length_ns, -count)[-count])
    return spans[np.sort(rows[np.argsort(-length_ns[rows], kind="stable")[:count]])]


def worst_instances(study: Study, reasons: Iterable[Reason]) -> tuple[Instance, ...]:
    found = []
    for reason in reasons:
        for scope in study.scopes:
            spans = longest(scope.timeline.ledger.pieces[reason].clip(scope.window), INSTANCES)
            rows = zip(spans.start_ns.tolist(), spans.end_ns.tolist(), spans.tag.tolist(), strict=True)
            found += [(scope, reason, Span(start_ns, end_ns), tag) for start_ns, end_ns, tag in rows]
    found.sort(key=lambda item: (-item[2].length_ns, item[2].start_ns))
    return tuple(describe(study, *item) for item in found[:INSTANCES])
