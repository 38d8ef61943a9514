"""Where to cut two stretches so that the second goes on as the first would have: at the same point of a step.

Nothing is known of steps yet. The launches around the two edges are laid over each other where their names agree best,
and the cut is made where the host is least far ahead of the GPU, so that one shift in time fits both.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.analysis.timeline.launches import NO_CALL, in_launch_order
from nsys_diagnose.core.arrays import Ints, column, run_starts
from nsys_diagnose.core.units import US
from nsys_diagnose.model.stretches import Edge

MAX_COMPARED = 2**16  # launches on each side of an edge; the longest real steps have about as many
MOVE_COST = 0.05  # moving an edge through all its slack must gain this share of agreeing launches
CONTEXT = 9  # launches around a cut that must agree, so that it parts no kernel from its neighbours
LEAD_SLACK_NS = 50 * US  # leads that differ by less than this are equally good
_GOLDEN_TURN = 2 * np.pi * (5**0.5 - 1) / 2  # spreads the codes of names evenly around a circle


class Cut(NamedTuple):
    """A launch: when the host makes it, and when the GPU begins it."""

    host_ns: int
    gpu_ns: int


class Launches(NamedTuple):
    """Those of one process on one GPU, in their order. A graph is one launch."""

    names: Ints
    host_ns: Ints
    gpu_ns: Ints
    reach_ns: Ints
    """The latest start so far, which unlike `gpu_ns` is sorted."""


def busiest_launches(ops: pl.DataFrame, calls: pl.DataFrame) -> Launches:
    """`ops` has `call`."""
    counts = ops.select("gpu", "pid", "call").filter(pl.col("call") != NO_CALL).group_by("gpu", "pid").len()
    gpu, pid, _ = counts.sort("len", "gpu", "pid").row(-1) if counts.height else (0, 0, 0)
    own = ops.select("gpu", "pid", "call", "name", "start_ns").filter(gpu=gpu).rechunk()
    own = in_launch_order(own, pid, "name", "start_ns")
    first = run_starts(column(own, "call"))
    names, call, gpu_ns = (column(own, name)[first] for name in ("name", "call", "start_ns"))
    return Launches(names, column(calls, "start_ns")[call], gpu_ns, np.maximum.accumulate(gpu_ns))


def _around(launches: Launches, edge: Edge) -> tuple[Ints, int]:
    """The positions within an edge's slack, and its own place among them."""
    low, high = np.searchsorted(launches.reach_ns, (edge.slack.start_ns, edge.slack.end_ns + 1)).tolist()
    at = int(np.searchsorted(launches.reach_ns, edge.time_ns))
    low = max(low, at - MAX_COMPARED)
    return np.arange(low, min(high, at + MAX_COMPARED)), min(at, high - 1) - low


def _best_offset(ours: Ints, theirs: Ints, nominal: int) -> int:
    """The offset at which `theirs[i + offset]` is most often `ours[i]`, by cross-correlation."""

    def spectrum(names: Ints) -> NDArray[np.complex128]:
        return np.fft.fft(np.exp(1j * _GOLDEN_TURN * names), size)

    size, shorter = 2 ** (len(ours) + len(theirs)).bit_length(), min(len(ours), len(theirs))
    offsets = np.arange(1 - len(ours), len(theirs))
    overlap = np.minimum(len(ours), len(theirs) - offsets) - np.maximum(-offsets, 0)
    agreement = np.fft.ifft(spectrum(theirs) * spectrum(ours).conj()).real[offsets] / overlap
    cost = MOVE_COST * 2 * np.abs(offsets - nominal) / shorter - agreement.round(6)
    return int(offsets[np.argmin(np.where(2 * overlap >= shorter, cost, np.inf))])


def find_cuts(launches: Launches, end: Edge, beginning: Edge) -> tuple[Cut, Cut]:
    """The first launch that the earlier stretch leaves out, and the one of the later stretch that takes its place."""
    (ours, our_edge), (theirs, their_edge) = _around(launches, end), _around(launches, beginning)
    if not len(ours) or not len(theirs):
        return Cut(end.time_ns, end.time_ns), Cut(beginning.time_ns, beginning.time_ns)
    offset = _best_offset(launches.names[ours], launches.names[theirs], their_edge - our_edge)
    places = np.arange(max(-offset, 0), min(len(ours), len(theirs) - offset))
    ours, theirs = ours[places], theirs[places + offset]
    differing = np.convolve(launches.names[ours] != launches.names[theirs], np.ones(CONTEXT))
    differing = differing[CONTEXT // 2 :][: len(places)]
    lead_ns = np.maximum(*(launches.gpu_ns[rows] - launches.host_ns[rows] for rows in (ours, theirs)))
    fitting = differing == differing.min()
    least_ns = lead_ns[fitting].min()
    rows = np.flatnonzero(fitting & (lead_ns <= least_ns + max(least_ns, LEAD_SLACK_NS)))
    row = rows[np.argmin(np.abs(2 * places[rows] - our_edge - their_edge + offset))]
    left, right = (Cut(int(launches.host_ns[at]), int(launches.gpu_ns[at])) for at in (ours[row], theirs[row]))
    return left, right
