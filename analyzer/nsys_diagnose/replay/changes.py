"""What each fix does to the graph."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose.catalogue.kernel_names import short_names
from nsys_diagnose.core.arrays import Flags, Floats, Ints, among, categories, column, columns, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.units import SECOND, US
from nsys_diagnose.events.build import GpuTimeline, Timeline
from nsys_diagnose.events.sync_sites import at_site, sync_sites
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import (
    ALL_WON,
    GAPS,
    ByScenario,
    Change,
    FasterKernels,
    Fix,
    FixKind,
    HostTime,
    KernelSaving,
    Rebalance,
    Rescale,
    Shorten,
    Skip,
    parse_sync_selector,
    savings_of,
)
from nsys_diagnose.model.trace import COMPUTE_KINDS, CallKind, OpKind
from nsys_diagnose.program.copies import best_copy_rate, pinned_rate
from nsys_diagnose.replay import scenarios
from nsys_diagnose.replay.costs import Costs, EdgeParts
from nsys_diagnose.replay.cuts import Cuts, share_inside
from nsys_diagnose.replay.device_edges import QUEUED_GAP_NS
from nsys_diagnose.replay.edges import HELD_UP, PARTS, START_DELAY, EdgeKind, op_node
from nsys_diagnose.replay.graph import Graph
from nsys_diagnose.replay.scenarios import OPTIMISTIC, PESSIMISTIC, SHORTEST_KERNEL_NS, Scenario

COPY_SETUP_NS = 2 * US  # what a pinned copy takes before its first byte
BARE_LAUNCH_SHARE = 0.25  # where a library launches helpers, at least this many launches follow another at once

_KINDS = {
    "h2d": (OpKind.H2D,),
    "d2h": (OpKind.D2H,),
    "comm": (OpKind.COLLECTIVE, OpKind.PEER),
    "d2d": (OpKind.DEVICE_COPY, OpKind.MEMSET),
}
_OPPOSITE = {FixKind.H2D: FixKind.D2H, FixKind.D2H: FixKind.H2D}

# The host time that each fix shortens, by the fix's name.
_HOST_TIME = {
    "h2d": Cause.H2D_TRANSFER,
    "d2h": Cause.D2H_TRANSFER,
    "comm": Cause.COMMUNICATION,
    "data": Cause.DATA_STALL,
    "host": Cause.HOST_CODE,
    "init": Cause.INITIALIZATION,
}


class FixApplier:
    """Gives the weights that a graph has once some fixes are made."""

    def __init__(self, timeline: Timeline, graph: Graph) -> None:
        self._timeline, self._graph, self._cuts = timeline, graph, Cuts(graph)
        self._ops, self._kind = graph.sample.ops, column(graph.edges, "kind")
        self._parts_ns = {name: part_ns for name in PARTS if (part_ns := graph.edges[name].to_numpy()).any()}
        self._sure, self._capturable = (graph.edges[name].to_numpy() for name in ("sure", "capturable"))
        self._of = {target: among(column(self._ops, "kind"), kinds) for target, kinds in _KINDS.items()}
        self.compute = among(column(self._ops, "kind"), COMPUTE_KINDS)
        self.waits = np.flatnonzero(self._kind == EdgeKind.WAIT)
        """The rows of the WAIT edges."""
        call = column(graph.edges, "call")[self.waits]
        self.sites = sync_sites(timeline, call).with_columns(
            frees=column(timeline.host.calls, "kind")[call] == CallKind.FREE,
            launches=column(timeline.host.calls, "kind")[call] == CallKind.LAUNCH,
            feeds_peers=self._feeds_peers()[column(graph.edges, "target")[self.waits]],
        )
        """One row for each WAIT edge."""

    def _shares_in(self, spans_of: Callable[[GpuTimeline], Spans]) -> Floats:
        """Of each operation's time, that in its GPU's spans."""
        spans = {gpu.index: spans_of(gpu) for gpu in self._timeline.gpus if len(spans_of(gpu))}
        return share_inside(spans, *columns(self._ops, "gpu", "start_ns", "end_ns"))

    @cached_property
    def _away(self) -> Floats:
        return self._shares_in(lambda gpu: gpu.switched_out)

    @cached_property
    def _in_faults(self) -> Floats:
        return self._shares_in(lambda gpu: gpu.faults)

    @cached_property
    def faulting(self) -> Flags:
        """The device copies and memsets that waited for pages. Without them, the next to touch those pages would."""
        return (self._in_faults > 0) & self._of[FixKind.D2D]

    def _feeds_peers(self) -> Flags:
        """For each node, whether host-side communication follows before the next launch, as when MPI sends a result."""
        every = columns(self._graph.edges, "source", "target", Cause.COMMUNICATION)
        source, target, communication_ns = (values[self._kind == EdgeKind.HOST] for values in every)
        flags = np.zeros(len(self._graph.node_ns), dtype=np.bool_)
        flags[source[communication_ns > 0]] = True
        # A copy's return, and that of the sync that completes it, are one stop.
        flags[source[flags[target] & np.isin(target, column(self._graph.edges, "target")[self.waits])]] = True
        return flags

    def apply(self, fixes: tuple[Change, ...], scenario: Scenario, as_recorded: bool = False) -> Costs:
        """Unless `as_recorded`, requests never keep a server waiting: a gain is in the time that they take."""
        edges = self._graph.edges
        costs = Costs(
            graph=self._graph,
            run_ns=self._graph.run_ns.astype(np.float64),
            exposed=np.ones(self._ops.height),
            inside={Cause.DEVICE_WAIT: self._away, Cause.UNIFIED_MEMORY: self.faulting * (1 - self._away)},
            parts=EdgeParts(self._parts_ns, edges.height),
            enabled=(self._kind != EdgeKind.GUESS) | (scenario is PESSIMISTIC),
            gone=np.zeros(len(self._graph.node_ns), dtype=np.bool_),
            duplex_loss=scenario.pick(scenarios.DUPLEX_LOSS),
        )
        paced = (self._sure | (scenario is PESSIMISTIC)) & (scenario is not OPTIMISTIC)
        costs.enabled &= (self._kind != EdgeKind.ARRIVAL) | paced
        if Cause.DATA_STALL in self._parts_ns:
            costs.parts[Cause.DATA_STALL] -= edges["waiting"].to_numpy() * paced
        if Cause.WAITING_FOR_REQUESTS in self._parts_ns:
            costs.parts[Cause.WAITING_FOR_REQUESTS] *= as_recorded
        # A graph comes last, since it holds whatever runs of launches the other changes leave.
        for change in sorted(fixes, key=lambda change: change == Fix(FixKind.GRAPH)):
            match change:
                case Fix():
                    self._apply(costs, change, scenario)
                case Shorten():
                    self._cuts.shorten(costs, change, scenario)
                case Skip():
                    self._cuts.skip(costs, change)
                case Rebalance():
                    self._cuts.rebalance(costs, change, scenario)
        if savings := savings_of(fixes):
            least_ns = costs.run_ns * max((own.least_left for own in fixes if isinstance(own, Shorten)), default=0)
            self._save(costs, savings, scenario)
            np.maximum(costs.run_ns, least_ns, out=costs.run_ns)
        for change in fixes:
            if isinstance(change, Rescale):
                self._rescale(costs, change, scenario)
        return costs

    @cached_property
    def recorded(self) -> Costs:
        return self.apply((), scenarios.EXPECTED)

    def _rescale(self, costs: Costs, change: Rescale, scenario: Scenario) -> None:
        """It comes last: what the fixes leave is what the other hardware, or the larger batch, has to do."""
        keys, key_of_op = self._kernel_keys
        factors = np.array([scenario.pick(change.kernels.get(key, change.other_kernels)) for key in keys])
        # Waiting for pages goes by the link, as migrations do, however fast the GPU is.
        paging = np.where(self.faulting, 1, self._in_faults * self.compute)
        costs.run_ns *= np.where(self.compute, factors[key_of_op], 1) * (1 - paging) + change.batch * paging
        if (added_ns := self._graph.run_ns * self.compute * scenario.pick(change.added_share)).any():
            costs.run_ns += added_ns
            added = added_ns / np.maximum(costs.run_ns, 1)
            costs.inside = {own: shares * (1 - added) for own, shares in costs.inside.items()}
            costs.inside[Cause.COMMUNICATION] = added
        for kind, (fixed_ns, factor) in change.transfers.items():
            rows = (column(self._ops, "kind") == kind) & ~self.faulting
            costs.run_ns[rows] += np.maximum(costs.run_ns[rows] - fixed_ns, 0) * (scenario.pick(factor) - 1)
        if change.batch != 1:
            for cause in (Cause.DATA_STALL, Cause.INITIALIZATION):  # the same samples bring the same new shapes
                costs.parts[cause] *= change.batch
            costs.hidden_host_ns *= change.batch if costs.hidden_host_cause == Cause.DATA_STALL else 1
            costs.parts[Cause.HOST_CODE] *= scenario.pick(change.host_work)
        sample_ns = min(span.length_ns for span in self._graph.sample.spans.values())
        costs.needs(scenario.pick(change.least_share) * sample_ns, Cause.DATA_STALL)

    @cached_property
    def _kernel_keys(self) -> tuple[list[tuple[Any, ...]], Ints]:
        """The distinct name, grid and block, and each operation's place among them."""
        launches = self._ops.select("name", "grid", "block")
        keys = launches.unique(maintain_order=True)
        places = launches.join(keys.with_row_index(), on=keys.columns, maintain_order="left")
        return keys.rows(), column(places, "index").astype(np.int64)

    def _save(self, costs: Costs, savings: list[KernelSaving], scenario: Scenario) -> None:
        """Two findings on one kernel draw on the same headroom, so the larger counts and they do not add."""
        (keys, key_of_op), best = self._kernel_keys, dict[tuple[Any, ...], Floats]()
        for saving in savings:
            shares = np.array([scenario.pick(saving.share), scenario.pick(saving.launches_gone)])
            best[saving[:3]] = np.maximum(shares, best.get(saving[:3], shares))
        saved, launches_gone = np.array([best.get(key, (0, 0)) for key in keys]).reshape(-1, 2).T
        costs.run_ns *= 1 - saved[key_of_op]
        if launches_gone.any():
            helpers = {saving[:3] for saving in savings if saving.is_helper}
            is_helper, gone = np.array([key in helpers for key in keys])[key_of_op], launches_gone[key_of_op]
            self._drop_launches(costs, gone * is_helper, self._bare_launch_ns)
            self._drop_launches(costs, gone * ~is_helper)

    def _drop_launches(self, costs: Costs, shares: Floats, most_ns: float = math.inf) -> None:
        """A launch that is no longer made takes its start, and up to `most_ns` of dispatch. Each has a share."""
        gone = np.zeros(len(self._graph.node_ns))
        gone[op_node(np.arange(len(shares)))] = gone[self._graph.issue_node] = shares
        gone = gone[column(self._graph.edges, "target")] * self._capturable
        costs.parts[Cause.LAUNCH_OVERHEAD] -= gone * np.minimum(costs.parts[Cause.LAUNCH_OVERHEAD], most_ns)
        costs.parts[START_DELAY] *= 1 - gone

    @cached_property
    def _dispatches_ns(self) -> Floats:
        between = self._capturable & (self._kind == EdgeKind.HOST)
        return self._graph.edges[Cause.LAUNCH_OVERHEAD.value].to_numpy()[between] if between.any() else np.zeros(1)

    @cached_property
    def _mean_dispatch_ns(self) -> float:
        """What a launch costs the host. Where one takes longer, the rest is the work of the calls around it."""
        return float(self._dispatches_ns.mean())

    @cached_property
    def _bare_launch_ns(self) -> float:
        """What one costs with no operator to dispatch."""
        return float(np.quantile(self._dispatches_ns, BARE_LAUNCH_SHARE))

    def at_best(self, fixes: tuple[Change, ...]) -> Costs:
        """What the operations take however well the changes work."""
        bounds = (own._replace(share=ALL_WON.times(own.most)) for own in savings_of(fixes))
        return self.apply((*fixes, FasterKernels(tuple(bounds))), OPTIMISTIC)

    def kernels(self, text: str) -> Flags:
        """The sample's kernels whose full or short name holds `text`."""
        if not text:
            return self.compute
        shorts = short_names(categories(self._ops["name"]))
        exact = [full for full, short in shorts.items() if text in (full, short)]
        names = exact or [full for full, short in shorts.items() if text.lower() in f"{full} {short}".lower()]
        flags: Flags = self.compute & self._ops["name"].is_in(names).to_numpy()
        return flags

    def syncs(self, text: str) -> pl.Expr:
        """The waits at the site that `text` selects or, with none, all but those whose data the host plainly needs."""
        if not text:
            return ~pl.col("frees") & ~pl.col("feeds_peers") & ~pl.col("bulk_download") & ~pl.col("launches")
        return ~pl.col("frees") & at_site(parse_sync_selector(text))

    def _unblock(self, costs: Costs, which: pl.Expr) -> None:
        costs.enabled[self.waits[self.sites.select(which.fill_null(False)).to_series().to_numpy()]] = False
        blocks = column(self._graph.edges, "target")[self.waits[costs.enabled[self.waits]]]
        costs.gone[np.setdiff1d(np.flatnonzero(self._graph.node_returns), blocks)] = True

    def _apply(self, costs: Costs, fix: Fix, scenario: Scenario) -> None:
        left = scenario.pick(ByScenario(1, 1 / fix.factor, 0)) if fix.is_assumed else 1 / fix.factor
        match fix.kind:
            case FixKind.KERNELS:
                costs.run_ns[self.kernels(fix.target)] *= left
            case FixKind.H2D | FixKind.D2H | FixKind.COMM | FixKind.D2D:
                changed = self._of[fix.kind] & ~self.faulting
                costs.run_ns[changed] *= left
                if fix.kind == FixKind.D2D and fix.is_assumed:  # the advice is to make fewer, not faster ones
                    self._drop_launches(costs, np.where(changed, 1.0 - left, 0), self._mean_dispatch_ns)
                if fix.kind in (FixKind.H2D, FixKind.D2H):
                    self._with_fewer_copies(costs, fix, left, scenario)
                if fix.kind in _HOST_TIME:
                    costs.parts[_HOST_TIME[fix.kind]] *= left
            case FixKind.HOST if fix.target == HostTime.BLOCKING_LAUNCHES:
                self._unblock(costs, pl.col("launches"))
            case FixKind.HOST if fix.target == HostTime.OVERLAPPED_WORK:
                self._overlap_host_work(costs, scenario is PESSIMISTIC)
            case FixKind.HOST if fix.target:
                self._shorten_host_code(costs, HostTime(fix.target), left)
            case FixKind.DATA | FixKind.HOST | FixKind.INIT:
                costs.parts[_HOST_TIME[fix.kind]] *= left
                if fix.floor:
                    sample_ns = min(span.length_ns for span in self._graph.sample.spans.values())
                    costs.needs(scenario.pick(fix.floor) * sample_ns, _HOST_TIME[fix.kind])
                if fix.kind == FixKind.HOST and math.isfinite(fix.factor):  # a faster CPU dispatches faster too
                    costs.parts[Cause.LAUNCH_OVERHEAD] *= left
            case FixKind.ALLOC:
                costs.parts[Cause.ALLOCATION] *= left
                self._unblock(costs, pl.col("frees"))
            case FixKind.SYNC:
                self._remove_syncs(costs, self.syncs(fix.target))
            case FixKind.GRAPH if fix.target == GAPS:
                delay_ns = costs.parts[START_DELAY]
                delay_ns[self._capturable & (delay_ns > 0)] *= left
            case FixKind.GRAPH:
                self._capture(costs, scenario)
            case FixKind.PIN:
                for target in filter(fix.covers, ("h2d", "d2h")):
                    self._pin(costs, target, scenario)
            case FixKind.OVERLAP:
                costs.beside_share = min(costs.beside_share, fix.beside_share)
                for target in filter(fix.covers, ("h2d", "d2h", "comm")):
                    self._overlap(costs, target, scenario)

    def _with_fewer_copies(self, costs: Costs, fix: Fix, left: float, scenario: Scenario) -> None:
        """Copies that go take their calls with them, and leave the link to those in the other direction."""
        if math.isinf(fix.factor):
            self._remove_syncs(costs, pl.col("copy") == _KINDS[fix.kind][0])
            self._drop_launches(costs, self._of[fix.kind].astype(np.float64), self._mean_dispatch_ns)
        if scenario is OPTIMISTIC and not left:
            own, other = (self._ops.filter(self._of[way]) for way in (fix.kind, _OPPOSITE[fix.kind]))
            beside = Spans.cover(own).covered_between(*columns(other, "start_ns", "end_ns"))
            shares = beside / np.maximum(column(other, "end_ns") - column(other, "start_ns"), 1)
            costs.run_ns[self._of[_OPPOSITE[fix.kind]]] *= 1 - max(scenarios.DUPLEX_LOSS) * shares

    def _remove_syncs(self, costs: Costs, which: pl.Expr) -> None:
        """The calls' own time goes with them."""
        self._unblock(costs, which)
        costs.parts[Cause.SYNC] *= 1 - (self.sites.select(which.fill_null(False).mean()).item() or 0)

    def _shorten_host_code(self, costs: Costs, kind: HostTime, left: float) -> None:
        """Each kind is a part of the host code."""
        time_ns = self._graph.edges[kind.value].to_numpy() if kind in HELD_UP else self._graph.own_work_ns
        costs.parts[Cause.HOST_CODE] -= np.minimum(time_ns * (1 - left), costs.parts[Cause.HOST_CODE])
        if kind == HostTime.PREEMPTED:  # a thread that has lost its CPU is also late to see that a wait is over
            costs.parts[Cause.DEVICE_WAIT][self.waits] *= left

    def _overlap_host_work(self, costs: Costs, same_thread: bool) -> None:
        """Takes the program's own host work out of the launches' way.

        On the `same_thread`, it also takes turns with everything else that the thread does.
        """
        parts, before_ns = costs.parts, costs.parts[Cause.HOST_CODE].copy()
        thread_ns = before_ns + parts[Cause.LAUNCH_OVERHEAD] + parts[Cause.ALLOCATION]
        self._shorten_host_code(costs, HostTime.WORK, 0)
        work_ns = before_ns - parts[Cause.HOST_CODE]
        needed_ns = thread_ns if same_thread else work_ns
        costs.needs(max((float(needed_ns[rows].sum()) for rows in self._chains), default=0), Cause.HOST_CODE)

    @cached_property
    def _chains(self) -> list[Ints]:
        return [rows for chain, rows in groups(column(self._graph.edges, "chain")) if chain >= 0]

    def _capture(self, costs: Costs, scenario: Scenario) -> None:
        """Each run of launches becomes one graph launch."""
        source, target = columns(self._graph.edges, "source", "target")
        on_host, in_run = self._kind == EdgeKind.HOST, self._graph.node_capturable | costs.gone
        captured = self._capturable | (
            on_host & in_run[source] & in_run[target] & (costs.gone[source] | costs.gone[target])
        )
        dispatch_ns, delay_ns = costs.parts[Cause.LAUNCH_OVERHEAD], costs.parts[START_DELAY]
        dispatch_ns *= ~captured
        if scenario is OPTIMISTIC:  # a graph runs on while its thread has lost the CPU or the GIL
            held_ns = sum(self._graph.edges[kind.value].to_numpy() for kind in (HostTime.PREEMPTED, HostTime.GIL_WAIT))
            costs.parts[Cause.HOST_CODE] -= np.minimum(held_ns * captured, costs.parts[Cause.HOST_CODE])
        np.minimum(delay_ns, np.where(captured, scenario.pick(scenarios.GRAPH_GAP_NS), np.inf), out=delay_ns)
        opens_run = np.isin(target, source[captured & on_host]) & on_host & ~captured
        dispatch_ns[opens_run] += scenario.pick(scenarios.GRAPH_LAUNCH_NS)

    def _pin(self, costs: Costs, target: str, scenario: Scenario) -> None:
        pageable = self._of[target] & self._ops["pageable"].to_numpy()
        for gpu in self._timeline.gpus:
            if (on_gpu := pageable & (column(self._ops, "gpu") == gpu.index)).any():
                rate, measured = pinned_rate(gpu)
                if not measured:
                    rate = max(rate * scenario.pick(scenarios.ASSUMED_RATE), best_copy_rate(gpu))
                pinned_ns = COPY_SETUP_NS + column(self._ops, "size_bytes")[on_gpu] / rate * SECOND
                costs.run_ns[on_gpu] = np.minimum(costs.run_ns[on_gpu], pinned_ns)
        if pageable.any():
            costs.parts[_HOST_TIME[target]] *= 0
            if target == "h2d":  # the host needs a download's bytes, but not to see an upload finish
                self._unblock(costs, pl.col("copy") == OpKind.H2D)

    def _overlap(self, costs: Costs, target: str, scenario: Scenario) -> None:
        exposed = scenario.pick(scenarios.EXPOSED_COLLECTIVE) if target == "comm" else 0
        costs.exposed[self._of[target]] = exposed
        if target == "comm":
            host_ns = costs.parts[Cause.COMMUNICATION].sum() / len(self._graph.sample.spans)
            costs.needs(float(host_ns), Cause.COMMUNICATION)
            costs.parts[Cause.COMMUNICATION] *= exposed
            return
        # Only pinned memory can be copied beside compute.
        self._pin(costs, target, scenario)
        if target == "h2d":
            self._unblock(costs, pl.col("copy") == OpKind.H2D)

    @cached_property
    def _rows_by_gpu(self) -> dict[str, dict[int, Ints]]:
        """The copies and collectives of each kind, but for those that close the sample."""
        inside, gpus = ~self._ops["closes"].to_numpy(), column(self._ops, "gpu")
        of_kind = {target: np.flatnonzero(flags & inside) for target, flags in self._of.items()}
        return {target: {gpu: rows[own] for gpu, own in groups(gpus[rows])} for target, rows in of_kind.items()}

    def kernels_in_line_ns(self, costs: Costs, gpu: int) -> float:
        """The compute that no overlapped collective can run beside."""
        kernels = self.compute & (column(self._ops, "gpu") == gpu) & ~self._ops["closes"].to_numpy()
        return (1 - costs.beside_share) * float(costs.run_ns[kernels].sum())

    def floor(self, costs: Costs, gpu: int) -> tuple[float, Cause]:
        """Work that holds nothing up still takes its time on its own engine. The longest such time, and its cause."""
        counted = {target: self._rows_by_gpu[target].get(gpu, np.empty(0, dtype=np.int64)) for target in _KINDS}
        times_ns = {
            target: float(costs.run_ns[rows[costs.exposed[rows] < 1]].sum()) for target, rows in counted.items()
        }
        if times_ns["comm"]:
            times_ns["comm"] += self.kernels_in_line_ns(costs, gpu)
            # Gradients are ready ahead of their turn. Any other exchange waits for a kernel that needs the last one.
            between_ns = QUEUED_GAP_NS if costs.beside_share < 1 else 2 * QUEUED_GAP_NS + SHORTEST_KERNEL_NS
            times_ns["comm"] += between_ns * np.count_nonzero(costs.run_ns[counted["comm"]])
        less, more = sorted(("h2d", "d2h"), key=times_ns.__getitem__)
        times_ns[more] += costs.duplex_loss * times_ns[less]
        for target in (less, more):
            if before_ns := self._graph.run_ns[copies := counted[target]].sum():
                # Copies on several streams can overlap in the record, so it is their union that is scaled.
                busy = Spans.union(column(self._ops, "start_ns")[copies], column(self._ops, "end_ns")[copies])
                busy_ns = busy.clip(self._graph.sample.spans[gpu]).total_ns
                times_ns[target] = max(times_ns[target], busy_ns * costs.run_ns[copies].sum() / before_ns)
        floors = [(time_ns, _KINDS[target][0].reason.cause) for target, time_ns in times_ns.items()]
        return max((costs.hidden_host_ns, costs.hidden_host_cause), *floors)
