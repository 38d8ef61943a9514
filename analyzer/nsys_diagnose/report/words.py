"""Wording of the run: its verdict, hardware, ledger, segments and steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.core.text import sentence_case
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.program import ProgramDescription, Trait
from nsys_diagnose.model.result import DiagnosisFields, Segment, SlowSteps, Steps
from nsys_diagnose.model.trace import Profiler
from nsys_diagnose.report.assets import LABELS, label

LISTED_SEGMENTS = 8  # in one line of a terminal
MARKDOWN_SEGMENTS = 20  # rows that still fit a ticket
MARKDOWN_ROWS = 5  # of a table that only backs up the findings
MIN_PATH_EXCESS = 0.02  # over the table's share; less looks like rounding
_HOST_CAUSES = (Cause.LAUNCH_OVERHEAD, Cause.HOST_CODE)


class Part(NamedTuple):
    cause: str
    time_ns: int
    share: float


def badge(diagnosis: DiagnosisFields) -> str:
    kernels_only = diagnosis.kernels and not diagnosis.devices
    return "Kernels only" if kernels_only else sentence_case(label(diagnosis.verdict.bottleneck))


def precision(key: str | None) -> str:
    """The label of a precision, such as "BF16 tensor"."""
    return f"{key.removeprefix('tensor_').upper()}{' tensor' if key.startswith('tensor_') else ''}" if key else ""


def range_name(diagnosis: DiagnosisFields) -> str:
    return Profiler(diagnosis.capture.profiler).range_name


def counted(names: Sequence[str]) -> str:
    listed = [
        name if names.count(name) == 1 else f"{names.count(name)} \N{MULTIPLICATION SIGN} {name}" for name in names
    ]
    return ", ".join(dict.fromkeys(listed)) or "none"


def hardware(diagnosis: DiagnosisFields) -> str:
    return counted([device.name or "unnamed GPU" for device in diagnosis.devices])


def parts(ledger_ns: Mapping[str, int]) -> list[Part]:
    """Compute, then the other entries from the largest down."""
    total_ns = sum(ledger_ns.values())
    ranked = sorted(ledger_ns.items(), key=lambda item: (item[0] != Cause.COMPUTE, -item[1]))
    return [Part(cause, time_ns, time_ns / total_ns) for cause, time_ns in ranked if time_ns]


def shown_segments(diagnosis: DiagnosisFields) -> list[Segment]:
    """The segments of the GPU that stands for the job."""
    key = diagnosis.steps.device if diagnosis.steps else diagnosis.devices[0].key if diagnosis.devices else None
    return [segment for segment in diagnosis.segments if segment.device == key]


def listed_segments(diagnosis: DiagnosisFields, count: int) -> list[Segment]:
    """At most `count` of those, in order: the analysed ones, and then the longest."""
    segments = shown_segments(diagnosis)
    kept = sorted(segments, key=lambda segment: (not segment.judged, segment.start_ns - segment.end_ns))[:count]
    return [segment for segment in segments if segment in kept]


def whole_run_title(diagnosis: DiagnosisFields) -> str:
    """With several GPUs, a segment's verdict is that of one, and can differ from the job's."""
    several = len(diagnosis.devices) > 1
    return "The whole run" + "".join(f" on {segment.device}" for segment in shown_segments(diagnosis)[:1] if several)


def segment_name(diagnosis: DiagnosisFields, segment: Segment) -> str:
    """A loop has its number if the GPU runs several."""
    several = any(own.device == segment.device and own.loop not in (None, segment.loop) for own in diagnosis.segments)
    return LABELS["segments"].get(segment.kind, segment.kind) + (f" {segment.loop}" if segment.loop and several else "")


def segment_verdict(diagnosis: DiagnosisFields, segment: Segment) -> str:
    """A segment that mostly computes is still named after its largest loss. No work waits for a teardown's."""
    if segment.kind == "teardown":
        return ""
    # A loop's ledger has its untimed last step too. Where the loop is the window, the report's own shares hold.
    is_window = segment.step_ns and [own for own in diagnosis.segments if own.judged] == [segment]
    shares = {own.cause: own.share for own in parts(diagnosis.ledger_ns if is_window else segment.ledger_ns)}
    if (lost := shares.get(segment.bottleneck)) is None:
        return label(segment.bottleneck)
    compute = f" (compute {units.percent(computing)})" if (computing := shares.get(Cause.COMPUTE, 0)) > lost else ""
    return f"{label(segment.bottleneck)}, {units.percent(lost)}{' of its timed steps' * bool(is_window)}{compute}"


def segment_steps(diagnosis: DiagnosisFields, segment: Segment) -> str:
    """A loop's steps in words. A sample's count was scaled up."""
    if not segment.step_ns:
        return ""
    about = "about " if diagnosis.sampling else ""
    return f"{about}{units.count(segment.step_count or 0, 'step')} of {units.duration(segment.step_ns)}"


def run_in_a_line(diagnosis: DiagnosisFields) -> str | None:
    """The longest segments in one line. None where the run is all one segment."""
    segments = shown_segments(diagnosis)
    listed = [
        f"{(name := segment_name(diagnosis, segment))}{':' * name[-1].isdigit()} "
        + units.duration(segment.end_ns - segment.start_ns)
        + (" (analysed)" if segment.judged else "")
        for segment in listed_segments(diagnosis, LISTED_SEGMENTS)
    ]
    more = f", and {len(segments) - len(listed)} shorter segments" if len(segments) > len(listed) else ""
    return ", ".join(listed) + more if len(segments) > 1 else None


def has_other_loops(diagnosis: DiagnosisFields) -> bool:
    """Whether the window holds more loops than the one whose steps are given."""
    return len({segment.loop for segment in shown_segments(diagnosis) if segment.judged} - {None}) > 1


def main_loop(diagnosis: DiagnosisFields) -> str:
    """Follows "step", if the window holds several loops."""
    if not (diagnosis.steps and has_other_loops(diagnosis)):
        return ""
    began_ns = diagnosis.steps.series[0].start_ns if diagnosis.steps.series else None
    own = (own for own in shown_segments(diagnosis) if began_ns is not None and own.start_ns <= began_ns < own.end_ns)
    return next((f" of loop {segment.loop}" for segment in own if segment.loop), " of the main loop")


def step_in_a_line(diagnosis: DiagnosisFields) -> str:
    """Follows the window."""
    return f"; a step{main_loop(diagnosis)} takes {mean_step(diagnosis)}" if diagnosis.steps else ""


def mean_step(diagnosis: DiagnosisFields) -> str:
    """The mean step, with what it holds besides a step's own work. Empty without steps."""
    if diagnosis.steps is None:
        return ""
    kinds = diagnosis.serving.kinds if diagnosis.serving else ()
    is_one_kind = any(diagnosis.steps and own.step_ns == diagnosis.steps.mean_ns for own in kinds)
    besides = ["prefills"] * bool(
        diagnosis.generation and (diagnosis.generation.request_count or 0) > 1 and not is_one_kind
    )
    besides += ["waits for requests"] if diagnosis.verdict.duty_cycle is not None else []
    return units.duration(diagnosis.steps.mean_ns) + (f", counting {' and '.join(besides)}" if besides else "")


def step_times(diagnosis: DiagnosisFields, steps: Steps) -> str:
    runs = [own.loop for own in shown_segments(diagnosis) if own.judged and own.step_count]
    one_run = ", in one run of the loop" * (len(set(runs)) == 1 < len(runs))
    mean, median, least, most = map(units.duration, (steps.mean_ns, steps.median_ns, steps.min_ns, steps.max_ns))
    times = mean if steps.count == 1 else f"mean {mean}, median {median}, from {least} to {most}"
    return f"{units.count(steps.count, 'steady step')} on {steps.device}{one_run}: {times}."


def which_steps(slow: SlowSteps) -> str:
    if slow.every:
        return f"{slow.count:,} steps from step {slow.first} on, mostly {slow.every} apart"
    return f"Step {slow.first}"


def extra_time(slow: SlowSteps) -> str:
    if slow.excess_per_step_ns is None:
        return units.duration(slow.excess_ns)
    each, spread = map(units.duration, (slow.excess_ns / slow.count, slow.excess_per_step_ns))
    return f"{each} each, or {spread} for every step"


def step_remarks(steps: Steps) -> list[str]:
    """The slowest step and any drift, a sentence each."""
    remarks = []
    if slow := steps.slowest:
        longer = f"{units.duration(slow.excess_ns)} ({units.percent(slow.excess_ns / steps.median_ns)}) longer"
        why = f": {slow.explanation}".removeprefix(": a one-off")
        grown = f"What grows most is {label(slow.cause)}{why}"
        timed = "from its first kernel to the next step's"
        remarks.append(f"The slowest, step {slow.first}, takes {longer} than the median, {timed}. {grown}.")
    if drift := steps.drift:
        way, kernel = "slower" if drift.late_ns > drift.early_ns else "faster", drift.kernel and f" ({drift.kernel})"
        remarks.append(
            f"Steps get {way}, from a median of {units.duration(drift.early_ns)} in the first quarter to "
            f"{units.duration(drift.late_ns)} in the last. What changes most is {label(drift.cause)}{kernel or ''}."
        )
    return remarks


def program_traits(program: ProgramDescription) -> list[tuple[str, Trait | None]]:
    return [(name, vars(program)[field]) for field, name in LABELS["traits"].items()]


def duty_cycle(diagnosis: DiagnosisFields) -> str | None:
    if diagnosis.verdict.duty_cycle is None:
        return None
    fixes = " Speed-ups are of that time alone." if any(own.worth_fixing for own in diagnosis.findings) else ""
    return f"Duty cycle: the server has a request {units.percent(diagnosis.verdict.duty_cycle)} of the time.{fixes}"


def path_note(diagnosis: DiagnosisFields) -> str | None:
    """Why the critical path differs so from the table above it."""
    if (path := diagnosis.critical_path) is None:
        return None
    if path.excess_stall:
        return str(LABELS["excess_stall"][path.excess_stall])
    on_path, in_window = ({own.cause: own.share for own in parts(own)} for own in (path.cause_ns, diagnosis.ledger_ns))
    if 2 * on_path.get(Cause.COMPUTE, 0) < diagnosis.verdict.compute_share:
        return "Over half of the compute runs off it, beside the work that sets the pace."
    if any(on_path.get(own, 0) > in_window.get(own, 0) + MIN_PATH_EXCESS for own in _HOST_CAUSES):
        return "It also counts delays that other GPU work hides, or that the table lists under synchronisation."
    return None
