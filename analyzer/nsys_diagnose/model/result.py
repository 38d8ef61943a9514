"""The diagnosis, as frozen values. Field names are those of the JSON form.

Times are integer nanoseconds; those that name a moment count from the start of the capture.
A field that is added later needs a line in readers/upgrade.py, so that stored results keep opening.
A ledger maps every cause to its time. Shares run from 0 to 1.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nsys_diagnose.model.breakdown import Caller, ComputeBreakdown, KernelExplanation, LaunchShape
from nsys_diagnose.model.decision import Decision, WorkCost
from nsys_diagnose.model.host_results import Exchange, HostThread, StepPath
from nsys_diagnose.model.lines import FindingPlace, Line
from nsys_diagnose.model.memory import Memory
from nsys_diagnose.model.operators import Operator, OperatorRoofline
from nsys_diagnose.model.parallelism import Axis, MessageSize, WaitMap
from nsys_diagnose.model.program import Drift, LoopTree, ProgramDescription
from nsys_diagnose.model.sampling import Sampling
from nsys_diagnose.model.serving import Generation, Serving
from nsys_diagnose.model.speedup import Speedup

SCHEMA_VERSION = 1

Confidence = Literal["measured", "likely", "inferred"]
Direction = Literal["h2d", "d2h"]
Status = Literal["found", "clear", "not_checkable"]


@dataclass(frozen=True, kw_only=True)
class Input:
    name: str
    """The file's name, without its folder."""
    kind: str
    size_bytes: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Verdict:
    bottleneck: str
    """A cause, or gpu_bound, inconclusive or no_gpu_activity."""
    summary: str
    window: str
    """In words, the span of time that the verdict is about."""
    compute_share: float
    idle_share: float
    duty_cycle: float | None
    """For a server: the share of the window in which it has a request to work on."""
    working_bottleneck: str | None
    """For a server: the bottleneck of that time."""


@dataclass(frozen=True, kw_only=True)
class Device:
    key: str
    id: int
    rank: int | None
    name: str | None
    window_start_ns: int
    window_end_ns: int
    window_ns: int
    """The time that is analysed: from the window's start to its end, less `between_ns`."""
    kernel_count: int
    kernel_time_ns: int
    busy_ns: int
    ledger_ns: dict[str, int]
    before_ns: dict[str, int]
    """The ledger from the GPU's first operation to the window: start-up, by default."""
    between_ns: dict[str, int]
    """The ledger of what the window leaves out between two loops: their set-up and warm-up, and pauses."""
    after_ns: dict[str, int]
    """The ledger from the window to the GPU's last operation."""
    clock_offset_ns: int
    """Add this to a time in the result to find a GPU event in Nsight's GUI."""
    shift_ns: int
    """Added to its file's times to align it with the other ranks. Instances give their file's own time."""
    memory: Memory | None
    """Null without memory records."""


@dataclass(frozen=True, kw_only=True)
class StepGroup:
    """One step, or on a long run the sum of several in a row."""

    first: int
    """The number of its first step. The loop's first step, which is warm-up, is number 0."""
    count: int
    start_ns: int
    ledger_ns: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class SlowSteps:
    """One outlier, or steps that are slow at a regular interval."""

    first: int
    count: int
    every: int | None
    start_ns: int
    excess_ns: int
    """Over as many usual steps."""
    excess_per_step_ns: int | None
    """If they recur: that excess, spread over all steps."""
    cause: str
    kernel: str | None
    """For compute, the kernel that makes up most of the excess."""
    explanation: str


@dataclass(frozen=True, kw_only=True)
class Steps:
    """Those of the main loop, which keeps the GPUs busy longest."""

    count: int
    mean_ns: int
    median_ns: int
    min_ns: int
    max_ns: int
    source: Literal["nvtx", "kernels"]
    marker: str
    device: str
    series: tuple[StepGroup, ...]
    slow: tuple[SlowSteps, ...]
    slowest: SlowSteps | None
    """With its excess over the median step. Null if none stands out."""
    drift: Drift | None
    tree: LoopTree | None
    """Null if the user marked the steps."""


@dataclass(frozen=True, kw_only=True)
class Phase:
    name: str
    bottleneck: str
    start_ns: int
    total_ns: int
    step_count: int | None
    ledger_ns: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One part of a GPU's run. Those of one GPU cover its time from the first operation to the last."""

    device: str
    kind: str
    """left_over, setup, warmup, loop, pass, pause or teardown."""
    start_ns: int
    end_ns: int
    step_ns: int | None
    """The mean, for a loop."""
    step_count: int | None
    loop: int | None
    """For a loop, its number on this GPU, from 1. Runs of the same work share it."""
    first_step: int | None
    """For a loop, the number of its first timed step. Its warm-up steps count from 0."""
    bottleneck: str
    ledger_ns: dict[str, int]
    judged: bool
    """Whether most of it lies in the window, or most of the window in it."""
    window: str
    """The value of --window that diagnoses just this segment."""
    busy_ns: int | None
    """The time in which any operation ran. Null in a result of version 0.1."""


@dataclass(frozen=True, kw_only=True)
class Rank:
    device: str
    compute_ns: int
    collective_ns: int
    waiting_ns: int
    """In collectives, for the last rank to arrive."""
    transfer_ns: int
    """In collectives, after that. What is neither had no partner in these traces."""
    hidden_ns: int
    bubble_ns: int
    """In a pipeline: waiting in sends and receives with no compute beside them."""
    host_communication_ns: int
    caused_wait_ns: int
    """The other ranks' waiting that began with this one, also where it reached them through a third."""
    mpi_waiting_ns: int
    mpi_transfer_ns: int
    """The same split, for the host's time in MPI calls."""


@dataclass(frozen=True, kw_only=True)
class Straggler:
    device: str
    cause: str
    wait_share: float


@dataclass(frozen=True, kw_only=True)
class Ranks:
    summary: str
    alignment: str
    straggler: Straggler | None
    imbalance: float | None
    """The largest share of compute over the mean share, less one."""
    hidden_share: float | None
    bubble_share: float
    rows: tuple[Rank, ...]
    wait_map: WaitMap | None


@dataclass(frozen=True, kw_only=True)
class Fact:
    label: str
    value: str
    numbers: dict[str, float] = field(default_factory=dict, hash=False)
    """The figures that `value` is made from, each with its unit in its name."""
    shares: dict[str, float] = field(default_factory=dict, hash=False)
    """Where `value` lists names with a share each: those shares, by name."""


@dataclass(frozen=True, kw_only=True)
class Instance:
    """One place to look in Nsight's GUI."""

    device: str
    start_ns: int
    duration_ns: int
    pid: int | None
    tid: int | None
    stream: int | None
    nvtx_path: tuple[str, ...]
    host_call: str | None
    operation: str | None
    """The GPU operation that ran, or that the GPU was waiting for."""
    evidence: str
    gap_ns: int | None
    """The whole gap between two GPU operations that it is part of, if other causes make that notably longer."""


@dataclass(frozen=True, kw_only=True)
class HotFrame:
    function: str
    place: str
    share: float
    source: str


@dataclass(frozen=True, kw_only=True)
class PlanGain:
    """What a fix gains after the fixes of other findings, or together with them."""

    expected: float
    relation: Literal["after", "together"]
    findings: tuple[str, ...]
    is_rough: bool
    """Whether the plan has only a ceiling at this point."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    id: str
    cause: str
    title: str
    """The change to make."""
    seen: str
    why: str
    confidence: Confidence
    cost_ns: int
    """Summed over GPUs. For a kernel finding, the kernels' time times their headroom."""
    share: float
    loop: int | None
    """Where the window has several loops or passes: the number of the loop that holds most of the cost."""
    share_in_other_causes: float
    """How far `share` exceeds its cause's share of the ledger."""
    speedup: Speedup | None
    saving_per_hour: float | None
    """Given a price: what the fix saves of each hour that the analysed GPUs now run."""
    assumption: str | None
    """What the speed-up takes the change to achieve."""
    worth_fixing: bool
    facts: tuple[Fact, ...]
    instances: tuple[Instance, ...]
    frames: tuple[HotFrame, ...]
    places: tuple[FindingPlace, ...]
    """Where in the user's code most of it arises."""
    actions: tuple[str, ...]
    confirm: str
    plan_gain: PlanGain | None
    """Set where the fix pays only with others. It is then the gain to quote, in place of `speedup`."""
    gain_counted_under: str | None
    """With no `speedup`: the id of the finding whose change deals with this one too, and has the gain."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """How one rule ended."""

    id: str
    name: str
    status: Status
    reason: str
    capture_flag: str | None
    cost_ns: int | None
    """What the rule measured, even if that is too little for a finding."""


@dataclass(frozen=True, kw_only=True)
class PlanStep:
    """The state once this finding and all before it are fixed."""

    finding: str
    speedup: Speedup
    added: float
    """The expected speed-up of this fix once those before it are made."""
    expected_so_far: float
    """The product of `added` up to here. Where a range would be too wide, `speedup` is the best case instead."""
    step_ns: int | None
    expected_step_ns: int | None
    """The step that goes with `expected_so_far`, as `step_ns` goes with `speedup`."""
    next_bottleneck: str
    next_path: dict[str, float]
    """The predicted critical path, as shares by cause, the largest first."""


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    changes: tuple[str, ...]
    without_effect: tuple[str, ...]
    """The changes that found nothing in the window to act on."""
    speedup: Speedup
    """In throughput, where the batch or the number of GPUs changes."""
    step_ns: int | None
    next_bottleneck: str
    next_path: dict[str, float]
    known_share: float | None
    """For a projection: the share of the kernels' time whose work is known. The rest goes by family and grid."""
    fits: bool | None
    """For a projection: whether the job fits in memory, if the trace tells."""
    scaling_efficiency: float | None
    """For more GPUs: the gain that they add, over the factor by which there are more."""
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ReplayCheck:
    """How well the replay reproduces the trace when nothing is changed."""

    error: float
    carried_share: float
    """The share of the critical path that no dependency explains, and that was taken over as recorded."""
    operation_count: int
    window_share: float
    trusted: bool


@dataclass(frozen=True, kw_only=True)
class Counters:
    """Sums over the launches that Nsight Compute profiled. What it did not measure is null or absent."""

    launches: int
    duration_ns: int | None
    dram_bytes: int | None
    flops: dict[str, int]
    flops_estimated: tuple[str, ...]
    bound: str | None
    """compute, dram, l2, l1, memory (the level is not known) or latency."""
    bound_share: float | None
    """The busiest unit's share of its peak."""
    achieved_occupancy: float | None


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    short_name: str
    count: int
    total_ns: int
    share: float
    """Of all kernel time in the window or, with no trace, of the profiled time."""
    family: str
    """An estimate from its name."""
    sm_fill: float | None
    """The share of SMs that get a block. This and the occupancy are of the configuration that takes most time."""
    occupancy: float | None
    """Theoretical."""
    occupancy_limiters: tuple[str, ...]
    tensor_cores: bool | None
    """From counters where there are any, else from its name."""
    counters: Counters | None
    threads: int | None
    """Grid size times block size, summed over its launches in the window."""
    longest_ns: int | None
    """Its longest launch in the window."""
    shapes: tuple[LaunchShape, ...]
    callers: tuple[Caller, ...]
    """Of the main kernels, the few shapes and callers with most time."""
    place: int | None
    """Its rank, from 0, in the order in which a typical step, or the window, first runs its kernels."""


@dataclass(frozen=True, kw_only=True)
class LevelTraffic:
    """A kernel against one memory level. Shares are null where a peak that they need is not known."""

    bytes_per_s: float
    bandwidth_share: float | None
    """Of this level's peak."""
    roof: Literal["compute", "bandwidth"] | None
    """The lower of the two at the kernel's arithmetic intensity for this level."""
    roof_share: float | None


@dataclass(frozen=True, kw_only=True)
class RooflinePoint:
    """One kernel in one configuration."""

    kernel: str
    blocks: int | None
    time_ns: int
    traced: bool
    """Whether `time_ns` is from the trace rather than from Nsight Compute."""
    precision: str | None
    estimated: bool
    flops_per_s: float | None
    flops_per_byte: dict[str, float]
    """By dram, l2 and l1."""
    roof_share: float | None
    """Of the lowest roof above it."""
    compute_share: float | None
    memory_share: float | None
    """These two are Nsight Compute's Speed of Light."""
    bound: str | None
    bound_share: float | None
    levels: dict[str, LevelTraffic] = field(hash=False)
    """By dram, l2 and l1."""
    findings: tuple[str, ...]
    """The ids of those that would change this kernel, in rank order."""
    next_step: str | None
    """What its counters suggest."""


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """Peaks are dense, and at the clock that Nsight Compute ran the main kernel at."""

    gpu: str | None
    clock_hz: int | None
    peak_flops_per_s: dict[str, float]
    peak_bytes_per_s: dict[str, float]
    points: tuple[RooflinePoint, ...]
    point_count: int
    """Including those left out of `points`."""


@dataclass(frozen=True, kw_only=True)
class CounterCoverage:
    share: float | None
    """Of the kernel time in the window."""
    profile_command: str | None
    export_command: str | None
    caution: str | None
    """What to know before running `profile_command`."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    id: str
    name: str
    definition: str
    value: float | None
    attainable: float | None = None
    """Once the plan is carried out."""
    source: str | None
    reading: str | None
    how_to_get: str | None


@dataclass(frozen=True, kw_only=True)
class Cost:
    """In the currency of the price."""

    gpu_hour_price: float
    useful_share: float
    per_useful_hour: float | None
    currency: str
    """Also of each finding's `saving_per_hour`. Empty in results that were saved without one."""


@dataclass(frozen=True, kw_only=True)
class Utilisation:
    rungs: tuple[Metric, ...]
    cost: Cost | None


@dataclass(frozen=True, kw_only=True)
class Transfer:
    kind: str
    """In words."""
    direction: Direction | None
    """Null unless it goes between the host and the GPU."""
    pageable: bool
    count: int
    size_bytes: int
    total_ns: int
    exposed_ns: int
    """The part during which no compute ran."""
    bytes_per_s: int | None
    bytes_per_s_by_device: dict[str, int] = field(hash=False)
    """Where several GPUs have such copies."""


@dataclass(frozen=True, kw_only=True)
class NvtxRange:
    """All ranges of one name, counters aside. Times include those of ranges nested inside."""

    name: str
    count: int
    host_ns: int
    gpu_ns: int
    """The duration of the operations launched in it."""
    idle_ns: int
    """GPU idle time during which the launching thread was in it."""


@dataclass(frozen=True, kw_only=True)
class Capture:
    """A verdict on the capture itself."""

    summary: str
    notes: tuple[Fact, ...]
    command: str | None
    """A capture that would answer what this one leaves open."""
    exporter_version: str | None
    profiler_options: tuple[str, ...] | None
    """Those of a fixed list that were on. Null if the export does not say."""
    worker_processes: int | None
    """Processes that were active in the window and launched nothing, for each that did."""
    profiler: Literal["nsys", "pytorch"]
    """For pytorch, `command` is Python, and `profiler_options` are arguments of `profile()`."""
    cautions: tuple[str, ...]
    """What to know before running `command`."""
    began_utc_ns: int | None
    """When the capture began, in nanoseconds since 1970. Null if the trace does not say."""
    lost_share: float | None
    """Of the launches of the whole trace, those with no GPU record. Null in a result of version 0.1."""


@dataclass(frozen=True, kw_only=True)
class DataWarning:
    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class GateResult:
    passed: bool
    failures: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class DiagnosisFields:
    """All that the JSON form holds. The public `Diagnosis` adds the views."""

    schema_version: int = SCHEMA_VERSION
    tool_version: str
    title: str | None
    ticket: str | None
    inputs: tuple[Input, ...]
    options: dict[str, str]
    """Those that differ from their defaults, by the name of their flag."""
    framework: str
    program: ProgramDescription | None
    """Null in a result of version 0.1."""
    verdict: Verdict
    devices: tuple[Device, ...]
    ledger_ns: dict[str, int]
    """Of the window, summed over the devices."""
    steps: Steps | None
    phases: tuple[Phase, ...]
    ranks: Ranks | None
    findings: tuple[Finding, ...]
    checks: tuple[Check, ...]
    plan: tuple[PlanStep, ...]
    not_worth_doing: tuple[Fact, ...]
    what_if: WhatIf | None
    decision: Decision | None
    """Null without a loop."""
    cost: WorkCost | None
    """Null without a price."""
    replay: ReplayCheck | None
    kernels: tuple[Kernel, ...]
    counter_coverage: CounterCoverage
    roofline: Roofline | None
    utilisation: Utilisation | None
    transfers: tuple[Transfer, ...]
    nvtx_ranges: tuple[NvtxRange, ...]
    capture: Capture
    warnings: tuple[DataWarning, ...]
    gate: GateResult | None = None
    operators: tuple[Operator, ...]
    operator_roofline: OperatorRoofline | None
    explanations: tuple[KernelExplanation, ...]
    segments: tuple[Segment, ...]
    generation: Generation | None
    serving: Serving | None
    compute: ComputeBreakdown | None
    critical_path: StepPath | None
    threads: tuple[HostThread, ...]
    """The launching threads and the busiest others, where the trace has scheduling events."""
    communication: tuple[Exchange, ...]
    parallelism: tuple[Axis, ...]
    message_sizes: tuple[MessageSize, ...]
    lines: tuple[Line, ...]
    """The places in the user's code that cost most."""
    sampling: Sampling | None = None
    """Null, except in a result that version 0.1 made from a sample."""
