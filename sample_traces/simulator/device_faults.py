"""Simulated faults of the GPU. With `fixed`, each gives the same seed's run after the advised change."""

from typing import Literal

from sample_traces.simulator.lockstep import START_NS, Job, collective
from sample_traces.simulator.recording import global_tid
from sample_traces.simulator.workload import MS, US

STEPS = 14
FULL_HZ = 1_410_000_000
OTHER_PID = 977
RESTORE_START, SAVE_END = 8, 7
MIGRATE_IN, MIGRATE_OUT = 11, 12
BY_PREFETCH, BY_FAULT, BY_EVICTION = 1, 2, 4
LINK_BYTES_PER_NS = 24
Unevenness = Literal["steady", "varying", "threads", "in_turn", "unrelated", "light_rank_late"]


def layers(job: Job, count: int = 8) -> list[tuple[str, float]]:
    return [(f"layer_{letter}", job.draw.uniform(0.2, 1.5) * MS) for letter in "abcdefghijklmnop"[:count]]


def changing_clock(seed: int, fixed: bool = False, kind: Literal["falls", "ramps", "idles"] = "falls") -> Job:
    """The look-alikes: a clock that starts low, and one that drops only between steps."""
    job = Job(seed)
    rank, kernels = job.ranks[0], layers(job)
    low, turn = job.draw.uniform(0.55, 0.85), job.draw.randint(4, 8)
    on_clock = [job.draw.choice([0.2, 0.9, 1]) for _ in kernels]  # memory-bound kernels follow it least
    host_ns = job.draw.uniform(0.6, 3) * MS
    job.out.add("TARGET_INFO_GPU_METRICS", typeId=0, metricId=0, metricName="GPC Clock Frequency [MHz]")

    def sample(start_ns: float, end_ns: float, speed: float) -> None:
        for time_ns in range(int(start_ns), int(end_ns), int(100 * US)):
            rate_hz = FULL_HZ * speed * job.draw.uniform(0.997, 1.003)
            job.out.add("GPU_METRICS", timestamp=time_ns, typeId=0, metricId=0, value=rate_hz)

    for step in range(STEPS):
        slow = not fixed and {"falls": step >= turn, "ramps": step < turn, "idles": False}[kind]
        speed, start_ns = low if slow else 1, rank.host_ns
        with job.step():
            for (name, time_ns), share in zip(kernels, on_clock, strict=True):
                rank.kernel(name, time_ns * (1 - share + share / speed))
        sample(start_ns, rank.host_ns, speed)
        sample(rank.host_ns, rank.host_ns + host_ns, 0.15 if kind == "idles" else speed)
        rank.host_ns += host_ns
    return job


def time_sliced(seed: int, fixed: bool = False, only_when_idle: bool = False, masked_ids: bool = False) -> Job:
    """Another process has every second slice; in the look-alike, only the time between steps."""
    job = Job(seed)
    rank, kernels = job.ranks[0], layers(job)
    ours_ns, theirs_ns = 2 * MS, job.draw.uniform(0.5, 4) * MS
    period_ns, host_ns = ours_ns + theirs_ns, 3 * MS if only_when_idle else job.draw.uniform(0, 200) * US

    def turn(start_ns: float, end_ns: float, pid: int) -> None:
        owner = {"contextId": pid, "globalPid": global_tid(0 if masked_ids else pid, 0), "gpuId": 0}
        job.out.add("GPU_CONTEXT_SWITCH_EVENTS", tag=RESTORE_START, timestamp=start_ns, **owner)
        job.out.add("GPU_CONTEXT_SWITCH_EVENTS", tag=SAVE_END, timestamp=end_ns, **owner)

    def sliced(ready_ns: float, work_ns: float) -> tuple[float, float]:
        number, into_ns = divmod(ready_ns, period_ns)
        number, into_ns = (number + 1, 0) if into_ns >= ours_ns else (number, into_ns)
        start_ns = number * period_ns + into_ns
        return start_ns, start_ns + work_ns + (into_ns + work_ns) // ours_ns * theirs_ns

    if not fixed and not only_when_idle:
        rank.pace = sliced
    for _ in range(STEPS):
        start_ns = rank.host_ns
        with job.step():
            for name, time_ns in kernels:
                rank.kernel(name, time_ns)
        if only_when_idle:
            turn(start_ns, rank.host_ns, rank.pid)
            turn(rank.host_ns + 5 * US, rank.host_ns + host_ns - 5 * US, OTHER_PID)
        rank.host_ns += host_ns
    if rank.pace is sliced:
        for number in range(int(START_NS // period_ns), int(rank.host_ns // period_ns) + 2):
            turn(number * period_ns - 1, number * period_ns + ours_ns, rank.pid)
            turn(number * period_ns + ours_ns + 5 * US, (number + 1) * period_ns - 5 * US, OTHER_PID)
    return job


def uneven_work(seed: int, fixed: bool = False, kind: Unevenness = "steady") -> Job:
    """The look-alikes: GPUs that take turns, unrelated processes, and a lighter rank whose host makes it last."""
    job = Job(seed, 2 + seed % 3, threads=kind in ("threads", "in_turn"))
    kernels, loads = layers(job), [job.draw.uniform(0.7, 1) for _ in job.ranks[1:]] + [job.draw.uniform(1.3, 1.8)]
    left = job.draw.uniform(0, 0.25) if fixed else 1  # no split is perfect
    even = sum(loads) / len(loads)
    for _ in range(STEPS):
        if kind == "varying":
            job.draw.shuffle(loads)
        with job.step():
            if kind == "light_rank_late":
                job.ranks[0].kernel("first", 10 * US)
                job.ranks[0].host_ns += sum(time_ns for _, time_ns in kernels) * 1.2
            for rank, load in zip(job.ranks, loads, strict=True):
                for name, time_ns in kernels:
                    rank.kernel(name, time_ns * (even + left * (load - even)))
                if kind == "in_turn":
                    rank.synchronize()
                    job.barrier()
            if kind in ("steady", "varying", "light_rank_late"):
                collective(job.ranks, "AllReduce", 300 * US)
        if kind == "threads":
            job.barrier()
        for rank in job.ranks if kind == "unrelated" else ():
            rank.host_ns += 2 * MS
    return job


def page_faults(
    seed: int, fixed: bool = False, kind: Literal["faults", "evicts", "prefetches_beside"] = "faults"
) -> Job:
    """Each step's input is managed memory that the host has written. The look-alike prefetches under a kernel."""
    job = Job(seed)
    rank, kernels = job.ranks[0], layers(job, 4)
    chunk_bytes, chunk_count = 2**17, job.draw.randint(60, 200)
    fault_ns, prefetch_rate = job.draw.uniform(20, 60) * US, job.draw.uniform(0.45, 0.95) * LINK_BYTES_PER_NS
    chunk_ns = chunk_bytes / LINK_BYTES_PER_NS

    def migrate(start_ns: float, time_ns: float, size_bytes: int, cause: int, direction: int = MIGRATE_IN) -> None:
        row = job.out.copy(direction, size_bytes, 0, start_ns, start_ns + time_ns, job.out.place(0))
        row["migrationCause"] = cause

    rank.call("cudaMallocManaged")
    for _ in range(STEPS):
        with job.step():
            size_bytes = chunk_bytes * chunk_count
            if fixed:
                rank.call("cudaMemPrefetchAsync")
                migrate(start_ns := rank.ready_ns, size_bytes / prefetch_rate, size_bytes, BY_PREFETCH)
                rank.stream_ns = start_ns + size_bytes / prefetch_rate
                rank.kernel("first_touch", 1 * MS)
            elif kind == "prefetches_beside":
                rank.call("cudaMemPrefetchAsync")
                migrate(rank.kernel("first_touch", 3 * MS), size_bytes / prefetch_rate, size_bytes, BY_PREFETCH)
            else:
                start_ns = rank.kernel("first_touch", 1 * MS + chunk_count * (fault_ns + chunk_ns))
                for number in range(chunk_count):
                    time_ns = start_ns + number * (fault_ns + chunk_ns)
                    migrate(time_ns + fault_ns, chunk_ns, chunk_bytes, BY_FAULT)
                    if kind == "evicts":
                        migrate(time_ns, chunk_ns, chunk_bytes, BY_EVICTION, MIGRATE_OUT)
            for name, time_ns in kernels:
                rank.kernel(name, time_ns)
    return job
