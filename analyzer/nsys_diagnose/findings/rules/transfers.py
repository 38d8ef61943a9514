"""Copies between host and GPU that no compute hides. One rule for each direction."""

from functools import partial
from typing import NamedTuple

import polars as pl

from nsys_diagnose.analysis.compute.links import host_link
from nsys_diagnose.analysis.compute.transfers import DURATION_NS, large_copy_rate, pinned_rate, total_bytes
from nsys_diagnose.analysis.idle.host import SIZEABLE_COPY_BYTES
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.core import units
from nsys_diagnose.findings.facts import amount, fact, time_fact
from nsys_diagnose.findings.framework import PLAIN_CUDA, Framework
from nsys_diagnose.findings.rules.base import MOSTLY, Draft, NotCheckable, Rule
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import CallKind, OpKind

SLOW_LINK_SHARE = 0.6  # pinned copies below this share of the usual rate suggest half the lanes or an older slot
PIN_WORTH = 0.25  # of the cost; pinning that saves less is only the first step towards overlapping
MIN_MERGED, MAX_MERGED = 4, 10  # copies of one step that can be packed together; more needs restructuring
MIN_TINY_COPIES = 50  # fewer small copies than this are not a pattern


class Direction(NamedTuple):
    cause: Cause
    kind: OpKind
    copying: Reason
    staging: Reason
    shrink: FixKind
    noun: str


UP = Direction(Cause.H2D_TRANSFER, OpKind.H2D, Reason.H2D_COPY, Reason.H2D_STAGING, FixKind.H2D, "upload")
DOWN = Direction(Cause.D2H_TRANSFER, OpKind.D2H, Reason.D2H_COPY, Reason.D2H_STAGING, FixKind.D2H, "download")

_PIN = {
    UP: {
        "PyTorch": ("Set `pin_memory=True` on the `DataLoader`, and upload with `.to(device, non_blocking=True)`.",),
        "JAX": ("Stage batches in `pinned_host` memory, and call `jax.device_put` one batch ahead.",),
        PLAIN_CUDA: ("Allocate the host buffers once with `cudaMallocHost`, and copy with `cudaMemcpyAsync`.",),
    },
    DOWN: {
        "PyTorch": ("Copy into one reused buffer from `torch.empty(..., pin_memory=True)`, not with `.cpu()`.",),
        PLAIN_CUDA: ("Allocate the host buffers once with `cudaMallocHost`, or pin them with `cudaHostRegister`.",),
    },
}
_OVERLAP = {
    "PyTorch": (
        "Copy one step ahead of (or behind) the compute on a second `torch.cuda.Stream`, from pinned memory with "
        "`non_blocking=True`, and join with `wait_stream`.",
    ),
    "JAX": ("Start the next transfer (`jax.device_put`, `copy_to_host_async`) before the current step is awaited.",),
    "TensorFlow": ("End the input pipeline with `tf.data.experimental.prefetch_to_device`.",),
    PLAIN_CUDA: (
        "Split the work into chunks, and copy one on a second stream, from pinned memory, while another computes.",
    ),
}
_SHRINK = (
    "Move fewer bytes: send 8- or 16-bit values and convert them on the GPU.",
    "Keep data that is used again (weights, caches, intermediate results) on the GPU.",
)
_BATCH = ("Pack the small copies into one pinned buffer and copy that once, or keep the values on the GPU.",)


def _link_facts(window: Window, copies: pl.DataFrame) -> tuple[Fact | None, ...]:
    link = host_link(window.gpus[0].device.name)
    usual = f"; this model's {link.name} link usually gives about {units.rate(link.bytes_per_s)}" if link else ""
    pageable, pinned = (large_copy_rate(copies.filter(pageable=flag)) for flag in (True, False))
    slow = link and pinned and pinned < SLOW_LINK_SHARE * link.bytes_per_s

    def rate_fact(label: str, rate: float | None) -> Fact | None:
        value = f"{units.rate(rate)}{usual}" if rate else None
        return fact(label, value, bytes_per_s=rate, link_bytes_per_s=link.bytes_per_s if link else None)

    return (
        rate_fact("Large pageable copies", pageable),
        rate_fact("Large pinned copies", pinned),
        fact(
            "The link",
            "looks slow, narrow or shared: check its generation and width with nvidia-smi -q, and that the process "
            "runs on the GPU's NUMA node"
            if slow
            else None,
        ),
    )


def _pinning_saves_ns(window: Window, direction: Direction) -> float:
    saved_ns = float(window.time_ns(direction.staging))
    for gpu in window.gpus:
        pinned_ns = pl.col("size_bytes") / pinned_rate(gpu.timeline)[0] * units.SECOND
        pageable = gpu.ops.filter("pageable", pl.col("size_bytes") >= SIZEABLE_COPY_BYTES, kind=int(direction.kind))
        saved_ns += pageable.select((DURATION_NS - pinned_ns).clip(lower_bound=0).sum()).item()
    return saved_ns


def _remedy(
    window: Window, framework: Framework, direction: Direction, tiny: bool
) -> tuple[str, tuple[str, ...], Fix, str]:
    """Title, actions, fix and assumption: the cheapest change that takes away a good part of the cost."""
    cost_ns, nouns, target = window.time_ns(direction.cause), f"{direction.noun}s", direction.shrink.value
    merged = min(round(window.per_step(window.ops(direction.kind).height) or MAX_MERGED), MAX_MERGED)
    if tiny and merged >= MIN_MERGED:
        return (
            f"Merge the many small {nouns}",
            _BATCH,
            Fix(direction.shrink, factor=merged),
            f"every {merged} {nouns} become one",
        )
    if _pinning_saves_ns(window, direction) >= PIN_WORTH * cost_ns:
        actions = framework.actions(_PIN[direction]) + framework.actions(_OVERLAP)
        return (
            f"Use pinned memory for {nouns}",
            actions,
            Fix(FixKind.PIN, target),
            f"the {nouns} run at the link's pinned rate",
        )
    if window.time_ns(Cause.COMPUTE) >= MOSTLY * cost_ns:
        actions = framework.actions(_OVERLAP) + _SHRINK[:1]
        return (
            f"Overlap {nouns} with compute",
            actions,
            Fix(FixKind.OVERLAP, target),
            f"the {nouns} run beside other work",
        )
    return (
        f"{direction.noun.capitalize()} fewer bytes",
        _SHRINK,
        Fix(direction.shrink, factor=2),
        "half the bytes are moved",
    )


def _draft(direction: Direction, window: Window, framework: Framework) -> Draft:
    cost_ns, copies = window.time_ns(direction.cause), window.ops(direction.kind)
    total_ns = max(copies.select(DURATION_NS.sum()).item(), 1)
    small = copies.filter(pl.col("size_bytes") < SIZEABLE_COPY_BYTES)
    tiny = small.height >= MIN_TINY_COPIES and small.select(DURATION_NS.sum()).item() >= MOSTLY * max(total_ns, cost_ns)
    title, actions, fix, assumption = _remedy(window, framework, direction, tiny)
    size_bytes, exposed = total_bytes(copies), min(window.time_ns(direction.copying) / total_ns, 1)
    each = window.per_step(1)
    counted = units.count(max(copies.height * (each or 1), 1), "copy", "copies")
    moved = f"{units.size(size_bytes * (each or 1))} in {counted}"
    pageable_share = total_bytes(copies.filter("pageable")) / max(size_bytes, 1)
    hides = min(window.time_ns(Cause.COMPUTE) / cost_ns, 1)
    staging_ns = window.time_ns(direction.staging)
    return Draft(
        title=title,
        seen=f"{direction.noun.capitalize()}s held up the GPU for {amount(window, cost_ns)}.",
        why="No kernel ran during these copies, or while the host was inside the calls that stage them.",
        facts=(
            fact(
                "Moved",
                f"{moved} a step" if each else moved,
                size_bytes=size_bytes,
                copy_count=copies.height,
                bytes_per_step=window.per_step(size_bytes),
                copies_per_step=window.per_step(copies.height),
            ),
            fact(
                "Copy time",
                f"{units.percent(exposed)} exposed, {units.percent(1 - exposed)} hidden behind other work",
                exposed_share=exposed,
            ),
            fact(
                "Host memory",
                f"{units.percent(pageable_share)} of the bytes pageable, {units.percent(1 - pageable_share)} pinned",
                pageable_share=pageable_share,
            ),
            *_link_facts(window, copies),
            time_fact("Staging on the host", window, staging_ns) if staging_ns >= cost_ns / 10 else None,
            fact(
                "Small copies",
                f"{small.height:,} of {copies.height:,} are under 64 KiB" if tiny else None,
                small_count=small.height,
                copy_count=copies.height,
            ),
            fact(
                "Overlap",
                f"could hide only {units.percent(hides)}: there is little compute" if hides < MOSTLY else None,
                hideable_share=hides,
            ),
        ),
        actions=actions,
        confirm="Skip the copies for one run by reusing data already in place: the step should shrink by their cost.",
        fixes=(fix,),
        assumption=assumption,
    )


def _not_checkable(timeline: Timeline) -> NotCheckable | None:
    lost = timeline.host.calls["kind"].gather(timeline.lost_calls)
    return (
        NotCheckable("Copy calls were traced, but not the copies.", "--trace=cuda")
        if (lost != CallKind.LAUNCH).any()
        else None
    )


H2D_RULE = Rule("h2d-transfer", "Host-to-device transfer", UP.cause, partial(_draft, UP), _not_checkable)
D2H_RULE = Rule("d2h-transfer", "Device-to-host transfer", DOWN.cause, partial(_draft, DOWN), _not_checkable)
