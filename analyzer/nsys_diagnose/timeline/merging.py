"""Join the traces of several ranks into one, as if a single capture had recorded them all."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import polars as pl

from nsys_diagnose.errors import InputError
from nsys_diagnose.timeline.alignment import Shift, align
from nsys_diagnose.timeline.joining import joined
from nsys_diagnose.trace import PIDS_PER_FILE, THREADS_PER_PID, Gpu, Stack, Trace

MAX_FILES = 500  # process ids of all files must fit in 31 bits
_STACKS_PER_FILE = 1 << 40
_FRAMES = ("ops", "calls", "stream_refs", "ranges", "os_calls", "mpi_calls", "overhead", "faults", "metrics")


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
        self._stacks, self._shifts = [trace.stacks for trace in traces], shifts

    def _samples(self, frames: list[pl.DataFrame]) -> pl.DataFrame:
        return joined([_placed(frame, number, self._shifts[number]) for number, frame in enumerate(frames)])

    def _fetch(self, ids: Sequence[int], fetchers: list[Callable[[Sequence[int]], list[Stack]]]) -> list[Stack]:
        own_ids = [
            [own % _STACKS_PER_FILE for own in ids if own // _STACKS_PER_FILE == number]
            for number in range(len(fetchers))
        ]
        return [stack for fetch, own in zip(fetchers, own_ids, strict=True) if own for stack in fetch(own)]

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
        return [stack for (number,), own in by_file for stack in self._stacks[number].call_stacks(own.drop("file"))]


def _gpus(traces: list[Trace], names: list[str], shifts: list[Shift]) -> tuple[Gpu, ...]:
    """A rank comes from MPI's records or, for a file with one GPU, from a name such as `run_rank3.sqlite`."""
    found = []
    for number, (trace, name) in enumerate(zip(traces, names, strict=True), 1):
        named = re.search(r"rank[_-]?(\d{1,9})", name, re.I) if len(trace.gpus) == 1 else None
        for gpu in trace.gpus:
            rank = int(named[1]) if gpu.rank is None and named else gpu.rank
            found.append(replace(gpu, key=f"file{number}-{gpu.key}", rank=rank, shift_ns=shifts[number - 1].shift_ns))
    uses = Counter(gpu.rank for gpu in found)
    return tuple(
        replace(gpu, key=f"rank{gpu.rank}") if gpu.rank is not None and uses[gpu.rank] == 1 else gpu for gpu in found
    )


def merge(traces: list[Trace], names: list[str]) -> tuple[Trace, list[Shift]]:
    if len(traces) == 1:
        return traces[0], []
    if len(traces) > MAX_FILES:
        raise InputError(f"there are {len(traces):,} traces, and a job can have {MAX_FILES}; give some of the ranks")
    shifts = align(traces, names)
    first_gpus = [sum(len(trace.gpus) for trace in traces[:number]) for number in range(len(traces))]
    frames = {
        name: joined(
            [
                _placed(getattr(trace, name), number, shifts[number], first_gpus[number])
                for number, trace in enumerate(traces)
            ]
        )
        for name in _FRAMES
    }
    merged = replace(
        traces[0],
        gpus=_gpus(traces, names, shifts),
        file_count=len(traces),
        capture_ns=max(trace.capture_ns or 0 for trace in traces) or None,
        stacks=_MergedStacks(traces, shifts),
        dropped_rows=dict(sum((Counter(trace.dropped_rows) for trace in traces), Counter[str]())),
        missing_values=dict(sum((Counter(trace.missing_values) for trace in traces), Counter[str]())),
        uses_managed_memory=any(trace.uses_managed_memory for trace in traces),
        prefetches_managed_memory=any(trace.prefetches_managed_memory for trace in traces),
        cpu_cores=None,  # the files do not say which of them shared a machine
        **frames,  # type: ignore[arg-type]
    )
    return merged, shifts
