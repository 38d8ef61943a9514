"""Runs of launches that one fused kernel would replace: attention in pieces, an update by tensor, a norm."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.families import Family, family
from nsys_diagnose.catalogue.kernel_names import qualified_name
from nsys_diagnose.core.arrays import Flags, Ints, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.like_kernels import LIKE
from nsys_diagnose.program.repeats import TOLERANCE
from nsys_diagnose.program.window import Window
from nsys_diagnose.topics.kernels.groups import MAX_CHAIN_RATIO

EXAMINED_LAUNCHES = 60_000  # some steps of the largest eager models
MIN_LAYERS = 2  # in a step; a softmax between two products that comes only once is the loss
GroupKey = tuple[str, int, int]

# Launches are spelled as letters: M a matrix product, s a softmax, e an exponential, q a square root, p any other
# pointwise kernel, r a reduction, and - anything else. A few operators scale, mask and cast on each side of the
# softmax, and PyTorch splits each into several launches for a tensor of over 2 GB.
_ATTENTION = re.compile(r"(?=(M[pr]{0,32}(?:s+|e+p{0,8}r+)p{0,32}M))")
_UPDATE = re.compile(r"p{0,8}q(?:p{0,16}q){3,}p{0,8}")
# Here C is a convolution or a product in its place, n a norm, and p what finishes the one or prepares the other.
_CONVOLVED = re.compile(r"Cp{0,4}(n)")


@dataclass(frozen=True)
class Chains:
    """For each kernel, grid and block: the share of its time that lies in such a run."""

    attention: dict[GroupKey, float]
    update: dict[GroupKey, float]
    after_convolution: dict[GroupKey, float]
    after_lone_norm: dict[GroupKey, float]
    """Straight after a batch norm with fixed statistics that no convolution can take over. That is pointwise too."""
    by_parameter: dict[GroupKey, float]
    """Not in a run, but launched for one parameter after another: to add up its gradient, update it or clear it."""
    attention_spans: dict[int, Spans]
    """By GPU index, when the examined launches of `attention` ran."""


@cache
def _letter(name: str) -> str:
    kind = family(name)
    if catalogue.NOT_ATTENTION_KERNEL.search(name):
        return "-"
    if kind in (Family.MATMUL, Family.MATRIX_VECTOR):
        return "M"
    if kind != Family.ATTENTION and catalogue.SOFTMAX_KERNEL.search(name):
        return "s"
    if kind == Family.POINTWISE:
        return "e" if catalogue.EXP_KERNEL.search(name) else "q" if catalogue.ADAPTIVE_STEP_KERNEL.search(name) else "p"
    return "r" if kind == Family.REDUCTION else "-"


def _convnet_letter(name: str) -> str:
    kind = family(name)
    if kind in (Family.CONVOLUTION, Family.MATMUL, Family.MATRIX_VECTOR, Family.FFT):
        return "C"
    if kind in (Family.POINTWISE, Family.REDUCTION) or catalogue.LAYOUT_KERNEL.search(name):
        return "p"
    return "n" if kind == Family.NORMALISATION else "-"


def _spelled(launches: pl.DataFrame, letter: Callable[[str], str]) -> str:
    letters = {name: letter(name) for name in launches["name"].unique()}
    return "".join(launches["name"].cast(pl.String).replace_strict(letters, return_dtype=pl.String))


def _in_runs(count: int, runs: Iterable[tuple[int, int]]) -> Flags:
    inside = np.zeros(count, dtype=np.bool_)
    for first, end in runs:
        inside[first:end] = True
    return inside


def _shares(launches: pl.DataFrame, inside: Flags) -> dict[GroupKey, float]:
    share = (DURATION_NS * pl.col("inside")).sum() / DURATION_NS.sum()
    shares = launches.with_columns(inside=pl.Series(inside)).group_by(LIKE).agg(share.fill_nan(0))
    return {(name, grid, block): share for name, grid, block, share in shares.iter_rows() if share > 0}


def _launched_in(timeline: Timeline, launches: pl.DataFrame, pattern: str | catalogue.NamePattern) -> Flags:
    ranges = KeyedSpans.cover(catalogue.named(timeline.host.ranges, "label", pattern))
    return ranges.contains(*columns(launches, "thread", "launch_ns"))


def _named_attention(
    timeline: Timeline, launches: pl.DataFrame, layers: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Those that begin and end inside a range that is named for attention."""
    inside = _launched_in(timeline, launches, catalogue.ATTENTION_RANGE)
    return [(first, end) for first, end in layers if inside[first] and inside[end - 1]]


def _over_the_scores(times_ns: Ints, spelled: str, layers: list[tuple[int, int]]) -> Flags:
    """The layers' launches, but for those far shorter than their softmax: they copy the inputs or the result."""
    letters, inside = np.array(list(spelled), dtype=np.str_), np.zeros(len(spelled), dtype=np.bool_)
    for rows in (slice(*layer) for layer in layers):
        least_ns = times_ns[rows][np.isin(letters[rows], ["s", "e"])].max() / MAX_CHAIN_RATIO
        inside[rows] |= (letters[rows] == "M") | (times_ns[rows] >= least_ns)
    return inside


def find_chains(window: Window, timeline: Timeline) -> Chains:
    if not window.gpus:
        return Chains({}, {}, {}, {}, {}, {})
    gpu = window.leader or window.gpus[0]
    examined = gpu.ops.head(EXAMINED_LAUNCHES)
    launches = examined.filter(kind=int(OpKind.KERNEL)).sort("pid", "stream", maintain_order=True)
    spelled = _spelled(launches, _letter)
    steps = max(gpu.step_count * examined.height / max(gpu.ops.height, 1), 1)
    layers = [match.span(1) for match in _ATTENTION.finditer(spelled)]
    repeats = not layers or len(layers) >= MIN_LAYERS * steps * (1 - TOLERANCE)
    layers = layers if repeats else _named_attention(timeline, launches, layers)
    attention = _over_the_scores(gpu.timeline.own_ns(launches), spelled, layers)
    # Where ranges mark the optimizer's work, the pointwise kernels next to it are no part of it.
    updating = _launched_in(timeline, launches, catalogue.OPTIMIZER_WORK_RANGE)
    updating |= _launched_in(timeline, launches, catalogue.OPTIMIZER_PASS_RANGE)
    inside = "".join(np.where(updating, list(spelled), "-"))
    updates = _in_runs(launches.height, (own.span() for own in _UPDATE.finditer(inside if "q" in inside else spelled)))
    convolved = _CONVOLVED.finditer(_spelled(launches, _convnet_letter))
    norms = _in_runs(launches.height, (own.span(1) for own in convolved))
    by_parameter = updating | _launched_in(timeline, launches, catalogue.GRADIENT_OPERATOR)
    fixed = [name for name in launches["name"].unique() if catalogue.INFERENCE_NORM_KERNEL.search(qualified_name(name))]
    is_lone = launches["name"].is_in(fixed).to_numpy() & ~norms
    after_norms = np.append(False, is_lone)[:-1]
    return Chains(
        attention=_shares(launches, attention),
        update=_shares(launches, updates),
        after_convolution=_shares(launches, norms),
        after_lone_norm=_shares(launches, after_norms),
        by_parameter=_shares(launches, by_parameter),
        attention_spans={gpu.index: Spans.cover(launches.filter(attention).sort("start_ns"))},
    )
