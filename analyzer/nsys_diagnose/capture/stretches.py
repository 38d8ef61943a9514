"""Which stretch of the run to keep: the one that the user names, or the first that shows a steady loop."""

import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from nsys_diagnose.capture.nsys import Session
from nsys_diagnose.capture.program import Program
from nsys_diagnose.catalogue.engines import LANGUAGE_ENGINES
from nsys_diagnose.model.result import DiagnosisFields

FIRST_DURATION_S, MAX_DURATION_S = 10.0, 80.0
MAX_DISCARDED_S = 60.0  # what is recorded during a delay, in case the program ends, is dropped this often
MAX_TRIES = 6  # stretches with GPU work; a program that has not settled by then may never
ENOUGH_STEPS = 10  # fewer cannot show a stall that comes every few steps
MAX_STEP_RATIO = 1.5  # between two stretches of one steady loop


class Reading(NamedTuple):
    """What one stretch shows. The greater is the better one to keep."""

    is_loaded: bool
    """Whether the GPU works and, in a server, on requests rather than on its warm-up."""
    steps: int
    """Up to ENOUGH_STEPS."""
    has_work: bool
    step_ns: int = 0


def reading_of(diagnosis: DiagnosisFields) -> Reading:
    has_work, steps = bool(diagnosis.devices), diagnosis.steps
    engine = diagnosis.program.engine if diagnosis.program else None
    is_warming_up = bool(engine and engine.value in LANGUAGE_ENGINES and not diagnosis.serving)
    count, step_ns = (min(steps.count, ENOUGH_STEPS), steps.median_ns) if steps else (0, 0)
    return Reading(has_work and not is_warming_up, count, has_work, step_ns)


def _is_steady(before: Reading | None, now: Reading) -> bool:
    """Set-up has loops too, but they do not last for two stretches at one pace."""
    if not (before and before.is_loaded and before.steps and now.is_loaded and now.steps == ENOUGH_STEPS):
        return False
    return max(before.step_ns, now.step_ns) <= MAX_STEP_RATIO * min(before.step_ns, now.step_ns)


def _remove(export: Path) -> None:
    for path in (export, export.with_suffix(".nsys-rep")):
        path.unlink(missing_ok=True)


class Recorder:
    """Collection is on from before the program starts, so that one that ends early still leaves a trace."""

    def __init__(self, session: Session, folder: Path, name: str) -> None:
        self._session = session
        self._reports: Iterator[Path] = (folder / f"{name}-{number}.nsys-rep" for number in count(1))
        self._report = next(self._reports)
        session.start(self._report)

    def _restart(self, program: Program) -> bool:
        self._report = next(self._reports)
        return program.runs_after(0) and self._session.start(self._report)

    def _finished(self, program: Program, duration_s: float) -> Path | None:
        if program.runs_after(duration_s):
            self._session.stop()
        if not self._report.exists():
            program.runs_after(MAX_DISCARDED_S)  # it ended just then, and nsys is writing the report
        return self._session.export(self._report)

    def fixed(self, program: Program, delay_s: float, duration_s: float) -> Path | None:
        """nsys cannot drop a collection, so the delay is recorded too, and only its latest part is kept meanwhile."""
        begins_s, earlier = time.monotonic() + delay_s, None
        while (left_s := begins_s - time.monotonic()) > 0 and program.runs_after(min(left_s, MAX_DISCARDED_S)):
            self._session.stop()
            if earlier:
                earlier.unlink(missing_ok=True)
            earlier = self._report
            if program.got_signal or not self._restart(program):
                return self._session.export(earlier)
        export = self._finished(program, duration_s)
        if export and earlier:
            earlier.unlink(missing_ok=True)
        return export or (earlier and self._session.export(earlier))

    def steady(
        self, program: Program, duration_s: float | None, read: Callable[[Path], Reading], say: Callable[[str], object]
    ) -> Path | None:
        """It waits for GPU work however long that takes, as for a server that gets its load later."""
        best: tuple[Reading, Path] | None = None
        before, tries, length_s = None, 0, duration_s or FIRST_DURATION_S
        while export := self._finished(program, length_s):
            now, is_last = read(export), program.got_signal or not program.runs_after(0)
            # A stretch that the program's end cuts short is kept only if it shows more.
            if best is None or now[:3] > best[0][:3] or (now[:3] == best[0][:3] and not is_last):
                best, export = (now, export), best and best[1]
            if export:
                _remove(export)
            tries += now.is_loaded
            if is_last or _is_steady(before, now) or tries == MAX_TRIES:
                break
            if not now.is_loaded and (before is None or before.is_loaded):
                say("The GPU has no load yet. Waiting for some; Ctrl-C stops.")
            if now.is_loaded and now.steps < ENOUGH_STEPS and not duration_s:
                length_s = min(2 * length_s, MAX_DURATION_S)
            before = now
            if not self._restart(program):
                break
        return best and best[1]
