"""What is wrong with the data."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from nsys_diagnose import units
from nsys_diagnose.arrays import column
from nsys_diagnose.result import DataWarning
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.build import GpuTimeline
from nsys_diagnose.timeline.clocks import NOTABLE_OFFSET_NS
from nsys_diagnose.timeline.launches import NO_CALL
from nsys_diagnose.trace import PIDS_PER_FILE, OpKind

MIN_LOST_SHARE = 0.001  # of the launches; fewer lost records change no figure in the report
MAX_OVERLAPPED = 50  # launches; dependent launch lets only a few neighbours on one stream overlap
MAX_SUSPECTS = 20  # the longest operations; the others that overlap this many are on streams of their own


def _clock(gpu: GpuTimeline) -> str | None:
    offset_ns, misfit_ns = gpu.clock.offset_ns, gpu.clock.misfit_ns
    if max(abs(offset_ns), misfit_ns) <= NOTABLE_OFFSET_NS:
        return None
    text = f"{gpu.gpu.key} is {units.duration(abs(offset_ns))} {'ahead' if offset_ns > 0 else 'behind'}"
    if misfit_ns > NOTABLE_OFFSET_NS:
        text += f" (no constant fits within {units.duration(misfit_ns)}, so waits that short are unexplained)"
    return text


def _overrun(gpu: GpuTimeline) -> str | None:
    """A stream runs its launches in turn, so an operation cannot outlast many that were launched behind it."""
    ops = gpu.ops
    start_ns, end_ns = column(ops, "start_ns"), column(ops, "end_ns")
    rows = np.flatnonzero(end_ns[:-MAX_OVERLAPPED] > start_ns[MAX_OVERLAPPED:])
    for row in rows[np.argsort(start_ns[rows] - end_ns[rows], kind="stable")[:MAX_SUSPECTS]].tolist():
        op = ops.row(row, named=True)
        during = ops[row : int(np.searchsorted(start_ns, end_ns[row]))].select("call", "pid", "stream")
        behind = during.filter(pl.col("call") > op["call"], pid=op["pid"], stream=op["stream"])["call"].n_unique()
        if op["stream"] and op["call"] != NO_CALL and behind >= MAX_OVERLAPPED:
            when = units.timestamp(op["start_ns"] - gpu.gpu.shift_ns)
            return f"On {gpu.gpu.key}, an operation at {when} outlasts {behind:,} later launches of its own stream"
    return None


def _files_without_work(study: Study) -> int:
    if study.trace.file_count == 1:
        return 0
    return study.trace.file_count - len({gpu.ops["pid"][0] // PIDS_PER_FILE for gpu in study.timeline.gpus})


def _faults(study: Study) -> Iterator[tuple[str, str]]:
    """Code and message."""
    if study.lost_share >= MIN_LOST_SHARE:
        lost = f"{len(study.timeline.lost_calls):,} of {study.launch_count:,} launches"
        yield (
            "lost_events",
            f"{lost} finished but have no GPU record. Time around them counts as unexplained, not idle.",
        )
    if clocks := [text for scope in study.scopes if (text := _clock(scope.timeline))]:
        corrected = "This report corrects it; Nsight's GUI shows the GPU rows shifted."
        yield "clock_offset", f"Against the host's clock, {', '.join(clocks)}. {corrected}"
    if any(scope.timeline.ops.select((pl.col("kind") == OpKind.GRAPH).any()).item() for scope in study.scopes):
        opaque = "They count as compute, and their kernels and inner gaps are not visible."
        remedy = "Capture with --cuda-graph-trace=node to see inside."
        yield "graph_level_trace", f"CUDA graphs were traced whole. {opaque} {remedy}"
    for table, count in sorted(study.trace.dropped_rows.items()):
        yield "dropped_rows", f"{units.count(count, 'row')} of {table} had unusable times or ids, and went unused."
    for what, count in sorted(study.trace.missing_values.items()):
        yield (
            "missing_values",
            f"The export lacks {what} for {units.count(count, 'row')}, so causes and gains may be wrong.",
        )
    if overruns := [text for scope in study.scopes if (text := _overrun(scope.timeline))]:
        yield "impossible_times", f"{overruns[0]}. Its times look damaged, and the figures count it as it stands."
    if silent := _files_without_work(study):
        message = f"{silent} of the {study.trace.file_count} traces hold no GPU work, and are left out."
        yield "rank_without_gpu_work", message
    if study.trace.partial:
        message = "Only the chosen window and 5 s on each side were read, so the time before and after it is not whole."
        yield "partial_read", message
    if study.may_hide_mpi:
        message = "Several processes run, and MPI was not traced: host code and syncs here may really be communication."
        yield "untraced_communication", f"{message} Capture with --trace=cuda,mpi."
    if study.window_ns and not study.replay.trusted and not study.too_much_lost:
        yield "replay_mismatch", "The recorded dependencies do not reproduce this trace, so gains are only ceilings."


def trace_warnings(study: Study) -> tuple[DataWarning, ...]:
    return tuple(DataWarning(code=code, message=message) for code, message in _faults(study))
