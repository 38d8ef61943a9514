"""`KeyedSpans` gives for all keys at once what `Spans` gives for each."""

import tracemalloc
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from nsys_diagnose.core import keyed
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.model.nesting import ThreadRanges

KEYS = (3, 2**40, 2**40 + 1)
ASKED = (0, 5, *KEYS, 2**41)  # also keys that have no intervals


def listed(spans):
    return list(zip(spans.start_ns.tolist(), spans.end_ns.tolist(), spans.tag.tolist(), strict=True))


@pytest.mark.parametrize("endless", [False, True], ids=["lanes of times", "lanes of ranks"])
@pytest.mark.parametrize("seed", range(20))
def test_all_keys_at_once_are_each_key_alone(seed, endless, monkeypatch):
    monkeypatch.setattr(keyed, "MANY_ROWS", seed)
    draw = np.random.default_rng(seed)
    key, start = draw.choice(KEYS, 24), draw.integers(-50, 50, 24)
    end = start + draw.integers(0, 12, 24)
    if endless:
        start[start.argmin()], end[end.argmax()] = -FOREVER_NS, FOREVER_NS
    whole = KeyedSpans.union(key, start, end, np.arange(24))
    each = {own: Spans.union(start[key == own], end[key == own], np.flatnonzero(key == own)) for own in ASKED}
    assert {own: listed(whole[own]) for own in ASKED} == {own: listed(spans) for own, spans in each.items()}

    edges = np.sort(draw.integers(-70, 70, 80))
    spans = Spans.of(edges[:-1], edges[1:], np.arange(79))
    asking = draw.choice(ASKED, len(spans))
    parts = [spans[[row]] & each[own] for row, own in enumerate(asking)]
    assert listed(whole.parts_of(asking, spans)) == listed(Spans.merge(parts))
    assert whole.covered_between(asking, spans.start_ns, spans.end_ns).tolist() == [part.total_ns for part in parts]
    assert np.bincount(*replace(whole, tag=np.arange(len(whole))).overlaps(asking, spans), len(whole)).tolist() == [
        (spans[asking == own] & each[own][[row]]).total_ns for own in KEYS for row in range(len(each[own]))
    ]
    assert whole.tags_at(asking, spans.start_ns, -1).tolist() == [
        next((tag for first, last, tag in listed(each[own]) if first <= time <= last - 1), -1)
        for own, time in zip(asking, spans.start_ns, strict=True)
    ]
    assert {own: listed((whole & spans)[own]) for own in KEYS} == {own: listed(each[own] & spans) for own in KEYS}


def test_in_an_overlay_the_earlier_set_holds():
    parts = [Spans.of([4], [6], 0), Spans.of([0, 8], [5, 9], 1), Spans.of([2], [12], 2)]
    assert listed(Spans.overlay(parts)) == [(0, 4, 1), (4, 6, 0), (6, 8, 2), (8, 9, 1), (9, 12, 2)]


def test_ranges_nest_only_within_their_thread():
    rows = [(2, 0, 100), (1, 10, 50), (2, 20, 30), (1, 20, 30)]
    tree = ThreadRanges(pl.DataFrame(rows, ["thread", "start_ns", "end_ns"], orient="row"))
    assert tree.parent.tolist() == [-1, -1, 0, 1]
    assert listed(tree.flat[1]) == [(10, 20, 1), (20, 30, 3), (30, 50, 1)]


def test_overlaps_takes_memory_for_the_spans_and_not_for_each_key_again():
    keys, start_ns = np.arange(500).repeat(40), np.arange(20_000) * 10
    ours, spans = KeyedSpans.union(keys, start_ns, start_ns + 4), Spans.union(start_ns + 2, start_ns + 6)
    tracemalloc.start()
    try:
        assert ours.overlaps(keys, spans)[1].sum() == 2 * len(keys)
        assert tracemalloc.get_traced_memory()[1] < 50 * keys.nbytes
    finally:
        tracemalloc.stop()
