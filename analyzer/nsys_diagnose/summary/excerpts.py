"""Event-level excerpts of the timeline, small enough to embed in a report."""

import numpy as np
import polars as pl

from nsys_diagnose.arrays import Ints, column
from nsys_diagnose.causes import IDLE_REASONS, Cause
from nsys_diagnose.detail import Detail, Excerpt, evidence_id
from nsys_diagnose.result import Finding
from nsys_diagnose.rules.evidence import INSTANCES
from nsys_diagnose.study import Study
from nsys_diagnose.summary.lanes import lanes_of
from nsys_diagnose.timeline.intervals import Span
from nsys_diagnose.timeline.windows import Scope

BINS = 500  # across a chart, about one for every two pixels
OVERVIEW_EVENTS = 500  # in each lane; denser lanes are merged or thinned, and say so
STEP_EVENTS = 5_000  # so that a typical step is drawn event by event
EVIDENCE_EVENTS = 1_000  # there are twenty such views to fit in the page
MAX_OVERVIEWS = 8  # GPUs
ZOOMED_FINDINGS = 4  # the first screen's three, and the next
MIN_CONTEXT_NS = 100_000  # around a short gap, enough to show the launches on either side

_DRAWN_METRICS = {
    "SM activity": ["sm_active"],
    "Occupancy": ["occupancy"],
    "Tensor activity": ["tensor_active"],
    "DRAM activity": ["dram_read", "dram_write"],
}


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
        lanes_of(study, scope, span, cap),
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
