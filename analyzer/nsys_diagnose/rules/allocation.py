"""The GPU waits while the host allocates, frees or pins memory."""

import polars as pl

from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.rules.base import Draft, Rule, fact, in_framework, needs_calls
from nsys_diagnose.rules.evidence import by_event, by_range
from nsys_diagnose.rules.frames import calling_frames
from nsys_diagnose.study import PLAIN_CUDA, Study
from nsys_diagnose.trace import CallKind

_ACTIONS = {
    "PyTorch": (
        "Take `torch.cuda.empty_cache()` out of the loop, and reuse pinned buffers.",
        "If shapes vary, set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or pad to a few sizes.",
    ),
    "JAX": ("Leave XLA's preallocation on, avoid the `platform` allocator, and pass `donate_argnums` to `jax.jit`.",),
    PLAIN_CUDA: (
        "Allocate once and reuse the buffers, or use `cudaMallocAsync` with a pool that keeps its memory "
        "(`cudaMemPoolAttrReleaseThreshold`).",
    ),
}


def _draft(study: Study) -> Draft:
    calls = study.trace.calls.filter(pl.col("kind").is_in([CallKind.ALLOCATE, CallKind.FREE]))
    inside = calls.filter(pl.col("start_ns").is_between(*study.scopes[0].window))
    each = study.per_step(inside.height)
    return Draft(
        title="Reuse memory instead of allocating it",
        seen=f"The GPU waited for allocations for {study.amount(study.time_ns(Cause.ALLOCATION))}.",
        why="With nothing queued, the launching thread was inside a call that allocates, frees or pins memory.",
        facts=(
            fact("Calls", by_event(study, calls, Reason.ALLOCATION)),
            fact("How often", f"{each:,.3g} a step" if each is not None else f"{inside.height:,} in the window"),
            fact("NVTX ranges", by_range(study, Reason.ALLOCATION)),
        ),
        frames=calling_frames(study, inside),
        actions=in_framework(study, _ACTIONS),
        confirm="In a new trace, no allocation or free should appear after the first step.",
        fixes=(Fix(FixKind.ALLOC),),
        assumption="allocations come from a cache, and frees no longer wait for the GPU",
    )


RULE = Rule("allocation", "Allocation", Cause.ALLOCATION, _draft, needs_calls)
