"""What each host thread was doing, as layers of evidence from the strongest to the weakest."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import polars as pl

from nsys_diagnose import patterns
from nsys_diagnose.arrays import Flags, Ints, among, column, groups
from nsys_diagnose.causes import Reason
from nsys_diagnose.timeline.batches import batch_waits
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.launches import NO_CALL
from nsys_diagnose.timeline.waits import blocking_copies
from nsys_diagnose.trace import ISSUE_KINDS, SYNC_KINDS, THREADS_PER_PID, CallKind, OpKind, OsKind, Trace
from nsys_diagnose.units import MS, US

MAX_DISPATCH_NS = 500 * US  # eager PyTorch needs up to about this between two launches; longer is other work
MAX_HANDOVER_NS = 2 * MS  # PyTorch takes about 1 ms to wake its backward thread, and as long to come back
SIZEABLE_COPY_BYTES = 64 * 1024  # below this, a copy call's time is fixed cost rather than moving bytes
SLOW_FIRST_LAUNCH_NS = 1 * MS  # a kernel's first launch that takes this long is loading or compiling it
MAX_RANGE_LAUNCH_SHARE = 0.5  # a range that holds most of the launches is the workload, whatever its name
NO_THREAD = -1

_PACING_KINDS = (*ISSUE_KINDS, *SYNC_KINDS, CallKind.ALLOCATE, CallKind.FREE, CallKind.INITIALIZE)


def _by_thread(frame: pl.DataFrame) -> defaultdict[int, Spans]:
    start_ns, end_ns = column(frame, "start_ns"), column(frame, "end_ns")
    found = {thread: Spans.union(start_ns[rows], end_ns[rows]) for thread, rows in groups(column(frame, "thread"))}
    return defaultdict(Spans.of, found)


class HostActivity:
    """Explains stretches of host time. `ops` are those of all GPUs, joined to their calls."""

    def __init__(self, trace: Trace, ops: pl.DataFrame, launched: Flags) -> None:
        self._trace = trace
        calls = trace.calls
        self._start_ns, self._end_ns = column(calls, "start_ns"), column(calls, "end_ns")
        self._thread, kind = column(calls, "thread"), column(calls, "kind")

        self.blocking = among(kind, SYNC_KINDS)
        """For each call, whether it waits for the GPU."""
        self.blocking[column(ops, "call")[blocking_copies(ops, calls)]] = True
        self.batches = batch_waits(ops, calls)
        """By process, the host time that leads up to each batch's upload."""

        self._silence: dict[int, Spans] = {}
        self._not_launching: dict[int, Spans] = {}
        launch_times_ns = {}
        pacing = launched | among(kind, _PACING_KINDS)
        for thread, rows in groups(self._thread):
            self._silence[thread] = self._long_gaps(rows[pacing[rows]])
            self._not_launching[thread] = self._long_gaps(rows[launched[rows]])
            launch_times_ns[thread] = self._start_ns[rows[kind[rows] == CallKind.LAUNCH]]
        self._layers = self._build_layers(ops, launch_times_ns)

    def _long_gaps(self, rows: Ints) -> Spans:
        gaps = Spans.union(self._start_ns[rows], self._end_ns[rows]).complement()
        return gaps[gaps.end_ns - MAX_DISPATCH_NS > gaps.start_ns]

    def _ranges(self, pattern: str, launch_times_ns: dict[int, Ints]) -> pl.DataFrame:
        """Ranges whose name matches, less those that only wrap the workload (`run_dataloader_benchmark`)."""
        ranges = patterns.named(self._trace.ranges, "label", pattern)
        launches: defaultdict[int, int] = defaultdict(int)
        for thread, times_ns in launch_times_ns.items():
            launches[thread // THREADS_PER_PID] += len(times_ns)
        kept = [ranges.clear()]
        for (thread, _), own in ranges.group_by("thread", "label"):
            spans, times_ns = Spans.cover(own), launch_times_ns.get(thread, np.empty(0, dtype=np.int64))
            held = (np.searchsorted(times_ns, spans.end_ns) - np.searchsorted(times_ns, spans.start_ns)).sum()
            if held <= MAX_RANGE_LAUNCH_SHARE * launches[thread // THREADS_PER_PID]:
                kept.append(own)
        return pl.concat(kept)

    def _build_layers(
        self, ops: pl.DataFrame, launch_times_ns: dict[int, Ints]
    ) -> dict[Reason, defaultdict[int, Spans]]:
        trace, calls = self._trace, self._trace.calls

        def layer(*frames: pl.DataFrame) -> defaultdict[int, Spans]:
            return _by_thread(pl.concat(frame.select("start_ns", "end_ns", "thread") for frame in frames))

        def own(pattern: str | None) -> list[pl.DataFrame]:
            return [patterns.named(trace.ranges, "name", pattern)] if pattern else []

        def copy_calls(kind: OpKind) -> pl.DataFrame:
            sizeable = (pl.col("kind") == kind) & (pl.col("size_bytes") >= SIZEABLE_COPY_BYTES)
            found = calls[ops.filter(sizeable, pl.col("call") != NO_CALL)["call"]]
            return found.filter(pl.col("kind") != CallKind.LAUNCH)  # a graph's launch also owns its copies

        first_launches = calls[ops.filter(pl.col("name").is_first_distinct().over("gpu"), pl.col("call") >= 0)["call"]]
        is_setup = patterns.matches("name", patterns.SETUP_RANGE)
        return {
            Reason.PROFILER: layer(trace.overhead.filter(~pl.col("setup"))),
            Reason.LOADER_NAMED: layer(
                self._ranges(patterns.LOADER_RANGE, launch_times_ns), *own(trace.own_loader_pattern)
            ),
            Reason.HOST_COLLECTIVE: layer(
                trace.mpi_calls.filter(~is_setup),
                *own(trace.own_collective_pattern),
                self._ranges(patterns.COLLECTIVE_RANGE, launch_times_ns).filter(~is_setup),
            ),
            Reason.INITIALIZATION: layer(
                trace.overhead.filter("setup"),
                trace.mpi_calls.filter(is_setup),
                patterns.named(trace.ranges, "label", patterns.SETUP_RANGE),
                calls.filter(kind=int(CallKind.INITIALIZE)),
                first_launches.filter(
                    pl.col("kind") == CallKind.LAUNCH, pl.col("end_ns") - pl.col("start_ns") > SLOW_FIRST_LAUNCH_NS
                ),
            ),
            Reason.ALLOCATION: layer(calls.filter(pl.col("kind").is_in([CallKind.ALLOCATE, CallKind.FREE]))),
            Reason.H2D_STAGING: layer(copy_calls(OpKind.H2D)),
            Reason.D2H_STAGING: layer(copy_calls(OpKind.D2H)),
            Reason.SYNC_RETURN: layer(calls.filter(pl.Series(self.blocking))),
        }

    @cached_property
    def _os_layers(self) -> dict[OsKind, defaultdict[int, Spans]]:
        return {kind: _by_thread(self._trace.os_calls.filter(kind=int(kind))) for kind in OsKind}

    @cached_property
    def _not_loading(self) -> defaultdict[int, Spans]:
        return _by_thread(patterns.named(self._trace.ranges, "label", patterns.NOT_LOADER_RANGE))

    def os_time(self, thread: int, kind: OsKind) -> Spans:
        return self._os_layers[kind][thread]

    def loading_time(self, thread: int) -> Spans:
        """Where `thread` is known or inferred to be getting a batch."""
        inferred = self._silence[thread] & self.batches.get(thread // THREADS_PER_PID, Spans.of())
        return Spans.merge([self._layers[Reason.LOADER_NAMED][thread], inferred])

    def explain(self, stretches: Spans, thread: int, other: int, follow: bool) -> dict[Reason, Spans]:
        """Divide `stretches` of `thread`'s time among reasons. Pieces keep their stretch's tag.

        `other` launched just before `thread` did, or is NO_THREAD. With `follow`, it handed its stream over
        (as PyTorch's main and backward threads do), so its evidence counts where `thread` has none.
        """
        layers = [
            (reason, by_thread[witness])
            for reason, by_thread in self._layers.items()
            for witness in ((thread, other) if follow else (thread,))
        ]
        silence = self._silence[thread]
        if other != NO_THREAD:
            silence = silence & self._not_launching[other]
            silence = silence[silence.end_ns - (MAX_HANDOVER_NS if follow else MAX_DISPATCH_NS) > silence.start_ns]

        # Nearly all stretches of a large trace are plain dispatch: set them aside before the carving.
        notable = stretches.touches(Spans.merge([silence, *(spans for _, spans in layers)]))
        rest = stretches[notable]
        found: defaultdict[Reason, list[Spans]] = defaultdict(list)
        for reason, spans in layers:
            found[reason].append(rest & spans)
            rest -= spans

        quiet = rest & silence
        loading = quiet & self.batches.get(thread // THREADS_PER_PID, Spans.of())
        if len(loading):
            loading = loading - self._not_loading[thread] - self.os_time(thread, OsKind.WRITE)
        found[Reason.LOADER_PATTERN].append(loading)
        found[Reason.HOST_WORK].append(quiet - loading)
        found[Reason.DISPATCH] += [stretches[~notable], rest - silence]
        return {reason: Spans.merge(parts) for reason, parts in found.items()}

    def explain_all(self, stretches: Spans, thread: Ints, other: Ints, follow: Flags) -> dict[Reason, Spans]:
        """`explain`, where each stretch has its own threads."""
        found: defaultdict[Reason, list[Spans]] = defaultdict(list)
        for own_thread, rows in groups(thread):
            handed = other[rows] != NO_THREAD
            parts = [(rows[~handed], NO_THREAD, False)]
            rows = rows[handed]
            parts += [(rows[own], key // 2, bool(key % 2)) for key, own in groups(other[rows] * 2 + follow[rows])]
            for own_rows, own_other, own_follow in parts:
                for reason, spans in self.explain(stretches[own_rows], own_thread, own_other, own_follow).items():
                    found[reason].append(spans)
        return {reason: Spans.merge(parts) for reason, parts in found.items()}
