"""Whether two runs are of one program.

A comparison goes ahead unless something says that they are not. A gate passes only if something says that they are.
"""

from collections import Counter
from collections.abc import Hashable

from nsys_diagnose.catalogue.families import UNTUNABLE_FAMILIES, Family
from nsys_diagnose.catalogue.meanings import FILLING_KERNEL
from nsys_diagnose.comparison.alignment import agree, step_count
from nsys_diagnose.comparison.pairing import (
    Pair,
    has_opaque_graphs,
    is_redacted,
    kernel_stem,
    shared_kernels,
    time_shares,
)
from nsys_diagnose.comparison.work import MIN_INPUT_BYTES, SEVERAL_KERNELS, copied_bytes
from nsys_diagnose.core import units
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.result import DiagnosisFields, Kernel

MIN_SHARED_TIME = 0.5  # of each run's kernel time
MIN_FILLING_SHARE = 0.9  # of the kernel time, in a run that only set up
MIN_KERNEL_NAMES = 8  # a program with fewer is one algorithm, and rewriting that can change every kernel's family
# The overlap of two runs' time by family. A model in 32 and in 16 bits has 0.67 to 0.79, and two models 0.06 to 0.25.
MAX_UNLIKE_OVERLAP, MIN_LIKE_OVERLAP = 0.4, 0.6
MIN_KERNEL_TIME_RATIO = 0.4  # of a kernel's time, or its threads, in the earlier run
MIN_GRAPH_COMPUTE_RATIO = 0.8  # a graph changes the gaps between kernels, and hardly their time


def _launched(run: DiagnosisFields) -> list[Kernel]:
    return [kernel for kernel in run.kernels if kernel.count]


def _family_shares(run: DiagnosisFields) -> dict[str, float]:
    """Each family's share of the time in kernels that compute. Those that say nothing of the work are not listed."""
    times_ns: Counter[str] = Counter()
    for kernel in run.kernels:
        times_ns[kernel.family] += kernel.total_ns if kernel.family != Family.COLLECTIVE else 0
    named = (family for family in +times_ns if family not in (Family.OTHER, *UNTUNABLE_FAMILIES))
    return {family: times_ns[family] / times_ns.total() for family in named}


def _overlap(first: dict[str, float], second: dict[str, float]) -> float:
    return sum(min(share, second.get(family, 0)) for family, share in first.items())


def _only_fills(run: DiagnosisFields) -> bool:
    filling_ns = sum(kernel.total_ns for kernel in run.kernels if FILLING_KERNEL.search(kernel.name))
    return filling_ns > MIN_FILLING_SHARE * sum(kernel.total_ns for kernel in run.kernels)


def why_another_program(before: DiagnosisFields, after: DiagnosisFields) -> str | None:
    shares = time_shares(shared_kernels(before, after), before, after)
    if min(shares) >= MIN_SHARED_TIME:
        return None
    if not is_redacted(before, after) and (stopped := _only_fills(after)) != _only_fills(before):
        return f"the {'later' if stopped else 'earlier'} run only fills memory, as one does that stops in its set-up"
    first, second = _family_shares(before), _family_shares(after)
    unnamed = max(1 - sum(families.values()) for families in (first, second))
    if (
        max(shares) < MIN_SHARED_TIME
        and min(len(_launched(run)) for run in (before, after)) >= MIN_KERNEL_NAMES
        and _overlap(first, second) + unnamed < MAX_UNLIKE_OVERLAP
    ):
        mains = [max(families, key=families.__getitem__) for families in (first, second)]
        return (
            f"they look like two programs: their kernels' main families are {mains[0]} "
            f"({units.percent(first[mains[0]])}) and {mains[1]} ({units.percent(second[mains[1]])}), and they share "
            "few kernels. If a step does the same work in both, give --items-per-step 1 1"
        )
    return None


def _repeated_share(before: DiagnosisFields, after: DiagnosisFields, work_ratio: float) -> float:
    """The lesser share of a run's kernel time in kernels that both run as often, or with as many threads."""
    redacted, has_grids = is_redacted(before, after), all(k.threads for run in (before, after) for k in _launched(run))

    def key(kernel: Kernel) -> Hashable:
        if redacted:
            return kernel.family, has_grids and (kernel.threads or 0) // kernel.count
        return kernel_stem(kernel.name)

    sides = []
    for run, steps in ((before, step_count(before)), (after, step_count(after) * work_ratio)):
        launches, threads, times_ns = Counter[Hashable](), Counter[Hashable](), Counter[Hashable]()
        for kernel in _launched(run):
            launches[key(kernel)] += kernel.count
            threads[key(kernel)] += kernel.threads or 0
            times_ns[key(kernel)] += kernel.total_ns
        sides.append(({name: (launches[name] / steps, threads[name] / steps) for name in launches}, times_ns))
    (first, _), (second, _) = sides
    repeated = [
        name
        for name in first.keys() & second.keys()
        if any(one and other and agree(one, other) for one, other in zip(first[name], second[name], strict=True))
    ]
    return min(sum(times_ns[name] for name in repeated) / max(times_ns.total(), 1) for _, times_ns in sides)


def _compute_ns(run: DiagnosisFields) -> float:
    return run.ledger_ns[Cause.COMPUTE] / step_count(run)


def _moved_bytes(run: DiagnosisFields) -> float:
    return sum(transfer.size_bytes for transfer in run.transfers) / step_count(run)


def _is_smaller_problem(shared: list[Pair], scale: float) -> bool:
    """Tuning can make one or two kernels far shorter. Several at once, or with far fewer threads, do less."""
    shorter = [pair for pair in shared if pair.after.time_ns * scale < MIN_KERNEL_TIME_RATIO * pair.before.time_ns]
    if 2 * len(shorter) <= len(shared):
        return False
    shrunk = (
        (pair.after.threads or 0) * scale < MIN_KERNEL_TIME_RATIO * (pair.before.threads or 0) for pair in shorter
    )
    return len(shared) >= SEVERAL_KERNELS or all(shrunk)


def is_the_same_work(before: DiagnosisFields, after: DiagnosisFields, work_ratio: float) -> bool:
    """Whether the results show that a later step does an earlier one's work, `work_ratio` times."""
    if not _launched(before) and not _launched(after):
        return agree(max(_moved_bytes(before) * work_ratio, 1), max(_moved_bytes(after), 1))
    if has_opaque_graphs(before) or has_opaque_graphs(after):
        return _compute_ns(after) >= MIN_GRAPH_COMPUTE_RATIO * work_ratio * _compute_ns(before)
    shared = shared_kernels(before, after)
    is_shared = min(time_shares(shared, before, after)) >= MIN_SHARED_TIME
    if _is_smaller_problem(shared, step_count(before) / step_count(after) / work_ratio):
        return False
    # A ratio other than 1 is one that independent measures have agreed on.
    if (is_shared and work_ratio != 1) or _repeated_share(before, after, work_ratio) >= MIN_SHARED_TIME:
        return True
    # Another precision or library replaces most kernels, and keeps the input and the kinds of work.
    first_bytes, second_bytes = copied_bytes(before, "h2d"), copied_bytes(after, "h2d")
    return (
        work_ratio == 1
        and min(first_bytes, second_bytes) >= MIN_INPUT_BYTES
        and agree(first_bytes, second_bytes)
        and not is_shared
        and _overlap(_family_shares(before), _family_shares(after)) >= MIN_LIKE_OVERLAP
    )
