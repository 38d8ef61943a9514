"""Requests that are decoding stand still while the engine prefills others."""

from typing import NamedTuple

import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.rule import NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.program.generation import TokenSteps

MIN_PAUSE_STEPS = 3  # a reader notices a token that takes as long as this many
MIN_STOLEN_SHARE = 0.1  # of the decoding time


class Stolen(NamedTuple):
    time_ns: int
    share: float
    longest_ns: int
    """The longest time between two tokens of a running request."""
    usual_ns: float


def stolen_by_prefills(tokens: TokenSteps) -> Stolen | None:
    """The time of prefill steps that running requests sat out, and what mixed steps took beyond a decode step."""
    if not tokens.is_marked or not len(tokens.token_ns):
        return None
    usual_ns, prefills = float(tokens.token_ns.mean()), pl.col("kind") == "prefill"
    # Each row is a step that decodes, with the prefills before it.
    turns = tokens.steps.filter("timed").group_by(turn=(~prefills).shift(fill_value=False).cum_sum()).agg(
        pl.col("kind", "decode_requests", "time_ns").last(),
        before_ns=pl.col("time_ns").filter(prefills).sum(),
        admitted=pl.col("prefill_requests").filter(prefills).sum(),
    ).filter(~prefills)  # fmt: skip
    # If it decodes no more requests than were just prefilled, none was running.
    was_running = (pl.col("turn") > 0) & (pl.col("decode_requests") > pl.col("admitted")).fill_null(True)
    before_ns = pl.col("before_ns") * was_running
    extra_ns = (pl.col("time_ns") - usual_ns).clip(0) * (pl.col("kind") == "mixed")
    gap_ns = before_ns + pl.col("time_ns")
    time_ns, all_ns, longest_ns = turns.select(
        stolen=(before_ns + extra_ns).sum(), all=gap_ns.sum(), longest=gap_ns.max()
    ).row(0)
    return Stolen(round(time_ns), time_ns / max(all_ns, 1), longest_ns, usual_ns)


def _stolen(run: Needs) -> Stolen | None:
    gpu = run.window.generator
    return stolen_by_prefills(gpu.tokens) if gpu and gpu.tokens else None


def _cost_ns(run: Needs) -> int:
    stolen = _stolen(run)
    if not stolen or stolen.share < MIN_STOLEN_SHARE or stolen.longest_ns < MIN_PAUSE_STEPS * stolen.usual_ns:
        return 0
    return min(stolen.time_ns * len(run.window.gpus), run.window.working_ns)


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    stolen = _stolen(run)
    assert stolen
    longest = f"{units.duration(stolen.longest_ns)}, where a decode step takes {units.duration(stolen.usual_ns)}"
    return Recommendation(
        title="Keep prefills from stalling running requests",
        seen=f"Running requests lose at least {units.percent(stolen.share)} of their time to other requests' prefills.",
        why="The prefills have to run either way, so this costs latency and not throughput.",
        facts=(fact("Longest wait for a token", longest, longest_ns=stolen.longest_ns, token_ns=stolen.usual_ns),),
        actions=(
            run.program.framework.setting("smaller_chunks"),
            "With several GPUs, prefill and decode on different ones: tokens then come at the pace of a decode step.",
        ),
        confirm="In a new trace, the longest step should shrink with the chunk.",
    )


def _not_checkable(run: Needs) -> NotCheckable | None:
    if run.program.framework.serves_tokens and _stolen(run) is None:
        return NotCheckable("It needs decode steps, and the engine's ranges that count each step's requests.")
    return None


RULE = LedgerRule(
    "prefill-interference",
    "Prefills that stall decoding",
    Cause.COMPUTE,
    _recommend,
    _not_checkable,
    inside_kernels_ns=_cost_ns,
)
