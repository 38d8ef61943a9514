"""Join the traces of several ranks into one, as if a single capture had recorded them all."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from nsys_diagnose.analysis.ranks.alignment import Shift, align
from nsys_diagnose.core.frames import concat_events
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.trace import (
    PIDS_PER_FILE,
    THREADS_PER_PID,
    CaptureInfo,
    Gpu,
    GpuEvents,
    HostEvents,
    Stack,
    Trace,
)

MAX_FILES = 500  # process ids of all files must fit in 31 bits
_STACKS_PER_FILE = 1 << 40


def _placed(frame: pl.DataFrame, number: int, shift: Shift, first_gpu: int = 0) -> pl.DataFrame:
    """Two nodes can use the same process ids, so each file's get a range of their own."""
    changes = {
        "start_ns": pl.col("start_ns") + shift.shift_ns,
        "end_ns": pl.col("end_ns") + shift.shift_ns,
        "pid": pl.col("pid") % PIDS_PER_FILE + number * PIDS_PER_FILE,
        "thread": pl.col("thread") % (PIDS_PER_FILE * THREADS_PER_PID) + number * PIDS_PER_FILE * THREADS_PER_PID,
        "gpu": pl.col("gpu") + first_gpu,
        "stack": pl.col("stack") + number * _STACKS_PER_FILE,
    }
    return frame.with_columns(
        change.cast(frame.schema[name]) for name, change in changes.items() if name in frame.columns
    )


class _MergedStacks:
    """Implements `trace.Stacks` over several files."""

    def __init__(self, traces: list[Trace], shifts: list[Shift]) -> None:
        self._stacks, self._shifts = [trace.host.stacks for trace in traces], shifts

    def _samples(self, frames: list[pl.DataFrame]) -> pl.DataFrame:
        return concat_events([_placed(frame, number, self._shifts[number]) for number, frame in enumerate(frames)])

    def _fetch(self, ids: Sequence[int], fetchers: list[Callable[[Sequence[int]], list[Stack]]]) -> list[Stack]:
        ids_by_file = [
            [stack_id % _STACKS_PER_FILE for stack_id in ids if stack_id // _STACKS_PER_FILE == number]
            for number in range(len(fetchers))
        ]
        return [
            stack
            for fetch, file_ids in zip(fetchers, ids_by_file, strict=True)
            if file_ids
            for stack in fetch(file_ids)
        ]

    def cpu_samples(self) -> pl.DataFrame:
        return self._samples([stacks.cpu_samples() for stacks in self._stacks])

    def python_samples(self) -> pl.DataFrame:
        return self._samples([stacks.python_samples() for stacks in self._stacks])

    def cpu_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._fetch(ids, [stacks.cpu_stacks for stacks in self._stacks])

    def python_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._fetch(ids, [stacks.python_stacks for stacks in self._stacks])

    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]:
        thread, threads_per_file = pl.col("thread"), PIDS_PER_FILE * THREADS_PER_PID
        by_file = calls.with_columns(thread % threads_per_file, file=thread // threads_per_file).group_by(
            "file", maintain_order=True
        )
        return [
            stack
            for (number,), file_calls in by_file
            for stack in self._stacks[number].call_stacks(file_calls.drop("file"))
        ]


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


def _capture(captures: list[CaptureInfo]) -> CaptureInfo:
    return replace(
        captures[0],
        file_count=len(captures),
        duration_ns=max(capture.duration_ns or 0 for capture in captures) or None,
        dropped_rows=dict(sum((Counter(capture.dropped_rows) for capture in captures), Counter[str]())),
        missing_values=dict(sum((Counter(capture.missing_values) for capture in captures), Counter[str]())),
        uses_managed_memory=any(capture.uses_managed_memory for capture in captures),
        prefetches_managed_memory=any(capture.prefetches_managed_memory for capture in captures),
        cpu_cores=None,  # the files do not say which of them shared a machine
    )


def merge(traces: list[Trace], names: list[str]) -> tuple[Trace, list[Shift]]:
    if len(traces) == 1:
        return traces[0], []
    if len(traces) > MAX_FILES:
        raise InputError(f"there are {len(traces):,} traces, and a job can have {MAX_FILES}; give some of the ranks")
    shifts = align(traces, names)
    first_gpus = [sum(len(trace.gpus) for trace in traces[:number]) for number in range(len(traces))]

    def frames(parts: list[GpuEvents] | list[HostEvents]) -> dict[str, Any]:
        names = [name for name, value in vars(parts[0]).items() if isinstance(value, pl.DataFrame)]
        return {
            name: concat_events(
                [
                    _placed(getattr(part, name), number, shifts[number], first_gpus[number])
                    for number, part in enumerate(parts)
                ]
            )
            for name in names
        }

    device = GpuEvents(**frames([trace.device for trace in traces]))
    host = HostEvents(**frames([trace.host for trace in traces]), stacks=_MergedStacks(traces, shifts))
    return Trace(_gpus(traces, names, shifts), device, host, _capture([trace.capture for trace in traces])), shifts
