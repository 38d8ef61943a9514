"""Work out each trait of the program from the strongest evidence that the trace has for it."""

import re
from collections.abc import Iterable
from typing import Protocol

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue import families
from nsys_diagnose.core import frames, units
from nsys_diagnose.core.mappings import heaviest, sums
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.findings import names
from nsys_diagnose.findings.rule import MAJORITY_SHARE
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.operators import MATRIX_OPERATORS
from nsys_diagnose.model.options import PRECISIONS, Job
from nsys_diagnose.model.program import Trait
from nsys_diagnose.model.trace import CaptureInfo, Platform, Profiler
from nsys_diagnose.program.description import PLAIN_CUDA, Framework, Program
from nsys_diagnose.program.window import Window
from nsys_diagnose.topics.kernels.breakdown import Breakdown
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.kernels import Kernels
from nsys_diagnose.topics.kernels.traits import group_precision
from nsys_diagnose.topics.operators.operators import Operators

MIN_DIMENSIONS = 4  # an input with fewer has no dimension for the batch, or has it folded into the tokens
MIN_BATCH_SHARE = 0.8  # of the time or the ranges that show a batch; with less, it varies
_PASS_EVIDENCE = {
    "nvtx": "ranges",
    "autograd_thread": "autograd's thread",
    "launch_order": "the order of launches",
    "generation": "the steps that generate tokens",
    "no_backward": "the lack of a backward pass",
}
_PLATFORMS = {
    Platform.LINUX: Trait(value="Linux", evidence="the trace has no sign of Windows"),
    Platform.WSL: Trait(value="WSL", evidence="the capture's record of its system"),
    Platform.WINDOWS: Trait(value="Windows", evidence="the capture's record of its system"),
}


class DescriptionNeeds(Protocol):
    window: Window
    timeline: Timeline
    capture: CaptureInfo
    job: Job
    kernels: Kernels
    kernel_names: list[str]
    operators: Operators
    breakdown: Breakdown | None


class _Names:
    """Those of the trace's kernels and ranges."""

    def __init__(self, kernel_names: Iterable[str], timeline: Timeline) -> None:
        self.kernels = pl.Series("name", list(kernel_names), pl.String).to_frame()
        self.labels = pl.Series("name", frames.names_in_use(timeline.host.ranges["label"]), pl.String).to_frame()
        self.threads = timeline.host.thread_names.filter(pl.col("thread").is_in(list(timeline.threads.group_leaders)))

    def showing(self, pattern: str) -> str | None:
        """The first that matches, in words."""
        if (found := catalogue.named(self.kernels, "name", pattern)).height:
            return f"the kernel {names.kernel(found['name'][0])}"
        found = catalogue.named(self.labels, "name", pattern)
        return f"the range \u201c{names.range(found['name'][0])}\u201d" if found.height else None

    def of_threads(self, patterns: dict[str, str]) -> Trait | None:
        """For a capture whose kernels do not tell, as when graphs are traced whole."""
        found = (own for own, pattern in patterns.items() if catalogue.named(self.threads, "name", pattern).height)
        return next((Trait(value=own, evidence="the name of a thread that launches") for own in found), None)

    def first_of(self, patterns: dict[str, str]) -> Trait | None:
        found = ((value, self.showing(pattern)) for value, pattern in patterns.items())
        return next((Trait(value=value, evidence=evidence) for value, evidence in found if evidence), None)


def _framework(seen: _Names, capture: CaptureInfo) -> Framework:
    profiled = Trait(value="PyTorch", evidence="its profiler made the trace")
    named = seen.first_of(catalogue.FRAMEWORK_NAMES) or seen.of_threads(catalogue.FRAMEWORK_THREADS)
    trait = profiled if capture.profiler == Profiler.PYTORCH else named
    name = trait.value if trait else PLAIN_CUDA
    on_windows = name == "PyTorch" and capture.platform == Platform.WINDOWS
    return Framework(
        trait,
        engine_trait=seen.first_of(catalogue.ENGINE_NAMES) or seen.of_threads(catalogue.ENGINE_THREADS),
        lacks_triton=on_windows and not seen.showing(catalogue.TRITON_KERNEL),
        optimizers=frozenset(seen.labels["name"].str.extract(catalogue.OPTIMIZER_RANGE).drop_nulls()),
    )


def _mode(run: DescriptionNeeds, groups: list[KernelGroup], framework: Framework) -> Trait | None:
    evidence = run.breakdown.evidence if run.breakdown else {}
    if run.job.inference or run.job.recompute:
        flag = "--inference" if run.job.inference else "--recompute"
        return Trait(value="inference" if run.job.inference else "training", evidence=f"you gave {flag}")
    # HPC codes have backward substitutions and gradients too, so one name is enough only in a model.
    is_model = framework.runs_models or any(group.family in families.MATRIX_FAMILIES for group in groups)
    if is_model and (kernel := next((own.name for own in groups if catalogue.TRAINING_KERNEL.search(own.name)), None)):
        return Trait(value="training", evidence=f"the kernel {names.kernel(kernel)}")
    if is_model and Pass.BACKWARD in evidence:
        return Trait(value="training", evidence="a backward pass")
    if evidence.keys() & {Pass.PREFILL, Pass.DECODE}:
        return Trait(value="inference", evidence="it generates tokens")
    if "no_backward" in evidence.get(Pass.FORWARD, ()):
        if catalogue.named(run.timeline.host.ranges, "label", catalogue.KEEPS_GRAPH_RANGE).height:
            return None  # it may be the forward pass of training
        return Trait(value="inference", evidence="a model runs, with no backward pass or optimizer")
    return framework.engine_trait and Trait(value="inference", evidence=f"{framework.engine} runs nothing else")


def _precision(run: DescriptionNeeds, groups: list[KernelGroup]) -> Trait | None:
    if run.job.precision:
        return Trait(value=run.job.precision, evidence="you gave --precision")
    # Beside matrix kernels, pointwise ones often stay in FP32. And their bytes are pixels or masks, not numbers.
    matrix = [own for own in groups if own.family in (*families.MATRIX_FAMILIES, families.Family.GRAPH)]
    counted_ns = sum(own.total_ns for own in run.operators.groups if own.flops and own.family in MATRIX_OPERATORS)
    if (typed := run.operators.precision_by_flops) and counted_ns >= MAJORITY_SHARE * sum(
        own.total_ns for own in matrix if group_precision(own)
    ):
        return Trait(
            value=typed, evidence="the operators with most matrix FLOPs, by their types or their kernels' names"
        )
    telling = matrix or [own for own in groups if group_precision(own) != "int8"]
    times_ns = sums((group_precision(own) or "", run.kernels.weight_ns(own)) for own in telling)
    if not (named := heaviest(item for item in times_ns.items() if item[0] in PRECISIONS)):
        return None
    if not matrix and times_ns[named] <= MAJORITY_SHARE * sum(times_ns.values()):
        return None
    hidden_ns = sum(own.total_ns for own in telling if own.family == families.Family.GRAPH)
    share = units.percent(times_ns[named] / (sum(times_ns.values()) - hidden_ns))
    return Trait(
        value=named,
        evidence=f"the names of the kernels that take {share} of the {'matrix' if matrix else 'compute'} kernels' time"
        + " outside graphs" * bool(hidden_ns)
        + "; FP32 data on tensor cores counts as TF32" * (named == "tf32"),
    )


def _passes(breakdown: Breakdown | None) -> Trait | None:
    if not breakdown or not breakdown.evidence:
        return None
    kinds = set().union(*breakdown.evidence.values())
    evidence = ", ".join(words for kind, words in _PASS_EVIDENCE.items() if kind in kinds)
    return Trait(value=", ".join(own.name.lower() for own in sorted(breakdown.evidence)), evidence=evidence)


def _optimizer(groups: list[KernelGroup], framework: Framework) -> Trait | None:
    if framework.optimizers:
        value = " and ".join(names.private(name, "a named") for name in sorted(framework.optimizers))
        return Trait(value=value, evidence="PyTorch's ranges around its step")
    updates = [own.name for own in groups if own.family == families.Family.OPTIMIZER]
    found = (
        (value, name)
        for value, pattern in catalogue.OPTIMIZER_NAMES.items()
        for name in updates
        if re.search(pattern, name)
    )
    return next((Trait(value=value, evidence=f"the kernel {names.kernel(name)}") for value, name in found), None)


def _usual(weights: dict[int, int]) -> int | None:
    size = heaviest(weights.items())
    return size if size and weights[size] >= MIN_BATCH_SHARE * sum(weights.values()) else None


def _batch(run: DescriptionNeeds) -> Trait | None:
    if (gpu := run.window.generator) and gpu.tokens and gpu.tokens.is_marked:
        counted = gpu.tokens.of("decode")["decode_requests"].drop_nulls()
        size = _usual(dict(counted.value_counts().iter_rows()))
        evidence = "the engine's ranges around its decode steps"
        return Trait(value=names.private(str(size), "withheld"), evidence=evidence) if size else None
    for pattern in catalogue.BATCH_OPERATORS.values():
        shaped = [(own, own.shapes[0]) for own in run.operators.groups if own.shapes and re.search(pattern, own.name)]
        if size := _usual(sums((shape[0], own.total_ns) for own, shape in shaped if len(shape) >= MIN_DIMENSIONS)):
            evidence = f"the first dimension of the input to {names.range(shaped[0][0].name)}"
            return Trait(value=names.private(str(size), "withheld"), evidence=evidence)
    return None


def describe(run: DescriptionNeeds) -> Program:
    groups = [group for group in run.kernels.by_time if run.kernels.weight_ns(group)]
    framework = _framework(_Names(run.kernel_names, run.timeline), run.capture)
    mode = _mode(run, groups, framework)
    return Program(
        framework=framework,
        mode=mode,
        precision=_precision(run, groups),
        passes=_passes(run.breakdown),
        optimizer=_optimizer(groups, framework) if mode and mode.value == "training" else None,
        batch=_batch(run),
        platform=_PLATFORMS[run.capture.platform],
    )
