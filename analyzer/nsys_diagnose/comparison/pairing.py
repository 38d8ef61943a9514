"""Which kernel of one run is which of the other."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from difflib import SequenceMatcher
from itertools import product
from typing import NamedTuple

from nsys_diagnose.catalogue.families import MATRIX_FAMILIES, UNTUNABLE_FAMILIES, Family
from nsys_diagnose.catalogue.kernel_names import short_names
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.model.result import DiagnosisFields, Kernel

MIN_LIKENESS = 0.6  # of two names; the usual line of difflib
MAX_LIKENED = 100  # kernels of each run, so that thousands stay quick
# Inductor numbers its kernels in the order of compiling, and OpenACC and OpenMP name theirs by source line.
_NUMBERING = re.compile(r"^(triton_\w*?)_\d+(?:d\w*)?$|^(nvkernel_\w+?)_F\d+L\d+_\d+$|^(\w+?)_\d+(_gpu(?:__red)?)$")


class Totals(NamedTuple):
    """A kernel's sums over the window and all GPUs."""

    launches: int
    time_ns: int
    threads: int | None
    longest_ns: int | None


class Pair(NamedTuple):
    name: str
    before: Totals
    after: Totals
    later_name: str | None = None
    """If it is another kernel, in the same place in the step."""
    others: tuple[int, int] = (0, 0)
    """How many further kernels of each run are summed with it."""


def is_redacted(*runs: DiagnosisFields) -> bool:
    return any("redact" in run.options for run in runs)


def has_opaque_graphs(run: DiagnosisFields) -> bool:
    return any(kernel.family == Family.GRAPH and kernel.count for kernel in run.kernels)


def kernel_stem(name: str) -> str:
    numbered = _NUMBERING.match(name)
    return f"{numbered[1] or numbered[2] or numbered[3]}_*{numbered[4] or ''}" if numbered else name


def _totals(kernels: list[Kernel]) -> Totals:
    threads = [kernel.threads for kernel in kernels if kernel.threads]
    return Totals(
        sum(kernel.count for kernel in kernels),
        sum(kernel.total_ns for kernel in kernels),
        sum(threads) if len(threads) == len(kernels) else None,
        max((kernel.longest_ns or 0 for kernel in kernels), default=0) or None,
    )


def pair_kernels(before: DiagnosisFields, after: DiagnosisFields) -> list[Pair]:
    """Every kernel of either run. Renumbered ones are summed by stem, since a number may now be another kernel's."""
    if is_redacted(before, after):
        return []
    by_stem: defaultdict[str, tuple[list[Kernel], list[Kernel]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((before, after)):
        for kernel in run.kernels:
            if kernel.count:
                by_stem[kernel_stem(kernel.name)][side].append(kernel)
    pairs = []
    for stem, sides in by_stem.items():
        first, second = ({kernel.name: kernel for kernel in kernels} for kernels in sides)
        if first and second and first.keys() != second.keys():
            pairs.append(Pair(stem, _totals(sides[0]), _totals(sides[1])))
        else:
            for name in first | second:
                ours, theirs = (_totals([side[name]] if name in side else []) for side in (first, second))
                pairs.append(Pair(name, ours, theirs))
    return pairs


def _replaced(first: list[Kernel], second: list[Kernel]) -> Pair:
    mains = (max(side, key=lambda kernel: kernel.total_ns).name for side in (first, second))
    return Pair(next(mains), _totals(first), _totals(second), next(mains), (len(first) - 1, len(second) - 1))


def _names(found: list[tuple[list[Kernel], list[Kernel]]]) -> set[str]:
    return {kernel.name for sides in found for side in sides for kernel in side}


def _by_likeness(
    ours: list[Kernel], theirs: list[Kernel], lone: set[str], key: Callable[[Kernel, int], Hashable]
) -> Iterator[tuple[Kernel, Kernel]]:
    """Of kernels that could take each other's place, those with like names, the likest first."""
    first, second = ([own for own in side if own.name in lone][:MAX_LIKENED] for side in (ours, theirs))
    scored = [
        (SequenceMatcher(None, one.short_name, other.short_name).ratio(), one, other)
        for one, other in product(first, second)
        if key(one, 0) == key(other, 1)
    ]
    taken: set[str] = set()
    for likeness, one, other in sorted(scored, key=lambda row: -row[0]):
        if likeness >= MIN_LIKENESS and taken.isdisjoint((one.name, other.name)):
            taken |= {one.name, other.name}
            yield one, other


def with_replacements(before: DiagnosisFields, after: DiagnosisFields, steps: tuple[float, float]) -> list[Pair]:
    """As `pair_kernels`, but a kernel that is renamed or in another precision is paired by its place in the step.

    `steps` are those of each run, counted in steps of the same work.
    """
    pairs = pair_kernels(before, after)
    lone = {pair.name for pair in pairs if not (pair.before.launches and pair.after.launches)}
    placed = (
        [kernel for kernel in run.kernels if kernel.count and kernel.place is not None] for run in (before, after)
    )
    ours, theirs = (sorted(kernels, key=lambda kernel: kernel.place or 0) for kernels in placed)

    def key(kernel: Kernel, side: int) -> Hashable:
        return (kernel.family, round(kernel.count / steps[side])) if kernel.name in lone else kernel_stem(kernel.name)

    # The same function for another type is the same kernel, also where the old variant still has a few launches.
    variants = [grouped((short_names([own.name])[own.name], own) for own in side) for side in (ours, theirs)]
    found = [(variants[0][name], variants[1][name]) for name in sorted(variants[0].keys() & variants[1].keys())]
    found = [sides for sides in found if any(own.name in lone for side in sides for own in side)]
    # A library picks other variants for another type, so one kernel's work may go to several.
    left = [grouped((own.family, own) for own in side if own.name in lone - _names(found)) for side in (ours, theirs)]
    whole = [(left[0][family], left[1][family]) for family in MATRIX_FAMILIES]
    found += [(first, second) for first, second in whole if first and second and len(first) != len(second)]
    found += [([one], [other]) for one, other in _by_likeness(ours, theirs, lone - _names(found), key)]
    ours, theirs = ([own for own in side if own.name not in _names(found)] for side in (ours, theirs))
    matcher = SequenceMatcher(None, [key(own, 0) for own in ours], [key(own, 1) for own in theirs], autojunk=False)
    found += [
        ([ours[first + row]], [theirs[second + row]])
        for first, second, size in matcher.get_matching_blocks()
        for row in range(size)
        if ours[first + row].name in lone
    ]
    taken = _names(found)
    # What is left of a family is paired as a whole.
    left = [grouped((own.family, own) for own in side if own.name in lone - taken) for side in (ours, theirs)]
    for family in sorted(left[0].keys() & left[1].keys() - {Family.OTHER}):
        first, second = (
            sum(own.count for own in side[family]) / count for side, count in zip(left, steps, strict=True)
        )
        if family in MATRIX_FAMILIES or round(first) == round(second):
            found.append((left[0][family], left[1][family]))
    taken = _names(found)
    return [*(pair for pair in pairs if pair.name not in taken), *(_replaced(*sides) for sides in found)]


def shared_kernels(before: DiagnosisFields, after: DiagnosisFields) -> list[Pair]:
    """The kernels that both runs launch, less graphs and collectives, whose names do not say what work they do."""
    skipped = {kernel.name for kernel in before.kernels if kernel.family in UNTUNABLE_FAMILIES}
    pairs = pair_kernels(before, after)
    return [pair for pair in pairs if pair.before.time_ns and pair.after.time_ns and pair.name not in skipped]


def time_shares(pairs: list[Pair], before: DiagnosisFields, after: DiagnosisFields) -> tuple[float, float]:
    """The share of each run's kernel time, collectives aside, that these kernels take."""
    first_ns, second_ns = (
        max(sum(kernel.total_ns for kernel in run.kernels if kernel.family != Family.COLLECTIVE), 1)
        for run in (before, after)
    )
    return sum(pair.before.time_ns for pair in pairs) / first_ns, sum(pair.after.time_ns for pair in pairs) / second_ns
