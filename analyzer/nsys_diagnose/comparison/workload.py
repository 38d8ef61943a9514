"""A run's whole workload, and how far its result is evidence: for any limit at all, and for the absence of one cause.

The workload is all from the run's first loop or pass to its last. The analysed window may be a small part.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.result import DiagnosisFields, Segment

LIKE_STEP_RATIO = 1.25  # the parts of one loop, on either side of a pause, differ by less
SPARE_STEPS = 2  # a loop's segment also has its last step, which has no end to be timed by, and what was left of it
_WORK = ("loop", "pass")

MAX_LOST_SHARE = 0.01  # of the launches; more, even after the last GPU record, could hide steps that were slow
_FAULTS = {
    "stale_export": "its export is of another capture than the .nsys-rep beside it; export that again",
    "rank_without_gpu_work": "one of its traces has no GPU work",
    "impossible_times": "some of its times are damaged",
    "sampled": "it was saved from only a sample of its trace; diagnose the trace again",
    "thinned_trace": "most of its events are missing; use the file as the profiler wrote it",
    "collection_paused": "CUDA was not traced for a part of it; choose a traced part with --window",
}
# For a cause that takes records of its own to tell: its check, and the causes that get its time without them.
_LOOK_ALIKES: dict[str, tuple[str, tuple[Cause, ...]]] = {
    Cause.DATA_STALL: ("data-stall", (Cause.HOST_CODE,)),
    Cause.WAITING_FOR_REQUESTS: ("waiting-for-requests", (Cause.HOST_CODE,)),
    Cause.COMMUNICATION: ("communication", (Cause.HOST_CODE, Cause.SYNC)),
    Cause.UNIFIED_MEMORY: ("unified-memory", (Cause.COMPUTE,)),
    Cause.H2D_TRANSFER: ("h2d-transfer", (Cause.DEVICE_MEMORY, Cause.SYNC)),
    Cause.D2H_TRANSFER: ("d2h-transfer", (Cause.DEVICE_MEMORY, Cause.SYNC)),
}


def is_window_chosen(run: DiagnosisFields) -> bool:
    """Whether the user named the part of the run that matters, by its times or by a range."""
    return run.options.get("window", "auto") not in ("auto", "full")


def _length_ns(segment: Segment) -> int:
    return segment.end_ns - segment.start_ns


def _compute_ns(segments: list[Segment]) -> int:
    return sum(segment.ledger_ns.get(Cause.COMPUTE, 0) for segment in segments)


def _without_edges(segments: list[Segment]) -> list[Segment]:
    """One GPU's segments less its edges. A pass before the warm-up is a part of that, unless it outweighs the rest."""
    kinds = [segment.kind for segment in segments]
    work = [row for row, kind in enumerate(kinds) if kind in _WORK]
    if not work:
        return segments
    first = work[0]
    if "loop" in kinds and (loop := kinds.index("loop")) and kinds[loop - 1] == "warmup":
        passes = [segment for segment in segments[:loop] if segment.kind == "pass"]
        if not any(segment.judged for segment in passes) and _compute_ns(passes) < _compute_ns(segments[loop:]):
            first = loop
    return segments[first : work[-1] + 1]


def _step_count(loop: Segment) -> float:
    """A loop's steps with its last one, in part if the run ended inside it."""
    return min(_length_ns(loop) / max(loop.step_ns or 0, 1), (loop.step_count or 0) + 1)


@dataclass(frozen=True)
class Workload:
    run: DiagnosisFields

    @cached_property
    def segments(self) -> list[Segment]:
        """The workload's segments on all GPUs. Empty if the window is all that there is to answer for."""
        run = self.run
        by_gpu = [[own for own in run.segments if own.device == device.key] for device in run.devices]
        segments = [] if is_window_chosen(run) else [own for listed in by_gpu for own in _without_edges(listed)]
        spare_ns = SPARE_STEPS * run.steps.mean_ns * len(run.devices) if run.steps else 0
        is_one_part = len(segments) <= len(run.devices)
        steady_ns = run.steps.mean_ns * run.steps.count * len(run.devices) if run.steps else self.window_ns
        return [] if is_one_part and sum(map(_length_ns, segments)) <= steady_ns + spare_ns else segments

    @property
    def is_recorded(self) -> bool:
        """Early results have no segments."""
        return bool(self.run.segments) or is_window_chosen(self.run)

    @property
    def window_ns(self) -> int:
        return sum(device.window_ns for device in self.run.devices)

    @property
    def outside_ns(self) -> float:
        """Set-up, the first warm-up and teardown, on the average GPU."""
        run = self.run
        edges = (own for own in run.segments if own.kind not in _WORK and own not in self.segments)
        return 0 if is_window_chosen(run) else sum(map(_length_ns, edges)) / len(run.devices)

    @cached_property
    def ledger_ns(self) -> Counter[str]:
        """The workload's ledger, summed over the GPUs like the busy time."""
        return sum((Counter(segment.ledger_ns) for segment in self.segments), Counter[str]())

    @property
    def busy_ns(self) -> int | None:
        times_ns = [segment.busy_ns for segment in self.segments]
        return None if None in times_ns else sum(filter(None, times_ns))

    @cached_property
    def _stepping(self) -> list[Segment]:
        """The segments of the GPU whose steps stand for the job's."""
        return [own for own in self.segments if self.run.steps and own.device == self.run.steps.device]

    @property
    def loops(self) -> list[Segment]:
        return [segment for segment in self._stepping if segment.step_ns]

    @cached_property
    def _main_loops(self) -> list[Segment]:
        main_ns = self.run.steps.mean_ns if self.run.steps else 1
        return [own for own in self.loops if 1 / LIKE_STEP_RATIO <= (own.step_ns or 0) / main_ns <= LIKE_STEP_RATIO]

    @property
    def main_step_count(self) -> float:
        """The steps in the analysed loop, and in those whose steps are like its own."""
        return sum(map(_step_count, self._main_loops)) or (self.run.steps.count if self.run.steps else 1)

    @property
    def time_ns(self) -> float:
        """The workload's wall time. Only for a run with steps."""
        assert self.run.steps
        return sum(map(_length_ns, self._stepping)) or self.run.steps.count * self.run.steps.mean_ns

    @property
    def other_work_ns(self) -> int:
        """The time in the loops and passes that are not the main loop."""
        return sum(_length_ns(own) for own in self._stepping if own.kind in _WORK and own not in self._main_loops)

    @property
    def mean_step_ns(self) -> float | None:
        """All its time, over the steps of all its loops. A warm-up between two loops is a step."""
        count = sum(map(_step_count, self.loops)) + sum(segment.kind == "warmup" for segment in self._stepping)
        return self.time_ns / count if self.loops else None


def hiding_places(run: DiagnosisFields, cause: str) -> tuple[Cause, ...]:
    """The causes under which this one's time may be listed, because the trace left its check open."""
    check_id, others = _LOOK_ALIKES.get(cause, ("", ()))
    return others if any(check.id == check_id and check.status == "not_checkable" for check in run.checks) else ()


def why_unsound(run: DiagnosisFields) -> str | None:
    """Why no limit can rest on this run, if so. The words are our own, since a result's can hold names."""
    codes = {warning.code for warning in run.warnings}
    if is_window_chosen(run):
        codes.discard("collection_paused")  # any of it inside the window is unexplained time
    if not any(device.window_ns for device in run.devices):
        return "it has no recorded GPU work"
    if fault := next((fault for code, fault in _FAULTS.items() if code in codes), None):
        return fault
    is_inconclusive = run.verdict.bottleneck == "inconclusive"
    is_lossy = run.capture.lost_share is None or run.capture.lost_share > MAX_LOST_SHARE
    if "lost_events" in codes and is_inconclusive:
        return "many of its GPU records are lost"
    if "lost_events" in codes and is_lossy and not is_window_chosen(run):
        return "some of its GPU records are lost; choose a part that has them with --window"
    return "its verdict is inconclusive" if is_inconclusive else None
