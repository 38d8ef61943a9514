"""Make one trace of a sample's stretches, as if the program had run only those steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose.analysis.sampling.seams import Cut, busiest_launches, find_cuts
from nsys_diagnose.analysis.timeline.launches import NO_CALL, at_calls, call_rows, with_calls
from nsys_diagnose.core.arrays import Flags, Ints, among, column, sorting_order
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.model.stretches import Axis, JoinedSample, SamplePlan
from nsys_diagnose.model.trace import (
    ISSUE_KINDS,
    SYNC_KINDS,
    THREADS_PER_PID,
    CallKind,
    GpuEvents,
    HostEvents,
    OpKind,
    Stack,
    Stacks,
    Trace,
)

# What makes an event that one stretch leaves open the same as one that the next finds open.
_IDENTITY = ("thread", "gpu", "context", "signature", "state", "label", "name")


def _stretches(ops: pl.DataFrame, calls: pl.DataFrame, plan: SamplePlan) -> tuple[Spans, Ints, Ints]:
    """The host time of each stretch, tagged with its number, and when the GPU begins and ends its work."""
    launches, whole = busiest_launches(ops, calls), plan.read.hull
    firsts, lasts = [Cut(whole.start_ns, -FOREVER_NS)], []
    for last, first in find_cuts(launches, plan):
        if last.host_ns <= firsts[-1].host_ns:  # nothing is left of this stretch
            firsts[-1] = max(firsts[-1], first)
        elif last.host_ns < first.host_ns:  # otherwise the two stretches meet, and all between them was read
            lasts.append(last)
            firsts.append(first)
    lasts.append(Cut(whole.end_ns, FOREVER_NS))
    (start_ns, gpu_start_ns), (end_ns, gpu_end_ns) = np.array(firsts).T, np.array(lasts).T
    return Spans.of(start_ns, end_ns, np.arange(len(firsts))), gpu_start_ns, gpu_end_ns


def _stretch_of(start_ns: Ints, end_ns: Ints, times_ns: Ints) -> Ints:
    """For each time the stretch that holds it, or -1."""
    number = np.searchsorted(start_ns, times_ns, "right") - 1
    return np.where(times_ns < end_ns[number], number, -1)


def _launched_unseen(ops: pl.DataFrame, calls: pl.DataFrame, read: Spans) -> Flags:
    """For operations without a call, whether its id shows that it was made between two of the spans that were read."""
    calls = calls.select("start_ns", "correlation", pid=(pl.col("thread") // THREADS_PER_PID).cast(pl.Int32))
    spans = pl.Series(np.searchsorted(read.end_ns, column(calls, "start_ns")))
    ids = calls.with_columns(span=spans).filter(pl.col("correlation") > 0).group_by("pid", "span")
    ends = ids.agg(first=pl.min("correlation"), last=pl.max("correlation")).sort("pid", "first")
    holes = ends.select("pid", "last", next=pl.col("first").shift(-1).over("pid")).drop_nulls()
    keys = (column(ops, "pid").astype(np.int64) << 32) + column(ops, "correlation")
    process = column(holes, "pid").astype(np.int64) << 32
    unseen = Spans.union(process + column(holes, "last") + 1, process + column(holes, "next"))
    return unseen.contains(keys) & (column(ops, "kind") != OpKind.MIGRATION)


def _pushes_ns(ops: pl.DataFrame, stretch: Ints, stretches: Spans) -> Ints:
    """For each stretch, how long it must be held back so that no stream runs it before the one before has ended."""
    keys, launched = ["gpu", "pid", "stream"], (pl.col("call") != NO_CALL) & (pl.col("stretch") >= 0)
    streams = (
        ops.select(*keys, "call", "start_ns", "end_ns", stretch=pl.Series(stretch))
        .group_by(*keys, "stretch")
        .agg(pl.col("start_ns").filter(launched).min(), pl.col("end_ns").filter(launched).max())
        .drop_nulls()
    )
    later = streams.select(*keys, pl.col("stretch") - 1, next_ns="start_ns")
    pushes_ns = np.zeros(len(stretches), dtype=np.int64)
    for number, end_ns, next_ns in (
        streams.join(later, on=[*keys, "stretch"]).select("stretch", "end_ns", "next_ns").iter_rows()
    ):
        overrun_ns = (end_ns - stretches.end_ns[number]) - (next_ns - stretches.start_ns[number + 1])
        pushes_ns[number + 1] = max(pushes_ns[number + 1], overrun_ns)
    return pushes_ns


class _Joiner:
    """`kept` has the parts of the trace that stay, each tagged with its stretch. Within one, only idle time is cut."""

    def __init__(self, kept: Spans, pushes_ns: Ints) -> None:
        self._kept = kept
        self.opens: Flags = np.diff(kept.tag, prepend=-1) > 0
        between_ns = np.append(0, kept.start_ns[1:] - kept.end_ns[:-1])
        self.shifts_ns: Ints = np.cumsum(np.where(self.opens, pushes_ns[kept.tag], 0) - between_ns)

    def _stitched(self, frame: pl.DataFrame, first: Ints, last: Ints, end_ns: Ints, wanted: Flags) -> None:
        """A range that is open on both sides of a seam becomes one, or its second half would pass for a new step."""
        kept, keys = self._kept, [key for key in _IDENTITY if key in frame.columns]
        keys = [key for key in keys if key != "name" or "label" not in keys]  # names differ by their counters
        continuing = defaultdict[tuple[Any, ...], list[int]](list)
        rows = np.flatnonzero(wanted & (column(frame, "start_ns") < kept.start_ns[first]) & self.opens[first])
        for row, key in zip(rows.tolist(), frame.select(keys)[rows].iter_rows(), strict=True):
            continuing[first[row], *key].append(row)
        rows = np.flatnonzero(wanted & (column(frame, "end_ns") > kept.end_ns[last]))
        rows = rows[np.argsort(-last[rows], kind="stable")]  # from the end, so that a chain passes its end back
        for row, key in zip(rows.tolist(), frame.select(keys)[rows].iter_rows(), strict=True):
            if others := continuing[last[row] + 1, *key]:
                other = others.pop(0)
                end_ns[row], wanted[other] = end_ns[other], False

    def events(self, frame: pl.DataFrame, stitch: bool = True) -> pl.DataFrame:
        """Those that overlap what is kept, cut to it, at their joined times."""
        if "start_ns" not in frame.columns or frame.is_empty():
            return frame
        kept, start_ns = self._kept, column(frame, "start_ns")
        if "end_ns" not in frame.columns:
            part = _stretch_of(kept.start_ns, kept.end_ns, start_ns)
            return frame.with_columns(start_ns=pl.Series(start_ns + self.shifts_ns[part])).filter(part >= 0)
        end_ns = column(frame, "end_ns")
        first = np.searchsorted(kept.end_ns, start_ns, "right")
        last = np.searchsorted(kept.start_ns, np.maximum(end_ns, start_ns + 1)) - 1
        wanted = first <= last
        first = np.minimum(first, len(kept) - 1)
        end_ns = np.minimum(end_ns, kept.end_ns[last]) + self.shifts_ns[last]
        start_ns = np.maximum(start_ns, kept.start_ns[first]) + self.shifts_ns[first]
        if stitch:
            self._stitched(frame, first, last, end_ns, wanted)
        return frame.with_columns(start_ns=pl.Series(start_ns), end_ns=pl.Series(end_ns)).filter(wanted).rechunk()

    def shifts_in(self, stretch: Ints, times_ns: Ints) -> Ints:
        """For GPU work, which goes with the stretch that launched it even where it runs past its end."""
        part = np.searchsorted(self._kept.start_ns, times_ns, "right") - 1
        firsts = np.flatnonzero(self.opens)
        lasts = np.append(firsts[1:], len(self._kept)) - 1
        return self.shifts_ns[np.clip(part, firsts[stretch], lasts[stretch])]


class _JoinedStacks:
    """Implements `Stacks`."""

    def __init__(self, stacks: Stacks, joiner: _Joiner) -> None:
        self._stacks, self._joiner = stacks, joiner

    def cpu_samples(self) -> pl.DataFrame:
        return self._joiner.events(self._stacks.cpu_samples())

    def python_samples(self) -> pl.DataFrame:
        return self._joiner.events(self._stacks.python_samples())

    def cpu_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._stacks.cpu_stacks(ids)

    def python_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._stacks.python_stacks(ids)

    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]:
        return self._stacks.call_stacks(calls)


def _whole_calls(calls: pl.DataFrame, stretches: Spans) -> pl.DataFrame:
    """Without launches whose work goes with no stretch, which would look lost."""
    parted = among(column(calls, "kind"), ISSUE_KINDS) & ~stretches.contains(column(calls, "start_ns"))
    return calls.filter(~parted)


def _without_first_waits(refs: pl.DataFrame, calls: pl.DataFrame, stretches: Spans) -> pl.DataFrame:
    """A stretch's first sync on a stream may have waited for work that is cut out, so it says nothing of the clocks."""
    rows = call_rows(calls, column(refs, "pid"), column(refs, "correlation"))
    refs = refs.with_columns(
        kind=pl.Series(at_calls(calls, "kind", rows, CallKind.OTHER)), end_ns=pl.Series(at_calls(calls, "end_ns", rows))
    )
    refs = refs.with_columns(stretch=pl.Series(np.searchsorted(stretches.end_ns, column(refs, "end_ns"))))
    sync = pl.col("kind").is_in(SYNC_KINDS)
    first = pl.col("end_ns") == pl.col("end_ns").min().over("stretch", "kind", "pid", "gpu", "stream")
    return refs.filter(~(sync & first & (pl.col("stretch") > 0))).drop("kind", "end_ns", "stretch")


def _frames(events: GpuEvents | HostEvents, joiner: _Joiner, other_than: str) -> dict[str, Any]:
    return {
        name: joiner.events(frame)
        for name, frame in vars(events).items()
        if isinstance(frame, pl.DataFrame) and name != other_than
    }


def join_stretches(trace: Trace, plan: SamplePlan) -> Trace:
    calls = trace.host.calls
    ops = with_calls(trace.device.ops, calls)
    stretches, gpu_start_ns, gpu_end_ns = _stretches(ops, calls, plan)
    stretch = _stretch_of(stretches.start_ns, stretches.end_ns, at_calls(calls, "start_ns", column(ops, "call")))
    unlaunched = np.flatnonzero(column(ops, "call") == NO_CALL)
    stretch[unlaunched] = _stretch_of(gpu_start_ns, gpu_end_ns, column(ops, "start_ns")[unlaunched])
    if 2 * len(unlaunched) < ops.height:  # otherwise launches were not traced, and their ids prove nothing
        stretch[unlaunched[_launched_unseen(trace.device.ops[unlaunched], calls, plan.read)]] = -1

    kept = stretches - plan.cut_idle
    joiner = _Joiner(kept, _pushes_ns(ops, stretch, stretches))
    # A GPU that works only in the slack would otherwise be listed and have nothing.
    gpus = np.unique(column(ops, "gpu")[stretch >= 0])
    rows = np.flatnonzero(stretch >= 0)
    shifts_ns = joiner.shifts_in(stretch[rows], column(ops, "start_ns")[rows])
    if (order := sorting_order(column(ops, "start_ns")[rows] + shifts_ns)) is not None:
        rows, shifts_ns = rows[order], shifts_ns[order]
    ops = trace.device.ops[rows].with_columns(pl.col("start_ns", "end_ns") + pl.Series(shifts_ns))

    calls = _whole_calls(calls, stretches)
    frames = _frames(trace.device, joiner, "ops") | {"ops": ops}
    frames["stream_refs"] = _without_first_waits(trace.device.stream_refs, calls, stretches)
    if len(gpus) < len(trace.gpus):
        index = pl.col("gpu").replace_strict(gpus, np.arange(len(gpus)), default=None, return_dtype=pl.Int16)
        frames = {name: frame.with_columns(index) if "gpu" in frame else frame for name, frame in frames.items()}
    host = HostEvents(
        **_frames(trace.host, joiner, "calls"),
        calls=joiner.events(calls, stitch=False),
        stacks=_JoinedStacks(trace.host.stacks, joiner),
    )
    from_ns = kept.start_ns + joiner.shifts_ns
    gpu_from_ns = np.where(joiner.opens, gpu_start_ns[kept.tag], kept.start_ns) + joiner.shifts_ns
    axes = (Axis(np.maximum.accumulate(times_ns), joiner.shifts_ns) for times_ns in (from_ns, gpu_from_ns))
    capture = replace(trace.capture, sample=JoinedSample(plan, kept, *axes))
    return Trace(tuple(trace.gpus[gpu] for gpu in gpus), GpuEvents(**frames), host, capture)
