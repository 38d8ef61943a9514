"""Run the program again under Nsight Compute, on the kernels that matter."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from nsys_diagnose.capture.nsys import failure
from nsys_diagnose.capture.program import Program
from nsys_diagnose.model.result import CounterCoverage

REPLAY_S = 120  # ncu runs each chosen launch some tens of times
SLOWDOWN = 3  # of all other launches, which it has to intercept


def collect(ncu: str, coverage: CounterCoverage, command: Sequence[str], folder: Path, reached_s: float) -> Path:
    """The CSV. The first run took `reached_s` to launch these kernels, so this one is interrupted well after that."""
    assert coverage.profile_command and coverage.export_command
    report, table = folder / "counters.ncu-rep", folder / "counters.ncu.csv"
    options = shlex.split(coverage.profile_command)
    wrapper = [
        ncu,
        *options[1 : options.index("-o")],
        "--target-processes",
        "all",
        "-o",
        str(report).replace("%", "%%"),
    ]
    program = Program(command, folder / "ncu.log", wrapper)
    with program.forwarding_signals():
        if program.runs_after(SLOWDOWN * reached_s + REPLAY_S):
            program.interrupt()
        program.wait()
    if not report.exists():
        raise failure("ncu", program.log.read_text(encoding="utf-8", errors="replace"))
    options = shlex.split(coverage.export_command)
    with table.open("wb") as file:
        done = subprocess.run(
            [ncu, "--import", str(report), *options[options.index("--csv") : options.index(">")]],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.PIPE,
            env=os.environ | {"LC_ALL": "C"},
            check=False,
        )
    if done.returncode:
        raise failure("ncu --import", done.stderr.decode(errors="replace"))
    return table
