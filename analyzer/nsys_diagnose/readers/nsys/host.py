"""What host threads did: calls to CUDA and the OS, the profiler's overhead, and the states of Python."""

import re

import polars as pl

from nsys_diagnose.core.arrays import categories
from nsys_diagnose.model.trace import InterpreterState, Stacks
from nsys_diagnose.readers import events
from nsys_diagnose.readers.nsys.export import CALLS, OVERHEAD_TABLES, THREAD, TIMES, Export, unpack_ids
from nsys_diagnose.readers.tables import Columns

_NAMED: Columns = {**THREAD, "name": ("nameId", pl.Int32)}

_GIL_RANGES = {"Waiting for GIL": InterpreterState.WAITS_FOR_GIL, "Holding GIL": InterpreterState.HOLDS_GIL}
# CPython's collector, from 3.6 to 3.14.
_COLLECTOR = r"^(gc_collect(_\w+)?|_?PyGC_Collect\w*|_Py_RunGC|collect_(with_callback|generations))(\.|$)"
MIN_COLLECTION_SAMPLES = 2  # a single sample says nothing of how long the collection took
MAX_SAMPLE_GAP = 3  # in sampling periods; further apart, the thread did something else in between


def read_calls(export: Export) -> pl.DataFrame:
    columns: Columns = {**_NAMED, "correlation": ("correlationId", pl.UInt32), "failed": ("returnValue", pl.Int64)}

    def shape(chunk: pl.DataFrame) -> pl.DataFrame:
        return chunk.with_columns(pl.col("failed").fill_null(0) != 0, pl.col("correlation").fill_null(0))

    calls = export.events([CALLS], columns, "thread", shape)
    return events.classified_calls(calls, export.names(calls["name"], "a CUDA call", events.plain_call_name))


def _named_events(export: Export, of: str, tables: tuple[str, ...]) -> pl.DataFrame:
    rows = export.events(tables, _NAMED, "thread")
    return events.in_time_order(rows.with_columns(export.names(rows["name"], of)), "thread", "name")


def read_os_calls(export: Export) -> pl.DataFrame:
    calls = _named_events(export, "an OS call", ("OSRT_API",))
    return calls.with_columns(events.kinds_of(calls["name"], events.os_kind))


def read_overhead(export: Export) -> pl.DataFrame:
    return events.classified_overhead(_named_events(export, "an overhead record", OVERHEAD_TABLES))


def read_thread_names(export: Export, own_names: pl.DataFrame) -> pl.DataFrame:
    """The system's names, which cover every process on the machine, then those that the program gave through NVTX."""
    rows = export.file.read("ThreadNames", {**THREAD, "id": ("nameId", pl.Int64)}, unpack_ids).drop_nulls()
    named = rows.join(export.texts(rows["id"]), on="id", maintain_order="left").select("thread", name="text")
    return pl.concat([named, own_names.drop_nulls()])


def read_messages(export: Export, any_collective: bool) -> pl.DataFrame:
    """The sizes that NCCL attaches to its ranges, which only an export made with --include-json=true has."""
    wanted = any_collective and "jsonText" in export.file.columns("NVTX_EVENTS")
    columns: Columns = {**TIMES, **THREAD, "json": ("jsonText", pl.String)}

    def shape(chunk: pl.DataFrame) -> pl.DataFrame:
        def number(key: str, dtype: type[pl.DataType] = pl.Int64) -> pl.Expr:
            return pl.col("json").str.extract(rf'"{re.escape(key)}":\s*(\d+)').cast(dtype, strict=False)

        sized = unpack_ids(chunk).with_columns(
            size_bytes=number("Message size [bytes]"),
            group=number("NCCL communicator ID", pl.UInt64),
            group_size=number("No. of ranks"),
        )
        sized = sized.drop("json").with_columns(events.usable_size())
        return sized.filter(pl.col("size_bytes").is_not_null() | pl.col("group_size").is_not_null())

    rows = export.file.read("NVTX_EVENTS" if wanted else "", columns, shape, '"jsonText" IS NOT NULL')
    # Only a communicator's creation says how many ranks it has.
    size = pl.when(pl.col("group").is_not_null()).then(pl.col("group_size").max().over("group"))
    rows = rows.with_columns(group_size=size, group_axis=pl.lit(None, pl.UInt8)).drop_nulls(
        [*TIMES, "thread", "size_bytes"]
    )
    return events.in_time_order(rows.filter(events.usable_times()), "thread", "size_bytes")


def _collections(export: Export, stacks: Stacks) -> list[pl.DataFrame]:
    """Runs of CPU samples under the collector. Each sample stands for half a period on either side."""
    table = "SAMPLING_CALLCHAINS"
    if not {"id", "symbol"} <= export.file.columns(table) or not (symbols := export.ids_matching(_COLLECTOR)):
        return []
    chains = export.file.lookup(table, {"stack": ("id", pl.Int64)}, "symbol", symbols)
    time_ns, period_ns, collects = pl.col("start_ns"), pl.col("period_ns"), pl.col("collects")
    samples = stacks.cpu_samples().sort("thread", "start_ns")
    samples = samples.with_columns(
        collects=pl.col("stack").is_in(chains["stack"].implode()),
        period_ns=time_ns.diff().median().over("thread").cast(pl.Int64),
    )
    goes_on = collects.shift() & (pl.col("thread").diff() == 0) & (time_ns.diff() <= MAX_SAMPLE_GAP * period_ns)
    runs = samples.with_columns(run=(~goes_on.fill_null(False)).cum_sum()).filter(collects).group_by("run")
    spans = runs.agg(
        pl.len(),
        pl.col("thread").first(),
        start_ns=(time_ns - period_ns // 2).min(),
        end_ns=(time_ns + period_ns // 2).max(),
    )
    return [events.in_state(spans.filter(pl.col("len") >= MIN_COLLECTION_SAMPLES), InterpreterState.COLLECTS)]


def read_interpreter(export: Export, ranges: pl.DataFrame, stacks: Stacks) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The interpreter's states, and `ranges` without the GIL's, which are no part of the program."""
    states = [events.in_state(ranges.clear(), InterpreterState.COLLECTS), *_collections(export, stacks)]
    for name, state in _GIL_RANGES.items():
        if name in categories(ranges["label"]):
            states.append(events.in_state(ranges.filter(label=name), state))
            ranges = ranges.filter(pl.col("label") != name)
    return pl.concat(states).sort("start_ns", "thread", "state"), ranges
