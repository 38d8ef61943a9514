"""The job has too few CPUs: its launching thread is preempted, or its loader cannot have more workers."""

import math

from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import amount, fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, RootCause
from nsys_diagnose.findings.missing_records import needs_sampling
from nsys_diagnose.findings.rule import MAJORITY_SHARE, SUSPECT_HOST_SHARE, NotCheckable, Recommendation, Variant
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import WORTHWHILE, Fix, FixKind, HostTime
from nsys_diagnose.model.records import Record
from nsys_diagnose.model.result import Fact
from nsys_diagnose.replay.loader_limits import BUSY_SPEED
from nsys_diagnose.topics.loading import restarts
from nsys_diagnose.topics.loading.advice import LoaderNeeds, workers_needed
from nsys_diagnose.topics.loading.restarts import restart_share

_CAUSES = (Cause.HOST_CODE, Cause.DATA_STALL)
_ALLOCATE = (
    "Ask for more CPUs: `--cpus-per-task` in Slurm (for `srun` too), `--cpuset-cpus` in Docker, or a wider `taskset`. "
    "`nproc` inside the job shows how many it has."
)
_LARGER_MACHINE = "Run on a machine with more CPU cores for each GPU."
_AFFINITY = (
    "Give each launching thread a core of its own. Check the launcher's binding (`mpirun --bind-to`, "
    "`srun --cpu-bind`), which can put all of a rank's threads on one core."
)
_FEWER_THREADS = "Lower `OMP_NUM_THREADS` and the number of workers until the busy threads fit the CPUs."
_OTHER_JOBS = "The job is not confined to a few CPUs, so look for other jobs on the machine, with `top`."


def _spans(run: LoaderNeeds, rest: TimeCost) -> dict[int, Spans]:
    """A loader that is short of cores has one stall with one cause, although a part could go without more of them."""
    needs_cores = (
        run.loader_limits.short_of_cores and restart_share(run, rest, *Cause.DATA_STALL.reasons) < MAJORITY_SHARE
    )
    return rest.spans(Reason.PREEMPTED, *[Cause.DATA_STALL] * needs_cores)


def _cpus_fact(cpus: int, load: float, machine_cpus: int | None) -> Fact | None:
    machine = f" of the machine's {machine_cpus:,}" if machine_cpus and machine_cpus > cpus else ""
    value = f"{cpus:,}{machine}, of which {load:.1f} were busy on average"
    return fact("Logical CPUs that the job had", value, cpu_count=cpus, busy_cpus=load, machine_cpus=machine_cpus)


def _thread_fact(activity: HostActivity, thread: int, span: Span) -> Fact | None:
    running, preempted, blocked = (time_ns / span.length_ns for time_ns in activity.scheduling.times(thread, span))
    value = f"runs {units.percent(running)} of the time, waits for a CPU {units.percent(preempted)} of it, "
    value += f"and is blocked {units.percent(blocked)} of it"
    return fact("The launching thread", value, running_share=running, preempted_share=preempted, blocked_share=blocked)


def _for_loader(run: LoaderNeeds, cost: TimeCost) -> Recommendation:
    limits = run.loader_limits
    assert limits.cpus and limits.load
    speedup = limits.speedup(more_cores=True)
    needed = math.ceil(limits.load * speedup / BUSY_SPEED.expected)
    gain = limits.speedup()
    best = 1 / max(limits.fed_share, limits.floor().optimistic)
    with_these = f"at best {units.factor(best)} as fast" if best >= WORTHWHILE else "no faster"
    with_these = f"only about {units.factor(gain)} as fast" if gain >= WORTHWHILE else with_these
    between = restarts.outside_the_window(run)
    return Recommendation(
        title="Give the job more CPU cores, and the loader more workers",
        seen=(
            f"The GPU waited for input for {cost.in_words}, and the job's "
            f"{units.count(limits.cpus, 'logical CPU')} would let it load {with_these}."
        ),
        why=(
            "Scheduling events show every thread of the job on the same few CPUs, as when an allocation or an "
            "affinity mask confines it. More workers would soon use them up."
            if limits.confined
            else "The loader keeps much of the machine busy already. More workers would soon use it up."
        ),
        confidence="likely",
        facts=(
            _cpus_fact(limits.cpus, limits.load, run.capture.cpu_cores),
            fact(
                "Logical CPUs to close the gap",
                f"about {needed}, and more if other fixes shorten the step",
                cpus_needed=needed,
            ),
            workers_needed(limits, more_cores=True),
            run.evidence.by_range(cost, *Cause.DATA_STALL.reasons),
            between or restarts.first_batches(run),
        ),
        actions=(
            _ALLOCATE if limits.confined else _LARGER_MACHINE,
            run.loader_advice.more_workers,
            run.loader_advice.cheaper,
            *[restarts.BETWEEN_LOOPS] * bool(between),
        ),
        confirm="Double the CPUs and the workers for one run: the step should take little more than half as long.",
        fixes=(*limits.fixes(more_cores=True), Fix(FixKind.HOST, HostTime.PREEMPTED)),
        variants=(Variant("More workers alone, on the CPUs that it has", limits.fixes()),),
        assumption=f"the job gets the CPUs and workers to keep up: about {needed} logical CPUs, with no other fix",
    )


def _for_launcher(run: LoaderNeeds, cost: TimeCost) -> Recommendation:
    thread, _ = max(run.evidence.idle_by_thread(cost, [Reason.PREEMPTED]), key=lambda item: item[1].total_ns)
    span = run.window.gpus[0].parts.longest
    use = run.activity.scheduling.use(thread, span)
    confined = use is not None and use.confined
    return Recommendation(
        title="Give the launching thread a CPU core of its own",
        seen=f"The GPU waited for a thread that had no CPU for {amount(run.window, cost.time_ns(Reason.PREEMPTED))}.",
        why="With nothing queued, scheduling events show the launching thread ready to run, and another on its CPU.",
        facts=(
            _thread_fact(run.activity, thread, span),
            _cpus_fact(use.cpus, use.load, run.capture.cpu_cores) if use and confined else None,
        ),
        actions=(_AFFINITY, _FEWER_THREADS, _ALLOCATE) if confined else (_FEWER_THREADS, _OTHER_JOBS),
        confirm="Run once on a quiet machine with no binding (`--bind-to none`), and compare step times.",
        fixes=(Fix(FixKind.HOST, HostTime.PREEMPTED),),
        assumption="the launching thread runs whenever it is ready",
    )


def _recommend(run: LoaderNeeds, cost: TimeCost) -> Recommendation:
    if run.loader_limits.short_of_cores and cost.time_ns(Cause.DATA_STALL) >= cost.time_ns(Reason.PREEMPTED):
        return _for_loader(run, cost)
    return _for_launcher(run, cost)


def _not_checkable(run: LoaderNeeds) -> NotCheckable | None:
    if run.activity.scheduling.recorded:
        return None
    reason = "Only scheduling events show which CPUs the job had."
    is_wanted = run.window.share(*_CAUSES) >= SUSPECT_HOST_SHARE
    if run.timeline.cpu_samples.height:
        return NotCheckable(reason, Record.CPU_SLICES, is_wanted)
    return needs_sampling(reason, run.capture, is_wanted)  # which brings scheduling events with it


RULE = LedgerRule(
    "cpu-contention",
    "CPU contention",
    Cause.HOST_CODE,
    _recommend,
    _not_checkable,
    root_cause=RootCause("due to a lack of CPU cores", _CAUSES, _spans),
)
