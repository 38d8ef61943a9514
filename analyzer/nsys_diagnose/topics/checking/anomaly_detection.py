"""Autograd tests every gradient for NaN, and reads each answer back, as torch.autograd.set_detect_anomaly makes it."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import column, columns
from nsys_diagnose.core.once import once
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.events.sync_sites import SCALAR_BYTES
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact, how_many, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, RootCause
from nsys_diagnose.findings.rule import Recommendation, TraceNeeds
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.checking.extra_work import CAUSES, ExtraWork, on_gpus, runs_between, skipped

MIN_CHECKS = 8  # a step; a program's own test of its loss or its gradients' norm makes fewer


def _checks_on(gpu: GpuWindow, timeline: Timeline) -> pl.DataFrame | None:
    """A test for NaN, a reduction and a readback in a row, from the thread that runs the backward pass."""
    ops = gpu.ops
    if catalogue.named(ops.select("name"), "name", catalogue.ANY_REDUCTION_KERNEL).is_empty():
        return None
    rows = blocks.rows_where(
        lambda kind, size: (kind == OpKind.D2H) & (size <= SCALAR_BYTES), *columns(ops, "kind", "size_bytes")
    )
    rows = rows[rows >= 2].astype(np.int64)
    for back, pattern in ((1, catalogue.ANY_REDUCTION_KERNEL), (2, catalogue.NAN_TEST_KERNEL)):
        earlier = frames.taken(ops.select("name", "call"), rows - back)
        rows = rows[
            earlier.select(catalogue.matches("name", pattern) & (pl.col("call") != NO_CALL)).to_series().to_numpy()
        ]
    # On a GPU, autograd has a thread of its own, which takes turns with the one that runs the forward pass.
    threads = catalogue.named(ops.select("name", "thread"), "name", catalogue.BACKWARD_KERNEL)["thread"].unique()
    backward = [thread for thread in threads if len(timeline.threads.group_of(thread)) > 1]
    rows = rows[np.isin(blocks.taken(column(ops, "thread"), rows), backward)]
    if len(rows) < MIN_CHECKS * max(gpu.step_count, 1):
        return None
    return runs_between(ops, timeline.host.calls, rows - 2, rows)


@once
def checks(run: TraceNeeds) -> ExtraWork:
    gpus = run.window.gpus if run.program.framework.name == "PyTorch" else []
    return {gpu.index: own for gpu in gpus if (own := _checks_on(gpu, run.timeline)) is not None}


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    count = sum(own.height for own in checks(run).values())
    return Recommendation(
        title="Turn off autograd's anomaly detection",
        seen=f"Tests of gradients for NaN, and the waits for their answers, took {cost.in_words}.",
        why=(
            "The backward pass stops after each of its nodes: a kernel compares a tensor with itself, another reduces "
            "the flags, and the host reads the answer. Anomaly detection does this, and is meant only for debugging."
        ),
        confidence="likely",
        facts=(
            fact("Tests", how_many(run.window, count), test_count=count, tests_per_step=run.window.per_step(count)),
            time_fact("In the tests' kernels", run.window, cost.time_ns(Cause.COMPUTE)),
        ),
        actions=(
            "Remove `torch.autograd.set_detect_anomaly(True)` or `with torch.autograd.detect_anomaly()`; in Lightning, "
            "`detect_anomaly=True`. If there is none, the tests come from backward hooks of your own.",
        ),
        confirm="Print `torch.is_anomaly_enabled()` in the loop. With it off, the readbacks should be gone.",
        fixes=(skipped(checks(run)),),
        assumption="the tests, their kernels and their readbacks go",
    )


RULE = LedgerRule(
    "anomaly-detection",
    "Anomaly detection",
    Cause.SYNC,
    _recommend,
    root_cause=RootCause("spent testing gradients for NaN", CAUSES, lambda run, _: on_gpus(checks(run))),
)
