"""A blocking call drains the queue, and the GPU then idles while the host catches up."""

import numpy as np
import polars as pl

from nsys_diagnose import units
from nsys_diagnose.arrays import column
from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.rules.base import Advice, Draft, Rule, fact, in_framework, needs_calls
from nsys_diagnose.rules.evidence import LISTED, MIN_LISTED_SHARE
from nsys_diagnose.rules.frames import calling_frames
from nsys_diagnose.study import PLAIN_CUDA, SUSPECT_HOST_SHARE, Study
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.sites import sync_sites
from nsys_diagnose.timeline.transfers import DURATION_NS
from nsys_diagnose.trace import THREADS_PER_PID, OpKind

_READBACK: Advice = {
    "PyTorch": (
        "Keep values on the GPU: add up `loss.detach()`, and call `.item()`, `.cpu()` or `print` once every N steps.",
        'Find hidden syncs (`nonzero`, boolean masks, `if tensor:`) with `torch.cuda.set_sync_debug_mode("warn")`.',
    ),
    "JAX": ("Dispatch the next step before reading the last one's results (`float`, `np.asarray`, `print`).",),
    "TensorFlow": ("Keep metrics in `tf.Variable`s, and call `.numpy()` once every N steps.",),
    PLAIN_CUDA: ("Read results with `cudaMemcpyAsync` into pinned memory, and look at them one iteration later.",),
}
_UPLOAD = {
    "PyTorch": (
        "Upload with `.to(device, non_blocking=True)` from pinned memory.",
        "Create small tensors on the GPU (`device=`), or once outside the loop.",
    ),
    PLAIN_CUDA: ("Upload with `cudaMemcpyAsync` from pinned memory, with no sync after it.",),
}
_EXPLICIT = {
    "PyTorch": ("Take `torch.cuda.synchronize()` out of the loop; time with `torch.cuda.Event` instead.",),
    "JAX": ("Take `block_until_ready()` out of the loop.",),
    PLAIN_CUDA: (
        "Take the sync out of the loop; order streams with `cudaStreamWaitEvent`, which does not block the host.",
    ),
}


def _blocking_calls(study: Study) -> pl.DataFrame:
    """The window's blocking calls, each with `call` (its row) and `cost_ns` (the idle time charged to it)."""
    blocking = np.flatnonzero(study.timeline.host.blocking)
    calls = study.trace.calls[blocking].with_columns(call=pl.Series(blocking))
    cost_ns, relevant = np.zeros(calls.height), np.zeros(calls.height, dtype=np.bool_)
    for scope in study.scopes:
        start_ns, end_ns = column(calls, "start_ns"), column(calls, "end_ns")
        own = np.isin(column(calls, "thread") // THREADS_PER_PID, scope.ops["pid"].unique().to_numpy())
        pieces = scope.timeline.ledger.pieces
        lost = pieces[Reason.LOST_LEAD].clip(scope.window)
        cost_ns += np.bincount(np.searchsorted(blocking, lost.tag), lost.length_ns, calls.height)
        cost_ns += own * pieces[Reason.SYNC_RETURN].clip(scope.window).covered_between(start_ns, end_ns)
        relevant |= own & (end_ns > scope.window.start_ns) & (start_ns < scope.window.end_ns)
    return calls.with_columns(cost_ns=pl.Series(cost_ns)).filter(relevant | (cost_ns > 0))


def _draft(study: Study) -> Draft:
    cost_ns, calls = study.time_ns(Cause.SYNC), _blocking_calls(study)
    calls = calls.hstack(sync_sites(study.timeline, column(calls, "call"), study.names.range).drop("call"))
    sites = calls.group_by("site").agg(
        pl.col("cost_ns").sum(),
        pl.col("copy").first(),
        # A copy and the sync that completes it are one stop of the program.
        stops=pl.col("kind").unique_counts().max(),
        waited_ns=DURATION_NS.sum(),
    )
    sites = sites.sort("cost_ns", "site", descending=True).head(LISTED)
    sites = sites.filter(pl.col("cost_ns") >= MIN_LISTED_SHARE * pl.col("cost_ns").max())
    copies = sites["copy"].unique(maintain_order=True).to_list()
    advice: dict[OpKind | None, Advice] = {OpKind.D2H: _READBACK, OpKind.H2D: _UPLOAD, None: _EXPLICIT}

    def account(site: dict[str, float]) -> str:
        each = study.per_step(site["stops"])
        often = f"{each:,.3g} a step" if each is not None else units.count(site["stops"], "call")
        lead, idle = (units.duration(site[name] / site["stops"]) for name in ("waited_ns", "cost_ns"))
        return f"{often}; each gives up a lead of {lead}, and the GPU then idles for {idle}"

    steering = "; a readback that steers the program may have to stay" if OpKind.D2H in copies else ""
    return Draft(
        title="Stop waiting for the GPU inside the loop"
        if study.leader
        else "Stop waiting for the GPU between launches",
        seen=f"Blocking calls left the GPU idle for {study.amount(cost_ns)}.",
        why=(
            "The wait itself costs nothing, because the GPU is busy. But it empties the queue, so the host work that "
            "follows, which queued kernels would have hidden, now leaves the GPU idle. This rule is validated in "
            "simulation only."
        ),
        confidence="likely",
        facts=tuple(fact(site["site"], account(site)) for site in sites.iter_rows(named=True)),
        frames=calling_frames(study, calls.filter(pl.col("site").is_in(sites["site"].head(1).implode()))),
        actions=tuple(action for copy in copies for action in in_framework(study, advice[copy])),
        confirm="Take the call out for one run, even if the results are then wrong, and compare step times.",
        fixes=(Fix(FixKind.SYNC),),
        assumption=f"the blocking calls go, except those whose data the host works on{steering}",
    )


def _remark(study: Study) -> str | None:
    blocked = Spans.cover(_blocking_calls(study))
    share = blocked.clip(study.scopes[0].window).total_ns / max(study.scopes[0].window.length_ns, 1)
    if share < SUSPECT_HOST_SHARE:
        return None
    return f"The host spends {units.percent(share)} of the window in blocking calls, but the GPU is busy meanwhile."


RULE = Rule("blocking-sync", "Blocking synchronisation", Cause.SYNC, _draft, needs_calls, _remark)
