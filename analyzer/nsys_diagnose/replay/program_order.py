"""The edges from each host event to the next: a thread's own time by cause, and the arrival of batches."""

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Flags, Floats, Ints, column, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.idle.host_gaps import MAX_DISPATCH_NS
from nsys_diagnose.events.idle.stalls import FETCH, PREP, UNKNOWN, split_stalls
from nsys_diagnose.events.launches import NO_THREAD
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.replay.edges import HELD_UP, ORIGIN, PARTS, RECORDED, EdgeKind, edges, op_node
from nsys_diagnose.replay.helper_work import helper_waits

MIN_ARRIVALS = 3  # fewer waits for workers are restarts of the loader, not a sign that it runs flat out
SATURATED_WAIT_SHARE = 0.05  # of a thread's time; less can be the delivery of batches that were long ready


def _from_the_start(main: pl.DataFrame, ops: pl.DataFrame, origin_ns: int) -> pl.DataFrame:
    """The chain with an event added at the sample's start, so that a fix reaches a stall that opens the window."""
    first = main.row(0, named=True)
    if first["from_ns"] <= origin_ns:
        return main
    # Where the calls begin later than the operations, the host was keeping pace with those.
    earlier = np.flatnonzero((column(ops, "start_ns") < first["from_ns"]) & (column(ops, "pid") == first["pid"]))
    node, time_ns = (op_node(earlier[-1]), ops["start_ns"][int(earlier[-1])]) if len(earlier) else (ORIGIN, origin_ns)
    lead_in = main[0].with_columns(node=int(node), time_ns=time_ns, from_ns=time_ns, capturable=False)
    return pl.concat([lead_in.cast(main.schema), main])


class ProgramOrder:
    """Builds the edges along each thread. `origin_ns` is the start of the sample."""

    def __init__(self, timeline: Timeline, ledgers: list[Ledger], activity: HostActivity, origin_ns: int) -> None:
        self._timeline, self._ledgers, self._activity, self._origin_ns = timeline, ledgers, activity, origin_ns

    def edges(self, ops: pl.DataFrame, events: pl.DataFrame) -> list[pl.DataFrame]:
        events = events.with_columns(
            leader=pl.col("thread").replace(self._timeline.threads.group_leaders),
            pid=pl.col("thread") // THREADS_PER_PID,
            first_event=op_node(ops.height),
        )
        frames = []
        for process in events.partition_by("pid"):
            main, *helpers = sorted(process.partition_by("leader"), key=lambda chain: -chain.height)
            main = _from_the_start(main, ops, self._origin_ns)
            frames += self._along(main, np.zeros(main.height - 1, dtype=np.bool_))
            for chain in helpers:
                frames += self._along_helper(chain, main)
        return frames

    def _along_helper(self, chain: pl.DataFrame, main: pl.DataFrame) -> list[pl.DataFrame]:
        """A helper thread (a prefetcher, say) sleeps until the main thread gives it work."""
        time_ns, main_ns, from_ns = column(chain, "time_ns"), column(main, "time_ns"), column(chain, "from_ns")[1:]
        waker = np.searchsorted(main_ns, from_ns) - 1
        woken = (from_ns - time_ns[:-1] > MAX_DISPATCH_NS) & (waker >= 0) & (main_ns[waker] > time_ns[:-1])
        source, target = column(main, "node")[waker[woken]], column(chain, "node")[1:][woken]
        loading = self._activity.loading_time(int(chain["leader"][0]))
        loading_ns = loading.covered_between(main_ns[waker[woken]], from_ns[woken])
        parts = {Cause.DATA_STALL: loading_ns, RECORDED: from_ns[woken] - main_ns[waker[woken]] - loading_ns}
        return [*self._along(chain, woken), edges(EdgeKind.HOST, source, target, parts)]

    def _time_by_cause(self, gaps: Spans, thread: Ints) -> tuple[dict[str, Floats], Spans]:
        """The parts of each gap between two of a chain's events, and those of the gaps that are data stalls."""
        count, handed_over = len(thread) - 1, thread[:-1] != thread[1:]
        previous = np.where(handed_over, thread[:-1], NO_THREAD)
        parts, stalls = {name: np.zeros(count) for name in PARTS}, []
        queued = Spans.merge(ledger.pieces[Reason.QUEUED].clip(gaps.hull) for ledger in self._ledgers)
        explained = self._activity.explain(gaps, thread[1:][gaps.tag], previous[gaps.tag], handed_over[gaps.tag])
        for reason, spans in explained.items():
            if reason == Reason.HOST_WORK:
                # A thread that is silent while its work is stuck in the queue is most likely polling for that work.
                polling = spans & queued
                parts[Cause.DEVICE_WAIT] += np.bincount(polling.tag, polling.length_ns, count)
                spans -= queued
            parts[reason.cause] += np.bincount(spans.tag, spans.length_ns, count)
            stalls += [spans] if reason.cause == Cause.DATA_STALL else []
        for kind, reason in HELD_UP.items():
            spans = explained.get(reason, Spans.of())
            parts[kind] = np.bincount(spans.tag, spans.length_ns, count).astype(np.float64)
        return parts, Spans.merge(stalls)

    def _waits_for_workers(self, stalls: Spans, thread: Ints) -> tuple[Floats, int]:
        """In each gap, the time that may be a wait for loader workers; and in all, the time that is known to be."""
        waiting_ns, known_ns = np.zeros(len(thread) - 1), 0
        for stalled_thread, rows in groups(thread[1:][stalls.tag]):
            for kind, spans in split_stalls(self._timeline, self._activity, stalled_thread, stalls[rows]).items():
                if kind not in (FETCH, PREP):
                    waiting_ns += np.bincount(spans.tag, spans.length_ns, len(waiting_ns))
                    known_ns += 0 if kind == UNKNOWN else spans.total_ns
        arrives = waiting_ns > MAX_DISPATCH_NS
        return waiting_ns * (arrives & (arrives.sum() >= MIN_ARRIVALS)), known_ns

    def _along(self, chain: pl.DataFrame, woken: Flags) -> list[pl.DataFrame]:
        """Edges along one stream group's events. `woken` marks gaps that were spent waiting for another group."""
        time_ns, thread, node = column(chain, "time_ns"), column(chain, "thread"), column(chain, "node")
        end_ns = np.where(woken, time_ns[:-1], np.maximum(column(chain, "from_ns")[1:], time_ns[:-1]))
        parts, stalls = self._time_by_cause(Spans.of(time_ns[:-1], end_ns, np.arange(len(time_ns) - 1)), thread)
        waiting_ns, known_wait_ns = self._waits_for_workers(stalls, thread)
        saturated_ns = SATURATED_WAIT_SHARE * (time_ns[-1] - time_ns[0])
        sure = known_wait_ns >= saturated_ns
        waiting_ns *= sure or waiting_ns.sum() >= saturated_ns
        arrivals, launch = np.flatnonzero(waiting_ns), chain["capturable"].to_numpy()
        first = node[:1][node[:1] >= chain["first_event"][0]]
        arrival_ns = end_ns[arrivals] - self._origin_ns
        values = {"capturable": launch[:-1] & launch[1:], "waiting": waiting_ns, "chain": chain["leader"][0]}
        gap, starter, helper, waited_ns = helper_waits(self._timeline, thread, time_ns, end_ns, parts[Cause.HOST_CODE])
        parts[Cause.HOST_CODE][gap] -= waited_ns
        work = {Cause.HOST_CODE.value: end_ns[gap] - time_ns[starter]}
        return [
            edges(EdgeKind.HELPER, node[starter], node[gap + 1], work, chain=helper),
            edges(EdgeKind.FIXED, ORIGIN, first, {RECORDED: time_ns[0] - self._origin_ns}),
            edges(EdgeKind.HOST, node[:-1], node[1:], parts, sure=sure, **values),
            edges(EdgeKind.ARRIVAL, ORIGIN, node[1:][arrivals], {Cause.DATA_STALL: arrival_ns}, sure=sure),
        ]
