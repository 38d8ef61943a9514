"""One trace, the chosen window of each GPU, and the derivations that rules and summaries share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl
from numpy.typing import NDArray

from nsys_diagnose import patterns, units
from nsys_diagnose.arrays import Ints, column, groups
from nsys_diagnose.causes import BUSY_REASONS, Cause, Reason
from nsys_diagnose.kernels.groups import Group, join, merged, trace_groups
from nsys_diagnose.kernels.names import short_names
from nsys_diagnose.kernels.profile import Profile
from nsys_diagnose.naming import Names
from nsys_diagnose.timeline.build import Timeline
from nsys_diagnose.timeline.collectives import last_arrivals
from nsys_diagnose.timeline.host import NO_THREAD
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.launches import at_calls
from nsys_diagnose.timeline.replay.predict import Replay
from nsys_diagnose.timeline.windows import Scope, leading_scope
from nsys_diagnose.trace import KERNEL_KINDS, THREADS_PER_PID, CallKind, OpKind

PLAIN_CUDA = "CUDA"
SUSPECT_HOST_SHARE = 0.05  # of the window; this much unnamed host time could be hiding another cause
MAX_LOST_SHARE = 0.1  # of the launches; with more of their records lost, any ledger is a guess
WHOLE_STEPS_SHARE = 0.8  # with less of the window inside steps, a cost "a step" would mostly be start-up


class Kernels(NamedTuple):
    groups: list[Group]
    """Those of the trace, in the window or not, then those that only Nsight Compute saw."""
    unjoined: dict[str, str]
    """By name, why profiles were not joined to the trace."""


def reasons_of(cause: Cause) -> tuple[Reason, ...]:
    return tuple(reason for reason in Reason if reason.cause == cause)


class Study:
    def __init__(self, timeline: Timeline, scopes: list[Scope], profiles: list[Profile], names: Names) -> None:
        self._profiles, self.names = profiles, names
        self.timeline, self.trace, self.scopes = timeline, timeline.trace, scopes
        self.leader = leading_scope(scopes)
        self.window_ns = sum(scope.window.length_ns for scope in scopes)
        """Summed over GPUs, as are all costs."""
        self.by_reason: Counter[Reason] = Counter()
        for scope in scopes:
            self.by_reason.update(scope.timeline.ledger.by_reason(scope.window))

    def time_ns(self, what: Cause | Reason) -> int:
        return sum(self.by_reason[reason] for reason in (reasons_of(what) if isinstance(what, Cause) else (what,)))

    def share(self, what: Cause | Reason) -> float:
        return self.time_ns(what) / max(self.window_ns, 1)

    def worst_share(self, cause: Cause) -> float:
        """Of its own window, on the GPU that suffers most."""
        shares = (
            scope.timeline.ledger.by_cause(scope.window)[cause] / max(scope.window.length_ns, 1)
            for scope in self.scopes
        )
        return max(shares, default=0)

    @property
    def idle_share(self) -> float:
        return (self.window_ns - sum(map(self.time_ns, BUSY_REASONS))) / max(self.window_ns, 1)

    @cached_property
    def step_ns(self) -> float | None:
        """The mean step, if the window is made of steps."""
        if self.leader is None:
            return None
        edges_ns = self.leader.edges_ns
        whole = edges_ns[-1] - edges_ns[0] >= WHOLE_STEPS_SHARE * self.leader.window.length_ns
        return float(edges_ns[-1] - edges_ns[0]) / self.leader.step_count if whole else None

    def per_step(self, total: float) -> float | None:
        """A total over all GPUs, for one step of one GPU."""
        return total * self.step_ns / self.window_ns if self.step_ns else None

    def amount(self, time_ns: int) -> str:
        """As in "135 ms a step (94% of the window)"."""
        each_ns = self.per_step(time_ns)
        if each_ns is not None:
            text = f"{units.duration(each_ns)} a step"
        else:
            text = units.duration(time_ns / len(self.scopes)) + (" on the average GPU" if len(self.scopes) > 1 else "")
        return f"{text} ({units.percent(time_ns / self.window_ns)} of the window)"

    def ops(self, *kinds: OpKind) -> pl.DataFrame:
        """The operations of these kinds in every GPU's window."""
        return pl.concat(scope.ops.filter(pl.col("kind").is_in(kinds)) for scope in self.scopes)

    def call_of(self, scope: Scope, reason: Reason, tags: NDArray[Any]) -> Ints:
        """The call behind each ledger piece: its operation's launch, or the blocking call that exposed it."""
        return tags if reason == Reason.LOST_LEAD else column(scope.timeline.ops, "call")[tags]

    def host_time(self, reasons: Iterable[Reason]) -> Iterator[tuple[int, Spans]]:
        """Each thread whose doing idled a GPU for these reasons, and when. Once for each GPU and reason."""
        for reason in reasons:
            for scope in self.scopes:
                spans = scope.timeline.ledger.pieces[reason].clip(scope.window)
                calls = self.call_of(scope, reason, spans.tag)
                for thread, rows in groups(at_calls(self.trace.calls, "thread", calls, NO_THREAD)):
                    if thread != NO_THREAD:
                        yield thread, spans if len(rows) == len(spans) else spans[rows]

    @cached_property
    def op_names(self) -> list[str]:
        dtype = self.trace.ops["name"].dtype
        assert isinstance(dtype, pl.Enum)
        return dtype.categories.to_list()

    @cached_property
    def short_names(self) -> dict[str, str]:
        """By full name. When redacting, kernels are numbered by their time, and copies and the like keep theirs."""
        groups = sorted(self.kernels.groups, key=lambda group: (-group.total_ns, -group.profiled_ns))
        shorts = short_names([*self.op_names, *(group.name for group in groups if group.gpu is None)])
        if not self.names.redact:
            return shorts
        generic = {
            name
            for gpu in self.timeline.gpus
            for name in gpu.ops.filter(~pl.col("kind").is_in(KERNEL_KINDS))["name"].unique()
        }
        return {
            name: name if name in generic else self.names.of("kernel", name)
            for name in [*(group.name for group in groups), *shorts]
        }

    @cached_property
    def framework(self) -> str:
        names = pl.DataFrame({"name": [*self.short_names, *self.trace.ranges["label"].unique()]})
        return next(
            (
                name
                for name, pattern in patterns.FRAMEWORK_NAMES.items()
                if patterns.named(names, "name", pattern).height
            ),
            PLAIN_CUDA,
        )

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.timeline, self.scopes)

    @cached_property
    def kernels(self) -> Kernels:
        found = []
        for scope in self.scopes:
            gpu = scope.timeline
            inside = pl.col("start_ns").is_between(
                *scope.window, closed="both" if scope.window == gpu.extent else "left"
            )
            ops = gpu.ops.select(
                "name", "grid", "block", "stream", "kind", "start_ns", "end_ns", inside=inside
            ).with_row_index("row")
            found += trace_groups(gpu.index, gpu.gpu, ops)
        found = merged(found)
        leftovers, unjoined = join(found, self._profiles)
        return Kernels(found + leftovers, unjoined)

    def weight_ns(self, group: Group) -> float:
        """How much a group matters: its time in the trace or, with no trace, under Nsight Compute."""
        return group.total_ns if self.scopes else group.profiled_ns

    @cached_property
    def judged_ns(self) -> int:
        """What findings are shares of: the window or, with no trace, the profiled time."""
        return self.window_ns if self.scopes else round(sum(group.profiled_ns for group in self.kernels.groups))

    @cached_property
    def opaque_graphs(self) -> bool:
        """Whether most of the compute is inside graphs that were traced whole."""
        return 2 * sum(group.total_ns for group in self.kernels.groups if group.family == "graph") > self.time_ns(
            Cause.COMPUTE
        )

    def launch_path(self, group: Group) -> list[str]:
        """The NVTX ranges around the launch of a group's longest kernel."""
        if group.longest is None or self.trace.ranges.is_empty():
            return []
        call = self.timeline.gpus[group.longest[0]].ops["call"][group.longest[1]]
        return (
            self.timeline.threads.path_at(*self.trace.calls.select("thread", "start_ns").row(call)) if call >= 0 else []
        )

    @cached_property
    def launch_count(self) -> int:
        """Calls that should have left a GPU record."""
        calls = self.trace.calls
        issued = (column(calls, "kind") == CallKind.LAUNCH) & ~calls["failed"].to_numpy()
        issued[self.timeline.lost_calls] = True
        return int(issued.sum())

    @property
    def lost_share(self) -> float:
        return len(self.timeline.lost_calls) / max(self.launch_count, 1)

    @property
    def too_much_lost(self) -> bool:
        return self.lost_share > MAX_LOST_SHARE

    @property
    def may_hide_mpi(self) -> bool:
        """Whether several processes stop for the host often, with no record of how they talk to each other."""
        processes = {team[0] // THREADS_PER_PID for team in self.timeline.threads.teams}
        suspect = self.share(Cause.HOST_CODE) + self.share(Cause.SYNC) >= SUSPECT_HOST_SHARE
        return (
            len(processes) > 1 and self.trace.mpi_calls.is_empty() and suspect and not self.time_ns(Cause.COMMUNICATION)
        )

    @cached_property
    def meetings(self) -> pl.DataFrame:
        """The window's collectives, with `met_ns` (when the last partner came) and `late` (its GPU), or nulls."""
        wanted = ("start_ns", "end_ns", "gpu", "kind", "name", "call")
        ops = pl.concat(
            gpu.ops.select(wanted).filter(kind=int(OpKind.COLLECTIVE)) for gpu in self.timeline.gpus
        ).rechunk()
        rows, last = last_arrivals(ops)
        partner = pl.repeat(None, ops.height, dtype=pl.Int64, eager=True).scatter(rows, last)
        ops = ops.with_columns(met_ns=ops["start_ns"].gather(partner), late=ops["gpu"].gather(partner))
        inside = [
            (pl.col("gpu") == scope.timeline.index) & pl.col("start_ns").is_between(*scope.window, "left")
            for scope in self.scopes
        ]
        return ops.filter(pl.any_horizontal(inside))
