"""What it takes to make one trace of several files, be they ranks or repeated captures."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from nsys_diagnose.core.arrays import Ints, column, groups
from nsys_diagnose.core.frames import Place, appended, concat_events, frames_of
from nsys_diagnose.core.intervals import Span
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.model.trace import CaptureInfo, EventCounts, GpuEvents, HostEvents, Stack, Trace

_STACKS_PER_FILE = 1 << 40


def device_span(trace: Trace) -> Span:
    """From the start of the first operation to the end of the last."""
    return Span(int(column(trace.device.ops, "start_ns")[0]), int(column(trace.device.ops, "end_ns").max()))


def with_changes(frame: pl.DataFrame, **changes: pl.Expr) -> pl.DataFrame:
    """Applies those whose column the frame has, and keeps its type."""
    return frame.with_columns(
        change.cast(frame.schema[name]) for name, change in changes.items() if name in frame.columns
    )


def placed_in_time(frame: pl.DataFrame, number: int, shift_ns: int) -> pl.DataFrame:
    """A frame of one file on the common time axis, with stack ids that tell its file."""
    times = {name: pl.col(name) + shift_ns for name in ("start_ns", "end_ns")}
    return with_changes(frame, **times, stack=pl.col("stack") + number * _STACKS_PER_FILE)


def merged_frames(parts: list[GpuEvents] | list[HostEvents], place: Place, share_gpus: bool = True) -> dict[str, Any]:
    """Each kind of frame of several files as one."""
    joins = dict.fromkeys(frames_of(parts[0]), concat_events) | ({} if share_gpus else {"ops": appended})
    return {name: join([getattr(part, name) for part in parts], place) for name, join in joins.items()}


class MergedStacks:
    """The sampled stacks of several files. `place` moves the samples of one, given its number."""

    def __init__(self, traces: list[Trace], place: Place) -> None:
        self.stacks, self._place = [trace.host.stacks for trace in traces], place

    def _fetch(self, ids: Sequence[int], fetchers: list[Callable[[Sequence[int]], list[Stack]]]) -> list[Stack]:
        places = [divmod(own, _STACKS_PER_FILE) for own in ids]
        fetched = {number: iter(fetchers[number](own)) for number, own in grouped(places).items()}
        return [next(fetched[number]) for number, _ in places]

    def _of_calls(self, calls: pl.DataFrame, files: Ints) -> list[Stack]:
        """`calls` are as their own files have them."""
        fetched = {number: iter(self.stacks[number].call_stacks(calls[rows])) for number, rows in groups(files)}
        return [next(fetched[number]) for number in files.tolist()]

    def cpu_samples(self) -> pl.DataFrame:
        return concat_events([stacks.cpu_samples() for stacks in self.stacks], self._place)

    def python_samples(self) -> pl.DataFrame:
        return concat_events([stacks.python_samples() for stacks in self.stacks], self._place)

    def cpu_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._fetch(ids, [stacks.cpu_stacks for stacks in self.stacks])

    def python_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._fetch(ids, [stacks.python_stacks for stacks in self.stacks])


def merged_capture(captures: list[CaptureInfo]) -> CaptureInfo:
    counts = [capture.event_counts for capture in captures if capture.event_counts]
    return replace(
        captures[0],
        dropped_rows=dict(sum((Counter(capture.dropped_rows) for capture in captures), Counter[str]())),
        missing_values=dict(sum((Counter(capture.missing_values) for capture in captures), Counter[str]())),
        unreadable_events=sum(capture.unreadable_events for capture in captures),
        uses_managed_memory=any(capture.uses_managed_memory for capture in captures),
        prefetches_managed_memory=any(capture.prefetches_managed_memory for capture in captures),
        event_counts=EventCounts(*map(sum, zip(*counts, strict=True))) if counts else None,
        is_thinned=any(capture.is_thinned for capture in captures),
        sampling_refused=any(capture.sampling_refused for capture in captures),
        unsupported_driver=next(filter(None, (capture.unsupported_driver for capture in captures)), None),
    )
