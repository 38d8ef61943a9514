"""The simulated program: its loader, and the loop that each rank's main thread runs."""

import random
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import simpy

from sample_traces.simulator.cuda import COMM_STREAM, COPY_STREAM, MAIN_STREAM, Cuda, Kernel, Rendezvous, Work
from sample_traces.simulator.model import build_model
from sample_traces.simulator.operators import operator_range
from sample_traces.simulator.recording import D2H, H2D, KERNEL, Recording, global_tid
from sample_traces.simulator.workload import MS, US, Workload

BATCHES_AHEAD = 2  # for each worker, as in PyTorch
VALIDATION_BATCHES = 4
GRADIENT_BUCKETS = 4
Marker = tuple[int, simpy.Event | None]


class Program:
    def __init__(self, cuda: Cuda, workload: Workload, meeting: Rendezvous) -> None:
        self._cuda, self._work, self._meeting, self._env = cuda, workload, meeting, cuda.env
        late = workload.straggler == cuda.rank
        self._model = build_model(workload, workload.straggler_slowness if late else 1)
        self._load_ns = workload.load_ns + (workload.straggler_load_ns if late else 0)
        self._queues = [simpy.Store(self._env, BATCHES_AHEAD - 1) for _ in range(workload.workers)]
        self._taken = 0
        self._operator_ids = count(1)
        self._awaited: simpy.Event | None = None
        """What the next launch on the main stream has been told to wait for."""
        self._uploaded: Marker | None = None
        for number, queue in enumerate(self._queues, 1):
            self._env.process(self._worker(cuda.pid + number, queue))

    @contextmanager
    def _range(self, name: str) -> Iterator[None]:
        start_ns = self._env.now
        yield
        if self._work.nvtx:
            self._cuda.out.range(name, start_ns, self._env.now, self._cuda.pid)

    def _os_call(self, name: str, event: simpy.Event, pid: int | None = None) -> Work:
        start_ns = self._env.now
        yield event
        if self._work.osrt and self._env.now - start_ns >= 1 * US:
            self._cuda.out.os_call(name, start_ns, self._env.now, pid or self._cuda.pid)

    def _produce(self, pid: int, read_share: float) -> Work:
        yield from self._os_call("read", self._cuda.pause(self._load_ns * read_share, f"read {pid}"), pid)
        yield self._cuda.pause(self._load_ns * (1 - read_share), f"prep {pid}")

    def _worker(self, pid: int, queue: simpy.Store) -> Work:
        while True:
            yield from self._produce(pid, max(self._work.read_share, 0.1))
            yield queue.put("batch")

    def _next_batch(self) -> Work:
        with self._range("data loading"):
            if self._queues:
                yield from self._os_call("poll", self._queues[self._taken % len(self._queues)].get())
                self._taken += 1
                yield self._cuda.pause(60 * US)
            else:
                yield from self._produce(self._cuda.pid, self._work.read_share)

    def _join(self, marker: Marker) -> Work:
        yield from self._cuda.wait_event(MAIN_STREAM, marker[0])
        self._awaited = marker[1]

    def _fork(self, stream: int) -> Generator[simpy.Event, Any, simpy.Event | None]:
        """Make `stream` wait for what the main stream holds so far."""
        number, event = yield from self._cuda.record_event(MAIN_STREAM)
        yield from self._cuda.wait_event(stream, number)
        return event

    def _feed(self) -> Work:
        cuda, work = self._cuda, self._work
        if not work.batch_bytes:
            return
        yield from self._next_batch()
        if work.prefetch:
            if self._uploaded:
                yield from self._join(self._uploaded)
            free = yield from self._fork(COPY_STREAM)
            yield from cuda.copy(H2D, work.batch_bytes, True, COPY_STREAM, after=free)
            self._uploaded = yield from cuda.record_event(COPY_STREAM)
            return
        yield from cuda.copy(H2D, work.batch_bytes, work.pinned)
        if not work.pinned:
            yield from cuda.synchronize()

    def _launch(self, kernels: list[Kernel]) -> Work:
        for batch in [kernels] if self._work.graph else [[kernel] for kernel in kernels]:
            yield self._cuda.pause(self._work.dispatch_ns, "dispatch")
            after, self._awaited = self._awaited, None
            if self._work.graph:
                yield from self._cuda.launch_graph(batch, self._work.graph_nodes, after)
            else:
                start_ns = self._env.now - self._work.dispatch_ns / 4
                yield from self._cuda.launch(batch[0], after)
                if self._work.operators:
                    name = operator_range(batch[0], next(self._operator_ids))
                    self._cuda.out.range(name, start_ns, self._env.now, self._cuda.pid, self._cuda.tid)

    def _backward(self, reduce: bool) -> Work:
        """On its own thread, as in PyTorch, while the main thread sleeps."""
        cuda, work, kernels = self._cuda, self._work, self._model.backward
        overlap = reduce and work.overlap_comm
        cuda.tid = cuda.pid if work.graph else cuda.pid + 50
        size = -(-len(kernels) // GRADIENT_BUCKETS) if overlap else len(kernels)
        buckets = [kernels[first : first + size] for first in range(0, len(kernels), size)]
        for bucket in buckets:
            yield from self._launch(bucket)
            if overlap:
                ready = yield from self._fork(COMM_STREAM)
                yield from cuda.all_reduce(work.all_reduce_ns / len(buckets), self._meeting, COMM_STREAM, ready)
        cuda.tid = cuda.pid
        if overlap:
            yield from self._join((yield from cuda.record_event(COMM_STREAM)))
        elif reduce:
            yield from cuda.all_reduce(work.all_reduce_ns, self._meeting, MAIN_STREAM)

    def _train(self) -> Work:
        work = self._work
        for number in range(1, work.micro_batches + 1):
            yield from self._feed()
            with self._range("forward"):
                yield from self._launch(self._model.forward)
            with self._range("backward"):
                backward = self._env.process(self._backward(work.ranks > 1 and number == work.micro_batches))
                yield from self._os_call("pthread_cond_wait", backward)
        with self._range("optimizer"):
            yield from self._launch(self._model.update)

    def _step(self, number: int) -> Work:
        cuda, work = self._cuda, self._work
        if work.alloc_ns:
            yield from cuda.host_call("cudaMalloc", work.alloc_ns)
        if work.train:
            yield from self._train()
        else:
            prefill = work.prefill_every and number % work.prefill_every == 0
            with self._range("prefill" if prefill else "decode"):
                yield from self._feed()
                yield from self._launch(self._model.prefill if prefill else self._model.forward)
        if work.alloc_ns:
            yield from cuda.host_call("cudaFree", work.alloc_ns / 4, drains=True)
        with self._range("metrics"):
            if work.item_sync:
                yield from cuda.copy(D2H, 4, pinned=False)
                yield from cuda.synchronize()
            yield cuda.pause(work.host_ns + 2 * US, "host")

    def run(self) -> Work:
        cuda, work = self._cuda, self._work
        yield cuda.pause(5 * MS)
        yield from cuda.host_call("cudaMalloc", 8 * MS)
        yield from cuda.copy(H2D, 40_000_000, pinned=False)
        yield from cuda.host_call("cuModuleLoadData", 20 * MS)
        for number in range(work.steps):
            with self._range(f"step {number}"):
                yield from self._step(number)
            if work.checkpoint_every and (number + 1) % work.checkpoint_every == 0:
                with self._range("save checkpoint"):
                    yield from cuda.synchronize(None)
                    yield from self._os_call("write", cuda.pause(work.checkpoint_ns))
            if work.validate_every and (number + 1) % work.validate_every == 0:
                with self._range("validation"):
                    for _ in range(VALIDATION_BATCHES):
                        yield from self._feed()
                        yield from self._launch(self._model.forward)
        yield from cuda.synchronize(None)


@dataclass(frozen=True)
class Run:
    workload: Workload
    recordings: list[Recording]
    """One for all ranks, or one for each."""

    @property
    def recording(self) -> Recording:
        return self.recordings[0]

    @property
    def step_ns(self) -> float:
        """The truth: rank 0's mean step on the GPU, the first left out. Only for loops with nothing but steps."""
        opening = self.recording.intern(build_model(self.workload).forward[0].name)
        rows = [row for row in self.recording.rows[KERNEL] if row["demangledName"] == opening and row["deviceId"] == 0]
        starts_ns = [int(row["start"] or 0) for row in rows][:: self.workload.micro_batches]
        return (starts_ns[-1] - starts_ns[1]) / (len(starts_ns) - 2)


def _start_earlier(out: Recording, draw: random.Random) -> None:
    """Each rank's capture begins at its own moment, and its node's wall clock is a few milliseconds off."""
    earlier_ns = round(draw.uniform(0, 400 * MS))
    for rows in out.rows.values():
        for row in rows:
            row.update({name: int(row[name] or 0) + earlier_ns for name in ("start", "end") if name in row})
    began = out.rows["TARGET_INFO_SESSION_START_TIME"][0]
    began["utcEpochNs"] = int(began["utcEpochNs"] or 0) - earlier_ns + round(draw.uniform(-3 * MS, 3 * MS))


def simulate(workload: Workload, file_per_rank: bool = False) -> Run:
    env = simpy.Environment()
    meeting = Rendezvous(env, workload.ranks)
    recordings = [Recording() for _ in range(workload.ranks if file_per_rank else 1)]
    mains = []
    for rank in range(workload.ranks):
        out = recordings[rank % len(recordings)]
        cuda = Cuda(env, out, workload.machine, rank, workload.seed * 1_000 + rank)
        out.gpu(rank)
        if workload.ranks > 1:
            out.add("MPI_RANKS", globalTid=global_tid(cuda.pid, cuda.pid), rank=rank)
        mains.append(env.process(Program(cuda, workload, meeting).run()))
    env.run(env.all_of(mains))
    for out in recordings:
        out.add("TARGET_INFO_SYSTEM_ENV", name="CpuCores", value=str(workload.machine.cores))
        out.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=1_700_000_000 * 10**9)
        out.add("ANALYSIS_DETAILS", duration=float(env.now), startTime=0, stopTime=float(env.now))
    for out in recordings[1:]:
        _start_earlier(out, random.Random(f"{workload.seed} {out.rows['MPI_RANKS']}"))
    return Run(workload, recordings)
