"""Match each collective kernel, and each MPI call, with its partners on other ranks, and find the ranks not traced."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import MPI_COLLECTIVE, MPI_RECEIVE, MPI_SEND
from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import Ints, column, columns, groups
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.core.units import MS
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.clocks import NOTABLE_OFFSET_NS
from nsys_diagnose.events.joining.alignment import clock_skews, partners
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.model.trace import PIDS_PER_FILE, THREADS_PER_PID, HostEvents, OpKind
from nsys_diagnose.program.window import Window

_POINT_TO_POINT = -1  # sends, receives and waits pair with each other; a collective only with its own name
_BLOCKING_PAIR = (r"^MPI_S?[Ss]end$", r"^MPI_Recv$")
MAX_LAUNCH_DELAY_NS = 5 * MS  # after the call that queued a message; any later, it went into a graph
SAME_PROGRAM_SHARE = 0.5  # of a traced rank's range names; a helper such as a loader's worker has few of them

_PID = (pl.col("thread") // THREADS_PER_PID).alias("pid")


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


def match_mpi_calls(timeline: Timeline) -> pl.DataFrame:
    """The calls that communicate, with `gpu`, `last_arrival_ns` and `last_gpu`, as for collective kernels.

    A message's partner is taken to be the overlapping call that ends with it, which among many ranks may be a
    bystander's. Waiting in sends and receives is then overstated by the spread of the ranks' arrivals.
    """
    calls = timeline.host.mpi_calls.filter(~catalogue.matches("name", catalogue.SETUP_RANGE))
    gpu_by_pid = _gpu_by_pid(timeline) if calls.height else {}
    pid = pl.col("thread") // THREADS_PER_PID
    calls = calls.with_columns(
        pid=pid,
        gpu=pid.replace_strict(gpu_by_pid, default=None, return_dtype=pl.Int16),
        pairing=pl.when(catalogue.matches("name", MPI_COLLECTIVE))
        .then(pl.col("name").to_physical().cast(pl.Int64))
        .when(catalogue.matches("name", MPI_SEND | MPI_RECEIVE))
        .then(_POINT_TO_POINT),
    )
    pairable = np.flatnonzero(calls["pairing"].is_not_null().to_numpy())
    meeting = calls[pairable]
    start_ns, end_ns, pids = columns(meeting, "start_ns", "end_ns", "pid")
    # The processes of one file share a clock. Files were aligned by their nodes' clocks, which can be far apart.
    skews_ns = clock_skews(end_ns, pids // PIDS_PER_FILE, FOREVER_NS)
    rows, last = partners(start_ns - skews_ns, end_ns - skews_ns, pids, column(meeting, "pairing"))
    on_one_clock = meeting.with_columns(pl.col("start_ns", "end_ns") - pl.Series(skews_ns))
    paired, later = _sends_with_receives(on_one_clock)
    others = ~np.isin(rows, paired)
    rows, last = np.append(rows[others], paired), np.append(last[others], later)
    unknown = pl.repeat(None, calls.height, dtype=pl.Int64, eager=True)
    return calls.with_columns(
        last_arrival_ns=unknown.clone().scatter(pairable[rows], start_ns[last] - skews_ns[last] + skews_ns[rows]),
        last_gpu=calls["gpu"].gather(unknown.clone().scatter(pairable[rows], pairable[last])),
    ).drop("pid", "pairing")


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
    by_gpu = dict(groups(events["gpu"].fill_null(-1).to_numpy()))
    for gpu in window.gpus:
        if (rows := by_gpu.get(gpu.index)) is not None:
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
    files = {pid // PIDS_PER_FILE for pid in traced}
    ranks = {pid for pid in ranks - traced if pid // PIDS_PER_FILE in files}
    return len(ranks - set(frames.counts(host.calls, "thread").select(_PID)["pid"])) if ranks else 0


def is_lone_rank(timeline: Timeline) -> bool:
    """Whether the only GPU in the trace is one of several: it runs collectives, or is not the first rank."""
    if len(timeline.gpus) != 1:
        return False
    (gpu,) = timeline.gpus
    return bool(gpu.device.rank or gpu.ops_of([OpKind.COLLECTIVE]).height)
