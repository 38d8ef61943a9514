"""A gain, predicted or measured."""

from dataclasses import dataclass
from typing import Literal

Method = Literal["replay", "estimate", "what_if", "ceiling", "measured"]
BOUNDING_METHODS = ("what_if", "ceiling")  # these predict no range, only the most that can be gained


@dataclass(frozen=True, kw_only=True)
class Speedup:
    """The time before over the time after."""

    expected: float
    low: float
    high: float
    method: Method
    """A what-if is the gain at an assumed factor, and its `high` is a ceiling. No fix of its kind exceeds a ceiling."""
