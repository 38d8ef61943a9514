"""Each kind of event in one form, so that it can be counted, thinned and drawn without asking what it is."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames, units
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.text import sentence_case
from nsys_diagnose.model.causes import CAUSES, Cause, Reason
from nsys_diagnose.model.detail import ON_HOST, Detail, GpuDetail, LoopSteps, range_name
from nsys_diagnose.model.redaction import clipped
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.model.trace import KERNEL_KINDS, OpKind, unpack_block, unpack_grid
from nsys_diagnose.report import words
from nsys_diagnose.report.assets import LABELS, label


class Table(StrEnum):
    SEGMENTS = "segments"
    STEPS = "steps"
    OTHER_STEPS = "others"  # warm-up steps, each loop's last, and those of the other loops
    PATH = "path"
    CAUSES = "causes"  # all of a GPU's time but compute
    OPS = "ops"
    CALLS = "calls"
    MPI = "mpi"
    OS = "os"
    OVERHEAD = "overhead"
    RANGES = "ranges"


STEP_TABLES = (Table.STEPS, Table.OTHER_STEPS)
RUN_TABLES = (Table.SEGMENTS, *STEP_TABLES, Table.PATH)
GPU_TABLES = (Table.CAUSES, Table.OPS)
HOST_TABLES = (Table.CALLS, Table.MPI, Table.OS, Table.OVERHEAD, Table.RANGES)


Events = dict[str, Ints]


class Look(NamedTuple):
    name: str
    style: str
    """A cause, or one of call, blocked, system, range, step, segment and analysed."""
    note: str = ""
    loop: int = 0
    """For a step outside the main loop's steady ones, its loop."""


class Source(NamedTuple):
    table: Table
    events: pl.DataFrame
    """Sorted by start_ns, with end_ns."""
    owner: pl.Expr
    """A GPU's number or a thread. Owner and lane are integers."""
    lane: pl.Expr
    keys: list[pl.Expr]
    """What tells events apart, besides their times. The first is enough to give the style."""
    look: Callable[..., Look]
    """From the values of `keys`."""

    @property
    def start_ns(self) -> Ints:
        return column(self.events, "start_ns")

    @property
    def end_ns(self) -> Ints:
        return column(self.events, "end_ns")

    def described(self, rows: Ints | slice) -> tuple[Events, list[Look]]:
        """Those events with owner, lane and `look`, which is a place in the list."""
        events, names = frames.taken(self.events, rows), [f"key{number}" for number in range(len(self.keys))]
        events = events.with_columns(**dict(zip(names, self.keys, strict=True)), owner=self.owner, lane=self.lane)
        # polars groups by one column many times faster than by two, and most keys never change.
        varying = [name for name in names if (events[name][1:] != events[name][:-1]).any()]
        own, first = np.arange(events.height), np.zeros(events.height, np.int64)
        if varying:
            first = column(events.with_row_index("first").select(pl.first("first").over(varying)), "first")
        kept = (name for name in ("start_ns", "end_ns", "owner", "lane", "call", "number") if name in events.columns)
        values = {name: column(events, name).astype(np.int64, copy=False) for name in kept}
        looks = [self.look(*row) for row in events[names][np.flatnonzero(first == own)].iter_rows()]
        return values | {"look": (np.cumsum(first == own) - 1)[first]}, looks


_ONE = pl.lit(0)
_OP_STYLES = {int(kind): kind.reason.cause.value for kind in OpKind}


def _times(start_ns: Any, end_ns: Any, **values: Any) -> pl.DataFrame:
    return pl.DataFrame({"start_ns": np.asarray(start_ns, np.int64), "end_ns": np.asarray(end_ns, np.int64), **values})


def _constant(table: Table, events: pl.DataFrame, look: Look, owner: int = 0) -> Source:
    return Source(table, events, pl.lit(owner), _ONE, [_ONE], lambda _: look)


def _op_note(kind: int, grid: int, block: int, size_bytes: int, pageable: bool) -> str:
    if kind in KERNEL_KINDS and grid:
        shapes = (
            " \N{MULTIPLICATION SIGN} ".join(map(str, sizes)) for sizes in (unpack_grid(grid), unpack_block(block)[0])
        )
        return "grid {}, block {}".format(*shapes)
    return (units.size(size_bytes) + ", pageable host memory" * pageable) if size_bytes else ""


def _gpu_sources(number: int, gpu: GpuDetail, names: list[str]) -> Iterator[Source]:
    def look(kind: int, name: int, *shape: Any) -> Look:
        return Look(clipped(names[name]), _OP_STYLES[kind], _op_note(kind, *shape))

    # Two processes can use the same number for a stream.
    stream = pl.col("pid").cast(pl.Int64) * 2**32 + pl.col("stream").cast(pl.Int64) % 2**32
    keys = [pl.col(name) for name in ("kind", "name", "grid", "block", "size_bytes", "pageable")]
    yield Source(Table.OPS, gpu.ops, pl.lit(number), stream, keys, look)
    for reason, spans in gpu.ledger.pieces.items():
        if reason != Reason.COMPUTE and len(spans):
            cause = Look(reason.cause.label, reason.cause.value, reason.text)
            yield _constant(Table.CAUSES, _times(spans.start_ns, spans.end_ns), cause, number)


def _host_sources(detail: Detail) -> Iterator[Source]:
    def call_look(blocking: bool, name: str) -> Look:
        return Look(clipped(name), "blocked", "waits for the GPU") if blocking else Look(clipped(name), "call")

    thread, name = pl.col("thread"), pl.col("name")
    yield Source(Table.CALLS, detail.calls, thread, _ONE, [pl.col("blocking"), name], call_look)
    for table, events, text, style in (
        (Table.MPI, detail.mpi_calls, name, Cause.COMMUNICATION.value),
        (Table.OS, detail.os_calls, name, "system"),
        (Table.OVERHEAD, detail.overhead, name, Cause.PROFILER.value),
        (Table.RANGES, detail.ranges, range_name(), "range"),
    ):
        yield Source(table, events, thread, _ONE, [_ONE, text], lambda _, own, style=style: Look(clipped(own), style))


def _other_steps(gpu: GpuDetail) -> Iterator[Source]:
    def look(loop: int, is_warm_up: bool) -> Look:
        several = any(own.loop != loop for own in gpu.loops)
        return Look(f"{f'loop {loop}, ' * several}{'warm-up ' * is_warm_up}step", "step", loop=loop)

    def in_block(own: LoopSteps, rows: slice) -> pl.DataFrame:
        edges_ns = np.append(own.start_ns[rows.start : rows.stop + 1], own.end_ns)[: rows.stop - rows.start + 1]
        row = np.arange(rows.start, rows.stop)
        times = _times(edges_ns[:-1], edges_ns[1:], number=own.first + row)
        times = times.with_columns(loop=own.loop, is_warm_up=pl.Series(row < own.warm_up_count))
        is_steady = pl.col("start_ns").is_between(gpu.step_edges_ns[0], gpu.step_edges_ns[-1], "left")
        return times.filter(~is_steady, pl.col("end_ns") > pl.col("start_ns"))

    if gpu.loops:
        times = frames.joined(in_block(own, rows) for own in gpu.loops for rows in blocks.slices(len(own.start_ns)))
        keys = [pl.col("loop"), pl.col("is_warm_up")]
        yield Source(Table.OTHER_STEPS, frames.sorted_by(times, "start_ns"), _ONE, _ONE, keys, look)


def _run_sources(diagnosis: DiagnosisFields, detail: Detail) -> Iterator[Source]:
    def segment_look(row: int) -> Look:
        segment = segments[row]
        note = ", ".join(filter(None, (words.segment_steps(diagnosis, segment), label(segment.bottleneck))))
        return Look(words.segment_name(diagnosis, segment), "analysed" if segment.judged else "segment", note)

    def path_look(cause: str, gpu: int) -> Look:
        return Look(CAUSES[cause].label, cause, "on the host" if gpu == ON_HOST else f"on {detail.gpus[gpu].key}")

    segments = words.shown_segments(diagnosis)
    times = _times([row.start_ns for row in segments], [row.end_ns for row in segments]).with_row_index()
    yield Source(Table.SEGMENTS, times, _ONE, _ONE, [pl.col("index")], segment_look)
    if steps := detail.steps:
        numbers = steps.first + np.arange(len(steps.start_ns))
        times = _times(steps.start_ns, steps.start_ns + steps.duration_ns, number=numbers)
        yield _constant(Table.STEPS, times, Look("step", "step"))
    if diagnosis.steps:
        yield from _other_steps(next(gpu for gpu in detail.gpus if gpu.key == diagnosis.steps.device))
    yield Source(Table.PATH, detail.path, _ONE, _ONE, [pl.col("cause").cast(pl.Enum(Cause)), pl.col("gpu")], path_look)


def sources_of(diagnosis: DiagnosisFields, detail: Detail) -> list[Source]:
    names = detail.op_names["short_name"].to_list()
    on_gpus = (source for number, gpu in enumerate(detail.gpus) for source in _gpu_sources(number, gpu, names))
    every = (*_run_sources(diagnosis, detail), *on_gpus, *_host_sources(detail))
    return [source for source in every if source.events.height]


def lane_name(table: Table, lane: int, range_word: str) -> str:
    if table == Table.OPS:
        return f"Stream {lane % 2**32}"
    return sentence_case(f"{range_word}s") if table == Table.RANGES else LABELS["lanes"][table]


def thread_title(thread: dict[str, Any]) -> str:
    """As in: pt_autograd_0, tid 4211."""
    return f"{thread['name']}, tid {thread['tid']}" if thread["name"] else f"Thread {thread['tid']}"


def process_title(thread: dict[str, Any]) -> str:
    return f"pid {thread['pid']}" + (f" ({thread['process']})" if thread["process"] else "")
