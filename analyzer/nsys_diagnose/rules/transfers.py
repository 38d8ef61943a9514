"""Copies between host and GPU that no compute hides. One rule for each direction."""

from functools import partial
from typing import NamedTuple

import polars as pl

from nsys_diagnose import units
from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.kernels.links import host_link
from nsys_diagnose.result import Fact
from nsys_diagnose.rules.base import MOSTLY, Blind, Draft, Rule, fact, in_framework
from nsys_diagnose.study import PLAIN_CUDA, Study
from nsys_diagnose.timeline.host import SIZEABLE_COPY_BYTES
from nsys_diagnose.timeline.transfers import DURATION_NS, large_copy_rate, pinned_rate, total_bytes
from nsys_diagnose.trace import CallKind, OpKind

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


def _link_facts(study: Study, copies: pl.DataFrame) -> tuple[Fact | None, ...]:
    link = host_link(study.scopes[0].timeline.gpu.name)
    usual = f"; this model's {link.name} link usually gives about {units.rate(link.bytes_per_s)}" if link else ""
    pageable, pinned = (large_copy_rate(copies.filter(pageable=flag)) for flag in (True, False))
    slow = link and pinned and pinned < SLOW_LINK_SHARE * link.bytes_per_s
    return (
        fact("Large pageable copies", f"{units.rate(pageable)}{usual}" if pageable else None),
        fact("Large pinned copies", f"{units.rate(pinned)}{usual}" if pinned else None),
        fact(
            "The link",
            "looks slow, narrow or shared: check its generation and width with nvidia-smi -q, and that the process "
            "runs on the GPU's NUMA node"
            if slow
            else None,
        ),
    )


def _pinning_saves_ns(study: Study, direction: Direction) -> float:
    saved_ns = float(study.time_ns(direction.staging))
    for scope in study.scopes:
        pinned_ns = pl.col("size_bytes") / pinned_rate(scope.timeline)[0] * units.SECOND
        pageable = scope.ops.filter("pageable", pl.col("size_bytes") >= SIZEABLE_COPY_BYTES, kind=int(direction.kind))
        saved_ns += pageable.select((DURATION_NS - pinned_ns).clip(lower_bound=0).sum()).item()
    return saved_ns


def _remedy(study: Study, direction: Direction, tiny: bool) -> tuple[str, tuple[str, ...], Fix, str]:
    """Title, actions, fix and assumption: the cheapest change that takes away a good part of the cost."""
    cost_ns, nouns, target = study.time_ns(direction.cause), f"{direction.noun}s", direction.shrink.value
    merged = min(round(study.per_step(study.ops(direction.kind).height) or MAX_MERGED), MAX_MERGED)
    if tiny and merged >= MIN_MERGED:
        return (
            f"Merge the many small {nouns}",
            _BATCH,
            Fix(direction.shrink, factor=merged),
            f"every {merged} {nouns} become one",
        )
    if _pinning_saves_ns(study, direction) >= PIN_WORTH * cost_ns:
        actions = in_framework(study, _PIN[direction]) + in_framework(study, _OVERLAP)
        return (
            f"Use pinned memory for {nouns}",
            actions,
            Fix(FixKind.PIN, target),
            f"the {nouns} run at the link's pinned rate",
        )
    if study.time_ns(Cause.COMPUTE) >= MOSTLY * cost_ns:
        actions = in_framework(study, _OVERLAP) + _SHRINK[:1]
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


def _draft(direction: Direction, study: Study) -> Draft:
    cost_ns, copies = study.time_ns(direction.cause), study.ops(direction.kind)
    total_ns = max(copies.select(DURATION_NS.sum()).item(), 1)
    small = copies.filter(pl.col("size_bytes") < SIZEABLE_COPY_BYTES)
    tiny = small.height >= MIN_TINY_COPIES and small.select(DURATION_NS.sum()).item() >= MOSTLY * max(total_ns, cost_ns)
    title, actions, fix, assumption = _remedy(study, direction, tiny)
    size_bytes, exposed = total_bytes(copies), min(study.time_ns(direction.copying) / total_ns, 1)
    each = study.per_step(1)
    counted = units.count(max(copies.height * (each or 1), 1), "copy", "copies")
    moved = f"{units.size(size_bytes * (each or 1))} in {counted}"
    pageable_share = total_bytes(copies.filter("pageable")) / max(size_bytes, 1)
    hides = min(study.time_ns(Cause.COMPUTE) / cost_ns, 1)
    staging_ns = study.time_ns(direction.staging)
    return Draft(
        title=title,
        seen=f"{direction.noun.capitalize()}s held up the GPU for {study.amount(cost_ns)}.",
        why="No kernel ran during these copies, or while the host was inside the calls that stage them.",
        facts=(
            fact("Moved", f"{moved} a step" if each else moved),
            fact(
                "Copy time", f"{units.percent(exposed)} exposed, {units.percent(1 - exposed)} hidden behind other work"
            ),
            fact(
                "Host memory",
                f"{units.percent(pageable_share)} of the bytes pageable, {units.percent(1 - pageable_share)} pinned",
            ),
            *_link_facts(study, copies),
            fact("Staging on the host", study.amount(staging_ns) if staging_ns >= cost_ns / 10 else None),
            fact("Small copies", f"{small.height:,} of {copies.height:,} are under 64 KiB" if tiny else None),
            fact(
                "Overlap",
                f"could hide only {units.percent(hides)}: there is little compute" if hides < MOSTLY else None,
            ),
        ),
        actions=actions,
        confirm="Skip the copies for one run by reusing data already in place: the step should shrink by their cost.",
        fixes=(fix,),
        assumption=assumption,
    )


def _blind(study: Study) -> Blind | None:
    lost = study.trace.calls["kind"].gather(study.timeline.lost_calls)
    return (
        Blind("Copy calls were traced, but not the copies.", "--trace=cuda")
        if (lost != CallKind.LAUNCH).any()
        else None
    )


H2D_RULE = Rule("h2d-transfer", "Host-to-device transfer", UP.cause, partial(_draft, UP), _blind)
D2H_RULE = Rule("d2h-transfer", "Device-to-host transfer", DOWN.cause, partial(_draft, DOWN), _blind)
