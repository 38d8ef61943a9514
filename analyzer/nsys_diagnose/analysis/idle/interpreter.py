"""When Python itself held up a thread: another thread had the GIL, or the collector ran."""

from collections import Counter
from collections.abc import Collection

import polars as pl

from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.model import catalogue
from nsys_diagnose.model.trace import THREADS_PER_PID, HostEvents, InterpreterState


def _in_process(events: pl.DataFrame, thread: int) -> pl.DataFrame:
    return events.filter(pl.col("thread") // THREADS_PER_PID == thread // THREADS_PER_PID)


def _held_by_rivals(host: HostEvents, group: Collection[int]) -> pl.DataFrame:
    held = _in_process(host.interpreter.filter(state=int(InterpreterState.HOLDS_GIL)), min(group))
    return held.filter(~pl.col("thread").is_in(group))


def gil_waits(host: HostEvents, thread: int, group: Collection[int]) -> Spans:
    """Taking a free GIL is recorded as a wait too, and the threads of one stream `group` take turns by design."""
    waits = Spans.cover(host.interpreter.filter(thread=thread, state=int(InterpreterState.WAITS_FOR_GIL)))
    return waits & Spans.cover(_held_by_rivals(host, group)) if len(waits) else waits


def gil_holders(host: HostEvents, group: Collection[int], waits: Spans) -> dict[int, Spans]:
    """The parts of `waits` in which each other thread held the GIL, the longest first."""
    by_thread = _held_by_rivals(host, group).partition_by("thread")
    held = {frame["thread"][0]: waits & Spans.cover(frame) for frame in by_thread}
    times_ns = +Counter({thread: spans.total_ns for thread, spans in held.items()})
    return {thread: held[thread] for thread, _ in times_ns.most_common()}


def collections(host: HostEvents) -> pl.DataFrame:
    """start_ns, end_ns and thread, from CPU samples and from the program's own ranges."""
    sampled = host.interpreter.filter(state=int(InterpreterState.COLLECTS))
    named = catalogue.named(host.ranges, "label", catalogue.GARBAGE_COLLECTION_RANGE)
    return pl.concat(frame.select("start_ns", "end_ns", "thread") for frame in (sampled, named))


def collection_pauses(all_collections: pl.DataFrame, thread: int, silence: Spans) -> Spans:
    """The collector holds the GIL, so it stops `thread` whichever thread runs it."""
    return Spans.cover(_in_process(all_collections, thread)) & silence
