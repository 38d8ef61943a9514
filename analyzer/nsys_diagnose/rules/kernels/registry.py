"""Every kernel rule, and how its losses become a finding."""

from collections import defaultdict

from nsys_diagnose import units
from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.fixes import Fix, FixKind, KernelSaving
from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.result import Check, Instance
from nsys_diagnose.rules.base import MIN_FINDING_SHARE, Draft, Found, fact, in_framework
from nsys_diagnose.rules.evidence import INSTANCES, describe
from nsys_diagnose.rules.kernels import (
    bank_conflicts,
    fusable_chain,
    low_occupancy,
    no_tensor_cores,
    quantisation,
    register_spills,
    slow_fp64,
    small_grid,
    uncoalesced_access,
)
from nsys_diagnose.rules.kernels.base import KernelRule, Loss
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.intervals import Span

KERNEL_RULES = (
    fusable_chain.RULE,
    no_tensor_cores.RULE,
    small_grid.RULE,
    quantisation.RULE,
    low_occupancy.RULE,
    slow_fp64.RULE,
    uncoalesced_access.RULE,
    bank_conflicts.RULE,
    register_spills.RULE,
)
SHORTEST_KERNEL_NS = 3 * units.US  # no tuning makes a kernel shorter than starting and draining it
MAX_UNJUDGED_SHARE = 0.5  # of the kernel time; with more that a rule cannot judge, it cannot say "clear"
MAX_JUDGED_GROUPS = 2_000  # by time; shapes that vary freely make a group of nearly every launch


def _losses(rule: KernelRule, study: Study, groups: list[Group]) -> tuple[list[tuple[Group, Loss]], float]:
    """The groups that lose time, worst first, and the time of those that the rule cannot judge."""
    losses, unjudged_ns = [], 0.0
    for group in groups:
        if (loss := rule.judge(study, group)) is None:
            unjudged_ns += study.weight_ns(group)
        elif loss.share:
            mean_ns = study.weight_ns(group) / (group.count or sum(profile.launches for profile in group.profiles))
            floor_ns = 0 if rule is fusable_chain.RULE else SHORTEST_KERNEL_NS  # a fused kernel is gone altogether
            if (share := min(loss.share, 1 - floor_ns / mean_ns)) > 0:
                losses.append((group, Loss(share, loss.note)))
    return sorted(losses, key=lambda item: -item[1].share * study.weight_ns(item[0])), unjudged_ns


def _instance(study: Study, group: Group) -> Instance | None:
    if group.longest is None:
        return None
    index, row = group.longest
    scope = next(scope for scope in study.scopes if scope.timeline.index == index)
    return describe(study, scope, Reason.COMPUTE, Span(*scope.timeline.ops.select("start_ns", "end_ns").row(row)), row)


def _found(rule: KernelRule, study: Study, losses: list[tuple[Group, Loss]]) -> Found:
    by_name: defaultdict[str, list[tuple[Group, Loss]]] = defaultdict(list)
    for group, loss in losses:
        by_name[group.name].append((group, loss))
    affected_ns = sum(study.weight_ns(group) for group, _ in losses)
    lost_ns = sum(loss.share * study.weight_ns(group) for group, loss in losses)
    counted_ns = sum(loss.share * study.weight_ns(group) for group, loss in losses if group.profiles)
    # Kernels that overlap add up to more than the time for which any ran.
    busy_ns = study.time_ns(Cause.COMPUTE) if study.scopes else study.judged_ns
    worst = list(by_name.values())[:INSTANCES]

    def amount(time_ns: float) -> str:
        share = min(time_ns, busy_ns) / study.judged_ns
        return f"{units.percent(share)} of the {'window' if study.scopes else 'profiled time'}"

    savings = tuple(KernelSaving(group.name, *group.packed, loss.share) for group, loss in losses)
    draft = Draft(
        title=rule.title,
        seen=f"{amount(affected_ns)} goes to {units.count(len(by_name), 'kernel')} {rule.seen}.",
        why=rule.why,
        confidence="measured" if 2 * counted_ns >= lost_ns else "inferred",
        facts=tuple(
            fact(
                study.short_names[own[0][0].name],
                f"{amount(sum(study.weight_ns(group) for group, _ in own))}; {own[0][1].note}",
            )
            for own in worst
        ),
        actions=in_framework(study, rule.advice),
        confirm=rule.confirm,
        fixes=(Fix(FixKind.KERNELS, savings=savings),),
        assumption="the change wins half of these kernels' headroom" if study.scopes else "all the headroom is won",
    )
    instances = sorted(filter(None, (_instance(study, own[0][0]) for own in worst)), key=lambda own: -own.duration_ns)
    return Found(rule.id, Cause.COMPUTE, min(round(lost_ns), busy_ns), draft, tuple(instances))


def run_kernel_rules(study: Study) -> list[tuple[Check, Found | None]]:
    groups = [
        group
        for group in study.kernels.groups
        if study.weight_ns(group) and group.family not in ("graph", "collective")
    ]
    groups = sorted(groups, key=lambda group: -study.weight_ns(group))[:MAX_JUDGED_GROUPS]
    total_ns = sum(map(study.weight_ns, groups))
    outcomes: list[tuple[Check, Found | None]] = []
    for rule in KERNEL_RULES:
        losses, unjudged_ns = _losses(rule, study, groups)
        found = _found(rule, study, losses) if losses else None
        share = found.cost_ns / study.judged_ns if found else 0
        amount = f"At most {units.percent(share)} of the time." if share else "None seen."
        if share >= MIN_FINDING_SHARE:
            outcomes.append(
                (Check(id=rule.id, name=rule.name, status="found", reason=amount, capture_flag=None), found)
            )
        elif not groups or unjudged_ns > MAX_UNJUDGED_SHARE * total_ns or study.opaque_graphs:
            needs = (
                "a trace"
                if rule is fusable_chain.RULE and not study.scopes
                else "Nsight Compute's counters (--set full)"
            )
            reason = (
                "The kernels inside CUDA graphs were not recorded." if study.opaque_graphs else f"It needs {needs}."
            )
            flag = "--cuda-graph-trace=node" if study.opaque_graphs else None
            outcomes.append(
                (Check(id=rule.id, name=rule.name, status="not_checkable", reason=reason, capture_flag=flag), None)
            )
        else:
            outcomes.append((Check(id=rule.id, name=rule.name, status="clear", reason=amount, capture_flag=None), None))
    return outcomes
