"""The edges into GPU operations: launches, stream order, event waits and the legacy default stream."""

from functools import partial

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core.arrays import Ints, among, column, columns, groups, run_starts
from nsys_diagnose.core.frames import filtered
from nsys_diagnose.core.intervals import FOREVER_NS
from nsys_diagnose.core.units import US
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.launches import NO_CALL, rows_by_stream, stream_keys, streams_of
from nsys_diagnose.events.waits import NO_OP, implicit_waits, last_on_stream, recorded_events
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.trace import HOST_COPY_KINDS, CallKind, OpKind
from nsys_diagnose.replay.edges import CAPTURABLE_KINDS, ORIGIN, START_DELAY, EdgeKind, edges, op_node

MAX_LATENCY_NS = 20 * US  # an operation starts within this of its last dependency; later, we have missed one
MAX_NODE_LATENCY_NS = 3 * US  # the same within a CUDA graph, whose nodes need no host to start them
QUEUED_GAP_NS = 1_400  # between two queued kernels on recent GPUs; for a trace in which none is ever queued
MAX_ENGINE_GAP_NS = 100 * US  # a copy engine can take this long to turn to another stream
MAX_GUESSED_STREAMS = 8  # the busiest streams of a process, which a wait without a record may have meant


def _next_on_stream(ops: pl.DataFrame, waits: pl.DataFrame) -> Ints:
    """For each pid, stream and call of `waits`, the first operation issued to that stream afterwards."""
    op_rows = np.full(waits.height, NO_OP)
    streams = rows_by_stream(ops)
    for key, asking in groups(stream_keys(waits)):
        if (rows := streams.get(key)) is not None:
            after = np.searchsorted(np.maximum.accumulate(column(ops, "call")[rows]), column(waits, "call")[asking])
            op_rows[asking] = np.append(rows, NO_OP)[after]
    return op_rows


def _event_waits(timeline: Timeline, ops: pl.DataFrame) -> tuple[Ints, Ints, Ints, Ints]:
    """Sources and targets of recorded event waits, then of guesses for waits whose event has no record."""
    calls, call = timeline.host.calls, column(ops, "call")
    known = call[call != NO_CALL]
    during = pl.col("call").is_between(known.min(initial=2**31 - 1), known.max(initial=0))
    refs = filtered(timeline.stream_calls, during)
    waits = refs.filter(kind=int(CallKind.STREAM_WAIT)).drop_nulls("stream")
    records = recorded_events(refs, CallKind.STREAM_WAIT)
    records = records.filter(pl.col("call").is_in(waits["call"].implode()))
    recorded = pl.col("call").is_in(records["call"].implode())
    source, target = last_on_stream(ops, calls, records), _next_on_stream(ops, waits.filter(recorded))

    unrecorded = waits.filter(~recorded)
    busiest = ops.group_by("pid", "stream").agg(pl.len(), pl.col("start_ns").min())
    busiest = busiest.sort("len", "start_ns", descending=[True, False]).group_by("pid").head(MAX_GUESSED_STREAMS)
    asks = unrecorded.select("pid", "start_ns", target=pl.Series(_next_on_stream(ops, unrecorded)))
    asks = asks.join(busiest.select("pid", "stream"), on="pid", maintain_order="left")
    return source, target, last_on_stream(ops, calls, asks), column(asks, "target")


def _before_reductions(ops: pl.DataFrame) -> tuple[Ints, Ints]:
    """Sources and targets. A reduction on a stream of its own waits for what the main stream was last given."""
    rows = ops.select("name", "gpu", "pid", "stream", "call", "kind").with_row_index().filter(pl.col("call") != NO_CALL)
    rows = rows.with_columns(
        main=pl.col("stream").filter(pl.col("kind") == OpKind.KERNEL).mode().min().over("gpu", "pid")
    )
    reductions = catalogue.named(rows.filter(pl.col("stream") != pl.col("main")), "name", catalogue.REDUCING_KERNEL)
    main = rows.filter(stream=pl.col("main")).select("gpu", "pid", "call", source="index").sort("call", "source")
    pairs = reductions.sort("call").join_asof(main, on="call", by=["gpu", "pid"], check_sortedness=False)
    source, target = columns(pairs.select(pl.col("source", "index").cast(pl.Int64)).drop_nulls(), "source", "index")
    return source, target


def _just_finished(ops: pl.DataFrame, waiting: Ints) -> Ints:
    """For each of `waiting`, the operation on any stream or GPU that ended just before it began.

    A copy is first taken to have waited for its engine, which the copy before it in that direction held.
    """
    rows = ops.select("gpu", "kind", "start_ns", "end_ns").with_row_index("op")
    ends = rows.select("gpu", "kind", start_ns="end_ns", source=pl.col("op").cast(pl.Int64)).sort("start_ns", "source")
    near = partial(rows[waiting].join_asof, on="start_ns", check_sortedness=False)
    on_engine = near(
        ends.filter(pl.col("kind").is_in(HOST_COPY_KINDS)), by=["gpu", "kind"], tolerance=MAX_ENGINE_GAP_NS
    )
    return on_engine["source"].fill_null(near(ends, tolerance=MAX_LATENCY_NS)["source"]).fill_null(NO_OP).to_numpy()


def _last_ahead(ops: pl.DataFrame, waiting: Ints) -> Ints:
    """For each of `waiting`, the last to end before it began, of what its process had launched to that GPU before it.

    After its event, work can still wait for SMs. Its delay up to then went by with that work, and shrinks with it.
    """
    rows = ops.select("gpu", "pid", "call", "start_ns", "end_ns").with_row_index("op")
    ends = rows.filter(pl.col("call") != NO_CALL).select("gpu", "pid", start_ns="end_ns", ahead="op", its_call="call")
    found = rows[waiting].join_asof(ends.sort("start_ns"), on="start_ns", by=["gpu", "pid"], check_sortedness=False)
    ahead = pl.when(pl.col("its_call") < pl.col("call")).then(pl.col("ahead").cast(pl.Int64)).otherwise(NO_OP)
    return column(found.select(ahead), "ahead")


def _joined_in_graph(ops: pl.DataFrame, waiting: Ints) -> Ints:
    """For each of `waiting` that is a graph's node, the node that ended as it began. No edge of a graph is recorded.

    That can be the last of the graph before. A programmatic dependent launch begins a little before that end.
    """
    numbered = ops.select("gpu", "pid", "call", "start_ns", "end_ns", op=pl.int_range(pl.len()))
    nodes = numbered.filter(pl.col("call") != NO_CALL, pl.col("call").is_duplicated())
    asks = nodes.filter(pl.col("op").is_in(pl.Series(waiting).implode())).select("gpu", "pid", "start_ns", target="op")
    ends = nodes.select("gpu", "pid", "op", start_ns="end_ns").sort("start_ns")
    source = np.full(ops.height, NO_OP)
    for way in ("forward", "backward"):  # the second overrules the first
        found = asks.join_asof(
            ends, on="start_ns", by=["gpu", "pid"], strategy=way, tolerance=MAX_NODE_LATENCY_NS, check_sortedness=False
        ).drop_nulls("op")
        source[column(found, "target")] = column(found, "op")
    return source[waiting]


def _dependencies(
    timeline: Timeline, ops: pl.DataFrame, issue_node: Ints, node_ns: Ints
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """kind, source, target, op and ready_ns (when it was met in the trace) of what we know, and of guesses."""
    start_ns, end_ns = column(ops, "start_ns"), column(ops, "end_ns")

    def into(kind: EdgeKind, source: Ints, target: Ints, op: Ints, ready_ns: Ints) -> pl.DataFrame:
        kinds = np.full(len(source), kind, np.int64)
        return pl.DataFrame({"source": source, "target": target, "op": op, "ready_ns": ready_ns, "kind": kinds})

    def after(kind: EdgeKind, source: Ints, target: Ints, may_overlap: bool = False) -> pl.DataFrame:
        real = (source != NO_OP) & (target != NO_OP) & (source < target)
        if not may_overlap:  # kernels of one stream or graph can by design; elsewhere it refutes the edge
            real &= end_ns[source] <= start_ns[target] + US
        return into(kind, op_node(source[real]), target[real], source[real], end_ns[source[real]])

    launched = np.flatnonzero(issue_node != ORIGIN)
    issues = issue_node[launched]
    frames = [into(EdgeKind.LAUNCH, issues, launched, np.full(len(launched), NO_OP), node_ns[issues])]
    frames += [after(EdgeKind.STREAM, rows[:-1], rows[1:], may_overlap=True) for rows in streams_of(ops)]
    frames.append(after(EdgeKind.EVENT, *implicit_waits(ops, timeline.blocking_streams)))
    source, target, guessed_source, guessed_target = _event_waits(timeline, ops)
    frames.append(after(EdgeKind.EVENT, *_before_reductions(ops)))
    known = pl.concat([*frames, after(EdgeKind.EVENT, source, target)])

    ready_ns = np.full(ops.height, -FOREVER_NS)
    np.maximum.at(ready_ns, column(known, "target"), column(known, "ready_ns"))
    waiting = np.flatnonzero(start_ns - MAX_NODE_LATENCY_NS > ready_ns)
    joins = after(EdgeKind.EVENT, _joined_in_graph(ops, waiting), waiting, may_overlap=True)
    np.maximum.at(ready_ns, column(joins, "target"), column(joins, "ready_ns"))
    waiting = np.flatnonzero(start_ns - MAX_LATENCY_NS > ready_ns)
    source = _just_finished(ops, waiting)
    ahead = _last_ahead(ops, waiting)
    source = np.where((source == NO_OP) & (end_ns[ahead] > ready_ns[waiting]), ahead, source)
    inferred = after(EdgeKind.EVENT, source, waiting)
    # What held an operation up before the sample began is no part of it.
    early = waiting[ready_ns[waiting] < node_ns[ORIGIN]]
    begun = into(EdgeKind.EVENT, np.full(len(early), ORIGIN), early, np.full(len(early), NO_OP), node_ns[0 * early])
    return pl.concat([known, joins, inferred, begun]), after(EdgeKind.GUESS, guessed_source, guessed_target)


def device_edges(timeline: Timeline, ops: pl.DataFrame, issue_node: Ints, node_ns: Ints) -> list[pl.DataFrame]:
    """Each edge gets the trace's mean latency for its kind, not its own, or the replay would match by construction.

    Only a delay that no dependency explains is taken over from the record, as device wait.
    """
    known, guesses = _dependencies(timeline, ops, issue_node, node_ns)
    targets = ops.select("start_ns", "pageable", "gpu", op_kind="kind")[known["target"]]
    delay_ns = pl.col("start_ns") - pl.col("ready_ns")
    kind, target, ready_ns = columns(known, "kind", "target", "ready_ns")
    order, binding = np.lexsort((-ready_ns, target)), np.zeros(known.height, np.bool_)
    binding[order] = run_starts(target[order])  # the first of those that were met last
    known = known.hstack(targets).with_columns(binding=binding, source_kind=ops["kind"].gather(known["op"].clip(0)))
    known = known.with_columns(pl.when(pl.col("op") != NO_OP).then("source_kind"))
    # Nodes of one graph follow each other faster than launches do.
    call = column(ops, "call")
    known = known.with_columns(in_graph=(pl.col("op") != NO_OP) & pl.Series(call[known["op"]] == call[target]))
    usual = delay_ns.filter(pl.col("binding") & delay_ns.is_between(0, MAX_LATENCY_NS)).mean()
    unseen = pl.when(pl.col("kind") == EdgeKind.LAUNCH).then(0.0).otherwise(delay_ns.clip(upper_bound=QUEUED_GAP_NS))
    latency = pl.coalesce(
        usual.over("gpu", "kind", "op_kind", "source_kind", "in_graph"), usual.over("gpu", "kind"), unseen
    )
    known = known.with_columns(latency=pl.when(delay_ns < 0).then(delay_ns).otherwise(latency))
    extra = pl.when(pl.col("binding") & (delay_ns > MAX_LATENCY_NS)).then(delay_ns - pl.col("latency")).otherwise(0.0)
    extra_ns = known.select(extra).to_series().to_numpy()
    op_kind = column(known, "op_kind")
    staging = known["pageable"].to_numpy() & (kind == EdgeKind.LAUNCH)
    parts = {
        START_DELAY: known["latency"],
        Cause.H2D_TRANSFER: np.where(staging & (op_kind == OpKind.H2D), extra_ns, 0),
        Cause.D2H_TRANSFER: np.where(staging & (op_kind == OpKind.D2H), extra_ns, 0),
        Cause.DEVICE_WAIT: np.where(staging, 0, extra_ns),
    }
    capturable = (kind != EdgeKind.LAUNCH) & among(op_kind, CAPTURABLE_KINDS)
    return [
        edges(kind, known["source"], op_node(target), parts, op=known["op"], capturable=capturable),
        edges(EdgeKind.GUESS, guesses["source"], op_node(column(guesses, "target")), op=guesses["op"]),
    ]
