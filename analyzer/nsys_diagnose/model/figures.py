"""Figures that follow from other parts of a result. Both a diagnosis and the upgrade of a stored one fill them in."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import WORTHWHILE
from nsys_diagnose.model.host_results import ExcessStall
from nsys_diagnose.model.result import Device, PlanGain, PlanStep
from nsys_diagnose.model.speedup import Speedup

DIGITS = 8  # enough for a share of a long window, and for a product of two speed-ups
SHARED_BELOW = 0.9  # of its cause in the ledger; with more, a finding's cost and that entry read alike
MASKED_RATIO = 3  # a fix that gains this many times more after the others is masked by them
MIN_EXCESS_STALL = 0.1  # of a step; a smaller difference between the path and the ledger needs no explaining


def total_ledger(devices: Sequence[Device]) -> dict[str, int]:
    return {cause.value: sum(device.ledger_ns.get(cause, 0) for device in devices) for cause in Cause}


def share_in_other_causes(cause: str, share: float, ledger_share: float) -> float:
    """`ledger_share` is that of the finding's cause. A kernel finding's cost is not set against the ledger."""
    return 0.0 if cause == Cause.COMPUTE else round(max(share - ledger_share, 0.0), DIGITS)


def running_gain(added: Sequence[float], speedup: Speedup, step_ns: int | None) -> tuple[float, int | None]:
    """The product of what the plan's fixes add, and the step that goes with it as `step_ns` goes with `speedup`."""
    so_far = round(math.prod(added), DIGITS)
    return so_far, round(step_ns * speedup.expected / so_far) if step_ns and so_far else None


def plan_gain(plan: Sequence[PlanStep], finding_id: str, alone: Speedup | None) -> PlanGain | None:
    def gain(factor: float, last: PlanStep, how: Literal["after", "together"], others: Sequence[PlanStep]) -> PlanGain:
        findings, is_rough = tuple(step.finding for step in others), last.speedup.method == "ceiling"
        return PlanGain(expected=round(factor, DIGITS), relation=how, findings=findings, is_rough=is_rough)

    position = 0
    while position < len(plan) - 1:
        # A fix that adds nothing is made with those after it, up to the first that pays. They have one gain.
        last = next((end for end in range(position, len(plan)) if plan[end].added >= WORTHWHILE), len(plan) - 1)
        together = plan[position : last + 1]
        if len(together) > 1 and any(step.finding == finding_id for step in together):
            others = [step for step in together if step.finding != finding_id]
            return gain(math.prod(step.added for step in together), plan[last], "together", others)
        position = last + 1
    own = alone.expected if alone else 1
    for position, step in enumerate(plan[1:], 1):
        if step.finding == finding_id and (own < WORTHWHILE or step.added - 1 > MASKED_RATIO * (own - 1)):
            return gain(step.added, step, "after", plan[:position])
    return None


def excess_stall(path_ns: Mapping[str, int], gpu_shares: Sequence[float]) -> ExcessStall | None:
    """`gpu_shares` has each GPU's data stall, as a share of its window."""
    explained = path_ns.get(Cause.DATA_STALL, 0) / max(sum(path_ns.values()), 1) - MIN_EXCESS_STALL
    if not gpu_shares or explained < sum(gpu_shares) / len(gpu_shares):
        return None
    return "one_gpu" if explained < max(gpu_shares) else "saturated_loader"
