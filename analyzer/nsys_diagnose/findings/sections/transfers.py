"""The table of copies and memsets."""

import polars as pl

from nsys_diagnose.analysis.compute.transfers import DURATION_NS
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.result import Transfer
from nsys_diagnose.model.trace import OpKind

_TRANSFER_KINDS = (OpKind.H2D, OpKind.D2H, OpKind.PEER, OpKind.MIGRATION, OpKind.DEVICE_COPY, OpKind.MEMSET)


def transfer_table(window: Window) -> tuple[Transfer, ...]:
    frames = []
    for gpu in window.gpus:
        ops = gpu.ops.filter(pl.col("kind").is_in(_TRANSFER_KINDS))
        hidden_ns = gpu.ledger.pieces[Reason.COMPUTE].covered_between(column(ops, "start_ns"), column(ops, "end_ns"))
        frames.append(
            ops.select("name", "pageable", "size_bytes", total_ns=DURATION_NS, hidden_ns=pl.Series(hidden_ns))
        )
    if not frames:
        return ()
    totals = pl.concat(frames).group_by("name", "pageable").agg(pl.len(), pl.all().sum())
    return tuple(
        Transfer(
            kind=name,
            pageable=pageable,
            count=count,
            size_bytes=size_bytes,
            total_ns=total_ns,
            exposed_ns=total_ns - hidden_ns,
            bytes_per_s=round(size_bytes / total_ns * SECOND) if total_ns else None,
        )
        for name, pageable, count, size_bytes, total_ns, hidden_ns in totals.sort(
            "total_ns", "name", "pageable", descending=True
        ).iter_rows()
    )
