"""What each host thread was doing, as layers of evidence from the strongest to the weakest."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import polars as pl

from nsys_diagnose.analysis.idle.batches import find_batches
from nsys_diagnose.analysis.idle.interpreter import collection_pauses, collections, gil_waits
from nsys_diagnose.analysis.idle.loader_evidence import is_loader
from nsys_diagnose.analysis.idle.scheduling import Scheduling
from nsys_diagnose.analysis.idle.silences import (
    DOUBTFUL_GAP_NS,
    compilations,
    dispatch_line_ns,
    first_calls,
    longer_than,
    waits_for_loader_threads,
)
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.analysis.timeline.launches import NO_CALL, NO_THREAD, has_operation
from nsys_diagnose.core import parallel
from nsys_diagnose.core.arrays import Flags, Ints, among, column, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.units import MS
from nsys_diagnose.model import catalogue
from nsys_diagnose.model.catalogue.matching import UserPatterns
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.schemas import SCHEMAS
from nsys_diagnose.model.trace import ISSUE_KINDS, SYNC_KINDS, THREADS_PER_PID, CallKind, OpKind, OsKind

MAX_HANDOVER_NS = 2 * MS  # PyTorch takes about 1 ms to wake its backward thread, and as long to come back
SIZEABLE_COPY_BYTES = 64 * 1024  # below this, a copy call's time is fixed cost rather than moving bytes
SLOW_FIRST_LAUNCH_NS = 1 * MS  # a kernel's first launch that takes this long is loading or compiling it
MAX_RANGE_LAUNCH_SHARE = 0.5  # a range that holds most of the launches is the workload, whatever its name

_PACING_KINDS = (*ISSUE_KINDS, *SYNC_KINDS, CallKind.ALLOCATE, CallKind.FREE, CallKind.INITIALIZE)


def _by_thread(frame: pl.DataFrame) -> defaultdict[int, Spans]:
    start_ns, end_ns = column(frame, "start_ns"), column(frame, "end_ns")
    covered = {thread: Spans.union(start_ns[rows], end_ns[rows]) for thread, rows in groups(column(frame, "thread"))}
    return defaultdict(Spans.of, covered)


def _all_ops(timeline: Timeline) -> pl.DataFrame:
    wanted = {name: SCHEMAS["ops"][name] for name in ("gpu", "pid", "kind", "size_bytes")}
    frames = [gpu.ops.select(*wanted, "name", "call") for gpu in timeline.gpus]
    return (
        pl.concat(frames, rechunk=True)
        if frames
        else pl.DataFrame(schema={**wanted, "name": pl.String, "call": pl.Int32})
    )


class HostActivity:
    """Gives a reason for any interval of a launching thread's time."""

    def __init__(self, timeline: Timeline, user_patterns: UserPatterns, between_requests: Spans | None = None) -> None:
        """`between_requests` is known only once the run's structure is. A thread that sleeps then waits for one."""
        self._between_requests = between_requests or Spans.of()
        self._host, self._blocking, self._user_patterns = timeline.host, timeline.blocking, user_patterns
        calls, ops = timeline.host.calls, _all_ops(timeline)
        self._start_ns, self._end_ns = column(calls, "start_ns"), column(calls, "end_ns")
        kind, launched = column(calls, "kind"), has_operation(calls, ops)
        self._silence: dict[int, Spans] = {}
        self._not_launching: dict[int, Spans] = {}
        self.line_ns: dict[int, int] = {}
        """By thread, the gap between two calls beyond which it is no longer dispatching."""
        self.doubtful: dict[int, Spans] = {}
        """By thread, the gaps that are so near that line that they could be dispatch or other work."""
        launchers, launch_times_ns = list(timeline.threads.group_leaders), {}
        pacing = launched | among(kind, _PACING_KINDS)
        with parallel.threads() as pool:
            batches = pool.submit(find_batches, ops, calls)
            for thread, rows in groups(column(calls, "thread")):
                gaps = self._gaps(rows[pacing[rows]])
                line_ns = self.line_ns[thread] = dispatch_line_ns(gaps)
                gaps = longer_than(gaps, DOUBTFUL_GAP_NS[0])
                self._silence[thread] = longer_than(gaps, line_ns)
                self.doubtful[thread] = gaps[gaps.end_ns - DOUBTFUL_GAP_NS[1] <= gaps.start_ns]
                self._not_launching[thread] = longer_than(self._gaps(rows[launched[rows]]), line_ns)
                launch_times_ns[thread] = self._start_ns[rows[kind[rows] == CallKind.LAUNCH]]
            self.scheduling = Scheduling(self._host, launchers)
            layers = self._build_layers(ops, launch_times_ns)
            self._layers = {Reason.PROFILER: layers[Reason.PROFILER], **self._held_up(timeline), **layers}
            self._endings = self._by_ending(launchers, calls[np.flatnonzero(kind == CallKind.INITIALIZE)])
        self.batches = {
            pid: uploads.waits
            for pid, uploads in batches.result().items()
            if is_loader(uploads, pid, launchers, self._host.os_calls, self._request_waits(pid, launchers))
        }
        """By process, the host time that leads up to each batch's upload."""

    def _gaps(self, rows: Ints) -> Spans:
        return Spans.union(self._start_ns[rows], self._end_ns[rows]).complement()

    def _request_waits(self, pid: int, launchers: list[int]) -> Spans:
        layers = (self._layers[Reason.REQUEST_WAIT], self._listening)
        return Spans.merge(
            layer[thread] for layer in layers for thread in launchers if thread // THREADS_PER_PID == pid
        )

    def _held_up(self, timeline: Timeline) -> dict[Reason, defaultdict[int, Spans]]:
        """Where a thread could not get on, whatever it was in the middle of."""
        collected, host = collections(self._host), self._host
        pauses, waits = defaultdict[int, Spans](Spans.of), defaultdict[int, Spans](Spans.of)
        for thread in timeline.threads.group_leaders if collected.height or host.interpreter.height else ():
            pauses[thread] = collection_pauses(collected, thread, self._silence[thread])
            waits[thread] = gil_waits(host, thread, timeline.threads.group_of(thread))
        preempted = defaultdict(Spans.of, self.scheduling.preempted)
        return {Reason.COLLECTING: pauses, Reason.GIL_WAIT: waits, Reason.PREEMPTED: preempted}

    def _by_ending(self, launchers: list[int], setup_calls: pl.DataFrame) -> dict[Reason, defaultdict[int, Spans]]:
        """The silences that are explained by what ends them."""
        loads, loading = catalogue.named(setup_calls, "name", catalogue.LOAD_CALL), self._layers[Reason.LOADER_NAMED]
        compiling, waiting = defaultdict[int, Spans](Spans.of), defaultdict[int, Spans](Spans.of)
        for thread in launchers:
            silence, pid = self._silence[thread], thread // THREADS_PER_PID
            if loads.height:
                os_calls = self._host.os_calls.filter(thread=thread)
                compiling[thread] = compilations(silence, loads.filter(thread=thread), os_calls)
            others = [spans for other, spans in loading.items() if other != thread and other // THREADS_PER_PID == pid]
            waiting[thread] = waits_for_loader_threads(silence, others)
        return {Reason.COMPILING: compiling, Reason.LOADER_THREAD: waiting}

    def waits_for_loader(self, thread: int) -> Spans:
        """Where `thread` waits for a loader that runs on other threads of its process."""
        return self._endings[Reason.LOADER_THREAD][thread]

    def _ranges(self, pattern: catalogue.NamePattern, launch_times_ns: dict[int, Ints]) -> pl.DataFrame:
        """Ranges whose name matches, less those that only wrap the workload (`run_dataloader_benchmark`)."""
        ranges = catalogue.named(self._host.ranges, "label", pattern)
        launches: defaultdict[int, int] = defaultdict(int)
        for thread, times_ns in launch_times_ns.items():
            launches[thread // THREADS_PER_PID] += len(times_ns)
        kept = [ranges.clear()]
        for (thread, _), same_name in ranges.group_by("thread", "label"):
            spans, times_ns = Spans.cover(same_name), launch_times_ns.get(thread, np.empty(0, dtype=np.int64))
            held = (np.searchsorted(times_ns, spans.end_ns) - np.searchsorted(times_ns, spans.start_ns)).sum()
            if held <= MAX_RANGE_LAUNCH_SHARE * launches[thread // THREADS_PER_PID]:
                kept.append(same_name)
        return pl.concat(kept)

    def _communicating(self, ops: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
        """Without a library's ranges that only queue a collective kernel, which is dispatch like any other launch."""
        if ranges.is_empty():
            return ranges
        launches = self._host.calls[ops.filter(pl.col("call") != NO_CALL, kind=int(OpKind.COLLECTIVE))["call"]]
        launching, queues = _by_thread(launches), np.zeros(ranges.height, dtype=np.bool_)
        for thread, rows in groups(column(ranges, "thread")):
            start_ns, end_ns = column(ranges, "start_ns")[rows], column(ranges, "end_ns")[rows]
            prompt = self._silence.get(thread, Spans.of()).covered_between(start_ns, end_ns) == 0
            queues[rows] = prompt & (launching[thread].covered_between(start_ns, end_ns) > 0)
        return ranges.filter(~(pl.col("library") & pl.Series(queues)))

    def _with_first_calls(self, setup: defaultdict[int, Spans], launches: pl.DataFrame) -> defaultdict[int, Spans]:
        """`launches` are the first of each kernel."""
        for thread, loads in _by_thread(self._host.overhead.filter("setup")).items():
            if thread in self._silence:
                launches_ns = column(launches.filter(thread=thread), "start_ns")
                found = first_calls(
                    self._silence[thread], loads, launches_ns, self._host.operators.filter(thread=thread)
                )
                setup[thread] = Spans.merge([setup[thread] - found, found])
        return setup

    def _build_layers(
        self, ops: pl.DataFrame, launch_times_ns: dict[int, Ints]
    ) -> dict[Reason, defaultdict[int, Spans]]:
        host, calls = self._host, self._host.calls

        def layer(*frames: pl.DataFrame) -> defaultdict[int, Spans]:
            return _by_thread(pl.concat(frame.select("start_ns", "end_ns", "thread") for frame in frames))

        def user_ranges(pattern: str | None) -> list[pl.DataFrame]:
            return [catalogue.named(host.ranges, "name", pattern)] if pattern else []

        def copy_calls(kind: OpKind) -> pl.DataFrame:
            sizeable = (pl.col("kind") == kind) & (pl.col("size_bytes") >= SIZEABLE_COPY_BYTES)
            issuing = calls[ops.filter(sizeable, pl.col("call") != NO_CALL)["call"]]
            return issuing.filter(pl.col("kind") != CallKind.LAUNCH)  # a graph's launch also owns its copies

        first_launches = calls[ops.filter(pl.col("name").is_first_distinct().over("gpu"), pl.col("call") >= 0)["call"]]
        is_setup = catalogue.matches("name", catalogue.SETUP_RANGE)
        setup = layer(
            host.overhead.filter("setup"),
            host.mpi_calls.filter(is_setup),
            catalogue.named(host.ranges, "label", catalogue.SETUP_RANGE),
            calls.filter(kind=int(CallKind.INITIALIZE)),
            first_launches.filter(
                pl.col("kind") == CallKind.LAUNCH, pl.col("end_ns") - pl.col("start_ns") > SLOW_FIRST_LAUNCH_NS
            ),
        )
        return {
            Reason.PROFILER: layer(host.overhead.filter(~pl.col("setup"))),
            Reason.REQUEST_WAIT: layer(self._ranges(catalogue.REQUEST_WAIT_RANGE, launch_times_ns)),
            Reason.LOADER_NAMED: layer(
                self._ranges(catalogue.LOADER_RANGE, launch_times_ns), *user_ranges(self._user_patterns.data_loading)
            ),
            Reason.HOST_COLLECTIVE: layer(
                host.mpi_calls.filter(~is_setup),
                *user_ranges(self._user_patterns.collectives),
                self._communicating(ops, self._ranges(catalogue.COLLECTIVE_RANGE, launch_times_ns).filter(~is_setup)),
            ),
            Reason.INITIALIZATION: self._with_first_calls(setup, first_launches),
            Reason.ALLOCATION: layer(calls.filter(pl.col("kind").is_in([CallKind.ALLOCATE, CallKind.FREE]))),
            Reason.H2D_STAGING: layer(copy_calls(OpKind.H2D)),
            Reason.D2H_STAGING: layer(copy_calls(OpKind.D2H)),
            Reason.SYNC_RETURN: layer(calls.filter(pl.Series(self._blocking))),
        }

    @cached_property
    def _os_layers(self) -> dict[OsKind, defaultdict[int, Spans]]:
        return {kind: _by_thread(self._host.os_calls.filter(kind=int(kind))) for kind in OsKind}

    @cached_property
    def _not_loading(self) -> defaultdict[int, Spans]:
        return _by_thread(catalogue.named(self._host.ranges, "label", catalogue.NOT_LOADER_RANGE))

    @cached_property
    def _listening(self) -> defaultdict[int, Spans]:
        listening = _by_thread(catalogue.named(self._host.os_calls, "name", catalogue.REQUEST_WAIT_CALL))
        for thread in self._silence if len(self._between_requests) else ():
            listening[thread] = Spans.merge(
                [listening[thread], self.os_time(thread, OsKind.WAIT) & self._between_requests]
            )
        return listening

    def os_time(self, thread: int, kind: OsKind) -> Spans:
        return self._os_layers[kind][thread]

    def loading_time(self, thread: int) -> Spans:
        """Where `thread` is known or inferred to be getting a batch."""
        inferred = self._silence[thread] & self.batches.get(thread // THREADS_PER_PID, Spans.of())
        return Spans.merge([self._layers[Reason.LOADER_NAMED][thread], self.waits_for_loader(thread), inferred])

    def explain(self, intervals: Spans, thread: int, previous: int, same_stream: bool) -> dict[Reason, Spans]:
        """Divide `intervals` of `thread`'s time among reasons. Pieces keep their interval's tag.

        `previous` launched just before `thread` did, or is NO_THREAD. With `same_stream`, it handed its stream over
        (as PyTorch's main and backward threads do), so its evidence counts where `thread` has none.
        """
        layers = [
            (reason, by_thread[witness])
            for reason, by_thread in self._layers.items()
            for witness in ((thread, previous) if same_stream else (thread,))
        ]
        silence = self._silence[thread]
        if previous != NO_THREAD:
            silence = silence & self._not_launching[previous]
            silence = longer_than(silence, MAX_HANDOVER_NS if same_stream else self.line_ns[thread])

        # Nearly all gaps of a large trace are plain dispatch: set them aside before dividing the rest.
        notable = intervals.touches(Spans.merge([silence, *(spans for _, spans in layers)]))
        rest = intervals[notable]
        by_reason: defaultdict[Reason, list[Spans]] = defaultdict(list)
        for reason, spans in layers:
            by_reason[reason].append(rest & spans)
            rest -= spans

        quiet = rest & silence
        if len(listening := self._listening[thread]):
            by_reason[Reason.REQUEST_WAIT].append(quiet & listening)
            quiet -= listening
        for reason, by_thread in self._endings.items():
            by_reason[reason].append(quiet & by_thread[thread])
            quiet -= by_thread[thread]
        loading = quiet & self.batches.get(thread // THREADS_PER_PID, Spans.of())
        if len(loading):
            loading = loading - self._not_loading[thread] - self.os_time(thread, OsKind.WRITE)
        by_reason[Reason.LOADER_PATTERN].append(loading)
        by_reason[Reason.HOST_WORK].append(quiet - loading)
        by_reason[Reason.DISPATCH] += [intervals[~notable], rest - silence]
        return {reason: Spans.merge(parts) for reason, parts in by_reason.items()}

    def explain_all(self, intervals: Spans, thread: Ints, previous: Ints, same_stream: Flags) -> dict[Reason, Spans]:
        """`explain`, where each interval has its own threads."""
        by_reason: defaultdict[Reason, list[Spans]] = defaultdict(list)
        for late_thread, rows in groups(thread):
            handed = previous[rows] != NO_THREAD
            parts = [(rows[~handed], NO_THREAD, False)]
            rows = rows[handed]
            parts += [
                (rows[pair_rows], key // 2, bool(key % 2))
                for key, pair_rows in groups(previous[rows] * 2 + same_stream[rows])
            ]
            for part_rows, part_previous, part_same_stream in parts:
                for reason, spans in self.explain(
                    intervals[part_rows], late_thread, part_previous, part_same_stream
                ).items():
                    by_reason[reason].append(spans)
        return {reason: Spans.merge(parts) for reason, parts in by_reason.items()}
