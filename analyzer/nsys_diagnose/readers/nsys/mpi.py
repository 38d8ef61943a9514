"""MPI's calls, their communicators, and the two sides of each message."""

import polars as pl

from nsys_diagnose.core.arrays import categories
from nsys_diagnose.model.schemas import SCHEMAS, empty_frames
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.readers import events
from nsys_diagnose.readers.nsys.export import MPI_TABLES, THREAD, TIMES, Export
from nsys_diagnose.readers.tables import Columns

_COLUMNS: Columns = {
    **THREAD,
    "name": ("textId", pl.Int32),
    "size_bytes": ("size", pl.Int64),
    "handle": ("commHandle", pl.Int64),
    "tag": ("tag", pl.Int64),
    "remote": ("remoteRank", pl.Int64),
    "request": ("requestHandle", pl.Int64),
}
_COMMUNICATOR: Columns = {
    "rank": ("rank", pl.Int64),
    "start_ns": ("timestamp", pl.Int64),
    "handle": ("commHandle", pl.Int64),
    "local": ("localRank", pl.Int64),
    "group_size": ("size", pl.Int64),
    "root": ("groupRoot", pl.Int64),
    "number": ("groupRootUid", pl.Int64),
}
_DETAILS = ("size_bytes", "group", "group_size")
_NAME = pl.col("name").cast(pl.String)
_BOTH_WAYS = _NAME.str.starts_with("MPI_Sendrecv")
# A send-and-receive has a row of no length for its send, and then one for its receive.
_ITS_SEND = _BOTH_WAYS & (pl.col("end_ns") == pl.col("start_ns"))


def _mpi_from_ranges(ranges: pl.DataFrame) -> pl.DataFrame | None:
    """Older exports have no MPI tables, and keep the calls as ranges of a library."""
    if not (names := [label for label in categories(ranges["label"]) if label.startswith("MPI_")]):
        return None
    return ranges.filter("library", pl.col("label").is_in(names)).select(
        *TIMES,
        "thread",
        name=pl.col("label").cast(pl.String).cast(pl.Enum(names)),
        **{name: pl.lit(None, SCHEMAS["mpi_calls"][name]) for name in _DETAILS},
    )


def _with_communicators(export: Export, rows: pl.DataFrame, ranks: dict[int, int]) -> pl.DataFrame:
    """With `group`, `group_size`, and the caller's `local` rank. A handle is a process's own, and can be used again."""
    made = export.file.read("MPI_COMMUNICATORS", _COMMUNICATOR).drop_nulls(["rank", "start_ns", "handle"])
    made = made.filter(pl.col("group_size").is_between(1, 2**31)).sort("start_ns")
    made = made.with_columns(group=pl.struct("group_size", "root", "number").hash()).drop("root", "number")
    rank = (pl.col("thread") // THREADS_PER_PID).replace_strict(ranks, default=None, return_dtype=pl.Int64)
    rows = rows.with_columns(rank=rank).sort("start_ns", maintain_order=True)
    return rows.join_asof(made, on="start_ns", by=["rank", "handle"], check_sortedness=False)


def _messages(rows: pl.DataFrame) -> pl.DataFrame:
    """A request is completed by the next wait that names it. A test may not have completed it, so is no evidence."""
    posted = rows.filter(pl.col("group").is_not_null(), pl.col("remote") >= 0, pl.col("tag") >= 0)
    posted = posted.filter(_NAME.str.contains(r"(?i)^MPI_(I?[bsr]?send|I?recv|Sendrecv(_replace)?)$"))
    waits = rows.filter(_NAME.str.contains("^MPI_Wait(all)?$")).select(
        "thread", "request", "start_ns", done_ns="end_ns"
    )
    posted = posted.join_asof(
        waits, on="start_ns", by=["thread", "request"], strategy="forward", check_sortedness=False
    )
    is_send = pl.when(_BOTH_WAYS).then(_ITS_SEND).otherwise(_NAME.str.contains("(?i)send"))
    source, target = (pl.when(own).then("local").otherwise("remote") for own in (is_send, ~is_send))
    blocks = pl.col("request").is_null() & ~_NAME.str.starts_with("MPI_I")
    return posted.select(
        "start_ns",
        end_ns=pl.when(blocks).then(pl.col("end_ns").max().over("thread", "start_ns")).otherwise("done_ns"),
        thread="thread",
        channel=pl.struct("group", "tag", source=source, target=target).hash(),
        is_send=is_send,
    ).drop_nulls()


def read_mpi(export: Export, ranges: pl.DataFrame, ranks: dict[int, int]) -> dict[str, pl.DataFrame]:
    """`mpi_calls` and `mpi_messages`. `ranks` has the rank of each process."""
    rows = export.events(MPI_TABLES, _COLUMNS, "thread")
    if rows.is_empty() and (older := _mpi_from_ranges(ranges)) is not None:
        return {"mpi_calls": older, **empty_frames("mpi_messages")}
    rows = _with_communicators(export, rows.with_columns(export.names(rows["name"], "an MPI call")), ranks)
    # A wait has a row for each request.
    details = pl.col("end_ns").max(), events.usable_size().max(), pl.col("group", "group_size").first()
    calls = rows.group_by("start_ns", "thread", "name", maintain_order=True).agg(details).select(*SCHEMAS["mpi_calls"])
    return {
        "mpi_calls": events.in_time_order(calls, "thread", "name"),
        "mpi_messages": events.in_time_order(_messages(rows), "thread", "channel", "is_send"),
    }
