"""A GPU's kernels and copies in the order of their launches, and how alike two runs of them are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntFlag, auto
from functools import cache
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.families import Family, family
from nsys_diagnose.catalogue.kernel_names import qualified_name
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Flags, Ints, among, categories, column, columns, run_starts
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.launches import HASH_FACTOR, NO_CALL, at_calls, pids_at
from nsys_diagnose.model.trace import COMPUTE_KINDS, HOST_COPY_KINDS, THREADS_PER_PID, OpKind

_KINDS = (*COMPUTE_KINDS, OpKind.COLLECTIVE, *HOST_COPY_KINDS)


class Role(IntFlag):
    """What a launch says about the work that it belongs to."""

    KERNEL = auto()  # not a copy
    SUBSTANTIAL = auto()  # more than the filling, casting and broadcasting that set-up consists of
    MATRIX = auto()
    CONVOLUTION = auto()
    GRAPH = auto()
    OPTIMIZER = auto()
    AUTOTUNER = auto()
    DECODING = auto()
    BACKWARD = auto()
    FILLING = auto()  # of memory, with constants or random numbers
    SORT_PASS = auto()
    LEFT_OVER = auto()  # launched before the capture began


_FAMILY_ROLES = {
    Family.POINTWISE: Role(0),
    Family.DATA_MOVEMENT: Role(0),
    Family.COLLECTIVE: Role(0),
    Family.OPTIMIZER: Role.SUBSTANTIAL | Role.OPTIMIZER,
    Family.GRAPH: Role.SUBSTANTIAL | Role.GRAPH,
    Family.CONVOLUTION: Role.SUBSTANTIAL | Role.MATRIX | Role.CONVOLUTION,
    **dict.fromkeys((Family.MATMUL, Family.MATRIX_VECTOR, Family.ATTENTION), Role.SUBSTANTIAL | Role.MATRIX),
}


@cache
def _role(name: str) -> Role:
    function = qualified_name(name)
    if catalogue.AUTOTUNE_KERNEL.search(function):
        return Role.KERNEL | Role.AUTOTUNER
    if catalogue.INITIALIZER_KERNEL.search(function):
        return Role.KERNEL | Role.FILLING
    filling = Role.FILLING if catalogue.FILLING_KERNEL.search(function) else Role(0)
    decoding = Role.DECODING if catalogue.DECODING_KERNEL.search(function) else Role(0)
    backward = Role.BACKWARD if catalogue.BACKWARD_KERNEL.search(name) else Role(0)
    sorting = Role.SORT_PASS if catalogue.SORT_PASS_KERNEL.search(name) else Role(0)
    return Role.KERNEL | filling | decoding | backward | sorting | _FAMILY_ROLES.get(family(name), Role.SUBSTANTIAL)


@dataclass(frozen=True)
class LaunchSequence:
    """The launches of the process that uses a GPU most. Each array has one value for each position."""

    pid: int
    texts: list[str]
    """By the codes in `names`."""
    names: Ints
    shapes: Ints
    """The signature of each: one number for its name with the grid and block, or with a copy's size."""
    kinds: Ints
    roles: NDArray[np.uint16]
    size_bytes: Ints
    launch_ns: Ints
    start_ns: Ints
    end_ns: Ints
    after_sync: Flags
    """Whether the host has waited for the GPU since the launch before."""
    at_sync_point: Flags
    """Whether the host has waited, or this is a copy, or this opens a graph."""

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, positions: slice) -> "LaunchSequence":
        pid, texts, *arrays = vars(self).values()
        return LaunchSequence(pid, texts, *(values[positions] for values in arrays))

    def process_ranges(self, ranges: pl.DataFrame) -> pl.DataFrame:
        thread = column(ranges, "thread")
        return frames.taken(ranges, blocks.mapped(lambda own: own // THREADS_PER_PID == self.pid, thread))

    @property
    def busy_ns(self) -> int:
        """The summed duration of the launches."""
        return blocks.summed(np.subtract, self.end_ns, self.start_ns)

    @property
    def uploaded_bytes(self) -> int:
        return blocks.summed(lambda kinds, size_bytes: size_bytes[kinds == OpKind.H2D], self.kinds, self.size_bytes)

    @property
    def at_copy_or_sync(self) -> Flags:
        return blocks.mapped(np.greater_equal, self.after_sync, self.are(Role.KERNEL))

    @property
    def updates_weights(self) -> bool:
        """Whether these launches hold a model's work and an optimizer's."""
        return self.count(Role.OPTIMIZER) > 0 and self.count(Role.MATRIX | Role.GRAPH) > 0

    def are(self, role: Role) -> Flags:
        """Which launches have any of these roles."""
        return blocks.mapped(lambda roles: (roles & int(role)).astype(np.bool_), self.roles)

    def count(self, role: Role) -> int:
        return int(np.count_nonzero(self.are(role)))

    def positions(self, role: Role) -> Ints:
        return blocks.rows_where(lambda roles: roles & int(role), self.roles)

    def launched_in(self, ranges: pl.DataFrame) -> Spans:
        """The positions of the launches that were made inside any of `ranges`."""
        host = Spans.cover(ranges)
        return Spans.of(*(np.searchsorted(self.launch_ns, times_ns) for times_ns in (host.start_ns, host.end_ns)))


def sums_between(values: Any, firsts: Ints, ends: Ints, term: Callable[[Any], NDArray[Any]] = np.asarray) -> Ints:
    """The sum of the `term` of `values` from each first position to its end. Firsts ascend, and so do ends."""

    def in_block(rows: slice) -> tuple[list[Ints], Ints]:
        sums = np.zeros(rows.stop - rows.start + 1, dtype=np.int64)
        np.cumsum(term(values[rows]), out=sums[1:])
        edges = rows.start, rows.stop + (rows.stop == len(values))
        return [sums[own[slice(*own.searchsorted(edges))] - rows.start] for own in (firsts, ends)], sums[-1:].copy()

    def before() -> Iterator[list[Ints]]:
        total = np.zeros(1, dtype=np.int64)
        for sums, added in blocks.each(in_block, len(values)):
            yield [own + total for own in sums]
            total = total + added

    return blocks.mapped(np.subtract, *reversed(blocks.joined_columns(before())))


def _hashed(symbols: Ints) -> Ints:
    hashes = symbols.astype(np.uint64)
    hashes += np.uint64(1)
    hashes *= HASH_FACTOR
    hashes ^= hashes >> np.uint64(31)
    return hashes.view(np.int64)


def fingerprints(symbols: Ints, firsts: Ints, ends: Ints) -> Ints:
    """Equal for runs that hold the same symbols, in any order."""
    return sums_between(symbols, firsts, ends, _hashed)


def similarity(ours: Ints, theirs: Ints) -> float:
    """The share of the longer run of symbols that the other run has too, in any order."""
    distinct, codes = np.unique(np.concatenate([ours, theirs]), return_inverse=True)
    counts = (np.bincount(part, minlength=len(distinct)) for part in np.split(codes, [len(ours)]))
    return float(np.minimum(*counts).sum() / max(len(ours), len(theirs), 1))


def _main_process(ops: pl.DataFrame) -> int:
    pids = column(ops, "pid")
    if not len(pids) or pids.min() == pids.max():
        return int(pids.max(initial=0))
    kernel_ns = (pl.col("end_ns") - pl.col("start_ns")) * pl.col("kind").is_in(COMPUTE_KINDS)
    totals = frames.totals(
        ops, ["pid"], pl.col("time_ns").sum(), first=lambda part: part.select("pid", time_ns=kernel_ns)
    )
    return int(totals.sort("time_ns", "pid")["pid"][-1])


def _launch_times_ns(ops: pl.DataFrame, calls: pl.DataFrame) -> Ints:
    call, launch_ns = columns(ops, "call", "launch_ns")
    if call.max(initial=NO_CALL) == NO_CALL:
        return column(ops, "start_ns")
    if call.min() != NO_CALL:
        return launch_ns
    # An operation without a launch record keeps its place behind the one that ran before it.
    latest_ns = at_calls(calls, "start_ns", blocks.accumulated(np.maximum, call), int(column(calls, "start_ns")[0]) - 1)
    return blocks.mapped(lambda own, latest, known: np.where(own == NO_CALL, latest, known), call, latest_ns, launch_ns)


def _roles(names: Ints, kinds: Ints, texts: list[str]) -> NDArray[np.uint16]:
    by_code = np.zeros(len(texts), dtype=np.uint16)
    for code in blocks.distinct(names):
        by_code[code] = _role(texts[code])
    roles = blocks.taken(by_code, names)
    roles[among(kinds, [OpKind.COLLECTIVE])] = Role.KERNEL
    roles[among(kinds, HOST_COPY_KINDS)] = 0
    return roles


def launch_sequence(ops: pl.DataFrame, calls: pl.DataFrame, blocking: Flags) -> LaunchSequence:
    """`blocking` marks the rows of `calls` that wait for the GPU."""
    pid, texts, all_launch_ns = _main_process(ops), categories(ops["name"]), _launch_times_ns(ops, calls)
    wanted = ("name", "kind", "call", "signature", "size_bytes", "start_ns", "end_ns")
    columns, pids = [all_launch_ns, *(column(ops, name) for name in wanted)], column(ops, "pid")

    def launches(rows: Ints) -> list[Ints]:
        rows = rows[among(column(ops, "kind")[rows], _KINDS) & (pids[rows] == pid)]
        return [values[rows] for values in columns]

    ordered = blocks.joined_columns(blocks.in_sorted_parts(launches, all_launch_ns))
    launch_ns, names, kinds, call, shapes, size_bytes, start_ns, end_ns = ordered
    syncs = blocks.true_rows(blocking)
    syncs = syncs[pids_at(calls, syncs) == pid]
    after_sync = blocks.full(len(names) + 1, False, np.bool_)
    after_sync[np.searchsorted(launch_ns, at_calls(calls, "start_ns", syncs), "right")] = True
    at_sync_point = blocks.mapped(np.logical_or, after_sync[:-1], among(kinds, (OpKind.GRAPH, *HOST_COPY_KINDS)))
    # The nodes of a graph share one launch.
    shares_launch = blocks.mapped(lambda own, following: (own == following) & (own != NO_CALL), call[:-1], call[1:])
    at_sync_point[:-1] |= blocks.mapped(np.logical_and, run_starts(call)[:-1], shares_launch)
    roles = _roles(names, kinds, texts)
    if call.max(initial=NO_CALL) != NO_CALL:
        roles[: np.argmin(among(call, [NO_CALL]))] |= int(Role.LEFT_OVER)
    return LaunchSequence(
        pid, texts, names, shapes, kinds, roles, size_bytes, launch_ns, start_ns, end_ns, after_sync[:-1], at_sync_point
    )
