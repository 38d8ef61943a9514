"""The user's program as a child process: its streams, its signals and its exit status."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nsys_diagnose.model.errors import CaptureError

FINISH_S = 300  # after Ctrl-C; long enough to write a large checkpoint
SIGNAL_STATUS = 128  # a shell gives this plus the signal's number
_SCRIPT = Path(__file__).with_name("exec_program.py")


def check_command(command: Sequence[str]) -> None:
    if not shutil.which(command[0]):
        raise CaptureError(f"cannot run {command[0]!r}: there is no such program, or it is not executable")


class Program:
    """It runs in a process group of its own, which gets the signals that this process gets."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        wrapper: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`wrapper` is the profiler's command, whose own output goes to `log`."""
        self.log, self._pid_file = log, log.with_suffix(".pid")
        self.was_interrupted = self.got_signal = False
        """By the end of the capture; and by the user, or whatever else signalled this process."""
        streams = [os.dup(1), os.dup(2)]
        arguments = [
            *wrapper,
            sys.executable,
            "-I",
            "-S",
            str(_SCRIPT),
            *map(str, streams),
            str(self._pid_file),
            *command,
        ]
        try:
            with log.open("ab") as file:
                self._process = subprocess.Popen(
                    arguments, stdout=file, stderr=file, pass_fds=streams, env=environment, start_new_session=True
                )
        finally:
            for stream in streams:
                os.close(stream)

    @property
    def has_started(self) -> bool:
        return self._pid_file.exists()

    def runs_after(self, time_s: float) -> bool:
        """Waits so long, or until it ends."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(time_s)
        return self._process.poll() is None

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(int(self._pid_file.read_text(encoding="ascii")), number)

    def _send(self, number: int) -> None:
        while not self.has_started and self.runs_after(0.05):
            pass
        if self._process.poll() is None:
            self._signal_group(number)

    def interrupt(self) -> None:
        if self.runs_after(0) and not self.got_signal:
            self.was_interrupted = True
            self._send(signal.SIGINT)

    def wait(self) -> int:
        """Its exit status. One that ignores our Ctrl-C is at last asked to terminate, but never killed."""
        if self.was_interrupted and self.runs_after(FINISH_S):
            self._send(signal.SIGTERM)
        status = self._process.wait()
        self._pid_file.unlink(missing_ok=True)
        return status if status >= 0 else SIGNAL_STATUS - status

    @contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        def forward(number: int, _frame: object) -> None:
            self.got_signal = True
            if self.has_started and self._process.returncode is None:
                self._signal_group(number)
            elif self._process.returncode is None:
                self._process.terminate()
            else:
                raise KeyboardInterrupt

        heeded = [
            own for own in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(own) != signal.SIG_IGN
        ]
        previous = {number: signal.signal(number, forward) for number in heeded}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
