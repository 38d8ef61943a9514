"""Recognise the upload of an input batch from the shape of the work around it, with no annotation."""

import numpy as np
import polars as pl

from nsys_diagnose.timeline.intervals import Spans, column
from nsys_diagnose.timeline.launches import NO_CALL
from nsys_diagnose.trace import COMPUTE_KINDS, OpKind

MIN_BATCHES = 3
MIN_BATCH_BYTES = 512  # smaller uploads are scalars and kernel arguments
MIN_MODEL_KERNELS = 8  # a batch feeds a model; upload, one kernel, download is a plain offload
MAX_KERNELS_IN_BURST = 2  # casts and transposes that may sit between the tensors of one batch
MAX_SIZE_SPREAD = 4  # padded sequences vary in size from batch to batch, but by less than this factor
MIN_UPLOAD_SHARE = 0.5  # batches carry most of what is uploaded while they recur; offloaded weights have rivals
MAX_DOWNLOAD_RATIO = 0.5  # a model consumes its batch; data that comes back is the host's working set
MIN_REGULAR_SHARE = 0.5  # at least this share of batches is followed by the same amount of work


def _bursts(ops: pl.DataFrame) -> pl.DataFrame:
    """Runs of uploads in one process's operations, which are in launch order, and the work after each run."""
    kind = pl.col("kind")
    # A graph stands for a whole model's kernels.
    weight = pl.when(kind == OpKind.GRAPH).then(MIN_MODEL_KERNELS).otherwise(kind == OpKind.KERNEL).cast(pl.Int64)
    kernels = ops.filter(kind.is_in(COMPUTE_KINDS))
    counted = ops.with_columns(
        work=weight.cum_sum(),
        position=kind.is_in(COMPUTE_KINDS).cum_sum(),
        downloaded=pl.when(kind == OpKind.D2H).then("size_bytes").otherwise(0).cum_sum(),
    )
    uploads = counted.filter(kind == OpKind.H2D, pl.col("size_bytes") >= MIN_BATCH_BYTES)
    burst = (pl.col("work").diff() > MAX_KERNELS_IN_BURST).fill_null(True).cum_sum()
    bursts = uploads.group_by(burst.alias("burst"), maintain_order=True).agg(
        pl.col("size_bytes").sum(),
        pl.col("call", "work", "position", "downloaded").last(),
        first_position=pl.col("position").first(),
    )
    names = np.append(column(kernels, "name"), 0)
    position = column(bursts, "position").astype(np.int64)
    # Libraries choose among variants by shape, so one kernel names a sequence more reliably than many.
    return bursts.with_columns(
        opening=pl.Series(names[position]),
        work=pl.col("work").shift(-1, fill_value=counted["work"][-1]) - pl.col("work"),
        downloaded=pl.col("downloaded").shift(-1, fill_value=counted["downloaded"][-1]) - pl.col("downloaded"),
        after_call=pl.Series(np.append(NO_CALL, column(kernels, "call"))[column(bursts, "first_position")]),
        uploaded=pl.col("size_bytes").cum_sum(),
    )


def _batches(bursts: pl.DataFrame) -> pl.DataFrame:
    size, work, uploaded = pl.col("size_bytes"), pl.col("work"), pl.col("uploaded")
    usual_size = size.median().over("opening")
    alike = bursts.filter(size.is_between(usual_size / MAX_SIZE_SPREAD, usual_size * MAX_SIZE_SPREAD))
    # Training and validation batches open alike and differ in length, so any length that recurs counts.
    alike = alike.with_columns(regular=(pl.len().over("opening", "work") > 1) & (work >= MIN_MODEL_KERNELS))
    recurs = (
        (pl.len() >= MIN_BATCHES)
        & (pl.col("regular").mean() >= MIN_REGULAR_SHARE)
        & (size.sum() >= MIN_UPLOAD_SHARE * (uploaded.last() - uploaded.first() + size.first()))
        & (pl.col("downloaded").median() <= MAX_DOWNLOAD_RATIO * size.median())
    )
    return alike.filter(recurs.over("opening"))


def batch_waits(ops: pl.DataFrame, calls: pl.DataFrame) -> dict[int, Spans]:
    """By process, the time from the last kernel launch before each batch to the batch's last upload call."""
    uploads = ops.filter(pl.col("kind") == OpKind.H2D, pl.col("size_bytes") >= MIN_BATCH_BYTES)
    found = {}
    for pid, upload_count in uploads["pid"].value_counts().iter_rows():
        own = ops.select("pid", "call", "kind", "name", "size_bytes").filter(pl.col("call") != NO_CALL, pid=pid)
        if upload_count < MIN_BATCHES or own.is_empty():
            continue
        own = own if own["call"].is_sorted() else own.sort("call", maintain_order=True)
        batches = _batches(_bursts(own)).filter(pl.col("after_call") != NO_CALL)
        start_ns = column(calls, "end_ns")[column(batches, "after_call")]
        end_ns = column(calls, "start_ns")[column(batches, "call")]
        found[pid] = Spans.union(start_ns, np.maximum(start_ns, end_ns))
    return found
