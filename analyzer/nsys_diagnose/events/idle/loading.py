"""Recognise data loading by waits for a loader's threads."""

import numpy as np

from nsys_diagnose.core.arrays import Ints, groups, run_starts
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.units import MS
from nsys_diagnose.events.idle.host_gaps import bounded
from nsys_diagnose.model.trace import THREADS_PER_PID

MIN_LOADER_WAITS = 3  # fewer can end with another thread's work by chance
MAX_WAKE_NS = 2 * MS  # from the end of another thread's work to the next call of the thread that waited for it


def _several_at_work(loading: KeyedSpans) -> Spans:
    order = np.argsort(loading.start_ns, kind="stable")
    start_ns, end_ns = loading.start_ns[order][1:], loading.end_ns[order]
    end_ns = np.minimum(end_ns[1:], np.maximum.accumulate(end_ns)[:-1])
    return Spans.union(start_ns[end_ns > start_ns], end_ns[end_ns > start_ns])


def _last_done_by_another_ns(loading: KeyedSpans, thread: Ints, times_ns: Ints) -> Ints:
    order = np.argsort(loading.end_ns, kind="stable")
    done_ns, loader = np.append(-FOREVER_NS, loading.end_ns[order]), np.append(-1, loading.key[order])
    last = np.searchsorted(done_ns, times_ns, "right") - 1
    run_began = np.maximum.accumulate(np.arange(len(loader)) * run_starts(loader))
    last_ns: Ints = done_ns[np.where(loader[last] == thread, run_began[last] - 1, last)]
    return last_ns


class LoaderThreadWaits:
    """Host gaps that end just as another thread's `loading` does, for as long as any such thread was at work.

    The waits are never listed for all threads: where each also loads, every one would hold the loading of all others.
    """

    def __init__(self, host_gaps: KeyedSpans, loading: KeyedSpans) -> None:
        host_gaps = bounded(host_gaps)
        by_process = dict(groups(host_gaps.key // THREADS_PER_PID))
        self._at_work = KeyedSpans.union(loading.key // THREADS_PER_PID, loading.start_ns, loading.end_ns)
        """By process."""
        woken, at_most_one = np.zeros(len(host_gaps), dtype=np.bool_), {}
        for pid, rows in groups(loading.key // THREADS_PER_PID):
            if pid in by_process:
                own, quiet = loading.where(rows), host_gaps.where(by_process[pid])
                at_most_one[pid] = _several_at_work(own).complement()
                last_ns = _last_done_by_another_ns(own, quiet.key, quiet.end_ns)
                woken[by_process[pid]] = last_ns > np.maximum(quiet.start_ns, quiet.end_ns - MAX_WAKE_NS)
        self._alone = loading.within(KeyedSpans.of(at_most_one), loading.key // THREADS_PER_PID)
        """By thread, when it is the only one at work."""

        thread, times_ns = host_gaps.key, (host_gaps.start_ns, host_gaps.end_ns)
        beside_ns = self._at_work.covered_between(thread // THREADS_PER_PID, *times_ns)
        beside_ns -= self._alone.covered_between(thread, *times_ns)
        # A loader that keeps up also finishes now and then just before a launch. One that is waited for does as a rule.
        number = np.cumsum(run_starts(thread))
        recurs = np.bincount(number, woken) >= MIN_LOADER_WAITS
        recurs &= 2 * np.bincount(number, beside_ns * woken) >= np.bincount(number, beside_ns)
        self._woken = host_gaps.where(woken & recurs[number])

    def parts_of(self, thread: Ints, spans: Spans) -> Spans:
        """As `KeyedSpans.parts_of`."""
        waits = self._woken.parts_of(thread, Spans.of(spans.start_ns, spans.end_ns, np.arange(len(spans))))
        waits = self._at_work.parts_of(thread[waits.tag] // THREADS_PER_PID, waits)
        waits -= self._alone.parts_of(thread[waits.tag], waits)
        return Spans(waits.start_ns, waits.end_ns, spans.tag[waits.tag])

    def __getitem__(self, thread: int) -> Spans:
        woken = self._woken[thread]
        return (woken & self._at_work[thread // THREADS_PER_PID]) - self._alone[thread] if len(woken) else woken
