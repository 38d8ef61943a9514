"""Threads for work that releases the interpreter's lock: SQLite, polars and numpy."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import polars as pl

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_ANALYSIS_THREADS = 4  # each holds arrays as long as the trace, and more would mostly wait for the interpreter
MAX_READ_THREADS = 16  # beyond this the disk is the limit
SLICE_ROWS = 250_000  # temporaries of this length are reused, where those of a whole trace are fresh memory each time

_thread_state = threading.local()

# polars imports numpy on first use, and fails if two threads make that first use together.
pl.Series(np.zeros(1))


@contextmanager
def threads(max_threads: int = MAX_ANALYSIS_THREADS) -> Iterator[Executor]:
    """All tasks finish, unless the block is left by an error or Ctrl-C. No task may wait for another."""
    ended = threading.Event()
    # polars' count respects a container's quota, and the share of the cores that a batch gives each worker.
    count = min(pl.thread_pool_size(), max_threads)
    pool = ThreadPoolExecutor(count, initializer=setattr, initargs=(_thread_state, "pool_ended", ended))
    try:
        yield pool
        pool.shutdown()
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)


def each(
    work: Callable[[Item], Result], items: Iterable[Item], max_threads: int = MAX_ANALYSIS_THREADS
) -> list[Result]:
    """`work` on every item. Results, and the error if several fail, follow the order of the items."""
    listed = list(items)
    if len(listed) < 2:
        return list(map(work, listed))
    # Ctrl-C reaches only the main thread, which must not wait for a long task to get through all its items.
    cancelled = getattr(_thread_state, "pool_ended", threading.Event())

    def unless_cancelled(item: Item) -> Result:
        if cancelled.is_set():
            raise CancelledError
        return work(item)

    with threads(max_threads) as pool:
        return list(pool.map(unless_cancelled, listed))


def in_slices(work: Callable[[slice], Result], row_count: int) -> list[Result]:
    """At least one slice, and the same ones on any number of threads."""
    return each(work, (slice(first, first + SLICE_ROWS) for first in range(0, max(row_count, 1), SLICE_ROWS)))
