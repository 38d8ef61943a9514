"""Messages between GPUs go down to the host and up again."""

from enum import IntEnum

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import MPI_POSTED_RECEIVE, MPI_RECEIVE, MPI_SEND
from nsys_diagnose.core import frames, units
from nsys_diagnose.core.arrays import column, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.core.units import US
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.launches import NO_CALL, launched_by
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, RootCause, needs_calls
from nsys_diagnose.findings.missing_records import needs_copies
from nsys_diagnose.findings.rule import MIN_FINDING_SHARE, NotCheckable, Recommendation
from nsys_diagnose.hardware.gpus import lacks_peer_access
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import UNKNOWN_WON, ByScenario, Shorten
from nsys_diagnose.model.records import Record
from nsys_diagnose.model.trace import HOST_COPY_KINDS, CallKind, OpKind
from nsys_diagnose.program.collectives import Collectives, is_lone_rank, waiting_spans
from nsys_diagnose.program.copies import DURATION_NS, total_bytes
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.replay.gains import Basis

COPY_TO_MPI_NS = 200 * US  # between a copy and its MPI call, beside other copies; with more, the host used it

_CAUSES = (
    Cause.COMMUNICATION,
    Cause.H2D_TRANSFER,
    Cause.D2H_TRANSFER,
    Cause.LAUNCH_OVERHEAD,
    Cause.DEVICE_WAIT,
    Cause.SYNC,
)
# Of the staging time. Over PCIe a direct copy still crosses the link once, where staging crosses it twice.
STAGING_WON = ByScenario(0.4, 0.7, 1)


class Stager(IntEnum):
    """Who takes the data through the host."""

    MPI = 0  # the copy is issued inside an MPI call
    DRIVER = 1  # one copy between GPUs with no peer access runs as a download and an upload
    PROGRAM = 2  # it downloads, sends and receives with MPI, and uploads as many bytes


_DIRECT_MPI = (
    "Use an MPI built for direct GPU transfers (CUDA IPC within a node, GPUDirect RDMA between nodes): with Open MPI, "
    "`--mca pml ucx` and a UCX whose `ucx_info -d` lists `cuda_ipc`."
)
_NCCL = "Or exchange with `ncclSend` and `ncclRecv`, which stay on the stream."
_FRAMEWORK_PEERS = (
    "The framework enables peer access where it can, so choose a closer pair of GPUs (see `nvidia-smi topo -m`), "
    "or ask whether the machine's settings block it."
)
_NO_PEER_ACCESS = "This model has no peer access: divide the work so that less data crosses between the GPUs."
_WORDS: dict[Stager, tuple[str, str, tuple[str, ...]]] = {
    Stager.MPI: (
        "Let MPI send from GPU to GPU directly",
        "These copies are issued inside MPI calls: the library takes each message through host memory, so they are "
        "not the program's own uploads and downloads.",
        (_DIRECT_MPI, _NCCL),
    ),
    Stager.DRIVER: (
        "Enable peer access between the GPUs",
        "Each copy from one GPU to another ran as a download and an upload, which the driver does without peer access.",
        (
            "Call `cudaDeviceEnablePeerAccess` for each pair of GPUs, in both directions.",
            "If `cudaDeviceCanAccessPeer` says no, choose a closer pair: see `nvidia-smi topo -m`.",
        ),
    ),
    Stager.PROGRAM: (
        "Pass GPU buffers to a CUDA-aware MPI",
        "The program downloads a buffer just before it sends, and uploads one of that size just after it receives.",
        ("Drop both copies, and give the device pointers to a CUDA-aware MPI.", _DIRECT_MPI),
    ),
}


def _beside_mpi(copies: pl.DataFrame, mpi_calls: pl.DataFrame) -> pl.DataFrame:
    """With the name and times of the thread's MPI call that began last before the copy's call, and of the next."""
    for side in ("last", "next"):
        calls = mpi_calls.select("thread", pl.col("start_ns", "end_ns", "name").name.prefix(f"{side}_"))
        copies = copies.join_asof(
            calls,
            left_on="call_start_ns",
            right_on=f"{side}_start_ns",
            by="thread",
            strategy="backward" if side == "last" else "forward",
            check_sortedness=False,
        )
    return copies


def _by_program() -> pl.Expr:
    down, up = pl.col("kind") == OpKind.D2H, pl.col("kind") == OpKind.H2D
    run = ("thread", "launches_before")
    slack_ns = COPY_TO_MPI_NS + DURATION_NS.sum().over(*run, "kind")
    sent = down & catalogue.matches("next_name", MPI_SEND | MPI_POSTED_RECEIVE)
    sent &= pl.col("next_start_ns") - pl.max_horizontal("end_ns", "call_end_ns") <= slack_ns
    received = up & catalogue.matches("last_name", MPI_RECEIVE)
    received &= pl.col("call_start_ns") - pl.col("last_end_ns") <= slack_ns
    return (sent | received) & sent.any().over(*run, "size_bytes") & received.any().over(*run, "size_bytes")


def _staged_copies(timeline: Timeline) -> pl.DataFrame:
    """Operations, with `stager`, and the `call_start_ns` and `call_end_ns` of the call that issued each."""
    calls, mpi_calls = timeline.host.calls, timeline.host.mpi_calls
    possible = len(timeline.gpus) > 1 or mpi_calls.height > 0
    wanted = pl.col("call") != NO_CALL
    copies = pl.concat(
        gpu.ops_of(HOST_COPY_KINDS).filter(wanted) if possible else gpu.ops.clear() for gpu in timeline.gpus
    ).sort("call")
    issuing = calls[copies["call"]].select(call_start_ns="start_ns", call_end_ns="end_ns", call_kind="kind")
    copies = copies.hstack(issuing).filter(pl.col("call_kind") != CallKind.LAUNCH)  # a graph owns unrelated copies
    both_ways = (pl.col("kind").n_unique().over("call") > 1) & (pl.col("gpu").n_unique().over("call") > 1)
    stager: pl.Expr = pl.when(both_ways).then(int(Stager.DRIVER))
    if mpi_calls.is_empty() or copies.is_empty():
        return copies.with_columns(stager=stager).drop_nulls("stager")
    launches = (
        frames.filtered(calls.select("thread", "start_ns", "kind"), kind=int(CallKind.LAUNCH))
        .select("thread", call_start_ns="start_ns")
        .with_row_index("launches_before")
    )
    copies = copies.join_asof(launches, on="call_start_ns", by="thread", check_sortedness=False)
    copies = _beside_mpi(copies, mpi_calls.filter(~catalogue.matches("name", catalogue.SETUP_RANGE)))
    inside = pl.col("call_start_ns") < pl.col("last_end_ns")
    stager = pl.when(inside).then(int(Stager.MPI)).when(_by_program()).then(int(Stager.PROGRAM)).otherwise(stager)
    return copies.with_columns(stager=stager).drop_nulls("stager")


def _staging_time(gpu: GpuWindow, copies: pl.DataFrame) -> Spans:
    """When one of the `copies` was being issued, was starting, or ran on this GPU."""
    own = copies.filter(gpu=gpu.index)
    is_staged = launched_by(gpu.timeline.ops, column(own, "call"))
    # An upload waits for its download. A longer wait is for other work, which a direct copy would wait for too.
    queued = gpu.pieces(Reason.QUEUED)
    longest_ns = COPY_TO_MPI_NS + column(own.select(DURATION_NS), "end_ns").max(initial=0)
    before = gpu.pieces(Reason.START_LATENCY), queued[queued.length_ns <= longest_ns]
    in_calls = Spans.union(*columns(own, "call_start_ns", "call_end_ns"))
    return Spans.merge(
        [Spans.cover(own), in_calls, *(spans.where(lambda part: is_staged[part.tag]) for spans in before)]
    )


@once
def _in_window(run: Needs) -> pl.DataFrame:
    inside = [(pl.col("gpu") == gpu.index) & gpu.parts.hold_start for gpu in run.window.gpus]
    return _staged_copies(run.timeline).filter(pl.any_horizontal(inside))


def _message_time(gpu: GpuWindow, copies: pl.DataFrame, collectives: Collectives) -> Spans:
    """The staging and the MPI calls that do it, but not their waiting for a late rank, which a direct path keeps."""
    own, mpi_calls = copies.filter(gpu=gpu.index), collectives.on_gpu(gpu.index).mpi_calls
    in_mpi = Spans.cover(mpi_calls)
    staging = in_mpi[in_mpi.touches(Spans.cover(own.select(start_ns="call_start_ns", end_ns="call_end_ns")))]
    return Spans.merge([_staging_time(gpu, copies), staging - waiting_spans(mpi_calls)])


def _spans(run: Needs, rest: TimeCost) -> dict[int, Spans]:
    copies = _in_window(run)
    return {gpu.index: _message_time(gpu, copies, run.collectives) for gpu in run.window.gpus if copies.height}


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    window, copies = run.window, _in_window(run)
    stager = Stager(copies.group_by("stager").agg(DURATION_NS.sum()).sort("end_ns", "stager")["stager"][-1])
    title, why, actions = _WORDS[stager]
    if stager == Stager.DRIVER and run.program.framework.name != PLAIN_CUDA:
        actions = (_FRAMEWORK_PEERS,)
    if no_path := any(lacks_peer_access(gpu.device.name) for gpu in window.gpus) and stager != Stager.PROGRAM:
        title, actions = "Reduce GPU-to-GPU traffic", (_NO_PEER_ACCESS,)
    spans = [_staging_time(gpu, copies) for gpu in window.gpus]
    own_ns = sum(map(cost.within_ns, window.gpus, spans))
    staging = Shorten(
        {gpu.index: own - gpu.pieces(Reason.COMPUTE) for gpu, own in zip(window.gpus, spans, strict=True)}, STAGING_WON
    )
    # A rank also waits while its partner stages. The replay knows no dependency between MPI calls.
    anywhere = Spans.merge(spans)
    waits = {index: (own & anywhere) - staging.spans[index] for index, own in cost.spans().items()}
    direct = (staging, Shorten(waits, ByScenario(0, 0, 1)))
    count, size_bytes = window.per_step(copies.height), total_bytes(copies) / copies.height
    staged = f"{units.figure(count)} a step" if count else f"{copies.height:,}"
    staged += f", of {units.size(size_bytes)} on average"
    return Recommendation(
        title=title,
        seen=f"Messages through the host, with their copies, held up the GPU for {cost.in_words}.",
        why=why,
        confidence="likely" if stager == Stager.PROGRAM else "measured",
        facts=(
            fact("Staging copies", staged, copy_count=copies.height, mean_size_bytes=size_bytes),
            time_fact("In the copies and their calls", window, own_ns),
        ),
        actions=actions,
        confirm="In a new trace, these downloads and uploads should be gone, or have become peer copies.",
        fixes=(Shorten(cost.spans(), UNKNOWN_WON),) if no_path else direct,
        basis=Basis.ASSUMED if no_path else Basis.PREDICTED,
        assumption="half of the messages go"
        if no_path
        else "the machine has a direct path between the GPUs, which the trace cannot show",
    )


def _is_sampled_in_mpi(run: Needs) -> bool:
    during = Spans.of(*zip(*(gpu.span for gpu in run.window.gpus), strict=True))
    stacks = run.hot_frames.cpu_stacks((thread, during) for thread in run.timeline.threads.group_leaders)
    return any(map(MPI_SEND.search, {frame.function for stack in stacks for frame in stack}))


def _not_checkable(run: Needs) -> NotCheckable | None:
    if obstacle := needs_calls(run) or needs_copies(run):
        return obstacle
    has_ranks = is_lone_rank(run.timeline) or len({pid for gpu in run.timeline.gpus for pid in gpu.pids}) > 1
    copies_both_ways = min(map(run.window.time_ns, (Cause.H2D_TRANSFER, Cause.D2H_TRANSFER))) > 0
    copying = run.window.share(Cause.H2D_TRANSFER, Cause.D2H_TRANSFER)
    if run.timeline.host.mpi_calls.height or not copies_both_ways:
        return None
    reason = "Only a trace of MPI shows whether copies are messages."
    if _is_sampled_in_mpi(run):
        return NotCheckable(f"CPU samples show MPI sending. {reason}", Record.MPI)
    return NotCheckable(reason, Record.MPI, is_wanted=False) if has_ranks and copying >= MIN_FINDING_SHARE else None


RULE = LedgerRule(
    "staged-communication",
    "Communication through the host",
    Cause.COMMUNICATION,
    _recommend,
    _not_checkable,
    root_cause=RootCause("spent on messages that go through the host", _CAUSES, _spans),
    outside_graphs=True,
)
