"""What Nsight Systems says about its own capture. Its messages hold paths and names, so only numbers are taken."""

import polars as pl

from nsys_diagnose.model.trace import EventCounts
from nsys_diagnose.readers.nsys.export import PROCESS, Export, unpack_ids

_PRODUCED = r"^Number of CUPTI events produced:\s*([0-9]{1,15})\b"
_COLLECTED = r"^Number of CUDA events collected:\s*([0-9]{1,15})\b"
_UNSUPPORTED = r"^Installed CUDA driver version \(([0-9]{1,3}\.[0-9]{1,3})\) is not supported"


def read_diagnostics(export: Export) -> tuple[EventCounts | None, str | None]:
    """The event counts of the processes that give both, and the driver's CUDA version if nsys does not support it."""
    messages = export.file.read("DIAGNOSTIC_EVENT", {**PROCESS, "text": ("text", pl.String)}, unpack_ids)
    text = pl.col("text").str
    counts = (
        messages.group_by("pid")
        .agg(
            produced=text.extract(_PRODUCED).cast(pl.Int64).max(),  # a running total
            collected=text.extract(_COLLECTED).cast(pl.Int64).sum(),
        )
        .filter(pl.col("produced") > 0, pl.col("collected") > 0)
    )
    events = EventCounts(sum(counts["produced"]), sum(counts["collected"])) if counts.height else None
    return events, next(iter(messages["text"].str.extract(_UNSUPPORTED).drop_nulls()), None)
