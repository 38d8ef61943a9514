"""With no nsys: the PyTorch profiler, started inside the program by a hook."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nsys_diagnose.capture.program import Program

DELAY_S, DURATION_S = 20.0, 5.0  # from CUDA's start; this profiler writes about 100 MB in that time
POLL_S = 0.2
_HOOK = Path(__file__).with_name("hook")


def is_python(command: Sequence[str]) -> bool:
    return bool(re.fullmatch(r"python[\d.]*|torchrun|accelerate|deepspeed|vllm|.*\.py", Path(command[0]).name))


def launch(command: Sequence[str], folder: Path, delay_s: float, duration_s: float) -> Program:
    paths = os.pathsep.join(filter(None, [str(_HOOK), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "NSYS_DIAGNOSE_CAPTURE": f"{delay_s} {duration_s} {folder}"}
    return Program(command, folder / "profiler.log", environment=environment)


def traces(program: Program, folder: Path) -> list[Path]:
    """Waits for one from each process that has used CUDA."""
    while True:
        runs = program.runs_after(POLL_S)
        started, written = (sorted(folder.glob(pattern)) for pattern in ("*.started", "*.pt.trace.json"))
        if not runs or (started and len(written) == len(started)):
            for path in started:
                path.unlink()
            return written
