"""What every trace reader does to its events: bound, classify and order them, and make their names fit to show."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.families import GRAPH_NAME
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.paths import MAY_HOLD_PATH, without_folders
from nsys_diagnose.core.text import HIDDEN
from nsys_diagnose.model.trace import CallKind, InterpreterState, OpKind, OsKind, call_keys

MAX_TIME_NS = 2**62  # leaves room for UTC-normalised exports, and keeps differences inside Int64
MAX_EVENT_NS = 30 * 86_400 * 10**9  # no event lasts a month: such a row is damaged
MAX_COPY_BYTES = 2**44  # far more than any GPU holds: a larger size is damage
MAX_NAME_CHARS = 8_000  # the longest real kernel names have about half of this
OP_NAMES = {
    OpKind.GRAPH: GRAPH_NAME,
    OpKind.H2D: "host-to-device copy",
    OpKind.D2H: "device-to-host copy",
    OpKind.PEER: "peer copy",
    OpKind.MIGRATION: "page migration",
    OpKind.DEVICE_COPY: "device-to-device copy",
    OpKind.MEMSET: "memset",
}

_CALL_SUFFIX = re.compile(r"(_v\d+|_ptsz|_ptds)+$")

# Calls go by name, since numeric type codes disagree between versions. The first match wins.
_CUDA_CALLS = (
    (CallKind.OTHER, r"LaunchHostFunc|Graph(Exec)?(Add|Kernel|Mem)|GetLoadingMode"),
    (CallKind.LAUNCH, r"^cu(da)?(Graph)?Launch"),
    (CallKind.ASYNC_COPY, r"^cu(da)?Memcpy.*Async"),
    (CallKind.COPY, r"^cu(da)?Memcpy"),
    (CallKind.MEMSET, r"^cu(da)?Memset"),
    (CallKind.DEVICE_SYNC, r"(Device|Ctx|Thread)Synchronize"),
    (CallKind.STREAM_SYNC, r"StreamSynchronize"),
    (CallKind.EVENT_SYNC, r"EventSynchronize"),
    (CallKind.QUERY, r"(Event|Stream)Query"),
    (CallKind.EVENT_RECORD, r"EventRecord"),
    (CallKind.STREAM_WAIT, r"StreamWaitEvent"),
    (CallKind.CAPTURE_BEGIN, r"StreamBeginCapture"),
    (CallKind.CAPTURE_END, r"StreamEndCapture"),
    (CallKind.FREE, r"^cudaFree(Host|Array)?$|^cuMemFree(Host)?$"),
    (
        CallKind.ALLOCATE,
        r"Malloc|HostAlloc|MemAlloc|FreeAsync|Host(Unr|R)egister|^cuMem(Create|Map|Unmap|Release|SetAccess|Address)"
        r"|MemPoolTrim",
    ),
    (
        CallKind.INITIALIZE,
        r"^cuInit|Ctx(Create|Destroy|Retain)|(Module|Library)(Load|Unload)|^cuLink|GraphInstantiate|GraphUpload"
        r"|Stream(Create|Destroy)|Ipc(Open|Close)|GetDeviceProperties|DeviceReset|EnablePeerAccess|ShareableHandle",
    ),
)
_OS_CALLS = (
    (
        OsKind.WAIT,
        r"^(p?poll|p?select|epoll_p?wait|futex|sem_\w*wait|pthread_(cond_\w*wait|join|mutex_\w*lock|barrier_wait)"
        r"|wait\w*|\w*sleep)",
    ),
    (OsKind.READ, r"^(p?read|fread|fget|getc|f?open|mmap|recv|[fl]?stat|lseek|fseek|connect|io_getevents|aio_)"),
    (OsKind.WRITE, r"^(p?write|fwrite|fput|putc|fflush|f(data)?sync|msync|send)"),
    (OsKind.UNMAP, r"^(munmap|madvise)"),
)


def kernel_kind(name: str) -> OpKind:
    return OpKind.COLLECTIVE if catalogue.is_collective(name) else OpKind.KERNEL


def source_name(path: str) -> str:
    """Drop the folders, which can name users and projects. Keep a library's package folder, which cannot."""
    library = re.search(r"(?:site|dist)-packages[/\\](.*)", path)
    return library[1] if library else re.split(r"[/\\]", path)[-1]


def public_text(text: pl.Expr) -> pl.Expr:
    """A name as it may appear in a report: no folders, no hidden characters, of bounded length."""
    text = text.str.slice(0, MAX_NAME_CHARS).str.replace_all(HIDDEN, " ")
    with_path = pl.when(text.str.contains(MAY_HOLD_PATH)).then(text)
    return with_path.map_elements(without_folders, pl.String).fill_null(text)


def usable_times() -> pl.Expr:
    start, end = pl.col("start_ns"), pl.col("end_ns")
    return (
        start.is_between(-MAX_TIME_NS, MAX_TIME_NS)
        & (end - start).is_between(0, MAX_EVENT_NS)
        & ((start != 0) | (end != 0))
    )


def usable_size() -> pl.Expr:
    """`size_bytes`, with null where it is damaged."""
    return pl.when(pl.col("size_bytes").is_between(0, MAX_COPY_BYTES)).then("size_bytes")


def kinds_of(names: pl.Series, classify: Callable[[str], IntEnum]) -> pl.Series:
    """Classify an Enum column, once for each distinct name."""
    assert isinstance(names.dtype, pl.Enum)
    kinds = np.array([classify(name) for name in names.dtype.categories], dtype=np.uint8)
    return pl.Series("kind", blocks.taken(kinds, names.to_physical().to_numpy()))


def in_time_order(frame: pl.DataFrame, *ties: str) -> pl.DataFrame:
    """Sort by start, outer rows first. `ties` make the order independent of the order in the file."""
    start_ns, keys = column(frame, "start_ns"), ["start_ns", "end_ns", *ties]
    if not blocks.any_of(np.less_equal, start_ns[1:], start_ns[:-1]):
        return frames.joined([frame]) if blocks.is_one(frame.height) else frame.rechunk()

    def ordered(rows: Ints) -> pl.DataFrame:
        # Sorting on several columns is slow, so only the tied rows get it.
        if (tied := np.diff(start_ns[rows]) == 0).any():
            places = np.flatnonzero(np.append(tied, False) | np.append(False, tied))
            by_keys = pl.arg_sort_by(keys, descending=[key == "end_ns" for key in keys], maintain_order=True)
            rows[places] = rows[places][frame.select(keys)[rows[places]].select(by_keys).to_series().to_numpy()]
        return frame[rows]

    return frames.joined(blocks.in_sorted_parts(ordered, start_ns))


def _without_inner_calls(calls: pl.DataFrame) -> pl.DataFrame:
    """A call can be recorded twice, one row inside the other: the outer row comes first, and stays."""
    keys, correlation = call_keys(calls), column(calls, "correlation")
    if not blocks.any_of(np.less_equal, keys[1:], keys[:-1]):
        return calls
    kept = np.ones(calls.height, dtype=np.bool_)
    for rows in blocks.in_sorted_parts(lambda rows: rows[1:][np.diff(keys[rows]) == 0], keys):
        kept[rows] = correlation[rows] == 0
    return frames.taken(calls, kept)


def classified_calls(calls: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    """The frame `calls`, given their plain names."""
    return _without_inner_calls(in_time_order(calls.with_columns(names, kinds_of(names, _call_kind)), "thread", "name"))


def classified_overhead(records: pl.DataFrame) -> pl.DataFrame:
    records = records.filter(~catalogue.matches("name", catalogue.NOT_OVERHEAD))
    return records.with_columns(setup=catalogue.matches("name", catalogue.SETUP_OVERHEAD))


def in_state(spans: pl.DataFrame, state: InterpreterState) -> pl.DataFrame:
    """Rows of the frame `interpreter`."""
    return spans.select("start_ns", "end_ns", "thread", state=pl.lit(int(state), pl.UInt8))


def managed_memory_use(calls: pl.DataFrame) -> dict[str, Any]:
    """The fields of `CaptureInfo` that the calls' names give."""
    names = frames.names_in_use(calls["name"])
    return {
        "uses_managed_memory": any(name.endswith("Managed") for name in names),
        "prefetches_managed_memory": any(map(catalogue.PREFETCH_CALL.search, names)),
    }


def plain_call_name(name: str) -> str:
    return _CALL_SUFFIX.sub("", name)


def _call_kind(name: str) -> CallKind:
    return next((kind for kind, pattern in _CUDA_CALLS if re.search(pattern, name)), CallKind.OTHER)


def os_kind(name: str) -> OsKind:
    return next((kind for kind, pattern in _OS_CALLS if re.search(pattern, name)), OsKind.OTHER)
