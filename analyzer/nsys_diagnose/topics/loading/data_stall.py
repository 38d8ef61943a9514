"""The GPU waits for its next batch."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.events.idle.stalls import FETCH, OFF_CPU, PREP, UNKNOWN, WORKERS, split_stalls
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import breakdown, fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, needs_calls
from nsys_diagnose.findings.missing_records import usual_trace
from nsys_diagnose.findings.rule import (
    MAJORITY_SHARE,
    MIN_ACTION_SHARE,
    MIN_FINDING_SHARE,
    MIN_STATED_DOUBT,
    SUSPECT_HOST_SHARE,
    NotCheckable,
    Recommendation,
)
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import ByScenario, Fix, FixKind, halved
from nsys_diagnose.model.nesting import ThreadRanges
from nsys_diagnose.model.result import Confidence, Fact
from nsys_diagnose.model.trace import THREADS_PER_PID, OpKind, OsKind
from nsys_diagnose.program.copies import total_bytes
from nsys_diagnose.program.slow_steps import share_without
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.replay.loader_limits import LoaderLimits, worker_pids
from nsys_diagnose.topics.loading import restarts
from nsys_diagnose.topics.loading.advice import LoaderNeeds, workers_needed
from nsys_diagnose.topics.loading.restarts import restart_share

RESTART_WON = ByScenario(0.5, 0.8, 1)  # the first batch of an epoch still has to be loaded
_KINDS = {
    WORKERS: "waiting for workers",
    FETCH: "fetch (file or network reads)",
    PREP: "prep (CPU work on the launching thread)",
    OFF_CPU: "off the CPU (as when waiting for workers, storage or the GIL)",
    UNKNOWN: "not shown by this trace",
}
_SLOW_WORKERS = "The workers spend {} of this time in file reads: stage the data on a local disk, in large shards."
_NO_WORKERS = "The `DataLoader` has no workers, so the launching thread loads each batch: give it `num_workers`."
_BEFORE_UPLOAD = (
    "Most of this lies outside the range in which the thread waits for the loader's workers, so more of them would "
    "not help: shorten what the loop does before it uploads a batch."
)
_THINNER = "Make batches smaller on the host: keep samples in 8 or 16 bits, and convert and normalise on the GPU."
_OR_HOST_CODE = "That is inferred from the upload after each gap, and could be other host work."
_STORAGE = "Read from faster storage: stage the data on a local disk, and pack small files into large shards."


def _rates(window: Window, limits: LoaderLimits) -> tuple[Fact | None, ...]:
    if not window.step_ns:
        return ()
    rate, batch_bytes = units.SECOND / window.step_ns, window.per_step(total_bytes(window.ops(OpKind.H2D))) or 0

    def pace(label: str, steps_per_s: float) -> Fact | None:
        shown = float(f"{steps_per_s:.3g}")
        value = f"{shown:,.4g} steps/s" + (f" ({units.rate(shown * batch_bytes)})" if batch_bytes else "")
        return fact(label, value, steps_per_s=steps_per_s, bytes_per_s=steps_per_s * batch_bytes or None)

    # The loop's rate is the loader's only if that never pauses, which few traces show.
    fed_share = min(limits.fed_share, share_without(window, [Cause.DATA_STALL]))
    return pace("The loop runs at", rate), pace("The GPU could take", rate / fed_share)


def _next_limit(limits: LoaderLimits) -> Fact | None:
    """What keeps more workers from closing the whole gap."""
    if limits.short_of_cores and limits.cpus and limits.load:
        value = f"the job's {units.count(limits.cpus, 'logical CPU')}, of which {limits.load:.1f} are busy already"
        return fact("The next limit", value, cpu_count=limits.cpus, busy_cpus=limits.load)
    if limits.floor().expected > limits.fed_share and limits.serial_share:
        value = f"one helper thread, such as the one that pins batches, runs {units.percent(limits.serial_share)} "
        value += "of the time already, and its work grows with the rate of batches"
        return fact("The next limit" if limits.speedup() > 1 else "The limit", value, busy_share=limits.serial_share)
    return None


def _loader_ranges(run: LoaderNeeds, cost: TimeCost) -> Fact | None:
    """What the loader's own threads were in while they were waited for. Of nested ranges, the inner ones."""
    stalls = Spans.merge(spans for _, spans in run.evidence.idle_by_thread(cost, [Reason.LOADER_THREAD]))
    if not len(stalls):
        return None
    ranges = catalogue.named(run.timeline.host.ranges, "label", catalogue.LOADER_RANGE)
    flat = ThreadRanges(ranges).flat
    time_ns = stalls.covered_between(flat.start_ns, flat.end_ns)
    totals = pl.DataFrame({"label": ranges["label"].gather(flat.tag), "time_ns": time_ns}).filter(time_ns > 0)
    shown_ns = {names.range(label): total_ns for label, total_ns in totals.group_by("label").sum().rows()}
    return breakdown("The loader's threads were in", shown_ns, stalls.total_ns, quote=True)


def _confidence(cost: TimeCost, kind: str) -> tuple[Confidence, str]:
    if cost.is_mostly(Reason.LOADER_NAMED):
        return "measured", "With nothing queued, the launching thread was inside a range that names data loading."
    if cost.time_ns(Reason.LOADER_THREAD) >= cost.time_ns(Reason.LOADER_PATTERN):
        return "likely", "The launching thread issued nothing until a loader's own thread had finished a batch."
    pattern = (
        "Each gap ends in an upload of recurring size that opens a repeating kernel sequence, as a batch does, "
        "and the launching thread issued nothing meanwhile. "
    )
    if kind in (WORKERS, FETCH):
        return "likely", f"{pattern}The OS trace shows it {'blocked' if kind == WORKERS else 'reading'}."
    return "inferred", f"{pattern}No range or OS call confirms it: other host work before the upload looks the same."


def _workers_read_share(run: LoaderNeeds, waits: list[tuple[int, Spans]]) -> float:
    """While they are waited for, the share of the time in which the average worker process reads."""
    pids, waited = worker_pids(run.window, run.timeline), Spans.merge(spans for _, spans in waits)
    main_threads = (pid * THREADS_PER_PID + run.capture.recorded_pid(pid) for pid in pids)
    reading_ns = sum((waited & run.activity.os_time(thread, OsKind.READ)).total_ns for thread in main_threads)
    return reading_ns / max(waited.total_ns * len(pids), 1)


def _has_no_workers(run: LoaderNeeds, cost: TimeCost) -> bool:
    inline = catalogue.named(run.timeline.host.ranges, "label", catalogue.INLINE_LOADER_RANGE)
    return run.evidence.share_in(cost, inline, *Cause.DATA_STALL.reasons) >= MAJORITY_SHARE


def _is_outside_the_loader(run: LoaderNeeds, cost: TimeCost) -> bool:
    return cost.is_mostly(Reason.LOADER_PATTERN) and len(run.activity.worker_waits) > 0


def _actions(
    run: LoaderNeeds, cost: TimeCost, stalls: Mapping[str, list[tuple[int, Spans]]], kind: str
) -> tuple[str, ...]:
    if _is_outside_the_loader(run, cost):
        return (_BEFORE_UPLOAD,)
    advice = run.loader_advice
    workers = _NO_WORKERS if _has_no_workers(run, cost) else advice.more_workers
    if kind == FETCH:
        return _STORAGE, workers
    if (reading := _workers_read_share(run, stalls.get(WORKERS, []))) >= MAJORITY_SHARE:
        return _SLOW_WORKERS.format(units.percent(reading)), workers
    # Workers that are waited for, and do not read, are computing. Of any other stall the trace does not say.
    computes = kind == PREP or (kind == WORKERS and (run.timeline.host.os_calls.height or run.loader_limits.load))
    return (workers, advice.cheaper) if computes else (workers,)


def _recommend(run: LoaderNeeds, cost: TimeCost) -> Recommendation:
    limits = run.loader_limits
    stalls = grouped(
        (kind, (thread, part))
        for thread, spans in run.evidence.idle_by_thread(cost, Cause.DATA_STALL.reasons)
        for kind, part in split_stalls(run.timeline, run.activity, thread, spans).items()
    )
    times_ns = Counter({kind: sum(spans.total_ns for _, spans in parts) for kind, parts in stalls.items()})
    kind = max(_KINDS, key=lambda kind: times_ns[kind])
    confidence, why = _confidence(cost, kind)
    reasons = Cause.DATA_STALL.reasons
    inline, is_outside = kind in (PREP, FETCH) or _has_no_workers(run, cost), _is_outside_the_loader(run, cost)
    in_threads = cost.is_mostly(Reason.LOADER_THREAD)  # whose number, and how busy they are, is not worked out
    restarting, between = restart_share(run, cost, *reasons), restarts.outside_the_window(run)
    keep_alive = (restarts.ACTION,) if restarting >= MIN_ACTION_SHARE else (restarts.BETWEEN_LOOPS,) * bool(between)
    proposed = Recommendation(
        title="Shorten the work before each batch's upload" if is_outside else "Speed up data loading",
        seen=f"The GPU waited for input for {cost.in_words}.",
        why=why,
        confidence=confidence,
        facts=(
            breakdown("Kind of stall", {_KINDS[kind]: time_ns for kind, time_ns in times_ns.items()}, cost.total_ns)
            if set(+times_ns) != {UNKNOWN}
            else None,
            run.evidence.by_range(cost, *reasons),
            run.evidence.by_event(cost, "OS calls", run.timeline.host.os_calls, *reasons),
            _loader_ranges(run, cost),
            run.evidence.gil_signs(cost, *reasons),
            *(() if is_outside else _rates(run.window, limits)),
            workers_needed(limits, inline=inline) if limits.speedup() > 1 and not (is_outside or in_threads) else None,
            _next_limit(limits),
            between or restarts.first_batches(run),
        ),
        frames=run.hot_frames.during(stalls.get(kind, ()), helpers=kind in (WORKERS, OFF_CPU)),
        actions=(*_actions(run, cost, stalls, kind), *keep_alive),
        confirm="Feed one cached batch over and over: the steps that wait should get shorter by this wait.",
        fixes=limits.fixes(),
        assumption="this wait goes" if is_outside else "the loader gets enough workers to keep up",
    )
    if (doubt := run.evidence.loader_doubt(cost, Reason.LOADER_PATTERN)) >= MIN_STATED_DOUBT:
        proposed = replace(proposed, confidence="inferred", other_reading=_OR_HOST_CODE)
    if doubt:
        proposed = replace(proposed, fixes=limits.fixes_in_doubt(doubt))
    if restarting >= MAJORITY_SHARE:
        forking = f"{units.percent(restarting)} of this wait lies in gaps in which the thread starts or reaps a process"
        return replace(
            proposed,
            title=restarts.TITLE,
            facts=(fact("Restarts", forking, share=restarting), *proposed.facts[:3]),
            actions=(restarts.ACTION,),
            confirm="In a new trace, the gap at the start of each epoch should be about as long as loading one batch.",
            fixes=(
                Fix(
                    FixKind.DATA,
                    floor=ByScenario(*(1 - won * restarting * cost.share(Cause.DATA_STALL) for won in RESTART_WON)),
                ),
            ),
            assumption="the workers are started once",
        )
    if limits.floor().expected >= 1:
        # More workers would only queue up behind the same thread.
        return replace(
            proposed,
            title="Reduce the load on the data loader's busiest thread",
            actions=(_THINNER,),
            fixes=(halved(FixKind.DATA),),
            basis=Basis.ASSUMED,
            assumption="that thread has half as much to do",
        )
    return proposed


def _not_checkable(run: LoaderNeeds) -> NotCheckable | None:
    host, host_share = run.timeline.host, run.costs.rest.share(Cause.HOST_CODE)
    is_annotated = catalogue.named(host.ranges, "label", catalogue.LOADER_RANGE).height > 0
    if is_annotated or (host.ranges.height and host.os_calls.height) or host_share < MIN_FINDING_SHARE:
        return needs_calls(run)
    reason = "No wait for a batch was found, but some of the host code could be loading data."
    if host.os_calls.height:
        return NotCheckable(f"{reason} A range around the loading would tell.")
    return NotCheckable(reason, usual_trace(run.capture), is_wanted=host_share >= SUSPECT_HOST_SHARE)


RULE = LedgerRule("data-stall", "Data stall", Cause.DATA_STALL, _recommend, _not_checkable)
