"""Join repeated captures of one program, as `--capture-range-end=repeat` writes them, end to end."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import among, column
from nsys_diagnose.core.frames import filtered, frames_of, taken, with_columns
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.events.joining.files import MergedStacks, device_span, merged_capture, merged_frames, placed_in_time
from nsys_diagnose.events.launches import NO_CALL, CallIndex
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.trace import ISSUE_KINDS, MAX_PIDS, SYNC_KINDS, GpuEvents, HostEvents, Stack, Trace

_USE_BATCH = "to diagnose each use nsys-diagnose batch, and for before and after, nsys-diagnose compare"


def _in_turn(first: Trace, other: Trace) -> bool:
    """Whether one GPU ran both, one after the other. They then share a node, so their wall clocks agree."""
    shared = {gpu.uuid for gpu in first.gpus if gpu.uuid} & {gpu.uuid for gpu in other.gpus}
    if not shared or first.capture.zero_utc_ns is None or other.capture.zero_utc_ns is None:
        return False
    ours, theirs = device_span(first), device_span(other)
    later_ns = other.capture.zero_utc_ns - first.capture.zero_utc_ns
    return theirs.start_ns + later_ns >= ours.end_ns or theirs.end_ns + later_ns <= ours.start_ns


def _program(trace: Trace) -> tuple[list[str | None], set[int]]:
    return [gpu.uuid for gpu in trace.gpus], set(trace.device.ops["pid"].unique())


def are_repeats(traces: list[Trace], names: list[str]) -> bool:
    """Raises `InputError` if only some are, or if they are separate runs on one GPU."""
    pairs = list(combinations(range(len(traces)), 2))
    in_turn = [(first, other) for first, other in pairs if _in_turn(traces[first], traces[other])]
    if not in_turn:
        return False
    if len(in_turn) == len(pairs) and all(_program(trace) == _program(traces[0]) for trace in traces):
        return True
    first, other = (names[number] for number in in_turn[0])
    raise InputError(
        f"{first} and {other} ran one after the other on one GPU, and the traces are neither ranks of one job "
        f"nor all captures of one process; give one capture of each rank, or {_USE_BATCH}"
    )


def _trimmed(trace: Trace) -> tuple[Trace, Span]:
    """Without what starting and stopping the capture added, and the host's time that is left."""
    host, ops = trace.host, trace.device.ops
    rows = CallIndex(host.calls).rows(ops)
    # Launches still in flight when the capture stopped would look lost once the next capture's syncs follow them.
    kept = ~among(column(host.calls, "kind"), ISSUE_KINDS)
    kept[: None if rows.max() == NO_CALL else rows.max() + 1] = True
    calls = taken(host.calls, kept)
    work = taken(calls, among(column(calls, "kind"), [*ISSUE_KINDS, *SYNC_KINDS]))
    span = Spans.cover(work).hull if work.height else device_span(trace)
    # A range that leads up to the first launch, such as loading its batch, is part of the first step.
    leading = filtered(host.ranges, ~pl.col("library"), pl.col("start_ns") >= 0)
    span = Span(min([span.start_ns, *leading["start_ns"].head(1)]), span.end_ns)

    def inside(frame: pl.DataFrame) -> pl.DataFrame:
        if "start_ns" not in frame.columns:
            return frame
        overlapping = filtered(frame, pl.col("end_ns") > span.start_ns, pl.col("start_ns") < span.end_ns)
        return with_columns(overlapping, pl.col("start_ns", "end_ns").clip(*span))

    frames: dict[str, Any] = {name: inside(frame) for name, frame in frames_of(replace(host, calls=calls)).items()}
    return replace(trace, host=replace(host, **frames)), span


class _RepeatedStacks(MergedStacks):
    def __init__(self, traces: list[Trace], shifts_ns: list[int], first_ids: list[int]) -> None:
        super().__init__(traces, lambda frame, number: placed_in_time(frame, number, shifts_ns[number]))
        self._first_ids = first_ids

    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]:
        ids = column(calls, "correlation")
        capture = np.maximum(np.searchsorted(self._first_ids, ids) - 1, 0)
        own_ids = pl.Series(ids - np.take(self._first_ids, capture), dtype=pl.UInt32)
        return self._of_calls(calls.with_columns(correlation=own_ids), capture)


def _renumbered(frame: pl.DataFrame, first_id: int) -> pl.DataFrame:
    """Correlation ids can start again in each capture. 0 stands for none."""
    if "correlation" not in frame.columns:
        return frame
    ids = pl.col("correlation")
    return frame.with_columns(pl.when(ids > 0).then(ids + first_id).otherwise(ids))


def _highest_id(trace: Trace) -> int:
    return max(int(column(frame, "correlation").max(initial=0)) for frame in (trace.host.calls, trace.device.ops))


def join_repeats(captures: Sequence[Trace]) -> Trace:
    """Nothing is known of the time between captures, so it is cut out: each begins where the one before ends."""
    ordered = sorted(captures, key=lambda trace: (trace.capture.zero_utc_ns or 0) + device_span(trace).start_ns)
    trimmed = [_trimmed(trace) for trace in ordered]
    traces, shifts_ns, first_ids = [trace for trace, _ in trimmed], [0], [0]
    for (before, host_before), (after, host_after) in pairwise(trimmed):
        on_device_ns = device_span(before).end_ns - device_span(after).start_ns
        shifts_ns.append(shifts_ns[-1] + max(host_before.end_ns - host_after.start_ns, on_device_ns))
        first_ids.append(first_ids[-1] + _highest_id(before))
    if first_ids[-1] + _highest_id(traces[-1]) > np.iinfo(np.uint32).max:
        raise InputError(f"these captures hold too many CUDA calls to be joined; {_USE_BATCH}")

    def place(frame: pl.DataFrame, number: int) -> pl.DataFrame:
        return _renumbered(placed_in_time(frame, number, shifts_ns[number]), first_ids[number])

    stacks = _RepeatedStacks(traces, shifts_ns, first_ids)
    host = HostEvents(**merged_frames([trace.host for trace in traces], place), stacks=stacks, pids_per_file=MAX_PIDS)
    capture = replace(
        merged_capture([trace.capture for trace in traces]),
        duration_ns=sum(trace.capture.duration_ns or 0 for trace in traces) or None,
        repeat_shifts_ns=tuple(shifts_ns[1:]),
    )
    return Trace(traces[0].gpus, GpuEvents(**merged_frames([trace.device for trace in traces], place)), host, capture)
