"""A simulated training job with data, tensor and pipeline parallelism at once, and the faults that it can have."""

from dataclasses import dataclass
from itertools import product

from sample_traces.simulator.lockstep import Job, Rank, collective
from sample_traces.simulator.workload import MS, US

PRODUCT = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn"
GRADIENT = "void at::native::layer_norm_backward_kernel<float>()"
UPDATE = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>()"
ACTIVATION_BYTES, BUCKET_BYTES, LATENCY_NS = 16 * 2**20, 100 * 2**20, 12 * US
NVLINK_BYTES_PER_NS = 110
SIZE = 2  # of each axis


@dataclass(frozen=True)
class ThreeAxes:
    seed: int = 0
    steps: int = 8
    micro_batches: int = 4
    layers: int = 3
    """Of each stage."""
    late_rank: int | None = None
    late_ns: float = 40 * MS
    """Of that rank's host, before each step. The second stage has up to 20 ms to spare."""
    data_bytes_per_ns: float = NVLINK_BYTES_PER_NS
    stage_work: tuple[float, float] = (1, 1)


class _Trainer:
    def __init__(self, plan: ThreeAxes) -> None:
        self.job, self._plan = Job(plan.seed, SIZE**3), plan
        self._layer_ns = self.job.draw.uniform(0.8, 1.6) * MS

    def _rank(self, replica: int, stage: int, part: int) -> Rank:
        return self.job.ranks[(replica * SIZE + stage) * SIZE + part]

    @staticmethod
    def _exchange(ranks: list[Rank], name: str, size_bytes: int, bytes_per_ns: float = NVLINK_BYTES_PER_NS) -> None:
        group = sum(2**rank.device for rank in ranks)
        collective(ranks, name, LATENCY_NS + size_bytes / bytes_per_ns, size_bytes, group)

    def _pass(self, replica: int, stage: int, backward: bool) -> None:
        ranks = [self._rank(replica, stage, part) for part in range(SIZE)]
        for _ in range(self._plan.layers):
            for rank in ranks:
                rank.kernel(PRODUCT, self._layer_ns * self._plan.stage_work[stage] * (2 if backward else 1))
                if backward:
                    rank.kernel(GRADIENT, 20 * US)
            self._exchange(ranks, "AllReduce_Sum_bf16_RING_LL", ACTIVATION_BYTES)

    def _pipeline(self, replica: int) -> None:
        """All forward passes, and then all backward passes."""
        for backward, _ in product((False, True), range(self._plan.micro_batches)):
            self._pass(replica, int(backward), backward)
            for part in range(SIZE):
                self._exchange(
                    [self._rank(replica, stage, part) for stage in range(SIZE)], "SendRecv", ACTIVATION_BYTES
                )
            self._pass(replica, int(not backward), backward)

    def step(self) -> None:
        if self._plan.late_rank is not None:
            self.job.ranks[self._plan.late_rank].host_ns += self._plan.late_ns
        for replica in range(SIZE):
            self._pipeline(replica)
        for stage, part, _ in product(range(SIZE), range(SIZE), range(3)):
            ranks = [self._rank(replica, stage, part) for replica in range(SIZE)]
            self._exchange(ranks, "AllReduce_Sum_bf16_RING_LL", BUCKET_BYTES, self._plan.data_bytes_per_ns)
        for rank in self.job.ranks:
            rank.kernel(UPDATE, 500 * US)


def simulate_three_axes(plan: ThreeAxes) -> Job:
    trainer = _Trainer(plan)
    for _ in range(plan.steps):
        with trainer.job.step():
            trainer.step()
    return trainer.job
