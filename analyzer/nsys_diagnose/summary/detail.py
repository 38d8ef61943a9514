"""Event-level excerpts of the timeline, small enough to embed in a report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.arrays import Ints, among, column, groups
from nsys_diagnose.causes import IDLE_REASONS, Cause, Reason
from nsys_diagnose.naming import clipped
from nsys_diagnose.result import Finding
from nsys_diagnose.rules.evidence import INSTANCES, longest
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.intervals import Span, Spans
from nsys_diagnose.timeline.ledger import BUSY_KINDS, Ledger
from nsys_diagnose.timeline.nesting import Nest
from nsys_diagnose.timeline.windows import Scope
from nsys_diagnose.trace import THREADS_PER_PID, CallKind

BINS = 500  # across a chart, about one for every two pixels
OVERVIEW_EVENTS = 500  # in each lane; denser lanes are merged or thinned, and say so
STEP_EVENTS = 5_000  # so that a typical step is drawn event by event
EVIDENCE_EVENTS = 1_000
MAX_OVERVIEWS = 8  # GPUs
MAX_THREADS = 4
MAX_STREAMS = 6
MAX_RANGES_PER_EVENT = 50  # beyond this many times a lane's cap, ranges too short to see are not even merged
MAX_NVTX_DEPTH = 3
ZOOMED_FINDINGS = 4
MIN_CONTEXT_NS = 100_000  # around a short gap, enough to show the launches on either side

_DRAWN_METRICS = {
    "SM activity": ["sm_active"],
    "Occupancy": ["occupancy"],
    "Tensor activity": ["tensor_active"],
    "DRAM activity": ["dram_read", "dram_write"],
}
_CAUSE_OF_OP = {int(kind): reason.cause.value for reason, kinds in BUSY_KINDS.items() for kind in kinds}

Shown = Callable[[str], str]
"""From an event's name to its text."""


class Event(NamedTuple):
    start_ns: int
    end_ns: int
    style: str
    """A cause, or one of call, blocked, os, nvtx and many."""
    text: str


@dataclass(frozen=True)
class Lane:
    name: str
    events: list[Event]
    note: str | None = None
    """How the lane was reduced, if it was."""


@dataclass(frozen=True)
class Excerpt:
    id: str
    title: str
    span: Span
    shift_ns: int
    """Take this from its times to get those of the GPU's own file."""
    marked: Span | None
    edges_ns: list[int]
    shares: dict[str, list[float]]
    """By cause, its share of each bin between `edges_ns`."""
    lanes: list[Lane]
    metrics: dict[str, list[float | None]]
    """Sampled GPU metrics by name: the mean in each bin, or None where it has no sample."""


@dataclass(frozen=True)
class Detail:
    excerpts: list[Excerpt]
    gaps: list[tuple[str, Reason, Spans]]
    """By device key."""
    leader: tuple[Ledger, Ints] | None
    """The ledger of the GPU whose steps stand for the job's, and those steps' edges."""


def evidence_id(finding_id: str, number: int) -> str:
    return f"{finding_id}-{number}"


def _events(frame: pl.DataFrame, style: pl.Expr, shown: Shown) -> list[Event]:
    rows = frame.select("start_ns", "end_ns", "name", style=style).iter_rows()
    return [Event(start_ns, end_ns, own_style, shown(name)) for start_ns, end_ns, name, own_style in rows]


def _lane(name: str, frame: pl.DataFrame, rows: Ints, style: pl.Expr, shown: Shown, span: Span, cap: int) -> Lane:
    """Every event if they fit; otherwise the long ones as they are, and the rest merged where they crowd."""
    if len(rows) <= cap:
        return Lane(name, _events(frame[rows], style, shown))
    start_ns, end_ns = column(frame, "start_ns")[rows], column(frame, "end_ns")[rows]
    grain_ns = span.length_ns // cap + 1
    long = np.flatnonzero(end_ns - start_ns >= grain_ns)[:cap]
    if len(long):
        start_ns, end_ns = np.delete(start_ns, long), np.delete(end_ns, long)
    end_ns += grain_ns
    runs = Spans.union(start_ns, end_ns)
    counts = np.diff(np.searchsorted(start_ns, runs.start_ns), append=len(start_ns))
    merged = zip(runs.start_ns.tolist(), (runs.end_ns - grain_ns).tolist(), counts.tolist(), strict=True)
    events = [Event(first_ns, last_ns, "many", f"{count:,} short events") for first_ns, last_ns, count in merged]
    return Lane(name, events + _events(frame[rows[long]], style, shown), "Short events are merged where they crowd.")


def _busiest(keys: Ints, count: int) -> list[tuple[int, Ints]]:
    return sorted(groups(keys), key=lambda group: (-len(group[1]), group[1][0]))[:count]


def _nvtx_lanes(study: Study, thread: int, span: Span, cap: int) -> list[Lane]:
    ranges = study.timeline.threads.range_index.overlapping(span)
    wanted = column(ranges, "thread") == thread
    if thinned := wanted.sum() > MAX_RANGES_PER_EVENT * cap:
        wanted &= column(ranges, "end_ns") - column(ranges, "start_ns") >= span.length_ns // (
            MAX_RANGES_PER_EVENT * cap
        )
    nest = Nest(ranges[np.flatnonzero(wanted)])
    start_ns, end_ns = column(nest.ranges, "start_ns"), column(nest.ranges, "end_ns")
    levels = [rows for _, rows in groups(nest.depth)]
    # Of the ranges that fill the whole view, only the innermost is news.
    filling = sum(
        len(own) == 1 and start_ns[own[0]] <= span.start_ns and end_ns[own[0]] >= span.end_ns for own in levels
    )
    levels = levels[max(filling - 1, 0) :][:MAX_NVTX_DEPTH]
    name = f"NVTX {thread % THREADS_PER_PID}"
    lanes = [_lane(name, nest.ranges, own, pl.lit("nvtx"), study.names.range, span, cap) for own in levels]
    return [replace(lane, note="The shortest NVTX ranges are left out.") if thinned else lane for lane in lanes]


def _host_lanes(study: Study, pids: list[int], span: Span, cap: int) -> list[Lane]:
    indexes, lanes = study.timeline.indexes, []
    calls = indexes.calls.overlapping(span)
    launchers = [
        thread for team in study.timeline.threads.teams for thread in team if thread // THREADS_PER_PID in pids
    ]
    active = [
        (thread, rows) for thread, rows in _busiest(column(calls, "thread"), len(launchers) + 64) if thread in launchers
    ]
    active = sorted(active[:MAX_THREADS], key=lambda group: launchers.index(group[0]))
    style = pl.when("blocking").then(pl.lit("blocked")).otherwise(pl.lit("call"))
    for thread, rows in active or [(thread, np.empty(0, dtype=np.int64)) for thread in launchers[:1]]:
        tid = thread % THREADS_PER_PID
        lanes += _nvtx_lanes(study, thread, span, cap)
        rows = rows[~among(column(calls, "kind")[rows], [CallKind.OTHER, CallKind.QUERY])]
        lanes.append(_lane(f"CUDA calls {tid}", calls, rows, style, clipped, span, cap))
        for label, index in (("MPI", indexes.mpi_calls), ("OS calls", indexes.os_calls)):
            own = index.overlapping(span)
            if len(own_rows := np.flatnonzero(column(own, "thread") == thread)):
                lanes.append(_lane(f"{label} {tid}", own, own_rows, pl.lit("os"), clipped, span, cap))
    return lanes


def _gap_lane(scope: Scope, span: Span, cap: int) -> Lane:
    pieces = [scope.timeline.ledger.pieces[reason].clip(span) for reason in IDLE_REASONS]
    total = sum(map(len, pieces))
    candidates = (longest(spans, cap) for spans in pieces)
    kept = longest(Spans.merge(Spans.of(own.start_ns, own.end_ns, tag) for tag, own in enumerate(candidates)), cap)
    texts = [(reason.cause.value, reason.text) for reason in IDLE_REASONS]
    rows = zip(kept.start_ns.tolist(), kept.end_ns.tolist(), kept.tag.tolist(), strict=True)
    events = [Event(start_ns, end_ns, *texts[tag]) for start_ns, end_ns, tag in rows]
    return Lane(
        "Idle, by cause", events, f"The idle lane has the longest {cap:,} of {total:,} gaps." if total > cap else None
    )


def _metrics(study: Study, scope: Scope, edges_ns: Ints) -> dict[str, list[float | None]]:
    if study.trace.metrics.is_empty():
        return {}
    samples = study.trace.metrics.filter(
        pl.col("start_ns").is_between(edges_ns[0], edges_ns[-1], "left"), gpu=scope.timeline.index
    )
    found = {}
    for name, parts in _DRAWN_METRICS.items():
        own = samples.filter(pl.col("metric").is_in(parts))
        bins = np.searchsorted(edges_ns, column(own, "start_ns"), "right") - 1
        sums, counts = (np.bincount(bins, weights, len(edges_ns) - 1) for weights in (own["value"].to_numpy(), None))
        if own.height:
            found[name] = [
                round(total / count * len(parts), 3) if count else None
                for total, count in zip(sums.tolist(), counts.tolist(), strict=True)
            ]
    return found


def _excerpt(study: Study, scope: Scope, key: str, title: str, span: Span, marked: Span | None, cap: int) -> Excerpt:
    gpu = scope.timeline
    ops = gpu.op_index.overlapping(span)
    style = pl.col("kind").replace_strict(_CAUSE_OF_OP, return_dtype=pl.String)
    streams = sorted(_busiest(column(ops, "stream"), MAX_STREAMS), key=lambda group: group[1][0])
    lanes = _host_lanes(study, ops["pid"].unique().to_list(), span, cap)
    lanes += [
        _lane(f"Stream {stream}", ops, rows, style, lambda name: clipped(study.short_names[name]), span, cap)
        for stream, rows in streams
    ]
    edges_ns = span.start_ns + np.unique(np.linspace(0, span.length_ns, BINS + 1).astype(np.int64))
    times_ns = gpu.ledger.between(edges_ns)
    shares = {
        cause.value: (times_ns[cause] / np.diff(edges_ns)).round(3).tolist() for cause in Cause if times_ns[cause].any()
    }
    return Excerpt(
        key,
        title,
        span,
        gpu.gpu.shift_ns,
        marked,
        edges_ns.tolist(),
        shares,
        [*lanes, _gap_lane(scope, span, cap)],
        _metrics(study, scope, edges_ns),
    )


def _around(scope: Scope, span: Span, margin_ns: int) -> Span:
    extent = scope.timeline.extent
    return Span(max(span.start_ns - margin_ns, extent.start_ns), min(span.end_ns + margin_ns, extent.end_ns))


def overviews(study: Study, straggler: str | None) -> list[Excerpt]:
    """Whole runs, and after the first a typical step."""
    excerpts = []
    for scope in sorted(study.scopes, key=lambda scope: scope.timeline.gpu.key != straggler)[:MAX_OVERVIEWS]:
        key, extent = scope.timeline.gpu.key, scope.timeline.extent
        marked = scope.window if scope.window != extent else None
        if extent.length_ns:
            excerpts.append(_excerpt(study, scope, f"run-{key}", f"Whole run, {key}", extent, marked, OVERVIEW_EVENTS))
    if scope_with_steps := study.leader:
        length_ns = np.diff(scope_with_steps.edges_ns)
        row = int(np.argmin(np.abs(length_ns - length_ns.mean())))
        step = Span(*scope_with_steps.edges_ns[row : row + 2].tolist())
        span = _around(scope_with_steps, step, step.length_ns // 20)
        excerpts.insert(1, _excerpt(study, scope_with_steps, "step", "A typical step", span, step, STEP_EVENTS))
    return excerpts


def zooms(study: Study, findings: tuple[Finding, ...]) -> list[Excerpt]:
    """The timeline around the findings' instances, the worst of each finding first."""
    scopes, excerpts = {scope.timeline.gpu.key: scope for scope in study.scopes}, []
    for number in range(1, INSTANCES + 1):
        for rank, finding in enumerate(findings[:ZOOMED_FINDINGS], 1):
            for instance in finding.instances[number - 1 : number]:
                scope = scopes[instance.device]
                start_ns = instance.start_ns + scope.timeline.gpu.shift_ns
                marked = Span(start_ns, start_ns + instance.duration_ns)
                span = _around(scope, marked, max(marked.length_ns // 2, MIN_CONTEXT_NS))
                title = f"Finding {rank}, instance {number}"
                excerpts.append(
                    _excerpt(study, scope, evidence_id(finding.id, number), title, span, marked, EVIDENCE_EVENTS)
                )
    return excerpts


def detail(study: Study, excerpts: list[Excerpt]) -> Detail:
    """`excerpts` are in order of importance, since a report that grows too large drops them from the end."""
    gaps = [
        (own.timeline.gpu.key, reason, own.timeline.ledger.pieces[reason].clip(own.window))
        for own in study.scopes
        for reason in IDLE_REASONS
    ]
    return Detail(excerpts, gaps, (study.leader.timeline.ledger, study.leader.edges_ns) if study.leader else None)
