"""The host thread of a composed run: it carries out the parts, and notes which operations belong to each."""

from collections.abc import Iterator
from contextlib import contextmanager

from sample_traces.simulator.cuda import Cuda, Kernel, Work
from sample_traces.simulator.kernel_pool import variant
from sample_traces.simulator.parts import Bursts, Loop, Part, Pass, Pause, RangeStyle, Setup, Step, Teardown
from sample_traces.simulator.recording import D2H, H2D
from sample_traces.simulator.truth import Mark
from sample_traces.simulator.workload import MS, US


class Host:
    def __init__(self, cuda: Cuda, style: RangeStyle | None, names_parts: bool) -> None:
        """Ranges take no time, so the work is the same in every `style`, and with none."""
        self._cuda, self._style, self._names_parts = cuda, style, names_parts
        self._issued = 0
        self.marks: list[Mark] = []

    @contextmanager
    def _range(self, name: str | None, wanted: bool) -> Iterator[None]:
        start_ns = self._cuda.env.now
        yield
        if self._style and name and wanted:
            self._cuda.out.range(name, start_ns, self._cuda.env.now)

    def _wait(self, time_ns: float, os_call: str | None) -> Work:
        start_ns = self._cuda.env.now
        yield self._cuda.env.timeout(time_ns)
        if os_call:
            self._cuda.out.os_call(os_call, start_ns, self._cuda.env.now)

    def _launch(self, kernel: Kernel, dispatch_ns: float = 5 * US) -> Work:
        yield self._cuda.pause(dispatch_ns, "dispatch")
        self._issued += 1
        yield from self._cuda.launch(kernel)

    def _copy(self, kind: int, size_bytes: int, pinned: bool = False) -> Work:
        self._issued += 1
        yield from self._cuda.copy(kind, size_bytes, pinned)
        if not pinned:
            yield from self._cuda.synchronize()

    def _launch_each(self, step: Step, cold_ns: float, swapped: int | None) -> Work:
        phased, position = self._style in ("phases", "steps and phases"), 0
        last = len(step.kernels) - 1
        for phase in step.phases:
            with self._range(phase.name, phased):
                for name, kernels in phase.groups:
                    with self._range(name, phased):
                        for kernel in kernels:
                            if cold_ns and position == 1:
                                yield from self._cuda.host_call("cuModuleLoadData", cold_ns, drains=True)
                            if cold_ns and position == last:
                                yield from self._cuda.host_call("cudaMalloc", cold_ns, drains=True)
                            yield from self._launch(
                                variant(kernel) if position == swapped else kernel, step.dispatch_ns
                            )
                            position += 1

    def _step(self, step: Step, cold_ns: float = 0, swapped: int | None = None) -> Work:
        cuda, twice = self._cuda, self._style == "twice"
        with self._range("timer", twice):
            if step.upload_bytes:
                yield from self._copy(H2D, step.upload_bytes, step.handover == "pinned upload")
            if step.graph:
                kernels, nodes = step.kernels, step.graph == "nodes"
                self._issued += len(kernels) if nodes else 1
                with self._range("replay", self._style == "phases"):
                    yield from cuda.launch_graph(kernels, nodes)
            else:
                yield from self._launch_each(step, cold_ns, swapped)
        with self._range("timer", twice):
            if step.handover == "readback":
                yield from self._copy(D2H, 4)
            elif step.handover == "sync":
                yield from cuda.synchronize(None)
            yield cuda.pause(1 * US)

    def _steps(self, loop: Loop, warm: bool) -> Work:
        first_number = loop.first_number + (loop.warmup_count if warm else 0)
        swaps, firsts = dict(loop.swaps), []
        for index in range(loop.warm_count if warm else loop.warmup_count):
            if index or (warm and loop.warmup_count):
                yield self._cuda.pause(loop.step.host_ns, "host")
            if index and warm and loop.stall_every and index % loop.stall_every == 0:
                yield from self._wait(loop.stall_ns, loop.stall_call)
            number = first_number + index
            firsts.append(self._issued)
            with self._range(f"step {number}", self._style in ("steps", "steps and phases")):
                yield from self._step(loop.step, 0 if warm else loop.cold_ns, swaps.get(number))
        self.marks.append(Mark("loop" if warm else "warmup", firsts[0], self._issued, tuple(firsts)))

    def _loop(self, loop: Loop) -> Work:
        if loop.warmup_count:
            with self._range("warmup", self._names_parts):
                if loop.step.graph:
                    yield from self._cuda.host_call("cudaGraphInstantiate", 60 * US)
                yield from self._steps(loop, warm=False)
        yield from self._steps(loop, warm=True)

    def _bursts(self, bursts: Bursts) -> Work:
        first, requests, named = self._issued, [], self._style != "phases" or self._names_parts
        for number, request in enumerate(bursts.requests):
            if request.wait_ns:
                yield from self._wait(request.wait_ns, "epoll_wait")
            if number:
                yield self._cuda.pause(bursts.decode.host_ns, "host")
            firsts = []
            with self._range(f"request {number}", self._names_parts):
                with self._range("prefill", named):
                    yield from self._step(request.prefill)
                for _ in range(request.decode_count):
                    yield self._cuda.pause(bursts.decode.host_ns, "host")
                    firsts.append(self._issued)
                    with self._range("decode", named):
                        yield from self._step(bursts.decode)
            requests.append(tuple(firsts))
        self.marks.append(Mark("loop", first, self._issued, requests=tuple(requests)))

    def _setup(self, setup: Setup) -> Work:
        cuda = self._cuda
        with self._range("load model", self._names_parts):
            for _ in range(setup.module_count):
                yield from cuda.host_call("cuModuleLoadData", 6 * MS)
            for _ in range(setup.allocation_count):
                yield from cuda.host_call("cudaMalloc", 300 * US)
            for _ in range(setup.chunk_count):
                yield cuda.pause(40 * US, "host")
                yield from self._copy(H2D, setup.chunk_bytes)
            for kernel in setup.initializers:
                yield from self._launch(kernel)
        for kernel in setup.candidates:
            yield from cuda.host_call("cuModuleLoadData", 1 * MS)
            for _ in range(setup.trial_count):
                yield from self._launch(kernel)
            yield from cuda.synchronize()

    def _teardown(self, teardown: Teardown) -> Work:
        if teardown.checksum:
            yield from self._launch(teardown.checksum)
        yield from self._copy(D2H, teardown.result_bytes)
        for _ in range(teardown.free_count):
            yield from self._cuda.host_call("cudaFree", 150 * US, drains=True)

    def run(self, parts: list[Part]) -> Work:
        yield self._cuda.pause(1 * MS)
        for part in parts:
            first = self._issued
            match part:
                case Loop():
                    yield from self._loop(part)
                case Bursts():
                    yield from self._bursts(part)
                case Setup():
                    yield from self._setup(part)
                    self.marks.append(Mark("setup", first, self._issued))
                case Pass():
                    yield from self._step(part.step)
                    self.marks.append(Mark("pass", first, self._issued))
                case Pause():
                    yield from self._wait(part.time_ns, part.os_call)
                    self.marks.append(Mark("pause", first, first))
                    continue
                case Teardown():
                    yield from self._teardown(part)
                    self.marks.append(Mark("teardown", first, self._issued))
            yield from self._cuda.synchronize(None)
