"""Which findings would change a kernel, so that a point on a roofline can lead to its advice."""

from collections import defaultdict
from collections.abc import Iterable

from nsys_diagnose.findings.rules.base import Detection
from nsys_diagnose.model.result import Finding


class KernelFindings:
    def __init__(self, findings: tuple[Finding, ...], detections: Iterable[Detection]) -> None:
        self._ranked = [finding.id for finding in findings]
        self._changed: defaultdict[str, set[tuple[str, tuple[int, int]]]] = defaultdict(set)
        for detection in detections:
            for saving in (saving for fix in detection.draft.fixes for saving in fix.savings):
                self._changed[saving.name].add((detection.id, (saving.grid, saving.block)))

    def of(self, name: str, packed: tuple[int, int] | None = None) -> tuple[str, ...]:
        """Their ids in rank order, for the launches with this grid and block, or else for any."""
        ids = {found for found, shape in self._changed.get(name, ()) if packed in (None, shape)}
        return tuple(found for found in self._ranked if found in ids)
