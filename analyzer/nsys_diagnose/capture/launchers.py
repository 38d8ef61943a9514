"""Jobs that `mpirun` or `srun` starts. Their ranks are no children of ours, so each is captured where it runs."""

import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nsys_diagnose.model.errors import CaptureError

LAUNCHERS = ("mpirun", "mpiexec", "mpiexec.hydra", "srun")
# The variables that give a rank's number and the job's size. MPI's come first, since it can run inside Slurm.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# Options whose value is a free name, which may happen to be a program's too.
_NAMING_OPTIONS = (
    "-p",
    "--partition",
    "-J",
    "--job-name",
    "-A",
    "--account",
    "-q",
    "--qos",
    "-C",
    "-w",
    "-H",
    "--host",
)
MEETING_S = 600  # for the slowest rank to write its report
POLL_S = 0.2


class Rank(NamedTuple):
    number: int
    job_size: int

    @property
    def name(self) -> str:
        return f"rank{self.number}"


def own_rank() -> Rank | None:
    """If this process is one of several that a launcher started."""
    for number, count in ((os.environ.get(name, "") for name in names) for names in _VARIABLES):
        if number.isdecimal() and count.isdecimal():
            return Rank(int(number), int(count)) if int(count) > 1 else None
    return None


def is_mpi() -> bool:
    return any(name in os.environ for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"))


def split_launcher(command: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """The launcher with its options, and the program: the first word after them that can be run."""
    if Path(command[0]).name not in LAUNCHERS:
        return None
    if ":" in command:
        raise CaptureError("a job of several programs is not supported; capture each rank with nsys profile")
    for place, word in enumerate(command[1:], 1):
        if not word.startswith("-") and command[place - 1] not in _NAMING_OPTIONS and shutil.which(word):
            return list(command[:place]), list(command[place:])
    raise CaptureError(f"cannot find the program among the arguments of {command[0]}; give its path")


def meet(folder: Path, rank: Rank) -> None:
    """Waits until every rank has its trace, since a launcher ends them all once one ends."""
    (folder / f".{rank.name}.done").touch()
    deadline_s = time.monotonic() + MEETING_S
    while len(list(folder.glob(".rank*.done"))) < rank.job_size and time.monotonic() < deadline_s:
        time.sleep(POLL_S)
