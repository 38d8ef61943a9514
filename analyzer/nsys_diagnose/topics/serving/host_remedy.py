"""What an engine's operator can do where its host cannot keep up with the GPU."""

import polars as pl

from nsys_diagnose.findings.rule import MIN_FINDING_SHARE, TraceNeeds
from nsys_diagnose.model.causes import Cause

MIN_FULL_SHARE = 0.25  # of the prefill steps; if so many have the same, largest size, that is the engine's limit
FASTER_HOST = (
    "Give each rank's process cores of its own, near its GPU, and set them to their highest clock. That shortens each "
    "step, and so raises throughput too."
)


def chunks_are_full(run: TraceNeeds) -> bool:
    if (gpu := run.window.generator) is None or gpu.tokens is None:
        return False
    steps = gpu.tokens.steps.filter(pl.col("kind") != "decode")
    tokens = steps.select(pl.col("prefill_tokens") + pl.col("decode_requests").fill_null(0)).to_series().drop_nulls()
    return len(tokens) > 0 and (tokens == tokens.max()).sum() >= max(MIN_FULL_SHARE * steps.height, 2)


def host_remedy(run: TraceNeeds, in_prefill: bool) -> tuple[str, str]:
    """A title, and the action."""
    setting = run.program.framework.setting
    if in_prefill and chunks_are_full(run):
        return "Prefill in larger chunks", setting("larger_chunks")
    # An engine that overlaps its steps never waits for the one that it has just launched.
    if run.window.share(Cause.SYNC) >= MIN_FINDING_SHARE:
        return "Prepare each step while the one before runs", setting("overlap")
    if in_prefill:
        return "Speed up the engine's host", FASTER_HOST
    return "Spread the host's time over more requests", setting("more_for_the_host")
