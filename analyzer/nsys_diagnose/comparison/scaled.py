"""A run's times, in the unit that both runs are compared in."""

from dataclasses import dataclass
from functools import cached_property

from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.result import DiagnosisFields


def step_or_window_ns(run: DiagnosisFields) -> float:
    return (
        run.steps.mean_ns if run.steps else sum(device.window_ns for device in run.devices) / max(len(run.devices), 1)
    )


@dataclass(frozen=True)
class ScaledRun:
    diagnosis: DiagnosisFields
    scale: float = 1.0
    """How many of its steps do the work of one step of the earlier run."""
    whole: bool = False
    """Whether the unit is the whole run, with what comes before and after the window."""

    @cached_property
    def _ledgers_ns(self) -> list[dict[str, int]]:
        devices = self.diagnosis.devices
        outside = [ledger for device in devices for ledger in (device.before_ns, device.after_ns)] if self.whole else []
        return [device.ledger_ns for device in devices] + outside

    @cached_property
    def _total_ns(self) -> int:
        return max(sum(sum(ledger.values()) for ledger in self._ledgers_ns), 1)

    @cached_property
    def time_ns(self) -> float:
        if self.whole:
            return self._total_ns / len(self.diagnosis.devices)
        return step_or_window_ns(self.diagnosis) * self.scale

    def scaled_ns(self, total_ns: float) -> int:
        """Scale a total over all GPUs to one GPU and `time_ns`."""
        return round(total_ns * self.time_ns / self._total_ns)

    @cached_property
    def ledger_ns(self) -> dict[str, int]:
        return {
            cause.value: self.scaled_ns(sum(ledger.get(cause, 0) for ledger in self._ledgers_ns)) for cause in Cause
        }
