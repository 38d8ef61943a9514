"""Join the traces of several ranks into one, as if a single capture had recorded them all."""

import re
from collections import Counter
from dataclasses import replace

import polars as pl

from nsys_diagnose.core.arrays import column
from nsys_diagnose.events.joining.alignment import Shift, align
from nsys_diagnose.events.joining.files import MergedStacks, merged_capture, merged_frames, placed_in_time, with_changes
from nsys_diagnose.events.joining.repeats import are_repeats, join_repeats
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.trace import PIDS_PER_FILE, THREADS_PER_FILE, Gpu, GpuEvents, HostEvents, Stack, Trace

MAX_FILES = 500  # process ids of all files must fit in 31 bits


def _placed(frame: pl.DataFrame, number: int, shift: Shift, first_gpu: int = 0) -> pl.DataFrame:
    """Two nodes can use the same process ids, so each file's get a range of their own."""
    return with_changes(
        placed_in_time(frame, number, shift.shift_ns),
        pid=pl.col("pid") % PIDS_PER_FILE + number * PIDS_PER_FILE,
        thread=pl.col("thread") % THREADS_PER_FILE + number * THREADS_PER_FILE,
        gpu=pl.col("gpu") + first_gpu,
    )


class _RankStacks(MergedStacks):
    def __init__(self, traces: list[Trace], shifts: list[Shift]) -> None:
        super().__init__(traces, lambda frame, number: _placed(frame, number, shifts[number]))

    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]:
        files = column(calls, "thread") // THREADS_PER_FILE
        return self._of_calls(calls.with_columns(pl.col("thread") % THREADS_PER_FILE), files)


def _gpus(traces: list[Trace], names: list[str], shifts: list[Shift]) -> tuple[Gpu, ...]:
    """A rank comes from MPI's records or, for a file with one GPU, from a name such as `run_rank3.sqlite`."""
    gpus = []
    for number, (trace, name) in enumerate(zip(traces, names, strict=True), 1):
        named = re.search(r"rank[_-]?(\d{1,9})", name, re.I) if len(trace.gpus) == 1 else None
        for gpu in trace.gpus:
            rank = int(named[1]) if gpu.rank is None and named else gpu.rank
            gpus.append(replace(gpu, key=f"file{number}-{gpu.key}", rank=rank, shift_ns=shifts[number - 1].shift_ns))
    uses = Counter(gpu.rank for gpu in gpus)
    return tuple(
        replace(gpu, key=f"rank{gpu.rank}") if gpu.rank is not None and uses[gpu.rank] == 1 else gpu for gpu in gpus
    )


def merge(traces: list[Trace], names: list[str]) -> tuple[Trace, list[Shift]]:
    if len(traces) == 1:
        return traces[0], []
    if len(traces) > MAX_FILES:
        raise InputError(f"there are {len(traces):,} traces, and a job can have {MAX_FILES}; give some of the ranks")
    if are_repeats(traces, names):
        return join_repeats(traces), []
    shifts = align(traces, names)
    first_gpus = [sum(len(trace.gpus) for trace in traces[:number]) for number in range(len(traces))]

    def place(frame: pl.DataFrame, number: int) -> pl.DataFrame:
        return _placed(frame, number, shifts[number], first_gpus[number])

    device = GpuEvents(**merged_frames([trace.device for trace in traces], place, share_gpus=False))
    host = HostEvents(**merged_frames([trace.host for trace in traces], place), stacks=_RankStacks(traces, shifts))
    capture = replace(
        merged_capture([trace.capture for trace in traces]),
        file_count=len(traces),
        duration_ns=max(trace.capture.duration_ns or 0 for trace in traces) or None,
        cpu_cores=None,  # the files do not say which of them shared a machine
    )
    return Trace(_gpus(traces, names, shifts), device, host, capture), shifts
