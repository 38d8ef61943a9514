"""Random workloads with a planted cause, and each fix as a programmer would make it."""

import random
from collections.abc import Callable
from dataclasses import replace

from sample_traces.simulator.model import build_model
from sample_traces.simulator.workload import MS, US, Machine, Workload


def gpu_step_ns(workload: Workload) -> float:
    model = build_model(workload)
    kernels = model.forward + model.backward + model.update if workload.train else model.forward
    return sum(kernel.time_ns for kernel in kernels)


def healthy(seed: int) -> Workload:
    draw = random.Random(seed)
    machine = Machine(
        launch_call_ns=draw.uniform(3, 8) * US,
        start_latency_ns=draw.uniform(2, 6) * US,
        kernel_gap_ns=draw.uniform(1, 2) * US,
        graph_gap_ns=draw.uniform(0.2, 1) * US,
        wake_ns=draw.uniform(2, 10) * US,
        pinned_bytes_per_ns=draw.uniform(20, 26),
        pageable_bytes_per_ns=draw.uniform(4, 11),
        jitter=draw.uniform(0.02, 0.15),
    )
    return Workload(
        seed=seed,
        machine=machine,
        steps=draw.randint(14, 26),
        layers=draw.randint(2, 5),
        kernel_ns=draw.uniform(200, 600) * US,
        dispatch_ns=draw.uniform(8, 35) * US,
        batch_bytes=draw.randint(100_000, 2_000_000),
        nvtx=draw.random() < 0.5,
        osrt=draw.random() < 0.7,
    )


def _data_stall(workload: Workload, draw: random.Random) -> Workload:
    workers = draw.choice([0, 0, 1, 2, 4])
    load_ns = gpu_step_ns(workload) * draw.uniform(1.6, 5) * max(workers, 1)
    return replace(workload, workers=workers, load_ns=load_ns, read_share=draw.choice([0, 0.3, 0.9]))


def _launch_overhead(workload: Workload, draw: random.Random) -> Workload:
    kernel_ns = workload.dispatch_ns * draw.uniform(0.15, 0.6)
    return replace(workload, kernel_ns=kernel_ns, layers=workload.layers * 2, batch_bytes=16_000, load_ns=20 * US)


def _sync(workload: Workload, draw: random.Random) -> Workload:
    return replace(workload, item_sync=True, host_ns=gpu_step_ns(workload) * draw.uniform(0.25, 0.6), nvtx=True)


def _h2d_transfer(workload: Workload, draw: random.Random) -> Workload:
    pinned = draw.random() < 0.4
    rate = workload.machine.pinned_bytes_per_ns if pinned else workload.machine.pageable_bytes_per_ns
    return replace(workload, pinned=pinned, batch_bytes=int(gpu_step_ns(workload) * draw.uniform(0.4, 1.4) * rate))


def _allocation(workload: Workload, draw: random.Random) -> Workload:
    return replace(workload, alloc_ns=gpu_step_ns(workload) * draw.uniform(0.25, 0.6))


def _communication(workload: Workload, draw: random.Random) -> Workload:
    return replace(workload, ranks=2, all_reduce_ns=gpu_step_ns(workload) * draw.uniform(0.2, 0.45))


# In the order of planting: later ones are sized by the kernels that earlier ones leave.
PLANTERS: dict[str, Callable[[Workload, random.Random], Workload]] = {
    "launch_overhead": _launch_overhead,
    "data_stall": _data_stall,
    "sync": _sync,
    "h2d_transfer": _h2d_transfer,
    "allocation": _allocation,
    "communication": _communication,
}


def planted(seed: int, *causes: str) -> Workload:
    workload, draw = healthy(seed), random.Random(-seed - 1)
    for cause, plant in PLANTERS.items():
        if cause in causes:
            workload = plant(workload, draw)
    return workload


# By the name of the what-if that predicts it.
FIXES: dict[str, Callable[[Workload], Workload]] = {
    "data": lambda workload: replace(workload, workers=4, load_ns=20 * US),
    "graph": lambda workload: replace(workload, graph=True),
    "sync": lambda workload: replace(workload, item_sync=False),
    "pin:h2d": lambda workload: replace(workload, pinned=True),
    "overlap:h2d": lambda workload: replace(workload, pinned=True, prefetch=True),
    "h2d=2": lambda workload: replace(workload, batch_bytes=workload.batch_bytes // 2),
    "alloc": lambda workload: replace(workload, alloc_ns=0),
    "overlap:comm": lambda workload: replace(workload, overlap_comm=True),
    "kernels=2": lambda workload: replace(workload, kernel_speed=2),
    "kernels:gemm=3": lambda workload: replace(workload, matmul_speed=3),
}


def fix_for(workload: Workload, cause: str) -> str:
    if cause == "h2d_transfer":
        return "overlap:h2d" if workload.pinned else "pin:h2d"
    names = {"data_stall": "data", "launch_overhead": "graph", "allocation": "alloc", "communication": "overlap:comm"}
    return names.get(cause, cause)


SAMPLES = {
    "data-stall": Workload(workers=2, load_ns=90 * MS, read_share=0.3, steps=22, operators=True),
    "launch-bound-decode": Workload(train=False, layers=12, kernel_ns=6 * US, batch_bytes=0, item_sync=True, steps=20),
    "sync-every-step": Workload(item_sync=True, host_ns=6 * MS),
    "pageable-h2d": Workload(pinned=False, batch_bytes=120_000_000),
    "healthy": Workload(workers=4, load_ns=10 * MS),
}
