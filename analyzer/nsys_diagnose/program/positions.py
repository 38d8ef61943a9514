"""How many positions of a sequence each step of a loop works on: one with a KV cache, and ever more without."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.catalogue import operators
from nsys_diagnose.catalogue.families import Family, family
from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.model.trace import HostEvents, OpKind, unpack_grid
from nsys_diagnose.program.loops import Loop
from nsys_diagnose.program.sequence import LaunchSequence

LOOKED_AT = 5  # steps in a row; four equal increments are no chance
MIN_LOOKED_AT = 3
MIN_GROWING_SHARE = 0.5  # of the pointwise launches; with a cache, only those on the cache itself grow
MAX_LAUNCHES = 50_000  # in those steps; no forward pass has a fifth as many
_ROWWISE = (Family.POINTWISE, Family.NORMALISATION)


class Positions(NamedTuple):
    batch: int
    length: int
    """Of the sequence."""
    recomputes: bool


def _rows(loop: Loop) -> range:
    """Steps in a row from the middle of the loop's steady part."""
    first = max((loop.warm_up_count + len(loop.firsts) - 1 - LOOKED_AT) // 2, loop.warm_up_count)
    return range(first, min(first + LOOKED_AT, len(loop.firsts) - 1))


def _sizes(name: str, shapes: list[list[int]]) -> tuple[int, int, int | None] | None:
    """The batch, the positions that an operator works on, and the positions that it attends to."""
    if (formula := operators.formula(name)) is None or len(shapes) < 2:
        return None
    if formula.form == operators.Form.GATHER and len(shapes[1]) == 2:
        return shapes[1][0], shapes[1][1], None
    if formula.form == operators.Form.ATTENTION and len(shapes[0]) == len(shapes[1]) == 4:
        axis = 1 if formula.heads_last else 2
        return shapes[0][0], shapes[0][axis], shapes[1][axis]
    return None


def positions_in_shapes(sequence: LaunchSequence, loop: Loop, host: HostEvents) -> Positions | None:
    """From the inputs of attention and embeddings. None unless they show the steps to be tokens."""
    shaped = host.signatures.drop_nulls("shapes").select("signature", "name", "shapes")
    if shaped.is_empty() or len(rows := _rows(loop)) < MIN_LOOKED_AT:
        return None
    start_ns, widest, attended = column(host.operators, "start_ns"), [], []
    for row in rows:
        edges = start_ns.searchsorted(sequence.launch_ns[[loop.firsts[row] - (row > 0), loop.ends[row] - 1]])
        calls = sequence.process_ranges(host.operators[edges[0] : edges[1]])
        called = shaped.join(calls, on="signature", how="semi").select("name", "shapes")
        if not (sizes := list(filter(None, (_sizes(*own) for own in called.iter_rows())))):
            return None
        widest.append(max((own[1], own[0]) for own in sizes))
        attended.append(max(own[2] or 0 for own in sizes))
    length, batch = widest[len(widest) // 2]
    lengths = np.array(widest)[:, 0]
    if (np.diff(lengths) == 1).all():
        return Positions(batch, length, recomputes=True)
    return Positions(batch, attended[len(rows) // 2], False) if (lengths == 1).all() and min(attended) > 1 else None


def grows_in_grids(loop: Loop, ops: pl.DataFrame) -> bool:
    """Whether most pointwise and normalising launches have the same few blocks more in each step than in the last."""
    if len(rows := _rows(loop)) < LOOKED_AT:
        return False
    edges = column(ops, "start_ns").searchsorted(loop.starts_ns[rows.start : rows.stop + 1])
    if edges[-1] - edges[0] > MAX_LAUNCHES:
        return False
    steps = []
    for first, end in pairwise(edges):
        kernels = frames.filtered(ops[first:end].select("kind", "name", "grid"), kind=int(OpKind.KERNEL))
        rowwise = (own for own in kernels.select("name", "grid").iter_rows() if family(own[0]) in _ROWWISE)
        steps.append(grouped((name, math.prod(unpack_grid(grid))) for name, grid in rowwise))
    growing = 0
    for name, blocks in steps[0].items():
        if all(len(step[name]) == len(blocks) for step in steps):
            counts = np.sort([step[name] for step in steps], axis=1)
            added = np.diff(counts, axis=0)
            # One position more is a small part of a prompt, and grids are rounded up to whole blocks.
            steady = (added.min(axis=0) > 0) & (np.ptp(added, axis=0) <= 1) & (2 * added.max(axis=0) < counts[0])
            growing += int(steady.sum())
    return growing > MIN_GROWING_SHARE * sum(map(len, steps[0].values()))
