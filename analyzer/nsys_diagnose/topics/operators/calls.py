"""Give each piece of GPU work to one call of one operator, and sum the calls that are alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.catalogue import operators as catalogue
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Flags, Ints, categories, column, columns, order_by_group
from nsys_diagnose.core.keyed import Lanes
from nsys_diagnose.events.launches import NO_THREAD
from nsys_diagnose.model.nesting import NO_RANGE, RangeTree
from nsys_diagnose.model.operators import MATRIX_OPERATORS, OperatorFamily
from nsys_diagnose.model.trace import COMPUTE_KINDS, HostEvents, OpKind
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.window import GpuWindow

COPY_KINDS = (OpKind.DEVICE_COPY, OpKind.MEMSET)
LOOK_AHEAD = 3  # calls; a convolution's result goes to the next, but batch norm first counts its batches
FOLLOWERS = tuple(f"after_{step}" for step in range(LOOK_AHEAD))


class OperatorCalls(NamedTuple):
    calls: pl.DataFrame
    """Thread by thread, outer ones first, with what the catalogue knows of them. Times are places on `lanes`."""
    lanes: Lanes
    innermost: Callable[[Ints], Ints]
    innermost_known: Callable[[Ints], Ints]
    """The row of the innermost call at each place, and of the innermost with a formula."""


def _innermost(calls: pl.DataFrame, among: Flags) -> Callable[[Ints], Ints]:
    rows = blocks.true_rows(among)
    if not len(rows):
        return lambda times_ns: np.full(len(times_ns), NO_RANGE)
    tree = RangeTree(frames.taken(calls.select("start_ns", "end_ns"), rows))
    return lambda times_ns: np.where((found := tree.innermost_at(times_ns)) == NO_RANGE, NO_RANGE, rows[found])


def _outermost(calls: pl.DataFrame, rows: Ints) -> Ints:
    """For each of `rows`, which ascend, the outermost of them around it."""
    end_ns = column(calls, "end_ns")[rows]
    opens = np.ones(len(rows), dtype=np.bool_)
    opens[1:] = end_ns[1:] > np.maximum.accumulate(end_ns)[:-1]
    outermost: Ints = rows[opens][np.cumsum(opens) - 1]
    return outermost


def _owners(operators: OperatorCalls, launch_ns: Ints) -> Ints:
    """The row of `calls` for each launch: the innermost with a formula, or else the innermost.

    A matrix operator that launches work itself also takes that of the matrix operators inside it, since its formula
    already counts their FLOPs. So does attention, which only passes its call on to a backend's operator.
    """

    def innermost(times_ns: Ints) -> Ints:
        rows = operators.innermost_known(times_ns)
        rows[rows == NO_RANGE] = operators.innermost(times_ns[rows == NO_RANGE])
        return rows

    calls, owners = operators.calls, blocks.mapped(innermost, launch_ns)
    launching = np.zeros(calls.height + 1, dtype=np.bool_)
    launching[owners] = True  # NO_RANGE lands in the spare last place
    matrix = np.flatnonzero((launching[:-1] & calls["matrix"].to_numpy()) | calls["attention"].to_numpy())
    if not len(matrix):
        return owners
    outermost = _outermost(calls, matrix)

    def moved(rows: Ints) -> Ints:
        places = np.minimum(np.searchsorted(matrix, rows), len(matrix) - 1)
        return np.where(matrix[places] == rows, outermost[places], rows)

    return blocks.mapped(moved, owners)


def _followers(calls: pl.DataFrame) -> list[pl.Series]:
    """For each convolution, the signatures of its thread's calls after it, in or out of it."""
    convolutions = np.flatnonzero(calls["convolution"].to_numpy())
    # A convolution directly inside another is the same call under a second name.
    rows = np.flatnonzero(calls["computes"].to_numpy())
    rows = np.setdiff1d(rows, convolutions[_outermost(calls, convolutions) != convolutions], assume_unique=True)
    after, signatures = np.searchsorted(rows, convolutions, "right"), column(calls, "signature")[rows]
    thread, followers = column(calls, "thread"), []
    threads = np.append(thread[rows], np.full(LOOK_AHEAD, NO_THREAD))
    for step in range(LOOK_AHEAD):
        values = blocks.full(calls.height, 0, np.uint64)
        values[convolutions] = np.append(signatures, np.zeros(LOOK_AHEAD, np.uint64))[after + step]
        values[convolutions[threads[after + step] != thread[convolutions]]] = 0
        followers.append(pl.Series(FOLLOWERS[step], values))
    return followers


def operator_calls(host: HostEvents) -> OperatorCalls:
    """`host` has at least one operator."""
    formulas = {name: found for name in host.signatures["name"].unique() if (found := catalogue.formula(name))}
    kinds = {
        "known": list(formulas),
        # A copy inside a convolution, or after it, may be of its input or of the next one's weight.
        "computes": [name for name, found in formulas.items() if found.form != catalogue.Form.COPY],
        "matrix": [name for name, found in formulas.items() if found.family in MATRIX_OPERATORS],
        "attention": [name for name, found in formulas.items() if found.family == OperatorFamily.ATTENTION],
        "convolution": [name for name, found in formulas.items() if found.form == catalogue.Form.CONVOLUTION],
    }
    flags = {
        kind: pl.col("signature").is_in(host.signatures.filter(pl.col("name").is_in(names))["signature"].implode())
        for kind, names in kinds.items()
    }
    calls = frames.taken(host.operators, order_by_group(column(host.operators, "thread")))
    events = columns(calls, "thread", "start_ns", "end_ns")
    start, end = (lanes := Lanes(*events)).places(*events)
    calls = calls.with_columns(**flags, start_ns=pl.Series(start), end_ns=pl.Series(end))
    finders = (_innermost(calls, among) for among in (np.ones(calls.height, np.bool_), calls["known"].to_numpy()))
    return OperatorCalls(calls.with_columns(_followers(calls)), lanes, *finders)


def timed_work(gpu: GpuWindow) -> pl.DataFrame:
    """The work that stays on one GPU, with `time_ns`, and `inside_ns` for its part in the window."""
    needed = ("start_ns", "end_ns", "kind", "name", "size_bytes", "thread", "launch_ns", "grid", "block")
    ops = frames.filtered(gpu.timeline.ops.select(needed), pl.col("kind").is_in([*COMPUTE_KINDS, *COPY_KINDS]))
    return frames.with_columns(ops, time_ns=DURATION_NS, inside_ns=gpu.parts.time_inside_ns)


def like_calls(ops: pl.DataFrame, operators: OperatorCalls) -> pl.DataFrame:
    """Sums of one GPU's calls, by signature, followers, main kernel and `gradients`.

    `calls` is their number, and `whole_calls` counts one at the window's edge by the part of its time inside.
    `copied_bytes` is the traffic of those that are plain copies or memsets, which the trace records.
    `grid` and `block` are those of the main kernel in the longest call.
    """
    names = categories(ops["name"])
    gradients = np.array([catalogue.gradient(name) for name in names], dtype=np.uint8)
    # A call's main kernel is its longest, but a matrix kernel goes before any helper, and a kernel before a copy.
    is_matrix = np.array([catalogue.kernel_family(name) in MATRIX_OPERATORS for name in names], dtype=np.bool_)
    is_copy = pl.col("kind").is_in(COPY_KINDS)
    owners = _owners(operators, *operators.lanes.places(*columns(ops, "thread", "launch_ns")))
    keys = ["signature", *FOLLOWERS]

    def by_call(rows: Ints) -> pl.DataFrame:
        rows = rows[owners[rows] != NO_RANGE]
        own: pl.DataFrame = ops[rows]
        code = column(own, "name")
        own = own.with_columns(
            owner=pl.Series(owners[rows]),
            gradients=pl.Series(gradients[code]),
            rank=pl.col("time_ns").clip(0, 2**56)
            + pl.Series(is_matrix[code]).cast(pl.Int64) * 2**58
            + (~is_copy).cast(pl.Int64) * 2**57,
            copied_bytes=pl.col("size_bytes").cast(pl.Float64) * is_copy * (1 + (pl.col("kind") == OpKind.DEVICE_COPY)),
        )
        each = (
            own.group_by("owner", maintain_order=True)
            .agg(
                pl.col("name", "kind", "grid", "block").get(pl.col("rank").arg_max()),
                pl.col("time_ns", "inside_ns", "copied_bytes").sum(),
                pl.col("gradients").bitwise_or(),
            )
            .filter(pl.col("inside_ns") > 0)
        )
        return each.hstack(operators.calls.select(keys)[each["owner"]])

    each = frames.joined(blocks.in_sorted_parts(by_call, owners))
    part = pl.col("inside_ns") / pl.col("time_ns")
    return each.group_by(*keys, "name", "gradients", is_copy.alias("is_copy"), maintain_order=True).agg(
        pl.col("inside_ns").sum(),
        pl.col("grid", "block").get(pl.col("inside_ns").arg_max()),
        (pl.col("copied_bytes") * part).sum(),
        calls=pl.len(),
        whole_calls=part.sum(),
    )
