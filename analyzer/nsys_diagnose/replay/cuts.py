"""The changes that act on stretches of the trace's time: shortening them, skipping them, and sharing them out."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Floats, Ints, among, column, columns, groups, translated
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.events.waits import NO_OP
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import HostMeanwhile, Rebalance, Shorten, Skip
from nsys_diagnose.model.trace import COMPUTE_KINDS, OpKind
from nsys_diagnose.replay.costs import Costs
from nsys_diagnose.replay.edges import PARTS, EdgeKind, op_node
from nsys_diagnose.replay.graph import Graph
from nsys_diagnose.replay.scenarios import OPTIMISTIC, Scenario

_NO_GPU = -1
# What a thread does whether or not the GPU is held up. In a copy or a collective, it may be waiting for the GPU.
_HOST_WORK = (Cause.LAUNCH_OVERHEAD, Cause.HOST_CODE, Cause.DATA_STALL)
_SURE_HOST_WORK = (Cause.LAUNCH_OVERHEAD,)  # a longer gap can be a wait for a thread that polls the GPU


def share_inside(spans: Mapping[int, Spans], key: Ints, start_ns: Ints, end_ns: Ints) -> Floats:
    """Of each interval, the share that lies in the spans of its key."""
    inside_ns = np.zeros(len(key))
    for own, rows in groups(key):
        if own in spans:
            inside_ns[rows] = spans[own].covered_between(start_ns[rows], end_ns[rows])
    shares: Floats = inside_ns / np.maximum(end_ns - start_ns, 1)
    return shares


class Cuts:
    """Applies these changes to one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._ops = graph, graph.sample.ops
        self._kind, self._source, self._target = columns(graph.edges, "kind", "source", "target")

    @cached_property
    def _delays_ns(self) -> tuple[Ints, Ints]:
        """When each edge's delay began and ended in the trace.

        A thread's own time comes before its wait. Other edges have a mean delay, which stands for the time from the
        last dependency of their target.
        """
        edges, on_host = self._graph.edges, self._kind == EdgeKind.HOST
        source_ns, target_ns, op = (
            self._graph.node_ns[self._source],
            self._graph.node_ns[self._target],
            column(edges, "op"),
        )
        met_ns, ready_ns = (
            np.where(op == NO_OP, source_ns, column(self._ops, "end_ns")[op]),
            np.full(len(self._graph.node_ns), -FOREVER_NS),
        )
        np.maximum.at(ready_ns, self._target, met_ns)
        own_ns = edges.select(pl.sum_horizontal(PARTS)).to_series().to_numpy().astype(np.int64)
        start_ns = np.where(on_host, source_ns, np.minimum(ready_ns[self._target], target_ns))
        end_ns = np.where(on_host, source_ns + np.maximum(own_ns, 0), target_ns)
        elsewhere = among(self._kind, (EdgeKind.FIXED, EdgeKind.ARRIVAL, EdgeKind.HELPER))
        return start_ns, np.where(elsewhere, start_ns, end_ns)

    @cached_property
    def _node_gpu(self) -> Ints:
        launches = self._ops.group_by("thread", "gpu").len().sort("len", "gpu")
        gpu = translated(self._graph.node_thread, dict(launches.select("thread", "gpu").rows()), _NO_GPU, np.int64)
        gpu[op_node(np.arange(self._ops.height))] = gpu[self._graph.run_node] = column(self._ops, "gpu")
        return gpu

    def shorten(self, costs: Costs, change: Shorten, scenario: Scenario) -> None:
        graph, won = self._graph, scenario.pick(change.won)
        gpu, end_ns = columns(self._ops, "gpu", "end_ns")
        inside = share_inside(change.spans, gpu, end_ns - graph.run_ns, end_ns)
        cut = won * inside * among(column(self._ops, "kind"), change.only or OpKind)
        costs.run_ns *= 1 - cut
        costs.inside = {cause: np.maximum(shares - cut, 0) for cause, shares in costs.inside.items()}
        if change.only:
            return
        gpu = self._node_gpu[self._target]
        left = 1 - won * share_inside(change.spans, gpu, *self._delays_ns)
        if change.host == HostMeanwhile.MAY_WAIT and scenario is OPTIMISTIC:
            costs.parts.scale(left, but=_SURE_HOST_WORK)
        else:
            costs.parts.scale(left, but=() if change.host == HostMeanwhile.HELD_UP else _HOST_WORK)
        # A wait for other ranks is no delay of the graph. What is left of it becomes one, in place of the rendezvous.
        ready = np.flatnonzero(self._kind == EdgeKind.READY)
        start_ns, end_ns = graph.node_ns[self._source[ready]], graph.node_ns[self._target[ready]]
        saved = won * share_inside(change.spans, gpu[ready], start_ns, end_ns)
        release = np.flatnonzero(self._kind == EdgeKind.RELEASE)
        meeting = np.zeros(len(graph.node_ns), dtype=np.int64)
        meeting[self._target[release]] = self._source[release]
        if len(meetings := meeting[self._target[ready]][saved > 0]):
            parted = np.isin(meeting[self._target[ready]], meetings)
            costs.parts[Cause.COMMUNICATION][ready[parted]] = ((1 - saved) * (end_ns - start_ns))[parted]
            costs.enabled[release[np.isin(self._source[release], meetings)]] = False

    def skip(self, costs: Costs, change: Skip) -> None:
        graph = self._graph
        gone = share_inside(change.spans, graph.node_thread, graph.node_ns - 1, graph.node_ns) > 0
        costs.gone |= gone
        costs.run_ns[skipped := gone[graph.issue_node]] = 0
        gone[op_node(np.flatnonzero(skipped))] = True
        on_host = self._kind == EdgeKind.HOST
        inside = share_inside(change.spans, graph.node_thread[self._target], *self._delays_ns)
        costs.parts.scale(1 - np.where(on_host, inside, gone[self._target] & (self._kind != EdgeKind.FIXED)))
        costs.enabled &= ~(gone[self._target] & among(self._kind, (EdgeKind.WAIT, EdgeKind.QUEUE)))

    def rebalance(self, costs: Costs, change: Rebalance, scenario: Scenario) -> None:
        kernels = np.flatnonzero(among(column(self._ops, "kind"), COMPUTE_KINDS))
        for gpu, own in groups(column(self._ops, "gpu")[kernels]):
            step = np.searchsorted(change.edges_ns[gpu], column(self._ops, "start_ns")[kernels[own]], "right")
            factors = np.pad(change.factors[gpu][scenario.row], 1, constant_values=1)
            costs.run_ns[kernels[own]] *= factors[step]
