"""Run the graph of one loop, pass or pause, with and without a change."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Flags, Floats, Ints, among, column, columns, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.launches import stream_keys
from nsys_diagnose.events.sync_sites import SyncSite
from nsys_diagnose.events.waits import NO_OP
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Change, Fix, FixKind, work_of
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.model.trace import COMPUTE_KINDS, THREADS_PER_PID, OpKind
from nsys_diagnose.program.pacing import Pace
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.changes import FixApplier
from nsys_diagnose.replay.costs import Costs
from nsys_diagnose.replay.critical_path import CriticalPath, Walk
from nsys_diagnose.replay.edges import ORIGIN, EdgeKind, op_node
from nsys_diagnose.replay.graph import build_graph
from nsys_diagnose.replay.host_edges import MAX_RETURN_NS
from nsys_diagnose.replay.sample import take_sample
from nsys_diagnose.replay.scenarios import EXPECTED, Scenario
from nsys_diagnose.replay.schedule import Scheduler

MIN_TIME_LEFT = 0.001  # keeps a speed-up finite when a fix removes everything
MIN_LAUNCHED_SHARE = 0.25  # of the operations; with fewer on record, their launches do not stand for the rest


class _GpuSample(NamedTuple):
    """One GPU's share of the sample."""

    gpu: int
    rows: Ints
    closing: int | None
    start_ns: float
    """Since the origin."""
    measured_ns: float
    weight: float


class StretchReplay:
    """A sample of one stretch. The methods are as those of `Replay`."""

    def __init__(
        self, timeline: Timeline, ledgers: list[Ledger], activity: HostActivity, window: Window, pace: Pace | None
    ) -> None:
        self.window, self._pace = window, pace
        self.sample = take_sample(window)
        self._graph = build_graph(timeline, ledgers, activity, self.sample)
        self._applier, self._scheduler = FixApplier(timeline, self._graph), Scheduler(self._graph)
        self._parts = [self._gpu_sample(gpu, rows) for gpu, rows in groups(column(self.sample.ops, "gpu"))]
        kind, target = columns(self._graph.edges, "kind", "target")
        holds = np.flatnonzero(among(kind, [EdgeKind.WAIT, EdgeKind.QUEUE]))
        pids = self._graph.node_thread[target[holds]] // THREADS_PER_PID
        self._holds_by_pid = {pid: holds[rows] for pid, rows in groups(pids)}
        self._heaviest = max(self._parts, key=lambda part: part.weight)
        self._timeline, self._busiest_share = timeline, window.busiest_share
        self._shares: dict[tuple[tuple[Change, ...], Scenario], float] = {}
        self.error = self._share(*self._run((), as_recorded=True)) - 1
        unchanged = self._run(())
        self._shares[(), EXPECTED], self._unchanged = self._share(*unchanged), self._walk(*unchanged)
        self.carried_share = self._unchanged.carried_ns / max(self._unchanged.by_cause_ns().total(), 1)

    def _run(
        self, fixes: tuple[Change, ...], scenario: Scenario = EXPECTED, as_recorded: bool = False
    ) -> tuple[Costs, Floats]:
        costs = self._applier.apply(fixes, scenario, as_recorded)
        return costs, self._scheduler.run(costs.weights_ns)

    def _gpu_sample(self, gpu: int, rows: Ints) -> _GpuSample:
        ops, origin_ns = self.sample.ops[rows], int(self._graph.node_ns[ORIGIN])
        closing = int(rows[-1]) if ops["closes"][-1] else None
        start_ns = self.sample.spans[gpu].start_ns
        end_ns = ops["start_ns"][-1] if closing is not None else column(ops, "end_ns").max()
        work = ops.filter(pl.col("kind").is_in(COMPUTE_KINDS)).select((pl.col("end_ns") - pl.col("start_ns")).sum())
        return _GpuSample(gpu, rows, closing, start_ns - origin_ns, max(end_ns - start_ns, 1), work.item() + 1)

    def _finish_ns(self, costs: Costs, times_ns: Floats, rows: Ints) -> Floats:
        return times_ns[self._graph.run_node[rows]] + costs.run_ns[rows] * costs.exposed[rows]

    def _host_waits(self, costs: Costs, times_ns: Floats, first: int, last: int) -> bool:
        """Whether a blocking call or a full queue holds the host up between two nodes."""
        waits = self._holds_by_pid.get(self._graph.node_thread[first] // THREADS_PER_PID, np.empty(0, dtype=np.int64))
        source, target, op = (values[waits] for values in columns(self._graph.edges, "source", "target", "op"))
        done_ns = times_ns[source] + np.where(op == NO_OP, 0, costs.run_ns[op] * costs.exposed[op])
        between = (target > first) & (target < last)
        return bool((between & costs.enabled[waits] & (done_ns + MAX_RETURN_NS >= times_ns[target])).any())

    def _host_work_ns(self, costs: Costs, first: int, last: int) -> float:
        """What the thread of the later node does between two nodes, without its waits for the GPU."""
        kind, chain, target = columns(self._graph.edges, "kind", "chain", "target")
        own = (kind == EdgeKind.HOST) & (chain >= 0) & (target > first) & (target <= last)
        return float(costs.weights_ns[own & np.isin(chain, chain[own & (target == last)])].sum())

    def _whole_host_ns(self, part: _GpuSample, costs: Costs) -> float:
        """The host's work, if the launches that have no record took as much of it as those that have."""
        nodes = self._graph.issue_node[part.rows]
        recorded = nodes[nodes != ORIGIN]
        if len(recorded) < MIN_LAUNCHED_SHARE * len(nodes):
            return 0
        return self._host_work_ns(costs, int(recorded.min()), int(recorded.max())) * len(nodes) / len(recorded)

    def _elapsed_ns(self, part: _GpuSample, costs: Costs, times_ns: Floats) -> float:
        floor_ns, _ = self._applier.floor(costs, part.gpu)
        if part.closing is None:
            return max(float(self._finish_ns(costs, times_ns, part.rows).max()) - part.start_ns, floor_ns)
        elapsed_ns = max(float(times_ns[op_node(part.closing)]) - part.start_ns, floor_ns)
        first, last = self._graph.issue_node[[part.rows[0], part.closing]]
        if ORIGIN in (first, last):
            is_believed = self._whole_host_ns(part, self._applier.recorded) <= part.measured_ns
            return max(elapsed_ns, self._whole_host_ns(part, costs) * is_believed)
        waits = self._host_waits(costs, times_ns, first, last)
        host_ns = self._host_work_ns(costs, first, last) if waits else times_ns[last] - times_ns[first]
        # The host's head start at the sample's beginning is spent once; a long run is paced by its rate.
        head_start_ns = max(self._graph.node_ns[last] - self._graph.node_ns[first] - part.measured_ns, 0)
        return max(elapsed_ns, float(host_ns - head_start_ns))

    def _share(self, costs: Costs, times_ns: Floats) -> float:
        parts = self._parts
        elapsed_ns = np.array([self._elapsed_ns(part, costs, times_ns) for part in parts])
        start_ns, measured_ns = np.array([(part.start_ns, part.measured_ns) for part in parts]).T
        in_step = all(part.closing is not None for part in parts) and np.ptp(start_ns) < measured_ns.min()
        if in_step and self._graph.coupled:
            # Ranks that wait for a straggler begin a step before it does. That head start is no part of the pace.
            share = ((start_ns + elapsed_ns).max() - start_ns.max()) / ((start_ns + measured_ns).max() - start_ns.max())
        else:
            share = np.average(elapsed_ns / measured_ns, weights=[part.weight for part in parts])
        return max(float(share), MIN_TIME_LEFT)

    def time_left(self, fixes: tuple[Change, ...], scenario: Scenario = EXPECTED) -> float:
        if (fixes, scenario) not in self._shares:
            costs, times_ns = self._run(fixes, scenario)
            share = self._share(costs, times_ns)
            self._shares[fixes, scenario] = max(share, self._least_left(costs.run_ns) * self._shares[(), EXPECTED])
        left = self._shares[fixes, scenario] / self._shares[(), EXPECTED] / work_of(fixes)
        return max(left - self._pace.slack_share, 1) if self._pace else left

    def least_left(self, fixes: tuple[Change, ...]) -> float:
        if self._pace:
            return 1
        costs = self._applier.at_best(fixes)
        return max(self._least_left(costs.run_ns), self._least_on_streams(costs), MIN_TIME_LEFT) / work_of(fixes)

    def _least_on_streams(self, costs: Costs) -> float:
        """A stream runs in order: its collectives take their time one after another, and its kernels too unless the
        collectives are moved aside."""
        ops, inside = self.sample.ops, ~self.sample.ops["closes"].to_numpy()
        collective, run_ns = column(ops, "kind") == OpKind.COLLECTIVE, costs.run_ns
        if not self._graph.coupled:  # all but the fastest of its kind may have waited for a rank that was not traced
            times = ops.select("gpu", "name", run_ns=run_ns).select(pl.col("run_ns").min().over("gpu", "name"))
            run_ns = np.where(collective, column(times, "run_ns"), run_ns)
        shares = [0.0]
        for gpu, on_gpu in groups(column(ops, "gpu")):
            for _, own in groups(stream_keys(ops[on_gpu])):
                if not collective[rows := on_gpu[own][inside[on_gpu[own]]]].any():
                    continue
                start_ns, end_ns = (values[rows] for values in columns(ops, "start_ns", "end_ns"))
                alone = Spans.union(start_ns, end_ns).total_ns / max((end_ns - start_ns).sum(), 1)  # graphs branch
                in_order_ns = (run_ns * costs.exposed)[rows][(self._applier.compute | collective)[rows]].sum() * alone
                time_ns = max(in_order_ns, run_ns[rows][collective[rows]].sum())
                shares.append(float(time_ns) / max(self.sample.spans[gpu].length_ns, 1))
        return min(max(shares), 1)

    def sampled_share(self, cause: Cause) -> float:
        spans = [(gpu.ledger, self.sample.spans[gpu.index]) for gpu in self.window.gpus]
        return sum(ledger.by_cause(span)[cause] for ledger, span in spans) / max(sum(s.length_ns for _, s in spans), 1)

    def sampled_share_of(self, spans: Mapping[int, Spans]) -> float:
        inside_ns = sum(spans[gpu].time_in(span) for gpu, span in self.sample.spans.items() if gpu in spans)
        return inside_ns / max(sum(span.length_ns for span in self.sample.spans.values()), 1)

    def _least_left(self, left_ns: Floats) -> float:
        """The busiest GPU's kernels still have to run, however much less busy than the window the sample is.

        So do the migrations that held them up, which have no launch by which the graph could order them.
        """
        gpu, kernels = column(self.sample.ops, "gpu"), self._applier.compute & ~self.sample.ops["closes"].to_numpy()
        before_ns, after_ns = (np.bincount(gpu, run_ns * kernels) for run_ns in (self._graph.run_ns, left_ns))
        kernels_left = float((after_ns[before_ns > 0] / before_ns[before_ns > 0]).min(initial=1))
        beside = (
            share * left_ns[ops].sum() / max(self._graph.run_ns[ops].sum(), 1) for share, ops in self._with_paging
        )
        return self._busiest_share * kernels_left + float(sum(beside))

    @cached_property
    def _with_paging(self) -> list[tuple[float, Flags]]:
        """Where pages migrate: their share of the time and that of device copies, each with its operations."""
        kind, causes = column(self.sample.ops, "kind"), (Cause.UNIFIED_MEMORY, Cause.DEVICE_MEMORY)
        shares = [min(Window([gpu]).share(cause) for gpu in self.window.gpus) for cause in causes]
        copies = among(kind, (OpKind.DEVICE_COPY, OpKind.MEMSET)) & ~self._applier.faulting
        return list(zip(shares, (kind == OpKind.MIGRATION, copies), strict=True)) if shares[0] else []

    def affects(self, fix: Fix) -> bool:
        before, after = (self._applier.apply(fixes, EXPECTED) for fixes in ((), (fix,)))
        same_work = np.array_equal(before.run_ns * before.exposed, after.run_ns * after.exposed)
        return not (same_work and np.array_equal(before.weights_ns, after.weights_ns))

    def compute_left(self, fixes: tuple[Change, ...]) -> float:
        after_ns, kernels = self._applier.apply(fixes, EXPECTED).run_ns, self._applier.compute
        return float(after_ns[kernels].sum() / max(self._graph.run_ns[kernels].sum(), 1))

    def limits_after(self, fixes: tuple[Change, ...]) -> dict[Cause, float]:
        """The shares of the causes in the critical path."""
        costs, times_ns = self._run(fixes)
        part = self._heaviest
        floor_ns, cause = self._applier.floor(costs, part.gpu)
        if floor_ns >= (elapsed_ns := self._elapsed_ns(part, costs, times_ns)):
            in_line = self._applier.kernels_in_line_ns(costs, part.gpu) / floor_ns * (cause == Cause.COMMUNICATION)
            return {cause: 1 - in_line, Cause.COMPUTE: in_line}
        walk = self._walk(costs, times_ns)
        if part.closing is not None and elapsed_ns > times_ns[op_node(part.closing)] - part.start_ns:
            # The host's own rate sets the pace, though its head start keeps it off this sample's path.
            launch = int(self._graph.issue_node[part.closing])
            walk = Walk(self._timeline, self._graph, costs, times_ns, part.closing, launch, whole=False)
        path_ns = walk.by_cause_ns()
        return {cause: time_ns / max(path_ns.total(), 1) for cause, time_ns in path_ns.items()}

    def _walk(self, costs: Costs, times_ns: Floats) -> Walk:
        rows, last = self._heaviest.rows, self._heaviest.closing
        if whole := last is None:
            last = int(rows[np.argmax(self._finish_ns(costs, times_ns, rows))])
        return Walk(self._timeline, self._graph, costs, times_ns, last, op_node(last), whole)

    def critical_path(self) -> CriticalPath:
        return self._unchanged.summary()

    def matches_nothing(self, fix: Fix) -> bool:
        if fix.kind == FixKind.KERNELS and fix.target:
            return not self._applier.kernels(fix.target).any()
        if fix.kind == FixKind.SYNC and fix.target:
            return self._applier.sites.filter(self._applier.syncs(fix.target)).is_empty()
        return False

    def sync_sites(self) -> list[SyncSite]:
        sites = self._applier.sites.filter(~pl.col("frees")).select(SyncSite._fields).unique()
        return [SyncSite(*row) for row in sites.iter_rows()]
