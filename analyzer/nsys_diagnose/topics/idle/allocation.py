"""The GPU waits while the host allocates, frees or pins memory."""

import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.rule import Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.trace import CallKind
from nsys_diagnose.program.description import PLAIN_CUDA, PYTORCH_ON_WINDOWS

_NO_EMPTYING = "Take `torch.cuda.empty_cache()` out of the loop, and reuse pinned buffers."
_ACTIONS = {
    "PyTorch": (
        _NO_EMPTYING,
        "If shapes vary, set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or pad to a few sizes.",
    ),
    PYTORCH_ON_WINDOWS: (_NO_EMPTYING, "If shapes vary, pad to a few sizes."),
    "JAX": ("Leave XLA's preallocation on, avoid the `platform` allocator, and pass `donate_argnums` to `jax.jit`.",),
    PLAIN_CUDA: (
        "Allocate once and reuse the buffers, or use `cudaMallocAsync` with a pool that keeps its memory "
        "(`cudaMemPoolAttrReleaseThreshold`).",
    ),
}


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    calls = frames.filtered(run.timeline.host.calls, pl.col("kind").is_in([CallKind.ALLOCATE, CallKind.FREE]))
    inside = calls.filter(run.window.gpus[0].parts.hold_start)
    each = run.window.per_step(inside.height)
    often = f"{each:,.3g} a step" if each is not None else f"{inside.height:,} in the window"
    return Recommendation(
        title="Reuse memory instead of allocating it",
        seen=f"The GPU waited for allocations for {cost.in_words}.",
        why="With nothing queued, the launching thread was inside a call that allocates, frees or pins memory.",
        facts=(
            run.evidence.by_event(cost, "Calls", calls, Reason.ALLOCATION),
            fact("How often", often, call_count=inside.height, calls_per_step=each),
            run.evidence.by_range(cost, Reason.ALLOCATION),
        ),
        frames=run.hot_frames.calling(inside),
        actions=run.program.framework.actions(_ACTIONS),
        confirm="In a new trace, no allocation or free should appear after the first step.",
        fixes=(Fix(FixKind.ALLOC),),
        assumption="allocations come from a cache, and frees no longer wait for the GPU",
    )


RULE = LedgerRule("allocation", "Allocation", Cause.ALLOCATION, _recommend)
