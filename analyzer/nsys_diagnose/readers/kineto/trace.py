"""Read a PyTorch profiler trace into a `Trace`."""

import re
from pathlib import Path

import numpy as np
import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import column
from nsys_diagnose.hardware.occupancy import WARP_THREADS
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.schemas import SCHEMAS, empty_frames
from nsys_diagnose.model.trace import (
    GC_INFO,
    MAX_PIDS,
    CaptureInfo,
    Gpu,
    GpuEvents,
    HostEvents,
    Platform,
    Profiler,
    Trace,
)
from nsys_diagnose.readers.events import MAX_COPY_BYTES, MAX_TIME_NS, in_time_order, managed_memory_use, public_text
from nsys_diagnose.readers.kineto import device, host
from nsys_diagnose.readers.kineto.columns import Category, EventColumns
from nsys_diagnose.readers.kineto.fields import Device, Document
from nsys_diagnose.readers.kineto.operators import read_signatures
from nsys_diagnose.readers.kineto.pauses import read_pauses
from nsys_diagnose.readers.kineto.stacks import PythonCalls
from nsys_diagnose.readers.kineto.stream import OTHER_PROGRAM, not_kineto, read_events

EPOCH_FROM_NS = 10**18  # September 2001; an earlier time counts from a machine's start, not from 1970
MIN_THREADS_PER_SM = 1024  # Turing holds fewest
MIN_NUMBERED, MAX_ID_STEP = 500, 64  # enough operators that a few jumps, each counted as this, leave the mean near 1
MIN_THINNED_STEP = 5  # from one operator's number to the next, on average; whole traces have under 2
_WORK = (Category.KERNEL, Category.COPY, Category.MEMSET)
_OUR_CATEGORIES = {Category.CALL, Category.OPERATOR, Category.ANNOTATION, "Operator", "Runtime"}


def _refuse_others(shown: Path, document: Document, columns: EventColumns, calls: pl.DataFrame) -> None:
    categories = columns.categories
    if document.device_properties is None and not categories & _OUR_CATEGORIES:
        raise not_kineto(shown, OTHER_PROGRAM)
    names = " ".join(gpu.name or "" for gpu in document.device_properties or ())
    has_hip_calls = any(name.startswith("hip") for name in calls["name"].unique())
    is_rocm = has_hip_calls or re.search(r"\b(AMD|Radeon|Instinct)\b", names)
    others = sorted(own[1].upper() for name in categories if (own := re.fullmatch(r"(?!cuda)(\w{1,12})_runtime", name)))
    if is_rocm or others:
        platform = "ROCm, on an AMD GPU" if is_rocm else others[0]
        raise InputError(f"{shown} was recorded under {platform}, which is not supported; give a trace of CUDA")
    if (count := len(columns.cuda_processes)) > 1:
        raise InputError(f"{shown} merges the traces of {count} processes; give each rank's own file, all together")


def _positive(value: int | None) -> int | None:
    return value if value and 0 < value < 2**31 else None


def _gpu(ordinal: int, document: Document, pid: int, rank: int | None) -> Gpu:
    known = next((gpu for gpu in document.device_properties or () if gpu.id == ordinal), Device(ordinal))
    sm_count, threads = known.num_sms, known.max_threads_per_multiprocessor or 0
    if sm_count is None and threads < MIN_THREADS_PER_SM:  # `use_python_export` writes the SMs under this key
        sm_count, threads = threads, 0
    return Gpu(
        key=f"gpu{ordinal}",
        ordinal=ordinal,
        rank=rank,
        name=known.name and pl.select(public_text(pl.lit(known.name))).item(),
        sm_count=_positive(sm_count),
        memory_bytes=known.total_global_mem if 0 < (known.total_global_mem or 0) <= MAX_COPY_BYTES else None,
        uuid=f"{rank}:{pid}:{ordinal}",  # enough to know two cycles of one schedule for captures of one process
        major=_positive(known.compute_major),
        minor=_positive(known.compute_minor) or 0,
        max_warps=_positive(threads // WARP_THREADS),
        registers=_positive(known.regs_per_multiprocessor),
        shared_bytes=_positive(known.shared_mem_per_multiprocessor),
    )


def _is_thinned(operators: pl.DataFrame) -> bool:
    """PyTorch numbers its operators one by one. Annotations take some numbers, and threads and pauses make jumps."""
    steps = np.diff(np.unique(operators["operator_id"].drop_nulls().to_numpy())).clip(max=MAX_ID_STEP)
    return len(steps) >= MIN_NUMBERED and steps.mean() >= MIN_THINNED_STEP


def read_kineto(path: Path, shown: Path) -> Trace:
    columns = EventColumns()
    document, unreadable_count = read_events(path, shown, columns.add)
    platform = Platform.WINDOWS if columns.is_from_windows() else Platform.LINUX
    frames, origin_us = columns.frames()
    _refuse_others(shown, document, columns, frames[Category.CALL])
    pids = (frames[key]["pid"].head(1) for key in (Category.CALL, Category.OPERATOR, Category.ANNOTATION))
    pid = next(iter(pl.concat(pids)), 0) % MAX_PIDS
    frames = host.with_threads(frames, pid)
    ordinals = sorted({ordinal for key in _WORK for ordinal in frames[key]["device"].unique()})

    calls, ops = host.read_calls(frames[Category.CALL]), device.read_ops(frames, ordinals, pid)
    written_count, ops = ops.height, device.without_repeats(ops)
    columns.dropped_rows["the GPU's events"] += written_count - ops.height
    if 0 not in ordinals:
        calls = device.without_foreign_syncs(calls, ops, frames[Category.SYNC])
    operators, arguments = in_time_order(frames[Category.OPERATOR], "thread", "name"), columns.arguments()
    signatures = read_signatures(arguments.join(operators, on="signature", how="semi"))
    gpu_events = GpuEvents(
        ops=ops.with_columns(pl.col("stream", "size_bytes").fill_null(0)),
        stream_refs=device.read_stream_refs(frames[Category.SYNC], calls, ordinals, pid),
        memory=device.read_memory(frames[Category.MEMORY], ordinals),
        **empty_frames("blocking_streams", "faults", "migrations", "gpu_slices", "metrics"),
    )
    host_events = HostEvents(
        calls=calls,
        ranges=host.read_ranges(frames),
        operators=operators.select(*SCHEMAS["operators"]),
        signatures=signatures,
        messages=host.read_messages(frames, calls, arguments),
        overhead=host.read_overhead(frames[Category.OVERHEAD], calls),
        thread_names=host.read_thread_names(columns.thread_names, pid),
        stacks=PythonCalls(frames[Category.PYTHON], calls),
        pids_per_file=MAX_PIDS,
        interpreter=host.read_collections(frames[Category.PYTHON]),
        untraced=read_pauses(calls, operators, frames[Category.ANNOTATION]),
        **empty_frames("os_calls", "mpi_calls", "mpi_messages", "cpu_slices"),
    )
    options = {
        "record_shapes": signatures["shapes"].count(),
        "with_stack": frames[Category.PYTHON].height,
        "profile_memory": document.profile_memory,
        "enable_cuda_sync_events": frames[Category.SYNC].height,
        GC_INFO: host_events.interpreter.height,
    }
    missing = {
        "the stream of an operation": ops["stream"].null_count(),
        "the size of a copy": ops["size_bytes"].null_count(),
        "the direction of a copy": device.undirected_copies(frames[Category.COPY]),
    }
    began_ns = document.base_time_nanoseconds + round(origin_us * units.US)
    began_utc_ns = int(began_ns) if EPOCH_FROM_NS <= began_ns <= MAX_TIME_NS else None
    job = document.distributed_info
    capture = CaptureInfo(
        world_size=job.world_size if job and 0 < (job.world_size or 0) < 2**31 else None,
        profiler=Profiler.PYTORCH,
        duration_ns=max(int(column(frame, "end_ns").max(initial=0)) for frame in frames.values()) or None,
        began_utc_ns=began_utc_ns,
        zero_utc_ns=began_utc_ns,
        dropped_rows=dict(+columns.dropped_rows),
        missing_values={what: count for what, count in missing.items() if count},
        unreadable_events=unreadable_count,
        is_thinned=_is_thinned(operators),
        **managed_memory_use(calls),
        platform=platform,
        exporter_version=None,
        cpu_cores=None,
        profiler_options=tuple(name for name, used in options.items() if used),
    )
    rank = job.rank if job and job.world_size != 1 and 0 <= (job.rank or 0) < 2**31 else None
    return Trace(tuple(_gpu(ordinal, document, pid, rank) for ordinal in ordinals), gpu_events, host_events, capture)
