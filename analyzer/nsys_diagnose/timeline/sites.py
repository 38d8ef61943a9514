"""Name the places in a program at which it blocks on the GPU."""

from collections.abc import Callable

import numpy as np
import polars as pl

from nsys_diagnose import units
from nsys_diagnose.arrays import Ints, column, groups
from nsys_diagnose.timeline.build import Timeline
from nsys_diagnose.timeline.launches import NO_CALL
from nsys_diagnose.trace import HOST_COPY_KINDS, CallKind, OpKind

RESULT_BYTES = 1024  # a download this large is data that the host works on, not a figure for a log
SCALAR_BYTES = 64  # a readback this small is a loss, a flag or a token, and its size names it well


def _copies_behind(timeline: Timeline, rows: Ints) -> pl.DataFrame:
    """For each call, the kind and size of its own copy, or of the copy just before it that a stream sync completes."""
    calls = timeline.trace.calls
    kind, thread = column(calls, "kind"), column(calls, "thread")
    owner = rows.copy()
    for own_thread, own in groups(thread[rows]):
        sequence = np.flatnonzero((thread == own_thread) & (kind != CallKind.OTHER) & (kind != CallKind.QUERY))
        before = sequence[np.maximum(np.searchsorted(sequence, rows[own]) - 1, 0)]
        completes = (kind[rows[own]] == CallKind.STREAM_SYNC) & (kind[before] == CallKind.ASYNC_COPY)
        owner[own] = np.where(completes, before, rows[own])
    copies = pl.concat(
        gpu.ops.select("call", "kind", "size_bytes").filter(
            pl.col("kind").is_in(HOST_COPY_KINDS), pl.col("call") != NO_CALL
        )
        for gpu in timeline.gpus
    )
    owners = pl.DataFrame({"call": owner.astype(np.int32)})
    return owners.join(copies.unique("call", keep="first"), on="call", how="left", maintain_order="left")


def sync_sites(timeline: Timeline, rows: Ints, shown: Callable[[str], str] = str) -> pl.DataFrame:
    """For blocking calls at `rows`: call, copy (the OpKind that it completes, or null), bulk_download and site."""
    calls = timeline.trace.calls[rows]
    copies = _copies_behind(timeline, rows)
    sites = pl.DataFrame(
        {
            "call": rows,
            "copy": copies["kind"],
            "name": timeline.trace.calls["name"].gather(copies["call"]).cast(pl.String),
            "size_bytes": copies.select(pl.when(pl.col("size_bytes") <= SCALAR_BYTES).then("size_bytes")).to_series(),
            "bulk_download": ((copies["kind"] == OpKind.D2H) & (copies["size_bytes"] >= RESULT_BYTES)).fill_null(False),
            "label": timeline.threads.labels_at(column(calls, "thread"), column(calls, "start_ns")),
        }
    )

    def describe(copy: int | None, name: str, size_bytes: int | None, label: str | None) -> str:
        what = "" if copy is None else "readback" if copy == OpKind.D2H else "blocking upload"
        what += f" of {units.size(size_bytes)}" if size_bytes else ""
        return (f"{what} ({name})" if what else name) + (f" in \u201c{shown(label)}\u201d" if label else "")

    keys = ["copy", "name", "size_bytes", "label"]
    distinct = sites.select(keys).unique(maintain_order=True)
    distinct = distinct.with_columns(site=pl.Series([describe(*row) for row in distinct.iter_rows()], dtype=pl.String))
    return sites.join(distinct, on=keys, nulls_equal=True, maintain_order="left").select(
        "call", "copy", "bulk_download", "site"
    )
