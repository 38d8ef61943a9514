"""Inputs that are extreme in one respect each: in their threads, their range names, or their profiled launches."""

import csv
import random
import string
from collections.abc import Sequence
from pathlib import Path

from sample_traces.simulator import recording
from sample_traces.simulator.counters import metrics
from sample_traces.simulator.model import build_model
from sample_traces.simulator.recording import PID, Recording
from sample_traces.simulator.workload import MS, US, Workload

KERNELS_PER_REQUEST = 50
RANGES_PER_KERNEL = 10
ROWS_PER_LAUNCH = 82  # as on the details page of a full set of sections


def _launch(out: Recording, number: int, time_ns: float, tid: int) -> None:
    correlation = out.correlation()
    out.call("cudaLaunchKernel", time_ns, time_ns + 5 * US, correlation, tid=tid)
    out.kernel(f"layer_{number % 25}", time_ns + 8 * US, time_ns + 20 * US, out.place(correlation))


def server(kernels: int, threads: int, annotated: bool, at_once: int = 1) -> Recording:
    """Each request goes to the next of `threads`, and all launch on one stream.

    `at_once` requests take turns in no fixed order. With `annotated`, there are NVTX ranges and OS calls.
    """
    out, shuffle, time_ns = Recording(), random.Random(0).shuffle, 1000 * MS
    out.gpu()
    for first in range(0, kernels // KERNELS_PER_REQUEST, at_once):
        tids = [PID + request % threads for request in range(first, first + at_once)]
        arrived_ns, began_ns = time_ns + 1 * MS, time_ns + 2 * MS
        for tid in tids if annotated else ():
            out.os_call("pthread_cond_wait", time_ns, arrived_ns, tid=tid)
            out.os_call("read", arrived_ns + 100 * US, arrived_ns + 200 * US, tid=tid)
            out.range("fetch inputs", arrived_ns + 50 * US, arrived_ns + 300 * US, tid=tid)
        time_ns = began_ns
        for number in range(KERNELS_PER_REQUEST):
            shuffle(tids)
            for tid in tids:
                _launch(out, number, time_ns, tid)
                time_ns += 25 * US
        for request, tid in enumerate(tids, first):
            place = out.place(correlation := out.correlation())
            out.call("cudaMemcpy", time_ns, time_ns + 20 * US, correlation, tid=tid)
            out.copy(recording.D2H, 4, recording.PAGEABLE, time_ns + 8 * US, time_ns + 10 * US, place)
            time_ns += 25 * US
            if annotated:
                out.range(f"request {request}", arrived_ns, time_ns, tid=tid)
                out.range("model", began_ns, time_ns - 2 * US, tid=tid)
    return out


def with_host_detail(out: Recording) -> Recording:
    """Around each launch: an operator, a wait for the GIL that a busy thread holds, a turn on a CPU, and a sample."""
    rival = PID - 1
    for number, call in enumerate(out.rows[recording.RUNTIME]):
        start_ns, end_ns, thread = (int(call[key] or 0) for key in ("start", "end", "globalTid"))
        tid = thread % 2**24
        out.range(f"aten::op_{'abc'[number % 3]}, op_id = {number}", start_ns - 1 * US, end_ns + 1 * US, tid=tid)
        out.range("Waiting for GIL", start_ns - 4 * US, start_ns - 2 * US, tid=tid)
        out.range("Holding GIL", start_ns - 4 * US, start_ns - 2 * US, tid=rival)
        for time_ns, arrives in ((start_ns - 1 * US, 1), (end_ns + 1 * US, 0)):
            out.add("SCHED_EVENTS", start=time_ns, cpu=number % 4, isSchedIn=arrives, globalTid=thread)
        out.add("COMPOSITE_EVENTS", id=number, start=end_ns + 1 * US, globalTid=thread, cpuCycles=1)
        function, module = out.intern("serve"), out.intern("server")
        out.add("SAMPLING_CALLCHAINS", id=number, symbol=function, module=module, stackDepth=0)
    return out


def words(count: int) -> list[str]:
    """Distinct names that differ in more than a counter, as those with a key or a file's name do."""
    choices = random.Random(0).choices
    return [f"handle {''.join(choices(string.ascii_lowercase, k=12))}" for _ in range(count)]


def many_ranges(count: int, names: Sequence[str]) -> Recording:
    """One thread opens `count` ranges, one after another, and launches a kernel in one of every ten."""
    out = Recording()
    out.gpu()
    for number in range(count):
        time_ns = 1000 * MS + number * 10 * US
        out.range(names[number % len(names)], time_ns, time_ns + 9 * US)
        if number % RANGES_PER_KERNEL == 0:
            _launch(out, number // RANGES_PER_KERNEL, time_ns + 1 * US, PID)
    return out


def write_details(launches: int, path: Path) -> Path:
    """Nsight Compute's details page. Whatever is measured differs a little from launch to launch."""
    model, uniform = build_model(Workload()), random.Random(0).uniform
    kernels = [(kernel, metrics(kernel)) for kernel in model.forward + model.backward + model.update]
    headings = ["ID", "Process ID", "Process Name", "Host Name", "Kernel Name", "Context", "Stream", "Block Size"]
    headings += ["Grid Size", "Device", "CC", "Section Name", "Metric Name", "Metric Unit", "Metric Value"]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(headings)
        for number in range(launches):
            kernel, counters = kernels[number % len(kernels)]
            sizes = [f"({size}, 1, 1)" for size in (kernel.shape.threads, kernel.shape.blocks)]
            launch = [number, PID, "python3.11", "127.0.0.1", kernel.name, 1, 7, *sizes, 0, "8.0", "Simulated Section"]
            unused = {f"Other Figure {row}": ("cycle", 1e6) for row in range(ROWS_PER_LAUNCH - len(counters))}
            for name, (unit, value) in (counters | unused).items():
                fixed = name.startswith("launch__") or name.endswith("peak_sustained")
                writer.writerow([*launch, name, unit, f"{value * (1 if fixed else uniform(0.98, 1)):,.2f}"])
    return path
