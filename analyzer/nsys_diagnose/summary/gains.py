"""Rank findings by the time that fixing them saves, and work out the joint plan."""

from dataclasses import dataclass

from nsys_diagnose import units
from nsys_diagnose.causes import LABELS, Cause
from nsys_diagnose.errors import OptionError
from nsys_diagnose.fixes import WORTHWHILE, Fix, FixKind
from nsys_diagnose.result import Fact, Finding, PlanStep, ReplayCheck, Speedup, WhatIf
from nsys_diagnose.rules.base import Found
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.replay.predict import MIN_TIME_LEFT

FASTER_GPU_WORTHWHILE = 1.2  # twice the kernel speed for less than this is a poor purchase
KNOCK_ON_RATIO = 1.3  # a saving this far over its cost looks like a mistake unless it is explained
PLAN_LENGTH = 3  # after three changes, a new profile says more than a prediction
MIN_SAMPLED_COST = 0.5  # a replayed sample that holds less of a cause than this, pro rata, cannot speak for it
DIGITS = 4  # decimals kept; finer than any prediction is good to


@dataclass(frozen=True)
class Gains:
    findings: tuple[Finding, ...]
    plan: tuple[PlanStep, ...]
    plan_fixes: tuple[Fix, ...]
    not_worth_doing: tuple[Fact, ...]


def _replayed(study: Study, fixes: tuple[Fix, ...]) -> Speedup:
    prediction = study.replay.predict(fixes)
    expected, low, high = (round(value, DIGITS) for value in (prediction.expected, prediction.low, prediction.high))
    return Speedup(expected=expected, low=low, high=high, method="replay")


def _step_after(study: Study, speedup: Speedup) -> int | None:
    return round(study.step_ns / speedup.expected) if study.step_ns else None


def _replayable(study: Study, found: Found) -> bool:
    if not found.draft.fixes or not study.scopes or not study.replay.trusted:
        return False
    spans = [(scope.timeline.ledger, study.replay.sample.spans[scope.timeline.index]) for scope in study.scopes]
    sampled_ns = sum(ledger.by_cause(span)[found.cause] for ledger, span in spans)
    return sampled_ns >= MIN_SAMPLED_COST * found.cost_ns * sum(span.length_ns for _, span in spans) / study.window_ns


def _speedup(study: Study, found: Found) -> Speedup | None:
    if study.too_much_lost:
        return None
    if _replayable(study, found):
        return _replayed(study, found.draft.fixes)
    if found.draft.assumption is None:
        return None
    removed = max((1 - 1 / fix.factor for fix in found.draft.fixes), default=found.draft.removable)
    ceiling = round(1 / max(1 - removed * found.cost_ns / study.judged_ns, MIN_TIME_LEFT), DIGITS)
    return Speedup(expected=ceiling, low=1.0, high=ceiling, method="ceiling")


def _knock_on(study: Study, found: Found, speedup: Speedup | None) -> Fact | None:
    if speedup is None or 1 - 1 / speedup.expected <= KNOCK_ON_RATIO * found.cost_ns / study.judged_ns:
        return None
    value = "The fix also lets the host run further ahead, which hides idle time that the ledger gives to other causes."
    return Fact(label="Why the gain exceeds the cost", value=value)


def _plan(study: Study, ranked: list[tuple[Found, Speedup | None]]) -> tuple[tuple[PlanStep, ...], tuple[Fix, ...]]:
    """Fixes are replayed together, since one can mask another or make it pointless."""
    steps: list[PlanStep] = []
    fixes: tuple[Fix, ...] = ()
    for found, alone in ranked:
        if alone is None or alone.method != "replay" or len(steps) == PLAN_LENGTH:
            continue
        joint = (*fixes, *found.draft.fixes)
        if (added := study.replay.time_left(fixes) / study.replay.time_left(joint)) >= WORTHWHILE:
            fixes, speedup = joint, _replayed(study, joint)
            after = study.replay.bottleneck_after(fixes).value
            steps.append(
                PlanStep(
                    finding=found.id,
                    speedup=speedup,
                    added=round(added, DIGITS),
                    step_ns=_step_after(study, speedup),
                    next_bottleneck=after,
                )
            )
    return tuple(steps), fixes


def _not_worth_doing(study: Study, findings: tuple[Finding, ...]) -> tuple[Fact, ...]:
    found = []
    if study.time_ns(Cause.COMPUTE) and not study.too_much_lost and study.replay.trusted:
        doubled = (Fix(FixKind.KERNELS, factor=2),)
        if (speedup := max(1 / study.replay.time_left(doubled), 1)) < FASTER_GPU_WORTHWHILE:
            limit = LABELS[study.replay.bottleneck_after(doubled)]
            value = f"Kernels twice as fast would give {units.factor(speedup)}, with {limit} as the limit."
            found.append(Fact(label="A faster GPU, or faster kernels", value=value))
    if study.share(Cause.DATA_STALL) > max(study.share(Cause.COMPUTE), study.share(Cause.LAUNCH_OVERHEAD)):
        found.append(Fact(label="A larger batch", value="The loader is the limit, and its work grows with the batch."))
    return tuple(found) + tuple(
        Fact(label=finding.title, value=f"It would give {units.factor(finding.speedup.expected)}.")
        for finding in findings
        if finding.speedup and not finding.worth_fixing
    )


def rank(study: Study, all_found: list[Found], gpu_hour_price: float | None) -> Gains:
    if not study.judged_ns:
        return Gains((), (), (), ())
    ranked = [(found, _speedup(study, found)) for found in all_found]

    def order(item: tuple[Found, Speedup | None]) -> tuple[float, int]:
        found, speedup = item
        # Time that the trace cannot explain has no gain, but the more there is, the less the rest can be trusted.
        saved = 1 - 1 / speedup.expected if speedup else study.share(found.cause) / 2
        if study.too_much_lost and found.cause == Cause.UNEXPLAINED:
            saved = 1
        return -round(saved, 3), -found.cost_ns

    ranked.sort(key=order)
    plan, plan_fixes = _plan(study, ranked)
    findings = tuple(
        Finding(
            id=found.id,
            cause=found.cause.value,
            title=found.draft.title,
            seen=found.draft.seen,
            why=found.draft.why,
            confidence=found.draft.confidence,
            cost_ns=found.cost_ns,
            share=round(found.cost_ns / study.judged_ns, 2 * DIGITS),
            speedup=speedup,
            saving_per_hour=round(gpu_hour_price * len(study.scopes) * (1 - 1 / speedup.expected), DIGITS)
            if gpu_hour_price and speedup and study.scopes
            else None,
            assumption=found.draft.assumption,
            worth_fixing=bool(speedup and speedup.expected >= WORTHWHILE)
            or any(step.finding == found.id for step in plan),
            facts=tuple(filter(None, (*found.draft.facts, _knock_on(study, found, speedup)))),
            instances=found.instances,
            frames=found.draft.frames,
            actions=found.draft.actions,
            confirm=found.draft.confirm,
        )
        for found, speedup in ranked
    )
    return Gains(findings, plan, plan_fixes, _not_worth_doing(study, findings))


def what_if(study: Study, fixes: tuple[Fix, ...]) -> WhatIf | None:
    if not fixes:
        return None
    if not study.window_ns:
        raise OptionError("a what-if needs a trace with GPU work; run without it to see how to capture again")
    for fix in fixes:
        study.replay.check(fix)
    speedup = _replayed(study, fixes)
    after = study.replay.bottleneck_after(fixes).value
    return WhatIf(
        changes=tuple(fix.shown(study.names.redact) for fix in fixes),
        without_effect=tuple(
            fix.shown(study.names.redact) for fix in fixes if fix.factor != 1 and not study.replay.affects(fix)
        ),
        speedup=speedup,
        step_ns=_step_after(study, speedup),
        next_bottleneck=after,
    )


def replay_check(study: Study) -> ReplayCheck | None:
    if not study.window_ns:
        return None
    replay = study.replay
    return ReplayCheck(
        error=round(replay.error, DIGITS) + 0.0,  # adding zero turns -0.0 into 0.0
        carried_share=round(max(replay.carried_share, 0.0), DIGITS),
        operation_count=replay.sample.ops.height,
        window_share=round(
            sum(max(span.length_ns, 0) for span in replay.sample.spans.values()) / study.window_ns, DIGITS
        ),
        trusted=replay.trusted,
    )
