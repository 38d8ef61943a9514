"""Kernels take longer beside a collective, which takes SMs and memory bandwidth from them."""

from dataclasses import replace
from typing import NamedTuple

import polars as pl

from nsys_diagnose.catalogue.families import Family, precision
from nsys_diagnose.core import frames, units
from nsys_diagnose.core.arrays import columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import amount, fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import UNKNOWN_WON, Shorten
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.like_kernels import LIKE
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels.traits import TraitNeeds

MIN_BESIDE_SHARE = 0.5  # of a launch's time
MIN_LAUNCHES = 5  # of a kernel, both alone and beside
MIN_RATIO = 1.15  # like launches differ by less
MAX_FASTER_SHARE = 0.25  # of the time added; if others gain as much, the launches differ in their work instead


class Slowed(NamedTuple):
    added: Spans
    """The end of each slowed launch, beyond its usual time."""
    kernel: str
    ratio: float


def _slowed(gpu: GpuWindow) -> Slowed | None:
    if not len(collectives := Spans.cover(gpu.ops_of(OpKind.COLLECTIVE))):
        return None

    def placed(ops: pl.DataFrame) -> pl.DataFrame:
        ops = ops.filter(kind=int(OpKind.KERNEL))
        beside_ns = pl.lit(pl.Series(collectives.covered_between(*columns(ops, "start_ns", "end_ns"))))
        ops = ops.with_columns(
            time_ns=DURATION_NS, beside=beside_ns >= MIN_BESIDE_SHARE * DURATION_NS, alone=beside_ns == 0
        )
        return ops.filter(pl.col("beside") | pl.col("alone")).drop("kind", "alone")

    kernels = frames.mapped(placed, gpu.ops.select(*LIKE, "kind", "start_ns", "end_ns"))
    totals = frames.totals(
        kernels,
        [*LIKE, "beside"],
        pl.col("count", "time_ns").sum(),
        first=lambda part: part.with_columns(count=pl.lit(1, pl.Int64)),
    ).filter(pl.col("count") >= MIN_LAUNCHES)
    totals = totals.with_columns(mean_ns=pl.col("time_ns") / pl.col("count"))
    both = totals.filter("beside").join(totals.filter(~pl.col("beside")).select(*LIKE, usual_ns="mean_ns"), on=LIKE)
    both = both.with_columns(
        ratio=pl.col("mean_ns") / pl.col("usual_ns"), added_ns=pl.col("time_ns") - pl.col("count") * pl.col("usual_ns")
    )
    slower, faster = both.filter(pl.col("ratio") >= MIN_RATIO), both.filter(pl.col("ratio") <= 1 / MIN_RATIO)
    if slower.is_empty() or -float(faster["added_ns"].sum()) > MAX_FASTER_SHARE * float(slower["added_ns"].sum()):
        return None
    usual = slower.select(*LIKE, "beside", "usual_ns")
    tails = frames.mapped(
        lambda part: part.join(usual, on=[*LIKE, "beside"], maintain_order="left").select(
            "end_ns", start_ns=pl.min_horizontal(pl.col("start_ns") + pl.col("usual_ns").cast(pl.Int64), "end_ns")
        ),
        kernels,
    )
    return Slowed(Spans.cover(tails), *slower.sort("added_ns", "name").select("name", "ratio").row(-1))


@once
def _found(run: Needs) -> dict[int, Slowed]:
    return {gpu.index: own for gpu in run.window.gpus if (own := _slowed(gpu))}


def _added_ns(run: Needs) -> int:
    return sum(own.added.total_ns for own in _found(run).values())


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    found = _found(run)
    worst = max(found.values(), key=lambda own: own.added.total_ns)
    slowest = f"{names.kernel(worst.kernel)} takes {units.factor(worst.ratio)} as long"
    proposed = Recommendation(
        title="Let the collectives take fewer SMs from the kernels beside them",
        seen=f"Kernels that run beside a collective take longer than alone, by {amount(run.window, _added_ns(run))}.",
        why="The same kernels, with the same grids, also run with no collective beside them. The ledger counts the "
        "added time as compute, so the overlap is not as free as it looks.",
        confidence="likely",
        facts=(fact("Most affected", slowest, time_ratio=worst.ratio),),
        actions=(
            "Cap the blocks of a collective with `NCCL_MAX_CTAS` (before NCCL 2.17, `NCCL_MAX_NCHANNELS`), and time a "
            "few values: the collectives get slower as the kernels get faster. Fewer bytes help both.",
        ),
        confirm="Run one rank alone on the same share of the work, and compare these kernels' times.",
        fixes=(Shorten({index: own.added for index, own in found.items()}, UNKNOWN_WON, (OpKind.KERNEL,)),),
        basis=Basis.BOUNDED,
        assumption="these kernels take as long as they do alone, and the collectives as long as now",
        kernels=(worst.kernel,),
    )
    collectives = [own for own in run.kernels.groups if own.family == Family.COLLECTIVE and own.count]
    held = max((own.sm_fill or 1 for own in collectives), default=1)
    if held >= MAJORITY_SHARE * (1 - 1 / worst.ratio):  # the SMs that they take explain most of the slowing
        return proposed
    is_narrow = precision(max(collectives, key=lambda own: own.total_ns).name) in ("fp16", "bf16", "fp8")
    return replace(
        proposed,
        title="Move fewer bytes beside these kernels",
        facts=(*proposed.facts, fact("The collectives hold", f"at most {units.percent(held)} of the SMs", share=held)),
        actions=(
            "They take too few SMs to explain most of this, so a cap would gain little.",
            "Their type is narrow already: exchange less often."
            if is_narrow
            else "Send narrower types, or less often.",
        ),
    )


def _remark(run: TraitNeeds) -> str | None:
    compared = f"Only kernels that run {MIN_LAUNCHES} times both alone and beside a collective are compared."
    return compared if run.window.ops(OpKind.COLLECTIVE).height else None


RULE = LedgerRule[TraitNeeds](
    "slowed-by-collectives",
    "Kernels slowed by collectives",
    Cause.COMPUTE,
    _recommend,
    remark=_remark,
    inside_kernels_ns=_added_ns,
)
