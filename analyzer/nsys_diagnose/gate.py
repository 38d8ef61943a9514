"""Limits that fail a build."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nsys_diagnose import units
from nsys_diagnose.causes import LABELS, Cause
from nsys_diagnose.errors import OptionError

if TYPE_CHECKING:
    from nsys_diagnose.comparison.result import Comparison
    from nsys_diagnose.result import Diagnosis, GateResult


@dataclass(frozen=True, kw_only=True)
class Gate:
    """Shares run from 0 to 1. A limit that the trace cannot check fails, so that a broken capture never passes."""

    max_idle: float | None = None
    max_share: Mapping[str, float] = field(default_factory=dict)
    max_step_ns: int | None = None
    baseline: "str | os.PathLike[str] | Diagnosis | None" = None
    max_regression: float | None = None

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.max_share) - set(Cause)):
            raise OptionError(f"there is no cause called {unknown[0]!r}; the causes are {', '.join(Cause)}")
        if not all(0 <= share <= 1 for share in (self.max_idle or 0, *self.max_share.values())):
            raise OptionError("a limit on a share must lie between 0 and 1; write 0.2 or 20%")
        if not ((self.max_regression or 0) >= 0 and (self.max_step_ns is None or self.max_step_ns > 0)):
            raise OptionError("a limit on time must be positive")
        if (self.baseline is None) != (self.max_regression is None):
            raise OptionError("--baseline and --max-regression go together; give both")


def _exact(share: float) -> str:
    return f"{share * 100:.4g}%"


def _share_failures(gate: Gate, diagnosis: "Diagnosis") -> Iterator[str]:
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
            yield f"The share of {LABELS[cause]} is {_exact(share)}, over the limit of {_exact(limit)}."


def _step_failures(gate: Gate, diagnosis: "Diagnosis") -> Iterator[str]:
    if gate.max_step_ns is None:
        return
    if diagnosis.steps is None:
        yield "The step time cannot be checked: no steps were found. Give --step-marker."
    elif diagnosis.steps.mean_ns > gate.max_step_ns:
        step, limit = units.duration(diagnosis.steps.mean_ns), units.duration(gate.max_step_ns)
        yield f"A step takes {step}, over the limit of {limit}."


def _baseline_failures(limit: float, comparison: "Comparison") -> Iterator[str]:
    if (speedup := comparison.speedup) is None:
        yield f"The baseline cannot be checked. {comparison.summary}"
    elif set(comparison.before.gpus) != set(comparison.after.gpus):
        yield "The baseline cannot be checked: it ran on another model of GPU."
    elif (slowdown := 1 / speedup.expected - 1) > limit:
        doubt = "" if speedup.high < 1 else " Its steps vary enough for that to be noise: capture more of them."
        yield f"The run is {_exact(slowdown)} slower than the baseline, over the limit of {_exact(limit)}.{doubt}"


def judge(gate: Gate, diagnosis: "Diagnosis", comparison: "Comparison | None") -> "GateResult":
    """`comparison` is of the baseline with this run."""
    from nsys_diagnose.result import GateResult

    failures = [*_share_failures(gate, diagnosis), *_step_failures(gate, diagnosis)]
    notes: tuple[str, ...] = ()
    if comparison and gate.max_regression is not None:
        failures += _baseline_failures(gate.max_regression, comparison)
        notes = (f"Against the baseline: {comparison.summary}", *comparison.caveats)
    return GateResult(passed=not failures, failures=tuple(failures), notes=notes)
