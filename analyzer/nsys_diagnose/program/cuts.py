"""Where a run of like steps is cut: after its warm-up, at what happens once, and where its work changes."""

import numpy as np

from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.program.repeats import (
    MAX_CHANCE_ITERATIONS,
    MAX_MISMATCH,
    MAX_TRIES,
    MIN_REPEATS,
    Repeat,
)
from nsys_diagnose.program.sequence import LaunchSequence, Role, fingerprints, similarity

PAUSE_STEPS = 10  # a gap as long as this many steps is no slow step: the program was doing something else
MIN_SHARE = 0.02  # of a run or a loop; anything smaller changes no verdict, and only lengthens a table
MIN_PART_SHARE = 0.25  # of an amount; anything smaller leaves the rest as the main part
MAX_LIKE_STEP_RATIO = 1.2  # like launches whose steps differ by more are another experiment
COLD_RATIO = 1.5  # a leading step this much over the median, for want of set-up, is still warm-up
# MPI and NCCL make a connection when it is first used, and the other ranks wait for that.
_SET_UP = (Cause.INITIALIZATION, Cause.ALLOCATION, Cause.PROFILER, Cause.COMMUNICATION)


def _recurring_work(sequence: LaunchSequence, repeat: Repeat, row: int) -> bool:
    """Whether the other work that follows this step also follows another one, or the last, and holds it up too."""
    firsts, ends = repeat.firsts, repeat.ends
    work = sequence[ends[row] : firsts[row + 1]]
    if not len(names := blocks.distinct(blocks.taken(work.names, work.are(Role.SUBSTANTIAL)))):
        return False
    limits = np.append(firsts[1:], min(ends[-1] + len(work), len(sequence)))
    others = (own for own in np.flatnonzero(ends < limits)[-MAX_TRIES:] if own != row)
    least_ns = MIN_PART_SHARE * (sequence.start_ns[firsts[row + 1]] - sequence.end_ns[ends[row] - 1])
    return any(
        sequence.end_ns[limits[own] - 1] - sequence.end_ns[ends[own] - 1] >= least_ns
        and np.isin(names, blocks.distinct(sequence.names[ends[own] : limits[own]])).mean() >= 1 - MAX_MISMATCH
        for own in others
    )


def interruptions(sequence: LaunchSequence, repeat: Repeat, starts_ns: Ints, ledger: Ledger) -> list[int]:
    """The steps that follow something long which happens once. Whatever recurs belongs to the loop."""
    lengths_ns = np.diff(starts_ns)
    if len(lengths_ns) < MAX_CHANCE_ITERATIONS:
        return []  # too few steps to tell that it does not recur
    usual_ns = np.median(lengths_ns)
    long = np.flatnonzero((lengths_ns >= PAUSE_STEPS * usual_ns) & (lengths_ns >= MIN_SHARE * lengths_ns.sum()))
    stalls_ns = lengths_ns[lengths_ns >= 2 * usual_ns]
    long = long[[np.count_nonzero(stalls_ns >= MIN_PART_SHARE * lengths_ns[row]) < MIN_REPEATS for row in long]]
    long = long[[not _recurring_work(sequence, repeat, row) for row in long.tolist()]]

    def time_ns(reason: Reason) -> Ints:
        return ledger.pieces[reason].covered_between(starts_ns[long], starts_ns[long + 1])

    # A step's own wait for its input is part of it, and so are its own kernels, once their pages have faulted in.
    own_kernels = (repeat.ends[long] == repeat.firsts[long + 1]) & (long >= MIN_REPEATS - 1)
    own_ns = time_ns(Reason.LOADER_NAMED) + time_ns(Reason.REQUEST_WAIT) + time_ns(Reason.COMPUTE) * own_kernels
    return list(map(int, long[2 * own_ns < lengths_ns[long]] + 1))


def same_pace(starts_ns: Ints, cut: int) -> bool:
    before_ns, after_ns = (np.diff(own) for own in np.split(starts_ns, [cut]))
    return not (len(before_ns) and len(after_ns)) or are_like_steps(np.median(before_ns), np.median(after_ns))


def are_like_steps(one_ns: float, other_ns: float) -> bool:
    return bool(max(one_ns, other_ns) <= MAX_LIKE_STEP_RATIO * min(one_ns, other_ns))


def shape_changes(sequence: LaunchSequence, firsts: Ints, ends: Ints) -> list[int]:
    """The steps from which the loop launches other shapes for good, as when a benchmark moves to its next size."""
    _, kinds, counts = np.unique(fingerprints(sequence.shapes, firsts, ends), return_inverse=True, return_counts=True)
    common = np.flatnonzero(counts[kinds] >= max(MIN_REPEATS, MIN_SHARE * len(kinds)))
    if len(common) < (1 - MIN_PART_SHARE) * len(kinds):
        return []  # shapes vary from step to step
    last = np.zeros(len(counts), dtype=np.int64)
    np.maximum.at(last, kinds[common], common)
    gone = np.flatnonzero(np.maximum.accumulate(last[kinds[common]])[:-1] == common[:-1])
    pairs = zip(common[gone], common[gone + 1], strict=True)
    shapes = sequence.shapes
    return [
        old + 1
        for old, new in pairs
        if similarity(shapes[firsts[old] : ends[old]], shapes[firsts[new] : ends[new]]) < 1 - MAX_MISMATCH
    ]


def cold_steps(ledger: Ledger, faults: Spans, starts_ns: Ints) -> int:
    """The first step, and any right after it that are slow because they still load, allocate, connect or page in."""
    if not len(lengths_ns := np.diff(starts_ns[1:])):
        return 0  # no step would be left to time
    usual_ns = np.quantile(lengths_ns, 0.5, method="lower")
    if lengths_ns[0] <= COLD_RATIO * usual_ns:
        return 1
    times_ns = ledger.between(starts_ns[1:])
    setup_ns = np.sum([times_ns[cause] for cause in _SET_UP], axis=0)
    setup_ns += faults.covered_between(starts_ns[1:-1], starts_ns[2:])
    cold = (lengths_ns > COLD_RATIO * usual_ns) & (
        setup_ns - np.median(setup_ns) > MIN_PART_SHARE * (lengths_ns - usual_ns)
    )
    return 1 + int(np.argmin(cold))
