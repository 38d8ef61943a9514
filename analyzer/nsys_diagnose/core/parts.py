"""A few spans of time, in order and apart, that count as one."""

import polars as pl

from nsys_diagnose.core.intervals import Span, Spans


class Parts(tuple[Span, ...]):
    """There is at least one, which may be empty."""

    @staticmethod
    def of(*spans: Span) -> "Parts":
        """From spans that do not overlap. Those that touch become one."""
        parts: list[Span] = []
        for span in sorted(span for span in spans if span.length_ns) or spans[:1]:
            touches = parts and parts[-1].end_ns == span.start_ns
            parts.append(Span(parts.pop().start_ns, span.end_ns) if touches else span)
        return Parts(parts)

    @property
    def hull(self) -> Span:
        return Span(self[0].start_ns, self[-1].end_ns)

    @property
    def longest(self) -> Span:
        return max(self, key=lambda part: part.length_ns)

    @property
    def total_ns(self) -> int:
        return sum(part.length_ns for part in self)

    def overlap_ns(self, span: Span) -> int:
        return sum((part & span).length_ns for part in self)

    def clip(self, spans: Spans) -> Spans:
        return Spans.merge(map(spans.clip, self))

    @property
    def hold_start(self) -> pl.Expr:
        """Whether an event's start_ns lies in one of them."""
        return pl.any_horizontal(pl.col("start_ns").is_between(*part, "left") for part in self)

    @property
    def time_inside_ns(self) -> pl.Expr:
        """How much of an event lies in them."""
        return pl.sum_horizontal(pl.col("end_ns").clip(*part) - pl.col("start_ns").clip(*part) for part in self)
