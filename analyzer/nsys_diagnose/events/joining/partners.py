"""Find the calls or kernels of several ranks that take part in one exchange."""

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Flags, Ints, groups, nearest_rows
from nsys_diagnose.core.units import US

PARTNER_SLACK_NS = 1_000 * US  # the ranks of one collective finish within this of each other
SKEW_NEIGHBOURS = 51  # collectives; enough to outvote uneven ends, and few enough to follow a drift
MAX_PARTNERS = 16  # that an event looks for itself, which keeps the work linear in the ranks


def clock_skews(end_ns: Ints, clock: Ints, limit_ns: int) -> Ints:
    """For each event, how far its clock is still ahead of the first clock, if that is within the limit.

    Partners end together, so a steady difference between their ends is clock error. A few microseconds of it, summed
    over thousands of collectives, would pass for waiting.
    """
    skews_ns = np.zeros(len(end_ns), dtype=np.int64)
    by_clock = [rows for _, rows in groups(clock)]
    first_ns = np.sort(end_ns[by_clock[0]]) if by_clock else end_ns
    for rows in by_clock[1:]:
        apart_ns = end_ns[rows] - first_ns[nearest_rows(first_ns, end_ns[rows])]
        usual_ns = pl.Series(apart_ns).rolling_median(SKEW_NEIGHBOURS, min_samples=1, center=True).to_numpy()
        skews_ns[rows] = np.where(np.abs(usual_ns) <= limit_ns, usual_ns, 0)
    return skews_ns


def _keep_latest(latest: Ints, start_ns: Ints, rows: Ints, candidates: Ints) -> None:
    """At each of `rows`, which may repeat, the one of its candidates and its present value that starts last."""
    latest_ns = start_ns[latest[rows]]
    later = start_ns[candidates] > latest_ns
    order = np.argsort(start_ns[candidates[later]], kind="stable")
    latest[rows[later][order]] = candidates[later][order]


def _own_candidate(theirs_ns: Ints, ends_ns: Ints, rank: Ints) -> tuple[Ints, Ints]:
    """For each end, in order by rank and time: the nearest of `theirs_ns`, and the one to prefer to that.

    A long collective can end nearer to the other rank's next, short one. That has a nearer partner of its own.
    """
    nearest = nearest_rows(theirs_ns, ends_ns)
    apart_ns = theirs_ns[nearest] - ends_ns
    side = np.where(apart_ns > 0, 1, -1)
    rival, beyond = (np.clip(np.arange(len(rank)) + step, 0, len(rank) - 1) for step in (side, -side))
    other = np.clip(nearest - side, 0, len(theirs_ns) - 1)
    is_taken = (rank[rival] == rank) & (nearest[rival] == nearest) & (np.abs(apart_ns[rival]) < np.abs(apart_ns))
    is_free = (rank[beyond] != rank) | (nearest[beyond] != other)
    return nearest, np.where(is_taken & is_free, other, nearest)


def partners(start_ns: Ints, end_ns: Ints, rank: Ints, name: Ints) -> tuple[Ints, Ints]:
    """The events that have partners, and for each the last of them to start.

    Partners have one name, overlap, and end together: none can finish before the last has arrived. In a large group,
    every event meets the first ranks, and learns from them who came last.
    """
    last, heard_of = np.arange(len(rank)), np.arange(len(rank))
    counts, first_met = np.zeros(len(rank), dtype=np.int32), np.arange(len(rank))

    def can_meet(own: Ints, other: Ints) -> Flags:
        overlaps: Flags = (start_ns[other] < end_ns[own]) & (start_ns[own] < end_ns[other])
        overlaps &= np.abs(end_ns[other] - end_ns[own]) <= PARTNER_SLACK_NS
        return overlaps

    for _, named in groups(name):
        seeking = named[np.lexsort((end_ns[named], rank[named]))]
        for partner, on_rank in groups(rank[named]):
            theirs = named[on_rank][np.argsort(end_ns[named[on_rank]], kind="stable")]
            asking = seeking[rank[seeking] != partner]
            nearest, own = (theirs[rows] for rows in _own_candidate(end_ns[theirs], end_ns[asking], rank[asking]))
            nearest = np.where(can_meet(asking, own), own, nearest)
            overlaps = can_meet(asking, nearest)
            asking, nearest = asking[overlaps], nearest[overlaps]
            first_met[asking] = np.where(counts[asking] == 0, nearest, first_met[asking])
            counts[asking] += 1
            _keep_latest(last, start_ns, asking, nearest)
            _keep_latest(heard_of, start_ns, nearest, asking)
            if not len(seeking := seeking[counts[seeking] < MAX_PARTNERS]):
                break
    full = np.flatnonzero(counts == MAX_PARTNERS)
    told = heard_of[first_met[full]]
    in_time = start_ns[told] < end_ns[full]
    _keep_latest(last, start_ns, full[in_time], told[in_time])
    return np.flatnonzero(counts), last[counts > 0]
