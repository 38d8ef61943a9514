"""The edges from each host event to the next: a thread's own time by cause, and the arrival of batches."""

import numpy as np
import polars as pl

from nsys_diagnose.arrays import Flags, column, groups
from nsys_diagnose.causes import Reason
from nsys_diagnose.timeline.build import Timeline
from nsys_diagnose.timeline.host import MAX_DISPATCH_NS, NO_THREAD
from nsys_diagnose.timeline.intervals import Span, Spans
from nsys_diagnose.timeline.replay.edges import ORIGIN, PARTS, EdgeKind, edges, op_node
from nsys_diagnose.timeline.stalls import FETCH, PREP, UNKNOWN, split_stalls
from nsys_diagnose.trace import THREADS_PER_PID

MIN_ARRIVALS = 3  # fewer waits for workers are restarts of the loader, not a sign that it runs flat out
SATURATED_WAIT_SHARE = 0.05  # of a thread's time; less can be the handover of batches that were long ready

_PART_OF = {
    Reason.DISPATCH: "dispatch",
    Reason.HOST_WORK: "host",
    Reason.LOADER_NAMED: "data",
    Reason.LOADER_PATTERN: "data",
    Reason.HOST_COLLECTIVE: "comm",
    Reason.ALLOCATION: "alloc",
    Reason.INITIALIZATION: "init",
    Reason.H2D_STAGING: "h2d",
    Reason.D2H_STAGING: "d2h",
}


def _program_order(timeline: Timeline, chain: pl.DataFrame, woken: Flags, origin_ns: int) -> list[pl.DataFrame]:
    """Edges along one team's events. `woken` marks gaps that were spent waiting for another team."""
    time_ns, thread, node = column(chain, "time_ns"), column(chain, "thread"), column(chain, "node")
    end_ns = np.where(woken, time_ns[:-1], np.maximum(column(chain, "from_ns")[1:], time_ns[:-1]))
    gaps = Spans.of(time_ns[:-1], end_ns, np.arange(len(time_ns) - 1))
    handed = thread[:-1] != thread[1:]
    other = np.where(handed, thread[:-1], NO_THREAD)
    parts = {name: np.zeros(len(time_ns) - 1) for name in (*PARTS, "waiting")}
    stalls = []
    span = Span(int(time_ns[0]), int(time_ns[-1]))
    stuck = Spans.merge(gpu.ledger.pieces[Reason.QUEUED].clip(span) for gpu in timeline.gpus)
    for reason, spans in timeline.host.explain_all(
        gaps, thread[1:][gaps.tag], other[gaps.tag], handed[gaps.tag]
    ).items():
        part = _PART_OF.get(reason, "other")
        if part == "host":
            # A thread that is silent while its work is stuck in the queue is most likely polling for that work.
            held = spans & stuck
            parts["carried"] += np.bincount(held.tag, held.length_ns, len(time_ns) - 1)
            spans -= stuck
        parts[part] += np.bincount(spans.tag, spans.length_ns, len(time_ns) - 1)
        stalls += [spans] if part == "data" else []
    merged, known_wait_ns = Spans.merge(stalls), 0
    for own_thread, rows in groups(thread[1:][merged.tag]):
        for kind, spans in split_stalls(timeline, own_thread, merged[rows]).items():
            if kind not in (FETCH, PREP):
                parts["waiting"] += np.bincount(spans.tag, spans.length_ns, len(time_ns) - 1)
                known_wait_ns += 0 if kind == UNKNOWN else spans.total_ns
    sure = known_wait_ns >= SATURATED_WAIT_SHARE * (time_ns[-1] - time_ns[0])
    arrivals = np.flatnonzero(parts["waiting"] > MAX_DISPATCH_NS)
    if len(arrivals) < MIN_ARRIVALS:
        arrivals = arrivals[:0]
    parts["waiting"][np.setdiff1d(np.arange(len(time_ns) - 1), arrivals)] = 0
    first_event = chain["first_event"][0]
    launch = chain["capturable"].to_numpy()
    return [
        edges(EdgeKind.FIXED, ORIGIN, node[:1][node[:1] >= first_event], other=time_ns[0] - origin_ns),
        edges(EdgeKind.HOST, node[:-1], node[1:], capturable=launch[:-1] & launch[1:], sure=sure, **parts),
        edges(EdgeKind.ARRIVAL, ORIGIN, node[1:][arrivals], data=end_ns[arrivals] - origin_ns, sure=sure),
    ]


def _from_the_start(main: pl.DataFrame, ops: pl.DataFrame, origin_ns: int) -> pl.DataFrame:
    """The chain, led in from the sample's start, so that a fix also reaches a stall that the window opens with."""
    first = main.row(0, named=True)
    if first["from_ns"] <= origin_ns:
        return main
    # Where the calls begin later than the operations, the host was keeping pace with those.
    earlier = np.flatnonzero((column(ops, "start_ns") < first["from_ns"]) & (column(ops, "pid") == first["pid"]))
    node, time_ns = (op_node(earlier[-1]), ops["start_ns"][int(earlier[-1])]) if len(earlier) else (ORIGIN, origin_ns)
    lead_in = main[0].with_columns(node=int(node), time_ns=time_ns, from_ns=time_ns, capturable=False)
    return pl.concat([lead_in.cast(main.schema), main])


def host_order(timeline: Timeline, ops: pl.DataFrame, events: pl.DataFrame, origin_ns: int) -> list[pl.DataFrame]:
    events = events.with_columns(team=pl.col("thread").replace(timeline.threads.leads), first_event=op_node(ops.height))
    found = []
    for process in events.with_columns(pid=pl.col("thread") // THREADS_PER_PID).partition_by("pid"):
        main, *helpers = sorted(process.partition_by("team"), key=lambda chain: -chain.height)
        main = _from_the_start(main, ops, origin_ns)
        found += _program_order(timeline, main, np.zeros(main.height - 1, dtype=np.bool_), origin_ns)
        for chain in helpers:
            # A helper (a prefetcher, say) sleeps until the main thread gives it work.
            time_ns, main_ns = column(chain, "time_ns"), column(main, "time_ns")
            from_ns = column(chain, "from_ns")[1:]
            waker = np.searchsorted(main_ns, from_ns) - 1
            woken = (from_ns - time_ns[:-1] > MAX_DISPATCH_NS) & (waker >= 0) & (main_ns[waker] > time_ns[:-1])
            found += _program_order(timeline, chain, woken, origin_ns)
            source, target = column(main, "node")[waker[woken]], column(chain, "node")[1:][woken]
            loading_ns = timeline.host.loading_time(int(chain["team"][0])).covered_between(
                main_ns[waker[woken]], from_ns[woken]
            )
            other_ns = from_ns[woken] - main_ns[waker[woken]] - loading_ns
            found.append(edges(EdgeKind.HOST, source, target, data=loading_ns, other=other_ns))
    return found
