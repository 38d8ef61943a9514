"""Name the code that ran while the GPU sat idle."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nsys_diagnose.catalogue.kernel_names import method_name
from nsys_diagnose.catalogue.meanings import (
    LIBRARY_BINARY,
    PLUMBING_FUNCTION,
    SHIM_FUNCTION,
    SYSTEM_BINARY,
)
from nsys_diagnose.core.arrays import Flags, column, columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.mappings import grouped, largest
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.launches import NO_THREAD
from nsys_diagnose.findings import names
from nsys_diagnose.model.result import HotFrame
from nsys_diagnose.model.trace import THREADS_PER_PID, Frame, Profiler, Stack

SAMPLED_STACKS = 400  # gives each share to within about 5 points
MIN_STACKS = 5  # fewer samples are anecdote
FEW_STACKS = 100  # with fewer, a share can be 10 points off, so the report gives their number
MIN_ACTED_STACKS = 20  # an action rests on their share, so it takes more
MIN_RUNNING_SHARE = 0.5
MIN_THINNED_SHARE = 0.6  # of the samples; by default, three in four have no backtrace
SHOWN_FRAMES = 5
MIN_FRAME_SHARE = 0.03  # less is within the sampling error


def _telling_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code or, failing that, the innermost one that names an operation."""
    if stack and stack[0].library is not None:
        return next(
            (frame for frame in stack if not frame.library and not SHIM_FUNCTION.match(frame.function)), stack[0]
        )
    named = [
        Frame(method_name(frame.function), frame.place, None) for frame in stack if not SYSTEM_BINARY.match(frame.place)
    ]
    named = [frame for frame in named if not PLUMBING_FUNCTION.match(frame.function)]
    return next((frame for frame in named if not LIBRARY_BINARY.match(frame.place)), named[0] if named else None)


def lack_backtraces(stacks: list[Stack]) -> list[bool]:
    """nsys takes one for only some of its CPU samples. The others give the innermost frame, and hide its callers.

    Where fewer have one frame, those are of code that cannot be unwound, such as a JIT compiler's, and they count.
    """
    alone = [len(stack) == 1 and stack[0].library is None for stack in stacks]
    is_thinned = MIN_THINNED_SHARE * sum(map(bool, stacks)) <= sum(alone) < sum(map(bool, stacks))
    return [is_thinned and own for own in alone]


def _hottest(stacks: list[Stack], source: str) -> tuple[HotFrame, ...]:
    stacks = [stack for stack, lacks in zip(stacks, lack_backtraces(stacks), strict=True) if stack and not lacks]
    counts = Counter(frame[:2] for stack in stacks if (frame := _telling_frame(stack)))
    return tuple(
        HotFrame(
            function=names.function(function),
            place=names.file(place),
            share=round(count / len(stacks), 3),
            source=source,
        )
        for (function, place), count in largest(counts, SHOWN_FRAMES)
        if count >= MIN_FRAME_SHARE * len(stacks)
    )


def _by_thread(host_time: Iterable[tuple[int, Spans]]) -> KeyedSpans:
    return KeyedSpans.of({thread: Spans.merge(own) for thread, own in grouped(host_time).items()})


def _running_share(samples: pl.DataFrame, inside: Flags, wanted: KeyedSpans) -> float:
    """A thread is sampled only while it runs, and old PyTorch profilers have stacks only inside operators."""
    period_ns = samples.select(pl.col("start_ns").diff().over("thread").median()).item() or 0
    return float(inside.sum() * period_ns / max((wanted.end_ns - wanted.start_ns).sum(), 1)) if period_ns else 1


def _spread(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.gather_every(max(-(-frame.height // SAMPLED_STACKS), 1))


@dataclass(frozen=True)
class HotFrames:
    """Finds the code that a trace's stack samples and call chains point to."""

    _timeline: Timeline
    _profiler: Profiler

    def during(self, host_time: Iterable[tuple[int, Spans]], helpers: bool = False) -> tuple[HotFrame, ...]:
        """The hottest frames of each thread during its spans or, with `helpers`, of the threads that launch nothing."""
        timeline, stacks = self._timeline, self._timeline.host.stacks
        if timeline.python_samples.is_empty() and timeline.cpu_samples.is_empty():
            return ()
        wanted = _by_thread((NO_THREAD if helpers else thread, spans) for thread, spans in host_time)
        launchers = list(timeline.threads.group_leaders)
        python = "samples" if self._profiler == Profiler.NSYS else "stacks"  # the PyTorch profiler traces every call
        for samples, fetch, source in (
            (timeline.python_samples, stacks.python_stacks, f"Python {python}"),
            (timeline.cpu_samples, stacks.cpu_stacks, "CPU samples"),
        ):
            owner = column(samples, "thread")
            owner = np.where(np.isin(owner, launchers), owner, NO_THREAD) if helpers else owner
            inside = wanted.contains(owner, column(samples, "start_ns"))
            if inside.sum() < MIN_STACKS:
                continue
            if helpers:
                pids = np.unique(column(samples, "thread")[inside] // THREADS_PER_PID)
                has_workers = not timeline.threads.launching_pids.issuperset(pids.tolist())
                source = f"other threads' {source}" + " (of no worker process)" * (not has_workers)
            elif _running_share(samples, inside, wanted) < MIN_RUNNING_SHARE:
                if self._profiler == Profiler.PYTORCH:
                    continue  # the operators at the edges of a wait say nothing of it
                source += " (which cover under half of this time)"
            found = fetch(_spread(samples.filter(inside))["stack"].to_list())
            if (count := len(found) - sum(lack_backtraces(found))) < FEW_STACKS and self._profiler == Profiler.NSYS:
                source += f" (only {count} stacks examined)" if count < inside.sum() else f" (only {count})"
            if count >= MIN_STACKS and (frames := _hottest(found, source)):
                return frames
        return ()

    def cpu_stacks(self, host_time: Iterable[tuple[int, Spans]]) -> list[Stack]:
        """Of each thread's CPU samples during its spans. Empty if they are too few to act on."""
        samples = self._timeline.cpu_samples
        samples = samples.filter(_by_thread(host_time).contains(*columns(samples, "thread", "start_ns")))
        if samples.height < MIN_ACTED_STACKS:
            return []
        return self._timeline.host.stacks.cpu_stacks(_spread(samples)["stack"].to_list())

    def calling(self, calls: pl.DataFrame) -> tuple[HotFrame, ...]:
        """Where these CUDA calls were made, if the trace has their call chains or sampled the thread inside them."""
        chains = self._timeline.host.stacks.call_stacks(_spread(calls).select("thread", "correlation"))
        by_thread = KeyedSpans.cover(calls)
        source = "Python stacks" if self._profiler == Profiler.PYTORCH else "call sites on record"
        if recorded := _hottest(chains, source):
            return recorded
        sampled = self.during((thread, by_thread[thread]) for thread in by_thread.rows)
        return tuple(
            replace(frame, source=f"{frame.source} inside these calls, each given to the caller") for frame in sampled
        )
