"""Choose the stretches of a sample, so that it is the run in miniature.

The run is cut into strata of equally many operations, and each gives one stretch. Where in its stratum a stretch lies
is chosen so that the sample has the run's own shares of busy time, of each kind of work, and of short and long gaps.
The first and last stretches are the run's own beginning and end, which tell set-up and tear-down from the workload.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nsys_diagnose.core.arrays import Floats, Ints
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.model.stretches import Cut, Edge, SamplePlan, Survey
from nsys_diagnose.readers.nsys.sampling.survey import ELAPSED, FIRST_GAP_CLASS, Profile, gap_classes

STRETCH_OPS = 250_000  # a hundred steps of a large model, so that what recurs every few steps shows between two seams
MIN_STRATA = 3
END_OPS = 60_000  # in the first stretch, enough for set-up and warm-up; as many are in the last
INNER_SHARE = 0.75  # of those two, what is taken for workload when the sample is balanced
SLACK_SHARE = 1 / 8  # of a stretch, read beyond each of its ends, so that it can be cut at the same point of a step
MIN_STRETCH_CELLS = 16  # fewer are no stretch: in a short trace a cell is one operation
MAX_SHARE = 0.6  # of a stratum; a longer stretch has too few places to choose from
LENGTH_SHARES = (1, 0.96, 0.92, 0.88, 0.84, 0.8)  # a stall that recurs fits a sample only so many whole times
SHORTER_COST = 0.01  # a sample shorter by a tenth must fit the run better by a tenth of this, in shares
EDGE_RISK = 0.25  # the chance that moving an edge takes in, or leaves out, a stall that lies in its slack
SWEEPS = 4  # of moving each stretch in turn; later ones change next to nothing
MIN_GAP_WEIGHT = 0.02  # of the sample; a gap that would weigh less cannot move a share by two points
MIN_EXPECTED_GAPS = 2  # with fewer of its size due in the sample, whether it holds one would decide the verdict


class _Fit(NamedTuple):
    firsts: Ints
    length: int
    misfit: float


def _rare_gaps(gaps: Spans, profile: Profile, share: float) -> Spans:
    length_ns = gaps.length_ns
    as_long = len(length_ns) - np.searchsorted(np.sort(length_ns), length_ns // 2)
    weighty = length_ns >= MIN_GAP_WEIGHT * share * profile.cells_ns[:, ELAPSED].sum()
    return gaps[weighty & (as_long * share < MIN_EXPECTED_GAPS)]


def _places(stratum: tuple[int, int], length: int, rare: Spans) -> Ints:
    """The cells at which a stratum's stretch may begin. It holds the longest rare gap, well away from its ends."""
    low, high = stratum[0], stratum[1] - length
    if len(inside := rare[(rare.tag >= stratum[0]) & (rare.tag < stratum[1])]):
        cell = int(inside.longest(1).tag[0])
        low, high = np.clip([cell - 3 * length // 4, cell - length // 4], low, high).tolist()
    return np.arange(low, high + 1)


def _edge_risks(before_ns: Floats, firsts: Ints, length: int, slack: int) -> Floats:
    """The square of the error to expect from cutting a stretch not quite at its edges."""
    edges = np.array([firsts, firsts + length])
    low, high = (before_ns[np.clip(edges + by, 0, len(before_ns) - 1), ELAPSED] for by in (-slack, slack))
    risks: Floats = EDGE_RISK * np.square(high - low - np.median(high - low)).sum(axis=0)
    return risks


def _fit(before_ns: Floats, strata: list[tuple[int, int]], length: int, slack: int, rare: Spans) -> _Fit:
    """Keeps the running error small too, so that one phase of the run does not make up for another.

    The others make up for the inner parts of the first and last stretches.
    """
    (low, _), (_, high), inner = strata[0], strata[-1], int(INNER_SHARE * strata[0][0])
    share = (length * len(strata) + 2 * inner) / (high - low + 2 * inner)
    ends_ns = (1 - share) * (before_ns[low] - before_ns[low - inner] + before_ns[high + inner] - before_ns[high])
    places = [_places(stratum, length, rare) for stratum in strata]
    risks = [_edge_risks(before_ns, firsts, length, slack) for firsts in places]
    errors_ns = [
        before_ns[firsts + length]
        - before_ns[firsts]
        - share * (before_ns[end] - before_ns[first])
        + ends_ns / len(strata)
        for firsts, (first, end) in zip(places, strata, strict=True)
    ]
    weights = np.append(np.full(len(strata) - 1, 1 / len(strata)), 1)
    rows, chosen_ns = [0] * len(strata), np.zeros((len(strata), before_ns.shape[1]))
    for _ in range(SWEEPS):
        for number, options_ns in enumerate(errors_ns):
            chosen_ns[number] = 0
            others_ns = np.average(np.cumsum(chosen_ns, axis=0)[number:], axis=0, weights=weights[number:])
            rows[number] = int(np.argmin(np.square(options_ns + others_ns).sum(axis=1) + risks[number]))
            chosen_ns[number] = options_ns[rows[number]]
    square = np.square(chosen_ns.sum(axis=0)).sum() + sum(own[row] for own, row in zip(risks, rows, strict=True))
    misfit = np.sqrt(square) / max(share * before_ns[-1, ELAPSED], 1)
    return _Fit(np.array([firsts[row] for firsts, row in zip(places, rows, strict=True)]), length, misfit)


def _cut_idle(rare: Spans, stretches: list[tuple[int, int]], strata: list[tuple[int, int]], share: float) -> Spans:
    """The rare gaps of a stretch keep as much as stands for all those of its stratum."""
    cuts = []
    for stretch, stratum in zip(stretches, strata, strict=True):
        own, every = (rare[(rare.tag >= first) & (rare.tag < end)] for first, end in (stretch, stratum))
        kept_ns = (own.length_ns * min(share * every.total_ns / max(own.total_ns, 1), 1)).astype(np.int64)
        cuts.append(Spans.of(own.start_ns + (kept_ns + 1) // 2, own.end_ns - (kept_ns + 1) // 2))
    return Spans.merge(cuts)


def _edge(survey: Survey, profile: Profile, cell: int, slack: int, rare: Spans) -> Edge:
    """It may not move across a rare gap."""
    low = int(rare.tag[rare.tag < cell].max(initial=cell - slack - 1)) + 1
    high = int(rare.tag[rare.tag >= cell].min(initial=cell + slack))
    low_ns, host_ns, high_ns = profile.launched_ns.take([low, cell, high], mode="clip").tolist()
    return Edge(Cut(host_ns, int(survey.edges_ns[cell])), Span(low_ns, high_ns))


def _read(edges_ns: Ints, stretches: list[tuple[int, int]], slack: int, margin_ns: float | None) -> Spans:
    start_ns, end_ns = edges_ns.take(np.array(stretches) + np.array([-slack, slack]), mode="clip").T
    start_ns[0] -= int(margin_ns or edges_ns[slack] - edges_ns[0])
    end_ns[-1] += int(margin_ns or edges_ns[-1] - edges_ns[-1 - slack])
    return Spans.union(start_ns, end_ns + 1)


def choose_sample(survey: Survey, profile: Profile, read_share: float, margin_ns: float | None) -> SamplePlan | None:
    """None if there are too few operations to sample.

    `margin_ns` is read before the first operation and after the last. With None, the slack of a stretch is.
    """
    cell_count = len(profile.cells_ns)
    wanted = min(read_share / (1 + 2 * SLACK_SHARE), MAX_SHARE) * cell_count
    count = max(int(wanted * profile.cell_ops // STRETCH_OPS), MIN_STRATA)
    end_length = min(int(wanted / (count + 1) / 2), -(-END_OPS // profile.cell_ops))
    if (length := int((wanted - 2 * end_length) / count)) < MIN_STRETCH_CELLS or not end_length:
        return None
    slack = max(round(SLACK_SHARE * length), 1)
    strata = list(pairwise(np.linspace(end_length, cell_count - end_length, count + 1).astype(np.int64).tolist()))

    rare, cells_ns = _rare_gaps(survey.gaps, profile, wanted / cell_count), profile.cells_ns.copy()
    for cell, gap_class, length_ns in zip(rare.tag, gap_classes(rare.length_ns), rare.length_ns, strict=True):
        cells_ns[cell, [ELAPSED, FIRST_GAP_CLASS + gap_class]] -= length_ns
    before_ns = np.pad(np.cumsum(cells_ns, axis=0), ((1, 0), (0, 0)))
    fits = (_fit(before_ns, strata, round(length * part), slack, rare) for part in LENGTH_SHARES)
    fit = min(fits, key=lambda fit: fit.misfit - SHORTER_COST * fit.length / length)

    head, tail = (0, end_length), (cell_count - end_length, cell_count)
    stretches = [head, *((first, first + fit.length) for first in fit.firsts.tolist()), tail]
    cut_idle = _cut_idle(rare, stretches, [head, *strata, tail], (fit.length * count + 2 * end_length) / cell_count)
    # The first and last stretches are short, and must keep the warm-up and the end of the loop.
    slacks = [min(slack, end_length // 4), *[slack] * len(strata), min(slack, end_length // 4)]
    seams = tuple(
        (_edge(survey, profile, end, slacks[number], rare), _edge(survey, profile, first, slacks[number + 1], rare))
        for number, ((_, end), (first, _)) in enumerate(pairwise(stretches))
        if end < first
    )
    on_host, on_gpu = (
        _read(edges_ns, stretches, slack, margin_ns) - cut_idle for edges_ns in (profile.launched_ns, survey.edges_ns)
    )
    return SamplePlan(survey, on_host, on_gpu, seams, cut_idle)
