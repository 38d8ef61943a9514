"""Match each MPI call with its partners on other ranks."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import MPI_COLLECTIVE, MPI_RECEIVE, MPI_SEND
from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import Ints, column, columns
from nsys_diagnose.core.intervals import FOREVER_NS
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.joining.partners import clock_skews, partners
from nsys_diagnose.model.trace import THREADS_PER_PID

_POINT_TO_POINT = 0  # sends, receives and waits pair with each other; a collective only with its own name and group
BLOCKING_SEND = r"^MPI_S?[Ss]end$"
_BLOCKING_PAIR = (BLOCKING_SEND, r"^MPI_Recv$")


def _gpu_by_pid(timeline: Timeline) -> dict[int, int]:
    """The GPU to which each process gave most operations."""
    counts = pl.concat(frames.counts(gpu.ops, "pid", "gpu") for gpu in timeline.gpus)
    return dict(counts.sort("len", "gpu").select("pid", "gpu").iter_rows())


def _sends_with_receives(calls: pl.DataFrame) -> tuple[Ints, Ints]:
    """The rows of blocking sends and receives that overlap and end together, and for each the later of its pair.

    Calls that end together in time alone may be two receives, which never wait for each other.
    """
    rows = calls.with_row_index().select(
        "start_ns", "end_ns", "pid", row=pl.col("index").cast(pl.Int64), name=pl.col("name").cast(pl.String)
    )
    sends, receives = (rows.filter(pl.col("name").str.contains(own)).sort("end_ns") for own in _BLOCKING_PAIR)
    pairs = receives.join_asof(sends, on="end_ns", strategy="nearest", coalesce=False, suffix="_sent").filter(
        pl.col("pid") != pl.col("pid_sent"),
        pl.max_horizontal("start_ns", "start_ns_sent") < pl.min_horizontal("end_ns", "end_ns_sent"),
    )
    pairs = (
        pairs.sort((pl.col("end_ns") - pl.col("end_ns_sent")).abs(), "row").unique("row_sent", keep="first").sort("row")
    )
    received, sent = columns(pairs, "row", "row_sent")
    later = np.where(column(pairs, "start_ns") > column(pairs, "start_ns_sent"), received, sent)
    return np.append(received, sent), np.tile(later, 2)


def _by_channel(calls: pl.DataFrame, messages: pl.DataFrame) -> pl.DataFrame:
    """row, arrival_ns and partner (a thread) of the calls that complete messages whose other side is in the trace.

    A call waits until the last of those sides has been posted. `calls` have `row` and `skew_ns`.
    """
    sides = messages.join(calls.select("thread", "end_ns", "row", "skew_ns"), on=["thread", "end_ns"])
    sides = sides.with_columns(pl.col("start_ns", "end_ns") - pl.col("skew_ns"))
    others = sides.select("channel", is_send=~pl.col("is_send"), arrival_ns="start_ns", partner="thread")
    met = sides.sort("end_ns").join_asof(
        others.sort("arrival_ns", "partner"),
        left_on="end_ns",
        right_on="arrival_ns",
        by=["channel", "is_send"],
        check_sortedness=False,
    )
    # A send that the library buffers is done before its receive is posted, and has waited for nobody.
    met = met.join(others, on=["channel", "is_send"], how="semi").sort("arrival_ns", "partner")
    return met.group_by("row").agg(pl.col("arrival_ns", "partner").last())


def _by_time(calls: pl.DataFrame) -> pl.DataFrame:
    """As `_by_channel`, for calls that overlap and end together. Among many ranks, such a call may be a bystander's."""
    calls = calls.with_columns(pl.col("start_ns", "end_ns") - pl.col("skew_ns"))
    rows, last = partners(*columns(calls, "start_ns", "end_ns", "pid", "pairing"))
    paired, later = _sends_with_receives(calls)
    others = ~np.isin(rows, paired)
    rows, last = np.append(rows[others], paired), np.append(last[others], later)
    return calls[last].select(row=calls["row"][rows], arrival_ns="start_ns", partner="thread")


def match_mpi_calls(timeline: Timeline) -> pl.DataFrame:
    """The calls that communicate, with `gpu`, `last_arrival_ns` and `last_gpu`, as for collective kernels."""
    host = timeline.host
    calls = host.mpi_calls.filter(~catalogue.matches("name", catalogue.SETUP_RANGE))
    gpu_by_pid = _gpu_by_pid(timeline) if calls.height else {}

    def gpu_of(thread: pl.Expr) -> pl.Expr:
        return (thread // THREADS_PER_PID).replace_strict(gpu_by_pid, default=None, return_dtype=pl.Int16)

    collective = pl.struct(pl.col("name").to_physical(), "group").rank("dense").cast(pl.Int64)
    pairing = (
        pl.when(catalogue.matches("name", MPI_COLLECTIVE))
        .then(collective)
        .when(catalogue.matches("name", MPI_SEND | MPI_RECEIVE))
        .then(_POINT_TO_POINT)
    )
    calls = calls.with_row_index("row")
    pairable = calls.with_columns(pid=pl.col("thread") // THREADS_PER_PID, pairing=pairing).drop_nulls("pairing")
    # The processes of one file share a clock. Files were aligned by their nodes' clocks, which can be far apart.
    skews_ns = clock_skews(column(pairable, "end_ns"), column(pairable, "pid") // host.pids_per_file, FOREVER_NS)
    pairable = pairable.with_columns(skew_ns=pl.Series(skews_ns))
    exact = _by_channel(pairable, host.mpi_messages)
    # A call that only posts a recorded message is no partner of anyone's wait.
    unrecorded = pairable.join(host.mpi_messages, on=["thread", "start_ns"], how="anti", maintain_order="left")
    met = pl.concat([exact, _by_time(unrecorded.join(exact, on="row", how="anti", maintain_order="left"))])
    met = met.join(pairable.select("row", "skew_ns", "start_ns", "thread"), on="row")
    is_awaited = (arrival_ns := pl.col("arrival_ns") + pl.col("skew_ns")) > pl.col("start_ns")
    met = met.select(
        "row",
        last_arrival_ns=pl.when(is_awaited).then(arrival_ns).otherwise("start_ns"),
        last_gpu=gpu_of(pl.when(is_awaited).then("partner").otherwise("thread")),
    )
    return (
        calls.with_columns(gpu=gpu_of(pl.col("thread")))
        .join(met, on="row", how="left", maintain_order="left")
        .drop("row")
    )
