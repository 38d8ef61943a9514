"""Step times, their ledgers, and the steps that are slower than the rest."""

import re
from collections import Counter

import numpy as np

from nsys_diagnose import patterns
from nsys_diagnose.arrays import Ints, groups
from nsys_diagnose.causes import Cause
from nsys_diagnose.result import SlowSteps, StepGroup, Steps
from nsys_diagnose.rules.unified_memory import faulting_ns
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.windows import Scope
from nsys_diagnose.trace import OsKind

MAX_GROUPS = 400  # bars that a chart can show; longer runs are summed in equal groups
SLOW_RATIO = 1.3  # a step this much over the usual one has met something
USUAL_QUANTILE = 0.25  # with two loader workers every other step is slow, so the median would be no baseline
OUTLIER_RATIO = 2  # over the median, for a slow step that stands alone
MIN_EXCESS_SHARE = 0.005  # of all steps' time; smaller excesses are jitter
MIN_RECURRENCES = 3  # any two slow steps are some interval apart
PERIODIC_SHARE = 0.65  # of the excess must fall on the beat, and of the beats must be slow
MAX_PERIODS = 65  # intervals tried, besides the commonest distances; loaders rarely have more workers
MAX_OUTLIERS = 5  # named one by one; the chart shows the rest
TELLING_SHARE = 0.5  # of the excess: a range or OS call that covers this much names it

_LOOKS_LIKE = {
    Cause.DATA_STALL: "the loader's queue ran dry",
    Cause.COMMUNICATION: "a late rank, or a slow exchange",
    Cause.ALLOCATION: "the allocator's cache missed",
    Cause.INITIALIZATION: "a new kernel or shape was loaded or compiled",
    Cause.PROFILER: "the profiler flushed its buffers",
}


def _series(edges_ns: Ints, times_ns: dict[Cause, Ints], first: int) -> tuple[StepGroup, ...]:
    count = len(edges_ns) - 1
    firsts = np.arange(0, count, -(-count // MAX_GROUPS))
    sums_ns = {cause.value: np.add.reduceat(time_ns, firsts) for cause, time_ns in times_ns.items() if time_ns.any()}
    return tuple(
        StepGroup(
            first=first + int(step),
            count=int(size),
            start_ns=int(edges_ns[step]),
            ledger_ns={cause: int(time_ns[row]) for cause, time_ns in sums_ns.items()},
        )
        for row, (step, size) in enumerate(zip(firsts, np.diff(firsts, append=count), strict=True))
    )


def _explanation(study: Study, scope: Scope, steps: Spans, cause: Cause, excess_ns: int, every: int | None) -> str:
    if cause == Cause.DATA_STALL and every:
        return f"loader workers: {every} of them would deliver their batches together, and then all be busy"
    labels: Counter[str] = Counter()
    writing_ns = 0
    for team in study.timeline.threads.teams:
        writing_ns += (study.timeline.host.os_time(team[0], OsKind.WRITE) & steps).total_ns
        labels |= study.timeline.threads.time_by_label(team[0], steps)
    for name, pattern in patterns.OCCASIONAL_WORK.items():
        matching = {label: time_ns for label, time_ns in labels.items() if re.search(pattern, label, re.I)}
        if sum(matching.values()) >= TELLING_SHARE * excess_ns:
            return f"{name}, in \u201c{study.names.range(max(sorted(matching), key=labels.__getitem__))}\u201d"
    if writing_ns >= TELLING_SHARE * excess_ns:
        return "file writes, as for a checkpoint"
    if faulting_ns(study, steps) >= TELLING_SHARE * excess_ns:
        return "page faults on managed memory"
    if cause == Cause.COMPUTE:
        return "extra GPU work, as for an evaluation or a larger input"
    if cause == Cause.HOST_CODE:
        idle = scope.timeline.ledger.within_cause(cause, steps)
        for team in study.timeline.threads.teams:
            for label, time_ns in sorted(study.timeline.threads.time_by_label(team[0], idle).items()):
                if time_ns >= TELLING_SHARE * excess_ns and scope.loop and label != scope.loop.period.marker:
                    return f"host code in \u201c{study.names.range(label)}\u201d"
        return "unnamed host code" + (", as for garbage collection or logging" if every else "")
    return _LOOKS_LIKE.get(cause, "a one-off" if every is None else "periodic work")


def _recurring(steps: Ints, excess_ns: Ints, step_count: int) -> tuple[int, Ints] | None:
    """The longest interval at which slow steps recur, and the steps that keep to it."""
    distances, counts = np.unique(np.diff(steps), return_counts=True)
    candidates = {*distances[np.argsort(-counts, kind="stable")[:MAX_PERIODS]].tolist(), *range(2, MAX_PERIODS)} - {1}
    for every in sorted(candidates, reverse=True):
        sums_ns = np.bincount(steps % every, excess_ns)
        on_beat = steps[steps % every == np.argmax(sums_ns)]
        recurs = len(on_beat) >= max(MIN_RECURRENCES, PERIODIC_SHARE * (step_count // every))
        if recurs and sums_ns.max() >= PERIODIC_SHARE * sums_ns.sum():
            return every, on_beat
    return None


def _slow(study: Study, scope: Scope, times_ns: dict[Cause, Ints], first: int) -> tuple[SlowSteps, ...]:
    edges_ns, causes = scope.edges_ns, list(times_ns)
    length_ns = np.diff(edges_ns)
    usual_ns = np.quantile(length_ns, USUAL_QUANTILE)
    is_slow = length_ns > SLOW_RATIO * usual_ns
    table_ns = np.array(list(times_ns.values()))
    extra_ns = table_ns[:, is_slow] - np.median(table_ns[:, ~is_slow], axis=1, keepdims=True)
    slow, periodic, alone = np.flatnonzero(is_slow), [], []
    for index, rows in groups(np.argmax(extra_ns, axis=0)):
        if recurring := _recurring(slow[rows], (length_ns[slow[rows]] - usual_ns).astype(np.int64), len(length_ns)):
            periodic.append((recurring[1], causes[index], recurring[0]))
        else:
            outliers = slow[rows][length_ns[slow[rows]] > OUTLIER_RATIO * np.median(length_ns)]
            alone += [(step, causes[index]) for step in outliers]
    alone.sort(key=lambda item: (-length_ns[item[0]], item[0]))
    found = []
    typical_ns = np.median(length_ns[~is_slow])
    for steps, cause, every in [*periodic, *((np.array([step]), cause, None) for step, cause in alone[:MAX_OUTLIERS])]:
        excess_ns = int(length_ns[steps].sum() - typical_ns * len(steps))
        if excess_ns >= MIN_EXCESS_SHARE * length_ns.sum():
            spans = Spans.of(edges_ns[steps], edges_ns[steps + 1])
            found.append(
                SlowSteps(
                    first=first + int(steps[0]),
                    count=len(steps),
                    every=every,
                    start_ns=int(edges_ns[steps[0]]),
                    excess_ns=excess_ns,
                    cause=cause.value,
                    explanation=_explanation(study, scope, spans, cause, excess_ns, every),
                )
            )
    return tuple(sorted(found, key=lambda slow_steps: -slow_steps.excess_ns))


def steps(study: Study) -> Steps | None:
    scope = study.leader
    if scope is None or scope.loop is None:
        return None
    length_ns, times_ns = np.diff(scope.edges_ns), scope.timeline.ledger.between(scope.edges_ns)
    first = int(np.searchsorted(scope.loop.starts_ns, scope.edges_ns[0]))
    marker = scope.loop.period.marker
    return Steps(
        count=len(length_ns),
        mean_ns=round(float(length_ns.mean())),
        median_ns=round(float(np.median(length_ns))),
        min_ns=int(length_ns.min()),
        max_ns=int(length_ns.max()),
        source=scope.loop.source,
        marker=study.names.range(marker) if scope.loop.source == "nvtx" else study.short_names[marker],
        device=scope.timeline.gpu.key,
        series=_series(scope.edges_ns, times_ns, first),
        slow=_slow(study, scope, times_ns, first),
    )
