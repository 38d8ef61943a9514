"""Whether a step holds the same amount of work in two runs.

A real fix changes bytes, launches or kernels, so no one of them decides: independent measures must agree on a ratio.
Every ratio here is the later run's figure for a step over the earlier run's. With no steps, the window is the step.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from nsys_diagnose.catalogue.kernel_names import function_name
from nsys_diagnose.comparison.alignment import (
    AGREEMENT,
    MAX_LAUNCH_RATIO,
    TRIMMED_STEPS,
    agree,
    level_ratio,
    loops_keep_pace,
    same_step_count,
    step_count,
)
from nsys_diagnose.comparison.items import steps_are_tokens
from nsys_diagnose.comparison.pairing import Pair, has_opaque_graphs, is_redacted, shared_kernels, time_shares
from nsys_diagnose.core.mappings import sums
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.comparison import Measure, Work
from nsys_diagnose.model.operators import TYPE_BYTES
from nsys_diagnose.model.result import DiagnosisFields, Direction

MIN_RATIO = AGREEMENT**2  # a smaller one could agree both with a measure and with no change
MAJORITY_SHARE = 0.5  # of the kernel time, or of the ranges
MIN_SCALED_SHARE = 0.9  # of the kernels and of their time, for one step to be a multiple of the other
MAX_TRIED = 50  # ratios, the heaviest first; keeps runs with thousands of kernels quick
SEVERAL_KERNELS = 3  # tuning may change the grids of one or two kernels alike, but hardly of more
MIN_INPUT_BYTES = 1024  # a step; less is scalars and arguments, which say nothing of the amount of data
MIN_TELLING_COPIES = 4  # any two programs may upload two arrays and download one
MIN_TELLING_SHARE = 0.1  # of the kernel time; a helper kernel's grid says nothing of a step's work

_UPLOADED = "bytes uploaded"
_BYTES: dict[Direction, str] = {"h2d": _UPLOADED, "d2h": "bytes downloaded"}
_RANGES, _STEPS = "ranges", "share of the run's steps"


class _KernelRatio(NamedTuple):
    launches: float
    work: float
    """The ratio of the threads launched or, where a result does not have them, of the launches."""
    time: float
    pair: Pair

    @property
    def time_ns(self) -> int:
        return self.pair.before.time_ns + self.pair.after.time_ns


def copied_bytes(run: DiagnosisFields, direction: Direction) -> float:
    """The bytes of a step, over all GPUs."""
    return sum(copies.size_bytes for copies in run.transfers if copies.direction == direction) / step_count(run)


def _differs(ratio: float) -> bool:
    return max(ratio, 1 / ratio) > MIN_RATIO


def _follows(value: float, ratio: float) -> bool:
    """Whether `value` is nearer to `ratio` than to no change."""
    return abs(math.log(value / ratio)) < abs(math.log(value))


def _commonest(weighted: Iterable[tuple[float, float]]) -> tuple[float, float]:
    """The ratio that most weight agrees with, and that weight's share."""
    listed = sorted(weighted, key=lambda item: -item[1])
    support = {ratio: sum(weight for other, weight in listed if agree(ratio, other)) for ratio, _ in listed[:MAX_TRIED]}
    best = max(support, key=support.__getitem__, default=1.0)
    return best, support[best] / sum(weight for _, weight in listed) if support else 0.0


def _rounded(ratio: float) -> float:
    """Chunks and iterations come in whole numbers, so a measure that is nearly one is off by the window's edges."""
    times = max(ratio, 1 / ratio)
    whole = round(times) if abs(times / round(times) - 1) < (AGREEMENT - 1) / 2 else times
    return round(whole if ratio > 1 else 1 / whole, 9)


class _Evidence:
    def __init__(self, before: DiagnosisFields, after: DiagnosisFields) -> None:
        self.before, self.after = before, after
        self.per_step = step_count(before) / step_count(after)
        self.kernels = [self._kernel_ratio(pair) for pair in shared_kernels(before, after)]
        self.has_grids = all(kernel.pair.before.threads and kernel.pair.after.threads for kernel in self.kernels)
        self.measures: dict[str, float] = {}
        for direction, label in _BYTES.items():
            first, second = copied_bytes(before, direction), copied_bytes(after, direction)
            if min(first, second) >= MIN_INPUT_BYTES:
                self.measures[label] = second / first
        counts = {nvtx.name: nvtx.count for nvtx in before.nvtx_ranges if nvtx.count > 1}
        ratio, share = _commonest(
            (nvtx.count / counts[nvtx.name] * self.per_step, 1)
            for nvtx in after.nvtx_ranges
            if nvtx.count > 1 and nvtx.name in counts and not is_redacted(before, after)
        )
        if share > MAJORITY_SHARE:
            self.measures[_RANGES] = ratio

    def _kernel_ratio(self, pair: Pair) -> _KernelRatio:
        first, second = pair.before, pair.after
        launches = second.launches / first.launches * self.per_step
        work = second.threads / first.threads * self.per_step if first.threads and second.threads else launches
        return _KernelRatio(launches, work, second.time_ns / first.time_ns * self.per_step, pair)

    def shares(self, kernels: list[_KernelRatio]) -> tuple[float, float]:
        return time_shares([kernel.pair for kernel in kernels], self.before, self.after)

    def time_ratio(self, kernels: list[_KernelRatio]) -> float:
        first_ns = sum(kernel.pair.before.time_ns for kernel in kernels)
        return sum(kernel.pair.after.time_ns for kernel in kernels) / first_ns * self.per_step if kernels else 1.0

    def support(self, ratio: float) -> list[Measure]:
        """The measures, apart from the kernels, that agree with `ratio`."""
        agreeing = [Measure(name=name, ratio=value) for name, value in self.measures.items() if agree(value, ratio)]
        first, second = step_count(self.before), step_count(self.after)
        low, high = first / (second + TRIMMED_STEPS) / AGREEMENT, (first + TRIMMED_STEPS) / second * AGREEMENT
        # The same job, cut into other steps, has fewer of them by as much as each is larger.
        is_sampled = self.before.sampling or self.after.sampling
        if not is_sampled and low <= ratio <= high and _follows(self.per_step, ratio):
            agreeing.append(Measure(name=_STEPS, ratio=self.per_step))
        return agreeing

    def is_same(self, measure: str) -> bool:
        return measure in self.measures and agree(self.measures[measure], 1)


def _work(status: Literal["matched", "different", "doubtful"], ratio: float, measures: list[Measure]) -> Work:
    rounded = tuple(Measure(name=measure.name, ratio=float(f"{measure.ratio:.4g}")) for measure in measures)
    return Work(status=status, ratio=_rounded(ratio), measures=rounded)


def _by_repeats(evidence: _Evidence) -> Work | None:
    """The main kernels run more or fewer times in a step, each launch as before."""
    kernels = evidence.kernels
    ratio, _ = _commonest((kernel.launches, kernel.time_ns) for kernel in kernels)
    alike = [kernel for kernel in kernels if agree(kernel.launches, ratio) and agree(kernel.work, ratio)]
    is_most = min(evidence.shares(alike)) > MAJORITY_SHARE
    if not (_differs(ratio) and is_most and _follows(evidence.time_ratio(alike), ratio)):
        return None
    support = evidence.support(ratio)
    measures = [Measure(name="launches of the same kernels", ratio=ratio), *support]
    if evidence.is_same(_UPLOADED) or evidence.is_same(_RANGES):
        # The same input with more or fewer launches is a change in the program, which is what we are to measure.
        return _work("different" if support else "doubtful", ratio, measures)
    return _work("matched" if support else "different", ratio, measures)


def _by_grids(evidence: _Evidence) -> Work | None:
    """The same kernels have larger grids and take longer, or the reverse."""
    kernels = evidence.kernels
    scaled = [
        kernel
        for kernel in kernels
        if _differs(kernel.work) and _differs(kernel.work / kernel.launches) and (kernel.time > 1) == (kernel.work > 1)
    ]
    if not scaled:
        return None
    ratio, _ = _commonest((kernel.work, 1) for kernel in scaled)
    # Libraries choose other tiles for another size, so the bytes give the ratio better where a kernel bears them out.
    for label in _BYTES.values():
        if any(agree(kernel.work, evidence.measures.get(label, 1)) for kernel in scaled):
            ratio = evidence.measures[label]
            break
    alike = [kernel for kernel in scaled if agree(kernel.work, ratio)]
    same_way = [kernel for kernel in scaled if (kernel.work > 1) == (ratio > 1)]
    support = evidence.support(ratio)
    is_most = max(evidence.shares(same_way)) > max(MAJORITY_SHARE * max(evidence.shares(kernels)), MIN_TELLING_SHARE)
    if not is_most and not (support and len(alike) >= SEVERAL_KERNELS):
        return None
    measures = [Measure(name="threads launched by the same kernels", ratio=ratio), *support]
    if evidence.is_same(_UPLOADED) or not (support or len(alike) >= SEVERAL_KERNELS):
        return _work("doubtful", ratio, measures)
    # If part of a step did not scale, as an optimizer does not, one step is no multiple of the other.
    is_multiple = len(alike) >= MIN_SCALED_SHARE * len(kernels) and min(evidence.shares(alike)) >= MIN_SCALED_SHARE
    return _work("matched" if support and is_multiple else "different", ratio, measures)


def _by_other_measures(evidence: _Evidence) -> Work | None:
    """Bytes and ranges decide for kernels that were replaced, that a graph hides, or whose grid never changes."""
    comparable = min(evidence.shares(evidence.kernels)) > MAJORITY_SHARE
    time_ratio = evidence.time_ratio(evidence.kernels)
    for name, ratio in evidence.measures.items():
        if not _differs(ratio) or (comparable and not _follows(time_ratio, ratio)):
            continue
        support = evidence.support(ratio)
        # Uploads and downloads count as one measure, since a narrower type shrinks both.
        if len({"bytes" if measure.name in _BYTES.values() else measure.name for measure in support}) > 1:
            return _work("different" if evidence.is_same(_UPLOADED) else "matched", ratio, support)
        if comparable and name == _UPLOADED:
            measures = [*support, Measure(name="time in the same kernels", ratio=time_ratio)]
            return _work("doubtful" if evidence.has_grids else "different", ratio, measures)
    return None


def _by_compute_time(evidence: _Evidence) -> Work | None:
    """The last resort, where most kernels have no partner."""
    runs = (evidence.before, evidence.after)
    first_ns, second_ns = (run.ledger_ns[Cause.COMPUTE] for run in runs)
    if not (first_ns and second_ns) or min(evidence.shares(evidence.kernels)) > MAJORITY_SHARE:
        return None
    compute = Measure(name="compute time", ratio=second_ns / first_ns * evidence.per_step)
    uploads = evidence.measures.get(_UPLOADED, 1)
    if _differs(uploads) and _follows(compute.ratio, uploads):
        # A narrower type shrinks both, but no fix uploads more and computes for longer.
        return _work("different" if uploads > 1 else "doubtful", uploads, [*evidence.support(uploads), compute])
    # A graph changes the gaps between kernels, and hardly their time.
    if any(map(has_opaque_graphs, runs)) and _differs(compute.ratio):
        support = evidence.support(compute.ratio)
        if support and not any(map(evidence.is_same, evidence.measures)):
            return _work("matched", support[0].ratio, [*support, compute])
    return None


def _by_levels(evidence: _Evidence) -> Work | None:
    """One run's step is another level of the same loop tree, as where a sync in each iteration has gone."""
    ratio = level_ratio(evidence.before, evidence.after)
    if ratio is None or not _differs(ratio):
        return None
    measures = [Measure(name="iterations of the same level of the loop", ratio=ratio), *evidence.support(ratio)]
    is_against = any(agree(value, 1) for value in evidence.measures.values())
    return _work("doubtful" if is_against else "matched", ratio, measures)


def keeps_a_measure(before: DiagnosisFields, after: DiagnosisFields) -> bool:
    """Whether a step copies as many bytes, or opens as many ranges, in both runs."""
    evidence = _Evidence(before, after)
    return any(map(evidence.is_same, evidence.measures))


def shows_nothing_alike(before: DiagnosisFields, after: DiagnosisFields) -> bool:
    """Whether the two runs' steps are built so differently that nothing says that they do the same work."""
    if not (before.steps and after.steps) or is_redacted(before, after) or any(map(has_opaque_graphs, (before, after))):
        return False
    evidence = _Evidence(before, after)
    first, second = (sum(kernel.count for kernel in run.kernels) / step_count(run) for run in (before, after))
    return not (
        max(first, second) <= MAX_LAUNCH_RATIO * min(first, second)
        or max(evidence.shares(evidence.kernels)) > MAJORITY_SHARE
        or keeps_a_measure(before, after)
        or same_step_count(before, after)
        or (before.steps.source == "nvtx" and before.steps.marker == after.steps.marker)
    )


def weigh_work(before: DiagnosisFields, after: DiagnosisFields) -> Work:
    """The ratio of the work in a step, for two runs that both have steps, or of which neither has."""
    evidence = _Evidence(before, after)
    readers = [_by_repeats, _by_grids, _by_other_measures, _by_levels, _by_compute_time]
    if not loops_keep_pace(before, after):  # totals over the window would count the other loops' work
        readers = [_by_grids, _by_levels]
    readings = [] if steps_are_tokens(before, after) else [work for read in readers if (work := read(evidence))]
    if not readings:
        return Work(status="same", ratio=1.0, measures=())
    work = next((reading for reading in readings if reading.status != "doubtful"), readings[0])
    if work.status == "matched" and before.steps is None:  # a whole run holds set-up, which does not scale
        return Work(status="different", ratio=work.ratio, measures=work.measures)
    return work


def does_the_whole_loop(looping: DiagnosisFields, single: DiagnosisFields) -> bool:
    """Whether a run with no steps does as much as all the steps of the other: the loop was batched or fused away."""
    steps = step_count(looping)
    evidence = _Evidence(looping, single)
    ratios = [ratio for name, ratio in evidence.measures.items() if name != _RANGES]
    if min(evidence.shares(evidence.kernels)) > MAJORITY_SHARE:
        ratios = [_commonest((kernel.work, kernel.time_ns) for kernel in evidence.kernels)[0]]
    return any(steps / AGREEMENT <= ratio <= (steps + TRIMMED_STEPS) * AGREEMENT for ratio in ratios)


def _copy_alike(before: DiagnosisFields, after: DiagnosisFields) -> bool:
    """Whether both make as many uploads and downloads, of the same bytes or, in another precision, of fewer."""
    first, second = (
        sums((own.direction, own.count) for own in run.transfers if own.direction) for run in (before, after)
    )
    if first != second or len(first) < len(_BYTES) or sum(first.values()) < MIN_TELLING_COPIES:
        return False
    precisions = [run.program and run.program.precision for run in (before, after)]
    widths = [TYPE_BYTES[own.value] for own in precisions if own]
    low, high = sorted((1, widths[1] / widths[0])) if len(widths) == len(precisions) else (1, 1)
    ratios = (copied_bytes(after, way) / max(copied_bytes(before, way), 1) for way in _BYTES)
    return all(low / AGREEMENT <= ratio <= high * AGREEMENT for ratio in ratios)


def have_work_in_common(before: DiagnosisFields, after: DiagnosisFields) -> bool:
    """Whether anything says that two runs with no steps are of one job."""
    evidence, runs = _Evidence(before, after), (before, after)
    first, second = ({function_name(kernel.name) for kernel in run.kernels} for run in runs)
    return (
        len({sum(device.kernel_count for device in run.devices) for run in runs}) == 1
        or bool(evidence.kernels or (first & second and not is_redacted(*runs)))
        or keeps_a_measure(before, after)
        or _copy_alike(before, after)
    )
