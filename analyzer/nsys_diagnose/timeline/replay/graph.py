"""Assemble a sample's dependency graph, and run it."""

import hashlib
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.arrays import Ints, column
from nsys_diagnose.timeline.build import Timeline
from nsys_diagnose.timeline.collectives import last_arrivals
from nsys_diagnose.timeline.launches import streams_of
from nsys_diagnose.timeline.replay.device_edges import device_edges
from nsys_diagnose.timeline.replay.edges import ORIGIN, EdgeKind, edges, op_node
from nsys_diagnose.timeline.replay.host_edges import host_graph
from nsys_diagnose.timeline.replay.sample import Sample
from nsys_diagnose.timeline.waits import NO_OP

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Graph:
    sample: Sample
    edges: pl.DataFrame
    """Sorted so that every edge into a node comes before every edge out of it."""
    node_ns: Ints
    """When each node happened in the trace."""
    run_node: Ints
    """For each operation, the node from which its own work runs: its start, or its partners' arrival."""
    run_ns: Ints
    """How long that work took."""
    issue_node: Ints
    coupled: bool
    """Whether collectives tie the GPUs together."""


def _anchors(sample: Sample, found: pl.DataFrame, origin_ns: int) -> pl.DataFrame:
    """What came before the sample is history: nothing starts sooner than it let."""
    ops = sample.ops
    start_ns = column(ops, "start_ns")
    starts_ns = {gpu: span.start_ns for gpu, span in sample.spans.items()}
    earliest_ns = ops["gpu"].replace_strict(starts_ns, return_dtype=pl.Int64).to_numpy()
    free = np.ones(ops.height, dtype=np.bool_)
    targets = column(found, "target")
    free[targets[targets <= ops.height] - 1] = False
    firsts = np.array([rows[0] for rows in streams_of(ops)], dtype=np.int64)
    rows = np.union1d(firsts, np.flatnonzero(free))
    return edges(EdgeKind.FIXED, ORIGIN, op_node(rows), other=np.where(free, start_ns, earliest_ns)[rows] - origin_ns)


def build_graph(timeline: Timeline, sample: Sample) -> Graph:
    ops = sample.ops
    start_ns, origin_ns = column(ops, "start_ns"), min(span.start_ns for span in sample.spans.values())
    host = host_graph(timeline, ops, origin_ns)
    node_ns = np.concatenate([[origin_ns], start_ns, column(host.events, "time_ns")])
    found = pl.concat([*device_edges(timeline, ops, host.issue_node, node_ns), *host.edges])
    found = pl.concat([found, _anchors(sample, found.filter(pl.col("kind") != EdgeKind.GUESS), origin_ns)])

    # A collective's duration is mostly waiting for the other ranks, and a wait is an edge.
    members, last = last_arrivals(ops)
    meetings, meeting = np.unique(last, return_inverse=True)
    met_ns, run_node = start_ns.copy(), op_node(np.arange(ops.height))
    met_ns[members], run_node[members] = start_ns[last], len(node_ns) + meeting
    arrivals = edges(EdgeKind.RENDEZVOUS, op_node(np.append(members, last)), np.tile(run_node[members], 2))
    node_ns = np.append(node_ns, start_ns[meetings])
    op = column(found, "op")
    found = pl.concat(
        [
            found.with_columns(source=np.where(op == NO_OP, column(found, "source"), run_node[op])),
            arrivals,
        ]
    )

    # The trace is itself a valid schedule, so its order is a topological one. An edge against it is wrong.
    rank = np.empty(len(node_ns), dtype=np.int64)
    rank[np.append(ORIGIN, np.argsort(node_ns[1:], kind="stable") + 1)] = np.arange(len(node_ns))
    source, target = rank[column(found, "source")], rank[column(found, "target")]
    kept = np.flatnonzero(source < target)
    found = found[kept[np.argsort(target[kept], kind="stable")]]
    return Graph(sample, found, node_ns, run_node, column(ops, "end_ns") - met_ns, host.issue_node, bool(len(members)))


class Scheduler:
    """The earliest time of every node, for any weights on a graph's edges."""

    def __init__(self, graph: Graph) -> None:
        self._sources, self._targets = graph.edges["source"].to_list(), graph.edges["target"].to_list()
        self._node_count = len(graph.node_ns)
        self._known: dict[bytes, Floats] = {}

    def run(self, weights_ns: Floats) -> Floats:
        """Times since the origin. A weight of minus infinity takes its edge out."""
        # Outlooks often agree on a fix, and the same fixes are asked about more than once.
        key = hashlib.sha256(weights_ns.data).digest()
        if key not in self._known:
            self._known[key] = self._relax(weights_ns)
        return self._known[key]

    def _relax(self, weights_ns: Floats) -> Floats:
        times = [-np.inf] * self._node_count
        times[ORIGIN] = 0.0
        for source, target, weight in zip(self._sources, self._targets, weights_ns.data, strict=True):
            if (time := times[source] + weight) > times[target]:
                times[target] = time
        return np.fromiter(times, np.float64, self._node_count)
