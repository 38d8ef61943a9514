"""Match each collective kernel with the same collective on other GPUs."""

import numpy as np
import polars as pl

from nsys_diagnose.arrays import Ints, column, groups
from nsys_diagnose.trace import OpKind
from nsys_diagnose.units import US

PARTNER_SLACK_NS = 1_000 * US  # the ranks of one collective finish within this of each other


def last_arrivals(ops: pl.DataFrame) -> tuple[Ints, Ints]:
    """The rows of collectives that have partners, and for each the row of the last of them to start.

    Partners have one name, overlap, and end together: none can finish before the last has arrived.
    """
    rows = np.flatnonzero(column(ops, "kind") == OpKind.COLLECTIVE)
    start_ns, end_ns, gpu = (column(ops, name)[rows] for name in ("start_ns", "end_ns", "gpu"))
    last, matched = np.arange(len(rows)), np.zeros(len(rows), dtype=np.bool_)
    for _, named in groups(column(ops, "name")[rows]):
        for own_gpu, own in groups(gpu[named]):
            theirs = named[own][np.argsort(end_ns[named[own]], kind="stable")]
            asking = named[gpu[named] != own_gpu]
            nearest = theirs[np.searchsorted(end_ns[theirs][:-1] + np.diff(end_ns[theirs]) // 2, end_ns[asking])]
            meets = (start_ns[nearest] < end_ns[asking]) & (start_ns[asking] < end_ns[nearest])
            meets &= np.abs(end_ns[nearest] - end_ns[asking]) <= PARTNER_SLACK_NS
            asking, nearest = asking[meets], nearest[meets]
            matched[asking] = True
            later = start_ns[nearest] > start_ns[last[asking]]
            last[asking[later]] = nearest[later]
    return rows[matched], rows[last[matched]]
