"""Step times, their ledgers, and why that level of the loop tree is the step."""

import numpy as np

from nsys_diagnose import catalogue
from nsys_diagnose.core import frames, units
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.findings import names
from nsys_diagnose.model.detail import StepLedgers
from nsys_diagnose.model.program import LoopLevel, LoopTree
from nsys_diagnose.model.result import StepGroup, Steps
from nsys_diagnose.model.trace import HOST_COPY_KINDS, OpKind
from nsys_diagnose.program.repeats import MIN_REPEATS
from nsys_diagnose.program.slow_steps import find_slow_steps, slowest_step
from nsys_diagnose.program.tree import Branch
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.steps.slow import StepNeeds, drift, explained

MAX_GROUPS = 400  # bars that a chart can show; longer runs are summed in equal groups
UNLIKE_RATIO = 1.05  # of two steps' launches; with less, one figure describes both
SURE_CONFIDENCE = 0.8  # with less, the other reading is given too
# What can be said of the step when this evidence sets it above the level around it, and above the level inside it.
_AGAINST_OUTER = {
    "named_step": "each has a range that is called a step",
    "optimizer_inside": "a longer step would hold several updates",
    "sync_inside": "each has a copy or a sync",
    "whole_model": "each has a whole model or a CUDA graph",
    "output_outside": "the large downloads come only once in many",
}
_LAYERS = "each repeats a block of launches, as a model does its layers"
_AGAINST_INNER = {
    "named_step": "the ranges' names put the step here, and not at the repeats inside it",
    "optimizer_outside": "the optimizer runs once in each",
    "sync_outside": "each has a copy or a sync",
    "input_outside": "each uploads its input",
    "layer": _LAYERS,
    "head": _LAYERS,
}


def _series(steps: StepLedgers) -> tuple[StepGroup, ...]:
    count = len(steps.start_ns)
    firsts = np.arange(0, count, -(-count // MAX_GROUPS))
    sums_ns = {
        cause.value: np.add.reduceat(time_ns, firsts) for cause, time_ns in steps.times_ns.items() if time_ns.any()
    }
    return tuple(
        StepGroup(
            first=steps.first + int(step),
            count=int(size),
            start_ns=int(steps.start_ns[step]),
            ledger_ns={cause: int(time_ns[row]) for cause, time_ns in sums_ns.items()},
        )
        for row, (step, size) in enumerate(zip(firsts, np.diff(firsts, append=count), strict=True))
    )


def _reasons(branch: Branch, step: int) -> list[str]:
    level, inner = branch.levels[step], branch.levels[step + 1 : step + 2]
    found = [(odds, _AGAINST_OUTER[name]) for name, odds in level.odds.items() if name in _AGAINST_OUTER]
    if not level.repeat.named_step:
        found += [
            (-odds, _AGAINST_INNER[name]) for own in inner for name, odds in own.odds.items() if name in _AGAINST_INNER
        ]
    return list(dict.fromkeys(words for odds, words in sorted(found, reverse=True) if odds >= 1))[:2]


def _tree(branch: Branch, lengths: Ints, has_copies: bool, is_shared: bool, holds_layers: bool) -> LoopTree:
    step, other = branch.ranking[:2]
    counts = np.cumprod([float(level.count) for level in branch.levels])
    levels = [
        LoopLevel(
            range=level.repeat.label and names.range(level.repeat.label),
            launches=level.repeat.length,
            per_step=float(f"{count / counts[step]:.6g}"),
        )
        for level, count in zip(branch.levels, counts, strict=True)
    ]

    def in_words(level: LoopLevel) -> str:
        launches = units.count(level.launches, "launch", "launches")
        if round(level.per_step) == 1 == round(1 / level.per_step):
            return f"a run of {launches}"
        if level.per_step < 1:
            return f"a group of {round(1 / level.per_step):,} steps"
        return f"a run of {launches} that repeats {round(level.per_step):,} times in it"

    summary = f"A typical step is {units.count(levels[step].launches, 'launch', 'launches')}"
    summary += " of kernels or of copies to or from the host" * has_copies
    summary += " in the process that uses this GPU most" * is_shared
    if len(lengths) and lengths.max() > UNLIKE_RATIO * lengths.min():
        summary += f", and uninterrupted steps have from {lengths.min():,} to {lengths.max():,}"
    summary += f". The evidence for such steps: {'; '.join(reasons)}." if (reasons := _reasons(branch, step)) else "."
    if branch.confidence < SURE_CONFIDENCE:
        reading = f"the step is {in_words(levels[other])}" if other else "these are the layers of a single pass"
        summary += f" It is nearly as likely that {reading}."
    if holds_layers:
        summary += " But ranges name another layer in each step, so these are probably the layers of a longer one."
    return LoopTree(levels=tuple(levels[1:]), confidence=round(branch.confidence, 3), summary=summary)


def _holds_layers(run: StepNeeds, gpu: GpuWindow) -> bool:
    """A capture can be shorter than one pass. A real step would name every layer again."""
    ranges = catalogue.named(run.timeline.host.ranges, "label", catalogue.NUMBERED_LAYER_RANGE)
    counts = frames.counts(frames.filtered(ranges, gpu.parts.hold_start), "thread", "name")
    return counts.height >= MIN_REPEATS and 2 * int(column(counts, "len").max()) < gpu.step_count


def step_table(run: StepNeeds) -> Steps | None:
    gpu, steps = run.window.leader, run.step_ledgers
    if steps is None or gpu is None or gpu.loop is None:
        return None
    marker = names.range(gpu.loop.label) if gpu.loop.label else names.kernel(gpu.loop.kernel)
    slow = [explained(run, gpu, steps, group) for group in find_slow_steps(steps)]
    slowest = slowest_step(steps)
    has_copies = gpu.ops_of(*HOST_COPY_KINDS, OpKind.DEVICE_COPY, OpKind.MEMSET).height > 0
    is_shared = len(gpu.timeline.pids) > 1
    lengths = (gpu.loop.ends - gpu.loop.firsts)[gpu.loop.warm_up_count : -1]
    return Steps(
        count=len(steps.duration_ns),
        mean_ns=round(float(steps.duration_ns.mean())),
        median_ns=round(float(np.median(steps.duration_ns))),
        min_ns=int(steps.duration_ns.min()),
        max_ns=int(steps.duration_ns.max()),
        source="nvtx" if gpu.loop.label else "kernels",
        marker=marker,
        device=gpu.device.key,
        series=_series(steps),
        slow=tuple(sorted(slow, key=lambda slow_steps: -slow_steps.excess_ns)),
        slowest=slowest and explained(run, gpu, steps, slowest),
        drift=drift(gpu, steps),
        tree=_tree(gpu.loop.branch, lengths, has_copies, is_shared, _holds_layers(run, gpu))
        if gpu.loop.branch
        else None,
    )
