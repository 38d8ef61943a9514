"""What is wrong with the data."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, units
from nsys_diagnose.core.arrays import columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import GpuTimeline, Timeline
from nsys_diagnose.events.clocks import NOTABLE_OFFSET_NS
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.events.lost_records import LostRecords
from nsys_diagnose.findings.missing_records import may_hide_mpi
from nsys_diagnose.findings.rule import MIN_FINDING_SHARE, RuleOutcome
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.result import DataWarning
from nsys_diagnose.model.trace import CaptureInfo, OpKind
from nsys_diagnose.program.collectives import is_lone_rank, untraced_processes
from nsys_diagnose.program.window import GpuWindow, Window
from nsys_diagnose.topics.kernels.traits import TraitNeeds
from nsys_diagnose.topics.lines import LineNeeds
from nsys_diagnose.topics.operators.operators import Operators

MIN_LOST_SHARE = 0.001  # of the launches; fewer lost records change no figure in the report
MIN_UNLAUNCHED_SHARE = 0.1  # of the operations; fewer hardly show in the tables of ranges and lines
MIN_SLOWED_SHARE = 0.1  # of the window in waits for the host; with less, a slower host changes no advice
MIN_QUEUED, MIN_QUEUED_SHARE = 10, 0.1  # launches; any capture can end with a few in flight
MIN_COVERED_SHARE = 0.9  # of the window; a decoder is idle at its ends
MAX_OVERLAPPED = 50  # launches; dependent launch lets only a few neighbours on one stream overlap
MAX_SUSPECTS = 20  # the longest operations; the others that overlap this many are on streams of their own


class CaptureNeeds(TraitNeeds, LineNeeds, Protocol):
    lost_in_trace: LostRecords
    operators: Operators
    outcomes: list[RuleOutcome]
    reader_warnings: tuple[DataWarning, ...]


def _clock(gpu: GpuWindow) -> str | None:
    clock = gpu.timeline.clock
    offset_ns, misfit_ns = clock.offset_ns, clock.misfit_in(gpu.span)
    parts = []
    if abs(offset_ns) > NOTABLE_OFFSET_NS:
        parts.append(f"is {units.duration(abs(offset_ns))} {'ahead' if offset_ns > 0 else 'behind'}")
    if misfit_ns > NOTABLE_OFFSET_NS:
        parts.append(f"wanders by {units.duration(misfit_ns)} in places (shorter waits there are unexplained)")
    return f"{gpu.device.key} {' and '.join(parts)}" if parts else None


def _lost(run: CaptureNeeds) -> Iterator[tuple[str, str]]:
    lost, whole = run.lost, run.lost_in_trace
    if max(whole.share, lost.share) < MIN_LOST_SHARE:
        return
    share = f"{whole.count:,} of {whole.launch_count:,} launches finished but have no GPU record."
    if whole.events:
        counts = f"Nsight Systems collected {whole.events.collected:,} of the {whole.events.produced:,} CUDA events"
        yield "lost_events", f"{counts} produced. The figures are of those alone, and idle time may be lost work."
    elif not lost.count:
        yield "lost_events", f"{share} All of them lie outside the window, and do not affect its figures."
    else:
        inside = f" The window holds {lost.count:,} of them." if lost.count < whole.count else ""
        counted = " Time around them counts as unexplained, not idle." * (
            run.window.share(Reason.LOST_RECORD) >= MIN_FINDING_SHARE
        )
        silent = set(run.timeline.launch_calls).difference(*(gpu.pids for gpu in run.timeline.gpus))
        unseen = f" {units.count(len(silent), 'process', 'processes')} kept no GPU record: no figure has that work."
        yield "lost_events", f"{share}{inside}{counted}{unseen * bool(silent)}"
    if version := run.capture.unsupported_driver:
        cause = f"Records are missing, and Nsight Systems said that it does not support this driver (CUDA {version})."
        yield "unsupported_driver", f"{cause} Capture again with an nsys that is as new as the driver."


def _still_queued(run: CaptureNeeds) -> int:
    """The launches after the last one that has a GPU record, where they are a notable part of a single pass."""
    if run.window.leader or len(run.window.gpus) != 1 or run.lost_in_trace.count:
        return 0
    last, launches = run.window.gpus[0].timeline.latest_call[-1], run.timeline.launch_calls.values()
    count = sum(len(rows) - int(rows.searchsorted(last, "right")) for rows in launches)
    return count if last != NO_CALL and count >= max(MIN_QUEUED, MIN_QUEUED_SHARE * sum(map(len, launches))) else 0


def _decoder_coverage(run: CaptureNeeds) -> float:
    """Of the window, the part between the first and the last record of a video decoder's call. 1 with none there."""
    calls = catalogue.named(run.timeline.host.ranges, "label", catalogue.VIDEO_DECODER_RANGE).filter("library")
    if calls.is_empty() or not run.window.gpus:
        return 1
    parts, hull = run.window.gpus[0].parts, Spans.cover(calls).hull
    return parts.clip(Spans.of([hull.start_ns], [hull.end_ns])).total_ns / max(parts.total_ns, 1) or 1


def host_is_slowed(window: Window, capture: CaptureInfo) -> bool:
    """Whether the profiler's own options may be why the GPU waits for the host."""
    share = window.share(Cause.LAUNCH_OVERHEAD, Cause.HOST_CODE, Cause.SYNC)
    return share >= MIN_SLOWED_SHARE and bool(capture.slowing_options)


def _unseen_ranks(timeline: Timeline, world_size: int | None) -> str | None:
    if count := untraced_processes(timeline):
        ranks = "1 process looks like a rank but has" if count == 1 else f"{count:,} processes look like ranks but have"
        remedy = "Run nsys once for each rank, or call cudaProfilerStart() in every rank."
        return f"{ranks} no CUDA records. Such a rank is untraced, not idle, and is left out. {remedy}"
    if is_lone_rank(timeline):
        unseen = "This is one rank of a job whose other ranks are untraced"
        return f"{unseen}, so waiting for them cannot be told from transfer. Give their traces too."
    if 1 < (traced := len(timeline.gpus)) < (world_size or 0):
        unseen = f"Only {traced:,} of the job's {world_size:,} ranks are traced"
        return f"{unseen}, so waiting for the others counts as transfer. Give their traces too."
    return None


def _joined(shifts_ns: tuple[int, ...]) -> str:
    listed = ", ".join(units.timestamp(shift_ns) for shift_ns in shifts_ns)
    joined = f"{len(shifts_ns) + 1} captures of one process are joined end to end, without the time between them."
    return f"{joined} Times are the first capture's; to find one in a later capture, subtract its shift: {listed}."


def _overrun(gpu: GpuTimeline) -> str | None:
    """A stream runs its launches in turn, so an operation cannot outlast many that were launched behind it."""
    ops = gpu.ops
    start_ns, end_ns = columns(ops, "start_ns", "end_ns")
    rows = blocks.rows_where(np.greater, end_ns[:-MAX_OVERLAPPED], start_ns[MAX_OVERLAPPED:])
    for row in rows[np.argsort(start_ns[rows] - end_ns[rows], kind="stable")[:MAX_SUSPECTS]].tolist():
        op = ops.row(row, named=True)
        during = ops[row : int(np.searchsorted(start_ns, end_ns[row]))].select("call", "pid", "stream")
        behind = during.filter(pl.col("call") > op["call"], pid=op["pid"], stream=op["stream"])["call"].n_unique()
        if op["stream"] and op["call"] != NO_CALL and behind >= MAX_OVERLAPPED:
            when = units.timestamp(op["start_ns"] - gpu.device.shift_ns)
            return f"On {gpu.device.key}, an operation at {when} outlasts {behind:,} later launches of its own stream"
    return None


def trace_problems(run: CaptureNeeds) -> Iterator[tuple[str, str]]:
    """The code and the message of each warning."""
    window, capture = run.window, run.capture
    yield from _lost(run)
    if capture.is_thinned:
        thinned = "The operators' numbers show that most events are missing from the file. The figures are of the rest"
        yield "thinned_trace", f"{thinned}: idle time may be missing work, and so may whatever seems to run alone."
    if (share := _decoder_coverage(run)) < MIN_COVERED_SHARE:
        partly = f"The video decoder's calls were recorded for only {units.percent(share)} of the window"
        yield (
            "partial_decoder_calls",
            f"{partly}. If it decodes throughout, their shares and counts a step are too low.",
        )
    if count := _still_queued(run):
        queued = f"The recording stopped with {units.count(count, 'launch', 'launches')} still queued"
        yield "cut_short", f"{queued}, so the end of the work is missing. Synchronise this GPU before it stops."
    if (share := window.unlaunched_share) >= MIN_UNLAUNCHED_SHARE and not run.lost.too_many:
        lacks = f"{units.percent(share)} of the window's operations have no launch record"
        lacks += ", as when they were queued before the capture began"
        yield "missing_launches", f"{lacks}. They count as outside all ranges, and at no line of code."
    if host_is_slowed(window, capture):
        slows = f"The trace was recorded with {', '.join(capture.slowing_options)}. That slows the host, which inflates"
        yield "profiler_slows_host", f"{slows} launch overhead, host code and their gains. Check with a plain trace."
    if clocks := [text for gpu in window.gpus if (text := _clock(gpu))]:
        corrected = "This report corrects a constant offset; the profiler's own viewer shows the GPU rows shifted."
        yield "clock_offset", f"Against the host's clock, {', '.join(clocks)}. {corrected}"
    if any(gpu.timeline.ops_of([OpKind.GRAPH]).height for gpu in window.gpus):
        opaque = "They count as compute, and their kernels and inner gaps are not visible."
        remedy = "Capture with --cuda-graph-trace=node to see inside."
        yield "graph_level_trace", f"CUDA graphs were traced whole. {opaque} {remedy}"
    for table, count in sorted(capture.dropped_rows.items()):
        rows = f"{units.count(count, 'row')} of {table}"
        yield "dropped_rows", f"{rows} had unusable or repeated times or ids, and went unused."
    if count := capture.unreadable_events:
        yield "unreadable_events", f"At least {units.count(count, 'event')} could not be read at all, and went unused."
    if untraced_ns := max((gpu.ledger.pieces[Reason.NOT_TRACED].total_ns for gpu in window.gpus), default=0):
        paused = f"For {units.duration(untraced_ns)} the program's steps went on, and CUDA was not traced."
        yield "collection_paused", f"{paused} That time is unexplained, not idle, and is in no step."
    for what, count in sorted(capture.missing_values.items()):
        lacks = f"The export lacks {what} for {units.count(count, 'row')}"
        yield "missing_values", f"{lacks}, so causes and gains may be wrong."
    if overruns := [text for gpu in window.gpus if (text := _overrun(gpu.timeline))]:
        yield "impossible_times", f"{overruns[0]}. Its times look damaged, and the figures count it as it stands."
    files_with_work = len({gpu.ops["pid"][0] // run.timeline.host.pids_per_file for gpu in run.timeline.gpus})
    if capture.file_count > 1 and (left_out := capture.file_count - files_with_work):
        yield "rank_without_gpu_work", f"Left out, with no GPU work: {left_out} of the {capture.file_count} traces."
    if unseen := _unseen_ranks(run.timeline, capture.world_size):
        yield "untraced_ranks", unseen
    if capture.repeat_shifts_ns:
        yield "repeated_captures", _joined(capture.repeat_shifts_ns)
    if may_hide_mpi(run):
        message = "Several processes run, and MPI was not traced: host code and syncs here may really be communication."
        yield "untraced_communication", f"{message} Capture with nsys profile --trace=cuda,mpi."
    if run.replay and not run.replay.trusted and not run.lost.too_many:
        message = "The recorded dependencies do not explain this trace's timing, so gains are only rough bounds."
        yield "replay_mismatch", message
