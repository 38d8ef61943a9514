"""The GPU waits while the host allocates, frees or pins memory."""

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import frames, units
from nsys_diagnose.core.arrays import column
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import a_step, fact, leading
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.rule import MIN_ACTION_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import CallKind, Platform
from nsys_diagnose.program.cuts import MIN_PART_SHARE
from nsys_diagnose.program.description import PLAIN_CUDA

_VARYING = "The cache keeps asking for new blocks, as when shapes vary: pad to a few sizes"
_EXPANDABLE = ", or set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
_NOT_THE_CACHE = "If an extension calls `cudaMalloc` itself, have it reuse its buffers."
_EMPTYING = (
    "PyTorch frees device memory only when asked or when it runs out: take `torch.cuda.empty_cache()` out of the loop."
)
_PINNING = "Much of it pins host memory: allocate the pinned buffers once, and reuse them."
_PINNING_ONCE = "Some of it pins host memory: pin one block beforehand, and hand out parts of it."
_ON_DEVICE = {
    "RAPIDS": ("Give RMM a pool before the first allocation: `rmm.reinitialize(pool_allocator=True)`.",),
    "JAX": ("XLA allocates once unless told not to: leave its preallocation on, and avoid the `platform` allocator.",),
    PLAIN_CUDA: (
        "Allocate once and reuse the buffers, or use `cudaMallocAsync` with a pool that keeps its memory "
        "(`cudaMemPoolAttrReleaseThreshold`).",
    ),
}
_NEVER_FREED = "None of these buffers is freed here: allocate one large block beforehand, and hand out parts of it."
_POOLED = "The calls use a pool already: raise its `cudaMemPoolAttrReleaseThreshold`, so that it keeps its memory."


def _on_device(run: Needs, calls: pl.DataFrame) -> tuple[str, ...]:
    framework = run.program.framework
    expandable = _EXPANDABLE if framework.name == "PyTorch" and run.capture.platform != Platform.WINDOWS else "."
    if 2 * catalogue.named(calls, "name", "Async").height > calls.height:
        return (_POOLED,)
    if framework.name != "PyTorch":
        is_kept = framework.name not in _ON_DEVICE.keys() - {PLAIN_CUDA} and not (calls["kind"] == CallKind.FREE).any()
        return (_NEVER_FREED,) if is_kept else framework.actions(_ON_DEVICE)
    return (_EMPTYING,) if (calls["kind"] == CallKind.FREE).any() else (f"{_VARYING}{expandable} {_NOT_THE_CACHE}",)


def _stopped(run: Needs, inside: pl.DataFrame) -> Fact | None:
    """Where the allocations end well before the work does."""
    gpu = run.window.gpus[0]
    if inside.is_empty() or not gpu.ops.height:
        return None
    last_ns = int(column(inside, "end_ns").max())
    share = 1 - int(column(gpu.ops, "start_ns").searchsorted(last_ns)) / gpu.ops.height
    value = (
        f"at {units.timestamp(last_ns)}, and {units.percent(share)} of the launches come later. If the program has "
        "made a pool by then, only the work before it gains"
    )
    return fact("The last of these calls", value if share >= MIN_PART_SHARE else None, later_share=share)


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    calls = frames.filtered(run.timeline.host.calls, pl.col("kind").is_in([CallKind.ALLOCATE, CallKind.FREE]))
    inside = calls.filter(run.window.gpus[0].parts.hold_start)
    each = run.window.per_step(inside.height)
    often = f"{each:,.3g} {a_step(run.window)}" if each is not None else f"{inside.height:,} in the window"
    by_name = run.evidence.by_event(cost, "Calls", calls, Reason.ALLOCATION)
    pins = catalogue.matches("name", "Host")
    pinning = run.evidence.share_in(cost, inside.filter(pins), Reason.ALLOCATION)
    on_device = _on_device(run, inside.filter(~pins)) if 1 - pinning >= MIN_ACTION_SHARE else ()
    frees, name = (inside["kind"] == CallKind.FREE).any(), leading(by_name)
    title = f"{name}: reuse memory instead" if name else "Reuse memory instead of allocating it"
    if _NEVER_FREED in on_device:
        title = f"{name}: allocate one block instead" if name else "Allocate one block instead of many"
    return Recommendation(
        title=title,
        seen=f"The GPU waited for allocations for {cost.in_words}.",
        why="With nothing queued, the launching thread was inside a call that allocates, frees or pins memory.",
        facts=(
            by_name,
            fact("How often", often, call_count=inside.height, calls_per_step=each),
            _stopped(run, inside),
            run.evidence.by_range(cost, Reason.ALLOCATION),
        ),
        frames=run.hot_frames.calling(inside),
        actions=(*on_device, *[_PINNING if frees else _PINNING_ONCE] * (pinning >= MIN_ACTION_SHARE)),
        confirm="In a new trace, no allocation or free should appear once the program is warm.",
        fixes=(Fix(FixKind.ALLOC),),
        assumption="allocations come from a cache" + ", and frees no longer wait for the GPU" * frees,
    )


RULE = LedgerRule("allocation", "Allocation", Cause.ALLOCATION, _recommend)
