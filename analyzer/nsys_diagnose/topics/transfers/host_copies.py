"""Copies between host and GPU that no compute hides, with a rule for each direction."""

from dataclasses import replace

import polars as pl

from nsys_diagnose.core import frames, units
from nsys_diagnose.core.arrays import among, column
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.driver_lock import held_launches
from nsys_diagnose.events.waits import on_streams
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import amount, fact, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.missing_records import needs_copies
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE, Recommendation
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.fixes import FixKind
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import COMPUTE_KINDS
from nsys_diagnose.program.copies import DURATION_NS, large_copy_rate, total_bytes
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.loading.advice import LoaderNeeds
from nsys_diagnose.topics.transfers.copy_remedies import (
    DOWN,
    SHRINK,
    UP,
    Direction,
    direction_remedy,
    joint_remedy,
    small_copies,
)
from nsys_diagnose.topics.transfers.link_facts import link_facts, moved_fact

OVERLAPPED_SHARE = 0.8  # of a loop's compute
_LOCKED = (
    "A pageable upload, however small, seems to keep other threads from launching while it waits for the link: make "
    "those from pinned memory too, or while no large upload runs."
)


def _overlapped_already(window: Window, direction: Direction) -> Fact | None:
    """The loops, among several, that have no more compute to put beside their copies."""
    numbers = set()
    for stretch in (own for own in window.stretches if own.segment.number):
        gpu = stretch.window.gpus[0]
        compute = gpu.pieces(Reason.COMPUTE)
        if (compute & Spans.cover(gpu.ops_of(direction.kind))).total_ns > OVERLAPPED_SHARE * compute.total_ns:
            numbers.add(stretch.segment.number)
    listed = " and ".join(f"loop {number}" for number in sorted(filter(None, numbers)))
    return fact("Overlapped already", listed and f"{listed}, where only moving fewer bytes would gain more")


def _legacy_stream_fact(window: Window, timeline: Timeline, copies: pl.DataFrame) -> Fact | None:
    """A second stream that looks as if it should overlap, and cannot."""
    streams = timeline.blocking_streams
    if streams.is_empty() or copies.is_empty():
        return None
    placed = frames.stacked([gpu.ops.select("kind", "pid", "stream") for gpu in window.gpus])
    if (kernels := frames.taken(placed, among(column(placed, "kind"), COMPUTE_KINDS))).is_empty():
        return None
    for legacy, other in ((kernels, copies), (copies, kernels)):
        if min(on_streams(legacy, streams, True).mean(), on_streams(other, streams, False).mean()) >= MAJORITY_SHARE:
            return fact(
                "Streams",
                "the copies and the kernels are on different streams, but one is the legacy default stream and the "
                "other was not created non-blocking, so they take turns",
            )
    return None


def _held_launches(run: LoaderNeeds, cost_ns: int) -> Fact | None:
    held = held_launches(run.timeline).filter(run.window.gpus[0].parts.hold_start)
    time_ns = held.select(DURATION_NS.sum()).item()
    behind = f", in {units.count(held.height, 'call')} that each end with another thread's pageable upload"
    return time_fact("Launches held up", run.window, time_ns, behind) if time_ns >= MIN_ACTION_SHARE * cost_ns else None


def _other_direction(window: Window, direction: Direction) -> Fact | None:
    copies = window.ops(direction.kind)
    each_bytes, rate = window.per_step(total_bytes(copies)), large_copy_rate(copies)
    size_bytes = each_bytes or total_bytes(copies)
    value = (
        units.size(size_bytes)
        + " a step" * bool(window.step_ns)
        + (f", the large ones at {units.rate(rate)}" if rate else "")
    )
    return fact(f"The {direction.noun}s", value, bytes_per_step=each_bytes, bytes_per_s=rate)


def _recommend(run: LoaderNeeds, cost: TimeCost) -> Recommendation:
    direction, other = (UP, DOWN) if UP.cause in cost.causes else (DOWN, UP)
    window = run.window
    cost_ns, copies = cost.time_ns(direction.cause), window.ops(direction.kind)
    total_ns = max(copies.select(DURATION_NS.sum()).item(), 1)
    joint = joint_remedy(run, cost)
    remedy = joint or direction_remedy(run, cost, direction)
    exposed = min(cost.time_ns(direction.copying) / total_ns, 1)
    exposure = f"{units.percent(exposed)} of it exposed, {units.percent(1 - exposed)} hidden by other work"
    pageable = total_bytes(copies.filter("pageable")) / max(total_bytes(copies), 1)
    memory = f"{units.percent(pageable)} of the bytes pageable, {units.percent(1 - pageable)} pinned"
    free = (gpu.pieces(Reason.COMPUTE) - Spans.cover(gpu.ops_of(direction.kind)) for gpu in window.gpus)
    hides = min(sum(spans.total_ns for spans in free) / cost_ns, 1)
    little = f"only {units.percent(hides)} of the exposed time"
    staging_ns = cost.time_ns(direction.staging)
    held = _held_launches(run, cost_ns) if direction == UP else None
    leaves_most = (
        remedy.fixes[0].kind == FixKind.OVERLAP
        and not joint
        and run.replay is not None
        and 1 - run.replay.time_left(remedy.fixes) < MAJORITY_SHARE * cost.share(direction.cause)
        and hides < MAJORITY_SHARE
    )
    proposed = Recommendation(
        title=remedy.title,
        seen=f"{direction.noun.capitalize()}s held up the GPU for {cost.in_words}.",
        why="No kernel ran in this time: a copy did, or the host was inside a copy's call.",
        facts=(
            moved_fact(
                f"The {direction.noun}s" if joint else "Moved",
                window,
                copies,
                copies_per_step=window.per_step(copies.height),
            ),
            fact("Copy time", exposure, exposed_share=exposed),
            fact("Host memory", memory, pageable_share=pageable),
            *link_facts(window, copies),
            _legacy_stream_fact(window, run.timeline, copies),
            time_fact("In the calls, on the host", window, staging_ns) if staging_ns >= cost_ns / 10 else None,
            small_copies(cost, direction),
            held,
            fact("Compute left to hide behind", little if hides < MAJORITY_SHARE else None, hideable_share=hides),
            _overlapped_already(window, direction),
        ),
        actions=(
            *[_LOCKED] * bool(held),
            *remedy.actions,
            *[f"That leaves most of the time. {SHRINK[direction]}"] * leaves_most,
        ),
        confirm="Skip the copies for one run by reusing data in place: the time should shrink by up to their cost.",
        fixes=remedy.fixes,
        assumption=remedy.assumption,
        basis=Basis.ASSUMED if remedy.fixes[0].is_assumed else Basis.PREDICTED,
    )
    if joint is None:
        return proposed
    if max((UP, DOWN), key=lambda either: cost.time_ns(either.cause)) == direction:
        both = f"{proposed.seen} {other.noun.capitalize()}s did for {amount(window, cost.time_ns(other.cause))}."
        return replace(proposed, seen=both, facts=(*proposed.facts, _other_direction(window, other)))
    return replace(proposed, title=f"Overlap the {direction.noun}s too", counted_under=(other.cause,))


H2D_RULE = LedgerRule("h2d-transfer", "Host-to-device transfer", UP.cause, _recommend, needs_copies)
D2H_RULE = LedgerRule("d2h-transfer", "Device-to-host transfer", DOWN.cause, _recommend, needs_copies)
