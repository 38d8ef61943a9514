"""Which host calls block on the GPU, and for which operation each of them, or the legacy default stream, waits.

Beside syncs and copies, these are launches under CUDA_LAUNCH_BLOCKING, JAX's sleeps on a futex, and polls of an event.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Flags, Ints, among, column, columns, groups, groups_or_whole
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.units import US
from nsys_diagnose.events.launches import (
    NO_CALL,
    CallIndex,
    at_calls,
    in_launch_order,
    issued_by,
    pids_at,
    rows_by_stream,
    stream_keys,
)
from nsys_diagnose.model.trace import (
    HOST_COPY_KINDS,
    KERNEL_KINDS,
    SYNC_KINDS,
    THREADS_PER_PID,
    CallKind,
    HostEvents,
    OpKind,
    OsKind,
)

NO_OP = -1
# The driver copies a smaller pageable upload aside and returns; a larger one can wait for its stream.
STAGED_UPLOAD_BYTES = 64 * 1024
SAMPLED_OPS = 4_000  # the setting holds for a whole process, so a sample tells
MIN_ENCLOSED_SHARE = 0.95  # not all, since the two clocks are known only to some microseconds
LONG_KERNEL_NS = 20 * US  # a shorter kernel can end before an ordinary launch call has returned
MIN_LONG_KERNELS = 10  # fewer can be first launches, which are slow because they load the kernel
MAX_TAIL_NS = 100 * US  # a call that waits for its kernel returns this soon after it
MAX_IDLE_SYNC_NS = 10 * US  # a sync with nothing to wait for takes a few
MIN_WAIT_NS = 100 * US  # shorter sleeps are locks
MAX_WAKE_NS = 500 * US  # from the GPU's last operation, through a callback, to the sleeper running again
MAX_WAKE_SHARE = 0.25  # of the sleep; by chance, one in four ends that soon
MAX_POLL_PAUSE_NS = 50 * US  # a loop that does more than this between queries is working, not waiting
MIN_WAITS = 3  # fewer can be chance
MIN_TIMELY_SHARE = 0.5  # a wait for something else, such as a batch, ends just after the GPU only by chance


def stream_calls(refs: pl.DataFrame, calls: pl.DataFrame, index: CallIndex) -> pl.DataFrame:
    """Syncs, event records and stream waits: call, kind, start_ns, pid, gpu, stream, event."""
    call, refs = index.rows(refs), refs.drop("correlation")

    def with_calls(rows: Ints) -> pl.DataFrame:
        own: pl.DataFrame = refs[rows].with_columns(call=pl.Series(call[rows], dtype=pl.Int64))
        own = own.sort("call", "gpu", "stream", nulls_last=True).filter(
            pl.col("call").is_first_distinct(), pl.col("call") != NO_CALL
        )
        return own.hstack(frames.taken(calls.select("kind", "start_ns"), column(own, "call")))

    return frames.joined(blocks.in_sorted_parts(with_calls, call))


def last_on_stream(ops: pl.DataFrame, calls: pl.DataFrame, asks: pl.DataFrame) -> Ints:
    """For each pid, stream and start_ns of `asks`, the row of the last operation issued to that stream by then."""
    op_rows = np.full(asks.height, NO_OP)
    if asks.is_empty():
        return op_rows
    streams = rows_by_stream(ops)
    for key, asking in groups(stream_keys(asks.with_columns(pl.col("stream").fill_null(-1)))):
        if (rows := streams.get(key)) is not None:
            issued_ns = issued_by(at_calls(calls, "end_ns", blocks.taken(column(ops, "call"), rows)))
            before = np.searchsorted(issued_ns, column(asks, "start_ns")[asking], "right")
            op_rows[asking] = np.where(before > 0, rows[before - 1], NO_OP)
    return op_rows


def last_to_finish(ops: pl.DataFrame, calls: pl.DataFrame, asking: Ints) -> Ints:
    """For each row of `calls` in `asking`, the last to finish of the operations that its process issued before."""
    op_rows = np.full(len(asking), NO_OP)
    for pid, in_process in groups(pids_at(calls, asking)):
        issued = in_launch_order(ops.with_columns(row=pl.Series(blocks.counting(ops.height))), pid, "row", "end_ns")
        end_ns = column(issued, "end_ns")
        leading = blocks.rows_where(np.equal, end_ns, blocks.accumulated(np.maximum, end_ns))
        before = np.searchsorted(leading, np.searchsorted(column(issued, "call"), asking[in_process].astype(np.int32)))
        op_rows[in_process[before > 0]] = column(issued, "row")[leading[before[before > 0] - 1]]
    return op_rows


def recorded_events(refs: pl.DataFrame, kind: CallKind) -> pl.DataFrame:
    """Each call of `kind` that waits on an event, with the pid, gpu, stream and start_ns of the event's record."""
    known = refs.drop_nulls("event")
    records = known.filter(kind=int(CallKind.EVENT_RECORD)).select("pid", "event", "gpu", "stream", "start_ns", "call")
    # An event can be recorded many times: a wait means the latest record before it.
    waits = known.filter(kind=int(kind)).select("pid", "event", "call")
    return waits.join_asof(records, on="call", by=["pid", "event"], check_sortedness=False).drop_nulls("start_ns")


def blocking_copies(ops: pl.DataFrame, calls: pl.DataFrame) -> Ints:
    """Rows of copies whose call waits for the work queued before them."""
    rows = blocks.rows_where(
        lambda kind, call: among(kind, HOST_COPY_KINDS) & (call != NO_CALL), *columns(ops, "kind", "call")
    )
    copies = frames.taken(ops.select("call", "kind", "size_bytes", "pageable"), rows)
    kind = blocks.taken(column(calls, "kind"), column(copies, "call"))
    waits = (column(copies, "kind") == OpKind.D2H) | (column(copies, "size_bytes") > STAGED_UPLOAD_BYTES)
    pageable = copies["pageable"].to_numpy()
    blocking: Ints = rows[(kind == CallKind.COPY) | ((kind == CallKind.ASYNC_COPY) & pageable & waits)]
    return blocking


def certain_waits(gpu: int, ops: pl.DataFrame, calls: pl.DataFrame, refs: pl.DataFrame) -> tuple[Ints, Ints]:
    """Rows of calls, and of operations on one GPU that had to end before those calls returned."""
    refs = refs.filter(gpu=gpu)
    syncs = refs.filter(kind=int(CallKind.STREAM_SYNC)), recorded_events(refs, CallKind.EVENT_SYNC)
    stream_syncs = pl.concat(frame.select("call", "pid", "stream", "start_ns") for frame in syncs)
    device_syncs = column(refs.filter(kind=int(CallKind.DEVICE_SYNC)), "call")
    copies = blocking_copies(ops, calls)
    downloads = copies[column(ops, "kind")[copies] == OpKind.D2H]
    call = np.concatenate([column(stream_syncs, "call"), device_syncs, column(ops, "call")[downloads]])
    op = np.concatenate([last_on_stream(ops, calls, stream_syncs), last_to_finish(ops, calls, device_syncs), downloads])
    return call[op != NO_OP], op[op != NO_OP]


def _block_until_done(kernels: pl.DataFrame, calls: pl.DataFrame) -> bool:
    start_ns, end_ns, called_ns = columns(kernels, "start_ns", "end_ns", "launch_ns")
    returned_ns = at_calls(calls, "end_ns", column(kernels, "call"))
    enclosed = (returned_ns >= end_ns) & (returned_ns - called_ns >= end_ns - start_ns)
    long = end_ns - start_ns >= LONG_KERNEL_NS
    return bool(
        long.sum() >= MIN_LONG_KERNELS
        and min(enclosed.mean(), enclosed[long].mean()) >= MIN_ENCLOSED_SHARE
        and np.median((returned_ns - end_ns)[long]) <= MAX_TAIL_NS
    )


def _blocking_memsets(ops: pl.DataFrame, calls: pl.DataFrame) -> Ints:
    """Rows of the calls. A memset of managed or host memory returns only once it is done, and no record says so."""
    memsets = frames.filtered(
        ops.select("call", "kind", "size_bytes", "end_ns"), pl.col("call") != NO_CALL, kind=int(OpKind.MEMSET)
    )
    called_ns, returned_ns = (at_calls(calls, name, column(memsets, "call")) for name in ("start_ns", "end_ns"))
    tail_ns = returned_ns - column(memsets, "end_ns")
    waits = (tail_ns >= 0) & (tail_ns <= MAX_WAKE_NS) & (returned_ns - called_ns >= LONG_KERNEL_NS)
    always = (pl.col("waits").sum() >= MIN_LONG_KERNELS) & (pl.col("waits").mean() >= MIN_ENCLOSED_SHARE)
    return column(memsets.with_columns(waits=pl.Series(waits)).filter(always.over("size_bytes")), "call")


def _idle_stream_syncs(gpu: int, ops: pl.DataFrame, calls: pl.DataFrame, refs: pl.DataFrame) -> Ints:
    """Rows of the syncs that found nothing new on their stream, and returned at once with other work still queued."""
    syncs = frames.filtered(refs, gpu=gpu, kind=int(CallKind.STREAM_SYNC))
    returned_ns = at_calls(calls, "end_ns", column(syncs, "call"))
    prompt = returned_ns - column(syncs, "start_ns") <= MAX_IDLE_SYNC_NS
    if not prompt.any():
        return np.empty(0, dtype=np.int64)
    last = pl.lit(pl.Series(last_on_stream(ops, calls, syncs)))
    marked = syncs.with_columns(last=last).select(pl.col("last") == pl.col("last").shift().over("pid", "stream"))
    rows = np.flatnonzero(prompt & marked.to_series().fill_null(False).to_numpy())
    queued = last_to_finish(ops, calls, call := column(syncs, "call")[rows])
    idle: Ints = call[(queued != NO_OP) & (blocks.taken(column(ops, "end_ns"), queued.clip(0)) > returned_ns[rows])]
    return idle


def blocking_calls(ops_by_gpu: Mapping[int, pl.DataFrame], calls: pl.DataFrame, refs: pl.DataFrame) -> Flags:
    """For each call, whether it waits for the GPU. The operations are on the host's clock."""
    blocking = among(column(calls, "kind"), SYNC_KINDS)
    for gpu, ops in ops_by_gpu.items():
        blocking[_idle_stream_syncs(gpu, ops, calls, refs)] = False
        blocking[column(ops, "call")[blocking_copies(ops, calls)]] = True
        blocking[_blocking_memsets(ops, calls)] = True
        sample = frames.taken(ops, np.linspace(0, ops.height - 1, min(ops.height, SAMPLED_OPS)).astype(np.int64))
        sample = sample.filter(among(column(sample, "kind"), KERNEL_KINDS), pl.col("call") != NO_CALL)
        for pid, in_process in groups(column(sample, "pid")):
            if _block_until_done(sample[in_process], calls):
                call = column(frames.filtered(ops.select("pid", "call"), pl.col("call") != NO_CALL, pid=pid), "call")
                blocking[blocks.mapped(lambda own: own[column(calls, "kind")[own] == CallKind.LAUNCH], call)] = True
    return blocking


def _polls(calls: pl.DataFrame) -> pl.DataFrame:
    """Runs of closely spaced queries, each as one wait."""
    queries = frames.filtered(calls, kind=int(CallKind.QUERY)).sort("thread", maintain_order=True)
    apart = (pl.col("start_ns") - pl.col("end_ns").shift() > MAX_POLL_PAUSE_NS) | (pl.col("thread").diff() != 0)
    runs = queries.group_by(run=apart.fill_null(True).cum_sum())
    return runs.agg(pl.col("start_ns", "thread", "name").first(), pl.col("end_ns").last()).drop("run")


def hidden_waits(host: HostEvents, ops: pl.DataFrame) -> pl.DataFrame:
    """start_ns, end_ns, thread and name of waits that begin with work queued and end just after it does."""
    fields = ("start_ns", "end_ns", "thread", pl.col("name").cast(pl.String))
    long = pl.col("end_ns") - pl.col("start_ns") >= MIN_WAIT_NS
    sleeps = frames.filtered(host.os_calls, long, kind=int(OsKind.WAIT))
    waits = pl.concat([sleeps.select(fields), _polls(host.calls).filter(long).select(fields)])
    hidden = [waits.clear()]
    by_process = dict(groups_or_whole(column(ops, "pid"))) if waits.height else {}
    ops = ops.select("call", "pid", "end_ns", "thread", "launch_ns")
    for pid, rows in groups(column(waits, "thread") // THREADS_PER_PID):
        issued = in_launch_order(frames.taken(ops, by_process.get(pid, slice(0))), pid, "end_ns", "thread", "launch_ns")
        if issued.is_empty():
            continue
        start_ns, end_ns, thread = (column(waits, name)[rows] for name in ("start_ns", "end_ns", "thread"))
        before, by_end = np.searchsorted(column(issued, "launch_ns"), (start_ns, end_ns))
        drained_ns = blocks.accumulated(np.maximum, column(issued, "end_ns"))[before - 1]
        # If the process launched meanwhile, the sleeper was waiting for that other thread.
        spans_drain = (before > 0) & (before == by_end) & (start_ns < drained_ns) & (drained_ns <= end_ns)
        spans_drain &= column(issued, "thread").take(by_end, mode="clip") == thread
        # Among short kernels, any short sleep ends soon after one of them.
        soon_ns = np.minimum(MAX_WAKE_NS, MAX_WAKE_SHARE * (end_ns - start_ns))
        candidates = waits[rows].with_columns(timely=pl.Series(end_ns - drained_ns <= soon_ns)).filter(spans_drain)
        timely = pl.col("timely")
        recurs = (timely.sum() >= MIN_WAITS) & (timely.mean() >= MIN_TIMELY_SHARE)
        hidden.append(candidates.filter(timely & recurs.over("thread", "name")).drop("timely"))
    waits = pl.concat(hidden).sort("start_ns", "thread")
    if waits.is_empty():
        return waits
    # A CUDA sync or an MPI call that sleeps or polls inside is accounted for already.
    calls = host.calls.select("start_ns", "end_ns", "thread", "kind")
    waiting = pl.col("thread").is_in(waits["thread"].unique().implode())
    for enclosing in (
        frames.filtered(calls, waiting, ~pl.col("kind").is_in([CallKind.OTHER, CallKind.QUERY])),
        host.mpi_calls.filter(waiting),
    ):
        waits = waits.filter(~KeyedSpans.cover(enclosing).contains(column(waits, "thread"), column(waits, "start_ns")))
    return waits


def with_waits(calls: pl.DataFrame, waits: pl.DataFrame) -> pl.DataFrame:
    """`calls`, with each hidden wait as one more sync."""
    syncs = waits.with_columns(correlation=0, kind=int(CallKind.EVENT_SYNC), failed=False)
    schema = pl.Schema({**calls.schema, "name": pl.Enum(waits["name"].unique().sort())})
    return frames.concat_events([calls, syncs.select(calls.columns).cast(schema)])


def on_streams(ops: pl.DataFrame, blocking_streams: pl.DataFrame, legacy: bool) -> Flags:
    """Which operations are on a legacy default stream or, without `legacy`, on another blocking stream."""
    wanted = stream_keys(blocking_streams.filter(legacy=legacy))
    return blocks.mapped(lambda part: np.isin(stream_keys(part), wanted, kind="sort"), ops)


def implicit_waits(ops: pl.DataFrame, blocking_streams: pl.DataFrame) -> tuple[Ints, Ints]:
    """Rows of `ops`, and those that waited for them: the legacy and the blocking streams wait for each other."""
    call, keys = column(ops, "call"), stream_keys(ops)
    legacy, blocking = (on_streams(ops, blocking_streams, flag) & (call != NO_CALL) for flag in (True, False))
    context = (column(ops, "pid").astype(np.int64) << 16) + column(ops, "gpu")
    sources, targets = [np.empty(0, dtype=np.int64)], [np.empty(0, dtype=np.int64)]
    for _, on_stream in groups(keys[blocking]):
        stream = np.flatnonzero(blocking)[on_stream]
        rows = np.concatenate([stream, np.flatnonzero(legacy & (context == context[stream[0]]))])
        rows = rows[np.argsort(call[rows], kind="stable")]
        handovers = np.flatnonzero(np.diff(legacy[rows]))
        sources.append(rows[handovers])
        targets.append(rows[handovers + 1])
    return np.concatenate(sources), np.concatenate(targets)
