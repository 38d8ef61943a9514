"""The stretches in which a thread issues no GPU work, and what the way that one ends says about it."""

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.core.units import MS, US
from nsys_diagnose.model import catalogue

MAX_DISPATCH_NS = 500 * US  # eager PyTorch needs up to about this between two launches, on a usual host
DISPATCH_SPREAD = 25  # and that is about this many times its median gap, so the line moves with the host's speed
DISPATCH_LINE_NS = (250 * US, 1 * MS)  # a faster host still has slow operators; no framework takes longer for each
DOUBTFUL_GAP_NS = (200 * US, 1250 * US)  # around wherever the line may fall, length alone does not tell
MIN_FITTED_GAPS = 50  # fewer do not show the host's pace
JUDGED_GAPS = 10_000  # enough for a median
MIN_COMPILE_NS = 20 * MS  # no compiler is done sooner; a shorter gap before a load is the program's own work
MIN_LOADER_WAITS = 3  # fewer can end with another thread's work by chance
MAX_WAKE_NS = 2 * MS  # from the end of another thread's work to the next call of the thread that waited for it


def dispatch_line_ns(gaps: Spans) -> int:
    """The longest of a thread's gaps between calls that is still the framework's dispatch."""
    if len(gaps) < MIN_FITTED_GAPS:
        return MAX_DISPATCH_NS
    judged = gaps[1 : -1 : max(len(gaps) // JUDGED_GAPS, 1)]  # the first and the last are endless
    return int(np.clip(DISPATCH_SPREAD * np.median(judged.length_ns), *DISPATCH_LINE_NS))


def longer_than(gaps: Spans, length_ns: int) -> Spans:
    return gaps[gaps.end_ns - length_ns > gaps.start_ns]  # an endless gap's length would overflow


def _bounded(silence: Spans) -> Spans:
    return silence[(silence.start_ns > -FOREVER_NS) & (silence.end_ns < FOREVER_NS)]


def compilations(silence: Spans, loads: pl.DataFrame, os_calls: pl.DataFrame) -> Spans:
    """Long silences that end in one of the thread's `loads` of code that has just been made.

    The runtime also loads libraries, lazily, before a kernel's first launch. So those count only after a child process.
    """
    long = _bounded(longer_than(silence, MIN_COMPILE_NS))
    if not len(long) or loads.is_empty():
        return Spans.of()
    made = column(catalogue.named(loads, "name", catalogue.COMPILED_LOAD_CALL), "start_ns")
    forked = long.touches(Spans.cover(catalogue.named(os_calls, "name", catalogue.CHILD_PROCESS_CALL)))
    return long[np.isin(long.end_ns, made) | (forked & np.isin(long.end_ns, column(loads, "start_ns")))]


def first_calls(silence: Spans, loads: Spans, first_launches_ns: Ints, operators: pl.DataFrame) -> Spans:
    """Where one of a thread's `operators` loads a kernel and then launches it for the first time.

    The load itself is short. The rest is the library reading its tables and choosing the kernel, also done only once.
    """
    silence = _bounded(silence)
    return silence[silence.touches(loads) & np.isin(silence.end_ns, first_launches_ns)] & Spans.cover(operators)


def waits_for_loader_threads(silence: Spans, loading: list[Spans]) -> Spans:
    """Silences that end just as another thread's `loading` does, for as long as any such thread was at work."""
    if not loading:
        return Spans.of()
    silence = _bounded(silence)
    done_ns: Ints = np.sort(np.concatenate([spans.end_ns for spans in loading]))
    last_ns = np.append(-FOREVER_NS, done_ns)[np.searchsorted(done_ns, silence.end_ns, "right")]
    woken = last_ns > np.maximum(silence.start_ns, silence.end_ns - MAX_WAKE_NS)
    # A loader that keeps up also finishes now and then just before a launch. One that is waited for does so as a rule.
    waits = silence[woken] & Spans.merge(loading)
    habit = woken.sum() >= MIN_LOADER_WAITS
    return waits if habit and 2 * waits.total_ns >= (silence & Spans.merge(loading)).total_ns else Spans.of()
