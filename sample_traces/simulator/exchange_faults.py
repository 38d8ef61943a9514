"""Simulated faults of communication. With `fixed`, each gives the same seed's run after the advised change."""

from typing import Literal

from sample_traces.simulator.device_faults import LINK_BYTES_PER_NS, STEPS, layers
from sample_traces.simulator.lockstep import Job, collective
from sample_traces.simulator.recording import D2H, H2D
from sample_traces.simulator.workload import MS, US

BUCKET_BYTES = 25 * 2**20


def halo_exchange(
    seed: int,
    fixed: bool = False,
    kind: Literal["by_mpi", "by_program", "host_solver", "direct"] = "by_mpi",
    late_ns: float = 0,
) -> Job:
    """The look-alikes: a host that works on what it downloads, and a direct exchange. The last rank can be late."""
    job = Job(seed, 2 + seed % 3)
    size_bytes, work_ns = job.draw.randint(1, 12) * 10**6, job.draw.uniform(1, 3) * MS
    copy_ns = size_bytes / LINK_BYTES_PER_NS
    # The direct path is anything from NVLink to a PCIe crossing. The staged one also copies within the host.
    direct_ns, on_host_ns = 10 * US + job.draw.uniform(0.2, 1.2) * copy_ns, 5 * US + job.draw.uniform(0, 0.2) * copy_ns
    staged = not fixed and kind != "direct"
    for _ in range(STEPS):
        with job.step():
            job.ranks[-1].host_ns += late_ns
            starts_ns = []
            for rank in job.ranks:
                rank.kernel("stencil", work_ns)
                rank.synchronize()
                start_ns = rank.host_ns
                if staged:
                    rank.copy(D2H, size_bytes, copy_ns)
                rank.host_ns += 2 * MS if kind == "host_solver" else 1 * US
                starts_ns.append(start_ns - 1 if kind == "by_mpi" else rank.host_ns)
            job.barrier()
            for rank, start_ns in zip(job.ranks, starts_ns, strict=True):
                rank.host_ns += on_host_ns if staged else direct_ns
                if staged and kind == "by_mpi":
                    rank.copy(H2D, size_bytes, copy_ns)
                rank.mpi("MPI_Sendrecv", start_ns, size_bytes)
                rank.host_ns += 1 * US
                if staged and kind != "by_mpi":
                    rank.copy(H2D, size_bytes, copy_ns)
    return job


def reductions(
    seed: int, fixed: bool = False, kind: Literal["gradients", "tensor_parallel", "solver"] = "gradients"
) -> Job:
    """An all-reduce for each parameter. In the look-alikes, a kernel or the host needs each result at once."""
    job = Job(seed, 2)
    kernels, latency_ns, rate = layers(job), job.draw.uniform(10, 40) * US, job.draw.uniform(20, 150)
    sizes = [job.draw.choice([3_000, 12_000, 600_000, 2_400_000]) for _ in range(job.draw.randint(40, 120))]
    recorded = seed % 2 == 0
    if fixed:
        count = sum(sizes) // BUCKET_BYTES + 1
        sizes = [sum(sizes) // count] * count
    for _ in range(8):
        with job.step():
            for rank in job.ranks:
                for name, time_ns in kernels:
                    rank.kernel(f"{name}_backward", time_ns)
            for size_bytes in sizes:
                size_bytes = {"gradients": size_bytes, "tensor_parallel": 16_384, "solver": 8}[kind]
                for rank in job.ranks if fixed else ():
                    rank.kernel("pack", 2 * size_bytes / 1_400)
                collective(job.ranks, "AllReduce", latency_ns + size_bytes / rate, size_bytes if recorded else None)
                for rank in job.ranks:
                    if kind == "solver":
                        rank.copy(D2H, size_bytes, 2 * US)
                    for name in ("norm", "gemm_up", "gelu", "gemm_down") if kind == "tensor_parallel" else ():
                        rank.kernel(name, 12 * US)
    return job


def pipeline(seed: int, fixed: bool = False) -> Job:
    """All micro-batches forward through the stages, then all backward."""
    job = Job(seed, 2 + seed % 3)
    count = job.draw.randint(1, 4) * (2 if fixed else 1)
    work_ns, fixed_cost_ns = job.draw.uniform(10, 30) * MS, job.draw.uniform(20, 120) * US
    for _ in range(8):
        with job.step():
            for name, weight, stages in (("forward", 1, job.ranks), ("backward", 2, job.ranks[::-1])):
                for _ in range(count):
                    for stage, following in zip(stages, [*stages[1:], None], strict=True):
                        stage.kernel(f"stage_{name}", fixed_cost_ns + weight * work_ns / count)
                        if following:
                            collective([stage, following], "SendRecv", 20 * US + 200 * US / count)
    return job


def stencil(seed: int) -> Job:
    """The same sends and receives, between ranks that all compute at once and come unevenly."""
    job = Job(seed, 2 + seed % 3)
    for _ in range(STEPS):
        with job.step():
            for _ in range(4):
                for rank in job.ranks:
                    rank.kernel("stencil", job.draw.uniform(0.5, 1.5) * MS)
                collective(job.ranks, "SendRecv", 50 * US)
    return job
