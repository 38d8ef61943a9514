"""Check a run against its baseline and a `Gate`. A limit passes only on evidence, and for the whole workload."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.comparison.alignment import AGREEMENT
from nsys_diagnose.comparison.identity import is_the_same_work
from nsys_diagnose.comparison.runs import compare_results
from nsys_diagnose.comparison.workload import LIKE_STEP_RATIO, Workload, hiding_places, is_window_chosen, why_unsound
from nsys_diagnose.core import units
from nsys_diagnose.model.causes import CAUSES, CAUSES_INSIDE_GRAPHS, Cause
from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.options import Gate
from nsys_diagnose.model.redaction import REDACTED
from nsys_diagnose.model.result import DiagnosisFields, GateResult

MIN_STEP_COUNT_RATIO = 0.5  # captures of one job differ in length, but one that is far shorter may have died
MIN_OTHER_WORK_SHARE = 0.1  # of the baseline's workload; a run that lacks this much has not done the same job
_NEW_BASELINE = "If that is intended, save this run as the new baseline."

MIN_HIDDEN_SHARE = 0.01  # as for a finding: less is within the noise between two runs
MIN_LOOP_SHARE = 0.02  # of the workload; a few odd steps are no loop of their own
_GRAPHS = "CUDA graphs that were traced whole (capture with --cuda-graph-trace=node)"


def _have_one_window(before: DiagnosisFields, after: DiagnosisFields) -> bool:
    windows = {run.options.get("window", "auto") for run in (before, after)}
    if REDACTED in windows:  # which stands for a range
        return all(window == REDACTED or window.startswith("nvtx:") for window in windows)
    return len(windows) == 1


def _obstacle(before: DiagnosisFields, after: DiagnosisFields, comparison: ComparisonFields) -> str | None:
    for name, run in (("this run", after), ("the baseline", before)):
        if fault := why_unsound(run):
            return f"The gate cannot vouch for {name}: {fault}."
    if not _have_one_window(before, after):
        return "The baseline cannot be checked: it was diagnosed with another --window. Use the same one for both."
    if comparison.speedup is None:
        return f"The baseline cannot be checked. {comparison.summary}"
    if set(comparison.before.gpus) != set(comparison.after.gpus):
        return "The baseline cannot be checked: it ran on another model of GPU."
    window = after.options.get("window", "")
    if comparison.basis == "window" and is_window_chosen(after) and not window.startswith(("nvtx:", REDACTED)):
        return "The baseline cannot be checked: with no steps, a --window in seconds is as long in any run."
    return None


def _work_ratio(comparison: ComparisonFields) -> float:
    """The work in a later step, over that in an earlier one."""
    if comparison.before.items_per_step and comparison.after.items_per_step:
        return comparison.after.items_per_step / comparison.before.items_per_step
    return comparison.work.ratio if comparison.work and comparison.work.status == "matched" else 1.0


def _step_count_ratio(before: Workload, after: Workload, comparison: ComparisonFields) -> float:
    """The later run's steps over the earlier one's, counted in steps of the same work."""
    return after.main_step_count * _work_ratio(comparison) / before.main_step_count


def _step_ratio(before: Workload, after: Workload, comparison: ComparisonFields) -> float:
    """The main loop's later step over its earlier one, for the same work."""
    assert before.run.steps and after.run.steps
    return after.run.steps.mean_ns / _work_ratio(comparison) / before.run.steps.mean_ns


def _workload_ratio(before: Workload, after: Workload, step_ratio: float) -> float:
    """The later workload's time over the earlier one's, for as many steps.

    If the captures differ in length, what lies outside the main loop may happen once or grow with it. The worse counts.
    """
    assert before.run.steps and after.run.steps
    if before.run.steps.count == after.run.steps.count:
        return step_ratio * (after.time_ns / after.run.steps.mean_ns) / (before.time_ns / before.run.steps.mean_ns)
    first_ns = before.main_step_count * before.run.steps.mean_ns
    second_ns = after.main_step_count * after.run.steps.mean_ns
    if_once = first_ns * step_ratio + after.time_ns - second_ns
    if_growing = first_ns * step_ratio * after.time_ns / second_ns
    return max(if_once, if_growing) / before.time_ns


def _slower(before: Workload, after: Workload, comparison: ComparisonFields, limit: float) -> Iterator[str]:
    assert comparison.speedup
    ratio = 1 / comparison.speedup.expected

    def by(time_ratio: float) -> str:
        over = f"over the limit of {units.exact_percent(limit)}"
        return f"{units.exact_percent(time_ratio - 1)} slower than the baseline, {over}"

    if ratio > 1 + limit:
        noise = " Its steps vary enough for that to be noise: capture more of them."
        yield f"The run is {by(ratio)}.{'' if comparison.speedup.high < 1 else noise}"
    elif (
        comparison.basis != "window"
        and round(whole := _workload_ratio(before, after, _step_ratio(before, after, comparison)), 6) > 1 + limit
    ):
        yield f"With its other loops, passes and pauses, the run is {by(whole)}. To check one loop, give --window."
    if (work := comparison.work) and work.status == "doubtful" and ratio <= 1 + limit < ratio / work.ratio:
        less = f"a step may hold {units.percent(work.ratio)} of the baseline's work, and would then be over the limit"
        yield f"The gate cannot vouch for this run: {less}. {_NEW_BASELINE}"


def _other_work(before: Workload, after: Workload, comparison: ComparisonFields) -> str | None:
    """Why a run that is no slower may not have done the baseline's job."""
    work_ratio = _work_ratio(comparison)
    is_step_for_step = (before.run.steps is None) == (after.run.steps is None)  # else the comparison has matched them
    if comparison.basis != "item" and is_step_for_step and not is_the_same_work(before.run, after.run, work_ratio):
        return "its kernels do not show that it does the baseline's work"
    if comparison.basis == "window":
        return None
    count_ratio = _step_count_ratio(before, after, comparison)
    if count_ratio < MIN_STEP_COUNT_RATIO:
        return f"it has only {units.percent(count_ratio)} of the baseline's steps, so it may have stopped early"
    other_share = before.other_work_ns / before.time_ns
    if other_share >= MIN_OTHER_WORK_SHARE and not after.segments and count_ratio < LIKE_STEP_RATIO:
        return f"it lacks the other loops and passes that take {units.percent(other_share)} of the baseline's time"
    return None


def _notes(before: Workload, after: Workload, comparison: ComparisonFields, limit: float) -> Iterator[str]:
    """What a pass does not say."""
    if comparison.speedup and 1 / comparison.speedup.low > 1 + limit:
        yield "The steps vary enough to hide a regression past the limit: capture more of them."
    if comparison.basis == "window":
        return
    if (ratio := _step_count_ratio(before, after, comparison)) < 1 / AGREEMENT:
        yield f"The run has {units.percent(ratio)} of the baseline's steps: check that it ran to its end."
    if before.is_recorded and after.outside_ns - before.outside_ns > max(limit * before.time_ns, before.outside_ns):
        grown = f"{units.duration(before.outside_ns)} to {units.duration(after.outside_ns)}"
        yield f"Set-up, warm-up and teardown went from {grown}, and no limit applies to them."


def check_regression(
    before: DiagnosisFields, after: DiagnosisFields, comparison: ComparisonFields, limit: float
) -> GateResult:
    if obstacle := _obstacle(before, after, comparison):
        return GateResult(passed=False, failures=(obstacle,), notes=())
    earlier, later = Workload(before), Workload(after)
    failures = tuple(_slower(earlier, later, comparison, limit))
    if not failures and (doubt := _other_work(earlier, later, comparison)):
        failures = (f"The gate cannot vouch for this run: {doubt}. {_NEW_BASELINE}",)
    notes = [] if failures else list(_notes(earlier, later, comparison, limit))
    if later.segments and not earlier.is_recorded:
        notes.append("The baseline's result holds only its main loop: save it again to compare whole workloads.")
    return GateResult(passed=not failures, failures=failures, notes=tuple(notes))


class _Totals(NamedTuple):
    """The times of the window or of the whole workload, summed over the GPUs."""

    words: str
    ledger_ns: Counter[str]
    busy_ns: int | None
    graph_ns: int
    """At most this much of the compute is in graphs that were traced whole."""


def _totals(workload: Workload) -> list[_Totals]:
    run = workload.run
    ledger_ns = Counter(run.ledger_ns)
    graph_ns = sum(kernel.total_ns for kernel in run.kernels if kernel.family == Family.GRAPH)
    graph_ns = min(graph_ns, ledger_ns[Cause.COMPUTE])
    window = _Totals("of the time", ledger_ns, sum(device.busy_ns for device in run.devices), graph_ns)
    if not workload.segments:
        return [window]
    if any(warning.code == "graph_level_trace" for warning in run.warnings):
        graph_ns += max(workload.ledger_ns[Cause.COMPUTE] - ledger_ns[Cause.COMPUTE], 0)
    return [window, _Totals("of the whole workload", workload.ledger_ns, workload.busy_ns, graph_ns)]


def _breach(subject: str, seen_ns: int, hiding_ns: dict[str, int], totals: _Totals, limit: float) -> str | None:
    """`hiding_ns` has the time in which more of it could lie unseen, by where that is."""
    total_ns = totals.ledger_ns.total()
    seen = f"{subject} {units.exact_percent(seen_ns / total_ns)} {totals.words}"
    if seen_ns / total_ns > limit:
        return f"{seen}, over the limit of {units.exact_percent(limit)}."
    hidden_ns = sum(hiding_ns.values())
    if hidden_ns >= MIN_HIDDEN_SHARE * total_ns and seen_ns + hidden_ns > limit * total_ns:
        where = max(hiding_ns, key=hiding_ns.__getitem__)
        more = f"up to {units.percent(hidden_ns / total_ns)} more could be hidden in {where}"
        return f"{seen}, but the limit of {units.exact_percent(limit)} cannot be checked: {more}."
    return None


def _idle_breach(totals: _Totals, limit: float) -> str | None:
    if totals.busy_ns is None:
        return "The idle time of the whole workload is not in this saved result: diagnose its trace again."
    idle_ns = totals.ledger_ns.total() - totals.busy_ns
    return _breach("The GPU is idle", idle_ns, {_GRAPHS: totals.graph_ns}, totals, limit)


def _share_breach(run: DiagnosisFields, cause: Cause, totals: _Totals, limit: float) -> str | None:
    others = {Cause.UNEXPLAINED, *hiding_places(run, cause)} - {cause}
    hiding_ns = {f"the time listed as {other.label}": totals.ledger_ns[other] for other in sorted(others)}
    hiding_ns[_GRAPHS] = totals.graph_ns if cause in CAUSES_INSIDE_GRAPHS else 0
    return _breach(f"The share of {cause.label} is", totals.ledger_ns[cause], hiding_ns, totals, limit)


def _share_failures(gate: Gate, workload: Workload) -> Iterator[str]:
    """The first breach of each limit."""
    parts = _totals(workload)
    by_limit = [] if gate.max_idle is None else [[_idle_breach(part, gate.max_idle) for part in parts]]
    for cause, limit in gate.max_share.items():
        by_limit.append([_share_breach(workload.run, CAUSES[cause], part, limit) for part in parts])
    for breaches in by_limit:
        yield from [breach for breach in breaches if breach][:1]


def _step_failure(workload: Workload, limit_ns: int) -> str | None:
    if (steps := workload.run.steps) is None:
        return "The step time cannot be checked: no steps were found. Give --step-marker."
    times_ns = {"A step takes": float(steps.mean_ns)}
    for loop in workload.loops:
        if loop.end_ns - loop.start_ns >= MIN_LOOP_SHARE * workload.time_ns and not loop.judged:
            times_ns[f"In the loop at --window {loop.window}, a step takes"] = loop.step_ns or 0
    times_ns["With the workload's passes and pauses spread over its steps, one takes"] = workload.mean_step_ns or 0
    over = (f"{subject} {units.duration(time_ns)}" for subject, time_ns in times_ns.items() if time_ns > limit_ns)
    return next((f"{text}, over the limit of {units.duration(limit_ns)}." for text in over), None)


def check_gate(gate: Gate, run: DiagnosisFields, baseline: DiagnosisFields | None, redact: bool) -> GateResult:
    workload, notes = Workload(run), list[str]()
    if fault := why_unsound(run):
        why = f" {run.verdict.summary}" if run.verdict.bottleneck in ("inconclusive", "no_gpu_activity") else ""
        return GateResult(passed=False, failures=(f"The gate cannot vouch for this run: {fault}.{why}",), notes=())
    failures = list(_share_failures(gate, workload))
    if gate.max_step_ns is not None:
        failures += filter(None, [_step_failure(workload, gate.max_step_ns)])
    if baseline and gate.max_regression is not None:
        comparison = compare_results(baseline, run, redact=redact)
        checked = check_regression(baseline, run, comparison, gate.max_regression)
        failures += checked.failures
        # Beside a failure that it does not explain, "2 times faster" would read as a second opinion.
        if checked.passed or comparison.outcome == "slower":
            notes += [f"Against the baseline: {comparison.summary}", *comparison.caveats]
        notes += checked.notes
    if not failures and not workload.is_recorded:
        failures.append("The gate cannot vouch for this run: its result holds only one loop. Diagnose its trace again.")
    return GateResult(passed=not failures, failures=tuple(failures), notes=tuple(notes))
