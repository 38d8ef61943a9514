"""Run each task in a worker process, within limits on time and memory: locally, or on a Dask cluster.

Both ways yield outcomes as they come.
"""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import psutil

from nsys_diagnose.cluster import build_id
from nsys_diagnose.core import machine, units

POLL_S = 0.05  # often enough to stop a worker before the machine runs out of memory
WORKER_COMMAND = (sys.executable, "-P", "-m", "nsys_diagnose.archive.worker")
KEPT_WORKER_BYTES = 600 * 10**6  # a worker that has grown past this is replaced, to give the memory back

TaskResult = dict[str, Any]

DEFAULT_MEMORY_SHARE = 0.75  # of what is free, which leaves room for the rest of the machine
STALL_MARGIN_S = 120  # beyond an item's own time limit, for a cluster to replace a lost worker


def failure(reason: str, nameless: str | None = None) -> TaskResult:
    """The outcome of a failed task that a later run should try again. A reason that may quote names needs both."""
    return {"error": reason, "nameless_error": nameless or reason, "settled": False}


def _forward(lines: IO[str], sink: "queue.Queue[str]") -> None:
    with lines:
        for line in lines:
            sink.put(line)
    sink.put("")


class _Worker:
    def __init__(self, threads: int) -> None:
        # Its temporary files go in a folder of ours, so that they can be removed after a kill.
        self.scratch = tempfile.TemporaryDirectory(prefix="nsys-diagnose-", ignore_cleanup_errors=True)
        settings = {"TMPDIR": self.scratch.name, "POLARS_MAX_THREADS": str(threads)}
        self.process = psutil.Popen(
            WORKER_COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | settings,
        )
        self.lines: queue.Queue[str] = queue.Queue()
        threading.Thread(target=_forward, args=(self.process.stdout, self.lines), daemon=True).start()

    def memory_bytes(self) -> int:
        try:
            return int(self.process.memory_info().rss)
        except psutil.Error:
            return 0

    def stop(self) -> None:
        with suppress(psutil.Error):
            for process in [*self.process.children(recursive=True), self.process]:
                process.kill()
        self.process.wait()
        with suppress(OSError):
            self.process.stdin.close()
        self.scratch.cleanup()


class Supervisor:
    """Keeps its worker between tasks, since starting one takes longer than most profiles do."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._worker: _Worker | None = None
        self.cancelled = threading.Event()

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None

    def _await(self, worker: _Worker, timeout_s: float, memory_bytes: int) -> TaskResult | str:
        """The outcome, or why there is none."""
        deadline_s = time.monotonic() + timeout_s
        while not self.cancelled.is_set():
            with suppress(queue.Empty):
                line = worker.lines.get(timeout=POLL_S)
                return dict(json.loads(line)) if line.endswith("\n") else "its worker was killed, or crashed; run again"
            if worker.memory_bytes() > memory_bytes:
                return f"it needs over {units.size(memory_bytes)} of memory; raise --memory-gb"
            if time.monotonic() > deadline_s:
                return f"it took over {timeout_s:g} s; raise --timeout-s"
        return "the run was interrupted"

    def run(self, task: dict[str, Any], timeout_s: float, memory_bytes: int) -> TaskResult:
        if self._worker and self._worker.process.poll() is not None:
            self.close()
        worker = self._worker = self._worker or _Worker(self._threads)
        with suppress(OSError):  # a worker that died meanwhile shows as the end of its output
            print(json.dumps(task | {"memory_gb": memory_bytes / 10**9}), file=worker.process.stdin, flush=True)
        outcome = self._await(worker, timeout_s, memory_bytes)
        if isinstance(outcome, str) or worker.memory_bytes() > KEPT_WORKER_BYTES:
            self.close()
        return failure(outcome) if isinstance(outcome, str) else outcome


@dataclass(frozen=True)
class Task:
    key: str
    payload: dict[str, Any]
    expected_bytes: int


@dataclass(frozen=True)
class Limits:
    jobs: int
    memory_bytes: int | None
    """None for the default, which only the machine that runs a task can know."""
    timeout_s: float

    def memory_bytes_here(self) -> int:
        if self.memory_bytes is None:
            return round(DEFAULT_MEMORY_SHARE * machine.available_bytes())
        # Past a cgroup's limit the kernel may kill the whole job, so no option lifts that.
        return min(self.memory_bytes, machine.cgroup_free_bytes() or self.memory_bytes)


def run_locally(tasks: list[Task], limits: Limits) -> Generator[tuple[str, TaskResult], None, None]:
    """A task starts when its expected memory fits beside those running. One that fits nowhere runs alone."""
    everyone = [Supervisor(max(machine.usable_cpus() // limits.jobs, 1)) for _ in range(limits.jobs)]
    idle, waiting = list(everyone), sorted(tasks, key=lambda task: task.expected_bytes)
    running: dict[Future[TaskResult], tuple[Task, Supervisor]] = {}
    threads, memory_bytes = ThreadPoolExecutor(limits.jobs), limits.memory_bytes_here()
    try:
        while waiting or running:
            free_bytes = memory_bytes - sum(task.expected_bytes for task, _ in running.values())
            fitting = [task for task in waiting if task.expected_bytes <= free_bytes] if running else waiting
            if idle and fitting:
                task, supervisor = fitting[-1], idle.pop()
                waiting.remove(task)
                future = threads.submit(supervisor.run, task.payload, limits.timeout_s, memory_bytes)
                running[future] = task, supervisor
                continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, supervisor = running.pop(future)
                idle.append(supervisor)
                yield task.key, future.result()
    finally:
        for supervisor in everyone:
            supervisor.cancelled.set()
        threads.shutdown()
        for supervisor in everyone:
            supervisor.close()


_on_this_thread = threading.local()


def _run_on_worker(payload: dict[str, Any], limits: Limits, build: str) -> TaskResult:
    """Dask's workers cannot interrupt a task, so it runs in a supervised process there too."""
    if build != build_id():
        return failure(f"the worker has nsys-diagnose {build_id()}, not {build}; install the same on both")
    if not hasattr(_on_this_thread, "supervisor"):
        _on_this_thread.supervisor = Supervisor(threads=1)
    supervisor: Supervisor = _on_this_thread.supervisor
    return supervisor.run(payload, limits.timeout_s, limits.memory_bytes_here())


def run_on_cluster(client: Any, tasks: list[Task], limits: Limits) -> Generator[tuple[str, TaskResult], None, None]:
    executor = client.get_executor(pure=False)
    ordered = sorted(tasks, key=lambda task: -task.expected_bytes)
    running = {executor.submit(_run_on_worker, task.payload, limits, build_id()): task.key for task in ordered}
    try:
        # A cluster can stall for good, so no wait is without an end.
        while running and (done := wait(running, limits.timeout_s + STALL_MARGIN_S, FIRST_COMPLETED).done):
            for future in done:
                error = "it was cancelled" if future.cancelled() else future.exception()
                reason = f"the cluster failed it ({str(error)[:150]}); run again"
                yield (
                    running.pop(future),
                    failure(reason, "the cluster failed it; run again") if error else future.result(),
                )
        for key in running.values():
            yield key, failure("the cluster stopped making progress; check its workers, and run again")
    finally:
        executor.shutdown(wait=False)
