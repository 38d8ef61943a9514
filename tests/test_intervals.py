import random

import numpy as np
import polars as pl
import pytest

from nsys_diagnose.core import event_index as events
from nsys_diagnose.core.arrays import MANY_ROWS, groups, translated
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.model.nesting import RangeTree


def random_spans(draw):
    starts = np.array([draw.randrange(100) for _ in range(draw.randrange(12))], dtype=np.int64)
    ends = starts + np.array([draw.randrange(15) for _ in starts], dtype=np.int64)
    return Spans.union(starts, ends), {
        moment for start, end in zip(starts, ends, strict=True) for moment in range(start, end)
    }


def moments(spans):
    listed = [moment for start, end in zip(spans.start_ns, spans.end_ns, strict=True) for moment in range(start, end)]
    assert listed == sorted(set(listed)), "spans must be sorted and disjoint"
    return set(listed)


@pytest.mark.parametrize("seed", range(100))
def test_interval_arithmetic_agrees_with_sets_of_moments(seed):
    draw = random.Random(seed)
    (a, in_a), (b, in_b) = random_spans(draw), random_spans(draw)
    times = np.arange(-5, 120)

    assert moments(a) == in_a
    assert moments(a & b) == in_a & in_b
    assert moments(a - b) == in_a - in_b
    assert moments(Spans.merge([a, b])) == in_a | in_b
    whole = Spans.merge([a, b]).coalesced()
    assert moments(whole) == in_a | in_b and (whole.start_ns[1:] > whole.end_ns[:-1]).all()
    assert moments(a.clip(Span(30, 60))) == in_a & set(range(30, 60))
    assert a.covered_before(times).tolist() == [sum(moment < time for moment in in_a) for time in times]
    assert a.contains(times).tolist() == [time in in_a for time in times]


def test_pieces_keep_their_tag():
    pieces = Spans.of([0, 20], [10, 30], [7, 8]) - Spans.of([4], [6])
    assert (pieces.start_ns.tolist(), pieces.tag.tolist()) == ([0, 6, 20], [7, 7, 8])


def test_nest_finds_the_innermost_range_and_its_parent():
    rows = [("outer", 0, 100), ("first", 10, 20), ("second", 30, 60), ("deep", 40, 50), ("next", 100, 110)]
    tree = RangeTree(pl.DataFrame(rows, schema=["name", "start_ns", "end_ns"], orient="row"))

    assert tree.innermost_at(np.array([-1, 5, 25, 45, 55, 70, 100, 110])).tolist() == [-1, 0, 0, 3, 2, 0, 4, -1]
    assert tree.parent.tolist() == [-1, 0, 0, 2, -1]


@pytest.mark.parametrize("seed", range(20))
def test_the_index_finds_what_a_scan_finds(seed, monkeypatch):
    monkeypatch.setattr(events, "BLOCK_ROWS", 4)
    draw = random.Random(seed)
    starts = sorted(draw.randrange(200) for _ in range(3 * seed))
    rows = [(start, start + draw.choice([0, 1, 3, 3, 3, 150])) for start in starts]
    index = events.EventIndex(pl.DataFrame(rows, schema={"start_ns": pl.Int64, "end_ns": pl.Int64}, orient="row"))
    for start in range(-10, 400, 7):
        span = Span(start, start + draw.choice([1, 20, 400]))
        assert index.overlapping(span).rows() == [row for row in rows if row[0] < span.end_ns and row[1] > start]


@pytest.mark.parametrize(("count", "spacing"), [(0, 1), (3, 5), (50, 2), (50, 2**40)])
def test_few_close_and_scattered_keys_translate_alike(count, spacing):
    mapping = {(number - 4) * spacing: number for number in range(count)}
    keys = [key + off for key in [*mapping, -(2**50), 2**50] for off in (-1, 0, 1)]
    assert translated(np.array(keys), mapping, -7, np.int16).tolist() == [mapping.get(key, -7) for key in keys]


@pytest.mark.parametrize("count", [0, 1, 50, MANY_ROWS])
def test_short_and_long_columns_group_alike(count):
    keys = np.random.default_rng(0).integers(-3, 4, count)
    expected = [(key, np.flatnonzero(keys == key).tolist()) for key in sorted(set(keys.tolist()))]
    assert [(key, rows.tolist()) for key, rows in groups(keys)] == expected
