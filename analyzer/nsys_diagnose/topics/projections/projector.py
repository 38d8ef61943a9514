"""Turn a target into a change that the replay can make, and say what it rests on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from nsys_diagnose.core import blocks, units
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_FINDING_SHARE
from nsys_diagnose.hardware.lookup import is_same_model
from nsys_diagnose.model.fixes import ByScenario, Change, KernelKey, Rescale
from nsys_diagnose.model.speedup import Speedup
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.graphs import runs_in_graphs
from nsys_diagnose.replay.gains import DIGITS, MAX_RANGE_RATIO, speedup_range
from nsys_diagnose.replay.loader_limits import MAX_BUSY_SHARE, loader_thread_share
from nsys_diagnose.topics.operators.operators import OperatorGroup
from nsys_diagnose.topics.projections import limits
from nsys_diagnose.topics.projections.baseline import Baseline
from nsys_diagnose.topics.projections.caveats import check, notes_on
from nsys_diagnose.topics.projections.exchanges import scaled_out, transfer_scalings
from nsys_diagnose.topics.projections.kernel_times import (
    UNCHANGED,
    from_family,
    from_shapes,
    pooled,
)
from nsys_diagnose.topics.projections.move import Declined, Target

UNKNOWN_TOKENS = ByScenario(64, 8, 1)  # in a decode step whose batch the trace does not give


@dataclass(frozen=True)
class Projection:
    change: Rescale
    known_share: float
    """Of the kernels' time, that whose work shapes or counters give."""
    fits: bool | None
    notes: tuple[str, ...]


def _mean(weighted: list[tuple[float, ByScenario]]) -> ByScenario:
    total = sum(weight for weight, _ in weighted)
    return (
        ByScenario(*(sum(weight * own[row] for weight, own in weighted) / total for row in range(3)))
        if total
        else UNCHANGED
    )


class Projector:
    def __init__(self, base: Baseline) -> None:
        self.base, self._made = base, dict[Target, Projection]()

    @cached_property
    def _calls(self) -> dict[KernelKey, list[OperatorGroup]]:
        return grouped(((own.kernel, *own.packed), own) for own in self.base.run.operators.groups)

    @cached_property
    def _tokens(self) -> ByScenario:
        gpu = self.base.run.window.generator
        counts = gpu.tokens.of("decode")["decode_requests"].drop_nulls() if gpu and gpu.tokens else ()
        return UNCHANGED.times(max(sum(counts) / len(counts), 1)) if len(counts) else UNKNOWN_TOKENS

    @cached_property
    def _decode_shares(self) -> dict[KernelKey, float]:
        """Of each launch shape's time. One kernel can serve prefills too, whose work grows with the requests."""
        gpu = self.base.run.window.generator
        if gpu is None or gpu.tokens is None or gpu.tokens.recomputes:
            return {}
        ops, decode, key = gpu.ops, gpu.tokens.decode, ("name", "grid", "block")

        def totals(rows: slice) -> pl.DataFrame:
            decodes = pl.Series(decode.contains(column(ops[rows], "start_ns")))
            times = ops[rows].select(*key, all_ns=DURATION_NS, decode_ns=DURATION_NS * decodes)
            return times.group_by(key).sum()

        summed = pl.concat(blocks.each(totals, ops.height)).group_by(key).sum()
        return {row[:3]: row[4] / max(row[3], 1) for row in summed.iter_rows()}

    def _kernels(self, target: Target) -> tuple[dict[KernelKey, ByScenario], ByScenario, float]:
        """Each one's factors, their mean, and the share of the time whose work is known."""
        factors, known_ns = [], 0.0
        for group in self.base.groups:
            key, role = (group.name, *group.packed), self.base.role(group)
            shaped = ((call.total_ns, from_shapes(call, group, role, target)) for call in self._calls.get(key, ()))
            parts = [(float(time_ns), own) for time_ns, own in shaped if own]
            if rest_ns := max(group.total_ns - sum(time_ns for time_ns, _ in parts), 0):
                decoding = self._decode_shares.get(key, 0)
                roles = [(1 - decoding, role), (decoding, role._replace(tokens=self._tokens))]
                parts += [(rest_ns * share, from_family(group, own, target)) for share, own in roles if share]
            known_ns += group.total_ns - rest_ns * (group.profile is None or not target.gpu)
            factors.append((group, _mean(parts)))
        drawn_in = list(zip(self.base.groups, pooled(factors, target), strict=True))
        return (
            {(group.name, *group.packed): own for group, own in drawn_in},
            _mean([(group.total_ns, own) for group, own in drawn_in]),
            known_ns / max(sum(own.total_ns for own in self.base.groups), 1),
        )

    @cached_property
    def _loader_share(self) -> float:
        """A loader that keeps up today leaves no stall. Ranges that never close may only be waiting for room."""
        if self.base.run.loader_limits.stall_share >= MIN_FINDING_SHARE:
            return 0
        share = loader_thread_share(self.base.run.window, self.base.run.timeline)
        return share if share < MAX_BUSY_SHARE else 0

    def project(self, target: Target) -> Projection:
        """Raises `Declined`."""
        if target.gpu and all(is_same_model(target.gpu, own.device) for own in self.base.run.window.gpus):
            target = replace(target, gpu=None)
        if target not in self._made:
            check(self.base, target)
            kernels, mean, known_share = self._kernels(target)
            added, least, assumed = scaled_out(self.base, target, mean.expected)
            if target.gpu and not target.gpus and (share := self._loader_share * target.batch):
                least, busy = ByScenario(share, share, share), units.percent(self._loader_share)
                if share > mean.optimistic or (target.precision and share >= MIN_FINDING_SHARE):
                    assumed = [f"A stage of the loader works {busy} of the time now, which bounds the gain as it is."]
            # The host's work may be for each sample, but most of it is for each launch.
            host_work = ByScenario(max(target.batch, 1) ** 0.5, 1, min(target.batch, 1) ** 0.5)
            work = target.batch * (target.gpus or self.base.ranks) / self.base.ranks
            most = math.inf if target.gpu or work <= 1 else work
            change = Rescale(
                work, kernels, mean, transfer_scalings(self.base, target), target.batch, host_work, added, least, most
            )
            fits, room = limits.fits(self.base.memory, self.base.gpu, target.gpu or self.base.gpu, target.batch)
            notes = tuple(filter(None, [room, *notes_on(self.base, target), *assumed]))
            self._made[target] = Projection(change, round(known_share, DIGITS), fits, notes)
        return self._made[target]

    def speedup(self, projection: Projection, fixes: tuple[Change, ...] = (), made: tuple[Change, ...] = ()) -> Speedup:
        """With `fixes`, over the job once the changes `made` are. Raises `Declined` if that has no usable range."""
        assert self.base.run.replay
        alone = speedup_range(self.base.run.replay, (projection.change,), made)
        if alone.high > MAX_RANGE_RATIO * alone.low:
            span = f"{units.factor(alone.low)} to {units.factor(alone.high)}"
            shapes = (
                "operators' shapes"
                if self.base.run.program.framework.name == "PyTorch"
                else "Nsight Compute's counters"
            )
            gpu = self.base.run.window.gpus[0]
            if "shapes" in shapes and runs_in_graphs(gpu.timeline, self.base.run.timeline.host.calls, gpu.parts):
                shapes += ", recorded with CUDA graphs turned off,"
            elif self.base.run.kernels.opaque_graph_ns > MAJORITY_SHARE * self.base.run.kernels.all_ns:
                shapes = "tracing the graphs' nodes"
            remedy = f": the kernels' work is not known, and {shapes} would give it" * (
                projection.known_share < MAJORITY_SHARE and not projection.change.added_share.expected and not made
            )
            raise Declined(f"it could be anything from {span}{remedy}")
        return speedup_range(self.base.run.replay, (*fixes, projection.change), made) if fixes else alone
