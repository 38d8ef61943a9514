"""The NVTX ranges of an export, and the operators that PyTorch's ranges stand for."""

from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import column, translated
from nsys_diagnose.model.trace import UNNAMED
from nsys_diagnose.readers.events import in_time_order, public_text, usable_times
from nsys_diagnose.readers.labels import range_labels
from nsys_diagnose.readers.nsys.export import NO_ID, THREAD, TIMES, Export, unpack_ids
from nsys_diagnose.readers.tables import Columns

# A range of PyTorch reads `aten::mm, seq = 3, op_id = 7, sizes = [[8, 4], [4, 2]], input_op_ids = [...]`. It gives no
# data types and no scalar arguments.
_OPERATOR_SUFFIX = r", (seq|op_id|sizes) = .*"
_LENGTH = "[0-9]{1,18}"  # a longer one does not fit in 64 bits
_SHAPE = rf"\[(?:{_LENGTH}(?:, {_LENGTH})*)?\]"
_SIZES = rf"^\[((?:{_SHAPE}(?:, )?)*)\]"

_RANGE_TYPES = (59, 60, 70, 71)  # push/pop and start/end, and their NVTXT forms
_THREAD_NAME_TYPE = 39


def _read_operators(ranges: pl.DataFrame, names: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The frames `operators` and `signatures`. Each range has a `place` in `names`, with name, plain and operator."""
    # Every name differs by its ids. Splitting them off is quick, and leaves few texts for the patterns.
    sizes = pl.col("name").str.splitn(", sizes = ", 2).struct[1].str.splitn(", input_op_ids", 2).struct[0]
    named = (
        names.with_row_index("place")
        .filter("operator")
        .select("place", "plain", sizes=sizes)
        .with_columns(signature=pl.struct("plain", "sizes").hash())
    )
    by_place = pl.zeros(names.height, pl.UInt64, eager=True).scatter(named["place"], named["signature"])
    calls = frames.taken(ranges, names["operator"].gather(ranges["place"]).to_numpy()) if named.height else ranges[:0]
    lengths = pl.element().str.extract_all("[0-9]+").cast(pl.List(pl.Int64))
    signatures = named.unique("signature", maintain_order=True).select(
        "signature",
        name="plain",
        shapes=pl.col("sizes").str.extract(_SIZES).str.extract_all(_SHAPE).list.eval(lengths),
        types=pl.lit(None, pl.List(pl.String)),
        scalars=pl.lit(None, pl.List(pl.List(pl.Float64))),
    )
    signature = pl.Series(blocks.taken(by_place.to_numpy(), column(calls, "place")))
    return calls.select(*TIMES, "thread", signature=signature), signatures


class Nvtx(NamedTuple):
    ranges: pl.DataFrame
    operators: pl.DataFrame
    signatures: pl.DataFrame
    thread_names: pl.DataFrame
    """Those that the program gave its threads."""


def _range_names(export: Export, rows: pl.DataFrame) -> tuple[pl.Series, pl.DataFrame]:
    """For each row its place in a table of the distinct names, which has name, plain and operator.

    Millions of ranges share few names, so the work on text is done once for each name.
    """
    inline_key = -1 - pl.col("text").to_physical().cast(pl.Int64)
    inline = frames.counts(rows, "text").drop_nulls()
    inline = inline.select(key=inline_key, name=public_text(pl.col("text").cast(pl.String)))
    interned = export.texts(frames.counts(rows, "id")["id"].drop_nulls()).rename({"id": "key", "text": "name"})
    names = pl.concat([pl.DataFrame({"key": [NO_ID], "name": [UNNAMED]}), inline, interned])
    names = names.with_columns(
        plain=pl.col("name").str.replace(_OPERATOR_SUFFIX, ""),
        operator=pl.col("name").str.contains(f"{_OPERATOR_SUFFIX}|^aten::|^autograd::"),
    )
    key = pl.coalesce(inline_key, "id")
    places = dict(zip(names["key"][1:].to_list(), range(1, names.height), strict=True))
    keys = frames.mapped(lambda part: part.select(key.fill_null(NO_ID)), rows).to_series().to_numpy()
    return pl.Series(translated(keys, places, 0, np.uint32)), names


def read_nvtx(export: Export) -> Nvtx:
    columns: Columns = {
        **TIMES,
        **THREAD,
        "type": ("eventType", pl.Int16),
        "text": ("text", pl.String),
        "id": ("textId", pl.Int32),
        "domain": ("domainId", pl.Int64),
    }
    texts = pl.Categorical(pl.Categories.random())
    # A range still open when the capture ended has no end. That is normal, so it is not counted as dropped.
    closed = pl.col("type").is_in(_RANGE_TYPES) & pl.all_horizontal(pl.col(*TIMES, "thread").is_not_null())

    def shape(chunk: pl.DataFrame) -> pl.DataFrame:
        chunk = unpack_ids(chunk).filter(closed | (pl.col("type") == _THREAD_NAME_TYPE))
        chunk = chunk.with_columns(pl.col("text").cast(texts), pl.col("domain").fill_null(0) != 0, closed=closed)
        return chunk.drop("type")

    rows = export.file.read("NVTX_EVENTS", columns, shape)
    # The video decoder's calls are no CUDA calls, and say where a thread is just as a library's ranges do.
    decoding = export.file.read("NVVIDEO_DECODER_API", {**TIMES, **THREAD, "id": ("nameId", pl.Int32)}, unpack_ids)
    if decoding.height:
        decoding = decoding.drop_nulls().filter(pl.col("end_ns") > pl.col("start_ns"))
        rows = pl.concat([rows, decoding.with_columns(domain=True, closed=True)], how="diagonal")
    place, names = _range_names(export, rows)
    rows = rows.drop("text", "id").with_columns(place=place)
    threads = rows.filter(~pl.col("closed"))
    ranges = frames.filtered(rows, pl.col("closed"), usable_times()).drop("closed")
    if dropped := rows.height - threads.height - ranges.height:
        export.dropped_rows["NVTX_EVENTS"] += dropped
    del rows, place
    # Ties must not depend on how the file numbers its strings.
    texts_in_order = names["name"].cast(pl.Enum(names["name"].unique().sort()))
    ranges = in_time_order(ranges.with_columns(texts_in_order.gather(ranges["place"])), "thread", "name")
    operators, signatures = _read_operators(ranges, names)
    label = range_labels(ranges, ranges["place"], names["plain"])
    library = pl.col("domain") | names["operator"].gather(ranges["place"])
    ranges = ranges.select(*TIMES, "thread", "name", label, library=library)
    return Nvtx(ranges, operators, signatures, threads.select("thread", name=names["name"].gather(threads["place"])))
