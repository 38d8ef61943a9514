"""A process that diagnoses one profile after another: it reads tasks and writes outcomes, as JSON lines.

Being a process of its own, it can hang, run out of memory or be killed without harm to the batch.
"""

import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from nsys_diagnose.api import diagnose
from nsys_diagnose.model.errors import DiagnoseError, OutputError
from nsys_diagnose.model.job import Job
from nsys_diagnose.report.files import write_outputs
from nsys_diagnose.results import Diagnosis

CATALOGUED_KERNELS = 100  # of each profile, by time


def _entry(diagnosis: Diagnosis) -> dict[str, Any]:
    """What the catalogue keeps of a diagnosis."""
    devices = diagnosis.devices
    analysed_ns = sum(device.window_ns for device in devices)
    window_ns = diagnosis.sampling.window_ns if diagnosis.sampling else analysed_ns
    growth = window_ns / analysed_ns if analysed_ns else 1  # from a sample to the time that it stands for
    top = next((finding for finding in diagnosis.findings if finding.worth_fixing), None)
    # A ceiling is a bound and no prediction, so it must not lift a profile above those with a real gain.
    speedup = diagnosis.plan[-1].speedup.expected if diagnosis.plan else None
    causes = {
        cause: sum(device.ledger_ns[cause] for device in devices) for cause in (devices[0].ledger_ns if devices else ())
    }
    return {
        "row": {
            "sha256": diagnosis.inputs[0].sha256,
            "bottleneck": diagnosis.verdict.bottleneck,
            "gpu": devices[0].name if devices else None,
            "gpu_count": len(devices),
            "window_ns": window_ns,
            "idle_share": diagnosis.verdict.idle_share if devices else None,
            "step_ns": diagnosis.steps.mean_ns if diagnosis.steps else None,
            "top_fix": top.title if top else None,
            "speedup": speedup,
            "recoverable_ns": round(window_ns * (diagnosis.verdict.duty_cycle or 1) * (1 - 1 / speedup))
            if speedup
            else 0,
            "warnings": " ".join(sorted({warning.code for warning in diagnosis.warnings})),
        },
        "causes": {cause: round(time_ns * growth) for cause, time_ns in causes.items() if time_ns},
        "kernels": [
            (kernel.name, round(kernel.count * growth), round(kernel.total_ns * growth))
            for kernel in diagnosis.kernels[:CATALOGUED_KERNELS]
            if kernel.count
        ],
    }


def run_task(task: dict[str, Any]) -> dict[str, Any]:
    """Safe to repeat: a cluster may run a task more than once."""
    try:
        options = task["options"] | {"job": Job(**task["options"]["job"]), "memory_gb": task.get("memory_gb")}
        diagnosis = diagnose(*task["paths"], **options)
        write_outputs({Path(task["html"]): diagnosis.to_html(), Path(task["json"]): diagnosis.to_json()})
    except DiagnoseError as error:
        # A file that could not be opened may open next time; one that is not a profile will not become one.
        passing = (
            isinstance(error, OutputError)
            or isinstance(error.__cause__, OSError | MemoryError)
            or not Path(task["paths"][0]).exists()
        )
        needs_tool = any(
            re.search(r"\.(nsys-rep|qdrep|ncu-rep)", path) for path in task["paths"]
        )  # which may be installed by then
        return {"error": str(error), "settled": not passing and not needs_tool}
    except BaseException as error:  # polars' panics are not Exceptions; whatever it is, it fails this item alone
        if isinstance(error, KeyboardInterrupt):
            raise
        return {"error": f"internal error, {type(error).__name__}: {str(error)[:200]}", "settled": False}
    return _entry(diagnosis)


def main() -> None:
    # Only outcomes may reach the parent's pipe, whatever a library prints.
    outcomes = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for line in sys.stdin:
        print(json.dumps(run_task(json.loads(line))), file=outcomes, flush=True)


if __name__ == "__main__":
    main()
