"""Rank findings by the time that fixing them saves, and work out the joint plan."""

from dataclasses import dataclass

from nsys_diagnose.analysis.compute.kernels import Kernels
from nsys_diagnose.analysis.replay.predict import MIN_TIME_LEFT, Replay
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.lost_records import LostRecords
from nsys_diagnose.core import units
from nsys_diagnose.findings.rules.base import MIN_FINDING_SHARE, START_UP_CAUSES, Detection
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import WORTHWHILE, Fix, FixKind
from nsys_diagnose.model.result import Fact, Finding, PlanStep, Speedup

FASTER_GPU_WORTHWHILE = 1.2  # twice the kernel speed for less than this is a poor purchase
SURPRISING_GAIN_RATIO = 1.3  # a saving this far over its cost looks like a mistake unless it is explained
PLAN_LENGTH = 3  # after three changes, a new profile says more than a prediction
MIN_SAMPLED_COST = 0.5  # a replayed sample that holds less of a cause than this, pro rata, cannot speak for it
DIGITS = 4  # decimals kept; finer than any prediction is good to


@dataclass(frozen=True)
class Gains:
    findings: tuple[Finding, ...]
    plan: tuple[PlanStep, ...]
    plan_fixes: tuple[Fix, ...]
    not_worth_doing: tuple[Fact, ...]


def replayed_speedup(replay: Replay, fixes: tuple[Fix, ...]) -> Speedup:
    prediction = replay.predict(fixes)
    expected, low, high = (round(value, DIGITS) for value in (prediction.expected, prediction.low, prediction.high))
    return Speedup(expected=expected, low=low, high=high, method="replay")


def step_after_ns(window: Window, speedup: Speedup) -> int | None:
    return round(window.step_ns * window.working_ns / window.total_ns / speedup.expected) if window.step_ns else None


def _shortened_ns(window: Window, kernels: Kernels) -> int:
    """The time that a speed-up is of. For a server, that is the time in which it works."""
    return max(window.working_ns if window.gpus else kernels.judged_ns, 1)


def _assumption(window: Window, detection: Detection, speedup: Speedup | None) -> str | None:
    assumption = detection.draft.assumption
    if assumption and speedup and window.share(Cause.WAITING_FOR_REQUESTS) >= MIN_FINDING_SHARE:
        return f"{assumption}; requests then take less time, and arrive no more often"
    return assumption


def _replayable(window: Window, replay: Replay, detection: Detection) -> bool:
    if not detection.draft.fixes or not replay.trusted:
        return False
    spans = [(gpu.ledger, replay.sample.spans[gpu.index]) for gpu in window.gpus]
    sampled_ns = sum(ledger.by_cause(span)[detection.cause] for ledger, span in spans)
    return (
        sampled_ns >= MIN_SAMPLED_COST * detection.cost_ns * sum(span.length_ns for _, span in spans) / window.total_ns
    )


def _speedup(
    window: Window, lost: LostRecords, kernels: Kernels, replay: Replay | None, detection: Detection
) -> Speedup | None:
    if lost.too_many or (window.is_cold and detection.cause in START_UP_CAUSES):
        return None
    if replay and _replayable(window, replay, detection):
        return replayed_speedup(replay, detection.draft.fixes)
    if detection.draft.assumption is None:
        return None
    removed = max((1 - 1 / fix.factor for fix in detection.draft.fixes), default=detection.draft.removable)
    ceiling = round(1 / max(1 - removed * detection.cost_ns / _shortened_ns(window, kernels), MIN_TIME_LEFT), DIGITS)
    return Speedup(expected=ceiling, low=1.0, high=ceiling, method="ceiling")


def _gain_beyond_cost(window: Window, kernels: Kernels, detection: Detection, speedup: Speedup | None) -> Fact | None:
    if speedup is None or 1 - 1 / speedup.expected <= SURPRISING_GAIN_RATIO * detection.cost_ns / _shortened_ns(
        window, kernels
    ):
        return None
    value = "The fix also lets the host run further ahead, which hides idle time that the ledger gives to other causes."
    return Fact(label="Why the gain exceeds the cost", value=value)


def _plan(
    window: Window, replay: Replay, ranked: list[tuple[Detection, Speedup | None]]
) -> tuple[tuple[PlanStep, ...], tuple[Fix, ...]]:
    """Fixes are replayed together, since one can mask another or make it pointless."""
    steps: list[PlanStep] = []
    fixes: tuple[Fix, ...] = ()
    for detection, alone in ranked:
        if alone is None or alone.method != "replay" or len(steps) == PLAN_LENGTH:
            continue
        joint = (*fixes, *detection.draft.fixes)
        if (added := replay.time_left(fixes) / replay.time_left(joint)) >= WORTHWHILE:
            fixes, speedup = joint, replayed_speedup(replay, joint)
            after = replay.bottleneck_after(fixes).value
            steps.append(
                PlanStep(
                    finding=detection.id,
                    speedup=speedup,
                    added=round(added, DIGITS),
                    step_ns=step_after_ns(window, speedup),
                    next_bottleneck=after,
                )
            )
    return tuple(steps), fixes


def _not_worth_doing(
    window: Window, lost: LostRecords, replay: Replay | None, findings: tuple[Finding, ...]
) -> tuple[Fact, ...]:
    facts = []
    if window.time_ns(Cause.COMPUTE) and not lost.too_many and replay and replay.trusted:
        doubled = (Fix(FixKind.KERNELS, factor=2),)
        if (speedup := max(1 / replay.time_left(doubled), 1)) < FASTER_GPU_WORTHWHILE:
            limit = replay.bottleneck_after(doubled).label
            value = f"Kernels twice as fast would give {units.factor(speedup)}, with {limit} as the limit."
            facts.append(
                Fact(label="A faster GPU, or faster kernels", value=value, numbers={"speedup": round(speedup, DIGITS)})
            )
    if window.share(Cause.DATA_STALL) > max(window.share(Cause.COMPUTE), window.share(Cause.LAUNCH_OVERHEAD)):
        facts.append(Fact(label="A larger batch", value="The loader is the limit, and its work grows with the batch."))
    return tuple(facts) + tuple(
        Fact(
            label=finding.title,
            value=f"It would give {units.factor(finding.speedup.expected)}.",
            numbers={"speedup": finding.speedup.expected},
        )
        for finding in findings
        if finding.speedup and not finding.worth_fixing
    )


def rank(
    window: Window,
    lost: LostRecords,
    kernels: Kernels,
    replay: Replay | None,
    detections: list[Detection],
    gpu_hour_price: float | None,
) -> Gains:
    if not kernels.judged_ns:
        return Gains((), (), (), ())
    ranked = [(detection, _speedup(window, lost, kernels, replay, detection)) for detection in detections]

    def order(item: tuple[Detection, Speedup | None]) -> tuple[float, int]:
        detection, speedup = item
        # Time that the trace cannot explain has no gain, but the more there is, the less the rest can be trusted.
        saved = 1 - 1 / speedup.expected if speedup else window.share(detection.cause) / 2
        if lost.too_many and detection.cause == Cause.UNEXPLAINED:
            saved = 1
        return -round(saved, 3), -detection.cost_ns

    ranked.sort(key=order)
    plan, plan_fixes = _plan(window, replay, ranked) if replay else ((), ())
    findings = tuple(
        Finding(
            id=detection.id,
            cause=detection.cause.value,
            title=detection.draft.title,
            seen=detection.draft.seen,
            why=detection.draft.why,
            confidence=detection.draft.confidence,
            cost_ns=detection.cost_ns,
            share=round(detection.cost_ns / kernels.judged_ns, 2 * DIGITS),
            speedup=speedup,
            saving_per_hour=round(
                gpu_hour_price * len(window.gpus) * window.working_ns / window.total_ns * (1 - 1 / speedup.expected),
                DIGITS,
            )
            if gpu_hour_price and speedup and window.gpus
            else None,
            assumption=_assumption(window, detection, speedup),
            worth_fixing=bool(speedup and speedup.expected >= WORTHWHILE)
            or any(step.finding == detection.id for step in plan),
            facts=tuple(filter(None, (*detection.draft.facts, _gain_beyond_cost(window, kernels, detection, speedup)))),
            instances=detection.instances,
            frames=detection.draft.frames,
            actions=detection.draft.actions,
            confirm=detection.draft.confirm,
        )
        for detection, speedup in ranked
    )
    return Gains(findings, plan, plan_fixes, _not_worth_doing(window, lost, replay, findings))
