"""Choose the part of each GPU's time that the diagnosis is about."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames, parallel, units
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.parts import Parts
from nsys_diagnose.core.paths import without_folders
from nsys_diagnose.events.build import GpuTimeline, Timeline
from nsys_diagnose.events.launches import pids_at
from nsys_diagnose.events.lost_records import lost_in_trace
from nsys_diagnose.model.errors import OptionError, listed
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.model.options import Selection
from nsys_diagnose.program.engine_steps import engine_steps
from nsys_diagnose.program.generation import TokenSteps, engine_token_steps, loop_token_steps
from nsys_diagnose.program.labelling import Kind
from nsys_diagnose.program.loops import Loop, LoopFinder
from nsys_diagnose.program.phases import find_phases, range_phases
from nsys_diagnose.program.segments import WORKLOAD, RunSegment, find_segments, main_segment, workload
from nsys_diagnose.program.sequence import LaunchSequence, launch_sequence
from nsys_diagnose.program.window import GpuWindow, Stretch, Window


def ranges_called(ranges: pl.DataFrame, text: str, purpose: str) -> pl.DataFrame:
    """An exact name wins, then a name without its counter, then any name that holds the text."""
    name, label, text = pl.col("name").cast(pl.String), pl.col("label").cast(pl.String), without_folders(text)
    for wanted in (
        (name == text) | (label == text),
        label.str.to_lowercase().str.strip_chars_end(" _#") == text.lower(),
        name.str.to_lowercase().str.contains(text.lower(), literal=True),
    ):
        if not (matching := frames.filtered(ranges, wanted)).is_empty():
            return matching
    totals = ranges.group_by("label").agg(
        pl.col("library").all(), time_ns=(pl.col("end_ns") - pl.col("start_ns")).sum()
    )
    names = totals.sort("library", "time_ns", "label", descending=[False, True, False])["label"].to_list()
    exists = f"the trace has {listed(names)}" if names else "the trace has none (add NVTX or record_function ranges)"
    raise OptionError(f"no range matches the {purpose} {text!r}; {exists}")


def _chosen_gpus(timeline: Timeline, devices: tuple[str, ...]) -> list[GpuTimeline]:
    def answers_to(gpu: GpuTimeline, name: str) -> bool:
        return name in (gpu.device.key, str(gpu.device.ordinal))

    for name in devices:
        if not any(answers_to(gpu, name) for gpu in timeline.gpus):
            exists = ", ".join(gpu.device.key for gpu in timeline.gpus) or "none"
            raise OptionError(f"no GPU with work matches the device {name!r}; the trace has {exists}")
    return [gpu for gpu in timeline.gpus if not devices or any(answers_to(gpu, name) for name in devices)]


def _range_on_gpu(gpu: GpuTimeline, ranges: pl.DataFrame) -> Span:
    """From the first of the ranges to the last, moved to where the GPU got to the work launched in them."""
    host = Span(int(column(ranges, "start_ns").min()), int(column(ranges, "end_ns").max()))

    def reached_ns(time_ns: int) -> int:
        def in_block(launch_ns: Ints, end_ns: Ints) -> Ints:
            return np.array([end_ns[launch_ns < time_ns].max(initial=time_ns)])

        return int(blocks.mapped(in_block, column(gpu.ops, "launch_ns"), column(gpu.ops, "end_ns")).max())

    return Span(*map(reached_ns, host))


def _clipped(span: Span, extent: Span) -> Span | None:
    inner = Span(max(span.start_ns, extent.start_ns), min(span.end_ns, extent.end_ns))
    return inner if inner.length_ns > 0 or inner == extent else None


def _asked_window(timeline: Timeline, gpu: GpuTimeline, selection: Selection) -> Span | None:
    if selection.range_name is not None:
        ranges = ranges_called(timeline.host.ranges, selection.range_name, "window")
        return _clipped(_range_on_gpu(gpu, ranges), gpu.extent)
    start_ns = gpu.extent.start_ns if selection.start_ns is None else selection.start_ns
    return _clipped(Span(start_ns, gpu.extent.end_ns if selection.end_ns is None else selection.end_ns), gpu.extent)


class _Structure(NamedTuple):
    """What one GPU does in the time that the user asked about."""

    gpu: GpuTimeline
    ledger: Ledger
    span: Span
    sequence: LaunchSequence
    segments: list[RunSegment]
    engine_steps: pl.DataFrame

    @property
    def loops(self) -> list[RunSegment]:
        return [segment for segment in self.segments if segment.loop]


def _structure(
    timeline: Timeline,
    ledgers: list[Ledger],
    step_marker: str | None,
    gpu: GpuTimeline,
    span: Span,
) -> _Structure:
    ledger, all_ranges = ledgers[gpu.index], timeline.host.ranges
    sequence = launch_sequence(gpu.ops_in(span), timeline.host.calls, timeline.syncs)
    # A window of the user's own may begin mid-run, where the first step is as good as any.
    finder = LoopFinder(
        sequence, sequence.process_ranges(all_ranges), ledger, gpu.faults, span.start_ns == gpu.extent.start_ns
    )
    steps = engine_steps(sequence, all_ranges)
    if step_marker is None and lost_in_trace(timeline).events:  # what repeats in the scraps is no step
        return _Structure(gpu, ledger, span, sequence, [RunSegment(Kind.PASS, span, None, sequence.busy_ns)], steps)
    if step_marker is None:
        loops = finder.of_engine(steps) if steps.height > 1 else finder.find()
    else:
        loops = finder.marked_by(sequence.process_ranges(ranges_called(all_ranges, step_marker, "step marker")))
    segments = find_segments(sequence, loops, finder.warm_up, span, step_marker is not None or steps.height > 1)
    return _Structure(gpu, ledger, span, sequence, segments, steps)


def _job_stretches(structures: list[_Structure], marked: bool) -> list[RunSegment]:
    """The workload of the GPU that works most, if it has a loop. The one that keeps all GPUs busy longest is first."""
    looping = [own for own in structures if own.loops and (marked or main_segment(own.segments).loop)]
    if not looping:
        return []

    def job_busy_ns(segment: RunSegment) -> float:
        others = (other for structure in structures for other in structure.loops)
        return sum(other.busy_ns * (other.span & segment.span).length_ns / other.span.length_ns for other in others)

    busiest = max(looping, key=lambda structure: sum(segment.busy_ns for segment in structure.loops))
    main = max(busiest.loops, key=job_busy_ns)
    # A user who marks the steps has said what the workload is.
    stretches = [own for own in workload(busiest.segments, main) if own.number or not marked]
    return sorted(stretches, key=lambda own: own.loop is not main.loop)


def _beside(structure: _Structure, stretch: RunSegment) -> tuple[Loop | None, Span]:
    """One GPU's part in a stretch of the job's workload."""
    beside = max(structure.loops, key=lambda segment: (segment.span & stretch.span).length_ns, default=None)
    if beside and beside.loop and stretch.loop:
        shared_ns = (beside.span & stretch.span).length_ns
        if shared_ns and 2 * shared_ns >= min(beside.span.length_ns, stretch.span.length_ns):
            return beside.loop, beside.timed
    return None, structure.span & stretch.span


def _analysed(structure: _Structure, stretches: list[RunSegment]) -> list[tuple[Loop | None, Span]]:
    """One GPU's part in each stretch, with no time in two of them. With no stretches, its own workload."""
    if not stretches:
        work = [segment for segment in structure.segments if segment.kind in WORKLOAD] or structure.segments
        return [(None, Span(work[0].span.start_ns, work[-1].span.end_ns))]
    found = [_beside(structure, stretch) for stretch in stretches]
    if not any(span.length_ns for _, span in found):
        own = main_segment(structure.segments)  # it works at another time altogether
        found[0] = own.loop, own.timed
    for row, (loop, span) in enumerate(found[1:], 1):
        left = Spans.union(*np.array([taken for _, taken in found[:row]]).T).complement(span).longest(1).hull
        found[row] = (loop if left == span else None), left
    return found


def _is_lost(timeline: Timeline, structure: _Structure, stretches: list[RunSegment]) -> bool:
    """Whether its process lost records, and none of those that are left is of the workload's time."""
    if any((structure.span & own.span).length_ns for own in stretches) or not len(lost := timeline.lost_calls):
        return False
    return bool(np.isin(pids_at(timeline.host.calls, lost), list(structure.gpu.pids)).any())


def _gpu_window(
    timeline: Timeline, selection: Selection, stretches: list[RunSegment], asked: _Structure, whole: _Structure
) -> tuple[GpuWindow, list[GpuWindow]]:
    """With its part in each stretch."""
    analysed, sequence = _analysed(asked, stretches), asked.sequence
    ranges, loops = timeline.host.ranges, [segment.loop for segment in asked.segments if segment.loop]
    chosen = ranges_called(ranges, selection.range_name, "window") if selection.range_name else ranges.clear()
    loop = analysed[0][0]
    if chosen.height > 1 and len(sequence):
        phases = range_phases(sequence, chosen, loops)
    else:
        phases = find_phases(sequence, sequence.process_ranges(ranges), loops, loop)
    if asked.engine_steps.height:
        tokens: TokenSteps | None = engine_token_steps(sequence, asked.engine_steps, asked.segments, asked.ledger)
    else:
        tokens = loop_token_steps(sequence, asked.segments, loop, timeline.host, asked.gpu, asked.ledger)
    window = GpuWindow(
        timeline=asked.gpu,
        ledger=asked.ledger,
        parts=Parts.of(*(span for _, span in analysed)) if selection.kind == "auto" else Parts.of(asked.span),
        loop=loop,
        segments=whole.segments,
        phases=phases,
        tokens=tokens,
        chosen=selection.kind in ("time", "nvtx"),
    )
    return window, [replace(window, parts=Parts.of(span), loop=own) for own, span in analysed]


def choose_window(timeline: Timeline, ledgers: list[Ledger], selection: Selection) -> Window:
    chosen = _chosen_gpus(timeline, selection.devices)
    spans = [(gpu, span) for gpu in chosen if (span := _asked_window(timeline, gpu, selection))]
    if chosen and not spans:
        first_ns, last_ns = min(gpu.extent.start_ns for gpu in chosen), max(gpu.extent.end_ns for gpu in chosen)
        raise OptionError(
            "the window holds no GPU time; "
            f"the GPU works from {units.timestamp(first_ns)} to {units.timestamp(last_ns)}"
        )
    structure_of = partial(_structure, timeline, ledgers, selection.step_marker)
    structures = parallel.each(lambda pair: structure_of(*pair), spans)
    stretches = _job_stretches(structures, marked=selection.step_marker is not None)
    if spans and not stretches and selection.step_marker is not None:
        raise OptionError(
            f"fewer than two ranges called {selection.step_marker!r} are followed by a kernel launch in the window, "
            "so they cannot mark steps; choose a range that repeats"
        )

    def gpu_window(asked: _Structure) -> tuple[GpuWindow, list[GpuWindow]]:
        whole = asked if asked.span == asked.gpu.extent else structure_of(asked.gpu, asked.gpu.extent)
        return _gpu_window(timeline, selection, stretches, asked, whole)

    if stretches and selection.kind == "auto":
        structures = [own for own in structures if not _is_lost(timeline, own, stretches)]
    windows = parallel.each(gpu_window, structures)
    parts = [
        Stretch(segment, Window([own[row] for _, own in windows if own[row].parts.total_ns]))
        for row, segment in enumerate(stretches if selection.kind == "auto" and len(stretches) > 1 else ())
    ]
    return Window([window for window, _ in windows], sorted(parts, key=lambda own: own.segment.span))
