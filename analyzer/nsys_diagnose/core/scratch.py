"""Long arrays in scratch files, so that the memory that a run takes does not grow with its trace.

A file has no name from the moment that it is made. No other user can open it, and the system frees it however the
process ends. It is mapped, so numpy and polars use it as any other array.
"""

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

if sys.platform != "win32":
    import resource

DEFAULT_BUDGET_BYTES = 2 * 10**9
LIBRARY_BYTES = 300 * 10**6  # of the command on a trace of no size
# Of the budget. The rest is for the blocks in flight, and for what is kept by range, step and name.
HELD_SHARE, MAPPED_SHARE = 0.15, 0.05
TRIM_SHARE = 0.4  # of the budget; with more held, freed memory goes back to the system, although reuse is quicker
USABLE_SHARE = 0.9  # of the free memory
MIN_FILE_BYTES = 2**17  # a shorter array is not worth an open file
LARGE_FILE_BYTES = 2**25
RELEASE_INTERVAL_S = 0.002  # a scan maps some tens of megabytes in this time
IDLE_AFTER_S, IDLE_INTERVAL_S = 30, 0.2


class ScratchError(Exception):
    """A scratch file could not be written. The cause is the system's error."""


class _Budget(NamedTuple):
    size_bytes: int
    most_held_bytes: float
    """Once the process holds more, long arrays go to files."""
    limit_bytes: float
    """With more, the system is about to kill the process."""


_budget: ContextVar[_Budget | None] = ContextVar("memory budget", default=None)


_process = cache(psutil.Process)


def _held_and_mapped_bytes() -> tuple[int, int]:
    memory = _process(os.getpid()).memory_info()
    # Only Linux tells the two apart.
    return memory.rss - getattr(memory, "shared", 0), getattr(memory, "shared", memory.rss)


@contextmanager
def budget(size_bytes: int, free_bytes: int) -> Iterator[None]:
    """Outside it, every array stays in memory. What the process holds already does not count."""
    held_bytes, size_bytes = _held_and_mapped_bytes()[0], min(size_bytes, LIBRARY_BYTES + free_bytes)
    room_bytes = HELD_SHARE * (size_bytes - LIBRARY_BYTES)
    most_bytes = held_bytes + room_bytes if room_bytes > 0 else 0
    token = _budget.set(_Budget(size_bytes, most_bytes, held_bytes + USABLE_SHARE * free_bytes))
    try:
        yield
    finally:
        _budget.reset(token)


def budget_bytes() -> int:
    return own.size_bytes if (own := _budget.get()) else DEFAULT_BUDGET_BYTES


def _is_short_of_memory() -> bool:
    """Raises `MemoryError` when what cannot go to files has nearly filled all that was free."""
    if (own := _budget.get()) is None:
        return False
    if (held_bytes := _held_and_mapped_bytes()[0]) > own.limit_bytes:
        raise MemoryError
    return held_bytes > own.most_held_bytes


def _trim_heap() -> None:
    """glibc keeps the pages of freed blocks that lie between live ones."""
    with suppress(OSError, AttributeError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


class _Mappings:
    """Pages that were read count as the process's memory until it lets go of them. They stay in the system's cache."""

    def __init__(self) -> None:
        self._live, self._lock = weakref.WeakSet[mmap.mmap](), threading.Lock()
        self._large = weakref.WeakSet[mmap.mmap]()
        """A scan of one maps pages faster than all the thousands of a large job can be released."""
        self._is_watched = False

    def add(self, mapping: mmap.mmap) -> None:
        with suppress(AttributeError, OSError):  # in huge pages, a few scattered rows would map gigabytes at once
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
        with self._lock:
            self._live.add(mapping)
            if len(mapping) >= LARGE_FILE_BYTES:
                self._large.add(mapping)
            if not self._is_watched and hasattr(mmap, "MADV_DONTNEED"):
                self._is_watched = True
                threading.Thread(target=self._watch, args=(MAPPED_SHARE * budget_bytes(),), daemon=True).start()

    def _watch(self, room_bytes: float) -> None:
        most_bytes, trim_bytes, used_bytes, idle_rounds = 0.0, TRIM_SHARE / MAPPED_SHARE * room_bytes, (0, 0), 0
        while True:
            # A result can be kept for hours, and nobody reads it meanwhile.
            time.sleep(RELEASE_INTERVAL_S if idle_rounds * RELEASE_INTERVAL_S < IDLE_AFTER_S else IDLE_INTERVAL_S)
            with self._lock:
                if not self._live:
                    self._is_watched = False
                    return
                before_bytes, used_bytes = used_bytes, _held_and_mapped_bytes()
                idle_rounds = idle_rounds + 1 if used_bytes == before_bytes else 0
                if used_bytes[0] > trim_bytes:  # on a thread of its own, since scans go on mapping pages meanwhile
                    threading.Thread(target=_trim_heap, daemon=True).start()
                    trim_bytes = used_bytes[0] + room_bytes
                if used_bytes[1] > most_bytes:
                    _release(self._large)
                    if _held_and_mapped_bytes()[1] > most_bytes - room_bytes / 2:
                        _release(self._live)
                        most_bytes = min(_held_and_mapped_bytes()[1], LIBRARY_BYTES / 2) + room_bytes


def _release(mappings: Iterable[mmap.mmap]) -> None:
    for mapping in mappings:
        mapping.madvise(mmap.MADV_DONTNEED)


_mappings = _Mappings()


@cache
def _allow_many_files() -> None:
    """Each mapping keeps its file open, and many ranks need more than the usual 1,024."""
    if sys.platform != "win32":
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


class Writer:
    """Makes one array of parts that come in order: in memory while there is room, and otherwise in a file."""

    def __init__(self) -> None:
        self._parts: list[NDArray[Any]] = []
        self._file: IO[bytes] | None = None
        self._dtype, self._size_bytes = np.dtype(np.void), 0

    def append(self, part: NDArray[Any]) -> None:
        assert not self._size_bytes or part.dtype == self._dtype, "a file holds values of one type"
        self._parts.append(part)
        self._dtype, self._size_bytes = part.dtype, self._size_bytes + part.nbytes
        if self._size_bytes >= MIN_FILE_BYTES and (_is_short_of_memory() or self._file):
            with self._writing() as file:
                for waiting in self._parts:
                    file.write(np.ascontiguousarray(waiting).data)
            self._parts = []

    @contextmanager
    def _writing(self) -> Iterator[IO[bytes]]:
        try:
            if self._file is None:
                _allow_many_files()
                self._file = tempfile.TemporaryFile(prefix="nsys-diagnose-")  # noqa: SIM115
                self._close = weakref.finalize(self, _close, self._file)
            yield self._file
        except OSError as error:
            raise (MemoryError if error.errno == errno.ENOMEM else ScratchError) from error

    def array(self) -> NDArray[Any]:
        """After at least one part. The array can be changed in place."""
        if self._file is None:
            parts, self._parts = self._parts, []
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        with self._writing() as file:
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0)
        self._close()
        _mappings.add(mapping)
        return np.frombuffer(mapping, self._dtype)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries once more to write
        file.close()
