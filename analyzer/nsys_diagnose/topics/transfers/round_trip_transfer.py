"""Data goes down to the host and up again in every step, when it could stay on the GPU."""

from dataclasses import replace

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.core.units import SECOND, US
from nsys_diagnose.events.idle.host import SIZEABLE_COPY_BYTES
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, RootCause
from nsys_diagnose.findings.missing_records import needs_copies
from nsys_diagnose.findings.rule import MIN_ACTION_SHARE, Recommendation
from nsys_diagnose.hardware.gpus import GB
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import ByScenario, Shorten
from nsys_diagnose.model.trace import HOST_COPY_KINDS, OpKind
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.transfers.link_facts import moved_fact

MIN_TRIPS = 3  # fewer are a program's phases, not its loop
BALANCED_SHARE = 0.8  # of the copies of one size must have a partner; with two up for one down, they are inputs
FASTEST_HOST_BYTES_PER_S = 20 * GB  # a host that was busy for less time than this takes has not been through the data
CALL_OVERHEAD_NS = 100 * US  # between any two calls
MIN_UNTOUCHED_SHARE = 0.5  # of the downloads of one size
_HOST_WORK = (Reason.HOST_WORK, Reason.DISPATCH, Reason.AFTER_SYNC, Reason.LOADER_PATTERN)
_OTHER_DATA = (Reason.LOADER_NAMED, Reason.LOADER_THREAD, Reason.REQUEST_WAIT, Reason.HOST_COLLECTIVE)

_ACTIONS = {
    "PyTorch": (
        "Keep these tensors on the GPU: take `.cpu()` and `.numpy()` out of the loop, and the `.to()` after them.",
    ),
    "JAX": ("Pass the arrays from step to step as they are, with no `np.asarray` or `jax.device_get` between.",),
    "OpenACC": (
        "Put one `#pragma acc data copy(...)` region around the whole loop, and `update self(...)` only where the "
        "host reads the arrays.",
    ),
    "OpenMP": (
        "Put one `#pragma omp target data map(...)` region around the whole loop, and `target update from(...)` only "
        "where the host reads the arrays.",
    ),
    PLAIN_CUDA: ("Upload once before the loop, and download once after it. Swap device pointers between steps.",),
}
_CHUNKS = "If each step really works on other data, pin the buffers and overlap the copies with compute instead."
_CAUSES = (Cause.H2D_TRANSFER, Cause.D2H_TRANSFER, Cause.HOST_CODE, Cause.SYNC)
MOVED_WON = ByScenario(0.5, 0.9, 1)  # a GPU has at least twice, and mostly over ten times, the host's memory bandwidth


def _with_next_upload(copies: pl.DataFrame) -> pl.DataFrame:
    """The downloads, each with `back_ns`: when the next upload of its size and process began."""
    back_ns = pl.when(pl.col("kind") == OpKind.H2D).then("start_ns").backward_fill().over("pid", "size_bytes")
    return copies.with_columns(back_ns=back_ns).filter(kind=int(OpKind.D2H)).drop_nulls("back_ns")


def _time_in_ns(gpu: GpuWindow, reasons: tuple[Reason, ...], trips: pl.DataFrame) -> pl.Series:
    away_ns = columns(trips, "end_ns", "back_ns")
    return pl.Series(np.sum([gpu.pieces(reason).covered_between(*away_ns) for reason in reasons], axis=0))


@once
def _round_trip_copies(gpu: GpuWindow) -> pl.DataFrame:
    """Copies carry no addresses, so this goes by size. `worked_on` says whether the host had time for the data."""
    size, uploads = pl.col("size_bytes"), pl.col("kind") == OpKind.H2D
    copies = gpu.ops_of(*HOST_COPY_KINDS).filter(size >= SIZEABLE_COPY_BYTES)
    fewer, more = (pick(uploads.sum(), (~uploads).sum()) for pick in (pl.min_horizontal, pl.max_horizontal))
    copies = copies.filter(((fewer >= MIN_TRIPS) & (fewer >= BALANCED_SHARE * more)).over("pid", "size_bytes"))
    if copies.is_empty():
        return copies.with_columns(worked_on=False)
    trips = _with_next_upload(copies)
    # Uploads that run beside downloads are a pipeline over chunks, each of which passes through once.
    uploading = Spans.cover(copies.filter(uploads))
    trips = trips.with_columns(
        serial=pl.Series(uploading.covered_between(*columns(trips, "start_ns", "end_ns")) == 0),
        untouched=_time_in_ns(gpu, _HOST_WORK, trips) < CALL_OVERHEAD_NS + size / FASTEST_HOST_BYTES_PER_S * SECOND,
        fed=_time_in_ns(gpu, _OTHER_DATA, trips) > 0,
    )
    # With a kernel between the two, or a wait like a loader's, the upload is more likely the next input.
    computed = (_time_in_ns(gpu, (Reason.COMPUTE, Reason.LOADER_PATTERN), trips) == 0) & (
        _time_in_ns(gpu, (Reason.HOST_WORK, Reason.AFTER_SYNC), trips) > 0
    )
    alone = pl.col("serial") & ~pl.col("fed")
    sizes = (
        trips.with_columns(computed=computed)
        .group_by("size_bytes")
        .agg(
            untouched=(alone & pl.col("untouched")).mean(),
            returns=(alone & (pl.col("untouched") | pl.col("computed"))).mean(),
        )
    )
    sizes = sizes.filter(pl.col("returns") > MIN_UNTOUCHED_SHARE).select(
        "size_bytes", worked_on=pl.col("untouched") <= MIN_UNTOUCHED_SHARE
    )
    return copies.join(sizes, on="size_bytes", maintain_order="left")


def _host_work(gpu: GpuWindow) -> Spans:
    """The host's time between a download and the upload of what it made of it."""
    away = _with_next_upload(_round_trip_copies(gpu).filter("worked_on"))
    return Spans.union(*columns(away, "end_ns", "back_ns")) & Spans.merge(
        map(gpu.pieces, (Reason.HOST_WORK, Reason.AFTER_SYNC))
    )


def _copying(run: Needs) -> dict[int, Spans]:
    spans = {}
    for gpu in run.window.gpus:
        copies = _round_trip_copies(gpu)
        calls = run.timeline.host.calls[copies.filter(pl.col("call") != NO_CALL)["call"]]
        spans[gpu.index] = Spans.merge([Spans.cover(copies), Spans.cover(calls)]) - gpu.pieces(Reason.COMPUTE)
    return spans


def _spans(run: Needs, rest: TimeCost) -> dict[int, Spans]:
    copying = _copying(run)
    return {gpu.index: Spans.merge([copying[gpu.index], _host_work(gpu)]) for gpu in run.window.gpus}


def _for_host_work(run: Needs, cost: TimeCost, proposed: Recommendation) -> Recommendation:
    work = {gpu.index: _host_work(gpu) for gpu in run.window.gpus}
    return replace(
        proposed,
        title="Move the host's work between a download and an upload to the GPU",
        seen=f"A download, host work and an upload of the same size held up the GPU for {cost.in_words}.",
        why=(
            "Each download is followed by host work and then an upload of exactly its size, with no kernel between. A "
            "trace has no addresses, so it cannot prove that the upload is made from the download."
        ),
        confidence="inferred",
        facts=(
            *proposed.facts,
            time_fact("In the host's work", run.window, sum(spans.total_ns for spans in work.values())),
            run.evidence.by_range(cost, Reason.HOST_WORK, Reason.AFTER_SYNC),
        ),
        frames=run.hot_frames.during(run.evidence.idle_by_thread(cost, [Reason.HOST_WORK])),
        actions=("Do that work in a kernel. Both copies then go too, and the data stays on the GPU between steps.",),
        fixes=(Shorten(_copying(run)), Shorten(work, MOVED_WON)),
        assumption="the GPU does this work several times as fast as the host, and the copies go",
    )


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    copies = pl.concat(map(_round_trip_copies, run.window.gpus))
    proposed = Recommendation(
        title="Keep the data on the GPU between steps",
        seen=f"Copies down to the host and back held up the GPU for {cost.in_words}.",
        why=(
            "Each download is followed by an upload of exactly its size, too soon for the host to have worked on the "
            "data. A trace has no addresses, so it cannot prove that the bytes are the same."
        ),
        confidence="likely",
        facts=(moved_fact("Moved in each direction", run.window, copies.filter(kind=int(OpKind.D2H))),),
        actions=(*run.program.framework.actions(_ACTIONS), _CHUNKS),
        confirm="In a new trace, copies of this size should appear only before and after the loop.",
        fixes=(Shorten(_copying(run)),),
        assumption="these copies go, in both directions",
    )
    return (
        _for_host_work(run, cost, proposed)
        if cost.time_ns(Reason.HOST_WORK, Reason.AFTER_SYNC) >= MIN_ACTION_SHARE * cost.total_ns
        else proposed
    )


RULE = LedgerRule(
    "round-trip-transfer",
    "Round trips of large buffers",
    Cause.H2D_TRANSFER,
    _recommend,
    needs_copies,
    root_cause=RootCause("spent on data that goes to the host and back", _CAUSES, _spans),
)
