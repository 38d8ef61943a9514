"""What each host thread was doing, as layers of evidence from the strongest to the weakest."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.matching import UserPatterns
from nsys_diagnose.core import blocks, frames, parallel
from nsys_diagnose.core.arrays import Flags, Ints, among, column, columns, groups, groups_or_whole, translated
from nsys_diagnose.core.intervals import FOREVER_NS, Spans, first_after
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.scratch import Writer
from nsys_diagnose.core.units import MS, US
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.batches import find_uploads
from nsys_diagnose.events.idle.driver_lock import held_launches
from nsys_diagnose.events.idle.host_gaps import (
    DOUBTFUL_GAP_NS,
    ThreadGaps,
    between_loads,
    beyond_dispatch,
    compilations,
    first_calls,
    longer_than,
)
from nsys_diagnose.events.idle.interpreter import collection_pauses, collections, gil_waits
from nsys_diagnose.events.idle.loading import LoaderThreadWaits
from nsys_diagnose.events.idle.profiler import held_by_flushes
from nsys_diagnose.events.idle.scheduling import Scheduling
from nsys_diagnose.events.launches import NO_CALL, NO_THREAD, graph_captures, has_operation
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.trace import ISSUE_KINDS, SYNC_KINDS, THREADS_PER_PID, CallKind, OpKind, OsKind

MAX_THREAD_SWITCH_NS = 2 * MS  # PyTorch takes about 1 ms to wake its backward thread, and as long to come back
SIZEABLE_COPY_BYTES = 64 * 1024  # below this, a copy call's time is fixed cost rather than moving bytes
CONTEXT_NS = 50 * MS  # creating a context takes longer, and freeing memory on an unused GPU far less
SLOW_FIRST_LAUNCH_NS = 1 * MS  # a kernel's first launch that takes this long is loading or compiling it
SLOW_CALL_NS = 100 * US  # ten times what a call takes that only asks or sets something
MAX_RANGE_LAUNCH_SHARE = 0.5  # a range that holds most of the launches is the workload, whatever its name
MIN_OUTPUT_NS = 50 * US  # a shorter write may only wake another thread

_ALLOCATION_KINDS = (CallKind.ALLOCATE, CallKind.FREE)
_PACING_KINDS = (*ISSUE_KINDS, *SYNC_KINDS, *_ALLOCATION_KINDS, CallKind.INITIALIZE)


def _launch_calls(timeline: Timeline, *conditions: pl.Expr, **values: int) -> pl.DataFrame:
    """The calls behind the operations that meet these conditions."""
    wanted = (gpu.ops.select("call", "kind", "size_bytes") for gpu in timeline.gpus)
    rows = (column(frames.filtered(ops, pl.col("call") != NO_CALL, *conditions, **values), "call") for ops in wanted)
    # In order, or each GPU's rows would map all of the table again.
    return frames.taken(timeline.host.calls, blocks.in_order(blocks.concatenated(np.empty(0, np.int32), *rows)))


def _is_slow(kind: Ints, start_ns: Ints, end_ns: Ints) -> Flags:
    """Of the calls that no other reason covers, and that a full queue cannot hold up."""
    return (end_ns - start_ns >= SLOW_CALL_NS) & among(kind, (CallKind.OTHER, CallKind.QUERY, CallKind.CAPTURE_END))


def _first_launches(timeline: Timeline) -> pl.DataFrame:
    """The call that launched each kernel for the first time on each GPU."""

    def firsts(ops: pl.DataFrame) -> pl.DataFrame:
        return ops.filter(pl.col("name").is_first_distinct())

    ops = (firsts(pl.concat(frames.in_blocks(firsts, gpu.ops.select("name", "call")))) for gpu in timeline.gpus)
    return timeline.host.calls[[call for own in ops for call in own["call"] if call != NO_CALL]]


def _loading_launches(first_launches: pl.DataFrame, loads: pl.DataFrame) -> pl.DataFrame:
    """Those that are slow, or hold a record of loading, which covers only a part of their delay."""
    launches = first_launches.filter(kind=int(CallKind.LAUNCH))
    loading_ns = KeyedSpans.cover(loads).covered_between(*columns(launches, "thread", "start_ns", "end_ns"))
    return launches.filter((pl.col("end_ns") - pl.col("start_ns") > SLOW_FIRST_LAUNCH_NS) | pl.Series(loading_ns > 0))


def _creating_contexts(timeline: Timeline) -> pl.DataFrame:
    """Programs create a GPU's context with `cudaFree(0)`, which then ends shortly before that GPU's first work."""
    length_ns, firsts_ns = pl.col("end_ns") - pl.col("start_ns"), (gpu.extent.start_ns for gpu in timeline.gpus)
    calls = timeline.host.calls.select("start_ns", "end_ns", "thread", "kind")
    slow = frames.filtered(calls, length_ns >= CONTEXT_NS, kind=int(CallKind.FREE))
    return slow.filter(
        pl.any_horizontal(False, *((own - pl.col("end_ns")).is_between(0, length_ns) for own in firsts_ns))
    )


@dataclass(frozen=True)
class RequestTimes:
    """What is known of a server's requests only once the run's structure is."""

    between: Spans = field(default_factory=Spans.of)
    """A thread that sleeps then waits for one."""
    never: Spans = field(default_factory=Spans.of)
    """Whatever a thread does then, it does not."""

    def possible(self, waits: KeyedSpans) -> KeyedSpans:
        return waits & self.never.complement() if len(self.never) and len(waits) else waits


class HostActivity:
    """Gives a reason for any interval of a launching thread's time."""

    def __init__(self, timeline: Timeline, user_patterns: UserPatterns, requests: RequestTimes | None = None) -> None:
        self._requests = requests or RequestTimes()
        self._timeline, self._host, self._user_patterns = timeline, timeline.host, user_patterns
        calls = timeline.host.calls
        start_ns, end_ns, kind = columns(calls, "start_ns", "end_ns", "kind")
        launched = has_operation(calls, (gpu.ops for gpu in timeline.gpus))
        launchers, launch_times = list(timeline.threads.group_leaders), defaultdict[int, Writer](Writer)
        between_calls, between_launches = (defaultdict[int, ThreadGaps](ThreadGaps) for _ in range(2))
        with parallel.threads() as pool:
            uploads = pool.submit(find_uploads, timeline.gpus, calls)
            for block in blocks.slices(calls.height):
                pacing = launched[block] | among(kind[block], _PACING_KINDS)
                for thread, rows in groups_or_whole(column(calls, "thread")[block]):
                    from_ns, to_ns = start_ns[block][rows], end_ns[block][rows]
                    for gaps, wanted in ((between_calls, pacing[rows]), (between_launches, launched[block][rows])):
                        gaps[thread].add(from_ns[wanted], to_ns[wanted])
                    launch_times[thread].append(from_ns[kind[block][rows] == CallKind.LAUNCH])
            launch_times_ns = {thread: times.array() for thread, times in launch_times.items()}
            self._launch_times_ns = launch_times_ns
            self._line_ns = {thread: gaps.dispatch_line_ns() for thread, gaps in between_calls.items()}
            """By thread, the gap between two calls beyond which it is no longer dispatching."""
            long_gaps, not_launching, doubtful = {}, {}, {}
            waits = KeyedSpans.cover(frames.taken(calls.select("start_ns", "end_ns", "thread"), timeline.blocking))
            for thread, line_ns in self._line_ns.items():
                long = between_calls.pop(thread).long()
                long_gaps[thread] = beyond_dispatch(long, line_ns, waits[thread].start_ns)
                doubtful[thread] = long[long.end_ns - DOUBTFUL_GAP_NS[1] <= long.start_ns]
                not_launching[thread] = longer_than(between_launches.pop(thread).long(), line_ns)
            self._host_gaps, self._not_launching = KeyedSpans.of(long_gaps), KeyedSpans.of(not_launching)
            self.doubtful = KeyedSpans.of(doubtful)
            """By thread, the gaps that are so near that line that they could be dispatch or other work."""
            self.scheduling = Scheduling(self._host, launchers)
            host_gaps = self._host_gaps.where(np.isin(self._host_gaps.key, launchers))
            setting_up = frames.filtered(calls, kind=int(CallKind.INITIALIZE))
            self._loads = catalogue.named(setting_up, "name", catalogue.LOAD_CALL)
            self._layers = self._build_layers(host_gaps, launch_times_ns)
            self._compiling = compilations(host_gaps, setting_up, self._loads, self._host.os_calls)
            self._loader_threads = LoaderThreadWaits(host_gaps, self._layers[Reason.LOADER_NAMED])
        self.upload_sites = {
            pid: list(own.scored(launchers, self._host.os_calls, self._request_waits(pid, launchers)))
            for pid, own in uploads.result().items()
        }
        self.batches = {
            pid: Spans.merge(site.waits for site in sites if site.odds > 0) for pid, sites in self.upload_sites.items()
        }
        """By process, the host time that leads up to each batch's upload."""
        self._before_uploads = KeyedSpans.of(self.batches)

    def _request_waits(self, pid: int, launchers: list[int]) -> Spans:
        layers = (self._layers[Reason.REQUEST_WAIT], self._listening)
        threads = [thread for thread in launchers if thread // THREADS_PER_PID == pid]
        return Spans.merge(layer[thread] for layer in layers for thread in threads)

    def waits_for_loader(self, thread: int) -> Spans:
        """Where `thread` waits for a loader that runs on other threads of its process."""
        return self._loader_threads[thread]

    def _ranges(self, pattern: catalogue.NamePattern, launch_times_ns: dict[int, Ints]) -> pl.DataFrame:
        """Ranges whose name matches, less those that only wrap the workload (`run_dataloader_benchmark`)."""
        ranges = catalogue.named(self._host.ranges, "label", pattern)
        if ranges.is_empty():
            return ranges
        launches: Counter[int] = Counter()
        for thread, times_ns in launch_times_ns.items():
            launches[thread // THREADS_PER_PID] += len(times_ns)
        kept = np.ones(ranges.height, dtype=np.bool_)
        for thread, rows in groups(column(ranges, "thread")):
            times_ns, label = launch_times_ns.get(thread, np.empty(0, dtype=np.int64)), column(ranges, "label")[rows]
            positions = (times_ns.searchsorted(edges_ns[rows]) for edges_ns in columns(ranges, "start_ns", "end_ns"))
            held = KeyedSpans.union(label.astype(np.int64), *positions)  # as intervals of the thread's launches
            counts = np.bincount(held.key, held.end_ns - held.start_ns, int(label.max()) + 1)
            kept[rows] = counts[label] <= MAX_RANGE_LAUNCH_SHARE * launches[thread // THREADS_PER_PID]
        return frames.taken(ranges, kept)

    def _communicating(self, ranges: pl.DataFrame) -> pl.DataFrame:
        """Without a library's ranges that only queue a collective kernel, which is dispatch like any other launch."""
        if ranges.is_empty():
            return ranges
        launches = _launch_calls(self._timeline, kind=int(OpKind.COLLECTIVE))
        spans = columns(ranges, "thread", "start_ns", "end_ns")
        quiet_ns, launching_ns = (own.covered_between(*spans) for own in (self._host_gaps, KeyedSpans.cover(launches)))
        return ranges.filter(~(pl.col("library") & pl.Series((quiet_ns == 0) & (launching_ns > 0))))

    def _with_first_calls(self, setup: KeyedSpans, launches: pl.DataFrame) -> KeyedSpans:
        """`launches` are the first of each kernel."""
        found = first_calls(self._host_gaps, self._host.overhead.filter("setup"), launches, self._host.operators)
        found |= between_loads(self._host_gaps, self._loads)
        return setup.replacing({thread: Spans.overlay([found[thread], setup[thread]]) for thread in found.rows})

    def _build_layers(self, host_gaps: KeyedSpans, launch_times_ns: dict[int, Ints]) -> dict[Reason, KeyedSpans]:
        host, calls = self._host, self._host.calls

        def layer(*events: pl.DataFrame) -> KeyedSpans:
            return KeyedSpans.cover(frames.stacked([frame.select("start_ns", "end_ns", "thread") for frame in events]))

        def user_ranges(pattern: str | None) -> list[pl.DataFrame]:
            return [catalogue.named(host.ranges, "name", pattern)] if pattern else []

        def copy_calls(kind: OpKind) -> pl.DataFrame:
            issuing = _launch_calls(self._timeline, pl.col("size_bytes") >= SIZEABLE_COPY_BYTES, kind=int(kind))
            return issuing.filter(pl.col("kind") != CallKind.LAUNCH)  # a graph's launch also owns its copies

        first_launches, overhead = _first_launches(self._timeline), host.overhead.filter(~pl.col("setup"))
        is_setup = catalogue.matches("name", catalogue.SETUP_RANGE)
        setup = layer(
            host.overhead.filter("setup"),
            host.mpi_calls.filter(is_setup),
            catalogue.named(host.ranges, "label", catalogue.SETUP_RANGE),
            frames.filtered(calls, kind=int(CallKind.INITIALIZE)),
            graph_captures(calls).filter(pl.col("end_ns") < FOREVER_NS),
            _creating_contexts(self._timeline),
            _loading_launches(first_launches, host.overhead.filter("setup")),
        )
        listening = self._ranges(catalogue.REQUEST_WAIT_RANGE, launch_times_ns)
        return {
            Reason.PROFILER: layer(overhead, held_by_flushes(overhead, self._timeline)),
            # In these three a launching thread could not get on, whatever it was in the middle of.
            Reason.COLLECTING: collection_pauses(collections(host), host_gaps),
            Reason.GIL_WAIT: gil_waits(host, self._timeline.threads.stream_groups),
            Reason.PREEMPTED: self.scheduling.preempted,
            Reason.REQUEST_WAIT: self._requests.possible(layer(listening.filter(~self._in_mid_pass(listening)))),
            Reason.LOADER_NAMED: layer(
                self._ranges(catalogue.LOADER_RANGE, launch_times_ns), *user_ranges(self._user_patterns.data_loading)
            ),
            Reason.HOST_COLLECTIVE: layer(
                host.mpi_calls.filter(~is_setup),
                *user_ranges(self._user_patterns.collectives),
                self._communicating(self._ranges(catalogue.COLLECTIVE_RANGE, launch_times_ns).filter(~is_setup)),
            ),
            Reason.INITIALIZATION: self._with_first_calls(setup, first_launches),
            Reason.ALLOCATION: layer(frames.taken(calls, among(column(calls, "kind"), _ALLOCATION_KINDS))),
            Reason.H2D_STAGING: layer(copy_calls(OpKind.H2D), held_launches(self._timeline)),
            Reason.D2H_STAGING: layer(copy_calls(OpKind.D2H)),
            Reason.SYNC_RETURN: layer(frames.taken(calls, self._timeline.blocking)),
            Reason.SLOW_CALL: layer(
                frames.taken(calls, blocks.mapped(_is_slow, *columns(calls, "kind", "start_ns", "end_ns")))
            ),
        }

    @cached_property
    def _os_layers(self) -> dict[OsKind, KeyedSpans]:
        return {kind: KeyedSpans.cover(frames.filtered(self._host.os_calls, kind=int(kind))) for kind in OsKind}

    @cached_property
    def _not_loading(self) -> KeyedSpans:
        return KeyedSpans.cover(catalogue.named(self._host.ranges, "label", catalogue.NOT_LOADER_RANGE))

    def _in_mid_pass(self, waits: pl.DataFrame) -> Flags:
        """Whether a wait lies between two launches of one range, which a server's wait does not."""
        flags, (thread, start_ns) = np.zeros(waits.height, dtype=np.bool_), columns(waits, "thread", "start_ns")
        for own, rows in groups(thread):
            if len(times_ns := self._launch_times_ns.get(own, start_ns[:0])):
                ranges = frames.filtered(self._host.ranges.select("thread", "start_ns", "end_ns"), thread=own)
                first, end = (times_ns.searchsorted(edges_ns) for edges_ns in columns(ranges, "start_ns", "end_ns"))
                held = (end - first > 1) & (end - first <= MAX_RANGE_LAUNCH_SHARE * len(times_ns))
                flags[rows] = Spans.union(times_ns[first[held]], times_ns[end[held] - 1]).contains(start_ns[rows])
        return flags

    @cached_property
    def _listening(self) -> KeyedSpans:
        waits = catalogue.named(self._host.os_calls, "name", catalogue.REQUEST_WAIT_CALL)
        listening = KeyedSpans.cover(waits.filter(~self._in_mid_pass(waits)) if waits.height else waits)
        if len(self._requests.between):
            listening |= self._os_layers[OsKind.WAIT] & self._requests.between
        return self._requests.possible(listening)

    @cached_property
    def worker_waits(self) -> KeyedSpans:
        """Where a range says that a thread waits for a loader's worker processes."""
        return KeyedSpans.cover(catalogue.named(self._host.ranges, "label", catalogue.WORKER_WAIT_RANGE))

    @cached_property
    def sample_times_ns(self) -> dict[int, Ints]:
        """By thread, when it was sampled on a CPU."""
        thread, start_ns = columns(self._timeline.cpu_samples, "thread", "start_ns")
        return {sampled: start_ns[rows] for sampled, rows in groups(thread)}

    @property
    def named_loading(self) -> KeyedSpans:
        """Where a range says that a thread is getting a batch."""
        return self._layers[Reason.LOADER_NAMED]

    @property
    def has_loader(self) -> bool:
        """Whether anything shows a data loader. Without one, other processes are helpers, such as a compiler's."""
        return len(self._layers[Reason.LOADER_NAMED]) > 0 or any(map(len, self.batches.values()))

    def host_gaps(self, thread: int) -> Spans:
        """Where `thread` goes longer without a CUDA call than dispatch takes."""
        return self._host_gaps[thread]

    def os_time(self, thread: int, kind: OsKind) -> Spans:
        return self._os_layers[kind][thread]

    def loading_time(self, thread: int) -> Spans:
        """Where `thread` is known or inferred to be getting a batch."""
        inferred = self._host_gaps[thread] & self.batches.get(thread // THREADS_PER_PID, Spans.of())
        return Spans.merge([self._layers[Reason.LOADER_NAMED][thread], self.waits_for_loader(thread), inferred])

    @cached_property
    def _range_starts_ns(self) -> dict[int, Ints]:
        """By thread, for those that share a stream."""
        threads = [own for group in self._timeline.threads.stream_groups if len(group) > 1 for own in group]
        ranges = frames.filtered(self._host.ranges.select("thread", "start_ns"), pl.col("thread").is_in(threads))
        return {own: blocks.taken(column(ranges, "start_ns"), rows) for own, rows in groups(column(ranges, "thread"))}

    def _next_range_ns(self, thread: Ints, times_ns: Ints) -> Ints:
        found_ns = np.full(len(thread), FOREVER_NS)
        for own, rows in groups(thread):
            found_ns[rows] = first_after(self._range_starts_ns.get(own, times_ns[:0]), times_ns[rows])
        return found_ns

    def _in_host_gaps(self, intervals: Spans, thread: Ints, previous: Ints, same_stream: Flags) -> Spans:
        """The parts of `intervals` in host gaps, tagged with their rows. At a change of thread, both must be in one."""
        rows, host_gaps = self._host_gaps.met_by(thread, intervals.start_ns, intervals.end_ns)
        began_ns, ended_ns = self._host_gaps.start_ns[host_gaps], self._host_gaps.end_ns[host_gaps]
        start_ns, end_ns = np.maximum(intervals.start_ns[rows], began_ns), np.minimum(intervals.end_ns[rows], ended_ns)
        in_gaps, alone = Spans.of(start_ns, end_ns, rows), previous[rows] == NO_THREAD

        shared, pauses = self._not_launching.met_by(previous[rows], start_ns, end_ns)
        began_ns = np.maximum(began_ns[shared], self._not_launching.start_ns[pauses])
        ended_ns = np.minimum(ended_ns[shared], self._not_launching.end_ns[pauses])
        both = Spans.of(np.maximum(start_ns[shared], began_ns), np.minimum(end_ns[shared], ended_ns), rows[shared])
        line_ns = translated(thread[both.tag], self._line_ns, 0, np.int64)
        long = ended_ns - np.where(same_stream[both.tag], MAX_THREAD_SWITCH_NS, line_ns) > began_ns
        # Once the thread opens a range it is awake, and the rest of the gap is as any other of its own.
        short = np.flatnonzero(~long & (ended_ns - line_ns > began_ns))
        awake_ns = self._next_range_ns(thread[both.tag[short]], began_ns[short])
        awake_ns[awake_ns >= (ended_ns - line_ns)[short]] = FOREVER_NS
        awake = Spans.of(np.maximum(both.start_ns[short], awake_ns), both.end_ns[short], both.tag[short])
        return Spans.merge([in_gaps[alone], both[long], awake])

    @cached_property
    def _any_evidence(self) -> Spans:
        return Spans.merge(
            Spans.union(layer.start_ns, layer.end_ns) for layer in (*self._layers.values(), self._long_writes)
        )

    @cached_property
    def _long_writes(self) -> KeyedSpans:
        """A line of output is no dispatch, however short its gap."""
        writes = self._os_layers[OsKind.WRITE]
        return writes.where(writes.end_ns - writes.start_ns >= MIN_OUTPUT_NS)

    def explain(self, intervals: Spans, thread: Ints, previous: Ints, same_stream: Flags) -> dict[Reason, Spans]:
        """Divide `intervals`, each of the time of its `thread`, among reasons. Pieces keep their interval's tag.

        `previous` launched just before `thread` did, or is NO_THREAD. With `same_stream`, the two share a stream
        (as PyTorch's main and backward threads do), so its evidence counts where `thread` has none.
        """
        by_reason: defaultdict[Reason, list[Spans]] = defaultdict(list)

        def give(reason: Reason, part: Spans) -> Spans:
            """Files `part`, which is tagged with rows of `intervals`, under their own tags."""
            by_reason[reason].append(Spans(part.start_ns, part.end_ns, intervals.tag[part.tag]))
            return part

        # Nearly all gaps of a large trace are plain dispatch: set them aside before dividing the rest.
        in_gaps = self._in_host_gaps(intervals, thread, previous, same_stream)
        notable = intervals.touches(self._any_evidence)
        notable[in_gaps.tag] = True
        rest = Spans.of(intervals.start_ns[notable], intervals.end_ns[notable], np.flatnonzero(notable))
        for reason, layer in self._layers.items():
            rest -= give(reason, layer.parts_of(thread[rest.tag], rest))
            if len(layer) and len(handed := rest[same_stream[rest.tag]]):
                rest -= give(reason, layer.parts_of(previous[handed.tag], handed))

        quiet = rest & in_gaps
        quiet -= give(Reason.REQUEST_WAIT, self._listening.parts_of(thread[quiet.tag], quiet))
        quiet -= give(Reason.COMPILING, self._compiling.parts_of(thread[quiet.tag], quiet))
        quiet -= give(Reason.LOADER_THREAD, self._loader_threads.parts_of(thread[quiet.tag], quiet))
        loading = self._before_uploads.parts_of(thread[quiet.tag] // THREADS_PER_PID, quiet)
        for other_work in (self._not_loading, self._os_layers[OsKind.WRITE]) if len(loading) else ():
            loading -= other_work.parts_of(thread[loading.tag], loading)
        quiet -= give(Reason.LOADER_PATTERN, loading)
        give(Reason.HOST_WORK, quiet)
        brief = rest - in_gaps
        give(Reason.DISPATCH, brief - give(Reason.HOST_WORK, self._long_writes.parts_of(thread[brief.tag], brief)))
        by_reason[Reason.DISPATCH].append(intervals[~notable])
        return {reason: Spans.merge(parts) for reason, parts in by_reason.items()}
