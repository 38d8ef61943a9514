"""Rules that look at the launches of one kernel and launch shape at a time, and sum what a change would save."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Protocol

from nsys_diagnose.catalogue.families import UNTUNABLE_FAMILIES, Family
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.core.once import once
from nsys_diagnose.findings import names
from nsys_diagnose.findings.evidence import INSTANCES
from nsys_diagnose.findings.facts import amount, fact
from nsys_diagnose.findings.rule import (
    LOST_RECORDS,
    MAJORITY_SHARE,
    MIN_ACTION_SHARE,
    MIN_FINDING_SHARE,
    OPAQUE_GRAPHS,
    Detection,
    NotCheckable,
    Recommendation,
    Rule,
    RuleOutcome,
)
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import NONE_WON, UNKNOWN_WON, WORTHWHILE, ByScenario, FasterKernels, KernelSaving
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import UNNAMED
from nsys_diagnose.program.description import Advice
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.replay.scenarios import SHORTEST_KERNEL_NS
from nsys_diagnose.topics.kernels.breakdown import Breakdown
from nsys_diagnose.topics.kernels.chains import Chains, GroupKey
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.kernels import Kernels
from nsys_diagnose.topics.kernels.ncu_command import WORTH_PROFILING_SHARE
from nsys_diagnose.topics.kernels.traits import TraitNeeds

COUNTERS = "Nsight Compute's counters (--set full)"
MIN_CHECKED_SHARE = WORTH_PROFILING_SHARE  # of the kernel time, to say "clear"; the printed ncu command covers as much
MAX_CHECKED_GROUPS = 2_000  # by time; shapes that vary freely make a group of nearly every launch


@dataclass(frozen=True)
class Headroom:
    share: float
    """Of the launches' time, what the fix could save at best."""
    note: str = ""
    """The figures that show it, in words."""
    numbers: dict[str, float] = field(default_factory=dict)
    """The figures in `note`, as numbers."""
    won: ByScenario = UNKNOWN_WON
    """How much of `share` the change wins. On NVIDIA's own samples, tuning wins from none of it to most of it."""

    advice: Advice | tuple[str, ...] | None = None
    assumption: str | None = None
    """`advice` and `assumption` replace the rule's, where they depend on the kernel or the GPU."""

    basis: Basis = Basis.BOUNDED
    affected: float = 1
    """Of the launches' time, that of those which have the problem. One kernel and grid can serve several places."""

    @property
    def most(self) -> float:
        """A predicted share is a model's, which a real change can beat."""
        return 1 if self.basis == Basis.PREDICTED else self.share

    @staticmethod
    def leaving(left: ByScenario, note: str, affected: float = 1, **numbers: float) -> "Headroom":
        """From the share of the affected launches' time that the change leaves."""
        saved = ByScenario(*(affected * max(1 - share, 0) for share in left))
        return (
            Headroom(most, note, numbers, saved.times(1 / most), basis=Basis.PREDICTED, affected=affected)
            if (most := saved.optimistic)
            else NO_HEADROOM
        )


NO_HEADROOM = Headroom(0)


class KernelNeeds(TraitNeeds, Protocol):
    breakdown: Breakdown | None
    chains: Chains
    extra_shares: dict[GroupKey, float]
    """Of each group's time, the part in work that would not run at all with a library's setting turned off."""


def pass_share(run: KernelNeeds, group: KernelGroup, own: Pass) -> float:
    return run.breakdown.pass_shares.get((group.name, own), 0) if run.breakdown else 0


_Losses = list[tuple[KernelGroup, Headroom]]


@once
def _tunable(run: KernelNeeds) -> list[KernelGroup]:
    kernels = run.kernels
    groups = [group for group in kernels.groups if kernels.weight_ns(group) and group.family not in UNTUNABLE_FAMILIES]
    return sorted(groups, key=lambda group: -kernels.weight_ns(group))[:MAX_CHECKED_GROUPS]


def _in_words(share: float, kernels: Kernels) -> str:
    return f"{units.percent(share)} of the {'window' if kernels.traced else 'profiled time'}"


@dataclass(frozen=True, kw_only=True)
class KernelRule(Rule[KernelNeeds]):
    title: str
    seen: str
    """Completes "3 kernels ..." """
    why: str
    advice: Advice | tuple[str, ...]
    """The actions, by framework where they differ."""
    confirm: str
    headroom: Callable[[KernelGroup, KernelNeeds], Headroom | None]
    """Gives None if nothing that is known about the launches can tell."""
    assumption: str = "tuning achieves the largest possible saving"
    launches_go: bool = False
    """Whether the change does away with launches, rather than shortening them."""
    on_helpers: bool = False
    """See `KernelSaving.is_helper`."""
    besides: Callable[[KernelNeeds], Iterable[KernelSaving]] = lambda run: ()
    """What the change does to kernels that the finding does not list."""
    only_in: Callable[[KernelNeeds], Mapping[int, Spans] | None] = lambda run: None
    """When the affected launches ran, where the rule knows that."""
    changes_results: bool = False
    """Whether the change needs its accuracy proved anew, which a small gain is not worth."""
    scope: str = ""
    """For a check that finds nothing: what it does not look at."""
    needs: str = COUNTERS
    """Completes "It needs ...", where `headroom` cannot tell."""

    def _losses(self, run: KernelNeeds) -> tuple[_Losses, float]:
        """The groups that lose time, worst first, and the time of those of which the rule cannot tell."""
        kernels, losses, unknown_ns = run.kernels, [], 0.0
        for group in _tunable(run):
            loss = self.headroom(group, run)
            if loss is None or (group.name == UNNAMED and not loss.share):
                unknown_ns += kernels.weight_ns(group)
            elif loss.share:
                mean_ns = kernels.weight_ns(group) / (group.count or sum(own.launches for own in group.profiles))
                floor_ns = 0 if self.launches_go else SHORTEST_KERNEL_NS
                own_share = kernels.own_share(group) - run.extra_shares.get((group.name, *group.packed), 0)
                if (share := min(loss.share, 1 - floor_ns / mean_ns)) > 0 and own_share > 0:
                    losses.append((group, replace(loss, share=share * own_share)))
        return sorted(losses, key=lambda item: -item[1].share * kernels.weight_ns(item[0])), unknown_ns

    def _detection(self, run: KernelNeeds, losses: _Losses) -> Detection:
        kernels, by_name = run.kernels, grouped((group.name, (group, loss)) for group, loss in losses)
        lost_ns = sum(loss.share * kernels.weight_ns(group) for group, loss in losses)
        alone = run.breakdown.unshared if run.breakdown else {}
        counted_ns = sum(loss.share * kernels.weight_ns(group) for group, loss in losses if group.profiles)
        # Kernels that overlap add up to more than the time for which any ran.
        busy_ns = run.window.time_ns(Cause.COMPUTE) if kernels.traced else kernels.analysed_ns
        worst = list(by_name.values())[:INSTANCES]

        grid_counts = Counter(own.name for own in kernels.groups if own.count)

        def share_of(some: _Losses) -> float:
            affected_ns = sum(loss.affected * kernels.weight_ns(group) for group, loss in some)
            return min(affected_ns, busy_ns) / kernels.analysed_ns

        def is_part(shapes: _Losses) -> bool:
            return grid_counts[shapes[0][0].name] > len(shapes) or any(loss.affected < 1 for _, loss in shapes)

        def kernel_fact(shapes: _Losses) -> Fact | None:
            (main, loss), share = shapes[0], share_of(shapes)
            differs = any(other.note != loss.note for _, other in shapes)
            note = "at the grid with most at stake, " * differs + loss.note
            value = f"{_in_words(share, kernels)}{', in some of its launches' * is_part(shapes)}; {note}"
            if main.overrun_ns >= MIN_ACTION_SHARE * main.total_ns > 0:
                each = (
                    "one launch overruns" if len(run.window.gpus) == 1 else "each GPU's longest launch overruns, in all"
                )
                value += f"; {each} by {units.duration(main.overrun_ns)}, which is not at stake"
            return fact(names.kernel(main.name), value, share=share, **loss.numbers)

        savings = (self._saving(group, loss) for group, loss in losses)
        basis = losses[0][1].basis
        stakes_ns = [sum(loss.share * kernels.weight_ns(group) for group, loss in shapes) for shapes in worst]
        main = (
            own for own, time_ns in zip(worst, stakes_ns, strict=True) if time_ns >= MIN_ACTION_SHARE * max(stakes_ns)
        )
        advice = (shapes[0][1].advice or self.advice for shapes in main)
        actions = (own if isinstance(own, tuple) else run.program.framework.actions(own) for own in advice)
        own_ns = (loss.share * kernels.weight_ns(group) * alone.get(group.name, 1) for group, loss in losses)
        cost_ns = min(round(sum(own_ns)), busy_ns)
        share = cost_ns / kernels.analysed_ns
        saved = amount(run.window, cost_ns) if kernels.traced else _in_words(share, kernels)
        when = "if it goes well" if basis == Basis.PREDICTED else "at best"  # a real change can beat a model's share
        at_stake = f"{saved}: the part of these kernels' time that the fix could save {when}"
        if basis == Basis.ASSUMED:
            at_stake = f"{saved}: the time that the fix acts on. The trace cannot tell how much of it would go"
        part = "some launches of " * any(map(is_part, by_name.values()))
        # The places of all launches of these grids would mostly be those of launches that do not have the problem.
        is_minor_part = share_of(losses) < MAJORITY_SHARE * share_of([(own, NO_HEADROOM) for own, _ in losses])
        proposed = Recommendation(
            title=self.title,
            seen=f"{_in_words(share_of(losses), kernels)} goes to "
            f"{part}{units.count(len(by_name), 'kernel')} {self.seen}.",
            why=self.why,
            confidence="measured" if 2 * counted_ns >= lost_ns else "inferred",
            facts=(*map(kernel_fact, worst), fact("At stake", at_stake, time_ns=cost_ns, share=share)),
            actions=tuple(dict.fromkeys(action for own in actions for action in own)),
            confirm=self.confirm,
            fixes=(FasterKernels((*savings, *self.besides(run))),),
            basis=basis,
            is_large=basis == Basis.BOUNDED or self.changes_results,
            assumption=losses[0][1].assumption or self.assumption,
            kernels=tuple(by_name)[:INSTANCES],
            only_in=self.only_in(run) or ({} if is_minor_part else None),
        )
        slowest = (max(shapes, key=lambda own: own[0].longest_ns) for shapes in by_name.values())
        ranked = sorted(slowest, key=lambda own: -own[0].longest_ns)[:INSTANCES]
        # Where only some launches of a grid have the problem, its longest may be another, and the worst is not known.
        longest = (group for group, _ in takewhile(lambda own: own[1].affected >= 1 - MIN_FINDING_SHARE, ranked))
        instances = tuple(run.evidence.launch(*own.longest) for own in longest if own.longest)
        return Detection(self.id, Cause.COMPUTE, cost_ns, proposed, instances)

    def _obstacle(self, run: KernelNeeds, checked_share: float) -> NotCheckable | None:
        if run.lost.too_many:
            return LOST_RECORDS
        if checked_share >= MIN_CHECKED_SHARE:
            return None
        if run.kernels.opaque_graph_ns > (1 - MIN_CHECKED_SHARE) * sum(map(run.kernels.weight_ns, _tunable(run))):
            return OPAQUE_GRAPHS
        needs = self.needs if run.kernels.traced or not self.launches_go else "a trace"
        if needs == COUNTERS and any(group.profiles and not group.rates for group in _tunable(run)):
            needs += ", with the GPU's compute capability"
        return NotCheckable(f"It needs {needs}.")

    def _pays_in_launches(self, run: KernelNeeds, detection: Detection) -> bool:
        """Where the host sets the pace, the launches that go are worth far more than their kernels' time."""
        if not (self.launches_go and run.replay and run.replay.trusted) or run.lost.too_many:
            return False
        return run.replay.time_left(detection.recommendation.fixes) * WORTHWHILE <= 1

    def _cost_in_words(self, cost_ns: int, kernels: Kernels) -> str:
        if not cost_ns:
            return "No saving of its own was found"
        share = _in_words(cost_ns / kernels.analysed_ns, kernels) + " in kernels" * self.launches_go
        return f"Under {share[1:]}" if share.startswith("<") else f"At most {share}"

    def _saving(self, group: KernelGroup, loss: Headroom) -> KernelSaving:
        share = loss.won.times(loss.share)
        launches_gone = share if self.launches_go else NONE_WON
        return KernelSaving(group.name, *group.packed, share, loss.most, launches_gone, self.on_helpers)

    def check(self, run: KernelNeeds) -> RuleOutcome:
        kernels, (losses, unknown_ns) = run.kernels, self._losses(run)
        detection = self._detection(run, losses) if losses else None
        cost_ns = detection.cost_ns if detection else 0
        least_share = MIN_ACTION_SHARE if self.changes_results else MIN_FINDING_SHARE
        cost = self._cost_in_words(cost_ns, kernels)
        if detection and (cost_ns / kernels.analysed_ns >= least_share or self._pays_in_launches(run, detection)):
            return self.found(f"{cost}.", detection)
        if cost_ns and self.changes_results:
            cost += f", and a change to the results is advised from {least_share:.0%}"
        all_ns = sum(kernels.weight_ns(group) for group in kernels.groups if group.family != Family.COLLECTIVE)
        checked = (sum(map(kernels.weight_ns, _tunable(run))) - unknown_ns) / all_ns if all_ns else 0
        if kernels.traced and not (all_ns or run.lost.too_many):
            return self.clear("The window has no compute kernels.", 0)
        if obstacle := self._obstacle(run, checked):
            return self.unchecked(obstacle, cost_ns)
        part = f", in the {units.percent(checked)} of the compute that could be checked or needs no check"
        return self.clear(f"{cost}{part if checked < 1 - MIN_FINDING_SHARE else ''}. {self.scope}".strip(), cost_ns)
