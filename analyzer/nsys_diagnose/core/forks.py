"""Know whether this process is a fork of one in which polars had started its threads.

A fork copies the thread pool without its threads, so the child's first parallel operation would wait for ever.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_POOL_THREAD = re.compile(rb"polars-\d|async-executor")
_started = _inherited = False


def _look_for_threads() -> None:
    """The host program may have used polars itself. Only Linux lists the threads, and only there is fork a default."""
    global _started
    for name in Path("/proc/self/task").glob("*/comm") if "polars" in sys.modules and not _started else ():
        with suppress(OSError):  # the thread has just ended
            _started = _started or bool(_POOL_THREAD.match(name.read_bytes()))


def _note_fork() -> None:
    global _inherited
    _inherited = _started


def claim_polars() -> bool:
    """Record that polars is about to be used. False if it cannot be, in this process."""
    global _started
    _started = True
    return not _inherited


if sys.platform != "win32":
    os.register_at_fork(before=_look_for_threads, after_in_child=_note_fork)
