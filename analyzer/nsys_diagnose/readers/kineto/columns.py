"""Keep the events that a diagnosis uses, as one frame for each category."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from operator import attrgetter, mul
from typing import Any

import numpy as np
import polars as pl
from msgspec import structs

from nsys_diagnose.catalogue.parallelism import AXIS_OF_GROUP, first_fit
from nsys_diagnose.core.frames import FrameWriter, with_columns
from nsys_diagnose.core.units import US
from nsys_diagnose.model.parallelism import AXES
from nsys_diagnose.model.trace import BLOCK_FACTORS, GRID_FACTORS, UNNAMED
from nsys_diagnose.readers.events import MAX_EVENT_NS, MAX_TIME_NS, public_text
from nsys_diagnose.readers.kineto.fields import Dimensions, Event
from nsys_diagnose.readers.kineto.stacks import telling_line


class Category(StrEnum):
    KERNEL = "kernel"
    COPY = "gpu_memcpy"
    MEMSET = "gpu_memset"
    CALL = "cuda_runtime"
    SYNC = "cuda_sync"
    OPERATOR = "cpu_op"
    ANNOTATION = "user_annotation"
    PYTHON = "python_function"
    OVERHEAD = "overhead"
    MEMORY = "memory"
    MESSAGE = "message"


_CATEGORIES = {category.value: category for category in Category} | {
    "cuda_driver": Category.CALL,
    # Up to PyTorch 1.12.
    "Kernel": Category.KERNEL,
    "Memcpy": Category.COPY,
    "Memset": Category.MEMSET,
    "Runtime": Category.CALL,
    "Operator": Category.OPERATOR,
}
_ON_GPU = ("args.correlation", "args.device", "args.stream")
_ELEMENTS = ("args.elements_in", "args.elements_out")
_INTEGERS = {
    Category.KERNEL: (*_ON_GPU, "args.registers", "args.shared_bytes", *_ELEMENTS),
    Category.MESSAGE: ("pid", "tid", *_ELEMENTS),
    Category.COPY: (*_ON_GPU, "args.size_bytes"),
    Category.MEMSET: (*_ON_GPU, "args.size_bytes"),
    Category.SYNC: (*_ON_GPU, "args.record_stream", "args.record_correlation"),
    Category.CALL: ("pid", "tid", "args.correlation"),
    Category.OPERATOR: ("pid", "tid", "args.operator_id"),
    **dict.fromkeys((Category.ANNOTATION, Category.PYTHON), ("pid", "tid")),
    Category.OVERHEAD: (),
    Category.MEMORY: (
        "pid",
        "tid",
        *(f"args.{name}" for name in ("memory_device", "address", "change_bytes", "allocated_bytes", "reserved_bytes")),
    ),
}
# Kineto leaves a Windows path's backslashes as they are, and JSON takes some of them for escapes.
_ESCAPES = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
OUT_OF_MEMORY = "[OutOfMemory]"
_MEMORY_EVENTS = ("[memory]", OUT_OF_MEMORY)
_MESSAGE_OPERATOR = "record_param_comms"
_CUDA_DEVICE_TYPE = 1
_HOST_TO_HOST = 9  # the one kind of copy that the exporter leaves as CUPTI's number
_ARGUMENTS = ("shapes", "types", "scalars")
_MAX_DIMENSIONS = {"grid": (2**31, 2**16, 2**16), "block": (2**11, 2**11, 2**7)}  # one more than CUDA allows


def _groups(events: Sequence[Event], elements: pl.Series) -> pl.DataFrame:
    """The group columns of `messages`, for the few kernels that record a message."""
    rows = elements.is_not_null().arg_true()
    sent = [events[row] for row in rows]
    ranks = pl.Series(
        [None if own.args.group_ranks is None else str(own.args.group_ranks) for own in sent], dtype=pl.String
    )
    axes = (first_fit(AXIS_OF_GROUP, str(own.args.group_description)) for own in sent)
    known = {
        "group": ranks.hash().set(ranks.is_null(), None),
        "group_size": _integers(sent, "args.group_size"),
        "group_axis": pl.Series([axis and AXES.index(axis) for axis in axes], dtype=pl.UInt8),
    }
    return pl.DataFrame({name: values.clear(len(events)).scatter(rows, values) for name, values in known.items()})


def _values(events: Sequence[Event], path: str) -> list[Any]:
    return list(map(attrgetter(path), events))


def _series(events: Sequence[Event], path: str, dtype: type[pl.DataType]) -> pl.Series:
    """Null where a value is missing, or is not of that type."""
    return pl.Series(path.removeprefix("args."), _values(events, path), dtype, strict=False)


def _id_in(text: str) -> int:
    """The id of a process or thread with a label, as in `[TP00] 5100`. One with no number gets one that none has."""
    numbers = re.findall(r"\b\d{1,18}\b", text)
    return int(numbers[-1]) if numbers else 2**32 + zlib.crc32(text.encode(errors="replace"))


def _integers(events: Sequence[Event], path: str) -> pl.Series:
    series = _series(events, path, pl.Int64)
    if path == "args.device" and series.has_nulls():
        return series.fill_null(_series(events, "args.in_device", pl.Int64))
    if path in ("pid", "tid") and series.has_nulls():
        values = _values(events, path)
        ids = {text: _id_in(text) for text in set(values) if isinstance(text, str)}
        return series.fill_null(pl.Series(list(map(ids.get, values)), dtype=pl.Int64))
    return series


def _copy_name(event: Event) -> str | None:
    """A copy's name in Kineto's own form, also where the exporter gives the direction as an argument."""
    args = event.args
    if args.copy_kind is None:
        return event.name
    direction = "HtoH" if args.copy_kind == _HOST_TO_HOST else args.copy_kind
    return f"Memcpy {direction} ({str(args.source_kind).title()} -> {str(args.target_kind).title()})"


def _python_call(event: Event) -> Event | None:
    """The line that called an operator, as the event that later versions write. A step's is only where it began."""
    if not isinstance(stack := event.args.call_stack, str) or str(event.name).startswith("ProfilerStep"):
        return None
    return structs.replace(event, name=telling_line(stack))


def _packed(events: Sequence[Event], name: str, factors: tuple[int, ...]) -> pl.Series:
    """A launch's grid or block, or 0 if it cannot be one. Few are distinct."""
    values, limits = _values(events, f"args.{name}"), _MAX_DIMENSIONS[name]

    def pack(sizes: Dimensions) -> int:
        fits = isinstance(sizes, tuple) and all(0 < n < top for n, top in zip(sizes, limits, strict=True))
        return sum(map(mul, sizes, factors)) if fits and sizes else 0

    packed = {sizes: pack(sizes) for sizes in set(values)}
    return pl.Series(name, list(map(packed.get, values)), pl.Int64)


class EventColumns:
    """Call `add` for each block of events, and then `frames`."""

    def __init__(self) -> None:
        self.categories: set[str] = set()
        """All that were seen, those that are not kept too."""
        self.cuda_processes: set[str] = set()
        """The pid of each process that calls CUDA, as it is written."""
        self.dropped_rows: Counter[str] = Counter()
        self.thread_names: dict[int, str] = {}
        """The name of each tid."""
        self._names = pl.Categorical(pl.Categories.random())
        self._python_names: set[str] = set()
        self._writers = {category: FrameWriter() for category in Category}
        for category, writer in self._writers.items():
            writer.append(self._frame(category, []))
        self._arguments = [self._with_arguments([], self._frame(Category.OPERATOR, []))]

    @staticmethod
    def _with_arguments(events: Sequence[Event], frame: pl.DataFrame) -> pl.DataFrame:
        """`signature`, then the name and the arguments (as JSON) that it is a hash of."""
        texts = (pl.Series(key, list(map(bytes, _values(events, f"args.{key}"))), pl.Binary) for key in _ARGUMENTS)
        given = pl.DataFrame([frame["name"].cast(pl.String), *texts])
        return given.select(pl.struct(pl.all()).hash().alias("signature") | 1, pl.all())

    def _frame(self, category: Category, events: Sequence[Event]) -> pl.DataFrame:
        times = (_series(events, path, pl.Float64) for path in ("start_us", "duration_us"))
        written = list(map(_copy_name, events)) if category == Category.COPY else _values(events, "name")
        names = pl.Series("name", written, pl.String, strict=False).fill_null(UNNAMED).cast(self._names)
        frame = pl.DataFrame([*times, names, *(_integers(events, path) for path in _INTEGERS[category])])
        if category == Category.KERNEL:
            frame = frame.with_columns(_packed(events, "grid", GRID_FACTORS), _packed(events, "block", BLOCK_FACTORS))
        if category in (Category.KERNEL, Category.MESSAGE):
            dtype = _series(events, "args.dtype", pl.String).cast(self._names)
            return frame.with_columns(dtype, *_groups(events, frame["elements_in"]))
        if category in (Category.OPERATOR, Category.ANNOTATION):
            arguments = self._with_arguments(events, frame)
            if events:
                self._arguments.append(arguments.unique("signature"))
            return frame.with_columns(arguments["signature"])
        return frame

    def add(self, events: list[Event]) -> None:
        by_category: defaultdict[str, list[Event]] = defaultdict(list)
        for event in events:
            if event.phase == "X":
                by_category[event.category].append(event)
                if event.name == _MESSAGE_OPERATOR:
                    by_category[Category.MESSAGE].append(event)
                if event.args.call_stack and (call := _python_call(event)):
                    by_category[Category.PYTHON].append(call)
            elif event.name in _MEMORY_EVENTS and event.args.device_type == _CUDA_DEVICE_TYPE:
                event.duration_us = 0
                by_category[Category.MEMORY].append(event)
            elif event.name == "thread_name" and isinstance(event.tid, int) and isinstance(event.args.name, str):
                self.thread_names[event.tid] = event.args.name
        self.categories |= by_category.keys()
        for name in by_category.keys() & _CATEGORIES.keys():
            category = _CATEGORIES[name]
            frame = self._frame(category, by_category[name])
            if category == Category.CALL:
                self.cuda_processes |= {str(pid) for pid in set(_values(by_category[name], "pid")) - {None}}
            placed = [pl.col(key).is_not_null() for key in ("pid", "tid") if key in frame.columns]
            placed += [pl.col("device").is_between(0, np.iinfo(np.int16).max)] if "device" in frame.columns else []
            kept = frame.filter(
                pl.col("start_us").is_between(0, MAX_TIME_NS / US, "right"),  # CUPTI gives 0 for a time that it lost
                pl.col("duration_us").is_between(0, MAX_EVENT_NS / US),
                *placed,
            )
            self.dropped_rows[f"the {category} events"] += frame.height - kept.height
            self._writers[category].append(kept)
            self._python_names.update(kept["name"].unique() if category == Category.PYTHON else ())

    def arguments(self) -> pl.DataFrame:
        """signature, name, and as JSON the shapes, types and scalars."""
        return pl.concat(self._arguments).unique("signature").with_columns(public_text(pl.col("name")))

    def is_from_windows(self) -> bool:
        """The trace does not name its system. MSVC has its own name for a type, and Python frames have paths."""
        python_names = pl.Series(list(self._python_names), dtype=pl.String)
        has_path = python_names.str.contains(r"^([A-Za-z]:[/\\]|\w+\\).*\.py\(\d+\): ").any()
        return has_path or any(part["types"].bin.contains(b"__int64").any() for part in self._arguments)

    def frames(self) -> tuple[dict[Category, pl.DataFrame], float]:
        """The frames, in nanoseconds from the first event and with `name` an Enum; and that event's own time."""
        frames = {category: self._writers.pop(category).frame() for category in Category}
        origin_us = min((float(f["start_us"].to_numpy().min()) for f in frames.values() if f.height), default=0)
        # The difference of two such floats is exact, and their product with 1,000 would not be.
        start_ns = ((pl.col("start_us") - origin_us) * US).round().cast(pl.Int64)
        times = {"start_ns": start_ns, "end_ns": start_ns + (pl.col("duration_us") * US).round().cast(pl.Int64)}
        for category, frame in frames.items():
            named = frame.with_columns(_public(frame["name"], category))
            frames[category] = with_columns(named, **times).drop("start_us", "duration_us")
        return frames, origin_us


def _public(names: pl.Series, category: Category) -> pl.Series:
    distinct = names.unique()
    written = distinct.cast(pl.String)
    if category == Category.PYTHON:
        written = pl.Series("name", [name.translate(_ESCAPES) for name in written], pl.String)
    shown = written.to_frame().select(public_text(pl.col("name"))).to_series()
    place = np.zeros(int(distinct.to_physical().to_numpy().max(initial=0)) + 1, np.uint32)
    place[distinct.to_physical().to_numpy()] = np.arange(len(distinct))
    return shown.cast(pl.Enum(shown.unique().sort())).gather(place[names.to_physical().to_numpy()])
