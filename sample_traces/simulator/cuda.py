"""One process's view of its GPU: streams that run queued work, and the calls that queue it or wait for it."""

import random
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import simpy

from sample_traces.simulator import recording
from sample_traces.simulator.recording import Recording, Row, Shape
from sample_traces.simulator.workload import US, Machine

Work = Generator[simpy.Event, Any, None]
MAIN_STREAM, COPY_STREAM, COMM_STREAM = 7, 14, 21
COPY_SETUP_NS = 1.5 * US
LINK_PIECES = 16  # of a copy; each runs at the rate that the link gives as it starts


@dataclass(frozen=True)
class Kernel:
    name: str
    time_ns: float
    shape: Shape


class Rendezvous:
    """The n-th collective of every rank moves its data once all ranks have reached it."""

    def __init__(self, env: simpy.Environment, ranks: int) -> None:
        self._env, self._ranks = env, ranks
        self._waiting: dict[int, tuple[list[int], simpy.Event]] = {}

    def arrive(self, number: int, rank: int) -> simpy.Event:
        arrived, complete = self._waiting.setdefault(number, ([], self._env.event()))
        arrived.append(rank)
        if len(arrived) == self._ranks:
            complete.succeed()
        return complete


class Cuda:
    def __init__(self, env: simpy.Environment, out: Recording, machine: Machine, rank: int, seed: int) -> None:
        self.env, self.out, self.machine, self.rank = env, out, machine, rank
        self.pid = recording.PID + 100 * rank
        self.tid = self.pid
        """The thread that makes the calls."""
        self._seed = seed
        self._randoms: dict[str, random.Random] = {}
        self._last: dict[int, simpy.Event] = {}
        self._queue: list[simpy.Event] = []
        self._graphs: dict[tuple[Kernel, ...], int] = {}
        self._copying: Counter[int] = Counter()
        self._collectives = self._events = 0

    def _random(self, source: str) -> random.Random:
        """Each source of noise has its own sequence, so a rerun with one thing changed keeps the rest as it was."""
        if source not in self._randoms:
            self._randoms[source] = random.Random(f"{self._seed} {source}")
        return self._randoms[source]

    def pause(self, time_ns: float, source: str = "calls") -> simpy.Event:
        return self.env.timeout(time_ns * self._random(source).lognormvariate(0, self.machine.jitter))

    def _on_gpu(self, time_ns: float) -> float:
        return time_ns + self.machine.clock_offset_ns

    def _place(self, correlation: int, stream: int) -> Row:
        return self.out.place(correlation, self.pid, self.rank, stream)

    def _enqueue(self, stream: int, run: Callable[[], Work], after: simpy.Event | None = None) -> simpy.Event:
        before, seen = self._last.get(stream), self.pause(self.machine.start_latency_ns)

        def turn() -> Work:
            for event in filter(None, (before, after)):
                if not event.processed:
                    yield event
                    yield self.pause(self.machine.kernel_gap_ns)
            yield seen
            yield from run()

        self._last[stream] = self.env.process(turn())
        return self._last[stream]

    def _call(self, name: str, body: Callable[[int], Work]) -> Work:
        start_ns, correlation = self.env.now, self.out.correlation(self.pid)
        yield from body(correlation)
        self.out.call(name, start_ns, self.env.now, correlation, self.pid, self.tid)

    def _issue(self, name: str, stream: int, run: Callable[[Row], Work], after: simpy.Event | None = None) -> Work:
        def body(correlation: int) -> Work:
            if len(self._queue) >= self.machine.queue_depth:
                yield self._queue.pop(0)
            yield self.pause(self.machine.launch_call_ns)
            self._queue.append(self._enqueue(stream, lambda: run(self._place(correlation, stream)), after))

        yield from self._call(name, body)

    def _run_kernel(self, kernel: Kernel, place: Row | None) -> Work:
        start_ns = self.env.now
        yield self.env.timeout(kernel.time_ns * self._random("kernels").uniform(0.99, 1.01))
        if place:
            self.out.kernel(kernel.name, self._on_gpu(start_ns), self._on_gpu(self.env.now), place, kernel.shape)

    def launch(self, kernel: Kernel, after: simpy.Event | None = None) -> Work:
        yield from self._issue("cudaLaunchKernel", MAIN_STREAM, lambda place: self._run_kernel(kernel, place), after)

    def launch_and_wait(self, kernel: Kernel) -> Work:
        """As under CUDA_LAUNCH_BLOCKING=1."""

        def body(correlation: int) -> Work:
            yield self.pause(self.machine.launch_call_ns)
            yield self._enqueue(MAIN_STREAM, lambda: self._run_kernel(kernel, self._place(correlation, MAIN_STREAM)))
            yield self.pause(self.machine.wake_ns)

        yield from self._call("cudaLaunchKernel", body)

    def launch_graph(self, kernels: list[Kernel], nodes: bool, after: simpy.Event | None = None) -> Work:
        graph = self._graphs.setdefault(tuple(kernels), len(self._graphs) + 1)

        def run(place: Row) -> Work:
            start_ns = self.env.now
            for number, kernel in enumerate(kernels):
                yield self.pause(self.machine.graph_gap_ns if number else 0)
                yield from self._run_kernel(kernel, place if nodes else None)
            if not nodes:
                times = {"start": self._on_gpu(start_ns), "end": self._on_gpu(self.env.now)}
                self.out.add(recording.GRAPH, **times, **place, graphId=graph, graphExecId=graph)

        yield self.pause(2 * self.machine.launch_call_ns)
        yield from self._issue("cudaGraphLaunch", MAIN_STREAM, run, after)

    def all_reduce(self, time_ns: float, meeting: Rendezvous, stream: int, after: simpy.Event | None = None) -> Work:
        number = self._collectives = self._collectives + 1

        def run(place: Row) -> Work:
            start_ns = self.env.now
            yield meeting.arrive(number, self.rank)
            yield self.env.timeout(time_ns)
            name = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
            self.out.kernel(name, self._on_gpu(start_ns), self._on_gpu(self.env.now), place, Shape(16, 512, 96))

        yield from self._issue("cudaLaunchKernelExC", stream, run, after)

    def _on_link(self, kind: int, alone_ns: float) -> Work:
        """Both directions share the link."""
        pieces = 1 if self.machine.duplex_speed == 1 else LINK_PIECES
        self._copying[kind] += 1
        for _ in range(pieces):
            shared = self._copying.total() > self._copying[kind]
            yield self.env.timeout(alone_ns / pieces / (self.machine.duplex_speed if shared else 1))
        self._copying[kind] -= 1

    def copy(
        self, kind: int, size_bytes: int, pinned: bool, stream: int = MAIN_STREAM, after: simpy.Event | None = None
    ) -> Work:
        """From pageable memory the call returns only when the copy is over."""
        rate = self.machine.pinned_bytes_per_ns if pinned else self.machine.pageable_bytes_per_ns
        host = recording.PINNED if pinned else recording.PAGEABLE

        def run(place: Row) -> Work:
            start_ns = self.env.now
            yield from self._on_link(kind, COPY_SETUP_NS + size_bytes / rate)
            self.out.copy(kind, size_bytes, host, self._on_gpu(start_ns), self._on_gpu(self.env.now), place)

        def blocking(correlation: int) -> Work:
            yield self.pause(self.machine.launch_call_ns)
            yield self._enqueue(stream, lambda: run(self._place(correlation, stream)), after)
            yield self.pause(self.machine.wake_ns)

        yield from (
            self._issue("cudaMemcpyAsync", stream, run, after) if pinned else self._call("cudaMemcpyAsync", blocking)
        )

    def _drain(self, streams: list[int]) -> Work:
        yield self.env.all_of([self._last[stream] for stream in streams if stream in self._last])
        yield self.pause(self.machine.wake_ns)

    def synchronize(self, stream: int | None = MAIN_STREAM) -> Work:
        def body(correlation: int) -> Work:
            start_ns = self.env.now
            yield from self._drain(list(self._last) if stream is None else [stream])
            place = self._place(correlation, 2**32 - 1 if stream is None else stream)
            self.out.add(recording.SYNC, start=start_ns, end=self.env.now, **place, syncType=4 if stream is None else 3)

        yield from self._call("cudaDeviceSynchronize" if stream is None else "cudaStreamSynchronize", body)

    def record_event(self, stream: int) -> Generator[simpy.Event, Any, tuple[int, simpy.Event | None]]:
        number = self._events = self._events + 1

        def body(correlation: int) -> Work:
            yield self.pause(1 * US)
            self.out.add(recording.EVENT, **self._place(correlation, stream), eventId=number)

        yield from self._call("cudaEventRecord", body)
        return number, self._last.get(stream)

    def wait_event(self, stream: int, number: int) -> Work:
        """Only the call's record: the caller passes the event as `after` to the next operation."""

        def body(correlation: int) -> Work:
            start_ns = self.env.now
            yield self.pause(1 * US)
            place = self._place(correlation, stream)
            self.out.add(recording.SYNC, start=start_ns, end=self.env.now, **place, syncType=2, eventId=number)

        yield from self._call("cudaStreamWaitEvent", body)

    def host_call(self, name: str, time_ns: float, drains: bool = False) -> Work:
        def body(_: int) -> Work:
            if drains:
                yield from self._drain(list(self._last))
            yield self.pause(time_ns, name)

        yield from self._call(name, body)
