"""Read as much of an export as the memory allows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from nsys_diagnose.core.intervals import FOREVER_NS, Span
from nsys_diagnose.model.errors import InputError, OptionError
from nsys_diagnose.model.stretches import SamplePlan
from nsys_diagnose.model.trace import Trace
from nsys_diagnose.readers.memory import Allowance
from nsys_diagnose.readers.nsys.budget import MARGIN_NS, WORK, TimeRange, plan_reading
from nsys_diagnose.readers.nsys.export import Export
from nsys_diagnose.readers.nsys.sampling.choice import choose_sample
from nsys_diagnose.readers.nsys.sampling.survey import survey_work
from nsys_diagnose.readers.nsys.sampling.tables import SampledTables, SampleTooLarge
from nsys_diagnose.readers.nsys.trace import read_trace
from nsys_diagnose.readers.tables import Tables

SHRINKAGES = (1, 1 / 2, 1 / 8)  # of the sample, tried in turn where the host's events crowd into its stretches


def _span(asked: TimeRange) -> Span:
    start_ns = -FOREVER_NS if asked.start_ns is None else asked.start_ns
    end_ns = FOREVER_NS if asked.end_ns is None else asked.end_ns
    return Span(start_ns, end_ns) & Span(-FOREVER_NS, FOREVER_NS)


def read_export(
    tables: Tables, asked: TimeRange | None, allowance: Allowance, alone: bool, progress: Callable[[str], object]
) -> tuple[Trace, SamplePlan | None]:
    """With a plan, the trace holds only its stretches, each still at its own time."""
    reading = plan_reading(tables, asked, allowance, alone)
    if reading.share is None:
        return read_trace(tables, reading.time_range), None
    progress("Totalling a trace that does not fit in memory")
    surveyed = survey_work(Export(tables, None), reading, _span(asked or TimeRange(None, None)))
    if surveyed is None and asked:
        raise OptionError(f"no GPU work starts in the window in {tables.path}; choose another")
    if surveyed is None:
        raise InputError(reading.refusal) from MemoryError()
    progress("Reading a sample of it")
    for shrinkage in SHRINKAGES:
        plan = choose_sample(
            surveyed.survey, surveyed.profile, reading.share * shrinkage, None if asked else MARGIN_NS * shrinkage
        )
        if plan is None:
            break
        with suppress(SampleTooLarge):
            trace = read_trace(SampledTables(tables, plan.read, surveyed.bounds, reading))
            dropped = {table: count for table, count in trace.capture.dropped_rows.items() if table not in WORK}
            duration_ns = None if asked else trace.capture.duration_ns
            capture = replace(trace.capture, dropped_rows=dropped | surveyed.dropped_rows, duration_ns=duration_ns)
            return replace(trace, capture=capture), plan
    raise InputError(reading.refusal) from MemoryError()
