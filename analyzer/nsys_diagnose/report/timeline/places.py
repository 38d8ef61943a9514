"""The places on the timeline that the report links to, and whose events the page therefore keeps."""

from collections.abc import Iterator

import numpy as np

from nsys_diagnose.core.intervals import Span
from nsys_diagnose.core.units import US
from nsys_diagnose.model.detail import Detail
from nsys_diagnose.model.result import DiagnosisFields, Instance
from nsys_diagnose.report.timeline.thinning import Evidence

MIN_CONTEXT_NS = 100 * US  # around a short gap, enough to show the launches on either side
STEP_SHARE, PATH_SHARE = 0.25, 0.15  # of the budget of events; each is of use only if it is whole


def instance_span(diagnosis: DiagnosisFields, instance: Instance) -> Span:
    """An instance has the time of its own file, and the timeline that of the ranks together."""
    shift_ns = next((device.shift_ns for device in diagnosis.devices if device.key == instance.device), 0)
    return Span(instance.start_ns + shift_ns, instance.start_ns + shift_ns + instance.duration_ns)


def _step(detail: Detail, row: int) -> Span:
    assert detail.steps
    start_ns = int(detail.steps.start_ns[row])
    return Span(start_ns, start_ns + int(detail.steps.duration_ns[row]))


def typical_step(detail: Detail) -> Span | None:
    """The step nearest the mean, among those that the critical path runs through if there are any."""
    if (steps := detail.steps) is None:
        return None
    unlike_ns = np.abs(steps.duration_ns - steps.duration_ns.mean())
    path = path_span(detail) or Span(0, 0)
    middle_ns = steps.start_ns + steps.duration_ns // 2
    return _step(detail, int(np.lexsort((unlike_ns, (middle_ns < path.start_ns) | (middle_ns >= path.end_ns)))[0]))


def path_span(detail: Detail) -> Span | None:
    return Span(detail.path["start_ns"][0], detail.path["end_ns"][-1]) if detail.path.height else None


def evidence(diagnosis: DiagnosisFields, detail: Detail) -> Iterator[Evidence]:
    """Most wanted first: a typical step, every finding's worst instance, the slow steps, and then the rest."""

    def instances(wanted: slice) -> Iterator[Evidence]:
        for finding in diagnosis.findings:
            for instance in finding.instances[wanted]:
                span = instance_span(diagnosis, instance)
                margin_ns = max(span.length_ns // 2, MIN_CONTEXT_NS)
                yield Evidence(Span(span.start_ns - margin_ns, span.end_ns + margin_ns))
                yield Evidence(span)  # whose ends the wider one may have left out

    if step := typical_step(detail):
        yield Evidence(step, STEP_SHARE)
    yield from instances(slice(1))
    if diagnosis.steps and detail.steps:
        for slow in diagnosis.steps.slow:
            yield Evidence(_step(detail, slow.first - detail.steps.first), STEP_SHARE / 4)
    yield from instances(slice(1, None))
    if path := path_span(detail):
        yield Evidence(path, PATH_SHARE)
