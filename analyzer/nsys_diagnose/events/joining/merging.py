"""Join the traces of several ranks into one, as if a single capture had recorded them all."""

import re
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.frames import frames_of
from nsys_diagnose.events.joining.alignment import Shift, align
from nsys_diagnose.events.joining.files import MergedStacks, merged_capture, merged_frames, placed_in_time, with_changes
from nsys_diagnose.events.joining.repeats import are_repeats, join_repeats
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.trace import THREADS_PER_PID, Gpu, GpuEvents, HostEvents, Stack, Trace

MAX_FILES = 8192
PIDS_PER_FILE = 2**31 // MAX_FILES  # processes that run together have ids that are far closer than this
THREADS_PER_FILE = PIDS_PER_FILE * THREADS_PER_PID


def _placed(frame: pl.DataFrame, number: int, shift: Shift, first_gpu: int = 0) -> pl.DataFrame:
    """Two nodes can use the same process ids, so each file's get a range of their own."""
    return with_changes(
        placed_in_time(frame, number, shift.shift_ns),
        pid=pl.col("pid") % PIDS_PER_FILE + number * PIDS_PER_FILE,
        thread=pl.col("thread") % THREADS_PER_FILE + number * THREADS_PER_FILE,
        gpu=pl.col("gpu") + first_gpu,
    )


def _recorded_pids(traces: list[Trace]) -> dict[int, int]:
    recorded = {}
    for number, trace in enumerate(traces):
        threads = (column(frame, "thread") for frame in frames_of(trace.host).values() if "thread" in frame.columns)
        pids = [blocks.distinct(own) // THREADS_PER_PID for own in threads if len(own)]
        for pid in np.concatenate([*pids, blocks.distinct(column(trace.device.ops, "pid"))]).tolist():
            recorded[pid % PIDS_PER_FILE + number * PIDS_PER_FILE] = pid
    return recorded


class _RankStacks(MergedStacks):
    def __init__(self, traces: list[Trace], shifts: list[Shift], recorded_pids: dict[int, int]) -> None:
        super().__init__(traces, lambda frame, number: _placed(frame, number, shifts[number]))
        self._recorded_pids = recorded_pids

    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]:
        pids, tids = np.divmod(column(calls, "thread"), THREADS_PER_PID)
        recorded = np.array([self._recorded_pids[pid] for pid in pids.tolist()], dtype=np.int64)
        threads = pl.Series(recorded * THREADS_PER_PID + tids)
        return self._of_calls(calls.with_columns(thread=threads), pids // PIDS_PER_FILE)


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
        raise InputError(f"there are {len(traces):,} traces, and a job can have {MAX_FILES:,}; give some of the ranks")
    if are_repeats(traces, names):
        return join_repeats(traces), []
    shifts = align(traces, names)
    first_gpus = [0, *accumulate(len(trace.gpus) for trace in traces)]

    def place(frame: pl.DataFrame, number: int) -> pl.DataFrame:
        return _placed(frame, number, shifts[number], first_gpus[number])

    device = GpuEvents(**merged_frames([trace.device for trace in traces], place, share_gpus=False))
    recorded_pids = _recorded_pids(traces)
    stacks = _RankStacks(traces, shifts, recorded_pids)
    host = HostEvents(
        **merged_frames([trace.host for trace in traces], place), stacks=stacks, pids_per_file=PIDS_PER_FILE
    )
    capture = replace(
        merged_capture([trace.capture for trace in traces]),
        file_count=len(traces),
        recorded_pids=recorded_pids,
        duration_ns=max(trace.capture.duration_ns or 0 for trace in traces) or None,
        cpu_cores=None,  # the files do not say which of them shared a machine
    )
    return Trace(_gpus(traces, names, shifts), device, host, capture), shifts
