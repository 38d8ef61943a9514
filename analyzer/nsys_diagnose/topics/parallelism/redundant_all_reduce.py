"""Gradients are reduced after every micro-batch, where the optimizer needs only their sum."""

from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.families import MATRIX_FAMILIES, Family, family
from nsys_diagnose.core import frames, units
from nsys_diagnose.core.arrays import Ints, categories, column
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, RootCause
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Shorten
from nsys_diagnose.model.trace import THREADS_PER_PID, OpKind
from nsys_diagnose.program.collectives import by_gpu
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.parallelism.axes import exchanges

_ACTIONS = {
    "PyTorch": (
        "Run every micro-batch but the last, both forward and backward, under `model.no_sync()`. With Accelerate, use "
        "`accelerator.accumulate(model)`.",
    ),
    PLAIN_CUDA: ("Add up the gradients of the micro-batches on each GPU, and reduce them once before the update.",),
}


class Redundant(NamedTuple):
    spans: Spans
    rounds: int
    """Of all-reduces, for each update."""


def _launches_ns(gpu: GpuWindow, families: tuple[Family, ...], *conditions: pl.Expr) -> Ints:
    names = [name for name in categories(gpu.ops["name"]) if family(name) in families]
    ops = gpu.timeline.ops.select("name", "thread", "launch_ns")
    return column(frames.filtered(ops, pl.col("name").is_in(names), *conditions), "launch_ns")


def _redundant(run: Needs, gpu: GpuWindow, events: pl.DataFrame) -> Redundant | None:
    """A round is the all-reduces between two forward passes. Those of one update must be alike."""

    def opened_ns(pattern: str) -> Ints:
        ranges = catalogue.named(run.timeline.host.ranges, "label", pattern)
        return column(ranges.filter((pl.col("thread") // THREADS_PER_PID).is_in(list(gpu.timeline.pids))), "start_ns")

    # Autograd's thread launches the all-reduces, and another the forward pass.
    other_thread = ~pl.col("thread").is_in(events["thread"].unique().implode())
    forward_ns = opened_ns(catalogue.DDP_FORWARD_RANGE)
    forward_ns = forward_ns if len(forward_ns) else _launches_ns(gpu, MATRIX_FAMILIES, other_thread)
    update_ns = opened_ns(catalogue.OPTIMIZER_RANGE)
    update_ns = update_ns if len(update_ns) else _launches_ns(gpu, (Family.OPTIMIZER,))
    if not len(update_ns) or not len(forward_ns):
        return None
    launch_ns = column(events, "launch_ns")
    events = events.with_columns(
        update=pl.Series(np.searchsorted(np.sort(update_ns), launch_ns)),
        round=pl.Series(np.searchsorted(np.sort(forward_ns), launch_ns)),
    )
    rounds = events.group_by("update", "round").agg(pl.len(), pl.col("size_bytes").sum())
    # Every round is of the same gradients, though the last may have a loss's all-reduce too.
    is_last = pl.col("round") == pl.col("round").max().over("update")
    like_last = (
        pl.col("size_bytes", "len") / pl.col("size_bytes", "len").sort_by("round").last().over("update")
    ).fill_nan(1)
    earlier = rounds.filter(~is_last, pl.all_horizontal(like_last.is_between(MAJORITY_SHARE, 1)))
    if earlier["update"].n_unique() <= MAJORITY_SHARE * rounds["update"].n_unique():
        return None
    count = int(np.median(earlier["update"].value_counts()["count"].to_numpy())) + 1
    return Redundant(Spans.cover(events.join(earlier, on=["update", "round"], how="semi")), count)


@once
def _found(run: Needs) -> dict[int, Redundant]:
    if (events := exchanges(run)).is_empty() or not run.program.trains:
        return {}
    reductions = by_gpu(events.filter(axis="data", operation="all_reduce", on_host=False))
    gpus = (gpu for gpu in run.window.gpus if gpu.index in reductions)
    return {gpu.index: own for gpu in gpus if (own := _redundant(run, gpu, reductions[gpu.index]))}


def _spans(run: Needs, rest: TimeCost) -> dict[int, Spans]:
    return {index: own.spans for index, own in _found(run).items()}


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    rounds = max(own.rounds for own in _found(run).values())
    return Recommendation(
        title="Reduce the gradients once for each update",
        seen=f"Gradients are reduced {rounds} times for one update. "
        f"All but the last held up the GPU for {cost.in_words}.",
        why="Each backward pass is followed by the same all-reduces, and only the last by the optimizer.",
        confidence="likely",
        facts=(fact("For one update", units.count(rounds, "round") + " of all-reduces", round_count=rounds),),
        actions=run.program.framework.actions(_ACTIONS),
        confirm="In a new trace, only the last backward pass before each update should have all-reduces.",
        fixes=(Shorten(_spans(run, cost), only=(OpKind.COLLECTIVE,)),),
        assumption="only the last micro-batch reduces them",
    )


RULE = LedgerRule(
    "redundant-all-reduce",
    "Redundant all-reduces",
    Cause.COMMUNICATION,
    _recommend,
    root_cause=RootCause("spent reducing gradients that no update uses yet", (Cause.COMMUNICATION,), _spans),
)
