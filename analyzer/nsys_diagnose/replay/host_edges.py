"""Host events, and the edges by which they wait for the GPU: blocking calls and the launch queue."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import Ints, column, columns, groups
from nsys_diagnose.core.frames import filtered
from nsys_diagnose.core.intervals import FOREVER_NS
from nsys_diagnose.core.units import US
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.after_sync import QUEUE_LAUNCHES
from nsys_diagnose.events.idle.queued import MAX_GRAPH_START_NS
from nsys_diagnose.events.launches import NO_CALL, at_calls, pids_at, stream_keys
from nsys_diagnose.events.waits import NO_OP, certain_waits, last_to_finish
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.trace import THREADS_PER_PID, CallKind, OpKind
from nsys_diagnose.replay.edges import CAPTURABLE_KINDS, ORIGIN, RECORDED, START_DELAY, EdgeKind, edges, op_node
from nsys_diagnose.replay.program_order import ProgramOrder

CALL_NS = 5 * US  # what a launch, or a blocking call with nothing to wait for, costs by itself
MAX_RETURN_NS = 50 * US  # a blocking call returns within this of its work's end, unless it has more to do
BLOCKED_LAUNCH_NS = 50 * US  # a launch this slow, behind a deep queue, was waiting for room
DEEP_QUEUE_OPS = 64  # graphs and large parameters fill the queue with far fewer launches than its usual limit
# A queue is full near its greatest depth, if that is one at which drivers stop. A greater one counts graphs' nodes.
FULL_QUEUE_OPS, FULL_QUEUE_SHARE = (700, 1200), 0.9
# Some launches find room even in a full queue. Few that do take this many times as long as the quickest of them.
QUICK_LAUNCH_SHARE, BLOCKED_RATIO = 0.1, 2.5
_ANY_GPU = -1
QUEUE_CHECK_EVERY = 16  # launches; the queue's limit need not be exact to the launch


def _waits_for_room_ns(launches: pl.DataFrame) -> Ints:
    """How long each of a GPU's launches waited. They have a name, a length_ns, and the depth of the queue they met.

    Room in a full queue appears as fast as kernels end, so behind short ones each launch waits only microseconds.
    """
    depth, length_ns = pl.col("depth"), pl.col("length_ns")
    is_full = depth.max().is_between(*FULL_QUEUE_OPS) & (depth >= FULL_QUEUE_SHARE * depth.max())
    quick_ns = length_ns.quantile(QUICK_LAUNCH_SHARE).over("name")
    is_graph = catalogue.matches("name", catalogue.GRAPH_LAUNCH_CALL)
    always_waits = quick_ns > pl.when(is_graph).then(MAX_GRAPH_START_NS).otherwise(BLOCKED_LAUNCH_NS)
    is_slow = (length_ns > BLOCKED_RATIO * quick_ns) | always_waits
    marked = launches.with_columns(
        waits=(depth >= DEEP_QUEUE_OPS) & is_slow & (is_full | (length_ns > BLOCKED_LAUNCH_NS))
    )
    own_ns = length_ns.filter(~pl.col("waits")).median().over("name").fill_null(CALL_NS)
    return column(marked.select(((length_ns - own_ns).clip(0) * pl.col("waits")).cast(pl.Int64)), "length_ns")


def _events(timeline: Timeline, ops: pl.DataFrame) -> pl.DataFrame:
    """node, time_ns, call, thread, kind, capturable, returns (a call's return rather than its issue), and from_ns
    (when waiting began)."""
    calls, blocking = timeline.host.calls, timeline.blocking
    start_ns, end_ns, kind, thread = columns(calls, "start_ns", "end_ns", "kind", "thread")
    capturable = pl.col("kind").is_in(CAPTURABLE_KINDS)
    by_call = ops.select("call", "start_ns", "pid", "gpu", capturable=capturable).filter(pl.col("call") != NO_CALL)
    launched = by_call.group_by("call").agg(pl.min("start_ns"), pl.first("pid", "gpu"), pl.col("capturable").all())
    launched = launched.sort("call")
    issues, op_start_ns = column(launched, "call").astype(np.int64), column(launched, "start_ns")
    called_ns = start_ns[issues]
    issued_ns = np.where(blocking[issues], np.minimum(called_ns + CALL_NS, end_ns[issues] - 1), end_ns[issues])
    issued_ns = np.minimum(issued_ns, op_start_ns - 1)

    from_ns, returns = issued_ns.copy(), [np.empty(0, dtype=np.int64)]
    began_ns = {gpu.index: column(gpu.ops, "start_ns") for gpu in timeline.gpus}
    for gpu, own in groups(column(launched, "gpu")):
        # Work from before the sample fills the queue too.
        depth = np.searchsorted(began_ns[gpu], op_start_ns[own]) - np.searchsorted(began_ns[gpu], called_ns[own])
        name, length_ns = calls["name"].gather(issues[own]), issued_ns[own] - called_ns[own]
        from_ns[own] -= _waits_for_room_ns(pl.DataFrame({"name": name, "length_ns": length_ns, "depth": depth}))
    for pid, own in groups(column(launched, "pid")):
        rows = np.arange(issues[own[0]], issues[own[-1]] + 1)
        rows = rows[thread[rows] // THREADS_PER_PID == pid]
        returns.append(rows[blocking[rows] | (kind[rows] == CallKind.FREE)])
    waits = np.concatenate(returns)
    rows = np.concatenate([issues, waits])
    events = pl.DataFrame(
        {
            "time_ns": np.concatenate([issued_ns, end_ns[waits]]),
            "from_ns": np.concatenate([from_ns, np.minimum(start_ns[waits] + CALL_NS, end_ns[waits])]),
            "call": rows,
            "thread": thread[rows],
            "returns": np.arange(len(rows)) >= len(issues),
            "kind": kind[rows],
            "capturable": np.append(launched["capturable"].to_numpy(), np.zeros(len(waits), dtype=np.bool_)),
        }
    )
    events = events.sort("time_ns", "call", "returns")
    return events.with_columns(node=pl.int_range(pl.len()) + op_node(ops.height))


def _current_gpus(timeline: Timeline, ops: pl.DataFrame, refs: pl.DataFrame, rows: Ints) -> Ints:
    """A device sync waits for the calling thread's current GPU alone: the one on record, or that of its last launch."""
    launched = ops.select(pl.col("call").cast(pl.Int64), "thread", latest="gpu").sort("call")
    asking = pl.DataFrame({"call": rows, "thread": column(timeline.host.calls, "thread")[rows]})
    asking = asking.join_asof(launched, on="call", by="thread", check_sortedness=False)
    asking = asking.join(refs.select("call", "gpu"), on="call", how="left", maintain_order="left")
    return asking.select(pl.coalesce("gpu", "latest", _ANY_GPU)).to_series().to_numpy()


def _awaited(timeline: Timeline, ops: pl.DataFrame, returns: pl.DataFrame) -> pl.DataFrame:
    """call, and the `op` that it waits for. A call can have several, or none."""
    calls, awaited = timeline.host.calls, []
    refs = filtered(timeline.stream_calls, pl.col("call") <= column(returns, "call").max(initial=-1))
    for gpu in timeline.gpus:
        candidates = np.flatnonzero(column(ops, "gpu") == gpu.index)
        call, op = certain_waits(gpu.index, ops[candidates], calls, refs)
        awaited.append((call, candidates[op]))
    op_call, stream = column(ops, "call"), stream_keys(ops)
    copies = np.flatnonzero((op_call != NO_CALL) & np.isin(op_call, column(returns, "call")))
    awaited.append((op_call[copies], copies))

    whole = np.sort(column(returns.filter(pl.col("kind").is_in([CallKind.DEVICE_SYNC, CallKind.FREE])), "call"))
    current_gpu = _current_gpus(timeline, ops, refs, whole)
    for key, rows in groups(stream):
        in_process = pids_at(calls, whole) == key >> 32
        asking = whole[in_process & np.isin(current_gpu, [_ANY_GPU, *column(ops, "gpu")[rows[:1]]])]
        last = np.append(NO_OP, rows)[np.searchsorted(np.maximum.accumulate(op_call[rows]), asking)]
        # A free that follows a sync waits for nothing now, and would once the sync is gone.
        for _, alike in groups(column(calls, "kind")[asking]):
            fresh = alike[np.diff(last[alike], prepend=NO_OP) != 0]
            awaited.append((asking[fresh], last[fresh]))

    # Without a record of what a call waited on, take what ended last before it returned.
    # Where the clocks are a little apart, a long wait can seem to end before its last operation. That record is no use.
    done_ns = np.maximum(column(ops, "end_ns") - CALL_NS, column(ops, "start_ns") + 1)
    named, op = (np.concatenate(own) for own in zip(*awaited, strict=True))
    called_ns, returned_ns = (at_calls(calls, name, named) for name in ("start_ns", "end_ns"))
    late_ns = np.where((op == NO_OP) | (op_call[op] == named), 0, column(ops, "end_ns")[op] - returned_ns)
    is_skewed = (late_ns > 0) & (late_ns <= MAX_RETURN_NS) & (returned_ns - called_ns > MAX_RETURN_NS)
    named = np.setdiff1d(named, named[is_skewed & (done_ns[op] > returned_ns)])
    unnamed = returns.filter(~pl.col("call").is_in(pl.Series(named).implode()), pl.col("kind") != CallKind.FREE)
    for pid, rows in groups(column(unnamed, "thread") // THREADS_PER_PID):
        candidates = np.flatnonzero(column(ops, "pid") == pid)
        candidates = candidates[np.argsort(done_ns[candidates], kind="stable")]
        call, return_ns = column(unnamed, "call")[rows], column(unnamed, "time_ns")[rows]
        ended = np.append(NO_OP, candidates)[np.searchsorted(done_ns[candidates], return_ns, "right")]
        drained = done_ns[last := last_to_finish(ops, calls, call)] <= return_ns
        awaited.append((call, np.where(drained, last, ended)))
    pairs = pl.DataFrame({name: np.concatenate([pair[i] for pair in awaited]) for i, name in enumerate(("call", "op"))})
    return pairs.filter(pl.col("op") != NO_OP).unique(maintain_order=True)


def _paging_ns(timeline: Timeline, waits: pl.DataFrame) -> Ints:
    """From the end of each one's operation until the last migration that ends before its return."""
    done_ns, returned_ns = columns(waits, "end_ns", "time_ns")
    is_near = pl.col("end_ns").is_between(done_ns.min(initial=FOREVER_NS), returned_ns.max(initial=-FOREVER_NS))
    near = (column(frames.filtered(gpu.migrations.select("end_ns"), is_near), "end_ns") for gpu in timeline.gpus)
    ends_ns = np.sort(np.concatenate([[-FOREVER_NS], *near]))
    last_ns = ends_ns[np.searchsorted(ends_ns, returned_ns, "right") - 1]
    return np.where(last_ns >= returned_ns - MAX_RETURN_NS, np.maximum(last_ns, done_ns) - done_ns, 0)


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
    waits = waits.with_columns(extra=extra, held=held, own_copy=own_copy)
    op, kind, op_kind, copies, extra_ns = columns(waits, "op", "kind", "op_kind", "own_copy", "extra")
    frees, uploads = kind == CallKind.FREE, op_kind == OpKind.H2D
    # A stream's prefetches have no launch on record, and a sync waits for them too.
    paging_ns = np.minimum(_paging_ns(timeline, waits), extra_ns.clip(0))
    extra_ns = extra_ns - paging_ns
    parts = {
        Cause.UNIFIED_MEMORY: paging_ns,
        START_DELAY: usual_ns,
        Cause.ALLOCATION: np.where(frees, extra_ns, 0),
        Cause.H2D_TRANSFER: np.where(~frees & copies & uploads, extra_ns, 0),
        Cause.D2H_TRANSFER: np.where(~frees & copies & ~uploads, extra_ns, 0),
        Cause.DEVICE_WAIT: np.where(frees | copies, 0, extra_ns),
    }
    wait_edges = edges(EdgeKind.WAIT, op_node(op), waits["node"], parts, op=op, call=waits["call"])
    waited = ~pl.col("returns") | pl.col("call").is_in(waits.filter("held")["call"].implode())
    return wait_edges, events.with_columns(from_ns=pl.when(waited).then("from_ns").otherwise("time_ns"))


def _queue_edges(ops: pl.DataFrame, events: pl.DataFrame, issue_node: Ints) -> list[pl.DataFrame]:
    frames = []
    blocked = events.filter(~pl.col("returns"), pl.col("from_ns") < pl.col("time_ns"))
    start_ns, end_ns = column(ops, "start_ns"), column(ops, "end_ns")
    for pid, rows in groups(column(ops, "pid")):
        node, time_ns = columns(blocked.filter(pl.col("thread") // THREADS_PER_PID == pid), "node", "time_ns")
        freed = np.searchsorted(start_ns[rows], time_ns) - 1
        op = rows[np.maximum(freed, 0)]
        # Room appears as an operation ends, which is as the next one starts.
        ended, after_ns = end_ns[op] <= time_ns, np.minimum(time_ns - start_ns[op], MAX_RETURN_NS)
        parts = {START_DELAY: np.where(ended, 0, after_ns), RECORDED: np.where(ended, time_ns - end_ns[op], 0)}
        frames.append(edges(EdgeKind.QUEUE, op_node(op), node, parts, op=np.where(ended, op, NO_OP)).filter(freed >= 0))

        rows = rows[issue_node[rows] != ORIGIN]
        rows = rows[np.unique(issue_node[rows], return_index=True)[1]]
        issued_ns = column(events, "time_ns")[issue_node[rows] - op_node(ops.height)]
        pending = np.arange(len(rows)) - np.searchsorted(np.sort(end_ns[rows]), issued_ns)
        depth = max(QUEUE_LAUNCHES, int(pending.max(initial=0)) + 1)
        later = np.arange(depth, len(rows), QUEUE_CHECK_EVERY)
        frames.append(edges(EdgeKind.QUEUE, op_node(rows[later - depth]), issue_node[rows[later]]))
    return frames


def host_graph(
    timeline: Timeline, ops: pl.DataFrame, order: ProgramOrder
) -> tuple[pl.DataFrame, list[pl.DataFrame], Ints]:
    """The host's events, the edges into them, and for each operation the node of its launch, or ORIGIN."""
    events, call = _events(timeline, ops), column(ops, "call")
    issued, node = columns(events.filter(~pl.col("returns")).sort("call"), "call", "node")
    issue_node = np.append(node, ORIGIN)[np.where(call == NO_CALL, -1, np.searchsorted(issued, call))]
    if events.is_empty():
        return events, [], issue_node
    waits, events = _wait_edges(timeline, ops, events)
    return events, [waits, *_queue_edges(ops, events, issue_node), *order.edges(ops, events)], issue_node
