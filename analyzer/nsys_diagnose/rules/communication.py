"""Collectives, peer copies and MPI calls that no compute hides."""

from dataclasses import replace

from nsys_diagnose import units
from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.rules.base import MOSTLY, Blind, Draft, Rule, fact, in_framework
from nsys_diagnose.rules.evidence import breakdown, by_event, by_range
from nsys_diagnose.study import PLAIN_CUDA, Study
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.transfers import DURATION_NS
from nsys_diagnose.trace import OpKind

ENOUGH_COMPUTE = 0.5  # of the cost; with less compute than this to hide behind, overlap is not the remedy

_OVERLAP = {
    "PyTorch": ("Start the collective with `async_op=True`, do independent work, and only then call `wait()`.",),
    "JAX": ("Turn on XLA's latency-hiding scheduler, and shard so that fewer collectives lie on the critical path.",),
    PLAIN_CUDA: (
        "Compute the boundary first, exchange it on a second stream (or with `MPI_Isend` and `MPI_Irecv`), and "
        "compute the interior meanwhile.",
    ),
}
_GRADIENTS = (
    "For gradients, let `DistributedDataParallel` reduce during the backward pass (tune `bucket_cap_mb`), and use "
    "`no_sync()` on all but the last micro-batch.",
)
_SHRINK = (
    "Check that ranks arrive together: a collective's time includes waiting for the slowest.",
    "Send less, and less often: lower precision, larger messages, more work on each GPU between exchanges.",
)


def _waiting_ns(study: Study) -> int:
    """Exposed time in collectives before the last rank had arrived."""
    waits, total_ns = study.meetings.drop_nulls("met_ns").with_columns(end_ns="met_ns"), 0
    for scope in study.scopes:
        exposed = scope.timeline.ledger.pieces[Reason.COLLECTIVE].clip(scope.window)
        total_ns += (exposed & Spans.cover(waits.filter(gpu=scope.timeline.index))).total_ns
    return total_ns


def _for_late_ranks(study: Study, draft: Draft, waiting_ns: int) -> Draft:
    """Faster links do nothing for time spent waiting. Where another finding is the cause, the gain is that one's."""
    idle_ns = max(study.time_ns(cause) for cause in (Cause.DATA_STALL, Cause.HOST_CODE, Cause.SYNC, Cause.H2D_TRANSFER))
    elsewhere = idle_ns * (len(study.scopes) - 1) >= MOSTLY * waiting_ns
    return replace(
        draft,
        title="Make the ranks arrive together",
        facts=(
            fact("Waiting for the last rank", study.amount(waiting_ns)),
            fact(
                "Speed-up",
                "none of its own: it is in that of the finding that makes a rank late" if elsewhere else None,
            ),
            *draft.facts,
        ),
        actions=("Mend what holds up the late rank (see Across ranks), or share the work out more evenly.",),
        fixes=(),
        removable=waiting_ns / study.time_ns(Cause.COMMUNICATION),
        assumption=None if elsewhere else "no rank waits for another",
    )


def _draft(study: Study) -> Draft:
    draft, waiting_ns = _transfer_draft(study), _waiting_ns(study)
    return (
        _for_late_ranks(study, draft, waiting_ns) if waiting_ns > MOSTLY * study.time_ns(Cause.COMMUNICATION) else draft
    )


def _transfer_draft(study: Study) -> Draft:
    cost_ns, ops = study.time_ns(Cause.COMMUNICATION), study.ops(OpKind.COLLECTIVE, OpKind.PEER)
    times_ns = {
        study.short_names[name]: time_ns for name, time_ns in ops.group_by("name").agg(DURATION_NS.sum()).iter_rows()
    }
    total_ns, host_ns = sum(times_ns.values()), study.time_ns(Reason.HOST_COLLECTIVE)
    hidden = 1 - min(study.time_ns(Reason.COLLECTIVE) / total_ns, 1) if total_ns else None
    overlap = study.time_ns(Cause.COMPUTE) >= ENOUGH_COMPUTE * cost_ns
    reducing = 2 * sum(time_ns for name, time_ns in times_ns.items() if "AllReduce" in name) > total_ns
    hiding = (_GRADIENTS if reducing and study.framework == "PyTorch" else ()) + in_framework(study, _OVERLAP)
    return Draft(
        title="Overlap communication with compute" if overlap else "Spend less time communicating",
        seen=f"Communication held up the GPU for {study.amount(cost_ns)}.",
        why=(
            "A collective or peer copy ran, or the launching thread was in a communication call, with no compute "
            "beside it. This includes time spent waiting for slower ranks."
        ),
        facts=(
            fact("On the GPU", breakdown(times_ns, total_ns)),
            fact(
                "Hidden behind compute", None if hidden is None else f"{units.percent(hidden)} of the time on the GPU"
            ),
            fact("On the host", study.amount(host_ns) if host_ns else None),
            fact("MPI calls", by_event(study, study.trace.mpi_calls, Reason.HOST_COLLECTIVE)),
            fact("NVTX ranges", by_range(study, Reason.HOST_COLLECTIVE)),
        ),
        actions=hiding + _SHRINK[:1] if overlap else _SHRINK,
        confirm="Run one rank alone on the same share of the work: its step is the time with no communication.",
        fixes=(Fix(FixKind.OVERLAP, "comm") if overlap else Fix(FixKind.COMM, factor=2),),
        assumption="communication runs beside other work" if overlap else "communication takes half the time",
    )


def _blind(study: Study) -> Blind | None:
    if study.may_hide_mpi:
        return Blind("Several processes run, and some of their host time could be untraced MPI.", "--trace=cuda,mpi")
    return None


RULE = Rule("communication", "Exposed communication", Cause.COMMUNICATION, _draft, _blind)
