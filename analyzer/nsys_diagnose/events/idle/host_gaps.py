"""Host gaps, in which a thread issues no GPU work, and what the way that one ends says about it."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core.arrays import Flags, Ints, column
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.scratch import Writer
from nsys_diagnose.core.units import MS, US

MAX_DISPATCH_NS = 500 * US  # eager PyTorch needs up to about this between two launches, on a usual host
DISPATCH_SPREAD = 25  # and that is about this many times its median gap, so the line moves with the host's speed
DISPATCH_LINE_NS = (250 * US, 1 * MS)  # a faster host still has slow operators; no framework takes longer for each
DOUBTFUL_GAP_NS = (200 * US, 1250 * US)  # around wherever the line may fall, length alone does not tell
MIN_FITTED_GAPS = 50  # fewer do not show the host's pace
SAMPLED_GAPS = 10_000  # enough for a median
MIN_COMPILE_NS = 20 * MS  # no compiler is done sooner; a shorter gap before a load is the program's own work


class ThreadGaps:
    """All the time outside some of one thread's calls. Only gaps that may be more than dispatch are kept whole."""

    def __init__(self) -> None:
        self._reach_ns, self._long, self._lengths_ns = -FOREVER_NS, list[Spans](), Writer()

    def add(self, start_ns: Ints, end_ns: Ints) -> None:
        """The next calls, in order of start. One that takes no time ends no gap."""
        if not (lasting := end_ns > start_ns).all():
            start_ns, end_ns = start_ns[lasting], end_ns[lasting]
        reach_ns = np.maximum.accumulate(np.append(self._reach_ns, end_ns))
        gaps, self._reach_ns = Spans.of(reach_ns[:-1], start_ns), int(reach_ns[-1])
        self._long.append(longer_than(gaps, DOUBTFUL_GAP_NS[0]))
        self._lengths_ns.append(np.minimum(gaps.length_ns, np.iinfo(np.int32).max).astype(np.int32))

    def long(self) -> Spans:
        return Spans.joined([*self._long, Spans.of([self._reach_ns], [FOREVER_NS])])

    def dispatch_line_ns(self) -> int:
        """The longest of the gaps that is still the framework's dispatch."""
        lengths_ns = self._lengths_ns.array()
        if (count := len(lengths_ns) + 1) < MIN_FITTED_GAPS:
            return MAX_DISPATCH_NS
        usual_ns = np.median(lengths_ns[1 :: max(count // SAMPLED_GAPS, 1)])  # the first is endless
        return int(min(max(DISPATCH_SPREAD * usual_ns, DISPATCH_LINE_NS[0]), DISPATCH_LINE_NS[1]))


def longer_than(gaps: Spans, length_ns: int) -> Spans:
    return gaps[gaps.end_ns - length_ns > gaps.start_ns]  # an endless gap's length would overflow


def beyond_dispatch(gaps: Spans, line_ns: int, blocked_ns: Ints) -> Spans:
    """A gap that ends as the thread blocks leads up to no launch, so a slow host does not excuse it."""
    limit_ns = np.where(np.isin(gaps.end_ns, blocked_ns), DISPATCH_LINE_NS[0], line_ns)
    return gaps[gaps.end_ns - limit_ns > gaps.start_ns]


def bounded(host_gaps: KeyedSpans) -> KeyedSpans:
    """Without the time before each thread's first call and after its last."""
    return host_gaps.where((host_gaps.start_ns > -FOREVER_NS) & (host_gaps.end_ns < FOREVER_NS))


def _touching(host_gaps: KeyedSpans, events: pl.DataFrame) -> Flags:
    return KeyedSpans.cover(events).covered_between(host_gaps.key, host_gaps.start_ns, host_gaps.end_ns) > 0


def _ended_by(host_gaps: KeyedSpans, calls: pl.DataFrame) -> Flags:
    start_ns = column(calls, "start_ns")
    return KeyedSpans.union(column(calls, "thread"), start_ns, start_ns + 1).contains(host_gaps.key, host_gaps.end_ns)


def compilations(
    host_gaps: KeyedSpans, setting_up: pl.DataFrame, loads: pl.DataFrame, os_calls: pl.DataFrame
) -> KeyedSpans:
    """Long host gaps that end in the thread's load of code that has just been made, or lead up to such a gap.

    The runtime also loads libraries, lazily, before a kernel's first launch. So those count only after a child process.
    """
    host_gaps = bounded(host_gaps)
    long = host_gaps.where((host_gaps.end_ns - host_gaps.start_ns > MIN_COMPILE_NS) & _ended_by(host_gaps, setting_up))
    if not len(long):
        return long
    made = _ended_by(long, catalogue.named(loads, "name", catalogue.COMPILED_LOAD_CALL))
    made |= _ended_by(long, loads) & _touching(long, catalogue.named(os_calls, "name", catalogue.CHILD_PROCESS_CALL))
    # Numba calls the driver between its own passes and NVVM's.
    made[:-1] |= made[1:] & (np.diff(long.key) == 0) & (long.start_ns[1:] - long.end_ns[:-1] < DISPATCH_LINE_NS[0])
    return long.where(made)


def between_loads(host_gaps: KeyedSpans, calls: pl.DataFrame) -> KeyedSpans:
    """Host gaps from one of a thread's calls that load code to the next, in which a library unpacks its kernels."""
    thread, end_ns = column(calls, "thread"), column(calls, "end_ns")
    begun = KeyedSpans.union(thread, end_ns, end_ns + 1).contains(host_gaps.key, host_gaps.start_ns)
    return host_gaps.where(begun & _ended_by(host_gaps, calls))


def first_calls(
    host_gaps: KeyedSpans, loads: pl.DataFrame, first_launches: pl.DataFrame, operators: pl.DataFrame
) -> KeyedSpans:
    """Where one of a thread's `operators` loads a kernel and then launches it for the first time.

    The load itself is short. The rest is the library reading its tables and choosing the kernel, also done only once.
    """
    host_gaps = bounded(host_gaps)
    found = host_gaps.where(_touching(host_gaps, loads) & _ended_by(host_gaps, first_launches))
    return found.within(KeyedSpans.cover(operators), found.key) if len(found) else found
