"""Candidate periods of a kernel sequence, and which of them is the program's step."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nsys_diagnose.analysis.structure.sequence import MIN_SIMILARITY, LaunchSequence, similarity
from nsys_diagnose.core.arrays import Ints, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.model import catalogue

MIN_REPEATS = 3  # the first is warm-up, and a step is timed from its start to the next one's
LENGTH_TOLERANCE = 0.1  # libraries pick kernels by shape, so equal steps differ a little in their launches
MIN_COVERAGE = 0.3  # of the launches, in steps of equal length; less is some side activity, not the main loop
MIN_UNFED_COVERAGE = 0.7  # with no upload or wait in each period, less is the layers of a forward or backward pass
RIVAL_COVERAGE = 0.75  # a period that covers this much of what the best one covers describes the same loop
SAMPLE_KERNELS = 200_000  # enough for three of the longest real steps; the period is chosen on this many
COMPARED_PAIRS = 5  # of neighbouring periods, to tell whole steps from halves of equal length


@dataclass(frozen=True)
class Period:
    marker: str
    positions: Ints
    """Rows of the sequence at which steps open."""
    length: int
    """Kernels in a usual step."""
    coverage: float


def usual_length(positions: Ints) -> int:
    lengths = np.sort(np.diff(positions))
    return int(lengths[len(lengths) // 2])


def _even_period(sequence: LaunchSequence, marker: str, positions: Ints) -> Period | None:
    if len(positions) < MIN_REPEATS:
        return None
    lengths, usual = np.diff(positions), usual_length(positions)
    even = np.flatnonzero(np.abs(lengths - usual) <= LENGTH_TOLERANCE * usual)
    if len(even) < MIN_REPEATS - 1:
        return None
    codes = sequence.codes
    compared = np.unique(np.linspace(0, len(even) - 2, COMPARED_PAIRS).astype(np.int64))
    alike = [
        similarity(codes[positions[a] : positions[a + 1]], codes[positions[b] : positions[b + 1]])
        for a, b in zip(even[compared], even[compared + 1], strict=True)
    ]
    if sorted(alike)[len(alike) // 2] < MIN_SIMILARITY:
        return None
    return Period(marker, positions, usual, (int(lengths[even].sum()) + usual) / len(sequence))


def host_hands_over(sequence: LaunchSequence, period: Period) -> bool:
    """Whether the host feeds or awaits the GPU in nearly every period, as it does in a step and not in a layer."""
    turns = np.diff(np.searchsorted(sequence.handover_ns, sequence.launch_ns[period.positions]))
    return bool((turns > 0).mean() >= 1 - LENGTH_TOLERANCE)


def _choose(sequence: LaunchSequence, periods: list[Period]) -> Period | None:
    """Loops nest: layers in micro-batches, in steps, in epochs. Pick the level that people call a step."""
    best = max((period.coverage for period in periods), default=0.0)
    if best < MIN_COVERAGE:
        return None
    rivals = [period for period in periods if period.coverage >= RIVAL_COVERAGE * best]
    fed = [period for period in rivals if host_hands_over(sequence, period)]
    length = min(period.length for period in fed) if fed else max(period.length for period in rivals)
    # With gradient accumulation, the step is the optimizer's period rather than the batch's.
    updates = [period.length for period in rivals if catalogue.OPTIMIZER.search(period.marker)]
    length = max(length, min(updates, default=0))
    level = [period for period in rivals if abs(period.length - length) <= LENGTH_TOLERANCE * length]
    best = max(period.coverage for period in level)
    level = [period for period in level if period.coverage >= best * (1 - LENGTH_TOLERANCE / 2)]
    return min(level, key=lambda period: (period.positions[0], period.marker))


def openings(sequence: LaunchSequence, ranges: pl.DataFrame) -> Ints:
    """The first kernel launched after each range begins. Nested ranges of one name count once."""
    positions = np.searchsorted(sequence.launch_ns, Spans.cover(ranges).start_ns)
    return np.unique(positions[positions < len(sequence)])


def nvtx_period(sequence: LaunchSequence, ranges: pl.DataFrame) -> Period | None:
    ranges = ranges.drop("name", "thread")
    ranges = ranges.filter(pl.col("end_ns") >= sequence.launch_ns[0], pl.col("start_ns") <= sequence.launch_ns[-1])
    labels = ranges.group_by("label").agg(pl.len(), pl.col("library").all()).filter(pl.col("len") >= MIN_REPEATS)
    is_step = catalogue.matches("label", catalogue.STEP_RANGE)
    labels = labels.filter(~catalogue.matches("label", catalogue.NOT_STEP_RANGE), ~pl.col("library") | is_step)
    is_part = catalogue.matches("label", catalogue.STEP_PART_RANGE)
    named = set(labels.filter(is_step, ~is_part)["label"])
    periods, named_periods = [], []
    for (label,), same_name in ranges.filter(pl.col("label").is_in(labels["label"].implode())).group_by("label"):
        positions = openings(sequence, same_name)
        if period := _even_period(sequence, label, positions):
            periods.append(period)
        if label in named and len(positions) >= MIN_REPEATS:
            # The author calls it a step, so it is one even if its length varies.
            usual = usual_length(positions)
            coverage = (int(positions[-1] - positions[0]) + usual) / len(sequence)
            named_periods.append(Period(label, positions, usual, coverage))
    return _choose(sequence, named_periods) or _choose(sequence, periods)


def _anchor_periods(sequence: LaunchSequence, tokens: Ints) -> dict[int, Period]:
    """The periods of tokens that recur at even distances, by token."""
    periods = {}
    for token, positions in groups(tokens):
        if len(positions) < MIN_REPEATS:
            continue
        lengths, usual = np.diff(positions), usual_length(positions)
        even = lengths[np.abs(lengths - usual) <= LENGTH_TOLERANCE * usual].sum() + usual
        if even >= MIN_COVERAGE * RIVAL_COVERAGE * len(tokens) and (
            period := _even_period(sequence, sequence.kernels["name"][int(positions[0])], positions)
        ):
            periods[token] = period
    return periods


def _tokens(sequence: LaunchSequence, paired: bool) -> Ints:
    """A kernel that runs many times in a step can still be unique when paired with the kernel before it."""
    codes = sequence.codes
    return (np.append(0, codes[:-1].astype(np.int64) + 1) << 32) + codes if paired else codes


def kernel_period(sequence: LaunchSequence) -> tuple[Period, Ints] | None:
    """The period of the kernels alone, and every position of its opening kernel, in steps of any kind."""
    first = max(0, (len(sequence) - SAMPLE_KERNELS) // 2)
    sample = sequence.between(first, first + SAMPLE_KERNELS)
    anchors = [
        (paired, token, period)
        for paired in (False, True)
        for token, period in _anchor_periods(sample, _tokens(sample, paired)).items()
    ]
    chosen = _choose(sample, [period for _, _, period in anchors])
    for paired, token, period in anchors:
        if period is chosen and (period.coverage >= MIN_UNFED_COVERAGE or host_hands_over(sample, period)):
            cuts = np.flatnonzero(_tokens(sequence, paired) == token)
            positions = _usual_steps(sequence, cuts, period.length)
            if len(positions) > 1 and usual_length(np.searchsorted(cuts, positions)) > 1:
                # The kernel recurs within every step, so its other positions open nothing.
                return replace(period, positions=positions, length=usual_length(positions)), positions
            return replace(period, positions=positions), cuts
    return None


def _usual_steps(sequence: LaunchSequence, positions: Ints, length: int) -> Ints:
    """The kernel that opens a training step opens a validation batch too: keep the steps of the usual kind."""
    lasts = np.minimum(positions + length, np.append(positions[1:], len(sequence)))
    _, firsts, kinds, counts = np.unique(
        sequence.fingerprints(positions, lasts), return_index=True, return_inverse=True, return_counts=True
    )
    codes = sequence.codes
    runs = [codes[positions[row] : lasts[row]] for row in firsts]
    usual = runs[int(np.argmax(counts * (lasts - positions)[firsts]))]
    kept = np.array([similarity(run, usual) >= MIN_SIMILARITY for run in runs])[kinds]
    last_run = codes[positions[-1] : lasts[-1]]  # the capture may have cut it short
    kept[-1] |= (len(kept) > 1 and kept[-2]) and similarity(last_run, usual[: len(last_run)]) >= MIN_SIMILARITY
    like: Ints = positions[kept]
    return like
