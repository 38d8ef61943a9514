"""Separate kinds of work in one run: training and validation, prefill and decode."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.analysis.structure.loops import Loop, find_loop
from nsys_diagnose.analysis.structure.periods import host_hands_over
from nsys_diagnose.analysis.structure.sequence import MIN_SIMILARITY, LaunchSequence, similarity
from nsys_diagnose.core.arrays import Ints, column, groups
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.model import catalogue

MAX_PHASES = 6  # more kinds of step than this are noise to a reader
MAX_WORK_RATIO = 3  # a step with this many times the kernel time, in other kernels, is another kind (prefill)
MIN_PHASE_SHARE = 0.02  # of the run; smaller phases are outlier steps
MAX_DISTINCT_STEPS = 2_000  # with more kinds of step than this, shapes vary freely and there are no phases to find


@dataclass(frozen=True)
class PhaseSpans:
    spans: Spans
    step_count: int | None
    label: str | None = None
    """Of its NVTX ranges, if it has any."""
    number: int | None = None
    """For a phase told by its kernels: 0 for the main loop, then in order of size."""
    kernels_per_step: int = 0


def _edges_ns(sequence: LaunchSequence) -> Ints:
    """For each position, when the kernels before it had ended."""
    reach_ns = np.maximum.accumulate(column(sequence.kernels, "end_ns"))
    return np.append(column(sequence.kernels, "start_ns").min(), reach_ns)


def _on_gpu(sequence: LaunchSequence, firsts: Ints, lasts: Ints) -> Spans:
    """Runs of kernels as GPU time. Each run owns the idle time before it: the GPU was waiting for that run."""
    edges_ns = _edges_ns(sequence)
    return Spans.union(edges_ns[firsts], edges_ns[lasts])


def range_phases(sequence: LaunchSequence, ranges: pl.DataFrame, loop: Loop | None) -> list[PhaseSpans]:
    """One phase for each name among `ranges`."""
    phases = []
    if not len(sequence):
        return []
    for (label,), same_name in ranges.sort("label", maintain_order=True).group_by("label", maintain_order=True):
        host = Spans.cover(same_name)
        firsts, lasts = (np.searchsorted(sequence.launch_ns, times_ns) for times_ns in (host.start_ns, host.end_ns))
        # A moment on the host reaches the GPU once the work launched before it is done.
        edges_ns = _edges_ns(sequence)
        spans = Spans.union(np.maximum(edges_ns[firsts], host.start_ns), np.maximum(edges_ns[lasts], host.end_ns))
        spans = spans.clip(Span(int(edges_ns[0]), int(edges_ns[-1])))
        steps = int(host.contains(sequence.launch_ns[loop.cuts]).sum()) if loop else 0
        if len(spans):
            phases.append(PhaseSpans(spans, steps or None, label))
    # `generate` around `prefill` and `decode` is their sum, not a phase of its own.
    phases.sort(key=lambda phase: phase.spans.total_ns)
    kept: list[PhaseSpans] = []
    for phase in phases:
        if not any(len(phase.spans & inner.spans) for inner in kept):
            kept.append(phase)
    if len(kept) == 1:  # a program often marks only its occasional phase
        rest = _on_gpu(sequence, np.array([0]), np.array([len(sequence)])) - kept[0].spans
        steps = int(rest.contains(loop.starts_ns).sum()) if loop else 0
        kept.append(PhaseSpans(rest, steps or None))
    return [phase for phase in kept if len(phase.spans)]


def _same_kind(sequence_codes: Ints, time_ns: Ints, ours: slice, theirs: slice) -> bool:
    if similarity(sequence_codes[ours], sequence_codes[theirs]) < MIN_SIMILARITY:
        return False
    less, more = sorted((ours, theirs), key=lambda rows: int(time_ns[rows].sum()))
    foreign_ns = time_ns[more][~np.isin(sequence_codes[more], sequence_codes[less])].sum()
    return bool(foreign_ns < (MAX_WORK_RATIO - 1) * time_ns[less].sum())


def _cuts(sequence: LaunchSequence, ranges: pl.DataFrame, loop: Loop) -> tuple[Ints, Ints]:
    """The first and last position of each step: the main loop's, and those of loops before and after it."""
    firsts, ends = [loop.cuts], [min(int(loop.cuts[-1]) + loop.period.length, len(sequence))]
    for first, last in ((0, int(loop.cuts[0])), (ends[0], len(sequence))):
        side = sequence.between(first, last)
        if (other := find_loop(side, ranges.clear())) and host_hands_over(side, other.period):
            firsts.append(other.cuts + first)
            ends.append(min(int(firsts[-1][-1]) + other.period.length, last))
    lasts = [np.append(loop_firsts[1:], end) for loop_firsts, end in zip(firsts, ends, strict=True)]
    return np.concatenate(firsts), np.concatenate(lasts)


def _by_content(sequence: LaunchSequence, ranges: pl.DataFrame, loop: Loop) -> list[PhaseSpans]:
    firsts, lasts = _cuts(sequence, ranges, loop)
    distinct = [rows for _, rows in groups(sequence.fingerprints(firsts, lasts))]
    if len(distinct) > MAX_DISTINCT_STEPS:
        return []
    codes, time_ns = sequence.codes, sequence.time_ns
    kinds: list[tuple[slice, list[Ints]]] = []
    for rows in sorted(distinct, key=lambda rows: (-int((lasts - firsts)[rows].sum()), rows[0])):
        step = slice(firsts[rows[0]], lasts[rows[0]])
        if members := next((members for model, members in kinds if _same_kind(codes, time_ns, step, model)), None):
            members.append(rows)
        elif len(kinds) < MAX_PHASES:
            kinds.append((step, [rows]))
    phases = []
    for number, (model, members) in enumerate(kinds):
        rows = np.sort(np.concatenate(members))
        if len(rows) == 1 and similarity(codes[model], codes[kinds[0][0]]) < MIN_SIMILARITY:
            continue  # a single odd step is warm-up or an outlier; a single prefill still resembles its decodes
        spans = _on_gpu(sequence, firsts[rows], lasts[rows])
        phases.append(PhaseSpans(spans, len(rows), number=number, kernels_per_step=int(model.stop - model.start)))
    return phases


def _notable(phases: list[PhaseSpans]) -> list[PhaseSpans]:
    total_ns = sum(phase.spans.total_ns for phase in phases)
    phases = [phase for phase in phases if phase.spans.total_ns > MIN_PHASE_SHARE * total_ns]
    phases = sorted(phases, key=lambda phase: -phase.spans.total_ns)[:MAX_PHASES]
    return sorted(phases, key=lambda phase: phase.spans.start_ns[0]) if len(phases) > 1 else []


def find_phases(sequence: LaunchSequence, ranges: pl.DataFrame, loop: Loop | None) -> list[PhaseSpans]:
    """In order of first appearance. Empty where the run does one kind of work."""
    if not len(sequence):
        return []
    ranges = sequence.process_ranges(ranges)
    named = range_phases(sequence, catalogue.named(ranges, "label", catalogue.PHASE_RANGE), loop)
    return _notable(named) or (_notable(_by_content(sequence, ranges, loop)) if loop else [])
