"""The critical path of a typical step."""

from collections import defaultdict

import numpy as np

from nsys_diagnose.core.mappings import largest, sums
from nsys_diagnose.findings import names
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.figures import excess_stall
from nsys_diagnose.model.host_results import PathRange, StepPath
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.critical_path import CriticalPath

LISTED_RANGES = 12  # beyond these, a range is a sliver of the path


def _apportioned(shares: list[float], length_ns: int) -> list[int]:
    """Whole nanoseconds that add up to the length."""
    return list(map(int, np.diff(np.round(np.cumsum([0, *shares]) / sum(shares) * length_ns))))


def _ranges(path: CriticalPath, length_ns: int) -> tuple[PathRange, ...]:
    by_range = sorted(path.by_range.items(), key=str)
    totals = sums((label, share) for (label, _), share in by_range if label is not None)
    listed = sorted(totals, key=lambda label: -totals[label])[:LISTED_RANGES]
    causes: dict[str | None, defaultdict[Cause, float]] = {label: defaultdict(float) for label in (*listed, None)}
    for (label, cause), share in by_range:
        causes[label if label in causes else None][cause] += share
    rows = [(label, shares) for label, shares in causes.items() if shares] if listed else []
    times_ns = _apportioned([sum(shares.values()) for _, shares in rows], length_ns) if rows else []
    return tuple(
        PathRange(name=label and names.range(label), time_ns=time_ns, cause=max(shares, key=shares.__getitem__).value)
        for (label, shares), time_ns in zip(rows, times_ns, strict=True)
    )


def path_table(window: Window, path: CriticalPath) -> StepPath | None:
    if not path.by_cause:
        return None
    parts = [own.window for own in window.stretches if own.window.gpus] or [window]
    whole_ns = sum(own.elapsed_ns for own in parts)
    length_ns = round(window.per_step(window.working_ns) or whole_ns)
    causes = dict(largest(path.by_cause, len(path.by_cause)))
    times_ns = _apportioned(list(causes.values()), length_ns)
    cause_ns = {cause.value: time_ns for cause, time_ns in zip(causes, times_ns, strict=True) if time_ns}
    stalls = [gpu.by_cause[Cause.DATA_STALL] / max(gpu.parts.total_ns, 1) for gpu in window.gpus]
    return StepPath(
        is_step=window.step_ns is not None,
        length_ns=length_ns,
        cause_ns=cause_ns,
        excess_stall=excess_stall(cause_ns, stalls),
        ranges=_ranges(path, length_ns),
    )
