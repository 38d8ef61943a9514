"""What Python's interpreter did beside running the program: pass the GIL around, and collect garbage."""

import polars as pl

from nsys_diagnose.core.arrays import categories
from nsys_diagnose.model.trace import InterpreterState, Stacks
from nsys_diagnose.readers.nsys.export import Export

_GIL_RANGES = {"Waiting for GIL": InterpreterState.WAITS_FOR_GIL, "Holding GIL": InterpreterState.HOLDS_GIL}
# CPython's collector, from 3.6 to 3.14.
_COLLECTOR = r"^(gc_collect(_\w+)?|_?PyGC_Collect\w*|_Py_RunGC|collect_(with_callback|generations))(\.|$)"
MIN_COLLECTION_SAMPLES = 2  # a single sample says nothing of how long the collection took
MAX_SAMPLE_GAP = 3  # in sampling periods; further apart, the thread did something else in between


def _with_state(spans: pl.DataFrame, state: InterpreterState) -> pl.DataFrame:
    return spans.select("start_ns", "end_ns", "thread", state=pl.lit(int(state), pl.UInt8))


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
    return [_with_state(spans.filter(pl.col("len") >= MIN_COLLECTION_SAMPLES), InterpreterState.COLLECTS)]


def read_interpreter(export: Export, ranges: pl.DataFrame, stacks: Stacks) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The interpreter's states, and `ranges` without the GIL's, which are no part of the program."""
    states = [_with_state(ranges.clear(), InterpreterState.COLLECTS), *_collections(export, stacks)]
    for name, state in _GIL_RANGES.items():
        if name in categories(ranges["label"]):
            states.append(_with_state(ranges.filter(label=name), state))
            ranges = ranges.filter(pl.col("label") != name)
    return pl.concat(states).sort("start_ns", "thread", "state"), ranges
