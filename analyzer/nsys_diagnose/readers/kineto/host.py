"""The events of host threads: CUDA calls, annotations, operators, modules and the profiler's overhead."""

import polars as pl

from nsys_diagnose.core.arrays import categories
from nsys_diagnose.core.frames import concat_events, renamed
from nsys_diagnose.model.schemas import SCHEMAS
from nsys_diagnose.model.trace import SPARE_TIDS, THREADS_PER_PID, InterpreterState
from nsys_diagnose.readers.events import (
    classified_calls,
    classified_overhead,
    in_state,
    in_time_order,
    plain_call_name,
    public_text,
)
from nsys_diagnose.readers.kineto.columns import Category
from nsys_diagnose.readers.kineto.device import collective_sizes, correlation
from nsys_diagnose.readers.kineto.operators import input_bytes, parse_signature
from nsys_diagnose.readers.labels import range_labels

_EVENT = ("start_ns", "end_ns", "thread", "name")
_LIBRARY_ANNOTATION = r"^(nccl|gloo|ucc|mpi):"
_MODULE = r"^nn\.Module: "
_COLLECTION = r"^Python GC$"


def _named(events: pl.DataFrame, pattern: str) -> pl.Series:
    """Whether each event's name matches, tried once for each distinct name."""
    names = pl.Series(categories(events["name"]), dtype=pl.String)
    return names.str.contains(pattern).gather(events["name"].to_physical())


def with_threads(frames: dict[Category, pl.DataFrame], pid: int) -> dict[Category, pl.DataFrame]:
    """The frames with `thread`. One that PyTorch did not start has part of an address for an id, and gets a spare."""
    tid = pl.col("tid")
    tids = pl.concat(frame.select(tid.unique()) for frame in frames.values() if "tid" in frame.columns)
    odd = tids.filter(~tid.is_between(0, THREADS_PER_PID - SPARE_TIDS - 1))["tid"].unique().sort().to_list()
    spare = tid.replace(odd, [THREADS_PER_PID - 1 - number for number in range(len(odd))]) if odd else tid
    return {
        category: frame.with_columns(thread=pid * THREADS_PER_PID + spare).drop("pid", "tid")
        if "tid" in frame.columns
        else frame
        for category, frame in frames.items()
    }


def read_calls(calls: pl.DataFrame) -> pl.DataFrame:
    return classified_calls(calls.with_columns(correlation(), failed=False), renamed(calls["name"], plain_call_name))


def read_ranges(frames: dict[Category, pl.DataFrame]) -> pl.DataFrame:
    """Modules count as the program's own ranges, like its annotations. Operators and collectives are PyTorch's."""
    annotations, operators, python = (frames[key] for key in (Category.ANNOTATION, Category.OPERATOR, Category.PYTHON))
    parts = [
        annotations.select(*_EVENT, library=_named(annotations, _LIBRARY_ANNOTATION)),
        operators.select(*_EVENT, library=True),
        python.filter(_named(python, _MODULE)).select(*_EVENT, library=False),
    ]
    ranges = in_time_order(concat_events(parts), "thread", "library", "name")
    names, codes = pl.Series(categories(ranges["name"]), dtype=pl.String), ranges["name"].to_physical()
    return ranges.with_columns(label=range_labels(ranges, codes, names))


def read_collections(python: pl.DataFrame) -> pl.DataFrame:
    """The frame `interpreter`. `record_python_gc_info` puts each garbage collection among the Python calls."""
    return in_state(python.filter(_named(python, _COLLECTION)).sort("start_ns", "thread"), InterpreterState.COLLECTS)


def read_overhead(records: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """The records have no thread. One that holds a thread up begins inside a CUDA call of it: the latest before.

    Libraries also load kernels in driver calls that are not traced. Such a record goes with the call that follows it.
    """
    records = classified_overhead(records).sort("start_ns")
    around = records.join_asof(calls.select("start_ns", "thread", until_ns="end_ns"), on="start_ns").join_asof(
        calls.select("start_ns", next_thread="thread"), on="start_ns", strategy="forward"
    )
    thread = pl.when(pl.col("start_ns") <= pl.col("until_ns")).then("thread").when("setup").then("next_thread")
    return around.with_columns(thread=thread).drop_nulls("thread").select(*_EVENT, "setup")


def read_messages(frames: dict[Category, pl.DataFrame], calls: pl.DataFrame, arguments: pl.DataFrame) -> pl.DataFrame:
    """Sizes come from the kernels' arguments, or else their operators' or, in old versions, their ranges' shapes."""
    messages = calls.join(collective_sizes(frames[Category.KERNEL], correlation()), on="correlation")
    if messages.is_empty():
        messages = collective_sizes(frames[Category.MESSAGE], "start_ns", "end_ns", "thread")
    if messages.is_empty():
        # A scatter's input is every rank's part together, and the range does not say how many there are.
        name = pl.col("name")
        sent = arguments.filter(name.str.starts_with("nccl:"), ~name.str.contains("scatter"))
        sizes = [input_bytes(parse_signature(*row)) for row in sent.drop("signature").iter_rows()]
        sent = sent.select("signature").with_columns(size_bytes=pl.Series(sizes, dtype=pl.Int64)).drop_nulls()
        messages = frames[Category.ANNOTATION].join(sent, on="signature")
        messages = messages.with_columns(group=None, group_size=None, group_axis=None).cast(
            pl.Schema(SCHEMAS["messages"])
        )
    return in_time_order(messages.select(*SCHEMAS["messages"]), "thread", "size_bytes")


def read_thread_names(names: dict[int, str], pid: int) -> pl.DataFrame:
    """A name is written as "thread 4211 (pt_autograd_0)". A GPU's streams are listed among them, in another form."""
    rows = [(pid * THREADS_PER_PID + tid, name) for tid, name in names.items() if 0 <= tid < THREADS_PER_PID]
    frame = pl.DataFrame(rows, SCHEMAS["thread_names"], orient="row")
    return frame.with_columns(public_text(pl.col("name").str.extract(r"^thread \d+ \((.+)\)$"))).drop_nulls()
