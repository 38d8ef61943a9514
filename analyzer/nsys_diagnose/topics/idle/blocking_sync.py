"""A blocking call drains the queue, and the GPU then idles while the host catches up."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames, units
from nsys_diagnose.core.arrays import Ints, column, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.sync_sites import SyncSite, sync_sites
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import LISTED, MIN_LISTED_SHARE, fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.names import sync_site_text
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE, SUSPECT_HOST_SHARE, Recommendation
from nsys_diagnose.model.causes import BUSY_REASONS, Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import KERNEL_KINDS, SYNC_KINDS, THREADS_PER_PID, CallKind, OpKind, OsKind
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.description import PLAIN_CUDA, Advice
from nsys_diagnose.program.window import Window

_READBACK: Advice = {
    "PyTorch": (
        "Keep these values on the GPU, and read them back (`.item()`, `.cpu()`, `if tensor:`) less often, or later.",
    ),
    "JAX": ("Dispatch the next step before reading the last one's results (`float`, `np.asarray`, `print`).",),
    "CuPy": ("Keep these values on the GPU, and read them back (`float`, `.get()`, `if array:`) less often.",),
    "Numba": ("Pass device arrays, since a NumPy array is copied back each time, and `copy_to_host` less often.",),
    "TensorFlow": ("Keep metrics in `tf.Variable`s, and call `.numpy()` once every N steps.",),
    "OpenACC": ("Put `async` on the `update self`, and `wait` only where the host reads the values.",),
    "OpenMP": ("Put `nowait` on the `target update`, and `taskwait` only where the host reads the values.",),
    PLAIN_CUDA: ("Read results with `cudaMemcpyAsync` into pinned memory, and look at them one iteration later.",),
}
_LOSS = "A training loop reads a scalar in each step: add up `loss.detach()`, and call `.item()` once every N steps."
_SCALER = (
    "A readback follows `GradScaler`'s test of the gradients: give the optimizer `fused=True`, which takes the test's "
    "result on the GPU, or train in BF16, which needs no scaler."
)
_THRUST = (
    "These follow Thrust algorithms, which wait for their kernels: in your own code, give them "
    "`thrust::cuda::par_nosync`. One that returns a value, as a reduction does, waits all the same. If a library or "
    "`std::execution` calls them, make fewer and larger calls."
)
_OF_MPI = (
    "MPI makes the costliest of these calls itself, since it knows nothing of streams. Queue the next kernel before "
    "the exchange if it does not need the data, or exchange with NCCL, which runs in a stream."
)
_RARE_WAIT = (
    "The loops run asynchronously already. Keep a `wait` only where the host, MPI or another stream needs the results. "
    "A library such as cuBLAS runs on another stream, until it is given the queue's (`acc_get_cuda_stream`)."
)
_WAITED_FOR = (
    "A `wait` follows this download. If the host needs the values there, as for a halo exchange, do that work on the "
    "GPU. If not, wait later."
)
_OF_A_STREAM = (
    "This waits for one stream, which libraries also do, as when a loader hands over a batch. Find its caller. In "
    "your own code, order streams with `wait_stream`, which does not block."
)
_NOT_A_DIRECTIVE = (
    "A `cudaMemcpy` comes from a library or from CUDA code, not from a directive: have its result left on the GPU (in "
    "cuBLAS, `CUBLAS_POINTER_MODE_DEVICE`), and read it later."
)
_EXCHANGED = (
    "The host reads what an exchange has just delivered, such as the sizes of the next one. If it needs that, make "
    "this exchange a batch ahead, on a stream of its own."
)
_DRAINS = (
    "A wait costs nothing while the GPU is busy. But it empties the queue, so the GPU idles until the call has "
    "returned and the host has done the work that follows, which queued work would have hidden."
)
_OWN_TIME = "The GPU had nothing to do while the thread was inside these calls, before or after the work they wait for."
RARE_PER_STEP = 0.5
LOOK_BACK = 3  # kernels before a blocking call, among which lies the one whose result it wants
MAX_LOOKED_AT = 500  # blocking calls of one site
_FIND_THEM = 'The trace has no stacks for them: `torch.cuda.set_sync_debug_mode("warn")` finds each.'
_EVENT = "Wait for the event one step later, or let a stream wait for it (`cudaStreamWaitEvent`), which does not block."
_MEMSET = "This memset returns only once it is done, as one of managed memory does: use `cudaMemsetAsync`."
_PRINTS = "Most of the idle time goes to writing output after the wait: launch the next work first, or write less."
_POLLING = "The thread sleeps or polls until the GPU is done: queue the next work before it waits."
MAX_LOSS_READS = 4  # a step; a loop reads its loss and a few metrics, and more come from inside the model
_UPLOAD = {
    "PyTorch": (
        "Upload with `.to(device, non_blocking=True)` from pinned memory, or create the tensor on the GPU (`device=`).",
    ),
    "CuPy": ("Create the array on the GPU, or upload it once before the loop.",),
    "Numba": ("Upload from a `cuda.pinned_array`, and give `to_device` a `stream`.",),
    "OpenACC": ("Put `async` on the `update device`, in the queue of the loops that use the values.",),
    "OpenMP": ("Put `nowait` and `depend` on the `target update`.",),
    PLAIN_CUDA: ("Upload with `cudaMemcpyAsync` from memory that is pinned once, with no sync after it.",),
}
_EXPLICIT = {
    "PyTorch": ("Take out this `synchronize()`; if it is there for timing, use `torch.cuda.Event` instead.",),
    "OpenACC": (
        "Put `async` on the loops and updates, and `wait` only where the host, MPI or another stream needs their "
        "results.",
    ),
    "OpenMP": ("Put `nowait` and `depend` on the `target` regions, and `taskwait` only where the host needs results.",),
    "JAX": ("Take `block_until_ready()` out of the loop.",),
    PLAIN_CUDA: (
        "Unless the host goes on to read the results, take the sync out: a stream runs in order, and "
        "`cudaStreamWaitEvent` orders two without blocking.",
    ),
}


def _blocking_calls(run: Needs, cost: TimeCost) -> pl.DataFrame:
    """The window's blocking calls, each with `call` (its row) and `cost_ns` (the idle time charged to it)."""
    blocking = np.flatnonzero(run.timeline.blocking)
    calls = frames.taken(run.timeline.host.calls, blocking).with_columns(call=pl.Series(blocking))
    cost_ns, relevant = np.zeros(calls.height), np.zeros(calls.height, dtype=np.bool_)
    for gpu in run.window.gpus:
        start_ns, end_ns = columns(calls, "start_ns", "end_ns")
        uses_gpu = np.isin(column(calls, "thread") // THREADS_PER_PID, blocks.distinct(column(gpu.ops, "pid")))
        drained = cost.part(gpu, Cause.SYNC, gpu.parts.clip(gpu.ledger.drained_by))
        for part in (drained[rows] for rows in blocks.slices(len(drained))):
            np.add.at(cost_ns, np.searchsorted(blocking, part.tag), part.length_ns.astype(np.float64))
        cost_ns += uses_gpu * cost.pieces(gpu, Reason.SYNC_RETURN).covered_between(start_ns, end_ns)
        for span in gpu.parts:
            relevant |= uses_gpu & (end_ns > span.start_ns) & (start_ns < span.end_ns)
    return calls.with_columns(cost_ns=pl.Series(cost_ns)).filter(relevant | (cost_ns > 0))


def _site_texts(timeline: Timeline, rows: Ints) -> pl.DataFrame:
    """For the blocking calls at `rows`: `copy`, `size_bytes`, and `site` in words."""
    sites = sync_sites(timeline, rows).select(SyncSite._fields)
    distinct = sites.unique(maintain_order=True)
    texts = pl.Series([sync_site_text(SyncSite(*row)) for row in distinct.iter_rows()], dtype=pl.String)
    named = sites.join(distinct.with_columns(site=texts), on=sites.columns, nulls_equal=True, maintain_order="left")
    return named.select("copy", "size_bytes", "site")


def _site_fact(window: Window, site: dict[str, Any]) -> Fact | None:
    stops, wait_ns = site["stops"], site["wait_ns"]
    each, idle_ns = window.per_step(stops), site["cost_ns"] / stops
    often = f"{stops:,} times" if stops > 1 else "once"
    if each and round(each) and abs(each - round(each)) * stops / each < len(window.gpus) + 0.5:
        each = round(each)  # a call at the window's edge can be one more or one fewer
    if each and each >= RARE_PER_STEP:
        often = "once a step" if each == 1 else f"{each:,.3g} times a step"
        often += " on the average GPU" * (len(window.gpus) > 1)
    else:  # the window's ends cut into the period of a rare call, so its count gives no rate
        often += " as the window opens" if site["is_earlier"] else " in the window"
    value = (
        "the sync after it " * site["by_sync"]
        + f"holds the thread {often}, {'on average ' * (stops > 1)}for {units.duration(wait_ns)}, "
    )
    value += f"which is charged with {units.duration(idle_ns)} of idle time"
    return fact(site["site"], value, call_count=stops, calls_per_step=each, mean_wait_ns=wait_ns, mean_idle_ns=idle_ns)


def _next_in_line(run: Needs, cost: TimeCost, unlisted: pl.DataFrame) -> Fact | None:
    """A call that finds the queue drained is charged nothing, but would drain it once the call before it is gone."""
    gpu = run.window.gpus[0]
    drained = cost.part(gpu, Cause.SYNC, gpu.parts.clip(gpu.ledger.drained_by))
    pieces = pl.DataFrame({"call": drained.tag, "start_ns": drained.start_ns, "end_ns": drained.end_ns})
    stops = Spans.cover(pieces.group_by("call").agg(pl.col("start_ns").min(), pl.col("end_ns").max()))
    draining = unlisted.filter(pl.col("kind") != CallKind.EVENT_SYNC)  # an event may be one from long ago
    inside = draining.filter(stops.contains(column(draining, "start_ns")))
    held_ns = stops[stops.touches(Spans.cover(inside))].total_ns
    if held_ns < MAJORITY_SHARE * stops.total_ns or inside.is_empty():
        return None
    return fact("Blocks in that time too, and could empty the queue instead", inside["site"].mode().sort()[0])


def _share_after(run: Needs, calls: pl.DataFrame, pattern: str | catalogue.NamePattern, count: int) -> float:
    """The share of these blocking calls that have such a kernel among the last few to end before they return."""
    gpu = run.window.leader or run.window.gpus[0]
    kernels = gpu.ops_of(*KERNEL_KINDS).select("start_ns", "name")
    if kernels.is_empty():
        return 0
    returned_ns = column(calls, "end_ns")[:: calls.height // MAX_LOOKED_AT + 1]
    rows = (np.searchsorted(column(kernels, "start_ns"), returned_ns)[:, None] - np.arange(1, count + 1)).clip(0)
    matching = kernels[rows.ravel()].select(catalogue.matches("name", pattern)).to_series().to_numpy()
    return float(matching.reshape(rows.shape).any(axis=1).mean())


def _share_in_mpi(run: Needs, calls: pl.DataFrame) -> float:
    inside = KeyedSpans.cover(run.timeline.host.mpi_calls).contains(*columns(calls, "thread", "start_ns"))
    return float(column(calls, "cost_ns")[inside].sum() / max(column(calls, "cost_ns").sum(), 1))


def _actions(run: Needs, site: dict[str, Any], calls: pl.DataFrame, has_stacks: bool) -> tuple[str, ...]:
    """What the `calls` of one site need."""
    framework = run.program.framework
    if _share_in_mpi(run, calls) > MAJORITY_SHARE:
        return (_OF_MPI,)
    if site["kind"] == CallKind.MEMSET:
        return (_MEMSET,)
    if framework.serves_tokens or (run.window.generator and site["copy"] == OpKind.D2H):
        return (framework.setting("overlap"),)
    if site["copy"] == OpKind.D2H and _share_after(run, calls, catalogue.POINT_TO_POINT_KERNEL, 1) > MAJORITY_SHARE:
        return (_EXCHANGED,)
    if site["copy"] == OpKind.D2H and framework.name == "PyTorch":
        each = run.window.per_step(site["stops"]) or math.inf
        scaling = _share_after(run, calls, catalogue.SCALER_TEST_KERNEL, LOOK_BACK)
        if run.program.trains and site["size_bytes"] and each <= MAX_LOSS_READS:
            return (*[_LOSS] * (1 - scaling >= MIN_ACTION_SHARE), *[_SCALER] * (scaling >= MIN_ACTION_SHARE))
        return (*framework.actions(_READBACK), *[_FIND_THEM] * (not has_stacks))
    if not framework.is_python and _share_after(run, calls, catalogue.THRUST_KERNEL, 1) > MAJORITY_SHARE:
        return (_THRUST,)
    if site["copy"] == OpKind.D2H and framework.uses_directives and site["name"].startswith("cuda"):
        return (_NOT_A_DIRECTIVE,)  # their runtimes call the driver
    if site["copy"] == OpKind.D2H and framework.name == "OpenACC" and site["name"].startswith("cuCtxSync"):
        return (_WAITED_FOR,)  # an update that is not `async` waits for its stream alone
    if site["copy"] is not None:
        return framework.actions(_READBACK if site["copy"] == OpKind.D2H else _UPLOAD)
    if not site["name"].startswith("cu") or "Query" in site["name"]:
        return (_POLLING,)
    if framework.name == "OpenACC" and (run.window.per_step(run.timeline.syncs.sum()) or math.inf) < RARE_PER_STEP:
        return (_RARE_WAIT,)
    if site["kind"] == CallKind.STREAM_SYNC and framework.name == "PyTorch":
        return (_OF_A_STREAM,)
    return (_EVENT,) if site["kind"] == CallKind.EVENT_SYNC else framework.actions(_EXPLICIT)


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    calls = _blocking_calls(run, cost)
    calls = calls.with_columns(_site_texts(run.timeline, column(calls, "call")))
    # The call that returns as the window begins waited for the warm-up.
    inside = pl.col("start_ns") >= min(gpu.span.start_ns for gpu in run.window.gpus)
    timed = inside | ~inside.any() | (run.window.leader is None)
    sites = calls.group_by("site").agg(
        pl.col("cost_ns").sum(),
        pl.col("copy", "size_bytes", "kind", "name").first(),
        # A copy and the sync that completes it are one stop of the program.
        stops=pl.col("kind").filter(timed).unique_counts().max().fill_null(1),
        wait_ns=DURATION_NS.filter(timed).sum() / pl.col("kind").filter(timed).unique_counts().max(),
        first_ns=pl.col("end_ns").min(),
        is_earlier=~inside.any(),
        by_sync=pl.col("copy").first().is_not_null() & pl.col("kind").is_in(SYNC_KINDS).all(),
    )
    sites = sites.sort("cost_ns", "site", descending=True).head(LISTED)
    sites = sites.filter(pl.col("cost_ns") >= MIN_LISTED_SHARE * pl.col("cost_ns").max())
    main = sites.filter(pl.col("cost_ns") >= MIN_ACTION_SHARE * pl.col("cost_ns").max())
    # Nothing could be queued ahead of a call that no launch follows.
    last_ns = max(gpu.timeline.ops["start_ns"][-1] for gpu in run.window.gpus)
    followed = main.filter(pl.col("first_ns") < last_ns)
    main = followed if followed.height else main
    copies, hot = (
        main["copy"].to_list(),
        run.hot_frames.calling(calls.filter(pl.col("site").is_in(sites["site"].head(1).implode()))),
    )
    actions = [
        action
        for site in main.iter_rows(named=True)
        for action in _actions(run, site, calls.filter(site=site["site"]), bool(hot))
    ]
    if sites.height > 1:
        hot = tuple(replace(own, source=own.source.replace("these calls", "the first of these calls")) for own in hot)
    os_calls = run.timeline.host.os_calls
    writing = run.evidence.share_in(cost, frames.filtered(os_calls, kind=int(OsKind.WRITE)), Reason.AFTER_SYNC)
    if prints := writing * cost.time_ns(Reason.AFTER_SYNC) > MAJORITY_SHARE * cost.total_ns:
        actions.insert(0, _PRINTS)
    steering = "; a readback that steers the program may have to stay" if OpKind.D2H in copies else ""
    title = f"Remove blocking synchronisation {'from the loop' if run.window.leader else 'between launches'}"
    if run.program.framework.serves_tokens:
        title = "Prepare each step while the one before runs"
    elif actions[:1] == [_OF_MPI]:
        title = "Avoid the synchronisation inside MPI"
    return Recommendation(
        title=title,
        seen=f"Blocking calls left the GPU idle for {cost.in_words}.",
        why=_OWN_TIME if cost.time_ns(Reason.AFTER_SYNC) < MIN_ACTION_SHARE * cost.total_ns else _DRAINS,
        confidence="likely",
        facts=(
            *(_site_fact(run.window, own) for own in sites.iter_rows(named=True)),
            run.evidence.by_event(cost, "OS calls after them", os_calls, Reason.AFTER_SYNC) if prints else None,
            _next_in_line(run, cost, calls.filter(~pl.col("site").is_in(sites["site"].implode()))),
        ),
        frames=hot,
        actions=tuple(dict.fromkeys(actions)),
        confirm="Take the call out for one run, even if the results are then wrong, and compare the times.",
        fixes=(Fix(FixKind.SYNC),),
        assumption=f"the blocking calls go, except those whose data the host works on{steering}",
    )


def _remark(run: Needs) -> str | None:
    calls, overlap_ns = _blocking_calls(run, run.costs.rest), 0
    for gpu in run.window.gpus:
        blocked = Spans.cover(calls.filter(pl.col("thread").is_in(blocks.distinct(column(gpu.ops, "thread")).tolist())))
        overlap_ns += sum((gpu.pieces(reason) & blocked).total_ns for reason in BUSY_REASONS)
    if (share := overlap_ns / max(run.window.total_ns, 1)) < SUSPECT_HOST_SHARE:
        return None
    return (
        f"Blocking calls also overlap the GPU's work, for {units.percent(share)} of the window, which is not idle time."
    )


RULE = LedgerRule("blocking-sync", "Blocking synchronisation", Cause.SYNC, _recommend, remark=_remark)
