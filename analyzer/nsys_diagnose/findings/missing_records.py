"""Why a trace cannot show that all is well, and the profilers' options that would, on this platform and GPU."""

import re
from collections.abc import Iterable

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import PYTHON_THREAD
from nsys_diagnose.findings.ledger_rule import Needs, needs_calls
from nsys_diagnose.findings.rule import MIN_FINDING_SHARE, SUSPECT_HOST_SHARE, NotCheckable, TraceNeeds
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.records import Record
from nsys_diagnose.model.trace import (
    COMPUTE_KINDS,
    THREADS_PER_PID,
    CallKind,
    CaptureInfo,
    Gpu,
    OpKind,
    Platform,
    Profiler,
)

FIRST_GPU_METRICS = (7, 5)  # asked for metrics on a GPU before Turing, nsys refuses to start


def usual_trace(capture: CaptureInfo) -> str:
    """Windows has no trace of OS calls, and nsys refuses the option there."""
    return "--trace=cuda,nvtx" if capture.platform == Platform.WINDOWS else "--trace=cuda,nvtx,osrt"


def has_gpu_metrics(gpus: Iterable[Gpu]) -> bool:
    return all((gpu.capability or FIRST_GPU_METRICS) >= FIRST_GPU_METRICS for gpu in gpus)


def later_steps(capture: CaptureInfo) -> str:
    """What makes this profiler skip the start of a run."""
    return "`--capture-range=cudaProfilerApi`" if capture.profiler == Profiler.NSYS else "`torch.profiler.schedule`"


def needs_copies(run: TraceNeeds) -> NotCheckable | None:
    if (run.timeline.host.calls["kind"].gather(run.timeline.lost_calls) != CallKind.LAUNCH).any():
        return NotCheckable("Copy calls were traced, but not the copies.", Record.CUDA)
    if any(re.search("co?py", what, re.I) for what in run.capture.missing_values):
        return NotCheckable("The direction or the size of some copies is missing.")
    has_copies = any(gpu.ops_of({*OpKind} - {*COMPUTE_KINDS, OpKind.COLLECTIVE}).height for gpu in run.timeline.gpus)
    return None if has_copies else needs_calls(run)


def may_hide_mpi(run: TraceNeeds, least_share: float = SUSPECT_HOST_SHARE) -> bool:
    """Whether several processes stop for the host often, with no record of how they talk to each other."""
    is_untraced = run.timeline.host.mpi_calls.is_empty() and not run.window.time_ns(Cause.COMMUNICATION)
    is_suspect = run.window.share(Cause.HOST_CODE, Cause.SYNC) >= least_share
    return len(run.timeline.threads.launching_pids) > 1 and is_untraced and is_suspect


def needs_mpi(run: TraceNeeds) -> NotCheckable | None:
    if not may_hide_mpi(run, MIN_FINDING_SHARE):
        return None
    reason = "Several processes run, and some of their host time could be untraced MPI."
    return NotCheckable(reason, Record.MPI, is_wanted=may_hide_mpi(run))


def needs_sampling(reason: str, capture: CaptureInfo, is_wanted: bool) -> NotCheckable:
    flag = Record.CPU_SAMPLES
    if capture.sampling_refused:
        return NotCheckable(f"{reason} This system refused nsys its samples: nsys status --environment says why.")
    if flag not in (capture.profiler_options or ()):
        return NotCheckable(reason, flag, is_wanted)
    refused = "nsys was asked to sample, and the file has no samples: nsys status --environment says if it may."
    return NotCheckable(f"{reason} {refused}")


def not_python(run: Needs) -> str | None:
    """A remark, only if the main thread of every launching process is named for another program."""
    pids = run.timeline.threads.launching_pids
    threads = [pid * THREADS_PER_PID + pid for pid in pids]
    mains = run.timeline.host.thread_names.filter(pl.col("thread").is_in(threads))
    is_unknown = not pids or mains["thread"].n_unique() < len(pids)
    may_be = run.program.framework.is_python or is_unknown or catalogue.named(mains, "name", PYTHON_THREAD).height
    return None if may_be else "The program is not Python."
