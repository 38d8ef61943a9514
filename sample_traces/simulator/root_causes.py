"""Random loops with one planted root cause, and each as it runs once the advised change is made."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sample_traces.simulator.held_up import Loop
from sample_traces.simulator.scenarios import gpu_step_ns, healthy
from sample_traces.simulator.workload import MS, US, Workload


class Pair(NamedTuple):
    finding: str
    before: Loop
    after: Loop
    variant: str = ""
    """The start of a fact's label, if the change is a smaller one than the finding's own."""


def _preempted(base: Workload, draw: random.Random) -> Pair:
    base = replace(base, kernel_ns=base.dispatch_ns * draw.uniform(0.8, 1.6), steps=120)
    before = Loop(base, cpus=1, spinners=draw.randint(1, 3))
    return Pair("cpu-contention", before, replace(before, cpus=32))


def _starved(base: Workload, draw: random.Random) -> Loop:
    base = replace(base, workers=1, load_ns=gpu_step_ns(base) * draw.uniform(5, 10), steps=60)
    return Loop(base, cpus=draw.choice([2, 3]), busy_speed=draw.uniform(0.65, 1), upload_bytes=500_000)


def _too_few_cores(base: Workload, draw: random.Random) -> Pair:
    before = _starved(base, draw)
    return Pair("cpu-contention", before, replace(before, cpus=32, base=replace(before.base, workers=14)))


def _workers_within_the_cores(base: Workload, draw: random.Random) -> Pair:
    before = _starved(base, draw)
    return Pair(
        "cpu-contention", before, replace(before, base=replace(before.base, workers=before.cpus)), "More workers"
    )


def _gil(base: Workload, draw: random.Random) -> Pair:
    before = Loop(base, gil_ns=gpu_step_ns(base) * draw.uniform(0.2, 1.5))
    return Pair("gil-contention", before, replace(before, gil_ns=0))


def _paused(finding: str, pause: str) -> Callable[[Workload, random.Random], Pair]:
    def plant(base: Workload, draw: random.Random) -> Pair:
        before = Loop(replace(base, steps=30), pause=pause, pause_ns=draw.uniform(30, 90) * MS)
        return Pair(finding, before, replace(before, pause_ns=0))

    return plant


def _launch_blocking(base: Workload, draw: random.Random) -> Pair:
    before = Loop(replace(base, kernel_ns=draw.uniform(40, 120) * US), launch_blocking=True)
    return Pair("launch-blocking", before, replace(before, launch_blocking=False))


def _host_work(base: Workload, draw: random.Random) -> Pair:
    # The host works on a bulk download, so the wait for that has to stay.
    base = replace(base, host_ns=gpu_step_ns(base) * draw.uniform(1.2, 1.9))
    return Pair("host-code", Loop(base, download_bytes=50_000), Loop(base, download_bytes=50_000, overlap_host=True))


def _copy_bytes(base: Workload, draw: random.Random) -> int:
    return int(gpu_step_ns(base) * draw.uniform(0.3, 3) * base.machine.pageable_bytes_per_ns)


def _round_trip(base: Workload, draw: random.Random) -> Pair:
    size_bytes, base = _copy_bytes(base, draw), replace(base, pinned=draw.random() < 0.5)
    return Pair("round-trip-transfer", Loop(base, upload_bytes=size_bytes, download_bytes=size_bytes), Loop(base))


def _both_ways(base: Workload, draw: random.Random) -> Pair:
    base = replace(base, pinned=False, machine=replace(base.machine, duplex_speed=draw.uniform(0.72, 0.92)))
    size_bytes = _copy_bytes(base, draw)
    before = Loop(base, upload_bytes=2 * size_bytes, download_bytes=int(size_bytes * draw.uniform(0.5, 1.5)))
    return Pair("h2d-transfer", before, replace(before, base=replace(base, pinned=True, prefetch=True)))


RECIPES: dict[str, Callable[[Workload, random.Random], Pair]] = {
    "a core for the launching thread": _preempted,
    "more cores and workers": _too_few_cores,
    "more workers on the same cores": _workers_within_the_cores,
    "no rival for the GIL": _gil,
    "no garbage collection": _paused("garbage-collection", "collect"),
    "no compilation in the loop": _paused("initialization", "compile"),
    "asynchronous launches": _launch_blocking,
    "overlapped host work": _host_work,
    "data kept on the GPU": _round_trip,
    "pinned and overlapped, both ways": _both_ways,
}


def planted_pair(recipe: str, seed: int) -> Pair:
    return RECIPES[recipe](replace(healthy(seed), train=False), random.Random(f"{recipe} {seed}"))
