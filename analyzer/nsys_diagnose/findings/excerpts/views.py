"""Event-level excerpts of the timeline, small enough to embed in a report."""

import numpy as np
import polars as pl

from nsys_diagnose.analysis.structure.window import GpuWindow, Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.findings.evidence import INSTANCES
from nsys_diagnose.findings.excerpts.lanes import lanes_of
from nsys_diagnose.findings.names import ProgramNames
from nsys_diagnose.model.causes import IDLE_REASONS, Cause, Reason
from nsys_diagnose.model.detail import Excerpt, evidence_id
from nsys_diagnose.model.result import Finding, Ranks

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


def _metrics(gpu: GpuWindow, edges_ns: Ints) -> dict[str, list[float | None]]:
    if gpu.timeline.metrics.is_empty():
        return {}
    samples = gpu.timeline.metrics.filter(pl.col("start_ns").is_between(edges_ns[0], edges_ns[-1], "left"))
    means = {}
    for name, parts in _DRAWN_METRICS.items():
        wanted = samples.filter(pl.col("metric").is_in(parts))
        bins = np.searchsorted(edges_ns, column(wanted, "start_ns"), "right") - 1
        sums, counts = (np.bincount(bins, weights, len(edges_ns) - 1) for weights in (wanted["value"].to_numpy(), None))
        if wanted.height:
            means[name] = [
                round(total / count * len(parts), 3) if count else None
                for total, count in zip(sums.tolist(), counts.tolist(), strict=True)
            ]
    return means


def _excerpt(
    timeline: Timeline,
    names: ProgramNames,
    gpu: GpuWindow,
    key: str,
    title: str,
    span: Span,
    marked: Span | None,
    cap: int,
) -> Excerpt:
    edges_ns = span.start_ns + np.unique(np.linspace(0, span.length_ns, BINS + 1).astype(np.int64))
    times_ns = gpu.ledger.between(edges_ns)
    shares = {
        cause.value: (times_ns[cause] / np.diff(edges_ns)).round(3).tolist() for cause in Cause if times_ns[cause].any()
    }
    return Excerpt(
        key,
        title,
        span,
        gpu.device.shift_ns,
        marked,
        edges_ns.tolist(),
        shares,
        lanes_of(timeline, names, gpu, span, cap),
        _metrics(gpu, edges_ns),
    )


def _around(gpu: GpuWindow, span: Span, margin_ns: int) -> Span:
    extent = gpu.timeline.extent
    return Span(max(span.start_ns - margin_ns, extent.start_ns), min(span.end_ns + margin_ns, extent.end_ns))


def overviews(window: Window, timeline: Timeline, names: ProgramNames, ranks: Ranks | None) -> list[Excerpt]:
    """Whole runs, and after the first a typical step."""
    excerpts, straggler = [], ranks.straggler.device if ranks and ranks.straggler else None
    for gpu in sorted(window.gpus, key=lambda gpu: gpu.device.key != straggler)[:MAX_OVERVIEWS]:
        key, extent = gpu.device.key, gpu.timeline.extent
        marked = gpu.span if gpu.span != extent else None
        if extent.length_ns:
            excerpts.append(
                _excerpt(timeline, names, gpu, f"run-{key}", f"Whole run, {key}", extent, marked, OVERVIEW_EVENTS)
            )
    if leader := window.leader:
        length_ns = np.diff(leader.edges_ns)
        row = int(np.argmin(np.abs(length_ns - length_ns.mean())))
        step = Span(*leader.edges_ns[row : row + 2].tolist())
        span = _around(leader, step, step.length_ns // 20)
        excerpts.insert(1, _excerpt(timeline, names, leader, "step", "A typical step", span, step, STEP_EVENTS))
    return excerpts


def zooms(window: Window, timeline: Timeline, names: ProgramNames, findings: tuple[Finding, ...]) -> list[Excerpt]:
    """The timeline around the findings' instances, the worst of each finding first."""
    gpus, excerpts = {gpu.device.key: gpu for gpu in window.gpus}, []
    for number in range(1, INSTANCES + 1):
        for rank, finding in enumerate(findings[:ZOOMED_FINDINGS], 1):
            for instance in finding.instances[number - 1 : number]:
                gpu = gpus[instance.device]
                start_ns = instance.start_ns + gpu.device.shift_ns
                marked = Span(start_ns, start_ns + instance.duration_ns)
                span = _around(gpu, marked, max(marked.length_ns // 2, MIN_CONTEXT_NS))
                title = f"Finding {rank}, instance {number}"
                excerpts.append(
                    _excerpt(
                        timeline, names, gpu, evidence_id(finding.id, number), title, span, marked, EVIDENCE_EVENTS
                    )
                )
    return excerpts


def idle_gaps(window: Window) -> list[tuple[str, Reason, Spans]]:
    return [(gpu.device.key, reason, gpu.pieces(reason)) for gpu in window.gpus for reason in IDLE_REASONS]
