"""Wording of findings: which come first, and their costs and gains."""

from nsys_diagnose.core import units
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.figures import SHARED_BELOW
from nsys_diagnose.model.fixes import predicted_factor
from nsys_diagnose.model.lines import CodePlace
from nsys_diagnose.model.result import DiagnosisFields, Fact, Finding, Instance
from nsys_diagnose.model.speedup import Speedup
from nsys_diagnose.model.trace import Profiler
from nsys_diagnose.report.assets import LABELS, label
from nsys_diagnose.report.words import main_loop

MINOR_SHARE = 0.05  # of the window; a smaller finding that gains nothing needs no explaining
MAX_TELLING_CEILING = 100  # a higher one says only that there is little else in the trace
TOP_FIXES = 3  # what fits on the first screen
MOST_SHARE = 0.5
MIN_VARYING_STEPS = 3  # fewer cannot show how steps vary
KERNEL_COSTS = (
    "For a finding on kernels, the cost is the time at stake: the part of their time that the fix could save. "
    "The gain can be larger, where launches go too or each does more work."
)
_TOPS = {
    "replay": "A range also allows for how far real reruns have been from such predictions, so its top can exceed "
    "what the stated cost alone would give.",
    "what_if": "A what-if assumes a factor that the trace cannot show. Its \u201cat most\u201d "
    "has all of the time go that could.",
}


def number(diagnosis: DiagnosisFields, finding_id: str) -> int:
    """A finding's number, which is the same in every view."""
    return [finding.id for finding in diagnosis.findings].index(finding_id) + 1


def top_fixes(diagnosis: DiagnosisFields) -> list[Finding]:
    return [finding for finding in diagnosis.findings if finding.worth_fixing][:TOP_FIXES]


def first_findings(diagnosis: DiagnosisFields) -> list[Finding]:
    """What every view opens with: the top fixes and, even with no gain, the first finding and the verdict's.

    Whatever ranks above one of them is shown too, so that the numbers have no gap.
    """
    findings = diagnosis.findings
    behind_verdict = [finding for finding in findings if finding.cause == diagnosis.verdict.bottleneck]
    unpriced = [finding for finding in (*findings[:1], *behind_verdict[:1]) if finding.speedup is None]
    last = max((number(diagnosis, finding.id) for finding in (*unpriced, *top_fixes(diagnosis))), default=0)
    return list(findings[:last])


def later_findings(diagnosis: DiagnosisFields) -> tuple[Finding, ...]:
    return diagnosis.findings[len(first_findings(diagnosis)) :]


def _is_shared(diagnosis: DiagnosisFields, finding: Finding) -> bool:
    """Whether the ledger has far more of its cause."""
    return finding.cost_ns < SHARED_BELOW * diagnosis.ledger_ns.get(finding.cause, 0)


def cost(diagnosis: DiagnosisFields, finding: Finding) -> str:
    """A cost that is more than its cause has in the ledger says so, since a reader sees the two side by side."""
    share = f"{units.percent(finding.share)} of {'the window' if diagnosis.devices else 'the kernel time'}"
    if finding.cause == Cause.COMPUTE:
        return f"at stake: {share}"
    if units.percent(finding.share) != units.percent(finding.share - finding.share_in_other_causes):
        share += f", counting {units.percent(finding.share_in_other_causes)} listed under other causes"
    elif diagnosis.devices and _is_shared(diagnosis, finding):
        share += ", besides what other findings cover"
    return f"{label(finding.cause)}: {share}"


def gain(speedup: Speedup | None) -> str:
    if speedup is None:
        return "no estimate"
    if speedup.method == "ceiling":
        return f"at most {units.factor(speedup.expected)}"
    return (units.factor if speedup.method == "measured" else predicted_factor)(speedup.expected)


def gain_range(speedup: Speedup) -> str:
    return f"{units.factor(speedup.low)[:-1]} to {units.factor(speedup.high)}"


def _what_if(speedup: Speedup) -> str:
    return "a what-if" + f"; at most {units.factor(speedup.high)}" * (speedup.high < MAX_TELLING_CEILING)


def gain_in_full(speedup: Speedup | None) -> str:
    """A ceiling has no range, and "at most" says so. Nor has a what-if."""
    if speedup and speedup.method == "what_if":
        return f"{gain(speedup)} ({_what_if(speedup)})"
    return gain(speedup) + (f" ({gain_range(speedup)})" if speedup and speedup.method != "ceiling" else "")


def step_after(speedup: Speedup, step_ns: int | None) -> str:
    """The step time that goes with a gain. Empty without steps."""
    return ("at least " if speedup.method == "ceiling" else "") + units.duration(step_ns) if step_ns else ""


def headline_gain(diagnosis: DiagnosisFields, finding: Finding) -> tuple[str, str]:
    """The one gain that a finding is known by, and what kind of gain it is."""
    if finding.gain_counted_under:
        return (
            f"Counted under fix {number(diagnosis, finding.gain_counted_under)}",
            "that change removes most of this too",
        )
    if finding.worth_fixing and finding.speedup is None:
        return "The limit", "no other change raises the throughput while this holds"
    if (speedup := finding.speedup) is None:
        return "No estimate", "this trace cannot tell what fixing it would gain"
    if joint := finding.plan_gain:
        numbers = " and ".join(str(number(diagnosis, other)) for other in joint.findings)
        when = "after" if joint.relation == "after" else "together with"
        kind = f"speed-up {when} {'fixes' if len(joint.findings) > 1 else 'fix'} {numbers}"
        kind = f"{kind} (a what-if)" if speedup.method == "what_if" else f"predicted {kind}"
        factor = units.factor(joint.expected)
        return (f"roughly {factor}", f"{kind} (too uncertain for a range)") if joint.is_rough else (factor, kind)
    apart = diagnosis.plan and all(step.finding != finding.id for step in diagnosis.plan)
    remarks = {"ceiling": [], "what_if": [_what_if(speedup)]}.get(speedup.method, [f"range {gain_range(speedup)}"])
    remarks += ["not part of the plan"] if apart else []
    remarks += ["on its own"] if any(step.finding == finding.id for step in diagnosis.plan[1:]) else []
    return gain(speedup), "predicted " * (speedup.method != "what_if") + "speed-up" + (
        f" ({'; '.join(remarks)})" if remarks else ""
    )


def condition(finding: Finding) -> str:
    """What the headline gain assumes. A plan counts on half of a ceiling."""
    is_halved = finding.plan_gain and finding.speedup and finding.speedup.method == "ceiling"
    return (
        f"it wins half of its ceiling, which assumes that {finding.assumption}"
        if is_halved
        else finding.assumption or ""
    )


def instance_label(finding: Finding) -> str:
    """What the first instance is. A kernel that faults is longer than its faults, and a sync leaves several gaps."""
    labels = LABELS["instance"]
    return str(labels.get(finding.id) or labels.get(finding.cause) or labels["other"])


def labelled_gain(diagnosis: DiagnosisFields, finding: Finding) -> str:
    return (" " if finding.speedup else ": ").join(headline_gain(diagnosis, finding))


def ranges_note(diagnosis: DiagnosisFields) -> str:
    """Why the top of a gain can be past what the stated change, or taking away the whole cost, would give."""
    methods = {own.speedup.method for own in first_findings(diagnosis) if own.speedup}
    return " ".join(note for method, note in _TOPS.items() if method in methods)


def few_steps(diagnosis: DiagnosisFields) -> str:
    """A range allows for doubt about the fix, not for a step that was unlike the others."""
    steps = diagnosis.steps
    if steps is None or steps.count >= MIN_VARYING_STEPS or not any(finding.speedup for finding in diagnosis.findings):
        return ""
    count = units.count(steps.count, "timed step") + main_loop(diagnosis)
    return f"The trace has only {count}, so the gains' ranges leave out how steps vary. Capture more to check them."


def saving(diagnosis: DiagnosisFields, finding: Finding) -> str:
    """What a fix saves in money, with its currency and its period."""
    priced = diagnosis.utilisation.cost if diagnosis.utilisation else None
    amount = units.money(finding.saving_per_hour or 0, priced.currency if priced else None)
    bound = "at most " if finding.speedup and finding.speedup.method == "ceiling" else ""
    gpus = "this GPU runs" if len(diagnosis.devices) == 1 else f"these {len(diagnosis.devices):,} GPUs run"
    return f"{bound}{amount} for each hour that {gpus} now"


def code_place(place: CodePlace) -> str:
    """As in "train.py:12, step"."""
    if place.origin in ("range", "module"):
        return f"the {place.origin} \u201c{place.function}\u201d"
    if place.file is None:
        return f"line {place.line}, {place.function}"
    file = f"the binary {place.file}" if place.origin == "native" else place.file
    return f"{place.function} in {file}" if place.line is None else f"{place.file}:{place.line}, {place.function}"


def places(finding: Finding) -> str:
    return "; ".join(f"{code_place(own.place)} ({units.percent(own.share)})" for own in finding.places)


def facts(diagnosis: DiagnosisFields, finding: Finding) -> list[Fact]:
    """Where its places are ranges, a second split by range, of only the host's part, would seem to contradict them."""
    by_range = f"{Profiler(diagnosis.capture.profiler).range_name}s".lower()
    is_told = finding.places and all(own.place.origin == "range" for own in finding.places)
    return [fact for fact in finding.facts if not (is_told and fact.label.lower() == by_range)]


def own_code(finding: Finding) -> str:
    """The place in the user's code that has most of a finding. Empty if the trace shows only ranges."""
    main = (own.place for own in finding.places[:1] if own.share >= MOST_SHARE)
    return next((code_place(place) for place in main if place.origin != "range"), "")


def thread(instance: Instance) -> str:
    return f"pid {instance.pid}" + ("" if instance.tid is None else f", tid {instance.tid}")
