"""Assemble a sample's dependency graph."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Flags, Floats, Ints, column, columns
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.launches import NO_THREAD, streams_of
from nsys_diagnose.events.waits import NO_OP
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.program.collectives import last_arrivals
from nsys_diagnose.replay.device_edges import device_edges
from nsys_diagnose.replay.edges import HELD_UP, ORIGIN, RECORDED, EdgeKind, edges, op_node
from nsys_diagnose.replay.host_edges import host_graph
from nsys_diagnose.replay.program_order import ProgramOrder
from nsys_diagnose.replay.sample import Sample


@dataclass(frozen=True)
class Graph:
    sample: Sample
    edges: pl.DataFrame
    """Sorted so that every edge into a node comes before every edge out of it."""
    node_ns: Ints
    """When each node happened in the trace."""
    node_thread: Ints
    """The thread of each host event, or NO_THREAD."""
    node_returns: Flags
    """Whether each node is the return of a blocking call."""
    node_capturable: Flags
    """Whether it is a launch that a CUDA graph could hold."""
    run_node: Ints
    """For each operation, the node from which its own work runs: its start, or its partners' arrival."""
    run_ns: Ints
    """How long that work took."""
    issue_node: Ints
    coupled: bool
    """Whether collectives tie the GPUs together."""

    @cached_property
    def own_work_ns(self) -> Floats:
        """The host code of each edge, less the time in which its thread was held up."""
        return self.edges.select(pl.col(Cause.HOST_CODE) - pl.sum_horizontal(*HELD_UP)).to_series().to_numpy()


def _anchors(sample: Sample, targets: Ints, origin_ns: int) -> pl.DataFrame:
    """Edges that pin operations whose dependencies lie before the sample.

    The first on each stream starts no sooner than the sample does. One with no edge at all keeps its recorded time.
    """
    ops = sample.ops
    start_ns = column(ops, "start_ns")
    starts_ns = {gpu: span.start_ns for gpu, span in sample.spans.items()}
    earliest_ns = ops["gpu"].replace_strict(starts_ns, return_dtype=pl.Int64).to_numpy()
    free = np.ones(ops.height, dtype=np.bool_)
    free[targets[targets <= ops.height] - 1] = False
    firsts = np.array([rows[0] for rows in streams_of(ops)], dtype=np.int64)
    rows = np.union1d(firsts, np.flatnonzero(free))
    pinned_ns = np.where(free, start_ns, earliest_ns)[rows] - origin_ns
    return edges(EdgeKind.FIXED, ORIGIN, op_node(rows), {RECORDED: pinned_ns})


def build_graph(timeline: Timeline, ledgers: list[Ledger], activity: HostActivity, sample: Sample) -> Graph:
    ops = sample.ops
    start_ns, origin_ns = column(ops, "start_ns"), min(span.start_ns for span in sample.spans.values())
    events, host_edges, issue_node = host_graph(timeline, ops, ProgramOrder(timeline, ledgers, activity, origin_ns))
    node_ns = np.concatenate([[origin_ns], start_ns, column(events, "time_ns")])
    known = pl.concat([*device_edges(timeline, ops, issue_node, node_ns), *host_edges])
    anchors = _anchors(sample, column(known, "target")[column(known, "kind") != EdgeKind.GUESS], origin_ns)

    # A collective's duration is mostly waiting for the other ranks, and a wait is an edge.
    members, last = last_arrivals(ops, timeline.host)
    last_rows, collective = np.unique(last, return_inverse=True)
    last_arrival_ns, run_node = start_ns.copy(), op_node(np.arange(ops.height))
    last_arrival_ns[members], meeting = start_ns[last], len(node_ns) + collective
    run_node[members] = len(node_ns) + len(last_rows) + np.arange(len(members))
    arrivals = [
        edges(EdgeKind.RENDEZVOUS, op_node(np.append(members, last)), np.tile(meeting, 2)),
        edges(EdgeKind.RELEASE, meeting, run_node[members]),
        edges(EdgeKind.READY, op_node(members), run_node[members]),
    ]
    node_ns = np.concatenate([node_ns, start_ns[last_rows], start_ns[last]])
    source, op = columns(known, "source", "op")
    all_edges = pl.concat([known.with_columns(source=np.where(op == NO_OP, source, run_node[op])), anchors, *arrivals])

    # The trace is itself a valid schedule, so its order is a topological one. An edge against it is wrong.
    rank = np.empty(len(node_ns), dtype=np.int64)
    rank[np.append(ORIGIN, np.argsort(node_ns[1:], kind="stable") + 1)] = np.arange(len(node_ns))
    source, target = rank[column(all_edges, "source")], rank[column(all_edges, "target")]
    kept = np.flatnonzero(source < target)
    all_edges = all_edges[kept[np.argsort(target[kept], kind="stable")]].rechunk()
    around = ops.height + 1, len(last_rows) + len(members)
    thread = np.pad(column(events, "thread"), around, constant_values=NO_THREAD)
    returns, capturable = (np.pad(events[name].to_numpy(), around) for name in ("returns", "capturable"))
    run_ns = column(ops, "end_ns") - last_arrival_ns
    return Graph(
        sample, all_edges, node_ns, thread, returns, capturable, run_node, run_ns, issue_node, bool(len(members))
    )
