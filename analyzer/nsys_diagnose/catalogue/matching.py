"""Match names by their whole words, so that `adam` is not in `hadamard`, nor `data` in `metadata`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.model.errors import OptionError

# A word ends between the two groups of each: allReduce, RMSNorm, conv2 and 2d.
_WORD_BREAKS = (r"([a-z])([A-Z])", r"([A-Z])([A-Z][a-z])", r"([A-Za-z])([0-9])", r"([0-9])([A-Za-z])")
_SEPARATORS = r"[\W_]+"
MAX_NAMES_ONE_BY_ONE = 50  # polars compiles six expressions for each query, in which time `re` tries this many
_IGNORED = "-"  # takes the place of an ignored phrase, so that its neighbours do not join up


@lru_cache(maxsize=2**14)  # many patterns are tried on each name
def split_words(name: str) -> str:
    """The name in lower case, with one space between words: `RMSNormKernel_v2` gives `rms norm kernel v 2`."""
    for word_break in _WORD_BREAKS:
        name = re.sub(word_break, r"\1 \2", name)
    return re.sub(_SEPARATORS, " ", name).strip().lower()


def _split_column(names: pl.Expr) -> pl.Expr:
    for word_break in _WORD_BREAKS:
        names = names.str.replace_all(word_break, "${1} ${2}")
    return names.str.replace_all(_SEPARATORS, " ").str.strip_chars().str.to_lowercase()


def _whole_words(phrases: str) -> str:
    return rf"\b(?:{phrases.replace(' ', ' ?')})\b"


@cache
def _compiled(phrases: str) -> re.Pattern[str]:
    return re.compile(_whole_words(phrases))


@dataclass(frozen=True)
class NamePattern:
    """The names that mean one thing. Each field is a regular expression that both `re` and polars accept."""

    phrases: str
    """Must match whole words of `split_words`. Spaces are optional: `all reduce` fits `AllReduce` and `allreduce`."""
    ignoring: str = ""
    """Phrases in which those words mean something else."""
    verbatim: str = ""
    """Also matches, in the name as it is written: for marks such as `::`, which are not words."""

    def __or__(self, other: "NamePattern") -> "NamePattern":
        pairs = (self.phrases, other.phrases), (self.ignoring, other.ignoring), (self.verbatim, other.verbatim)
        return NamePattern(*("|".join(filter(None, pair)) for pair in pairs))

    def in_words(self, words: str) -> bool:
        """Whether a name that is already split matches. `verbatim` plays no part."""
        if self.ignoring:
            words = _compiled(self.ignoring).sub(_IGNORED, words)
        return _compiled(self.phrases).search(words) is not None

    def search(self, name: str) -> bool:
        return self.in_words(split_words(name)) or bool(self.verbatim and re.search(self.verbatim, name, re.I))


def _is_match(names: pl.Expr, pattern: NamePattern | str) -> pl.Expr:
    names = names.cast(pl.String)
    if isinstance(pattern, str):
        return names.str.contains(f"(?i){pattern}")
    words = _split_column(names)
    if pattern.ignoring:
        words = words.str.replace_all(_whole_words(pattern.ignoring), _IGNORED)
    in_words = words.str.contains(_whole_words(pattern.phrases))
    return in_words | _is_match(names, pattern.verbatim) if pattern.verbatim else in_words


def matches(column: str, pattern: NamePattern | str) -> pl.Expr:
    """Whether each row's `column` matches. A string is a regular expression for the name as written, in any case.

    The pattern runs once for each distinct name, not for each row.
    """
    distinct = pl.col(column).unique(maintain_order=True)
    return pl.col(column).is_in(distinct.filter(_is_match(distinct, pattern)).implode())


def named(frame: pl.DataFrame, column: str, pattern: NamePattern | str) -> pl.DataFrame:
    """The rows whose `column` matches. If no name of an Enum does, no row is read."""
    if frame.is_empty():
        return frame
    dtype = frame.schema[column]
    distinct = pl.Series(dtype.categories, dtype=dtype) if isinstance(dtype, pl.Enum) else frame[column].unique()
    if isinstance(pattern, NamePattern) and len(distinct) <= MAX_NAMES_ONE_BY_ONE:
        names = distinct.filter([name is not None and pattern.search(name) for name in distinct])
    else:
        names = distinct.to_frame(column).filter(_is_match(pl.col(column), pattern))[column]
    return frames.filtered(frame, pl.col(column).is_in(names.implode())) if len(names) else frame.clear()


class UserPatterns(NamedTuple):
    """The user's regular expressions, for names that the catalogue lacks."""

    data_loading: str | None
    collectives: str | None


def matches_user_pattern(name: str, pattern: str) -> bool:
    """It goes through polars, whose syntax differs a little from that of `re`, so a pattern means one thing."""
    return bool(pl.Series([name]).str.contains(f"(?i){pattern}").item())


def any_of(given: Iterable[str]) -> str | None:
    """Check each of the user's regular expressions, and join them into one."""
    patterns = list(given)
    for pattern in patterns:
        try:
            if matches_user_pattern("", pattern):
                raise OptionError(f"the pattern {pattern!r} matches every name; make it narrower")
        except (pl.exceptions.PolarsError, UnicodeError) as error:
            raise OptionError(
                f"the pattern {pattern!r} is not a regular expression; escape any of ( [ * + with a backslash"
            ) from error
    return "|".join(f"(?:{pattern})" for pattern in patterns) or None
