"""The GPU copies or clears its own memory instead of computing."""

from nsys_diagnose import units
from nsys_diagnose.causes import Cause
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.rules.base import Draft, Rule, fact, in_framework
from nsys_diagnose.study import PLAIN_CUDA, Study
from nsys_diagnose.timeline.transfers import DURATION_NS, total_bytes
from nsys_diagnose.trace import OpKind

_ACTIONS = {
    "PyTorch": (
        "Look for `clone()`, `copy_()` and `contiguous()` on large tensors; write in place or with `out=`.",
        "Use `zero_grad(set_to_none=True)`, and `gradient_as_bucket_view=True` in `DistributedDataParallel`.",
    ),
    "JAX": ("Pass `donate_argnums` to `jax.jit`, so that outputs reuse the inputs' buffers.",),
    PLAIN_CUDA: ("Swap pointers instead of copying buffers, and let the kernel that uses a buffer clear it.",),
}


def _volume(study: Study, kind: OpKind) -> str | None:
    ops = study.ops(kind)
    time_ns = ops.select(DURATION_NS.sum()).item()
    return f"{ops.height:,}, of {units.size(total_bytes(ops))} in {units.duration(time_ns)}" if ops.height else None


def _draft(study: Study) -> Draft:
    return Draft(
        title="Copy and clear less on the GPU",
        seen=f"Device-to-device copies and memsets took {study.amount(study.time_ns(Cause.DEVICE_MEMORY))}.",
        why="They ran with no kernel beside them.",
        facts=(fact("Copies", _volume(study, OpKind.DEVICE_COPY)), fact("Memsets", _volume(study, OpKind.MEMSET))),
        actions=in_framework(study, _ACTIONS),
        confirm="In a new trace, the table of transfers should show fewer device-to-device bytes.",
        fixes=(Fix(FixKind.D2D, factor=2),),
        assumption="half of these copies and memsets go",
    )


RULE = Rule("device-memory", "Device copies and memsets", Cause.DEVICE_MEMORY, _draft)
