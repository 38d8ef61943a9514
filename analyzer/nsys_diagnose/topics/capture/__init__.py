"""A verdict on the capture itself, and how to record a better one with each profiler."""

from functools import partial

from nsys_diagnose.findings.rule import Section
from nsys_diagnose.model.result import DataWarning, DiagnosisFields
from nsys_diagnose.model.trace import Profiler
from nsys_diagnose.topics.capture.notes import capture_verdict
from nsys_diagnose.topics.capture.pytorch import explained
from nsys_diagnose.topics.capture.warnings import CaptureNeeds, trace_problems


def section(run: CaptureNeeds) -> Section:
    checks = [outcome.check for outcome in run.outcomes]
    warnings = [DataWarning(code=code, message=message) for code, message in trace_problems(run)]
    return partial(
        DiagnosisFields,
        capture=capture_verdict(run),
        checks=tuple(checks if run.capture.profiler == Profiler.NSYS else map(explained, checks)),
        warnings=(*warnings, *run.reader_warnings),
    )
