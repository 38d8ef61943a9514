"""A small simulated job whose ranks are driven by hand, one stream each, for planting faults of GPUs and links."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from statistics import mean

from sample_traces.simulator import recording
from sample_traces.simulator.recording import Recording, Row, global_tid
from sample_traces.simulator.workload import MS, US

Pace = Callable[[float, float], tuple[float, float]]
"""When a kernel starts and ends, given when it is ready and what it takes on an undisturbed GPU."""
LAUNCH_NS, START_LATENCY_NS, KERNEL_GAP_NS, WAKE_NS = 6 * US, 4 * US, 1 * US, 3 * US
START_NS = 100 * MS


def undisturbed(ready_ns: float, work_ns: float) -> tuple[float, float]:
    return ready_ns, ready_ns + work_ns


class Rank:
    def __init__(self, out: Recording, device: int, pid: int, seed: int) -> None:
        self.out, self.device, self.pid, self.tid = out, device, pid, pid + device
        self.host_ns = self.stream_ns = float(START_NS)
        self.pace: Pace = undisturbed
        self._noise = random.Random(f"{seed} {device}")

    def call(self, name: str, until_ns: float = 0) -> Row:
        """Returns the place of the work that the call issues."""
        start_ns, correlation = self.host_ns, self.out.correlation(self.pid)
        self.host_ns = max(start_ns + LAUNCH_NS, until_ns)
        self.out.call(name, start_ns, self.host_ns, correlation, self.pid, self.tid)
        return self.out.place(correlation, self.pid, self.device)

    @property
    def ready_ns(self) -> float:
        return max(self.stream_ns + KERNEL_GAP_NS, self.host_ns + START_LATENCY_NS)

    def kernel(self, name: str, work_ns: float) -> float:
        """Returns its start."""
        place = self.call("cudaLaunchKernel")
        start_ns, self.stream_ns = self.pace(self.ready_ns, work_ns * self._noise.uniform(0.99, 1.01))
        self.out.kernel(name, start_ns, self.stream_ns, place)
        return start_ns

    def copy(self, kind: int, size_bytes: int, time_ns: float) -> None:
        start_ns = max(self.ready_ns, self.host_ns + LAUNCH_NS)
        self.stream_ns = start_ns + time_ns
        place = self.call("cudaMemcpy", self.stream_ns + WAKE_NS)
        self.out.copy(kind, size_bytes, recording.PINNED, start_ns, self.stream_ns, place)

    def synchronize(self) -> None:
        start_ns = self.host_ns
        place = self.call("cudaStreamSynchronize", self.stream_ns + WAKE_NS)
        self.out.add(recording.SYNC, start=start_ns, end=self.host_ns, **place, syncType=3)

    def mpi(self, name: str, start_ns: float, size_bytes: int) -> None:
        """A call that has just returned."""
        thread, text = global_tid(self.pid, self.tid), self.out.intern(name)
        self.out.add("MPI_P2P_EVENTS", start=start_ns, end=self.host_ns, globalTid=thread, textId=text, size=size_bytes)


def collective(
    ranks: Sequence[Rank], name: str, transfer_ns: float, size_bytes: int | None = None, group: int | None = None
) -> None:
    places = []
    for rank in ranks:
        start_ns = rank.host_ns
        places.append(rank.call("cuLaunchKernelEx"))
        payload = (
            None
            if size_bytes is None
            else json.dumps({"NCCL communicator ID": group, "Message size [bytes]": size_bytes})
        )
        rank.out.range(f"nccl{name}", start_ns, rank.host_ns, rank.pid, rank.tid).update(domainId=1, jsonText=payload)
    end_ns = max(rank.ready_ns for rank in ranks) + transfer_ns
    for rank, place in zip(ranks, places, strict=True):
        rank.out.kernel(f"ncclDevKernel_{name}(args)", rank.ready_ns, end_ns, place)
        rank.stream_ns = end_ns


class Job:
    """With `threads`, one process drives every GPU."""

    def __init__(self, seed: int, rank_count: int = 1, threads: bool = False) -> None:
        self.out, self.draw = Recording(), random.Random(seed)
        pids = [recording.PID + (0 if threads else 100 * device) for device in range(rank_count)]
        self.ranks = [Rank(self.out, device, pid, seed) for device, pid in enumerate(pids)]
        self._ends_ns: list[float] = []
        for rank in self.ranks:
            self.out.gpu(rank.device)

    @contextmanager
    def step(self) -> Iterator[None]:
        starts_ns = [rank.host_ns for rank in self.ranks]
        yield
        for rank, start_ns in zip(self.ranks, starts_ns, strict=True):
            rank.synchronize()
            self.out.range(f"step {len(self._ends_ns)}", start_ns, rank.host_ns, rank.pid, rank.tid)
        self._ends_ns.append(max(rank.host_ns for rank in self.ranks))

    def barrier(self) -> None:
        """Between threads, so it leaves no record."""
        time_ns = max(rank.host_ns for rank in self.ranks)
        for rank in self.ranks:
            rank.host_ns = time_ns

    @property
    def step_ns(self) -> float:
        """The mean, without the first step and the last."""
        return mean(after - before for before, after in pairwise(self._ends_ns[:-1]))
