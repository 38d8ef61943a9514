"""The CPUs that a job had, and each thread's time running, preempted and blocked."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import column, columns
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.units import MS, US
from nsys_diagnose.model.trace import THREADS_PER_PID, HostEvents

TAKEN_SHARE = 0.9  # of a thread's absence: if others held its CPU for this much, it could not have run there
SWITCH_NS = 50 * US  # a thread that takes a CPU from another runs there within this
MAX_UNSEEN_WAIT_NS = 30 * MS  # some time slices; with no OS trace, a longer absence is more likely a sleep
# The scheduler wakes a thread on an idle CPU if it may, so a free job visits about as many CPUs as it has threads.
CROWDED_THREADS_PER_CPU = 2
# A thread waits 5 ms for the GIL before it asks again, and wakes a little late.
SWITCH_INTERVAL_NS = (5 * MS, 5_300 * US)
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
        self._time_slices, self._os_calls, self._launchers = host.cpu_slices, host.os_calls, frozenset(launchers)
        self._threads_per_machine = host.pids_per_file * THREADS_PER_PID  # each file of a job can be from another
        self._machine = pl.col("thread") // self._threads_per_machine
        self._cpu_in_job = self._machine * 2**32 + pl.col("cpu")  # every machine numbers its CPUs from zero
        self.preempted = self._preempted(launchers)
        """For each launching thread, when it could have run and had no CPU."""

    @property
    def recorded(self) -> bool:
        return not self._time_slices.is_empty()

    @cached_property
    def _cpus_taken(self) -> KeyedSpans:
        return KeyedSpans.cover(self._time_slices.with_columns(cpu=self._cpu_in_job), "cpu")

    def _absences(self, threads: Collection[int]) -> pl.DataFrame:
        """Between each time slice of a thread and its next, with the CPUs of both, and `runnable`."""
        own = self._time_slices.filter(pl.col("thread").is_in(list(threads))).sort("thread", maintain_order=True)
        return own.select(
            "thread",
            pl.col("runnable").shift(),
            start_ns=pl.col("end_ns").cum_max().over("thread").shift(),
            end_ns="start_ns",
            cpu=self._cpu_in_job,
            left_cpu=self._cpu_in_job.shift().fill_null(-1),
        ).filter(pl.col("thread").diff() == 0, pl.col("end_ns") > pl.col("start_ns"))

    def _preempted(self, threads: Collection[int]) -> KeyedSpans:
        """Where the trace lacks a thread's state: it was in no OS call, and the job's other threads had its CPU."""
        if not self.recorded:
            return KeyedSpans.of({})
        absences = self._absences(threads)
        thread, left_ns, back_ns = columns(absences, "thread", "start_ns", "end_ns")
        taken_ns = self._cpus_taken.covered_between(column(absences, "cpu"), left_ns, back_ns)
        displaced = taken_ns >= TAKEN_SHARE * (back_ns - left_ns)
        # A thread that leaves its CPU idle went to sleep.
        displaced &= self._cpus_taken.covered_between(column(absences, "left_cpu"), left_ns, left_ns + SWITCH_NS) > 0
        if self._os_calls.is_empty():
            displaced &= back_ns - left_ns <= MAX_UNSEEN_WAIT_NS
        else:
            os_calls = frames.filtered(self._os_calls, pl.col("thread").is_in(list(threads)))
            displaced &= ~KeyedSpans.cover(os_calls).contains(thread, left_ns)
        return KeyedSpans.cover(absences.filter(absences["runnable"].fill_null(pl.Series(displaced))))

    @cached_property
    def timed_out_waits(self) -> KeyedSpans:
        """Sleeps of just over Python's switch interval, beside a busy thread of the process: asking for the GIL."""
        length_ns, (low_ns, high_ns) = pl.col("end_ns") - pl.col("start_ns"), SWITCH_INTERVAL_NS
        timed, near = length_ns.is_between(low_ns, high_ns), length_ns.is_between(low_ns / 2, 2 * low_ns)
        recurs = (timed.sum() >= MIN_TIMED_OUT_WAITS) & (2 * timed.sum() >= near.sum())
        sleeps = KeyedSpans.cover(self._absences(self._launchers).filter(timed & recurs.over("thread")))
        if not len(sleeps):
            return sleeps
        busy = KeyedSpans.cover(self._time_slices.with_columns(pid=pl.col("thread") // THREADS_PER_PID), "pid")
        return sleeps.within(busy, sleeps.key // THREADS_PER_PID)

    @cached_property
    def _running(self) -> KeyedSpans:
        return KeyedSpans.cover(self._time_slices)

    def running(self, thread: int) -> Spans:
        return self._running[thread]

    def times(self, thread: int, span: Span) -> ThreadTimes:
        running_ns = self.running(thread).clip(span).total_ns
        preempted = self.preempted if thread in self._launchers else self._preempted([thread])
        preempted_ns = preempted[thread].clip(span).total_ns
        return ThreadTimes(running_ns, preempted_ns, span.length_ns - running_ns - preempted_ns)

    def use(self, thread: int, span: Span) -> CpuUse | None:
        """On the machine of `thread`."""
        time_slices = self._time_slices.filter(self._machine == thread // self._threads_per_machine)
        if time_slices.is_empty() or span.length_ns <= 0:
            return None
        inside_ns = pl.col("end_ns").clip(*span) - pl.col("start_ns").clip(*span)
        busy = dict(time_slices.group_by("thread").agg(inside_ns.sum() / span.length_ns).sort("thread").iter_rows())
        cpus = time_slices["cpu"].n_unique()
        full = len(busy) > cpus and sum(busy.values()) >= FULL_SHARE * cpus
        return CpuUse(cpus, full or len(busy) >= CROWDED_THREADS_PER_CPU * cpus, busy)
