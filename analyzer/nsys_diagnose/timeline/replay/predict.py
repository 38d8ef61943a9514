"""Run the graph with and without a change, and turn the difference into a speed-up with a range."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.arrays import Ints, column, groups
from nsys_diagnose.causes import Cause
from nsys_diagnose.errors import OptionError
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.kernels.names import short_names
from nsys_diagnose.timeline.build import Timeline
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.ledger import BUSY_KINDS
from nsys_diagnose.timeline.replay.changes import CAUTIOUS, EXPECTED, HOPEFUL, Changer, Outlook, State
from nsys_diagnose.timeline.replay.edges import ORIGIN, op_node
from nsys_diagnose.timeline.replay.graph import Floats, Scheduler, build_graph
from nsys_diagnose.timeline.replay.sample import take_sample
from nsys_diagnose.timeline.windows import Scope, listed
from nsys_diagnose.trace import COMPUTE_KINDS, THREADS_PER_PID

MODEL_MARGIN = 0.05  # of the saving or of the time left, whichever is less: for effects that no edge captures
RUN_NOISE = 0.004  # two runs of one program differ by about this much, so no range is narrower
MAX_TRUSTED_ERROR = 0.1  # a replay that misses the trace by more has the wrong dependencies
MAX_CARRIED_SHARE = 0.3  # with more of the critical path copied from the record, the model is not doing the work
MIN_TIME_LEFT = 0.001  # keeps a speed-up finite when a fix removes everything

_PART_CAUSES = {
    "latency": Cause.LAUNCH_OVERHEAD,
    "dispatch": Cause.LAUNCH_OVERHEAD,
    "carried": Cause.DEVICE_WAIT,
    "host": Cause.HOST_CODE,
    "data": Cause.DATA_STALL,
    "comm": Cause.COMMUNICATION,
    "alloc": Cause.ALLOCATION,
    "init": Cause.INITIALIZATION,
    "h2d": Cause.H2D_TRANSFER,
    "d2h": Cause.D2H_TRANSFER,
}


@dataclass(frozen=True)
class Prediction:
    expected: float
    low: float
    high: float


@dataclass(frozen=True)
class _Lane:
    """One GPU's share of the sample."""

    gpu: int
    rows: Ints
    closing: int | None
    start_ns: float
    """Since the origin."""
    measured_ns: float
    weight: float


class Replay:
    """A sample of the window, ready to be run under any set of fixes."""

    def __init__(self, timeline: Timeline, scopes: list[Scope]) -> None:
        self.sample = take_sample(scopes)
        self._graph = build_graph(timeline, self.sample)
        self._changer, self._scheduler = Changer(timeline, self._graph), Scheduler(self._graph)
        self._lanes = [self._lane(gpu, rows) for gpu, rows in groups(column(self.sample.ops, "gpu"))]
        self._heaviest = max(self._lanes, key=lambda lane: lane.weight)
        pid = self.sample.ops["pid"][int(self._heaviest.rows[0])]
        self._in_mpi = Spans.cover(timeline.trace.mpi_calls.filter(pl.col("thread") // THREADS_PER_PID == pid))
        self._shares: dict[tuple[tuple[Fix, ...], Outlook], float] = {}
        state = self._changer.apply((), EXPECTED)
        self._unchanged_ns = self._scheduler.run(state.weights_ns(self._graph))
        self.error = self._share(state, self._unchanged_ns) - 1
        """The unchanged replay's time over the measured time, less one."""
        self._shares[(), EXPECTED] = self.error + 1
        path_ns = self._critical_path(state, self._unchanged_ns)
        self.carried_share = path_ns[Cause.DEVICE_WAIT] / max(path_ns.total(), 1)
        """The share of the critical path that is delay copied from the trace, because no dependency explains it."""

    @property
    def trusted(self) -> bool:
        return abs(self.error) <= MAX_TRUSTED_ERROR and self.carried_share <= MAX_CARRIED_SHARE

    def _lane(self, gpu: int, rows: Ints) -> _Lane:
        ops, origin_ns = self.sample.ops[rows], int(self._graph.node_ns[ORIGIN])
        closing = int(rows[-1]) if ops["closes"][-1] else None
        start_ns = self.sample.spans[gpu].start_ns
        end_ns = ops["start_ns"][-1] if closing is not None else column(ops, "end_ns").max()
        work = ops.filter(pl.col("kind").is_in(COMPUTE_KINDS)).select((pl.col("end_ns") - pl.col("start_ns")).sum())
        return _Lane(gpu, rows, closing, start_ns - origin_ns, max(end_ns - start_ns, 1), work.item() + 1)

    def _finish_ns(self, state: State, times_ns: Floats, rows: Ints) -> Floats:
        return times_ns[self._graph.run_node[rows]] + state.run_ns[rows] * state.exposed[rows]

    def _elapsed_ns(self, lane: _Lane, state: State, times_ns: Floats) -> float:
        if lane.closing is None:
            elapsed_ns = float(self._finish_ns(state, times_ns, lane.rows).max()) - lane.start_ns
            return max(elapsed_ns, self._changer.floor_ns(state, lane.gpu))
        elapsed_ns = float(times_ns[op_node(lane.closing)]) - lane.start_ns
        first, last = self._graph.issue_node[[lane.rows[0], lane.closing]]
        if ORIGIN not in (first, last):
            # The host's head start at the sample's beginning is spent once; a long run is paced by its rate.
            head_start_ns = max(self._graph.node_ns[last] - self._graph.node_ns[first] - lane.measured_ns, 0)
            elapsed_ns = max(elapsed_ns, float(times_ns[last] - times_ns[first] - head_start_ns))
        return max(elapsed_ns, self._changer.floor_ns(state, lane.gpu))

    def _share(self, state: State, times_ns: Floats) -> float:
        lanes = self._lanes
        elapsed_ns = np.array([self._elapsed_ns(lane, state, times_ns) for lane in lanes])
        start_ns, measured_ns = np.array([(lane.start_ns, lane.measured_ns) for lane in lanes]).T
        in_step = all(lane.closing is not None for lane in lanes) and np.ptp(start_ns) < measured_ns.min()
        if in_step and self._graph.coupled:
            # Ranks that wait for a straggler begin a step before it does. That head start is no part of the pace.
            share = ((start_ns + elapsed_ns).max() - start_ns.max()) / ((start_ns + measured_ns).max() - start_ns.max())
        else:
            share = np.average(elapsed_ns / measured_ns, weights=[lane.weight for lane in lanes])
        return max(float(share), MIN_TIME_LEFT)

    def time_left(self, fixes: tuple[Fix, ...], outlook: Outlook = EXPECTED) -> float:
        """The time after the fixes, as a share of the unchanged replay's, so that the model's bias cancels."""
        if (fixes, outlook) not in self._shares:
            state = self._changer.apply(fixes, outlook)
            self._shares[fixes, outlook] = self._share(state, self._scheduler.run(state.weights_ns(self._graph)))
        return self._shares[fixes, outlook] / self._shares[(), EXPECTED]

    def predict(self, fixes: tuple[Fix, ...]) -> Prediction:
        views = [self.time_left(fixes, outlook) for outlook in (EXPECTED, CAUTIOUS, HOPEFUL)]
        if all(fix.factor >= 1 for fix in fixes):  # taking work away cannot slow a run down
            views = [min(view, 1) for view in views]
        expected = views[0]
        doubt = MODEL_MARGIN + abs(self.error) + self.carried_share / 2
        margin = doubt * min(abs(1 - expected), expected) + RUN_NOISE * expected
        longest, shortest = max(views) + margin, max(min(views) - margin, min(views) / 2)
        if expected < 1 - MODEL_MARGIN / 2:
            longest = min(longest, 1)  # at worst, a fix with a clear gain gains nothing
        shortest *= 1 - min(max(self.carried_share, 0), 1) / 2  # an unexplained delay may go away with the fix
        return Prediction(1 / expected, 1 / longest, 1 / shortest)

    def affects(self, fix: Fix) -> bool:
        before, after = (self._changer.apply(fixes, EXPECTED) for fixes in ((), (fix,)))
        same_work = np.array_equal(before.run_ns * before.exposed, after.run_ns * after.exposed)
        return not (same_work and np.array_equal(before.weights_ns(self._graph), after.weights_ns(self._graph)))

    def compute_left(self, fixes: tuple[Fix, ...]) -> float:
        """Kernel time after the fixes, as a share of that before."""
        kernels = self._changer.kernels("")
        return float(
            self._changer.apply(fixes, EXPECTED).run_ns[kernels].sum() / max(self._graph.run_ns[kernels].sum(), 1)
        )

    def bottleneck_after(self, fixes: tuple[Fix, ...]) -> Cause:
        """What most of the critical path consists of once the fixes are made."""
        state = self._changer.apply(fixes, EXPECTED)
        times_ns = self._scheduler.run(state.weights_ns(self._graph))
        lane = self._heaviest
        path_ns = self._critical_path(state, times_ns)
        if self._changer.floor_ns(state, lane.gpu) >= self._elapsed_ns(lane, state, times_ns):
            hidden = self._causes_of_ops(np.where(state.exposed < 1, state.run_ns, 0))
            return max(hidden, key=lambda cause: hidden[cause]) if any(hidden.values()) else Cause.COMMUNICATION
        return max(Cause, key=lambda cause: path_ns[cause])

    def _causes_of_ops(self, time_ns: Floats) -> Counter[Cause]:
        by_kind = np.bincount(column(self.sample.ops, "kind"), time_ns, minlength=16)
        return Counter({reason.cause: int(by_kind[list(kinds)].sum()) for reason, kinds in BUSY_KINDS.items()})

    def _critical_path(self, state: State, times_ns: Floats) -> Counter[Cause]:
        edges, lane = self._graph.edges, self._heaviest
        source, target = column(edges, "source"), column(edges, "target")
        binding = np.flatnonzero(times_ns[source] + state.weights_ns(self._graph) >= times_ns[target])
        edge_into = np.full(len(times_ns), -1)
        edge_into[target[binding]] = binding
        work_ns = np.zeros(self.sample.ops.height + 1)
        last = lane.closing
        if last is None:
            last = int(lane.rows[np.argmax(self._finish_ns(state, times_ns, lane.rows))])
            work_ns[last] = 1
        into, sources, walked = edge_into.tolist(), source.tolist(), []
        edge = into[op_node(last)]
        while edge >= 0:
            walked.append(edge)
            edge = into[sources[edge]]
        path = np.array(walked, dtype=np.int64)
        work_ns[column(edges, "op")[path]] = 1
        found = self._causes_of_ops(work_ns[:-1] * state.run_ns * state.exposed)
        # As in the ledger, the small copies and syncs that MPI makes of its own are part of communicating.
        inside = self._in_mpi.contains(self._graph.node_ns[target[path]])
        for part, cause in _PART_CAUSES.items():
            found[cause] += int(state.parts[part][path[~inside]].sum())
            found[Cause.COMMUNICATION] += int(state.parts[part][path[inside]].sum())
        return found

    def check(self, fix: Fix) -> None:
        """Refuse a what-if that names something the replayed steps do not have."""
        if fix.kind == FixKind.KERNELS and fix.target and not self._changer.kernels(fix.target).any():
            kernels = self.sample.ops.filter(pl.col("kind").is_in(COMPUTE_KINDS))
            shorts = short_names(kernels["name"].dtype.categories)  # type: ignore[attr-defined]
            totals = kernels.group_by("name").agg(time_ns=(pl.col("end_ns") - pl.col("start_ns")).sum())
            names = [shorts[name] for name in totals.sort("time_ns", "name", descending=True)["name"]]
            raise OptionError(f"no kernel matches the what-if {str(fix)!r}; the window has {listed(names) or 'none'}")
        sites = self._changer.sites
        if fix.kind == FixKind.SYNC and fix.target and sites.filter(self._changer.syncs(fix.target)).is_empty():
            names = sites.filter(~pl.col("frees"))["site"].unique().sort().to_list()
            raise OptionError(f"no sync matches the what-if {str(fix)!r}; the window has {listed(names) or 'none'}")
