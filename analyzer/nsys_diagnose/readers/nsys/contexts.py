"""Which context held each GPU, from `--gpuctxsw=true`."""

import polars as pl

from nsys_diagnose.readers.events import MAX_TIME_NS, usable_times
from nsys_diagnose.readers.nsys.export import PROCESS, Export, unpack_ids
from nsys_diagnose.readers.tables import Columns

_TABLE = "GPU_CONTEXT_SWITCH_EVENTS"
_SAVE_END, _RESTORE_START = 7, 8
_COLUMNS: Columns = {
    "start_ns": ("timestamp", pl.Int64),
    **PROCESS,
    "context": ("contextId", pl.Int64),
    "tag": ("tag", pl.Int64),
    "id": ("gpuId", pl.Int64),
}


def read_contexts(export: Export, gpu_by_id: dict[int, int]) -> pl.DataFrame:
    """A turn runs from a restore to the GPU's next event. One that the capture's start or end cut is an instant."""
    events = export.file.read(_TABLE, _COLUMNS, unpack_ids)
    if "gpuId" not in export.file.columns(_TABLE) and len(gpu_by_id) == 1:
        events = events.with_columns(id=pl.lit(next(iter(gpu_by_id)), pl.Int64))
    time_ns, restores = pl.col("start_ns"), pl.col("tag") == _RESTORE_START
    events = events.drop_nulls().filter(
        pl.col("tag").is_in([_SAVE_END, _RESTORE_START]),
        pl.col("id").is_in(list(gpu_by_id)),
        time_ns.is_between(-MAX_TIME_NS, MAX_TIME_NS),
    )
    turns = events.sort("start_ns", "tag").select(
        "start_ns",
        "pid",
        "context",
        end_ns=pl.when(restores).then(time_ns.shift(-1).over("id")).fill_null(time_ns),
        gpu=pl.col("id").replace_strict(gpu_by_id, default=None, return_dtype=pl.Int16),
        opens=restores | ~restores.shift(fill_value=False).over("id"),
    )
    return turns.filter("opens", usable_times()).drop("opens")
