"""The GPU is time-sliced between this program and another."""

from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, all_time_of
from nsys_diagnose.findings.rule import SUSPECT_HOST_SHARE, NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import HostMeanwhile, Shorten
from nsys_diagnose.model.records import Record
from nsys_diagnose.model.trace import COMPUTE_KINDS
from nsys_diagnose.program.like_kernels import stretched_share
from nsys_diagnose.program.window import GpuWindow


def _inside_kernels_ns(gpu: GpuWindow) -> int:
    return (gpu.pieces(Reason.SWITCHED_OUT) & Spans.cover(gpu.ops_of(*COMPUTE_KINDS))).total_ns


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    window = run.window
    inside_ns = sum(map(_inside_kernels_ns, window.gpus))
    away = [gpu.parts.clip(gpu.timeline.switched_out) for gpu in window.gpus]
    count = sum(map(len, away))
    mean_ns = sum(spans.total_ns for spans in away) / count
    switches = f"{units.count(count, 'time')}, for {units.duration(mean_ns)} on average"
    return Recommendation(
        title="Give the program a GPU of its own",
        seen=f"Launched work waited while the GPU ran another process, for {cost.in_words}.",
        why="The GPU's context switches show this program switched out while it had a kernel running or queued.",
        facts=(
            fact("Switched out", switches, switch_count=count, mean_ns=mean_ns),
            time_fact("Inside kernels", window, inside_ns, ", by which the kernels' recorded times are too long"),
        ),
        actions=(
            "Find the other process with `nvidia-smi` (it may be a display server), and move it or this job to "
            "another GPU. On a cluster, ask for a whole GPU, not a time-sliced share.",
            "If the two must share, MPS lets their kernels run side by side, which gains less.",
        ),
        confirm="With the GPU to itself, a new trace with `--gpuctxsw=true` should show almost no switches.",
        fixes=(Shorten(cost.spans(), host=HostMeanwhile.MAY_WAIT),),
        assumption="no other process uses the GPU",
    )


def _not_checkable(run: Needs) -> NotCheckable | None:
    if not (unseen := [gpu for gpu in run.window.gpus if gpu.timeline.contexts.is_empty()]):
        return None
    queued = max(gpu.by_reason[Reason.QUEUED] / max(gpu.parts.total_ns, 1) for gpu in unseen)
    is_suspect = max(queued, *map(stretched_share, unseen)) >= SUSPECT_HOST_SHARE
    signs = " Queued work waits, or some kernels run far longer than usual." * is_suspect
    return NotCheckable(f"Context switches were not recorded.{signs}", Record.GPU_SLICES, is_suspect)


RULE = LedgerRule(
    "shared-gpu",
    "Shared GPU",
    Cause.DEVICE_WAIT,
    _recommend,
    _not_checkable,
    root_cause=all_time_of(Reason.SWITCHED_OUT, "given to another process"),
    outside_graphs=True,
)
