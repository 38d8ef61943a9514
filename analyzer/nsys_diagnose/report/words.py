"""Wording that every view shares."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.model.causes import CAUSES, Cause
from nsys_diagnose.model.fixes import WORTHWHILE, predicted_factor
from nsys_diagnose.model.host_results import StepPath
from nsys_diagnose.model.profile import BOUND_LABELS
from nsys_diagnose.model.profiler import Profiler
from nsys_diagnose.model.result import (
    DiagnosisFields,
    Finding,
    Generation,
    Instance,
    PlanStep,
    Segment,
    SlowSteps,
    Speedup,
    Steps,
    Transfer,
)

LISTED_SEGMENTS = 8  # in one line of a terminal
MARKDOWN_SEGMENTS = 20  # rows that still fit a ticket
MARKDOWN_ROWS = 5  # of a table that only backs up the findings
LISTED_RATES = 8  # the GPUs of one machine
MIN_LISTED_SHARE = 0.02  # of the critical path, in one line
LOADER_PACED_EXCESS = 0.1  # of a step; a smaller difference between the two views needs no explaining
MINOR_SHARE = 0.05  # of the window; a smaller finding that gains nothing needs no explaining
TOP_FIXES = 3  # what fits on the first screen
FEW_STEPS = 2  # so few cannot show how steps vary
MASKED_RATIO = 3  # a fix that gains this many times more after the others is masked by them

KERNEL_COSTS = (
    "For a finding on kernels, the cost is the time at stake: the part of their time that the fix could save."
)

_VERDICTS = {"gpu_bound": "GPU-bound", "inconclusive": "inconclusive", "no_gpu_activity": "no GPU activity"}
_SEGMENT_KINDS = {"setup": "set-up", "warmup": "warm-up", "pass": "single pass"}
_TOKEN_EVIDENCE = {
    "nvtx": "Ranges name these steps as decoding",
    "kernels": "the steps run kernels that only decoding uses",
    "pattern": "that these steps are tokens is inferred from the pattern of launches and copies",
}
_RANK_COLUMNS = {
    "compute_ns": "Compute",
    "collective_ns": "In collectives",
    "transfer_ns": "Transfer",
    "waiting_ns": "Waiting",
    "hidden_ns": "Hidden by compute",
    "bubble_ns": "Pipeline bubbles",
    "host_communication_ns": "On the host",
    "mpi_transfer_ns": "MPI transfer",
    "mpi_waiting_ns": "MPI waiting",
    "caused_wait_ns": "Others wait for it",
}


class Part(NamedTuple):
    cause: str
    time_ns: int
    share: float


def label(name: str) -> str:
    """Of a cause, a verdict, or what bounds a kernel."""
    return CAUSES[name].label if name in CAUSES else _VERDICTS.get(name) or BOUND_LABELS.get(name, name)


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def badge(diagnosis: DiagnosisFields) -> str:
    kernels_only = diagnosis.kernels and not diagnosis.devices
    return "Kernels only" if kernels_only else sentence_case(label(diagnosis.verdict.bottleneck))


def whole(diagnosis: DiagnosisFields) -> str:
    """What a finding's share is a share of."""
    return "the window" if diagnosis.devices else "the kernel time"


def cost(diagnosis: DiagnosisFields, finding: Finding) -> str:
    """A cost that is more than its cause has in the ledger says so, since a reader sees the two side by side."""
    share = f"{units.percent(finding.share)} of {whole(diagnosis)}"
    if finding.cause == Cause.COMPUTE:
        return f"at stake: {share}"
    listed = next((part.share for part in parts(total_ledger(diagnosis)) if part.cause == finding.cause), 0)
    if finding.share > listed and units.percent(finding.share) != units.percent(listed):
        share += f", counting {units.percent(finding.share - listed)} listed under other causes"
    return f"{label(finding.cause)}: {share}"


def precision(key: str | None) -> str:
    """The label of a precision, such as "BF16 tensor"."""
    return f"{key.removeprefix('tensor_').upper()}{' tensor' if key.startswith('tensor_') else ''}" if key else ""


def parts(ledger_ns: Mapping[str, int]) -> list[Part]:
    """Compute, then the other entries from the largest down."""
    total_ns = sum(ledger_ns.values())
    ranked = sorted(ledger_ns.items(), key=lambda item: (item[0] != Cause.COMPUTE, -item[1]))
    return [Part(cause, time_ns, time_ns / total_ns) for cause, time_ns in ranked if time_ns]


def total_ledger(diagnosis: DiagnosisFields) -> dict[str, int]:
    return {cause: sum(device.ledger_ns.get(cause, 0) for device in diagnosis.devices) for cause in Cause}


def shown_segments(diagnosis: DiagnosisFields) -> list[Segment]:
    """Those of the GPU that stands for the job."""
    key = diagnosis.steps.device if diagnosis.steps else diagnosis.devices[0].key if diagnosis.devices else None
    return [segment for segment in diagnosis.segments if segment.device == key]


def whole_run_title(diagnosis: DiagnosisFields) -> str:
    """With several GPUs, a segment's verdict is that of one, and can differ from the job's."""
    several = len(diagnosis.devices) > 1
    return "The whole run" + "".join(f" on {segment.device}" for segment in shown_segments(diagnosis)[:1] if several)


def mean_step(diagnosis: DiagnosisFields) -> str:
    """With what it holds besides a step's own work. Empty without steps."""
    if diagnosis.steps is None:
        return ""
    besides = ["prefills"] if diagnosis.generation and (diagnosis.generation.request_count or 0) > 1 else []
    besides += ["waits for requests"] if diagnosis.verdict.duty_cycle is not None else []
    return units.duration(diagnosis.steps.mean_ns) + (f", counting {' and '.join(besides)}" if besides else "")


def duty_cycle(diagnosis: DiagnosisFields) -> str | None:
    if diagnosis.verdict.duty_cycle is None:
        return None
    fixes = " Speed-ups are of that time alone." if top_fixes(diagnosis) else ""
    return f"Duty cycle: the server has a request {units.percent(diagnosis.verdict.duty_cycle)} of the time.{fixes}"


def segment_name(segment: Segment) -> str:
    return _SEGMENT_KINDS.get(segment.kind, segment.kind)


def segment_steps(diagnosis: DiagnosisFields, segment: Segment) -> str:
    """A sample's count is scaled up."""
    if not segment.step_ns:
        return ""
    about = "about " if diagnosis.sampling else ""
    return f"{about}{units.count(segment.step_count or 0, 'step')} of {units.duration(segment.step_ns)}"


def run_in_a_line(diagnosis: DiagnosisFields) -> str | None:
    """None where the run is all one segment."""
    segments = shown_segments(diagnosis)
    longest = sorted(segments, key=lambda segment: (not segment.judged, segment.start_ns - segment.end_ns))[
        :LISTED_SEGMENTS
    ]
    listed = [
        f"{segment_name(segment)} {units.duration(segment.end_ns - segment.start_ns)}"
        + (" (analysed)" if segment.judged else "")
        for segment in segments
        if segment in longest
    ]
    more = f", and {len(segments) - len(listed)} shorter segments" if len(segments) > len(listed) else ""
    return ", ".join(listed) + more if len(segments) > 1 else None


def generation_lines(generation: Generation | None) -> list[str]:
    if generation is None:
        return []
    mean, p50, p99 = map(units.duration, (generation.token_ns, generation.token_p50_ns, generation.token_p99_ns))
    lines = [
        f"Decode: {mean} a token (p50 {p50}, p99 {p99}), or {units.figure(generation.tokens_per_s)} tokens/s for each "
        f"sequence; {label(generation.decode_bottleneck)}. The loop has "
        f"{units.count(generation.decode_steps, 'decode step')}, counting those that are not timed, such as the last."
    ]
    if generation.request_count and generation.first_token_ns and generation.first_token_max_ns:
        worst = f" (at worst {units.duration(generation.first_token_max_ns)})" if generation.request_count > 1 else ""
        lines.append(
            f"Prefill: {units.duration(generation.first_token_ns)} to the first token{worst}, over "
            f"{units.count(generation.request_count, 'request')}; {units.percent(generation.prefill_share or 0)} of "
            f"the generation time; {label(generation.prefill_bottleneck or '')}."
        )
    return lines


def token_evidence(generation: Generation) -> str:
    return sentence_case(_TOKEN_EVIDENCE[generation.evidence]) + "."


def gain(speedup: Speedup | None) -> str:
    if speedup is None:
        return "no estimate"
    if speedup.method == "ceiling":
        return f"at most {units.factor(speedup.expected)}"
    return (units.factor if speedup.method == "measured" else predicted_factor)(speedup.expected)


def step_after(speedup: Speedup, step_ns: int | None) -> str:
    """The step time that goes with a gain. Empty without steps."""
    return "at least " * (speedup.method == "ceiling") + units.duration(step_ns) if step_ns else ""


def few_steps(diagnosis: DiagnosisFields) -> str:
    """A range allows for doubt about the fix, not for a step that was unlike the others."""
    steps = diagnosis.steps
    if steps is None or steps.count > FEW_STEPS or not any(finding.speedup for finding in diagnosis.findings):
        return ""
    return (
        f"The gains rest on only {units.count(steps.count, 'timed step')}, so their ranges leave out how steps vary. "
        "Capture more steps to check them."
    )


def step_times(steps: Steps) -> str:
    mean, median, least, most = map(units.duration, (steps.mean_ns, steps.median_ns, steps.min_ns, steps.max_ns))
    times = mean if steps.count == 1 else f"mean {mean}, median {median}, from {least} to {most}"
    return f"{units.count(steps.count, 'steady step')} on {steps.device}: {times}."


def gain_range(speedup: Speedup) -> str:
    return f"{units.factor(speedup.low)[:-1]} to {units.factor(speedup.high)}"


def gain_in_full(speedup: Speedup | None) -> str:
    """A ceiling has no range, and "at most" says so."""
    return gain(speedup) + (f" ({gain_range(speedup)})" if speedup and speedup.method != "ceiling" else "")


def number(diagnosis: DiagnosisFields, finding: Finding) -> int:
    """The same in every view."""
    return _numbers(diagnosis)[finding.id]


def _numbers(diagnosis: DiagnosisFields) -> dict[str, int]:
    return {finding.id: position for position, finding in enumerate(diagnosis.findings, 1)}


def _fixes(diagnosis: DiagnosisFields, steps: Sequence[PlanStep]) -> str:
    numbers = _numbers(diagnosis)
    return f"fix{'es' * (len(steps) > 1)} " + " and ".join(str(numbers[step.finding]) for step in steps)


def joint_gain(diagnosis: DiagnosisFields, finding: Finding) -> tuple[str, str] | None:
    """The gain and its label, for a fix that pays only with others."""
    plan = diagnosis.plan
    for first, second in pairwise(plan):
        if first.finding == finding.id and first.added < WORTHWHILE:
            return _plan_gain(first.added * second.added, second, f"together with {_fixes(diagnosis, [second])}")
    alone = finding.speedup.expected if finding.speedup else 1
    for position, step in enumerate(plan[1:], 1):
        if step.finding == finding.id and (alone < WORTHWHILE or step.added - 1 > MASKED_RATIO * (alone - 1)):
            return _plan_gain(step.added, step, f"after {_fixes(diagnosis, plan[:position])}")
    return None


def _plan_gain(factor: float, last: PlanStep, when: str) -> tuple[str, str]:
    """Where the plan gives only a ceiling, a card must not seem surer."""
    if last.speedup.method == "ceiling":
        return f"roughly {units.factor(factor)}", f"predicted speed-up {when} (too uncertain for a range)"
    return units.factor(factor), f"predicted speed-up {when}"


def headline_gain(diagnosis: DiagnosisFields, finding: Finding) -> tuple[str, str]:
    """The one gain that a finding is known by, and what kind of gain it is."""
    if other := _numbers(diagnosis).get(finding.gain_counted_under or ""):
        return f"Counted under fix {other}", "that change deals with this too"
    if (speedup := finding.speedup) is None:
        return "No estimate", "this trace cannot tell what fixing it would gain"
    if joint := joint_gain(diagnosis, finding):
        return joint
    apart = diagnosis.plan and all(step.finding != finding.id for step in diagnosis.plan)
    remarks = [] if speedup.method == "ceiling" else [f"range {gain_range(speedup)}"]
    remarks += ["not part of the plan"] if apart else []
    return gain(speedup), "predicted speed-up" + (f" ({'; '.join(remarks)})" if remarks else "")


def labelled_gain(diagnosis: DiagnosisFields, finding: Finding) -> str:
    return (" " if finding.speedup else ": ").join(headline_gain(diagnosis, finding))


def top_fixes(diagnosis: DiagnosisFields) -> list[Finding]:
    return [finding for finding in diagnosis.findings if finding.worth_fixing][:TOP_FIXES]


def first_findings(diagnosis: DiagnosisFields) -> list[Finding]:
    """What every view opens with: the top fixes and, even with no gain, the first finding and the verdict's.

    Whatever ranks above one of them is shown too, so that the numbers have no gap.
    """
    findings = diagnosis.findings
    behind_verdict = [finding for finding in findings if finding.cause == diagnosis.verdict.bottleneck]
    unpriced = [finding for finding in (*findings[:1], *behind_verdict[:1]) if finding.speedup is None]
    shown = {finding.id for finding in (*unpriced, *top_fixes(diagnosis))}
    return list(findings[: max(map(_numbers(diagnosis).__getitem__, shown), default=0)])


def later_findings(diagnosis: DiagnosisFields) -> list[Finding]:
    shown = {finding.id for finding in first_findings(diagnosis)}
    return [finding for finding in diagnosis.findings if finding.id not in shown]


def transfer_kind(transfer: Transfer) -> str:
    memory = f", {'pageable' if transfer.pageable else 'pinned'}" if "host" in transfer.kind else ""
    return sentence_case(transfer.kind) + memory


def rank_columns(diagnosis: DiagnosisFields) -> list[tuple[str, str]]:
    """The fields that some rank has time in, with their headings."""
    rows = diagnosis.ranks.rows if diagnosis.ranks else ()
    return [(name, heading) for name, heading in _RANK_COLUMNS.items() if any(getattr(row, name) for row in rows)]


def counted(names: Sequence[str]) -> str:
    listed = [
        name if names.count(name) == 1 else f"{names.count(name)} \N{MULTIPLICATION SIGN} {name}" for name in names
    ]
    return ", ".join(dict.fromkeys(listed)) or "none"


def hardware(diagnosis: DiagnosisFields) -> str:
    return counted([device.name or "unnamed GPU" for device in diagnosis.devices])


def thread(instance: Instance) -> str:
    return f"pid {instance.pid}" + ("" if instance.tid is None else f", tid {instance.tid}")


def which_steps(slow: SlowSteps) -> str:
    if slow.every:
        return f"One step in {slow.every}, from step {slow.first} ({slow.count:,} times)"
    return f"Step {slow.first}"


def asked_for(diagnosis: DiagnosisFields) -> list[str]:
    """The figures that need numbers from the user, such as FLOPs per step or the GPU price."""
    if (ladder := diagnosis.utilisation) is None:
        return []
    wanted = {"mfu": {"flops-per-step", "parameters"}, "hfu": {"recompute"}, "mbu": {"weight-bytes"}}
    lines = [
        f"{rung.name}: {rung.how_to_get}."
        if rung.value is None
        else f"{rung.name} is {rung.value:.1%} of {rung.source}."
        for rung in ladder.rungs
        if wanted.get(rung.id, set()) & diagnosis.options.keys()
    ]
    if (priced := ladder.cost) and priced.per_useful_hour:
        lines.append(f"A useful GPU-hour costs {units.money(priced.per_useful_hour, priced.currency)}.")
    return lines


def saving(diagnosis: DiagnosisFields, finding: Finding) -> str:
    """What a fix saves in money, with its currency and its period."""
    priced = diagnosis.utilisation.cost if diagnosis.utilisation else None
    amount = units.money(finding.saving_per_hour or 0, priced.currency if priced else None)
    bound = "at most " if finding.speedup and finding.speedup.method == "ceiling" else ""
    gpus = "this GPU runs" if len(diagnosis.devices) == 1 else f"these {len(diagnosis.devices):,} GPUs run"
    return f"{bound}{amount} for each hour that {gpus} now"


def rates_by_device(transfer: Transfer) -> str:
    """The slowest first."""
    rates = sorted(transfer.bytes_per_s_by_device.items(), key=lambda item: item[1])
    more = f", and {len(rates) - LISTED_RATES} faster" if len(rates) > LISTED_RATES else ""
    return ", ".join(f"{device} {units.rate(rate)}" for device, rate in rates[:LISTED_RATES]) + more


def path_causes(path: StepPath) -> str:
    shares = ((cause, time_ns / path.length_ns) for cause, time_ns in path.cause_ns.items())
    return ", ".join(f"{label(cause)} {units.percent(share)}" for cause, share in shares if share >= MIN_LISTED_SHARE)


def loader_paced(diagnosis: DiagnosisFields) -> str:
    """Why the critical path has far more data stall than the GPU's idle time does, or nothing."""
    if (path := diagnosis.critical_path) is None:
        return ""
    shares = [device.ledger_ns.get(Cause.DATA_STALL, 0) / max(device.window_ns, 1) for device in diagnosis.devices]
    explained = path.cause_ns.get(Cause.DATA_STALL, 0) / path.length_ns - LOADER_PACED_EXCESS
    if explained < sum(shares) / len(shares):
        return ""
    if explained < max(shares):
        return " It follows the GPU that waits for input, so it has more data stall than the average GPU."
    return " The loader seems to run flat out, so it sets the pace even while the GPU computes."


def range_name(diagnosis: DiagnosisFields) -> str:
    return Profiler(diagnosis.capture.profiler).range_name
