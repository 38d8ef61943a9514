"""A trace that one process reads for another."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.core.once import once
from nsys_diagnose.model.trace import GpuEvents, HostEvents, Stack
from nsys_diagnose.readers.inputs import ReadFile, open_tables, read_file
from nsys_diagnose.readers.memory import within_memory
from nsys_diagnose.readers.nsys.export import Export
from nsys_diagnose.readers.nsys.samples import ExportStacks

Events = TypeVar("Events", GpuEvents, HostEvents)


class _FarStacks:
    """Implements `trace.Stacks`. The samples travel, and the file is opened again only if a stack is asked for."""

    scratch: ExitStack

    def __init__(self, stacks: ExportStacks, path: Path) -> None:
        self._path, self._has_call_stacks = path, stacks.has_call_stacks
        self._cpu_samples, self._python_samples = stacks.cpu_samples(), stacks.python_samples()

    _opened = once["_FarStacks", ExportStacks](lambda own: ExportStacks(Export(open_tables(own._path, own.scratch))))

    def cpu_samples(self) -> pl.DataFrame:
        return self._cpu_samples

    def python_samples(self) -> pl.DataFrame:
        return self._python_samples

    def cpu_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._opened.cpu_stacks(ids)

    def python_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._opened.python_stacks(ids)

    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]:
        return self._opened.call_stacks(calls) if self._has_call_stacks else [()] * calls.height


def read_to_send(path: Path) -> ReadFile:
    """With nothing in it that refers to an open file."""
    with within_memory(None), ExitStack() as scratch:
        read = read_file(path, scratch)
        if read.trace and isinstance(stacks := read.trace.host.stacks, ExportStacks):
            return read._replace(
                trace=replace(read.trace, host=replace(read.trace.host, stacks=_FarStacks(stacks, path)))
            )
        return read


def _within_budget(events: Events) -> Events:
    kept = {name: frames.joined(frames.in_blocks(pl.DataFrame, own)) for name, own in frames.frames_of(events).items()}
    return replace(events, **kept)  # type: ignore[arg-type]


def received(read: ReadFile, scratch: ExitStack) -> ReadFile:
    """With its events in this process's scratch files, if memory is short."""
    if (trace := read.trace) is None:
        return read
    if isinstance(trace.host.stacks, _FarStacks):
        trace.host.stacks.scratch = scratch
    return read._replace(trace=replace(trace, device=_within_budget(trace.device), host=_within_budget(trace.host)))
