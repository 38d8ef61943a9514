"""A training job on one GPU, and the same job rerun with data parallelism."""

import random
from dataclasses import replace
from typing import NamedTuple

from sample_traces.simulator.workload import MS, US, Workload

BUS_BYTES_PER_NS = {2: 150, 4: 192, 8: 205}  # what nccl-tests reach on the simulated model of GPU


class ScaleOut(NamedTuple):
    alone: Workload
    together: Workload
    parameters: float


def scale_out(seed: int) -> ScaleOut:
    """From jobs that hide their all-reduce to ones that it dominates. The link is up to 15% off its usual rate."""
    draw = random.Random(seed)
    ranks, parameters = draw.choice(list(BUS_BYTES_PER_NS)), 10 ** draw.uniform(7, 8.8)
    alone = Workload(seed=seed, kernel_ns=draw.uniform(100, 500) * US, load_ns=draw.choice([0.1, 0.1, 8]) * MS)
    moved_bytes = 4 * parameters * 2 * (ranks - 1) / ranks
    all_reduce_ns = 80 * US + moved_bytes / BUS_BYTES_PER_NS[ranks] * draw.uniform(0.95, 1.15)
    return ScaleOut(alone, replace(alone, ranks=ranks, all_reduce_ns=all_reduce_ns, overlap_comm=True), parameters)
