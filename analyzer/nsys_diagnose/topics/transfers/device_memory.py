"""The GPU copies or clears its own memory instead of computing."""

import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.missing_records import needs_copies
from nsys_diagnose.findings.rule import Recommendation
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.copies import DURATION_NS, total_bytes
from nsys_diagnose.program.description import PLAIN_CUDA

_ACTIONS = {
    "PyTorch": (
        "Look for `clone()`, `copy_()` and `contiguous()` on large tensors; write in place or with `out=`.",
        "Use `zero_grad(set_to_none=True)`, and `gradient_as_bucket_view=True` in `DistributedDataParallel`.",
    ),
    "JAX": ("Pass `donate_argnums` to `jax.jit`, so that outputs reuse the inputs' buffers.",),
    PLAIN_CUDA: ("Swap pointers instead of copying buffers, and let the kernel that uses a buffer clear it.",),
}


def _volume(label: str, ops: pl.DataFrame) -> Fact | None:
    size_bytes, time_ns = total_bytes(ops), ops.select(DURATION_NS.sum()).item()
    value = f"{ops.height:,}, of {units.size(size_bytes)} in {units.duration(time_ns)}" if ops.height else None
    return fact(label, value, count=ops.height, size_bytes=size_bytes, time_ns=time_ns)


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    return Recommendation(
        title="Reduce device-to-device copies and memsets",
        seen=f"Device-to-device copies and memsets took {cost.in_words}.",
        why="They ran with no kernel beside them.",
        facts=(
            _volume("Copies", run.window.ops(OpKind.DEVICE_COPY)),
            _volume("Memsets", run.window.ops(OpKind.MEMSET)),
        ),
        actions=run.program.framework.actions(_ACTIONS),
        confirm="In a new trace, the table of transfers should show fewer device-to-device bytes.",
        fixes=(Fix(FixKind.D2D, factor=2),),
        assumption="half of these copies and memsets go",
    )


RULE = LedgerRule("device-memory", "Device copies and memsets", Cause.DEVICE_MEMORY, _recommend, needs_copies)
