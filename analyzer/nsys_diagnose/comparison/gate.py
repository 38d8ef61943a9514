"""Check a diagnosis against the limits of a `Gate`."""

from collections.abc import Iterator

from nsys_diagnose.core import units
from nsys_diagnose.model.causes import CAUSES
from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.gate import Gate
from nsys_diagnose.model.result import DiagnosisFields, GateResult


def _exact(share: float) -> str:
    return f"{share * 100:.4g}%"


def _share_failures(gate: Gate, diagnosis: DiagnosisFields) -> Iterator[str]:
    if gate.max_idle is None and not gate.max_share:
        return
    if diagnosis.verdict.bottleneck in ("inconclusive", "no_gpu_activity"):
        yield f"The shares cannot be checked. {diagnosis.verdict.summary}"
        return
    window_ns = sum(device.window_ns for device in diagnosis.devices)
    idle = 1 - sum(device.busy_ns for device in diagnosis.devices) / window_ns
    if gate.max_idle is not None and idle > gate.max_idle:
        yield f"The GPU is idle {_exact(idle)} of the time, over the limit of {_exact(gate.max_idle)}."
    for cause, limit in gate.max_share.items():
        if (share := sum(device.ledger_ns[cause] for device in diagnosis.devices) / window_ns) > limit:
            yield f"The share of {CAUSES[cause].label} is {_exact(share)}, over the limit of {_exact(limit)}."


def _step_failures(gate: Gate, diagnosis: DiagnosisFields) -> Iterator[str]:
    if gate.max_step_ns is None:
        return
    if diagnosis.steps is None:
        yield "The step time cannot be checked: no steps were found. Give --step-marker."
    elif diagnosis.steps.mean_ns > gate.max_step_ns:
        step, limit = units.duration(diagnosis.steps.mean_ns), units.duration(gate.max_step_ns)
        yield f"A step takes {step}, over the limit of {limit}."


def _baseline_failures(limit: float, comparison: ComparisonFields) -> Iterator[str]:
    if (speedup := comparison.speedup) is None:
        yield f"The baseline cannot be checked. {comparison.summary}"
    elif set(comparison.before.gpus) != set(comparison.after.gpus):
        yield "The baseline cannot be checked: it ran on another model of GPU."
    elif (slowdown := 1 / speedup.expected - 1) > limit:
        doubt = "" if speedup.high < 1 else " Its steps vary enough for that to be noise: capture more of them."
        yield f"The run is {_exact(slowdown)} slower than the baseline, over the limit of {_exact(limit)}.{doubt}"


def judge(gate: Gate, diagnosis: DiagnosisFields, comparison: ComparisonFields | None) -> GateResult:
    """`comparison` is of the baseline with this run."""
    failures = [*_share_failures(gate, diagnosis), *_step_failures(gate, diagnosis)]
    notes: tuple[str, ...] = ()
    if comparison and gate.max_regression is not None:
        failures += _baseline_failures(gate.max_regression, comparison)
        notes = (f"Against the baseline: {comparison.summary}", *comparison.caveats)
    return GateResult(passed=not failures, failures=tuple(failures), notes=notes)
