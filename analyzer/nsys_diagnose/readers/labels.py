"""The label of a range: its name without the counters and other values that a program puts into it."""

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Flags, column

MAX_LABELS = 10_000  # no program has this many kinds of range, so with more, the names hold values
# A word in fewer of the labels than this is a value. The later shares are for values that are made of common words.
RARE_WORD_SHARES = (0.001, 0.05, 1)
MIN_ALIKE = 100  # labels that differ only in such words; fewer are names of their own, however rare
MIN_NOTABLE_SHARE = 0.001  # of the run; a range this long can matter to a finding, by its name

_WORD = r"[^\W_]"
_NAME, _LABEL = pl.col("name"), pl.col("label")


def _without_counters(names: pl.Series) -> pl.Series:
    """A number is a counter if it is all that tells two names apart."""
    counted = _NAME.str.replace_all(r"#?\b\d+\b|\d+$", "#").str.replace_all(r"_\d+", "_#")
    frame = names.to_frame("name").with_columns(label=counted)
    distinct = frame.filter(_LABEL.str.contains("#", literal=True)).filter(_NAME.is_first_distinct())["label"]
    shared = distinct.filter(distinct.is_duplicated()).unique()
    return frame.select(pl.when(_LABEL.is_in(shared.implode())).then(_LABEL).otherwise(_NAME)).to_series()


def _without_rare_words(labels: pl.Series, first: pl.Series, share: float, notable: Flags) -> pl.Series:
    """`first` marks one of each label. A `notable` one stays if no word would be left: `warmup` among bare keys."""
    pieces = labels.str.extract_all(r"[\W_]+|[^\W_]+")
    counts = pieces.filter(first).explode().rename("piece").value_counts()
    kept = counts.filter((pl.col("count") > share * int(first.sum())) | ~pl.col("piece").str.contains(_WORD))["piece"]
    folded = pieces.list.eval(pl.when(pl.element().is_in(kept.implode())).then(pl.element()).otherwise(pl.lit("#")))
    frame = pl.DataFrame({"name": labels, "label": folded.list.join(""), "first": first, "notable": notable})
    folds = (pl.col("first").sum().over("label") >= MIN_ALIKE) & (_LABEL.str.contains(_WORD) | ~pl.col("notable"))
    return frame.select(pl.when(folds).then(_LABEL).otherwise(_NAME)).to_series()


def _notable(ranges: pl.DataFrame, place: pl.Series, count: int) -> Flags:
    start_ns, end_ns = column(ranges, "start_ns"), column(ranges, "end_ns")
    run_ns = int(end_ns.max()) - int(start_ns.min()) if ranges.height else 0
    return np.bincount(place.to_numpy(), end_ns - start_ns, count) >= MIN_NOTABLE_SHARE * run_ns


def range_labels(ranges: pl.DataFrame, place: pl.Series, names: pl.Series) -> pl.Series:
    """For each of `ranges`, which has its `place` in `names`, its name with # for each value."""
    labels = _without_counters(names)
    first = labels.is_first_distinct()
    for share in RARE_WORD_SHARES:
        if first.sum() > MAX_LABELS:
            labels = _without_rare_words(labels, first, share, _notable(ranges, place, len(names)))
            first = labels.is_first_distinct()
    return labels.cast(pl.Enum(labels.filter(first).sort())).gather(place).alias("label")
