"""Loaded by each Python process of a program that has no nsys: it records a stretch with the PyTorch profiler.

It runs in the user's interpreter, so it imports nothing of ours.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

POLL_S = 0.05
SIGNAL = signal.SIGRTMIN + 5  # the profiler has to be started and stopped on the main thread


class Stretch:
    def __init__(self, folder: Path) -> None:
        self._path, self._pid = folder / f"rank{os.environ.get('RANK', os.getpid())}", os.getpid()
        self._profiler: Any = None
        self._is_last, self._turned = False, threading.Event()

    def _turn(self, *_: object) -> None:
        """Drops what has been recorded and starts anew or, the last time, keeps it."""
        torch, profiler, self._profiler = sys.modules["torch"], self._profiler, None
        if profiler:
            torch.cuda.synchronize()
            profiler.stop()
        if self._is_last and profiler:
            profiler.export_chrome_trace(f"{self._path}.part")
            self._path.with_suffix(".part").rename(f"{self._path}.pt.trace.json")
        elif not self._is_last:
            self._path.with_suffix(".started").touch()
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        self._turned.set()

    def _ask(self) -> None:
        self._turned.clear()
        signal.pthread_kill(threading.main_thread().ident or 0, SIGNAL)
        self._turned.wait()

    def _finish(self) -> None:
        self._is_last = True
        if self._profiler and os.getpid() == self._pid:
            self._turn()

    def _follow(self, delay_s: float, duration_s: float) -> None:
        while not getattr(sys.modules.get("torch.cuda"), "_initialized", False):
            time.sleep(POLL_S)
        atexit.register(self._finish)  # after PyTorch's own, so that it runs before them
        self._ask()
        if delay_s:
            time.sleep(delay_s)
            self._ask()
        time.sleep(duration_s)
        self._is_last = True
        self._ask()

    def begin(self, delay_s: float, duration_s: float) -> None:
        signal.signal(SIGNAL, self._turn)
        threading.Thread(target=self._follow, args=(delay_s, duration_s), daemon=True).start()


def _load_the_hidden_one() -> None:
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _delay_s, _duration_s, _folder = os.environ["NSYS_DIAGNOSE_CAPTURE"].split(" ", 2)
    Stretch(Path(_folder)).begin(float(_delay_s), float(_duration_s))
    _load_the_hidden_one()
