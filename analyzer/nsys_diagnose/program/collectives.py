"""Match each collective kernel with its partners on other ranks, and find the ranks not traced."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import Ints, column, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.units import MS
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.clocks import NOTABLE_OFFSET_NS
from nsys_diagnose.events.joining.partners import clock_skews, partners
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.model.trace import THREADS_PER_PID, HostEvents, OpKind
from nsys_diagnose.program.mpi_calls import match_mpi_calls
from nsys_diagnose.program.window import Window

MAX_LAUNCH_DELAY_NS = 5 * MS  # after the call that queued a message; any later, it went into a graph
SAME_PROGRAM_SHARE = 0.5  # of a traced rank's range names; a helper such as a loader's worker has few of them

_PID = (pl.col("thread") // THREADS_PER_PID).alias("pid")


def last_arrivals(ops: pl.DataFrame, host: HostEvents) -> tuple[Ints, Ints]:
    """The rows of collectives that have partners, and for each the row of the last of them to start.

    Partners belong to one group, where the trace records it.
    """
    rows = np.flatnonzero(column(ops, "kind") == OpKind.COLLECTIVE)
    own = frames.taken(ops.select("start_ns", "end_ns", "gpu", "name", "call"), rows)
    own = own.with_columns(_messages(own, host)["group"])
    # A rank whose capture began just before a collective has no record of its call, so all of one name or none count.
    is_grouped = pl.col("group").null_count().over("name") == 0
    key = pl.struct(pl.col("name").to_physical(), pl.when(is_grouped).then("group")).rank("dense").cast(pl.Int64)
    keys = own.select(key).to_series().to_numpy() if own.height else rows
    matched, last = partners(column(own, "start_ns"), column(own, "end_ns"), column(own, "gpu"), keys)
    return rows[matched], rows[last]


def by_gpu(events: pl.DataFrame) -> dict[int, pl.DataFrame]:
    return {gpu: events[rows] for gpu, rows in groups(column(events, "gpu"))} if events.height else {}


@dataclass(frozen=True)
class Collectives:
    ops: pl.DataFrame
    """Those in the window, with `last_arrival_ns` and `last_gpu`: when the last partner started, and on which GPU.
    Both are null for a collective with no partner in the trace, as is `meeting`, which partners share. The columns of
    its message are null where they were not recorded."""
    mpi_calls: pl.DataFrame
    """With the same columns. `gpu` is that of the calling process."""

    @property
    def exchanges(self) -> pl.DataFrame:
        """Both together, with the columns that say who waited for whom."""
        columns = ("start_ns", "end_ns", "gpu", "last_arrival_ns", "last_gpu")
        return pl.concat([self.ops.select(columns), self.mpi_calls.select(columns)])

    @cached_property
    def _by_gpu(self) -> tuple[dict[int, pl.DataFrame], dict[int, pl.DataFrame]]:
        return by_gpu(self.ops), by_gpu(self.mpi_calls)

    def on_gpu(self, index: int) -> "Collectives":
        ops, mpi_calls = self._by_gpu
        return Collectives(ops.get(index, self.ops.clear()), mpi_calls.get(index, self.mpi_calls.clear()))

    @property
    def any_matched(self) -> bool:
        return not self.ops.is_empty() and self.ops["last_arrival_ns"].count() > 0


def waiting_spans(collectives: pl.DataFrame) -> Spans:
    """When some of `Collectives.ops` had started, and their last partner had not."""
    return Spans.cover(collectives.drop_nulls("last_arrival_ns").select("start_ns", end_ns="last_arrival_ns"))


def _messages(ops: pl.DataFrame, host: HostEvents) -> pl.DataFrame:
    """A call's message goes with its thread's next launch of a collective, which for a group of calls is at its end."""
    fields = ("size_bytes", "group", "group_size", "group_axis")
    if host.messages.is_empty() or ops.is_empty():
        return host.messages.select(fields).clear(ops.height)
    call = ops["call"].filter((ops["call"] != NO_CALL) & ops["call"].is_unique())
    launches = frames.taken(host.calls.select("start_ns", "thread"), call.to_numpy()).with_columns(call=call)
    sent = host.messages.join_asof(
        launches.sort("start_ns"),
        on="start_ns",
        by="thread",
        strategy="forward",
        tolerance=MAX_LAUNCH_DELAY_NS,
        check_sortedness=False,
    )
    by_call = sent.group_by("call").agg(pl.col("size_bytes").sum(), pl.col(fields[1:]).first())
    return ops.select("call").join(by_call, on="call", how="left", maintain_order="left").select(fields)


def _in_window(events: pl.DataFrame, window: Window) -> pl.DataFrame:
    inside, start_ns = np.zeros(events.height, dtype=np.bool_), column(events, "start_ns")
    rows_by_gpu = dict(groups(events["gpu"].fill_null(-1).to_numpy()))
    for gpu in window.gpus:
        if (rows := rows_by_gpu.get(gpu.index)) is not None:
            inside[rows] = Spans.of(*np.array(gpu.parts).T).contains(start_ns[rows])
    return events.filter(inside)


def match_collectives(timeline: Timeline, window: Window) -> Collectives:
    if not window.gpus:
        return Collectives(pl.DataFrame(), pl.DataFrame())
    wanted = ("start_ns", "end_ns", "gpu", "kind", "name", "call", "stream", "thread", "launch_ns")
    ops = pl.concat(gpu.ops_of([OpKind.COLLECTIVE]).select(wanted) for gpu in timeline.gpus).rechunk()
    skews_ns = pl.Series(clock_skews(column(ops, "end_ns"), column(ops, "gpu"), NOTABLE_OFFSET_NS))
    on_one_clock = ops.with_columns(pl.col("start_ns", "end_ns") - skews_ns)
    rows, last = last_arrivals(on_one_clock, timeline.host)
    partner = pl.repeat(None, ops.height, dtype=pl.Int64, eager=True).scatter(rows, last)
    arrival_ns = on_one_clock["start_ns"].gather(partner) + skews_ns
    ops = ops.with_columns(
        *_messages(ops, timeline.host), last_arrival_ns=arrival_ns, last_gpu=ops["gpu"].gather(partner), meeting=partner
    )
    return Collectives(*(_in_window(frame, window) for frame in (ops, match_mpi_calls(timeline))))


def untraced_processes(timeline: Timeline) -> int:
    """Those that share a file with a traced rank, and call MPI or open its ranges, but have no CUDA record."""
    host, traced = timeline.host, {pid for gpu in timeline.gpus for pid in gpu.pids}
    opened = frames.counts(host.ranges, "thread", "label", "library").filter(~pl.col("library"))
    labels = opened.group_by(_PID).agg("label")
    names = {pid: set(opened) for pid, opened in labels.iter_rows()}
    programs = [names[pid] for pid in traced & names.keys()]
    ranks = set(host.mpi_calls.select(_PID.unique())["pid"]) | {
        pid
        for pid in names.keys() - traced
        if any(len(names[pid] & program) > SAME_PROGRAM_SHARE * len(program) for program in programs)
    }
    files = {pid // host.pids_per_file for pid in traced}
    ranks = {pid for pid in ranks - traced if pid // host.pids_per_file in files}
    return len(ranks - set(frames.counts(host.calls, "thread").select(_PID)["pid"])) if ranks else 0


def is_lone_rank(timeline: Timeline) -> bool:
    """Whether the only GPU in the trace is one of several: it runs collectives, or is not the first rank."""
    if len(timeline.gpus) != 1:
        return False
    (gpu,) = timeline.gpus
    return bool(gpu.device.rank or gpu.ops_of([OpKind.COLLECTIVE]).height)
