"""What the kernels of one kind of step do: their matrix products, and the bytes and FLOPs of those."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import polars as pl

from nsys_diagnose.catalogue import families
from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.core import frames
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.mappings import heaviest
from nsys_diagnose.core.once import once
from nsys_diagnose.core.parts import Parts
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.findings.rule import TraceNeeds
from nsys_diagnose.hardware.peaks import peak_bytes_per_s
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.operators import OperatorFamily
from nsys_diagnose.model.serving import StepKind
from nsys_diagnose.model.trace import COMPUTE_KINDS, HOST_COPY_KINDS
from nsys_diagnose.program.copies import DURATION_NS, total_bytes
from nsys_diagnose.program.window import GpuWindow, Window
from nsys_diagnose.topics.operators.operators import Operators, group_operators, peak_flops_per_s

SAMPLED_STEPS = 16  # steps of one kind are much alike
MIN_COVERAGE = 0.9  # of the matrix kernels' time; if shapes cover less, the bytes or FLOPs are not known
MIN_CREDIBLE_SHARE = 0.05  # of the bandwidth; uploads that a token would read more slowly are not its weights
FLOPS_PER_PARAMETER = 2  # for each token
PRODUCTS = (Family.MATMUL, Family.MATRIX_VECTOR)


class StepKernel(NamedTuple):
    name: str
    family: Family
    launches: float
    time_ns: float
    """Both are for a step."""
    is_last_product: bool


@dataclass(frozen=True)
class StepWork:
    """A few steps of one kind, spread over the capture."""

    steps: pl.DataFrame
    window: Window
    kernels: list[StepKernel]
    operators: Operators

    @property
    def compute_ns(self) -> float:
        return self.window.time_ns(Cause.COMPUTE) / self.steps.height

    def time_ns(self, *wanted: Family) -> float:
        return sum(own.time_ns for own in self.kernels if own.family in wanted)

    def covered(self, family: OperatorFamily, *kernels: Family) -> bool:
        """Whether shapes give the work of these kernels."""
        known_ns = sum(own.total_ns for own in self.operators.matrix_groups if own.family == family)
        return known_ns / self.steps.height >= MIN_COVERAGE * self.time_ns(*kernels, Family.GRAPH) > 0

    def size_bytes(self, family: OperatorFamily) -> int:
        sizes = (own.size_bytes or 0 for own in self.operators.matrix_groups if own.family == family)
        return round(sum(sizes) / self.steps.height)

    def precision_of(self, kernel: str) -> str | None:
        typed = heaviest((own.precision, own.total_ns) for own in self.operators.matrix_groups if own.kernel == kernel)
        return typed or families.precision(kernel)


def _step_work(run: TraceNeeds, kind: StepKind) -> StepWork | None:
    if (gpu := run.window.generator) is None or gpu.tokens is None or (steps := gpu.tokens.of(kind)).is_empty():
        return None
    steps = steps.gather_every(-(-steps.height // SAMPLED_STEPS))
    gpu = replace(gpu, parts=Parts.of(*map(Span, steps["start_ns"], steps["end_ns"])))
    ops = gpu.ops_of(*COMPUTE_KINDS)
    totals = frames.totals(
        ops, ["name"], pl.col("count", "time_ns").sum(), pl.col("last_ns").max(),
        first=lambda part: part.select("name", count=pl.lit(1, pl.Int64), time_ns=DURATION_NS, last_ns="start_ns"),
    ).sort("last_ns", "name")  # fmt: skip
    last = next((name for name in totals["name"].reverse() if families.family(name) in PRODUCTS), None)
    kernels = [
        StepKernel(name, families.family(name), count / steps.height, time_ns / steps.height, name == last)
        for name, count, time_ns in totals.select("name", "count", "time_ns").iter_rows()
    ]
    window = Window([gpu])
    return StepWork(steps, window, kernels, group_operators(run.timeline, window, run.job))


@once
def decode_work(run: TraceNeeds) -> StepWork | None:
    return _step_work(run, "decode")


class DecodeBytes(NamedTuple):
    """What one GPU reads in a decode step."""

    weight_bytes: int
    kv_cache_bytes: int | None
    source: Literal["given", "shapes", "uploads"]
    peak_bytes_per_s: float | None

    @property
    def total(self) -> int:
        return self.weight_bytes + (self.kv_cache_bytes or 0)

    def roof_share(self, time_ns: float) -> float | None:
        return self.total / time_ns * SECOND / self.peak_bytes_per_s if self.peak_bytes_per_s and time_ns else None


def _uploaded_bytes(gpu: GpuWindow) -> int:
    """What was uploaded before the first loop, and stayed."""
    if gpu.loop is None or (gpu.tokens and gpu.tokens.is_marked):
        return 0  # an engine's capture begins long after its weights were loaded
    before = gpu.timeline.ops_in(Span(gpu.timeline.extent.start_ns, int(gpu.loop.starts_ns[0])))
    uploaded, downloaded = (total_bytes(before.filter(kind=int(kind))) for kind in HOST_COPY_KINDS)
    return max(uploaded - downloaded, 0)


@once
def decode_bytes(run: TraceNeeds) -> DecodeBytes | None:
    gpu, job, work = run.window.generator, run.job, decode_work(run)
    if gpu is None or work is None or (gpu.tokens and gpu.tokens.recomputes):
        return None
    peak, count = peak_bytes_per_s(gpu.device, job), len(run.window.gpus)
    if job.weight_bytes:
        cache_bytes = None if job.kv_cache_bytes is None else round(job.kv_cache_bytes / count)
        return DecodeBytes(round(job.weight_bytes / count), cache_bytes, "given", peak)
    if work.covered(OperatorFamily.MATMUL, *PRODUCTS):
        attends = work.covered(OperatorFamily.ATTENTION, Family.ATTENTION)
        cache_bytes = work.size_bytes(OperatorFamily.ATTENTION) if attends else None
        found = DecodeBytes(work.size_bytes(OperatorFamily.MATMUL), cache_bytes, "shapes", peak)
    else:
        found = DecodeBytes(_uploaded_bytes(gpu), None, "uploads", peak)
        if (found.roof_share(work.compute_ns) or 0) < MIN_CREDIBLE_SHARE:
            return None
    # Above the roof, a token does not read all of them from memory, as in a mixture of experts or a tiny model.
    return found if (found.roof_share(work.compute_ns) or 0) <= 1 else None


def prefill_mfu(run: TraceNeeds, gpu_count: int | None) -> tuple[float, Literal["given", "shapes"]] | None:
    gpu, job = run.window.generator, run.job
    if gpu is None or gpu.tokens is None or (steps := gpu.tokens.of("prefill")).is_empty():
        return None
    if job.parameters and gpu_count and not steps["prefill_tokens"].null_count():
        precision = run.program.precision.value if run.program.precision else None
        peak = job.peak_tflops * 1e12 if job.peak_tflops else peak_flops_per_s(gpu.device, precision)
        flops = FLOPS_PER_PARAMETER * job.parameters * int(steps["prefill_tokens"].sum()) / gpu_count
        return (flops / max(int(steps["time_ns"].sum()), 1) * SECOND / peak, "given") if peak else None
    if run.timeline.host.signatures["shapes"].is_null().all() or (work := _step_work(run, "prefill")) is None:
        return None
    at_peak_ns = [own.compute_ns for own in work.operators.matrix_groups]
    if None in at_peak_ns or not work.covered(OperatorFamily.MATMUL, *PRODUCTS):
        return None
    return sum(filter(None, at_peak_ns)) / max(int(work.steps["time_ns"].sum()), 1), "shapes"


def launches_of(gpu: GpuWindow, kernels: list[StepKernel]) -> Spans:
    """When these kernels ran in the window's decode steps."""
    named = pl.col("name").is_in([own.name for own in kernels])
    spans = Spans.cover(frames.filtered(gpu.ops.select("start_ns", "end_ns", "name"), named))
    return spans & gpu.tokens.decode if gpu.tokens else Spans.of()
