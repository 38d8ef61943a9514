"""The CPUs that a job had, and each thread's time running, preempted and blocked."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import column, groups
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.units import MS, US
from nsys_diagnose.model.trace import PIDS_PER_FILE, THREADS_PER_PID, HostEvents

TAKEN_SHARE = 0.9  # of a thread's absence: if others held its CPU for this much, it could not have run there
MAX_UNSEEN_WAIT_NS = 30 * MS  # some time slices; with no OS trace, a longer absence is more likely a sleep
# The scheduler wakes a thread on an idle CPU if it may, so a free job visits about as many CPUs as it has threads.
CROWDED_THREADS_PER_CPU = 2
SWITCH_INTERVAL_NS = (
    5 * MS,
    5_300 * US,
)  # a thread waits 5 ms for the GIL before it asks again, and wakes a little late
MIN_TIMED_OUT_WAITS = 20  # fewer sleeps of one length can be chance
FULL_SHARE = 0.8  # of its CPUs' time; a job that uses this much of them, with threads to spare, has no others


class ThreadTimes(NamedTuple):
    running_ns: int
    preempted_ns: int
    blocked_ns: int


class CpuUse(NamedTuple):
    """Of one machine, over some span."""

    cpus: int
    """Logical CPUs that any thread of the job ever ran on."""
    confined: bool
    """Whether those are all that the job may use. Otherwise they are only a lower bound."""
    busy: dict[int, float]
    """By thread, the share of the span in which it ran."""

    @property
    def load(self) -> float:
        """CPUs in use, on average."""
        return sum(self.busy.values())


class Scheduling:
    def __init__(self, host: HostEvents, launchers: Collection[int]) -> None:
        self._turns, self._os_calls = host.turns, host.os_calls
        self.preempted = {thread: self._preempted(thread) for thread in launchers if self.recorded}
        """For each launching thread, when it could have run and had no CPU."""

    @property
    def recorded(self) -> bool:
        return not self._turns.is_empty()

    def _on_machine_of(self, thread: int) -> pl.DataFrame:
        """Each file of a job can be from another machine."""
        threads_per_file = PIDS_PER_FILE * THREADS_PER_PID
        return self._turns.filter(pl.col("thread") // threads_per_file == thread // threads_per_file)

    def _preempted(self, thread: int) -> Spans:
        """Where the trace lacks the thread's state: it was in no OS call, and the job's other threads had its CPU."""
        turns = self._turns.filter(thread=thread)
        if turns.height < 2:
            return Spans.of()
        left_ns, back_ns = np.maximum.accumulate(column(turns, "end_ns"))[:-1], column(turns, "start_ns")[1:]
        others = self._on_machine_of(thread).filter(pl.col("thread") != thread)
        taken_ns = np.zeros(len(left_ns), dtype=np.int64)
        for cpu, rows in groups(column(turns, "cpu")[1:]):
            taken_ns[rows] = Spans.cover(others.filter(cpu=cpu)).covered_between(left_ns[rows], back_ns[rows])
        displaced = taken_ns >= TAKEN_SHARE * (back_ns - left_ns)
        if self._os_calls.is_empty():
            displaced &= back_ns - left_ns <= MAX_UNSEEN_WAIT_NS
        else:
            displaced &= ~Spans.cover(self._os_calls.filter(thread=thread)).contains(left_ns)
        preempted = turns["runnable"][:-1].fill_null(pl.Series(displaced)).to_numpy()
        return Spans.of(left_ns[preempted], back_ns[preempted])

    def timed_out_waits(self, thread: int) -> Spans:
        """Sleeps of just over Python's switch interval, beside a busy thread of the process: asking for the GIL."""
        absences = self.running(thread).complement(self.running(thread).hull)
        low_ns, high_ns = SWITCH_INTERVAL_NS
        timed = absences[(absences.length_ns >= low_ns) & (absences.length_ns <= high_ns)]
        near = np.count_nonzero((absences.length_ns >= low_ns / 2) & (absences.length_ns <= 2 * low_ns))
        if len(timed) < max(MIN_TIMED_OUT_WAITS, near / 2):
            return Spans.of()
        process = pl.col("thread") // THREADS_PER_PID == thread // THREADS_PER_PID
        return timed & Spans.cover(self._turns.filter(process, pl.col("thread") != thread))

    def running(self, thread: int) -> Spans:
        return Spans.cover(self._turns.filter(thread=thread))

    def times(self, thread: int, span: Span) -> ThreadTimes:
        running_ns = self.running(thread).clip(span).total_ns
        preempted_ns = (
            (self.preempted[thread] if thread in self.preempted else self._preempted(thread)).clip(span).total_ns
        )
        return ThreadTimes(running_ns, preempted_ns, span.length_ns - running_ns - preempted_ns)

    def use(self, thread: int, span: Span) -> CpuUse | None:
        """On the machine of `thread`."""
        turns = self._on_machine_of(thread)
        if turns.is_empty() or span.length_ns <= 0:
            return None
        inside_ns = pl.col("end_ns").clip(*span) - pl.col("start_ns").clip(*span)
        busy = dict(turns.group_by("thread").agg(inside_ns.sum() / span.length_ns).sort("thread").iter_rows())
        cpus = turns["cpu"].n_unique()
        full = len(busy) > cpus and sum(busy.values()) >= FULL_SHARE * cpus
        return CpuUse(cpus, full or len(busy) >= CROWDED_THREADS_PER_CPU * cpus, busy)
