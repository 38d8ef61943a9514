"""What the program has to share or loses to its machine: CPUs, the GIL, the GPU and its clock."""

from functools import partial

import polars as pl

from nsys_diagnose.findings.rule import Section, TraceNeeds
from nsys_diagnose.model.host_results import HostThread
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.topics.contention import clock_throttling, cpu_contention, gil_contention, shared_gpu

RULES = (gil_contention.RULE, cpu_contention.RULE, shared_gpu.RULE, clock_throttling.RULE)

LISTED_THREADS = 16  # the launching threads come first, then the busiest
MIN_BUSY_SHARE = 0.05  # of the window; quieter threads compete with nobody
_OF_NSYS = "[NSys"  # how the profiler names its own threads


def _threads(run: TraceNeeds) -> tuple[HostThread, ...]:
    """Each thread's time running, preempted and blocked."""
    launchers, scheduling = list(run.timeline.threads.group_leaders), run.activity.scheduling
    span = run.window.gpus[0].parts.longest if run.window.gpus else None
    if span is None or not launchers or not (use := scheduling.use(launchers[0], span)):
        return ()
    busy = sorted((thread for thread, share in use.busy.items() if share >= MIN_BUSY_SHARE), key=lambda t: -use.busy[t])
    profilers = set(run.timeline.host.thread_names.filter(pl.col("name").str.starts_with(_OF_NSYS))["thread"])
    busy = [thread for thread in busy if thread not in profilers]
    listed = dict.fromkeys([*(thread for thread in launchers if use.busy.get(thread)), *busy])
    return tuple(
        HostThread(
            pid=run.capture.recorded_pid(thread // THREADS_PER_PID),
            tid=thread % THREADS_PER_PID,
            launches=thread in launchers,
            **scheduling.times(thread, span)._asdict(),
        )
        for thread in list(listed)[:LISTED_THREADS]
    )


def section(run: TraceNeeds) -> Section:
    return partial(DiagnosisFields, threads=_threads(run))
