"""Where in the trace, and where in the program, a cause's time was lost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames, units
from nsys_diagnose.core.arrays import Ints, column, columns, groups
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.once import once
from nsys_diagnose.core.text import sentence_case
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.batches import SURE_ODDS
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.launches import NO_CALL, NO_THREAD
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import breakdown, fact
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Recommendation
from nsys_diagnose.model.causes import BUSY_REASONS, Reason
from nsys_diagnose.model.detail import range_name
from nsys_diagnose.model.figures import SHARED_BELOW
from nsys_diagnose.model.ledger import PLACED_BY_CALL
from nsys_diagnose.model.result import Fact, Instance
from nsys_diagnose.model.trace import COMPUTE_KINDS, THREADS_PER_PID, CaptureInfo, OpKind
from nsys_diagnose.program.window import GpuWindow, Window

INSTANCES = 5  # enough to see whether the worst is alone
MIN_GIL_SIGN_SHARE = 0.1  # of a cause; less would not change the advice
# With several processes, the next operation need not be the one that is being staged.
_STAGED = {Reason.H2D_STAGING: OpKind.H2D, Reason.D2H_STAGING: OpKind.D2H}
_IN_A_CALL = (*_STAGED, Reason.ALLOCATION, Reason.SLOW_CALL)
MAX_HOLE_NS = 50 * units.US
MAX_PATH_DEPTH = 6  # ranges in an instance's path; the innermost ones say most


def _whole_ns(cost: TimeCost, reasons: tuple[Reason, ...]) -> int:
    """Readers take a share to be of the finding's whole cost, even where only some of its reasons were looked at."""
    return max(cost.total_ns, cost.time_ns(*reasons))


def _unbroken(gpu: GpuWindow, pieces: Spans, reasons: Iterable[Reason]) -> Spans:
    """The moment that it takes to issue and start a copy or a collective does not end the stall that it is part of."""
    stalls = pieces.coalesced()
    holes = stalls.complement(stalls.hull).where(lambda own: own.length_ns <= MAX_HOLE_NS)
    if not len(holes):
        return stalls
    issuing = Spans.merge(map(gpu.pieces, {Reason.START_LATENCY, Reason.DISPATCH, Reason.SYNC_RETURN, *reasons}))
    holes = holes.where(lambda own: issuing.covered_between(own.start_ns, own.end_ns) == own.length_ns)
    return Spans.merge([stalls, holes]).coalesced()


def _time_by_name(idle: KeyedSpans, events: pl.DataFrame) -> pl.DataFrame:
    own = events.filter(pl.col("thread").is_in(list(idle.rows)))
    overlap_ns = idle.covered_between(*columns(own, "thread", "start_ns", "end_ns"))
    return own.select("name", time_ns=pl.Series(overlap_ns)).group_by("name").sum()


def _overlap_ns(span: Span) -> pl.Expr:
    return pl.col("end_ns").clip(upper_bound=span.end_ns) - pl.col("start_ns").clip(lower_bound=span.start_ns)


@once
def _instant_ops(gpu: GpuWindow) -> Spans:
    """A clock that counts microseconds gives the shortest kernels no length. Each still ends a gap."""
    ops = gpu.timeline.ops.select("start_ns", "end_ns")
    instants_ns = column(frames.filtered(ops, pl.col("start_ns") == pl.col("end_ns")), "start_ns")
    return Spans.union(instants_ns, instants_ns + 1)


def _main_op(gpu: GpuWindow, reason: Reason, piece: Spans) -> int:
    """Operations that overlap are one piece, which has the first one's row. Another may fill more of it."""
    first, ops = int(piece.tag[0]), gpu.timeline.ops.select("start_ns", "end_ns", "kind")
    if reason not in BUSY_REASONS:
        return first
    beside = ops[first : max(int(np.searchsorted(column(ops, "start_ns"), piece.hull.end_ns)), first + 1)]
    overlap_ns = beside.select(_overlap_ns(piece.hull) * (pl.col("kind") == ops["kind"][first])).to_series()
    return first + (overlap_ns.arg_max() or 0)


def _longer_gap_ns(gpu: GpuWindow, stall: Span) -> int | None:
    """The idle time around a stall, as a timeline shows it. None if that is hardly longer, or work runs in it."""
    start_ns, end_ns = gpu.timeline.extent
    for busy in (gpu.ledger.pieces[reason] for reason in BUSY_REASONS):
        later = int(np.searchsorted(busy.end_ns, stall.start_ns, "right"))
        start_ns = max([start_ns, *busy.end_ns[:later][-1:].tolist()])
        end_ns = min([end_ns, *busy.start_ns[later:][:1].tolist()])
    is_longer = end_ns >= stall.end_ns and stall.length_ns < SHARED_BELOW * (end_ns - start_ns)
    return end_ns - start_ns if is_longer else None


@dataclass(frozen=True)
class Evidence:
    """Looks up the threads, ranges and calls behind the window's ledger."""

    _window: Window
    _timeline: Timeline
    _capture: CaptureInfo
    _activity: HostActivity

    def _idle(self, cost: TimeCost, reasons: Iterable[Reason]) -> Iterator[tuple[Ints, Spans]]:
        """For each GPU and reason, the pieces of idle time, and for each the thread that was late or NO_THREAD."""
        for reason in reasons:
            for gpu in self._window.gpus:
                if len(spans := cost.pieces(gpu, reason)):
                    yield gpu.threads_behind(reason, spans, self._timeline.host.calls), spans

    def idle_by_thread(self, cost: TimeCost, reasons: Iterable[Reason]) -> Iterator[tuple[int, Spans]]:
        """Each thread that kept a GPU idle for these reasons, and when. Once for each GPU and reason."""
        for late, spans in self._idle(cost, reasons):
            for thread, rows in groups(late):
                if thread != NO_THREAD:
                    yield thread, spans if len(rows) == len(spans) else spans[rows]

    def _launches(self, cost: TimeCost, reason: Reason) -> pl.DataFrame:
        """For running work: the `thread` and `start_ns` of the call behind each piece, and the piece's `time_ns`."""
        calls, parts = self._timeline.host.calls.select("thread", "start_ns"), []
        for gpu in self._window.gpus:
            spans = cost.pieces(gpu, reason)
            call = gpu.ledger.calls_behind(reason, spans, gpu.timeline.ops)
            call, time_ns = (blocks.taken(values, call != NO_CALL) for values in (call, spans.length_ns))
            parts.append(frames.taken(calls, call).with_columns(time_ns=pl.Series(time_ns)))
        return frames.stacked(parts)

    def launched_in_ns(self, cost: TimeCost, ranges: pl.DataFrame, reason: Reason) -> int:
        """The time for `reason` of the running work that threads launched inside their own `ranges`."""
        launches = self._launches(cost, reason)
        inside = KeyedSpans.cover(ranges).contains(*columns(launches, "thread", "start_ns"))
        return int(column(launches, "time_ns")[inside].sum())

    def _time_by_label(self, cost: TimeCost, reason: Reason) -> Counter[str]:
        threads = self._timeline.threads
        if reason not in BUSY_REASONS:
            return sum((threads.time_by_label(*late) for late in self._idle(cost, [reason])), Counter[str]())

        def labelled(launches: pl.DataFrame) -> pl.DataFrame:
            return launches.with_columns(label=threads.labels_at(*columns(launches, "thread", "start_ns"))).drop_nulls()

        times_ns = frames.totals(self._launches(cost, reason), ["label"], pl.col("time_ns").sum(), first=labelled)
        return Counter(dict(times_ns.iter_rows()))

    def by_range(self, cost: TimeCost, *reasons: Reason) -> Fact | None:
        """How the time for `reasons` divides among the ranges that a late thread was in, or that launched the work."""
        has_ranges = not self._timeline.host.ranges.is_empty()
        times_ns = sum((self._time_by_label(cost, reason) for reason in reasons if has_ranges), Counter[str]())
        shown_ns = {names.range(label): time_ns for label, time_ns in times_ns.items()}
        label = f"{self._capture.profiler.range_name}s"
        whole = "the exposed time" if any(reason in BUSY_REASONS for reason in reasons) else "this wait"
        return breakdown(sentence_case(label), shown_ns, _whole_ns(cost, reasons), whole, quote=True)

    def by_event(self, cost: TimeCost, label: str, events: pl.DataFrame, *reasons: Reason) -> Fact | None:
        """How the idle time for `reasons` divides among the named `events` of the threads that were late."""
        times_ns: Counter[str] = Counter()
        for late, spans in self._idle(cost, reasons) if events.height else ():
            idle = KeyedSpans.union(late, spans.start_ns, spans.end_ns)
            for part in frames.in_blocks(partial(_time_by_name, idle), events):
                for name, time_ns in part.iter_rows():
                    times_ns[names.call(name)] += time_ns
        return breakdown(label, +times_ns, _whole_ns(cost, reasons))

    def _share_of(self, cost: TimeCost, by_thread: KeyedSpans, *reasons: Reason) -> float:
        inside_ns = sum(
            blocks.summed(lambda *late: by_thread.overlaps(*late)[1], *idle)
            for idle in self._idle(cost, reasons if len(by_thread) else ())
        )
        return inside_ns / max(cost.time_ns(*reasons), 1)

    def share_in(self, cost: TimeCost, events: pl.DataFrame, *reasons: Reason) -> float:
        """How much of the idle time for `reasons` its threads spent in their own `events`."""
        return self._share_of(cost, KeyedSpans.cover(events), *reasons)

    def share_around(self, cost: TimeCost, events: pl.DataFrame, *reasons: Reason) -> float:
        """How much of it lies in gaps between a thread's CUDA calls that hold one of its `events`."""
        by_thread = KeyedSpans.cover(events)
        gaps = {thread: self._activity.host_gaps(thread) for thread in by_thread.rows}
        holding = KeyedSpans.of({thread: own[own.touches(by_thread[thread])] for thread, own in gaps.items()})
        return self._share_of(cost, holding, *reasons)

    def loader_doubt(self, cost: TimeCost, reason: Reason) -> float:
        """The doubt that the time for `reason` is, or is not, a loader's: 1 at even odds, and 0 where they are sure."""
        doubt_ns = 0.0
        for thread, spans in self.idle_by_thread(cost, [reason]):
            for site in self._activity.upload_sites.get(thread // THREADS_PER_PID, ()):
                if (doubt := 1 - abs(site.odds) / SURE_ODDS) > 0:
                    doubt_ns += doubt * (spans & site.waits).total_ns
        return doubt_ns / max(cost.time_ns(reason.cause), 1)

    def gil_signs(self, cost: TimeCost, *reasons: Reason) -> Fact | None:
        """Signs that the late thread waited for the GIL. They are only a hint, so the time keeps its cause."""
        if (share := self._share_of(cost, self._activity.scheduling.timed_out_waits, *reasons)) < MIN_GIL_SIGN_SHARE:
            return None
        value = (
            f"for {units.percent(share)} of this time the thread wakes every 5 ms, Python's switch interval, while "
            "another thread runs. It may be waiting for the GIL: capture with --trace=python-gil to find out"
        )
        return fact("Signs of GIL contention", value, share=share)

    def with_doubt(self, cost: TimeCost, reason: Reason, proposed: Recommendation) -> Recommendation:
        """Says so, if most of the time for `reason` lies in gaps near the line between dispatch and host code."""
        if self._share_of(cost, self._activity.doubtful, reason) < MAJORITY_SHARE:
            return proposed
        doubt = "Gaps of this length can be slow dispatch or the program's own work; sampled stacks would tell which."
        return replace(proposed, confidence="inferred", why=f"{proposed.why} {doubt}")

    def _host_call(self, thread: int, span: Span) -> str | None:
        """The call that fills most of `span` on `thread`."""
        for index in self._timeline.indexes:
            for name in index.overlapping(span).filter(2 * _overlap_ns(span) >= span.length_ns, thread=thread)["name"]:
                return names.call(name)
        return None

    def _caller(self, thread: int, span: Span) -> int:
        """Of the threads that take turns with this one, that whose CUDA call fills most of `span`."""
        calls = self._timeline.indexes.calls.overlapping(span).filter(2 * _overlap_ns(span) >= span.length_ns)
        callers = [own for own in calls["thread"] if own in self._timeline.threads.group_of(thread)]
        return thread if thread in callers or not callers else int(callers[0])

    def _instance(self, gpu: GpuWindow, reason: Reason, span: Span, op_row: int) -> Instance:
        calls, op = self._timeline.host.calls, gpu.timeline.ops.row(op_row, named=True)
        piece = Spans(*np.array([[span.start_ns], [span.end_ns], [op_row]]))
        call = int(gpu.ledger.calls_behind(reason, piece, gpu.timeline.ops)[0])
        thread, path, host_call = None, [], None
        if call != NO_CALL and reason != Reason.DROPPED:  # the next launch on record need not be the next one
            thread, by_call = int(calls["thread"][call]), reason in PLACED_BY_CALL
            thread = self._caller(thread, span) if reason in _IN_A_CALL else thread
            around = self._timeline.threads.ranges_at(thread, calls["start_ns"][call] if by_call else sum(span) // 2)
            if not by_call:  # a short range that the middle happens to lie in says nothing of the whole
                around = around.filter(2 * _overlap_ns(span) >= span.length_ns)
            path = around.select(range_name())["name"].to_list()
            host_call = calls["name"][call] if by_call else self._host_call(thread, span)
        return Instance(
            device=gpu.device.key,
            start_ns=span.start_ns - gpu.device.shift_ns,
            duration_ns=span.length_ns,
            pid=self._capture.recorded_pid(op["pid"] if thread is None else thread // THREADS_PER_PID),
            tid=None if thread is None else self._capture.recorded_tid(thread),
            stream=op["stream"],
            nvtx_path=tuple(map(names.range, path[-MAX_PATH_DEPTH:])),
            host_call=host_call,
            operation=names.kernel(op["name"]) if _STAGED.get(reason, op["kind"]) == op["kind"] else None,
            evidence=reason.text,
            gap_ns=None,
        )

    def worst_instances(
        self, cost: TimeCost, reasons: Iterable[Reason], only_in: Mapping[int, Spans] | None = None
    ) -> tuple[Instance, ...]:
        """The longest stalls. One is the finding's pieces in a row, and is described by the longest of them."""
        reasons, candidates = list(reasons), []
        for gpu in self._window.gpus:
            pieces = {reason: cost.pieces(gpu, reason) for reason in reasons if cost.on_gpu_ns(gpu, reason)}
            stalls = _unbroken(gpu, Spans.merge(pieces.values()), pieces) - _instant_ops(gpu)
            if only_in is not None:
                stalls = stalls.where(partial(Spans.touches, other=only_in.get(gpu.index, Spans.of())))
            stalls = stalls.longest(INSTANCES)
            for stall in map(Span, stalls.start_ns.tolist(), stalls.end_ns.tolist()):
                longest = {reason: own.clip(stall).longest(1) for reason, own in pieces.items()}
                if len(longest.get(Reason.COMPUTE, ())):  # needless work is told by its kernels, not by its gaps
                    longest = {Reason.COMPUTE: longest[Reason.COMPUTE]}
                own_ns = sum(own.time_in(stall) for own in pieces.values())
                reason = max(longest, key=lambda own: longest[own].total_ns)
                candidates.append((own_ns, stall, gpu, reason, longest[reason]))
        candidates.sort(key=lambda item: (-item[0], item[1]))
        return tuple(
            replace(
                self._instance(gpu, reason, piece.hull, _main_op(gpu, reason, piece)),
                start_ns=stall.start_ns - gpu.device.shift_ns,
                duration_ns=own_ns,
                gap_ns=_longer_gap_ns(gpu, stall),
            )
            for own_ns, stall, gpu, reason, piece in candidates[:INSTANCES]
        )

    def faulting_kernels(self, least_ns: int) -> tuple[Instance, ...]:
        """The launches that spent longest in page faults, if that was over `least_ns`."""
        candidates = []
        for gpu in self._window.gpus:
            faults, ops = gpu.parts.clip(gpu.timeline.faults), gpu.timeline.ops
            stalled_ns = pl.Series(faults.covered_between(*columns(ops, "start_ns", "end_ns")))
            stalls = ops.with_columns(stalled_ns=stalled_ns, op_row=pl.Series(blocks.counting(ops.height)))
            stalls = frames.filtered(stalls, pl.col("kind").is_in(COMPUTE_KINDS), pl.col("stalled_ns") > least_ns)
            stalls = stalls.select("stalled_ns", "start_ns", "end_ns", "op_row")
            worst = stalls.sort("stalled_ns", descending=True, maintain_order=True).head(INSTANCES)
            candidates += [(time_ns, gpu, Span(*span), row) for time_ns, *span, row in worst.iter_rows()]
        candidates.sort(key=lambda item: -item[0])
        return tuple(
            replace(
                self._instance(gpu, Reason.COMPUTE, span, row),
                evidence=f"page faults were being served for {units.duration(time_ns)} of this kernel's time",
            )
            for time_ns, gpu, span, row in candidates[:INSTANCES]
        )

    def launch(self, index: int, row: int) -> Instance:
        """The instance for the operation in this row of this GPU."""
        gpu = next(gpu for gpu in self._window.gpus if gpu.index == index)
        return self._instance(gpu, Reason.COMPUTE, Span(*gpu.timeline.ops.select("start_ns", "end_ns").row(row)), row)
