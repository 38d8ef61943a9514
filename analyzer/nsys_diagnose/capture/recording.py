"""Start the program under whichever profiler there is, and give the traces as soon as they are written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nsys_diagnose.api import diagnose
from nsys_diagnose.capture import launchers, pytorch
from nsys_diagnose.capture.launchers import Rank
from nsys_diagnose.capture.nsys import INSTALL, Session, failure, find_tool
from nsys_diagnose.capture.program import Program, check_command
from nsys_diagnose.capture.stretches import FIRST_DURATION_S, Reading, Recorder, reading_of
from nsys_diagnose.model.errors import CaptureError, InputError, OutputError
from nsys_diagnose.model.records import FIRST_RECORDS, Record

RANK_DELAY_S = 60.0  # ranks have to record the same stretch, so they go by the clock


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    folder: Path
    delay_s: float | None = None
    duration_s: float | None = None
    keep_running: bool = False
    nsys_options: Sequence[str] = ()
    rank: Rank | None = None


class Recorded(NamedTuple):
    traces: list[Path]
    program: Program


def _read(export: Path) -> Reading:
    try:
        return reading_of(diagnose(export))
    except InputError:  # a stretch in which nothing at all happened
        return Reading(False, 0, False)


def _announced(plan: Plan, profiler: str, delay_s: float | None, duration_s: float | None) -> str:
    stretch = f"{duration_s or FIRST_DURATION_S:g} s" + (
        " of its steady state" if delay_s is None else f", after {delay_s:g} s"
    )
    ending = (
        "It then runs on."
        if plan.keep_running
        else "It is then interrupted as by Ctrl-C; --keep-running lets it go on."
    )
    return f"Recording the program with {profiler} for {stretch}. {ending}"


@contextmanager
def _to_its_end(program: Program) -> Iterator[None]:
    """A failure of ours must not leave the program running unwatched, nor kill it."""
    with program.forwarding_signals():
        try:
            yield
        finally:
            program.wait()


@contextmanager
def _with_nsys(nsys: str, plan: Plan, say: Callable[[str], object]) -> Iterator[Recorded]:
    wanted = [
        *FIRST_RECORDS,
        *[Record.PYTHON_SAMPLES] * pytorch.is_python(plan.command),
        *[Record.MPI] * launchers.is_mpi(),
    ]
    delay_s, name = (
        RANK_DELAY_S if plan.rank and plan.delay_s is None else plan.delay_s,
        plan.rank.name if plan.rank else "capture",
    )
    with closing(Session(nsys, wanted, plan.nsys_options)) as session:
        recorder = Recorder(session, plan.folder, name)
        say(_announced(plan, "nsys", delay_s, plan.duration_s))
        program = session.launch(plan.command, plan.folder / f"{name}.log")
        with _to_its_end(program):
            try:
                if delay_s is None:
                    export = recorder.steady(program, plan.duration_s, _read, say)
                else:
                    export = recorder.fixed(program, delay_s, plan.duration_s or FIRST_DURATION_S)
                if not program.has_started:
                    raise failure("nsys", program.log.read_text(encoding="utf-8", errors="replace"))
            finally:
                if plan.rank:
                    launchers.meet(plan.folder, plan.rank)
                if not plan.keep_running:
                    program.interrupt()
            yield Recorded(
                sorted(plan.folder.glob("rank*.sqlite")) if plan.rank else [export] if export else [], program
            )


@contextmanager
def _with_pytorch(plan: Plan, say: Callable[[str], object]) -> Iterator[Recorded]:
    delay_s, duration_s = (
        pytorch.DELAY_S if plan.delay_s is None else plan.delay_s,
        plan.duration_s or pytorch.DURATION_S,
    )
    say(f"There is no nsys, which would show more: {INSTALL}.")
    say(_announced(plan, "the PyTorch profiler", delay_s, duration_s))
    program = pytorch.launch(plan.command, plan.folder, delay_s, duration_s)
    with _to_its_end(program):
        traces = pytorch.traces(program, plan.folder)
        if not plan.keep_running:
            program.interrupt()
        yield Recorded(traces, program)


@contextmanager
def record(plan: Plan, say: Callable[[str], object]) -> Iterator[Recorded]:
    """The program may still be running inside the block, and has ended after it."""
    check_command(plan.command)
    nsys = find_tool("nsys")
    if not nsys and (plan.rank or plan.nsys_options or not pytorch.is_python(plan.command)):
        raise CaptureError(f"there is no nsys; {INSTALL}")
    try:
        plan.folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # a capture holds the program's environment
        is_taken = any(plan.folder.glob(f"*{plan.rank.name}[-.]*" if plan.rank else "*"))
    except OSError as error:
        raise OutputError(f"cannot make the folder {plan.folder}: {error.strerror}; choose another") from error
    if is_taken:
        raise OutputError(f"{plan.folder} is not empty; give another --capture-dir")
    with _with_nsys(nsys, plan, say) if nsys else _with_pytorch(plan, say) as recorded:
        yield recorded
