"""A simulated inference loop that something on the host, or on the link, holds up."""

import itertools
from dataclasses import dataclass

import simpy

from sample_traces.simulator.cpus import Cpus, Thread
from sample_traces.simulator.cuda import COMM_STREAM, COPY_STREAM, MAIN_STREAM, Cuda, Work
from sample_traces.simulator.model import build_model
from sample_traces.simulator.program import Run
from sample_traces.simulator.recording import D2H, H2D, Recording, global_tid
from sample_traces.simulator.workload import MS, US, Workload

SAMPLE_PERIOD_NS = 1 * MS
IDLE_THREADS = 6  # a real process has helper threads that wake now and then
RIVAL_TID = 77


@dataclass(frozen=True)
class Loop:
    """Of `base`, it uses the machine, the model, the loader, `host_ns`, `pinned` and `prefetch`."""

    base: Workload
    cpus: int = 0
    """With none, nothing waits for a CPU and no scheduling is recorded."""
    busy_speed: float = 1.0
    spinners: int = 0
    """Other threads that compute without end."""
    overlap_host: bool = False
    """Do the host work before waiting for the step's result, rather than after."""
    gil_ns: float = 0.0
    """Another thread holds the GIL this long in each step."""
    gil_contended: bool = True
    """Otherwise it does so while the main thread waits for the GPU."""
    pause_ns: float = 0.0
    pause: str = "collect"
    """What happens in every fourth step: collect, compile, or the program's own work."""
    launch_blocking: bool = False
    upload_bytes: int = 0
    download_bytes: int = 0


class _Program:
    def __init__(self, cuda: Cuda, loop: Loop) -> None:
        self._cuda, self._loop, self._base, self._env = cuda, loop, loop.base, cuda.env
        self._cpus = Cpus(cuda.env, cuda.out, loop.cpus or 1_000, loop.busy_speed)
        self._main = Thread(self._cpus, cuda.pid, cuda.pid)
        self._queues = [simpy.Store(self._env, 1) for _ in range(loop.base.workers)]
        self._frame = "PyEval_EvalFrame"
        for number, queue in enumerate(self._queues, 1):
            self._env.process(self._worker(Thread(self._cpus, cuda.pid + number, cuda.pid + number), queue))
        for number in range(loop.spinners):
            self._env.process(Thread(self._cpus, cuda.pid, cuda.pid + 20 + number).work(float("inf")))
        for number in range(IDLE_THREADS):
            self._env.process(self._idler(Thread(self._cpus, cuda.pid, cuda.pid + 40 + number)))
        if loop.pause_ns:
            self._env.process(self._sampler())

    def _sampler(self) -> Work:
        out = self._cuda.out
        for sample in itertools.count():
            yield self._env.timeout(SAMPLE_PERIOD_NS)
            thread = global_tid(self._cuda.pid, self._cuda.pid)
            out.add("COMPOSITE_EVENTS", id=sample, start=float(self._env.now), globalTid=thread, cpuCycles=1)
            out.add(
                "SAMPLING_CALLCHAINS",
                id=sample,
                symbol=out.intern(self._frame),
                module=out.intern("python3"),
                stackDepth=0,
            )

    def _idler(self, thread: Thread) -> Work:
        while True:
            yield self._env.timeout(40 * MS)
            yield from thread.work(10 * US)
            thread.sleep()

    def _worker(self, thread: Thread, queue: simpy.Store) -> Work:
        while True:
            start_ns = self._env.now
            yield from thread.work(20 * US)
            self._cuda.out.os_call("read", start_ns, self._env.now, thread.pid)
            yield from thread.work(self._base.load_ns)
            thread.sleep()
            yield queue.put("batch")

    def _feed(self, number: int) -> Work:
        if self._queues:
            start_ns, batch = self._env.now, self._queues[number % len(self._queues)].get()
            if not batch.triggered:
                self._main.sleep()
            yield batch
            self._cuda.out.os_call("poll", start_ns, self._env.now)
            yield from self._main.work(30 * US)
            self._cuda.out.range("data loading", start_ns, self._env.now)
        if self._loop.upload_bytes:
            stream = COPY_STREAM if self._base.prefetch else MAIN_STREAM
            yield from self._cuda.copy(H2D, self._loop.upload_bytes, self._base.pinned, stream)

    def _hold_gil(self, waited_for: bool) -> Work:
        start_ns = self._env.now
        yield self._cuda.pause(self._loop.gil_ns, "gil")
        for name in ("Holding GIL", "tokenise"):
            self._cuda.out.range(name, start_ns, self._env.now, tid=RIVAL_TID)
        if waited_for:
            self._cuda.out.range("Waiting for GIL", start_ns, self._env.now)

    def _pause(self) -> Work:
        self._frame = "gc_collect_main" if self._loop.pause == "collect" else self._frame
        yield self._cuda.pause(self._loop.pause_ns, "pause")
        self._frame = "PyEval_EvalFrame"
        if self._loop.pause == "compile":
            yield from self._cuda.host_call("cuModuleLoadData", 200 * US)

    def _compute(self) -> Work:
        cuda = self._cuda
        after = None
        if self._base.prefetch:
            number, after = yield from cuda.record_event(COPY_STREAM)
            yield from cuda.wait_event(MAIN_STREAM, number)
        for kernel in build_model(self._base).forward:
            yield from self._main.work(self._base.dispatch_ns)
            yield from cuda.launch_and_wait(kernel) if self._loop.launch_blocking else cuda.launch(kernel, after)

    def _finish(self) -> Work:
        cuda, loop, base = self._cuda, self._loop, self._base
        if base.prefetch:
            number, after = yield from cuda.record_event(MAIN_STREAM)
            yield from cuda.wait_event(COMM_STREAM, number)
            yield from cuda.copy(D2H, loop.download_bytes, True, COMM_STREAM, after)
            return
        if loop.gil_ns and not loop.gil_contended:
            self._env.process(self._hold_gil(waited_for=False))
        yield from self._main.work(base.host_ns if loop.overlap_host else 0)
        yield from cuda.copy(D2H, loop.download_bytes or 4, base.pinned)
        yield from cuda.synchronize()
        yield from self._main.work(0 if loop.overlap_host else base.host_ns)

    def run(self) -> Work:
        yield self._cuda.pause(1 * MS)
        for number in range(self._base.steps):
            yield from self._feed(number)
            yield from self._compute()
            yield from self._finish()
            if self._loop.gil_ns and self._loop.gil_contended:
                yield from self._hold_gil(waited_for=True)
            if self._loop.pause_ns and number % 4 == 2:
                yield from self._pause()
        yield from self._cuda.synchronize(None)


def simulate_loop(loop: Loop) -> Run:
    env, out = simpy.Environment(), Recording()
    out.gpu()
    env.run(env.process(_Program(Cuda(env, out, loop.base.machine, 0, loop.base.seed), loop).run()))
    out.add("TARGET_INFO_SYSTEM_ENV", name="CpuCores", value="64")
    if not loop.cpus:
        del out.rows["SCHED_EVENTS"]
    return Run(loop.base, [out])
