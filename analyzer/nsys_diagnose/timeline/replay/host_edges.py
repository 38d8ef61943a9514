"""Host events, and the edges that order them: program order, blocking calls and the launch queue."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.arrays import Flags, Ints, column, groups
from nsys_diagnose.causes import Reason
from nsys_diagnose.timeline.build import Timeline
from nsys_diagnose.timeline.host import MAX_DISPATCH_NS
from nsys_diagnose.timeline.intervals import Span, Spans
from nsys_diagnose.timeline.launches import NO_CALL, stream_keys
from nsys_diagnose.timeline.lead import QUEUE_LAUNCHES
from nsys_diagnose.timeline.replay.edges import CAPTURABLE_KINDS, ORIGIN, PARTS, EdgeKind, edges, op_node
from nsys_diagnose.timeline.stalls import FETCH, PREP, UNKNOWN, split_stalls
from nsys_diagnose.timeline.waits import NO_OP, certain_waits, last_to_finish
from nsys_diagnose.trace import THREADS_PER_PID, CallKind, OpKind
from nsys_diagnose.units import US

CALL_NS = 5 * US  # what a launch, or a blocking call with nothing to wait for, costs by itself
MAX_RETURN_NS = 50 * US  # a blocking call returns within this of its work's end, unless it has more to do
BLOCKED_LAUNCH_NS = 50 * US  # a launch this slow, behind a deep queue, was waiting for room
DEEP_QUEUE_OPS = 64  # graphs and large parameters fill the queue with far fewer launches than its usual limit
QUEUE_CHECK_EVERY = 16  # launches; the queue's limit need not be exact to the launch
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


@dataclass(frozen=True)
class HostGraph:
    events: pl.DataFrame
    """node, time_ns, call, thread, returns (a call's return rather than its issue), from_ns (when waiting began)."""
    edges: list[pl.DataFrame]
    issue_node: Ints
    """For each operation, the node of its launch, or ORIGIN."""


def _events(timeline: Timeline, ops: pl.DataFrame) -> pl.DataFrame:
    calls, blocking = timeline.trace.calls, timeline.host.blocking
    start_ns, end_ns, kind = column(calls, "start_ns"), column(calls, "end_ns"), column(calls, "kind")
    launched = (
        ops.filter(pl.col("call") != NO_CALL)
        .group_by("call")
        .agg(pl.col("start_ns").min(), pl.col("pid").first(), capturable=pl.col("kind").is_in(CAPTURABLE_KINDS).all())
    )
    launched = launched.sort("call")
    issues = column(launched, "call").astype(np.int64)
    issued_ns = np.where(blocking[issues], np.minimum(start_ns[issues] + CALL_NS, end_ns[issues] - 1), end_ns[issues])
    issued_ns = np.minimum(issued_ns, column(launched, "start_ns") - 1)
    # Only a launch into a deep queue can have been blocked by it.
    from_ns = issued_ns.copy()
    for _, own in groups(column(launched, "pid")):
        finished_ns = np.sort(column(ops, "end_ns")[column(ops, "pid") == launched["pid"][int(own[0])]])
        op_start_ns = column(launched, "start_ns")[own]
        depth = np.searchsorted(finished_ns, op_start_ns, "right") - np.searchsorted(finished_ns, start_ns[issues[own]])
        blocked = own[(depth >= DEEP_QUEUE_OPS) & (issued_ns[own] - start_ns[issues[own]] > BLOCKED_LAUNCH_NS)]
        from_ns[blocked] = start_ns[issues[blocked]] + CALL_NS

    returns = [np.empty(0, dtype=np.int64)]
    for pid, own in groups(column(launched, "pid")):
        rows = np.arange(issues[own[0]], issues[own[-1]] + 1)
        rows = rows[column(calls, "thread")[rows] // THREADS_PER_PID == pid]
        returns.append(rows[blocking[rows] | (kind[rows] == CallKind.FREE)])
    waits = np.concatenate(returns)
    rows = np.concatenate([issues, waits])
    events = pl.DataFrame(
        {
            "time_ns": np.concatenate([issued_ns, end_ns[waits]]),
            "from_ns": np.concatenate([from_ns, np.minimum(start_ns[waits] + CALL_NS, end_ns[waits])]),
            "call": rows,
            "thread": column(calls, "thread")[rows],
            "returns": np.arange(len(rows)) >= len(issues),
            "kind": kind[rows],
            "capturable": np.append(launched["capturable"].to_numpy(), np.zeros(len(waits), dtype=np.bool_)),
        }
    )
    events = events.sort("time_ns", "call", "returns")
    return events.with_columns(node=pl.int_range(pl.len()) + op_node(ops.height))


def _awaited(timeline: Timeline, ops: pl.DataFrame, returns: pl.DataFrame) -> pl.DataFrame:
    """call, and the `op` that it waits for. A call can have several, or none."""
    calls = timeline.trace.calls
    found = []
    for gpu in timeline.gpus:
        own = np.flatnonzero(column(ops, "gpu") == gpu.index)
        refs = timeline.stream_calls.filter(pl.col("call") <= column(returns, "call").max(initial=-1))
        call, op = certain_waits(gpu.index, ops[own], calls, refs)
        found.append((call, own[op]))
    op_call, stream = column(ops, "call"), stream_keys(ops)
    copies = np.flatnonzero((op_call != NO_CALL) & np.isin(op_call, column(returns, "call")))
    found.append((op_call[copies], copies))

    whole = column(returns.filter(pl.col("kind").is_in([CallKind.DEVICE_SYNC, CallKind.FREE])), "call")
    whole = np.sort(whole)
    for key, rows in groups(stream):
        asking = whole[column(calls, "thread")[whole] // THREADS_PER_PID == key >> 32]
        last = np.append(NO_OP, rows)[np.searchsorted(np.maximum.accumulate(op_call[rows]), asking)]
        fresh = np.diff(last, prepend=NO_OP) != 0
        found.append((asking[fresh], last[fresh]))

    # Without a record of what a call waited on, take what ended last before it returned.
    named = np.concatenate([call for call, _ in found])
    unnamed = returns.filter(~pl.col("call").is_in(pl.Series(named).implode()), pl.col("kind") != CallKind.FREE)
    for pid, rows in groups(column(unnamed, "thread") // THREADS_PER_PID):
        own = np.flatnonzero(column(ops, "pid") == pid)
        own = own[np.argsort(column(ops, "end_ns")[own], kind="stable")]
        call, return_ns = column(unnamed, "call")[rows], column(unnamed, "time_ns")[rows]
        ended = np.append(NO_OP, own)[np.searchsorted(column(ops, "end_ns")[own], return_ns, "right")]
        drained = column(ops, "end_ns")[last := last_to_finish(ops, calls, call)] <= return_ns
        found.append((call, np.where(drained, last, ended)))
    pairs = pl.DataFrame({name: np.concatenate([pair[i] for pair in found]) for i, name in enumerate(("call", "op"))})
    return pairs.filter(pl.col("op") != NO_OP).unique(maintain_order=True)


def _wait_edges(timeline: Timeline, ops: pl.DataFrame, events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Edges into returns, and `events` with `from_ns` moved to the end for calls that waited for nothing known."""
    returns = events.filter("returns")
    waits = _awaited(timeline, ops, returns).join(returns, on="call", maintain_order="left")
    awaited = ops.select("start_ns", "end_ns", op_kind="kind", op_call="call")[waits["op"]]
    tail_ns = pl.col("time_ns") - pl.col("end_ns")
    own_copy = pl.col("op_call") == pl.col("call")
    # An upload's call may return as soon as its last bytes are staged; other work must have ended.
    waits = waits.hstack(awaited).filter((tail_ns >= -CALL_NS) | (own_copy & (pl.col("start_ns") < pl.col("time_ns"))))
    held = (pl.col("end_ns") == pl.col("end_ns").max().over("call")) & (pl.col("end_ns") > pl.col("from_ns"))
    usual_ns = waits.select(tail_ns.filter(held & tail_ns.is_between(0, MAX_RETURN_NS)).mean()).item() or 0.0
    extra = pl.when(held & ~tail_ns.is_between(0, MAX_RETURN_NS)).then(tail_ns - usual_ns).otherwise(0.0)
    part = (
        pl.when(pl.col("kind") == CallKind.FREE)
        .then(pl.lit("alloc"))
        .when(own_copy)
        .then(pl.when(pl.col("op_kind") == OpKind.H2D).then(pl.lit("h2d")).otherwise(pl.lit("d2h")))
        .otherwise(pl.lit("carried"))
    )
    waits = waits.with_columns(extra=extra, part=part, held=held)
    parts = {name: np.where(waits["part"] == name, waits["extra"], 0) for name in ("alloc", "h2d", "d2h", "carried")}
    op = column(waits, "op")
    found = edges(EdgeKind.WAIT, op_node(op), waits["node"], op=op, call=waits["call"], latency=usual_ns, **parts)
    waited = ~pl.col("returns") | pl.col("call").is_in(waits.filter("held")["call"].implode())
    return found, events.with_columns(from_ns=pl.when(waited).then("from_ns").otherwise("time_ns"))


def _queue_edges(ops: pl.DataFrame, events: pl.DataFrame, issue_node: Ints) -> list[pl.DataFrame]:
    found = []
    blocked = events.filter(~pl.col("returns"), pl.col("from_ns") < pl.col("time_ns"))
    start_ns, end_ns = column(ops, "start_ns"), column(ops, "end_ns")
    for pid, rows in groups(column(ops, "pid")):
        own = blocked.filter(pl.col("thread") // THREADS_PER_PID == pid)
        freed = np.searchsorted(start_ns[rows], column(own, "time_ns")) - 1
        op = rows[np.maximum(freed, 0)]
        # Room appears as an operation ends, which is as the next one starts.
        ended = end_ns[op] <= column(own, "time_ns")
        after_ns = np.minimum(column(own, "time_ns") - start_ns[op], MAX_RETURN_NS)
        late_ns = np.where(ended, column(own, "time_ns") - end_ns[op], 0)
        waited = {"op": np.where(ended, op, NO_OP), "latency": np.where(ended, 0, after_ns), "other": late_ns}
        found.append(edges(EdgeKind.QUEUE, op_node(op), own["node"], **waited).filter(freed >= 0))

        rows = rows[issue_node[rows] != ORIGIN]
        rows = rows[np.unique(issue_node[rows], return_index=True)[1]]
        issued_ns = column(events, "time_ns")[issue_node[rows] - op_node(ops.height)]
        pending = np.arange(len(rows)) - np.searchsorted(np.sort(end_ns[rows]), issued_ns)
        depth = max(QUEUE_LAUNCHES, int(pending.max(initial=0)) + 1)
        later = np.arange(depth, len(rows), QUEUE_CHECK_EVERY)
        found.append(edges(EdgeKind.QUEUE, op_node(rows[later - depth]), issue_node[rows[later]]))
    return found


def _program_order(timeline: Timeline, chain: pl.DataFrame, woken: Flags, origin_ns: int) -> list[pl.DataFrame]:
    """Edges along one team's events. `woken` marks gaps that were spent waiting for another team."""
    time_ns, thread, node = column(chain, "time_ns"), column(chain, "thread"), column(chain, "node")
    end_ns = np.where(woken, time_ns[:-1], np.maximum(column(chain, "from_ns")[1:], time_ns[:-1]))
    gaps = Spans.of(time_ns[:-1], end_ns, np.arange(len(time_ns) - 1))
    handed = thread[:-1] != thread[1:]
    other = np.where(handed, thread[:-1], -1)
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


def _host_order(timeline: Timeline, ops: pl.DataFrame, events: pl.DataFrame, origin_ns: int) -> list[pl.DataFrame]:
    leads = {thread: team[0] for team in timeline.threads.teams for thread in team}
    events = events.with_columns(team=pl.col("thread").replace(leads), first_event=op_node(ops.height))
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


def host_graph(timeline: Timeline, ops: pl.DataFrame, origin_ns: int) -> HostGraph:
    events = _events(timeline, ops)
    issues = events.filter(~pl.col("returns")).sort("call")
    call = column(ops, "call")
    issue_node = np.append(column(issues, "node"), ORIGIN)[
        np.where(call == NO_CALL, -1, np.searchsorted(column(issues, "call"), call))
    ]
    if events.is_empty():
        return HostGraph(events, [], issue_node)
    waits, events = _wait_edges(timeline, ops, events)
    return HostGraph(
        events,
        [waits, *_queue_edges(ops, events, issue_node), *_host_order(timeline, ops, events, origin_ns)],
        issue_node,
    )
