"""An interactive session of Nsight Systems, whose collection can be started and stopped while the program runs."""

import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from nsys_diagnose.capture.program import Program
from nsys_diagnose.model.errors import CaptureError, OptionError
from nsys_diagnose.model.records import merged

INSTALL = (
    "install Nsight Systems (it comes with the CUDA Toolkit, and with conda-forge's nsight-compute), and put nsys on "
    "PATH or set NSYS to it"
)
COUNTER_REMEDY = (
    "you may not read the GPU's counters. Run as root (in a container, with --cap-add SYS_ADMIN), or have the "
    "administrator put `options nvidia NVreg_RestrictProfilingToAdminUsers=0` in a file of /etc/modprobe.d and reboot"
)
_REMEDIES = {
    "ERR_NVGPUCTRPERM": COUNTER_REMEDY,
    "perf_event": "you may not sample the CPU. Have the administrator set kernel.perf_event_paranoid to 2 or less",
}
MAX_QUOTED_CHARS = 400


def find_tool(name: str) -> str | None:
    return shutil.which(os.environ.get(name.upper(), name))


def failure(tool: str, said: str) -> CaptureError:
    remedy = next((own for sign, own in _REMEDIES.items() if sign in said), None)
    return CaptureError(f"{tool} failed: {remedy or ' '.join(said.split())[-MAX_QUOTED_CHARS:]}")


class Session:
    def __init__(self, nsys: str, wanted: Sequence[str], given: Sequence[str]) -> None:
        """Of the `wanted` options, those that this nsys lacks are left out. The user's `given` ones must exist."""
        self._nsys, self._name, self._is_open = nsys, f"nsys-diagnose-{secrets.token_hex(6)}", False
        known = {
            verb: set(re.findall(r"--[\w-]+(?==)", self._run(verb, "--help").stdout)) for verb in ("start", "launch")
        }
        if unknown := [
            own for own in given if "=" not in own or own.partition("=")[0] not in set().union(*known.values())
        ]:
            raise OptionError(f"nsys has no option {unknown[0]!r}; write it in its long form, as in --gpuctxsw=true")
        options = [(own, own.partition("=")[0]) for own in merged([*wanted, *given])]
        self._starting = [own for own, flag in options if flag in known["start"]]
        self._launching = [own for own, flag in options if flag in known["launch"] - known["start"]]

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """In a session of its own, so that a Ctrl-C for the program does not damage a report."""
        return subprocess.run(
            [self._nsys, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
            start_new_session=True,
        )

    def start(self, report: Path) -> bool:
        """False if the session has ended with its program."""
        session = f"--session{'' if self._is_open else '-new'}={self._name}"
        done = self._run("start", session, f"--output={str(report).replace('%', '%%')}", *self._starting)
        if done.returncode and not self._is_open:
            raise failure("nsys", done.stdout)
        self._is_open = True
        return not done.returncode

    def launch(self, command: Sequence[str], log: Path) -> Program:
        return Program(command, log, [self._nsys, "launch", f"--session={self._name}", *self._launching])

    def stop(self) -> None:
        """Writes the report. If the program ends first, nsys does so by itself."""
        self._run("stop", f"--session={self._name}")

    def close(self) -> None:
        self._run("shutdown", f"--session={self._name}", "--kill=none")

    def export(self, report: Path) -> Path | None:
        """None if there is no report."""
        if not report.exists():
            return None
        export = report.with_suffix(".sqlite")
        with_json = ["--include-json=true"] * ("--include-json" in self._run("export", "--help").stdout)
        done = self._run(
            "export", "--type=sqlite", "--force-overwrite=true", *with_json, f"--output={export}", str(report)
        )
        if done.returncode or not export.exists():
            raise failure("nsys export", done.stdout)
        return export
