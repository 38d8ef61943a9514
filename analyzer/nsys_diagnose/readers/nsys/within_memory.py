"""Read as much of an export as is wanted and the memory allows: all of it, a chosen window, or a sample."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from nsys_diagnose.core.intervals import FOREVER_NS, Span, Spans
from nsys_diagnose.core.units import MS, SECOND
from nsys_diagnose.model.errors import InputError, OptionError
from nsys_diagnose.model.stretches import SamplePlan
from nsys_diagnose.model.trace import Trace
from nsys_diagnose.readers.memory import Allowance
from nsys_diagnose.readers.nsys.budget import WORK, Budget
from nsys_diagnose.readers.nsys.export import Export
from nsys_diagnose.readers.nsys.partial import PartialTables, TooManyRows
from nsys_diagnose.readers.nsys.sampling.choice import choose_sample
from nsys_diagnose.readers.nsys.sampling.survey import Surveyed, survey_work
from nsys_diagnose.readers.nsys.trace import read_trace
from nsys_diagnose.readers.tables import Tables

MAX_EVENTS = 10**9  # going through more takes a quarter of an hour, so the user should choose a part
PARTIAL_FROM_EVENTS = 5_000_000  # a smaller trace is read whole, so that the report also shows what lies around
MARGIN_NS = 5 * SECOND  # on each side of a window, for launches made before it and gaps that reach across
TIGHT_MARGIN_NS = 100 * MS  # where the window fits only without that; a full queue rarely holds more
SHRINKAGES = (1, 1 / 2, 1 / 8)  # of a sample, tried in turn where the host's events crowd into its stretches


def _no_work(tables: Tables, budget: Budget) -> OptionError:
    return OptionError(f"the window holds no GPU time in {tables.path}; choose another{budget.work_span()}")


def _read_part(part: PartialTables) -> Trace:
    """Raises `TooManyRows`."""
    trace = read_trace(part)
    part.stop_counting()
    return trace


def _read_window(tables: Tables, asked: Span, margin_ns: int, budget: Budget, allowance: Allowance) -> Trace:
    """Raises `TooManyRows`."""
    read = Spans.of([asked.start_ns - margin_ns], [asked.end_ns + margin_ns])
    part = PartialTables(tables, read, read, {}, budget)
    trace = _read_part(part)
    if budget.op_count and trace.device.ops.is_empty():
        raise _no_work(tables, budget)
    allowance.left_bytes -= part.held_bytes
    return replace(trace, capture=replace(trace.capture, partial=True, duration_ns=None))


def _read_sample(tables: Tables, surveyed: Surveyed, whole: bool, budget: Budget) -> tuple[Trace, SamplePlan]:
    share = budget.sample_share(surveyed.op_count)
    for shrinkage in SHRINKAGES:
        margin_ns = MARGIN_NS * shrinkage if whole else None
        if plan := choose_sample(surveyed.survey, surveyed.profile, share * shrinkage, margin_ns):
            with suppress(TooManyRows):
                trace = _read_part(PartialTables(tables, plan.on_host, plan.on_gpu, surveyed.bounds, budget))
                dropped = {table: count for table, count in trace.capture.dropped_rows.items() if table not in WORK}
                duration_ns = trace.capture.duration_ns if whole else None
                capture = replace(trace.capture, dropped_rows=dropped | surveyed.dropped_rows, duration_ns=duration_ns)
                return replace(trace, capture=capture), plan
    raise budget.refusal() from MemoryError()


def read_export(
    tables: Tables, asked: Span | None, allowance: Allowance, alone: bool, progress: Callable[[str], object]
) -> tuple[Trace, SamplePlan | None]:
    """With a plan, the trace holds only its stretches, each still at its own time.

    Only a trace that is `alone` is sampled: ranks would need stretches that match, on clocks that are not yet aligned.
    """
    budget = Budget(tables, allowance)
    fits = budget.rows_bytes <= budget.room_bytes
    if asked and (budget.event_count >= PARTIAL_FROM_EVENTS or not fits):
        with suppress(TooManyRows):
            return _read_window(tables, asked, MARGIN_NS, budget, allowance), None
    elif budget.event_count > MAX_EVENTS:
        raise InputError(
            f"{tables.path} has {budget.event_count:,} events, over the limit of {MAX_EVENTS:,}; "
            f"choose a part with --window START:END{budget.work_span()}"
        )
    elif fits:
        allowance.left_bytes -= budget.rows_bytes
        return read_trace(tables), None
    if not alone:
        raise budget.refusal("a trace is sampled only when it is given alone") from MemoryError()
    if not budget.op_count or not budget.sample_share(budget.op_count):
        raise budget.refusal() from MemoryError()

    progress("Totalling a trace that does not fit in memory")
    surveyed = survey_work(Export(tables), budget, asked or Span(-FOREVER_NS, FOREVER_NS))
    if surveyed is None:
        if asked:
            raise _no_work(tables, budget)
        raise budget.refusal("none of its GPU records can be used") from MemoryError()
    if asked and budget.sample_share(surveyed.op_count) >= 1:
        with suppress(TooManyRows):
            return _read_window(tables, asked, TIGHT_MARGIN_NS, budget, allowance), None
    progress("Reading a sample of it")
    return _read_sample(tables, surveyed, asked is None, budget)
