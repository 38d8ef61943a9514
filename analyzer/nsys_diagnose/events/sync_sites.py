"""The places in a program at which it blocks on the GPU."""

from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Ints, among, column, columns, groups, groups_or_whole
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.model.fixes import SyncSelector
from nsys_diagnose.model.trace import HOST_COPY_KINDS, SYNC_KINDS, CallKind, OpKind

RESULT_BYTES = 1024  # a download this large is data that the host works on, not a figure for a log
SCALAR_BYTES = 64  # a readback this small is a loss, a flag or a token, and its size names it well


def _copies_behind(timeline: Timeline, rows: Ints) -> pl.DataFrame:
    """For each call, the kind and size of its own copy, or of the host copy just before it that a sync completes."""
    calls = timeline.host.calls
    kind, thread = columns(calls, "kind", "thread")
    passive = (CallKind.OTHER, CallKind.QUERY, CallKind.EVENT_RECORD, CallKind.STREAM_WAIT)
    before, active = rows.copy(), blocks.rows_where(lambda own: ~among(own, passive), kind)
    by_thread = dict(groups_or_whole(blocks.taken(thread, active)))
    for blocked_thread, on_thread in groups(blocks.taken(thread, rows)):
        sequence = blocks.taken(active, by_thread[blocked_thread])
        before[on_thread] = sequence[np.maximum(np.searchsorted(sequence, rows[on_thread]) - 1, 0)]
    owner = np.where((kind[before] == CallKind.ASYNC_COPY) & among(kind[rows], SYNC_KINDS), before, rows)
    copies = pl.concat(gpu.ops_of(HOST_COPY_KINDS).select("call", "kind", "size_bytes") for gpu in timeline.gpus)
    owners = pl.DataFrame({"call": np.where(np.isin(owner, column(copies, "call")), owner, rows).astype(np.int32)})
    return owners.join(copies.unique("call", keep="first"), on="call", how="left", maintain_order="left")


class SyncSite(NamedTuple):
    """A place in the program that blocks on the GPU."""

    copy: int | None
    """The OpKind of the copy that the call waits for."""
    name: str
    """Of the CUDA call: the copy's, if there is one."""
    size_bytes: int | None
    """Of a copy that is no more than a scalar."""
    label: str | None
    """Of the innermost of the program's NVTX ranges."""


def sync_sites(timeline: Timeline, rows: Ints) -> pl.DataFrame:
    """For blocking calls at `rows`: call, bulk_download, and the fields of `SyncSite`."""
    calls = frames.taken(timeline.host.calls, rows)
    copies = _copies_behind(timeline, rows)
    return pl.DataFrame(
        {
            "call": rows,
            "bulk_download": ((copies["kind"] == OpKind.D2H) & (copies["size_bytes"] >= RESULT_BYTES)).fill_null(False),
            "copy": copies["kind"],
            "name": timeline.host.calls["name"].gather(copies["call"]).cast(pl.String),
            "size_bytes": copies.select(pl.when(pl.col("size_bytes") <= SCALAR_BYTES).then("size_bytes")).to_series(),
            "label": timeline.threads.labels_at(column(calls, "thread"), column(calls, "start_ns")),
        }
    )


def at_site(selector: SyncSelector) -> pl.Expr:
    """Whether a row of `sync_sites` is one that the user means."""

    def holds(name: str, text: str) -> pl.Expr:
        return pl.col(name).fill_null("").str.to_lowercase().str.contains(text, literal=True)

    wanted = [holds("name", selector.call), holds("label", selector.range_name)]
    wanted += [holds("name", word) | holds("label", word) for word in selector.words]
    if selector.direction:
        wanted.append(pl.col("copy") == OpKind[selector.direction.upper()])
    if selector.size_bytes is not None:
        wanted.append(pl.col("size_bytes") == selector.size_bytes)
    return (holds("name", selector.text) | holds("label", selector.text) | pl.all_horizontal(wanted)).fill_null(False)
