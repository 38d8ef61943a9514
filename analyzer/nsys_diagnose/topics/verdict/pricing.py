"""Give each finding its gain."""

from dataclasses import replace
from typing import NamedTuple, Protocol

from nsys_diagnose.core import units
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.rule import MAJORITY_SHARE, START_UP_CAUSES, Detection, Variant
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import WORTHWHILE, Shorten, predicted_factor, savings_of, work_of
from nsys_diagnose.model.ledger import MINOR_SHARE
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.speedup import Speedup
from nsys_diagnose.program.pacing import Pace
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import Basis, ceiling, speedup_of
from nsys_diagnose.replay.predict import Replay
from nsys_diagnose.replay.scenarios import EXPECTED, OPTIMISTIC
from nsys_diagnose.replay.stretch import MIN_TIME_LEFT
from nsys_diagnose.topics.kernels.kernels import Kernels
from nsys_diagnose.topics.lines import LineNeeds

SURPRISING_GAIN_RATIO = 1.3  # a saving this far over its cost looks like a mistake unless it is explained
MIN_SAMPLED_COST = 0.5  # a replayed sample that holds less of a cause than this, pro rata, cannot speak for it
MIN_SAVED_COST = 0.75  # of a cost; if a replay saves less, something else takes up the time
_SHORTEN_KERNELS = (Cause.COMPUTE, Cause.UNIFIED_MEMORY)


class GainNeeds(LineNeeds, Protocol):
    kernels: Kernels
    pace: Pace | None
    detections: list[Detection]


class Priced(NamedTuple):
    """A finding with the gain of its fix alone."""

    detection: Detection
    speedup: Speedup | None = None
    saved_share: float = 0
    """Of the time, what to count on: for a ceiling, that is about half of the most."""
    is_replayed: bool = False
    counted_under: str | None = None


def _cost_share(run: GainNeeds, detection: Detection) -> float:
    """Of the time that a speed-up is of. For a server, that is the time in which it works."""
    return detection.cost_ns / max(run.window.working_ns if run.window.gpus else run.kernels.analysed_ns, 1)


def _is_sampled(window: Window, replay: Replay, detection: Detection) -> bool:
    """Whether the replayed steps hold enough of a finding to speak for it."""
    if isinstance(first := detection.recommendation.fixes[0], Shorten):
        whole_ns = sum(
            gpu.parts.clip(first.spans[gpu.index]).total_ns for gpu in window.gpus if gpu.index in first.spans
        )
        return replay.sampled_share_of(first.spans) >= MIN_SAMPLED_COST * whole_ns / window.total_ns
    causes = detection.cost.causes if detection.cost else (detection.cause,)
    return sum(map(replay.sampled_share, causes)) >= MIN_SAMPLED_COST * detection.cost_ns / window.total_ns


def _alone(run: GainNeeds, detection: Detection) -> Priced:
    window, replay, proposed = run.window, run.replay, detection.recommendation
    # Beside start-up, any other gain would look far smaller than it is in a warm run.
    is_cold = window.is_cold if detection.cause in START_UP_CAUSES else window.mostly_starts_up
    if not proposed.fixes or run.lost.too_many or is_cold:
        return Priced(detection)
    if replay and replay.reproduces and _is_sampled(window, replay, detection):
        # With much of its path unexplained, a replay is believed only where it agrees with the ledger.
        most_saved, cost = 1 - replay.time_left(proposed.fixes, OPTIMISTIC), _cost_share(run, detection)
        if replay.trusted or MAJORITY_SHARE * cost <= most_saved <= SURPRISING_GAIN_RATIO * cost:
            # The replay's gaps have their kind's mean length, so it can fall a little short of a cost that all goes.
            all_goes = proposed.basis == Basis.BOUNDED and MIN_SAVED_COST * cost <= most_saved < cost < MINOR_SHARE
            least = max(detection.seen_speedup, 1 / (1 - cost) if all_goes else 1)
            speedup = speedup_of(replay, proposed.fixes, proposed.basis, least)
            return Priced(detection, speedup, max(1 - replay.time_left(proposed.fixes), 0), is_replayed=True)
    if run.pace:
        return Priced(detection)  # only the replay knows which work lies outside the paced loop
    floor = 0 if detection.cause in _SHORTEN_KERNELS else window.busiest_share
    left = max(1 - _cost_share(run, detection), floor, MIN_TIME_LEFT)
    detection = replace(detection, recommendation=replace(proposed, assumption="all of this cost goes"))
    return Priced(detection, ceiling(1 / left), (1 - left) / 2)


def _counted_once(run: GainNeeds, own: Priced, every: list[Priced]) -> Priced:
    """Another fix takes over this one's gain only if it saves most of this cost, and so is worth making."""
    least_saved = max(MAJORITY_SHARE * _cost_share(run, own.detection), 1 - 1 / WORTHWHILE)
    causes = own.detection.recommendation.counted_under
    covering = [
        other
        for other in every
        if other.detection.cause in causes
        and not other.detection.recommendation.counted_under
        and other.saved_share >= least_saved
    ]
    if not covering:
        return own
    return Priced(own.detection, counted_under=max(covering, key=lambda other: other.saved_share).detection.id)


def price(run: GainNeeds) -> list[Priced]:
    every = [_alone(run, detection) for detection in run.detections]
    return [_counted_once(run, own, every) for own in every]


def _variant_fact(run: GainNeeds, variant: Variant) -> Fact | None:
    assert run.replay
    gain = speedup_of(run.replay, variant.fixes, variant.basis)
    value = f"would give {'at most ' * (gain.method == 'ceiling')}{predicted_factor(gain.expected)}"
    if gain.method not in ("replay", "estimate"):
        return fact(variant.label, f"{value}, with no other fix", speedup=gain.expected)
    value += f" ({units.factor(gain.low)[:-1]} to {units.factor(gain.high)}), with no other fix"
    return fact(variant.label, value, speedup=gain.expected, low_speedup=gain.low, high_speedup=gain.high)


def gain_facts(run: GainNeeds, priced: Priced, every: list[Priced]) -> list[Fact | None]:
    """What the change's other forms would give, and why a gain is more than its cost."""
    if not priced.is_replayed:
        return []
    proposed = priced.detection.recommendation
    facts = [_variant_fact(run, variant) for variant in proposed.variants]
    covered = (own.detection for own in every if own.counted_under == priced.detection.id)
    cost_share = sum(_cost_share(run, own) for own in (priced.detection, *covered))
    assert run.replay
    # A what-if takes on only a part of its cost, so it is its top that compares with all of that.
    saved = 1 - run.replay.time_left(proposed.fixes, OPTIMISTIC if proposed.basis == Basis.ASSUMED else EXPECTED)
    if work_of(proposed.fixes) != 1 or saved <= SURPRISING_GAIN_RATIO * cost_share:
        return facts
    why = "The same change also removes or hides time that is listed under other causes or findings."
    if any(saving.launches_gone.expected for saving in savings_of(proposed.fixes)):
        why = "The change also removes launches, and the idle time between them."
    exceeds = "can exceed" if proposed.basis == Basis.ASSUMED else "exceeds"
    return [*facts, fact(f"Why the gain {exceeds} the cost", why)]
