"""Whether a loop generates tokens, and which of its launches are the prefills of its requests."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.events.sync_sites import SCALAR_BYTES
from nsys_diagnose.model.serving import TokenEvidence
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.repeats import MAX_MISMATCH, MAX_STRAY_LAUNCHES, MIN_REPEATS, Repeat
from nsys_diagnose.program.sequence import LaunchSequence, Role, similarity, sums_between

MAX_TOKEN_UPLOAD_BYTES = 256 * 1024  # a decode step uploads ids, positions and a mask; more is a batch of inputs
MIN_WEIGHT_BYTES = 10**9  # only a language model streams this much of weights past an input of one token


@dataclass(frozen=True)
class Tokens:
    evidence: TokenEvidence
    prefills: Spans
    """Positions in the sequence."""


def _prefill_before(sequence: LaunchSequence, first: int, end: int, step_ns: float) -> tuple[int, int] | None:
    """The last unbroken run of matrix work among these launches, if it takes longer than a decode step."""
    part = sequence[first:end]
    if (last := blocks.last_true(part.are(Role.MATRIX))) < 0:
        return None
    start = max(blocks.last_true(part.after_sync[: last + 1]), 0)
    return (first + start, end) if part[start:].busy_ns >= step_ns else None


def _with_prompt(sequence: LaunchSequence, first: int, earliest: int) -> int:
    """The position of the prompt's upload right before a prefill, or of the prefill itself."""
    is_prompt = first > earliest and 0 < sequence[first - 1 : first].uploaded_bytes <= MAX_TOKEN_UPLOAD_BYTES
    return first - 1 if is_prompt else first


def _prefills(sequence: LaunchSequence, repeat: Repeat, earliest: int) -> Spans:
    """A prefill is a far longer step in other shapes or, where it runs other kernels, an interruption of the steps."""
    firsts, ends = repeat.firsts, repeat.ends
    work_ns = sums_between(sequence, firsts, ends, lambda part: part.end_ns - part.start_ns)
    previous_ends = np.append(earliest, ends[:-1])
    step_ns, by_row = float(np.median(work_ns)), {}
    for row in np.flatnonzero(firsts > previous_ends):
        by_row[row] = _prefill_before(sequence, int(previous_ends[row]), int(firsts[row]), step_ns)
    for row in np.flatnonzero(work_ns[:-1] * (1 - MAX_MISMATCH) > np.maximum(work_ns[1:], step_ns)):
        wide, following = (sequence[firsts[at] : ends[at]] for at in (row, row + 1))
        products = [np.unique(part.shapes[part.are(Role.MATRIX)]) for part in (wide, following)]
        if len(products[0]) and similarity(*products) < 1 - MAX_MISMATCH:
            by_row[row] = int(firsts[row]), int(ends[row])
    spans = [
        (_with_prompt(sequence, span[0], previous_ends[row]), span[1]) for row, span in sorted(by_row.items()) if span
    ]
    return Spans.of(*np.array(spans, dtype=np.int64).reshape(-1, 2).T)


def _marked_prefills(sequence: LaunchSequence, repeat: Repeat, ranges: pl.DataFrame, earliest: int) -> Spans:
    """The ranges called prefill that this repeat's steps follow."""
    marked = sequence.launched_in(catalogue.named(ranges, "label", catalogue.PREFILL_RANGE))
    return marked[marked.touches(Spans.union(repeat.firsts - MAX_STRAY_LAUNCHES, repeat.ends))].clip(
        Span(earliest, len(sequence))
    )


def find_tokens(sequence: LaunchSequence, repeat: Repeat, ranges: pl.DataFrame, earliest: int) -> Tokens | None:
    """None unless the trace shows that the steps are tokens: any inference loop looks much the same.

    `earliest` is the first position at which a prefill may lie.
    """
    step = sequence[repeat.typical]
    if step.count(Role.CONVOLUTION | Role.OPTIMIZER | Role.BACKWARD) and not step.count(Role.DECODING):
        return None
    if not step.count(Role.MATRIX | Role.GRAPH | Role.DECODING):
        return None
    marked = _marked_prefills(sequence, repeat, ranges, earliest)
    decoding = sequence.launched_in(catalogue.named(ranges, "label", catalogue.DECODE_RANGE))
    if len(marked) or 2 * (decoding & repeat.spans).total_ns >= repeat.covered:
        return Tokens("nvtx", marked if len(marked) else _prefills(sequence, repeat, earliest))
    reads_back = bool((step.kinds == OpKind.D2H).any())
    if step.uploaded_bytes > MAX_TOKEN_UPLOAD_BYTES or not (reads_back or step.count(Role.GRAPH | Role.DECODING)):
        return None
    prefills = _prefills(sequence, repeat, earliest)
    if len(prefills) * MIN_REPEATS > len(repeat.firsts):
        return None  # inputs of many sizes, not requests
    if step.count(Role.DECODING):
        return Tokens("kernels", prefills)
    large_model = sequence[: repeat.firsts[0]].uploaded_bytes >= MIN_WEIGHT_BYTES
    scalar_input = bool(((step.kinds == OpKind.H2D) & (step.size_bytes <= SCALAR_BYTES)).any())
    one_request = reads_back and large_model and (scalar_input or len(prefills) == 1)
    return Tokens("pattern", prefills) if len(prefills) > 1 or one_request else None
