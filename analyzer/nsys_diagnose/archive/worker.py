"""A process that diagnoses one profile after another: it reads tasks and writes outcomes, as JSON lines.

Being a process of its own, it can hang, run out of memory or be killed without harm to the batch.
"""

import json
import os
import signal
import sys
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import Any

from nsys_diagnose.api import diagnose
from nsys_diagnose.archive.discovery import REPORT_NAME
from nsys_diagnose.archive.pools import failure
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.errors import DiagnoseError, InputError, OptionError, OutputError
from nsys_diagnose.model.options import Job
from nsys_diagnose.model.speedup import BOUNDING_METHODS
from nsys_diagnose.readers.saved_result import saved_result
from nsys_diagnose.report.files import write_outputs
from nsys_diagnose.report.finding_words import first_findings, top_fixes
from nsys_diagnose.results import Diagnosis, diagnosis_with_views, report_in_archive

CATALOGUED_KERNELS = 100  # of each profile, by time
# An error's own text can quote paths, ranges and kernels, so a redacted batch gives only its kind.
_NAMELESS_ERRORS = {
    OptionError: "an option matches nothing in it",
    OutputError: "its report cannot be written",
}
_FOR_DETAILS = "for the details, run the batch without --redact into another folder"


def _kernel_rows(diagnosis: Diagnosis, redacted: bool) -> list[tuple[str, int, int]]:
    """Each redacted profile numbers its kernels anew, so only their families can be summed over profiles."""
    traced = [kernel for kernel in diagnosis.kernels if kernel.count]
    if not redacted:
        return [(kernel.name, kernel.count, kernel.total_ns) for kernel in traced[:CATALOGUED_KERNELS]]
    counts, times_ns = Counter[str](), Counter[str]()
    for kernel in traced:
        counts[kernel.family] += kernel.count
        times_ns[kernel.family] += kernel.total_ns
    return [(family, counts[family], time_ns) for family, time_ns in times_ns.items()]


def _recoverable_ns(diagnosis: Diagnosis, window_ns: int, speedup: float | None) -> int | None:
    """The time that the plan saves, if known. Zero says that the trace could have shown a gain, and does not."""
    if not window_ns:
        return None
    if speedup and speedup > 1:
        return round(window_ns * (diagnosis.verdict.duty_cycle or 1) * (1 - 1 / speedup))
    is_blind = diagnosis.verdict.bottleneck == "inconclusive" or any(
        check.status == "not_checkable" and check.id == "launch-overhead" for check in diagnosis.checks
    )
    is_blind |= any(warning.code in ("graph_level_trace", "replay_mismatch") for warning in diagnosis.warnings)
    return None if is_blind or any(finding.worth_fixing for finding in diagnosis.findings) else 0


def _entry(diagnosis: Diagnosis, redacted: bool) -> dict[str, Any]:
    """What the catalogue keeps of a diagnosis."""
    devices = diagnosis.devices
    window_ns = sum(device.window_ns for device in devices)
    top = next(iter(first_findings(diagnosis)), None) if top_fixes(diagnosis) else None
    # Nothing predicts what tuning a kernel gains, so it must not lift a profile above those with a real gain.
    tuning = {
        own.id
        for own in diagnosis.findings
        if own.cause == Cause.COMPUTE and own.speedup and own.speedup.method in BOUNDING_METHODS
    }
    plan, speedup = list(takewhile(lambda step: step.finding not in tuning, diagnosis.plan)), None
    if plan:
        last = plan[-1]
        speedup = round(last.expected_so_far, 3) if last.speedup.method == "ceiling" else last.speedup.expected
    return {
        "row": {
            "sha256": diagnosis.inputs[0].sha256,
            "other_sha256s": " ".join(source.sha256 for source in diagnosis.inputs[1:]),
            "captured_ns": diagnosis.capture.began_utc_ns,
            "bottleneck": diagnosis.verdict.bottleneck,
            "gpu": devices[0].name if devices else None,
            "gpu_count": len(devices),
            "window_ns": window_ns,
            "idle_share": diagnosis.verdict.idle_share if devices else None,
            "step_ns": diagnosis.steps.mean_ns if diagnosis.steps else None,
            "top_fix": top.title if top else None,
            "top_fix_speedup": top.speedup.expected if top and top.speedup else None,
            "top_fix_method": top.speedup.method if top and top.speedup else None,
            "speedup": speedup,
            "speedup_method": plan[-1].speedup.method if plan else None,
            "plan_fixes": len(plan),
            "recoverable_ns": _recoverable_ns(diagnosis, window_ns, speedup),
            "warnings": " ".join(sorted({warning.code for warning in diagnosis.warnings})),
        },
        "causes": {cause: time_ns for cause, time_ns in diagnosis.ledger_ns.items() if time_ns},
        "kernels": _kernel_rows(diagnosis, redacted),
    }


def _saved(path: Path, redact: bool) -> Diagnosis | None:
    if not path.is_file() or not (result := saved_result(path)):
        return None
    if redact and "redact" not in result.options:
        raise InputError("a saved result cannot be redacted; give its trace, or save it with --redact")
    return diagnosis_with_views(result)


def run_task(task: dict[str, Any]) -> dict[str, Any]:
    """A task is safe to repeat: a cluster may run a task more than once."""
    try:
        options = task["options"] | {"job": Job(**task["options"]["job"]), "memory_gb": task.get("memory_gb")}
        diagnosis = _saved(Path(task["paths"][0]), options["redact"]) or diagnose(*task["paths"], **options)
        write_outputs({Path(task["html"]): report_in_archive(diagnosis), Path(task["json"]): diagnosis.to_json()})
    except DiagnoseError as error:
        # A file that could not be opened may open next time; one that is not a profile will not become one.
        is_passing = isinstance(error, OutputError) or isinstance(error.__cause__, OSError | MemoryError)
        is_passing |= not Path(task["paths"][0]).exists()
        needs_tool = any(map(REPORT_NAME.search, task["paths"]))  # which may be installed by then
        nameless = f"{_NAMELESS_ERRORS.get(type(error), 'it cannot be read as a profile')}; {_FOR_DETAILS}"
        return failure(str(error), nameless) | {"settled": not is_passing and not needs_tool}
    except BaseException as error:  # polars' panics are not Exceptions; whatever it is, it fails this item alone
        if isinstance(error, KeyboardInterrupt):
            raise
        kind = f"internal error, {type(error).__name__}"
        return failure(f"{kind}: {str(error)[:200]}", f"{kind}; {_FOR_DETAILS}")
    return _entry(diagnosis, task["options"]["redact"])


def main() -> None:
    # Only outcomes may reach the parent's pipe, whatever a library prints.
    outcomes = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for line in sys.stdin:
        print(json.dumps(run_task(json.loads(line))), file=outcomes, flush=True)


if __name__ == "__main__":
    main()
