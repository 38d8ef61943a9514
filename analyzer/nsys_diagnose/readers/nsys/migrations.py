"""Why pages of managed memory moved."""

import polars as pl

from nsys_diagnose.model.trace import MigrationReason
from nsys_diagnose.readers.events import usable_size, usable_times
from nsys_diagnose.readers.nsys.device import ORDINAL
from nsys_diagnose.readers.nsys.export import TIMES, Export, unpack_ids
from nsys_diagnose.readers.tables import Columns

_TABLE = "CUPTI_ACTIVITY_KIND_MEMCPY"
_TO_GPU, _TO_HOST, _BETWEEN_GPUS = 11, 12, 13
_REASONS = {
    1: MigrationReason.PREFETCH,
    2: MigrationReason.FAULT,
    3: MigrationReason.FAULT,
    4: MigrationReason.EVICTION,
}
_COLUMNS: Columns = {
    **TIMES,
    **ORDINAL,
    "size_bytes": ("bytes", pl.Int64),
    "copy": ("copyKind", pl.Int64),
    "reason": ("migrationCause", pl.Int64),
}


def read_migrations(export: Export, present: bool) -> pl.DataFrame:
    """With pid and ordinal in place of `gpu`. Unless some are `present`, the table is not read a second time."""
    where = f'"copyKind" IN ({_TO_GPU}, {_TO_HOST}, {_BETWEEN_GPUS})'
    rows = export.file.read(_TABLE if present else "", _COLUMNS, unpack_ids, where if present else None)
    reasons = {code: int(reason) for code, reason in _REASONS.items()}
    return (
        rows.filter(usable_times())
        .with_columns(
            usable_size().fill_null(0),
            pl.col("reason").replace_strict(reasons, default=None, return_dtype=pl.UInt8),
            inbound=pl.col("copy") != _TO_HOST,
        )
        .drop("copy")
    )
