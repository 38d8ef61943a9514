"""What the same work costs before and after."""

from collections.abc import Iterator

from nsys_diagnose.core.units import HOUR
from nsys_diagnose.model.comparison import CostChange, RunSummary
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.model.speedup import Speedup

MILLION = 10**6


def cost_changes(
    earlier: DiagnosisFields, later: DiagnosisFields, before: RunSummary, speedup: Speedup | None
) -> Iterator[CostChange]:
    one, other = (run.utilisation.cost if run.utilisation else None for run in (earlier, later))
    if not (speedup and one and other and one.currency == other.currency):
        return
    ratio = other.gpu_hour_price * len(later.devices) / (one.gpu_hour_price * len(earlier.devices)) / speedup.expected
    each = one.gpu_hour_price * len(earlier.devices) * before.time_ns / HOUR
    if before.items_per_step:
        cost = each / before.items_per_step * MILLION
        yield CostChange(currency=one.currency, unit="million_items", before=cost, after=cost * ratio)
    else:
        yield CostChange(
            currency=one.currency, unit="step" if earlier.steps else "window", before=each, after=each * ratio
        )
    if not (known := earlier.cost):
        return
    if tokens := known.per_million_tokens:
        yield CostChange(currency=one.currency, unit="million_tokens", before=tokens.now, after=tokens.now * ratio)
    if samples := known.per_million_samples:
        yield CostChange(currency=one.currency, unit="million_samples", before=samples.now, after=samples.now * ratio)
    if whole := known.per_run:
        yield CostChange(currency=one.currency, unit="run", before=whole.now, after=whole.now * ratio)
