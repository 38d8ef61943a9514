"""What a simulated program does, and the machine that it runs on."""

from dataclasses import dataclass

US, MS = 1_000.0, 1_000_000.0


@dataclass(frozen=True)
class Machine:
    launch_call_ns: float = 5 * US
    start_latency_ns: float = 3 * US
    """From a launch to its kernel's start on an idle GPU."""
    kernel_gap_ns: float = 1.4 * US
    graph_gap_ns: float = 0.6 * US
    wake_ns: float = 4 * US
    """From the end of awaited work to the return of the call that waits."""
    queue_depth: int = 1024
    pinned_bytes_per_ns: float = 24.0
    pageable_bytes_per_ns: float = 8.0
    duplex_speed: float = 1.0
    """A copy's rate while another runs in the opposite direction, over its rate alone."""
    clock_offset_ns: float = 0.0
    jitter: float = 0.05
    cores: int = 32


@dataclass(frozen=True)
class Workload:
    """A training or decoding loop. The defaults are healthy; each option plants or removes one problem."""

    seed: int = 0
    machine: Machine = Machine()
    steps: int = 14
    layers: int = 4
    kernel_ns: float = 250 * US
    dispatch_ns: float = 15 * US
    """The framework's time before each launch."""
    train: bool = True
    micro_batches: int = 1
    graph: bool = False
    matmul_speed: float = 1.0
    kernel_speed: float = 1.0

    batch_bytes: int = 2_000_000
    load_ns: float = 100 * US
    """The time to produce one batch, on one thread."""
    read_share: float = 0.0
    """The part of `load_ns` spent in file reads."""
    workers: int = 0
    pinned: bool = True
    prefetch: bool = False
    """Upload each batch on a second stream while the one before it computes."""

    item_sync: bool = False
    host_ns: float = 0.0
    """Host work at the end of each step."""
    alloc_ns: float = 0.0
    """A cudaMalloc of this length in every step, and its cudaFree."""
    checkpoint_every: int = 0
    checkpoint_ns: float = 60 * MS
    validate_every: int = 0
    prefill_every: int = 0

    ranks: int = 1
    all_reduce_ns: float = 2 * MS
    overlap_comm: bool = False
    straggler: int | None = None
    straggler_load_ns: float = 0.0
    """The straggler's extra time for each batch."""
    straggler_slowness: float = 1.0
    """Its kernels' time over the others'."""

    nvtx: bool = True
    operators: bool = False
    """A range with shapes around each launch, as PyTorch can emit."""
    osrt: bool = True
    graph_nodes: bool = True
    """Trace each kernel of a graph, rather than the graph whole."""
