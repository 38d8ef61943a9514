"""Choose the stretches of a long run that the page holds event by event."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.intervals import Span, Spans, first_after
from nsys_diagnose.report.timeline.sources import Source, Table

STRETCHES = 32  # about this many are spread over the run, each of whole steps
EVIDENCE_SHARE = 0.5  # of the budget, at most; the rest shows the run as it usually is
INSTANCE_SHARE = 1 / 100  # for each piece of evidence; of one that holds more, both ends are kept
LONG_SHARE = 0.1  # for the longest events, which are kept wherever they are
LONG_PARTS = 4_000  # an event under this part of the run is not seen without zooming in
MAX_STEPS = 20_000  # that can be gone to by number outside the stretches; of more, every so-many
TIME_SAMPLES = 100_000  # of the events' starts, which tell how crowded each part of the run is


class Evidence(NamedTuple):
    span: Span
    share: float = INSTANCE_SHARE
    """The most of the budget that it may take."""


class Crowding:
    """How many events start before a time, and the reverse."""

    def __init__(self, sources: list[Source]) -> None:
        self._starts_ns = [source.start_ns for source in sources]
        self._counts: dict[int, int] = {}
        self.total = sum(map(len, self._starts_ns))
        self._stride = self.total // TIME_SAMPLES + 1
        # Copied one by one, so that their pages can be released in between.
        sampled_ns = [starts_ns[:: self._stride].copy() for starts_ns in self._starts_ns]
        self._sampled_ns = np.sort(np.concatenate(sampled_ns))

    def before(self, times_ns: Ints) -> Ints:
        """Each time is looked up once, since a large job has thousands of sources."""
        new_ns = np.array(sorted({*times_ns.tolist()} - self._counts.keys()), dtype=np.int64)
        if len(new_ns):
            counts = np.sum([starts_ns.searchsorted(new_ns) for starts_ns in self._starts_ns], axis=0)
            self._counts.update(zip(new_ns.tolist(), counts.tolist(), strict=True))
        return np.array([self._counts[time_ns] for time_ns in times_ns.tolist()], dtype=np.int64)

    def within(self, spans: Spans) -> Ints:
        return self.before(spans.end_ns) - self.before(spans.start_ns)

    def time_of(self, counts: Ints) -> Ints:
        return self._sampled_ns[np.clip(counts // self._stride, 0, len(self._sampled_ns) - 1)]


def _ends(crowding: Crowding, span: Span, count: int) -> Spans:
    """All of `span` if it holds no more than `count` events; otherwise its beginning and its end."""
    first, last = crowding.before(np.array(span))
    if last - first <= count:
        return Spans.of([span.start_ns], [span.end_ns])
    head_ns, tail_ns = np.clip(crowding.time_of(np.array([first + count // 2, last - count // 2])), *span)
    return Spans.of([span.start_ns, tail_ns], [head_ns, span.end_ns])


def _spread(count: int) -> Ints:
    """For each of `count` places a turn, such that the first few turns lie evenly among them."""
    turns: Ints = np.argsort(np.argsort(np.arange(count) * (np.sqrt(5) - 1) / 2 % 1))
    return turns


def _pieces(crowding: Crowding, run: Span, step_edges_ns: Ints, budget: int) -> Spans:
    """The run in pieces of about equal count, cut between steps unless a step is too large for that."""
    cuts_ns = crowding.time_of(np.arange(0, crowding.total, max(budget // STRETCHES, 1)))
    if len(step_edges_ns) > 1:
        first, last = crowding.before(step_edges_ns[[0, -1]])
        if (last - first) / (len(step_edges_ns) - 1) <= budget * (1 - EVIDENCE_SHARE - LONG_SHARE):
            inside = (cuts_ns > step_edges_ns[0]) & (cuts_ns < step_edges_ns[-1])
            snapped_ns = first_after(step_edges_ns, cuts_ns[inside])
            cuts_ns = np.concatenate([cuts_ns[~inside], snapped_ns, step_edges_ns[[0, -1]]])
    cuts_ns = np.unique(np.append(cuts_ns, run))
    return Spans.of(cuts_ns[:-1], cuts_ns[1:])


def detailed_stretches(
    crowding: Crowding, run: Span, window: Span, step_edges_ns: Ints, evidence: Iterable[Evidence], budget: int
) -> Spans:
    """The evidence in its order, then pieces from all over the window, then from the rest of the run."""
    kept, used = Spans.of(), 0
    for span, share in evidence:
        wider = Spans.merge([kept, _ends(crowding, span & run, int(share * budget))])
        if (count := int(crowding.within(wider).sum())) <= EVIDENCE_SHARE * budget:
            kept, used = wider, count
    pieces = _pieces(crowding, run, step_edges_ns, budget)
    tagged = Spans.of(pieces.start_ns, pieces.end_ns, np.arange(len(pieces))) - kept
    counts = np.bincount(tagged.tag, crowding.within(tagged), len(pieces))
    order = np.lexsort((_spread(len(pieces)), (pieces.end_ns <= window.start_ns) | (pieces.start_ns >= window.end_ns)))
    fitting = order[np.cumsum(counts[order]) <= budget * (1 - LONG_SHARE) - used]
    return Spans.merge([kept, pieces[np.sort(fitting)]]).complement(run).complement(run)


def _long_rows(sources: list[Source], run: Span, count: int) -> tuple[list[Ints], int]:
    """The rows of about the `count` longest events, and a length that no other event reaches."""
    least_ns = run.length_ns // LONG_PARTS + 1
    rows = [
        blocks.rows_where(lambda start, end: end - start >= least_ns, source.start_ns, source.end_ns)
        for source in sources
    ]
    lengths_ns = [source.end_ns[own] - source.start_ns[own] for source, own in zip(sources, rows, strict=True)]
    if sum(map(len, rows)) > count:
        least_ns = int(np.sort(np.concatenate(lengths_ns))[-count - 1]) + 1
    return [own[length_ns >= least_ns] for own, length_ns in zip(rows, lengths_ns, strict=True)], least_ns


def kept_rows(sources: list[Source], stretches: Spans, run: Span, budget: int) -> list[Ints]:
    """For each source: the events that reach into a stretch, the long ones, and the launches and ranges of both."""
    long_rows, long_ns = _long_rows(sources, run, int(LONG_SHARE * budget))
    kept = [np.zeros(source.events.height, dtype=np.bool_) for source in sources]
    for source, flags, long in zip(sources, kept, long_rows, strict=True):
        start_ns, end_ns = source.start_ns, source.end_ns
        firsts, lasts = (np.searchsorted(start_ns, times) for times in (stretches.start_ns - long_ns, stretches.end_ns))
        for first, last, from_ns in zip(firsts, lasts, stretches.start_ns, strict=True):
            flags[first:last] |= end_ns[first:last] >= from_ns
        flags[long] = True
        if source.table in (Table.SEGMENTS, Table.STEPS, Table.OTHER_STEPS):
            flags[:: len(flags) // min(MAX_STEPS, budget // STRETCHES + 1) + 1] = flags[-1] = True

    on_gpus = [(source, flags) for source, flags in zip(sources, kept, strict=True) if source.table == Table.OPS]
    launches = np.concatenate([column(source.events, "call")[flags] for source, flags in on_gpus])
    launches, early_ns = launches[launches >= 0], np.empty(0, dtype=np.int64)
    for source, flags in zip(sources, kept, strict=True):
        if source.table == Table.CALLS:
            early_ns = np.sort(source.start_ns[launches[~flags[launches]]])
            flags[launches] = True
        elif source.table == Table.RANGES and len(early_ns):
            flags |= first_after(early_ns, source.start_ns) < source.end_ns
    return [np.flatnonzero(flags) for flags in kept]
