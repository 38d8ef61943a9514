"""What an engine's host was doing while the GPU waited for it."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache

import numpy as np

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.engines import HOST_WORK, Setting
from nsys_diagnose.core import blocks
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.topics.lines.locating import NO_SAMPLE, nearest_samples

MOMENTS = 1_000  # a share is then good to about two points
HOST_REASONS = (Reason.HOST_WORK, Reason.AFTER_SYNC, Reason.DISPATCH, Reason.HOST_COLLECTIVE, Reason.SLOW_CALL)
UNNAMED = "not named"
SETTINGS: dict[str, Setting] = {
    "detokenising": "detokenising",
    "sampling": "sampling",
}
_KINDS = [*HOST_WORK, UNNAMED]


@cache
def _rank(function: str) -> int:
    return next(
        (rank for rank, pattern in enumerate(HOST_WORK.values()) if re.search(pattern, function)), len(HOST_WORK)
    )


def host_time(timeline: Timeline, idle: Iterable[tuple[int, Spans]]) -> dict[str, int]:
    """Divides each thread's `idle` time by its stacks and ranges, the largest part first. Empty if they say nothing."""
    waits = [(thread, spans) for thread, spans in idle if len(spans)]
    slot_ns, times_ns = sum(spans.total_ns for _, spans in waits) / MOMENTS, Counter[str]()
    named = [KeyedSpans.cover(catalogue.named(timeline.host.ranges, "label", own)) for own in HOST_WORK.values()]
    for thread, spans in waits:
        count = max(round(spans.total_ns / slot_ns), 1)
        offsets_ns = ((np.arange(count) + 0.5) * spans.total_ns / count).astype(np.int64)
        rows = np.searchsorted(spans.reached_ns, offsets_ns, "right")
        moments_ns = blocks.taken(spans.end_ns, rows) - blocks.taken(spans.reached_ns, rows) + offsets_ns
        ids = nearest_samples(timeline.python_samples, np.full(count, thread), moments_ns)
        ranks, sampled = np.full(count, len(HOST_WORK)), ids != NO_SAMPLE
        if sampled.any():
            stacks = timeline.host.stacks.python_stacks(ids[sampled].tolist())
            ranks[sampled] = [min((_rank(own.function) for own in stack), default=len(HOST_WORK)) for stack in stacks]
        for rank, ranges in enumerate(named):
            ranks[ranges[thread].contains(moments_ns) & (ranks > rank)] = rank
        for rank, hits in enumerate(np.bincount(ranks).tolist()):
            times_ns[_KINDS[rank]] += round(hits * spans.total_ns / count)
    return dict((+times_ns).most_common()) if set(+times_ns) - {UNNAMED} else {}
