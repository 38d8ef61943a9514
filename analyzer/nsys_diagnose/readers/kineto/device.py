"""The events that describe work on the GPU."""

import re

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.frames import concat_events, renamed
from nsys_diagnose.core.units import US
from nsys_diagnose.model.operators import TYPE_BYTES
from nsys_diagnose.model.schemas import SCHEMAS
from nsys_diagnose.model.trace import BLOCK_FACTORS, CallKind, OpKind
from nsys_diagnose.readers.events import MAX_COPY_BYTES, OP_NAMES, in_time_order, kernel_kind, kinds_of, usable_size
from nsys_diagnose.readers.kineto.columns import OUT_OF_MEMORY, Category
from nsys_diagnose.readers.kineto.operators import data_type

# A copy's name reads "Memcpy HtoD (Pageable -> Device)". A is a CUDA array.
_COPY_KINDS = {r"\bHto[DA]\b": OpKind.H2D, r"\b[DA]toH\b": OpKind.D2H, r"\bPtoP\b": OpKind.PEER}
_MAX_REGISTERS, _MAX_SHARED_BYTES = 2**9 - 1, 2**24  # what a packed block holds
_INT32_MAX = 2**31 - 1
MAX_PROFILED_SYNC_NS = 50 * US  # what a sync with nothing to wait for can take under the profiler


def _copy_kind(name: str) -> OpKind:
    return next((kind for pattern, kind in _COPY_KINDS.items() if re.search(pattern, name)), OpKind.DEVICE_COPY)


def undirected_copies(copies: pl.DataFrame) -> int:
    """The copies whose direction is not recorded, and which count as copies within the GPU."""
    return int((~copies["name"].cast(pl.String).str.contains(r"\b[HDAP]to[HDAP]\b")).sum())


def _within(name: str, top: int, least: int = 0) -> pl.Expr:
    """The column, with null for what cannot be one of its values. Kineto writes -1 for "none"."""
    return pl.when(pl.col(name).is_between(least, top)).then(name)


def correlation(name: str = "correlation") -> pl.Expr:
    return _within(name, 2**32 - 1).fill_null(0).cast(pl.UInt32)


def _placed(events: pl.DataFrame, ordinals: list[int], pid: int) -> pl.DataFrame:
    gpu = pl.col("device").replace_strict(ordinals, range(len(ordinals)), default=None, return_dtype=pl.Int16)
    stream = _within("stream", _INT32_MAX).cast(pl.Int32)
    return events.with_columns(correlation(), stream, gpu=gpu, pid=pl.lit(pid, pl.Int32))


def read_ops(frames: dict[Category, pl.DataFrame], ordinals: list[int], pid: int) -> pl.DataFrame:
    """`GpuEvents.ops`, with null for a stream or a size that is missing."""
    kernels, copies, memsets = frames[Category.KERNEL], frames[Category.COPY], frames[Category.MEMSET]
    resources = (
        _within("registers", _MAX_REGISTERS).fill_null(0) * BLOCK_FACTORS[3]
        + _within("shared_bytes", _MAX_SHARED_BYTES).fill_null(0) * BLOCK_FACTORS[4]
    )
    size, no_launch = usable_size(), dict.fromkeys(("grid", "block"), pl.lit(0, pl.Int64))
    parts = [
        kernels.with_columns(
            kinds_of(kernels["name"], kernel_kind),
            block=pl.col("block") + resources * (pl.col("block") > 0),
            size_bytes=pl.lit(0, pl.Int64),
            pageable=False,
        ),
        copies.with_columns(
            size,
            kinds_of(copies["name"], _copy_kind),
            renamed(copies["name"], lambda name: OP_NAMES[_copy_kind(name)]),
            pageable=pl.col("name").cast(pl.String).str.contains(r"to[DAH] \((Pageable -> [DA]|[DA].* -> Pageable)"),
            **no_launch,
        ),
        memsets.with_columns(
            size,
            renamed(memsets["name"], lambda _: OP_NAMES[OpKind.MEMSET]),
            kind=pl.lit(int(OpKind.MEMSET), pl.UInt8),
            pageable=False,
            **no_launch,
        ),
    ]
    ops = concat_events([_placed(part, ordinals, pid).select(*SCHEMAS["ops"]) for part in parts])
    return in_time_order(ops, "gpu", "kind", "name", "stream")


def without_repeats(ops: pl.DataFrame) -> pl.DataFrame:
    """A stream cannot run one operation twice at once, so such a row was written twice. `ops` are in time order."""
    if not (np.diff(column(ops, "start_ns")) == 0).any():
        return ops
    is_same = (pl.col(name).eq_missing(pl.col(name).shift()) for name in ops.columns)
    return ops.filter(~(pl.all_horizontal(is_same) & (pl.col("end_ns") > pl.col("start_ns"))))


def without_foreign_syncs(calls: pl.DataFrame, ops: pl.DataFrame, syncs: pl.DataFrame) -> pl.DataFrame:
    """`calls`, where a device sync that returned at once, with this GPU still at work, is no sync.

    A program that puts its tensors on `cuda:4` and never selects that GPU synchronises GPU 0, as the profiler does too.
    """
    unplaced = (
        calls.with_row_index("row")
        .filter(kind=int(CallKind.DEVICE_SYNC))
        .join(syncs.select(correlation()), on="correlation", how="anti")
    )
    prompt = unplaced.filter(pl.col("end_ns") - pl.col("start_ns") <= MAX_PROFILED_SYNC_NS)
    if prompt.is_empty() or ops.is_empty():
        return calls
    issued = ops.select("correlation", done_ns="end_ns").sort("correlation").with_columns(pl.col("done_ns").cum_max())
    early = (
        prompt.sort("correlation")
        .join_asof(issued, on="correlation")
        .filter(pl.col("done_ns") > pl.col("end_ns") + MAX_PROFILED_SYNC_NS)
    )
    if early.height < unplaced.height:  # one that waited shows that the GPU was selected, and the clocks are at fault
        return calls
    return calls.with_columns(calls["kind"].clone().scatter(early["row"], int(CallKind.OTHER)))


def read_stream_refs(syncs: pl.DataFrame, calls: pl.DataFrame, ordinals: list[int], pid: int) -> pl.DataFrame:
    """A wait names the call that recorded its event, so that call's id serves as the event's."""
    syncs = _placed(syncs, ordinals, pid).with_columns(event=_within("record_correlation", 2**32 - 1))
    records = syncs.drop_nulls("event").with_columns(
        correlation=correlation("event"), stream=_within("record_stream", _INT32_MAX).cast(pl.Int32)
    )
    refs = [syncs, records]
    if len(ordinals) == 1:  # without sync events, this much is still certain
        whole = calls.filter(kind=int(CallKind.DEVICE_SYNC)).join(syncs, on="correlation", how="anti")
        refs.append(whole.select("correlation", gpu=pl.lit(0, pl.Int16), pid=pl.lit(pid, pl.Int32)))
    return pl.concat(refs, how="diagonal").select(*SCHEMAS["stream_refs"])


def collective_sizes(events: pl.DataFrame, *kept: str | pl.Expr) -> pl.DataFrame:
    """`kept`, the group and size_bytes. As in NCCL's own records, a gather's or a scatter's is one rank's part."""
    sized = events.drop_nulls(["elements_in", "dtype"]).with_columns(pl.col("dtype").cast(pl.String))
    element_bytes = {name: TYPE_BYTES[kind] for name in sized["dtype"].unique() if (kind := data_type(name))}
    count = pl.min_horizontal(_within(name, MAX_COPY_BYTES, least=1) for name in ("elements_in", "elements_out"))
    size = count * pl.col("dtype").replace_strict(element_bytes, default=None, return_dtype=pl.Int64)
    groups = "group", _within("group_size", _INT32_MAX, least=1), "group_axis"
    return sized.select(*kept, *groups, size_bytes=size).drop_nulls("size_bytes")


def read_memory(events: pl.DataFrame, ordinals: list[int]) -> pl.DataFrame:
    """`GpuEvents.memory`. Old versions record no totals, without which a change says nothing of what is held."""
    gpu = pl.col("memory_device").replace_strict(ordinals, range(len(ordinals)), default=None, return_dtype=pl.Int16)
    change = _within("change_bytes", MAX_COPY_BYTES, -MAX_COPY_BYTES) * (
        pl.col("name").cast(pl.String) != OUT_OF_MEMORY
    )
    totals = (_within(name, MAX_COPY_BYTES) for name in ("allocated_bytes", "reserved_bytes"))
    events = events.with_columns(change, *totals, gpu=gpu).drop_nulls(["gpu", "change_bytes", "reserved_bytes"])
    return events.select(*SCHEMAS["memory"]).sort("start_ns", maintain_order=True)
