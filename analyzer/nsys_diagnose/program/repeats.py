"""Everything that repeats in a sequence of launches, at any level: layers, micro-batches, steps, epochs.

An anchor is a kernel or an NVTX range that recurs. It cuts the sequence into iterations, and those that are like the
typical one make up a repeat.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Flags, Ints, column, columns, count_between, run_starts
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.program.sequence import LaunchSequence, Role, fingerprints, similarity

MIN_REPEATS = 3  # twice can be chance
MIN_NAMED_STEPS = 2  # a step is timed from its start to the next one's
MAX_MISMATCH = 0.3  # of their launches; libraries pick kernels by shape, so equal steps differ by this much
TOLERANCE = 0.1  # "each" and "equal" allow for this share of exceptions, such as a cold first step
MIN_VARIED_LAUNCHES = 4  # from this length on, one other kernel does not make another kind of iteration
MAX_STRAY_LAUNCHES = 8  # the inputs of one pass, or the odd kernels beside a loop; more are work of their own
MAX_CHANCE_ITERATIONS = 8  # so few can be alike by chance, or be a detail of one step
MAX_COLD_LENGTH_RATIO = 8  # of a first iteration's launches to a steady one's
CONTEXT_LAUNCHES = 8  # before a kernel, which tell one of its places in a step from another
MAX_TRIES = 24  # bounds each search, for anchors or for loops; programs have far fewer of either

Anchor = Callable[[LaunchSequence], Ints]
"""Gives the positions at which it occurs."""
Symbols = Callable[[LaunchSequence], Ints]


@dataclass(frozen=True)
class Repeat:
    anchor: Anchor
    label: str | None
    """Of the NVTX range that is its anchor."""
    named_step: bool
    """Whether that range is called a step, so that every iteration counts, however it varies."""
    firsts: Ints
    ends: Ints
    """The positions of each iteration. What lies between one's end and the next one's first interrupts the repeat."""
    typical: slice
    is_layer: bool = False
    """Whether ranges say that its iterations are layers."""
    in_one_step: bool = False
    """Whether they lie in one range that is called a step."""

    @property
    def length(self) -> int:
        return int(self.typical.stop - self.typical.start)

    @cached_property
    def spans(self) -> Spans:
        return Spans.of(self.firsts, self.ends)

    @cached_property
    def covered(self) -> int:
        return int((self.ends - self.firsts).sum())

    def overlap(self, other: "Repeat") -> int:
        return int(other.spans.covered_between(self.firsts, self.ends).sum())


def _alike(ours: Ints, theirs: Ints) -> Flags:
    return np.minimum(ours, theirs) >= (1 - TOLERANCE) * np.maximum(ours, theirs)


def _usual_length(positions: Ints) -> int | None:
    """The distance that most launches lie in, among those that two neighbouring iterations agree on."""
    lengths = np.diff(positions)
    even = np.sort(lengths[1:][_alike(lengths[1:], lengths[:-1])])
    return int(even[np.searchsorted(np.cumsum(even), even.sum() / 2)]) if len(even) else None


def _ends(positions: Ints, length: int, count: int) -> Ints:
    """An iteration runs to the next one, unless so much lies between that the two would not be alike."""
    nexts = np.append(positions[1:], np.minimum(positions[-1] + length, count))
    return np.where((nexts - positions) * (1 - MAX_MISMATCH) <= length, nexts, positions + length)


def _typical(prints: Ints, lengths: Ints, length: int) -> int:
    """The middle one of the commonest kind of iteration that has the usual length."""
    rows = np.flatnonzero(_alike(lengths, np.full(len(lengths), length)))
    rows = rows if len(rows) else np.arange(len(lengths))
    distinct, counts = np.unique(prints[rows], return_counts=True)
    rows = rows[prints[rows] == distinct[np.argmax(counts)]] if counts.max() > 1 else rows
    return int(rows[len(rows) // 2])


def _like_typical(names: Ints, firsts: Ints, ends: Ints, prints: Ints, typical: slice) -> Flags:
    _, examples, kinds = np.unique(prints, return_index=True, return_inverse=True)
    usual = np.bincount(names[typical], minlength=int(names.max()) + 1)
    counts = (np.bincount(names[firsts[row] : ends[row]], minlength=len(usual)) for row in examples)
    shared = np.array([np.minimum(count, usual).sum() for count in counts])
    lengths = np.maximum(ends - firsts, usual.sum())
    like: Flags = lengths - shared[kinds] <= np.maximum(MAX_MISMATCH * lengths, lengths >= MIN_VARIED_LAUNCHES)
    # A rare variant between two usual iterations is one too, however short they are.
    in_place = np.diff(firsts) == usual.sum()
    rare = np.bincount(kinds)[kinds] <= max(TOLERANCE * len(kinds), 1)
    like[1:-1] |= like[:-2] & like[2:] & in_place[:-1] & in_place[1:] & rare[1:-1]
    if ends[-1] == len(names) and like[-2] and ends[-2] == firsts[-1]:  # the capture may have cut the last one short
        last = names[firsts[-1] :]
        like[-1] |= similarity(last, names[typical][: len(last)]) >= 1 - MAX_MISMATCH
    return like


def in_another_loop(like: Flags, prints: Ints, least: int = MIN_REPEATS) -> Flags:
    """Runs of iterations that are unlike the typical one and like each other: training, say, before inference."""
    runs = np.cumsum(run_starts(like)) - 1
    sizes, equal = np.bincount(runs), np.bincount(runs, ~run_starts(prints))
    in_another: Flags = ~like & ((sizes >= least) & (2 * equal >= sizes - 1))[runs]
    return in_another


def repeat_at(
    sequence: LaunchSequence,
    anchor: Anchor,
    label: str | None = None,
    named_step: bool = False,
    length: int | None = None,
) -> Repeat | None:
    """`length` is that of an iteration, where it is known already."""
    firsts = anchor(sequence)
    if len(firsts) < 2:
        return None
    if not (length := length or _usual_length(firsts) or (named_step and int(np.median(np.diff(firsts))))):
        return None
    ends = _ends(firsts, length, len(sequence))
    prints = fingerprints(sequence.names, firsts, ends)
    row = _typical(prints, ends - firsts, length)
    typical = slice(int(firsts[row]), int(ends[row]))
    kept = _like_typical(sequence.names, firsts, ends, prints, typical)
    nexts = np.append(firsts[1:], ends[-1])
    whole = kept & (ends == nexts)
    closes_run = kept & np.append(False, whole[:-1])
    kept = closes_run | ((kept | named_step) & ~in_another_loop(whole, fingerprints(sequence.names, firsts, nexts)))
    if not named_step and whole.any():
        # A lone iteration before or after the rest begins some longer one, unless it is a cold one just before.
        first, last = np.flatnonzero(whole)[[0, -1]]
        cold = first == 1 and firsts[1] - firsts[0] <= MAX_COLD_LENGTH_RATIO * length
        kept[: 0 if cold else first] = kept[last + 2 :] = False
    # What follows the last of a run of iterations is no part of it.
    ends = np.where(np.append(kept[1:], False), ends, np.minimum(ends, firsts + typical.stop - typical.start))[kept]
    firsts = firsts[kept]
    if not named_step and (len(firsts) < MIN_REPEATS or not (ends[:-1] == firsts[1:]).any()):
        return None
    return Repeat(anchor, label, named_step, firsts, ends, typical)


def _in_context(sequence: LaunchSequence) -> Ints:
    """A kernel that runs many times in a step can still be the only one to follow a sync, or a certain launch."""
    names = sequence.names.astype(np.int64)
    symbols: Ints = (np.append(0, names[:-1] + 1) << 33) + (names << 1) + sequence.after_sync
    return symbols


def _in_long_context(sequence: LaunchSequence) -> Ints:
    """Where a step is made of inner loops that share their kernels, only the passage from one to the next is unique."""
    positions = np.arange(len(sequence))
    firsts = np.maximum(positions - CONTEXT_LAUNCHES, 0)
    return fingerprints(sequence.names, firsts, positions) * 31 + sequence.names


def _occurrences(symbols_of: Symbols, symbol: int, sequence: LaunchSequence) -> Ints:
    def in_block(rows: slice) -> Ints:
        first = max(rows.start - CONTEXT_LAUNCHES, 0)
        return int(rows.start) + np.flatnonzero(symbols_of(sequence[first : rows.stop])[rows.start - first :] == symbol)

    return blocks.joined(blocks.each(in_block, len(sequence)))


def _kernel_anchors(sequence: LaunchSequence) -> list[Anchor]:
    """For each length of iteration, the kernels that recur most evenly at it."""
    kernels, candidates = np.flatnonzero(sequence.are(Role.KERNEL)), []
    sorts: list[Symbols] = [lambda own: own.names, lambda own: own.shapes, _in_context, _in_long_context]
    for symbols_of in sorts:
        symbols = symbols_of(sequence)[kernels]
        order = column(
            pl.DataFrame({"symbol": symbols}).select(pl.arg_sort_by("symbol", maintain_order=True)), "symbol"
        )
        symbols, positions = symbols[order], kernels[order]
        opens = run_starts(symbols)
        lengths = np.where(opens[1:], 0, np.diff(positions))
        pairs = (lengths[1:] > 0) & _alike(lengths[1:], lengths[:-1])
        even = lengths * (np.append(pairs, False) | np.append(False, pairs))[: len(lengths)]
        owner = np.cumsum(opens)[1:] - 1
        covered, squares = np.bincount(owner, even), np.bincount(owner, even.astype(np.float64) ** 2)
        symbols, positions = symbols[opens], positions[opens]
        for row in np.flatnonzero(covered):
            length = squares[row] / covered[row]
            level = round(math.log(length, 1 / (1 - TOLERANCE)))
            candidates.append((covered[row] + length, int(positions[row]), level, symbols_of, int(symbols[row])))
    by_level: defaultdict[int, list[Symbols]] = defaultdict(list)
    anchors: list[Anchor] = []
    for _, _, level, symbols_of, symbol in sorted(candidates, key=lambda row: (-row[0], row[1])):
        # A second opinion for each level, from another sort of symbol.
        if len(anchors) < MAX_TRIES and symbols_of not in by_level[level]:
            by_level[level].append(symbols_of)
            anchors.append(partial(_occurrences, symbols_of, symbol))
    return anchors


def range_anchor(ranges: pl.DataFrame) -> Anchor:
    """The first launch after each range begins. Nested ranges of one name count once."""
    spans = Spans.cover(ranges)

    def openings(sequence: LaunchSequence) -> Ints:
        launch_ns = sequence.launch_ns
        positions = np.searchsorted(launch_ns, spans.start_ns[spans.end_ns >= launch_ns[0]])
        return np.unique(positions[positions < len(launch_ns)])

    return openings


def _range_repeats(sequence: LaunchSequence, ranges: pl.DataFrame) -> Iterator[Repeat]:
    first_ns, last_ns = sequence.launch_ns[0], sequence.launch_ns[-1]
    ranges = ranges.select("label", "library", "start_ns", "end_ns")
    near = frames.filtered(ranges, pl.col("end_ns") >= first_ns, pl.col("start_ns") <= last_ns)
    labels = near.group_by("label").agg(
        pl.len(), pl.col("library").all(), time_ns=(pl.col("end_ns") - pl.col("start_ns")).sum()
    )
    is_step = catalogue.matches("label", catalogue.STEP_RANGE)
    labels = labels.filter(~catalogue.matches("label", catalogue.NOT_STEP_RANGE), ~pl.col("library") | is_step)
    labels = labels.with_columns(named=is_step & ~catalogue.matches("label", catalogue.STEP_PART_RANGE))
    labels = labels.filter(pl.col("len") >= pl.when("named").then(MIN_NAMED_STEPS).otherwise(MIN_REPEATS))
    labels = labels.sort("named", "time_ns", "label", descending=True).head(MAX_TRIES)
    for label, named in labels.select("label", "named").iter_rows():
        repeat = repeat_at(sequence, range_anchor(frames.filtered(ranges, label=label)), label, named)
        if repeat and len(repeat.firsts) >= (MIN_NAMED_STEPS if named else MIN_REPEATS):
            yield repeat


def _with_marks(sequence: LaunchSequence, repeats: list[Repeat], ranges: pl.DataFrame) -> Iterator[Repeat]:
    """Iterations are layers if they lie in one forward or backward range, or each has a range such as `layer 7`."""
    patterns = catalogue.SINGLE_PASS_RANGE, catalogue.STEP_RANGE, catalogue.LAYER_RANGE
    passes, steps, layers = (catalogue.named(ranges, "label", pattern) for pattern in patterns)
    layers = layers.filter(~pl.col("library"))

    def in_one(around: pl.DataFrame, opened_ns: Ints) -> bool:
        most = count_between(opened_ns, *columns(around, "start_ns", "end_ns")).max(initial=0)
        return bool(most >= (1 - MAX_MISMATCH) * len(opened_ns))

    def are_numbered_layers(opened_ns: Ints) -> bool:
        near = layers.filter(pl.col("end_ns") >= opened_ns[0], pl.col("start_ns") <= opened_ns[-1])
        counts = near.group_by("label").agg(pl.len(), names=pl.col("name").n_unique())
        numbered = column(counts.filter(pl.col("names") >= MIN_REPEATS), "len")
        return bool((abs(numbered / len(opened_ns) - 1) <= MAX_MISMATCH).any())

    for repeat in repeats:
        opened_ns = sequence.launch_ns[repeat.firsts]
        is_layer = in_one(passes, opened_ns) or (layers.height > 0 and are_numbered_layers(opened_ns))
        yield repeat if repeat.named_step else replace(repeat, is_layer=is_layer, in_one_step=in_one(steps, opened_ns))


def find_repeats(sequence: LaunchSequence, ranges: pl.DataFrame) -> list[Repeat]:
    """`ranges` are those of the sequence's process."""
    if sequence.count(Role.KERNEL) < MIN_REPEATS:
        return []
    repeats = [*(_range_repeats(sequence, ranges) if ranges.height else ())]
    repeats += [repeat for anchor in _kernel_anchors(sequence) if (repeat := repeat_at(sequence, anchor))]
    return list(_with_marks(sequence, repeats, ranges)) if ranges.height else repeats
