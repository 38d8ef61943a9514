"""What more loader workers cannot get past: the job's cores, and a thread that every batch goes through."""

from dataclasses import dataclass

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import frames
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.idle.scheduling import CpuUse
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import ByScenario, Fix, FixKind
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.predict import Replay

# What a logical CPU does on a busy machine, over what it does on a quiet one. Two hyperthreads of a core give about 1.2
# times one, and threads that copy compete for memory. With a core each and little traffic, nothing is lost.
BUSY_SPEED = ByScenario(pessimistic=0.6, expected=0.8, optimistic=1.0)
LEFT_OVER = 0.1  # of the stall, in the pessimistic scenario: workers deliver in bursts, and restart with each epoch
LONE_RATIO = 3  # a thread this much busier than any other helper is a stage of its own, not one of a pool
MIN_WORKER_ACTIVITY = 0.2  # of the busiest helper process's records; quieter ones are monitors, not workers
MAX_BUSY_SHARE = 0.9  # a thread that is in its ranges for longer may well be blocked inside them
MIN_CORE_GAIN = 1.1  # more cores that add less than this are not worth a new allocation


@dataclass(frozen=True)
class LoaderLimits:
    """Shares are of the window's time."""

    stall_share: float = 0
    fed_share: float = 1
    """What is left with no stall at all."""
    workers: int | None = None
    """Worker processes for each process that launches."""
    cpus: int | None = None
    """Logical CPUs open to the job."""
    confined: bool = False
    """Whether those are the CPUs that it was seen to be held to, rather than the machine's."""
    load: float | None = None
    """CPUs in use, on average."""
    serial_share: float = 0
    """The time in which one helper thread of the launching process runs."""
    loop_share: float = 1
    """The part that is the loop with most of the stall."""
    loop_stall_share: float = 1
    """The part of the stall that is in that loop."""

    def floor(self, more_cores: bool = False) -> ByScenario:
        """The work of a step stays, so a resource that is in use for some share of the time bounds the gain."""
        core_share = self.load / self.cpus if self.load and self.cpus and not more_cores else 0
        pessimistic, expected, optimistic = (min(max(self.serial_share, core_share) / speed, 1) for speed in BUSY_SPEED)
        bursty = min(self.fed_share + LEFT_OVER * self.stall_share, self.fed_share / BUSY_SPEED.pessimistic, 1)
        return ByScenario(max(pessimistic, bursty), expected, optimistic)

    def fixes(self, more_cores: bool = False) -> tuple[Fix, ...]:
        return (Fix(FixKind.DATA, floor=self.floor(more_cores)),)

    def fixes_in_doubt(self, doubt: float) -> tuple[Fix, ...]:
        """At even odds that it is a loader, the gain is that of other host work, which is halved or overlapped."""
        as_host_code = min(self.fed_share + self.stall_share / 2, max(self.fed_share, self.stall_share))
        floors = (max(own, self.fed_share) * (1 - doubt) + max(as_host_code, own) * doubt for own in self.floor())
        return (Fix(FixKind.DATA, floor=ByScenario(*floors)),)

    def speedup(self, more_cores: bool = False) -> float:
        return 1 / max(self.fed_share, self.floor(more_cores).expected)

    def in_starved_loop(self, more_cores: bool) -> tuple[float, float]:
        """The speed-up of that loop, and the stall's share of it. Its loader must keep up with it alone."""
        saved = (1 - 1 / self.speedup(more_cores)) * self.loop_stall_share
        left = max(self.loop_share - saved, self.loop_share - self.stall_share * self.loop_stall_share, 0)
        speedup = self.loop_share / left if left and self.loop_share < 1 else self.speedup(more_cores)
        return speedup, self.stall_share * self.loop_stall_share / self.loop_share

    @property
    def short_of_cores(self) -> bool:
        return self.speedup(more_cores=True) >= MIN_CORE_GAIN * self.speedup()


def worker_pids(window: Window, timeline: Timeline) -> list[int]:
    """Processes that were active during the window and launched nothing."""
    launchers = timeline.threads.launching_pids
    for events in (timeline.cpu_samples, timeline.host.os_calls):
        during = frames.filtered(events.select("start_ns", "thread"), window.gpus[0].parts.hold_start)
        counts = (
            frames.counts(during, "thread").group_by(pid=pl.col("thread") // THREADS_PER_PID).agg(pl.col("len").sum())
        )
        counts = counts.filter(~pl.col("pid").is_in(launchers))
        if pids := counts.filter(pl.col("len") >= MIN_WORKER_ACTIVITY * pl.col("len").max())["pid"].to_list():
            return pids
    return []


def worker_count(window: Window, timeline: Timeline) -> int | None:
    """For each process that launches."""
    launchers = timeline.threads.launching_pids
    return max(len(pids) // len(launchers), 1) if launchers and (pids := worker_pids(window, timeline)) else None


def loader_thread_share(window: Window, timeline: Timeline) -> float:
    """The most of the window that one helper thread of a launching process spends in ranges named for loading."""
    ranges = catalogue.named(timeline.host.ranges, "label", catalogue.LOADER_RANGE)
    loading, parts, threads = KeyedSpans.cover(ranges), window.gpus[0].parts, timeline.threads
    helpers = (own for own in loading.rows if own // THREADS_PER_PID in threads.launching_pids)
    times_ns = (parts.clip(loading[own]).total_ns for own in helpers if own not in threads.group_leaders)
    return max(times_ns, default=0) / max(parts.total_ns, 1)


def _serial_share(use: CpuUse, thread: int, launchers: list[int]) -> float:
    """In PyTorch, it is the thread that copies each batch into pinned memory."""
    pid = thread // THREADS_PER_PID
    helpers = (busy for other, busy in use.busy.items() if other // THREADS_PER_PID == pid and other not in launchers)
    *_, second, first = sorted([0.0, 0.0, *helpers])
    return first if first >= LONE_RATIO * second else 0


def _load_from_os_calls(window: Window, timeline: Timeline, activity: HostActivity) -> float | None:
    """With no scheduling events: a worker runs whenever it is in no OS call, and so does a launcher that loads."""
    os_calls, span = timeline.host.os_calls, window.gpus[0].parts.longest
    if os_calls.is_empty():
        return None
    in_calls, whole = KeyedSpans.cover(os_calls), Spans.of([span.start_ns], [span.end_ns])
    workers = [pid * THREADS_PER_PID + pid for pid in worker_pids(window, timeline)]
    busy_ns = sum((whole - in_calls[thread]).total_ns for thread in workers) + sum(
        (activity.loading_time(thread).clip(span) - in_calls[thread]).total_ns
        for thread in timeline.threads.group_leaders
    )
    return busy_ns / max(span.length_ns, 1)


def loader_limits(
    window: Window, timeline: Timeline, activity: HostActivity, machine_cpus: int | None, replay: Replay | None
) -> LoaderLimits:
    launchers, stall_share = list(timeline.threads.group_leaders), window.share(Cause.DATA_STALL)
    if not stall_share or not launchers or replay is None:
        return LoaderLimits()
    fed_share = min(replay.time_left((Fix(FixKind.DATA),)), 1) if replay.trusted else max(1 - stall_share, 0.001)
    gpu = max(window.gpus, key=lambda gpu: gpu.by_cause[Cause.DATA_STALL])
    thread = next((thread for thread in launchers if thread // THREADS_PER_PID in gpu.timeline.pids), launchers[0])
    use = activity.scheduling.use(thread, gpu.parts.longest)
    cpus = use.cpus if use and use.confined else machine_cpus
    load = use.load if use else _load_from_os_calls(window, timeline, activity)
    starved = max(
        (own.window for own in window.stretches), key=lambda own: own.time_ns(Cause.DATA_STALL), default=window
    )
    return LoaderLimits(
        loop_share=starved.total_ns / window.total_ns,
        loop_stall_share=starved.time_ns(Cause.DATA_STALL) / window.time_ns(Cause.DATA_STALL),
        stall_share=stall_share,
        fed_share=fed_share,
        workers=worker_count(window, timeline),
        cpus=cpus,
        confined=bool(use and use.confined and use.cpus != machine_cpus),
        load=min(load, cpus) if load and cpus else None,
        serial_share=_serial_share(use, thread, launchers) if use else 0,
    )
