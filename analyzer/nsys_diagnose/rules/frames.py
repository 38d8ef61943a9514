"""Name the code that ran while the GPU sat idle."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import polars as pl

from nsys_diagnose.arrays import column
from nsys_diagnose.kernels.names import function_name
from nsys_diagnose.result import HotFrame
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.trace import Frame, Stack

SAMPLED_STACKS = 400  # gives each share to within about 5 points
MIN_STACKS = 5  # fewer samples are anecdote
SHOWN_FRAMES = 5
MIN_FRAME_SHARE = 0.03  # less is within the sampling error

# Interpreters, the C library, the driver and the profiler: never the answer to "which of my code?".
_SYSTEM = re.compile(
    r"^(python[\d.]*$|libpython|libc[.-]|libm[.-]|ld[.-]|libpthread|libstdc|libgcc|libg?omp|libiomp|libdl|libffi"
    r"|libcuda|libcupti|libnvidia|libToolsInjection|vmlinu|\[|ntdll|kernel(32|base)|nvcuda|ucrtbase|$)",
    re.I,
)
_FRAMEWORK = re.compile(r"^(libtorch|libc10|libtensorflow|_pywrap|xla_|libjax|libcu|libnccl|libmpi|libmkl|_multiarray)")
_PLUMBING = re.compile(r"^(0x|\[|_init$|thread_main|std::|c10::|pybind11::|at::(TensorIter|internal|_ops|parallel))|^$")


def _telling_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code or, failing that, the innermost one that names an operation."""
    if stack and stack[0].library is not None:
        return next((frame for frame in stack if not frame.library), stack[0])
    named = [
        Frame(function_name(frame.function), frame.place, None) for frame in stack if not _SYSTEM.match(frame.place)
    ]
    named = [frame for frame in named if not _PLUMBING.match(frame.function)]
    return next((frame for frame in named if not _FRAMEWORK.match(frame.place)), named[0] if named else None)


def _hottest(study: Study, stacks: list[Stack], source: str) -> tuple[HotFrame, ...]:
    counts = Counter(frame[:2] for stack in stacks if (frame := _telling_frame(stack)))
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:SHOWN_FRAMES]
    return tuple(
        HotFrame(
            function=study.names.of("function", function),
            place=study.names.of("file", place),
            share=round(count / len(stacks), 3),
            source=source,
        )
        for (function, place), count in ranked
        if count >= MIN_FRAME_SHARE * len(stacks)
    )


def _spread(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.gather_every(max(-(-frame.height // SAMPLED_STACKS), 1))


def hot_frames(study: Study, host_time: Iterable[tuple[int, Spans]], helpers: bool = False) -> tuple[HotFrame, ...]:
    """The hottest frames of each thread during its spans or, with `helpers`, of the threads that launch nothing."""
    timeline, stacks = study.timeline, study.trace.stacks
    if timeline.python_samples.is_empty() and timeline.cpu_samples.is_empty():
        return ()
    host_time = list(host_time)
    launchers = list(timeline.threads.leads)
    whose = "other threads' " if helpers else ""
    for samples, fetch, source in (
        (timeline.python_samples, stacks.python_stacks, f"{whose}Python samples"),
        (timeline.cpu_samples, stacks.cpu_stacks, f"{whose}CPU samples"),
    ):
        inside = np.zeros(samples.height, dtype=np.bool_)
        for thread, spans in host_time:
            threads = column(samples, "thread")
            wanted = ~np.isin(threads, launchers) if helpers else threads == thread
            inside |= wanted & spans.contains(column(samples, "start_ns"))
        if inside.sum() >= MIN_STACKS and (
            found := _hottest(study, fetch(_spread(samples.filter(inside))["stack"].to_list()), source)
        ):
            return found
    return ()


def calling_frames(study: Study, calls: pl.DataFrame) -> tuple[HotFrame, ...]:
    """Where these CUDA calls were made, if the trace has their call chains or sampled the thread inside them."""
    chains = study.trace.stacks.call_stacks(_spread(calls).select("thread", "correlation"))
    by_thread = [(own["thread"][0], Spans.cover(own)) for own in calls.partition_by("thread")]
    return _hottest(study, chains, "CUDA call chains") or hot_frames(study, by_thread)
