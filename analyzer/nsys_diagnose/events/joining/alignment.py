"""Put the traces of one job's ranks on one time axis."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.frames import counts, filtered
from nsys_diagnose.events.joining.files import device_span
from nsys_diagnose.events.joining.partners import PARTNER_SLACK_NS
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.trace import OpKind, Trace

MAX_SKEW_NS = 2 * units.SECOND  # between two nodes' wall clocks, unless the collectives prove that it is more
MAX_SLIP = 64  # collectives by which one rank's capture may have begun before another's
COMPARED_COLLECTIVES = 500  # plenty to find an offset, and it bounds the search
CLEARLY_BETTER = 0.5  # in a regular loop every slip fits about as well, and then the wall clock decides
UNMISTAKABLE = 0.25  # of every other slip's spread; separate runs of one program do not share their jitter like this
MIN_UNMISTAKABLE = 10  # collectives; fewer can agree by chance


@dataclass(frozen=True)
class Shift:
    shift_ns: int
    """Added to a trace's times to put them on the first trace's axis."""
    matched: int = 0
    """Collectives that the shift rests on. With none, it rests on the capture's start alone."""
    spread_ns: int = 0
    """The median distance that remains between matched collectives' ends."""
    skew_ns: int = 0
    """How far the collectives moved it from where the wall clocks put it."""


def _collectives(trace: Trace) -> tuple[Ints, Ints]:
    """The ends of the first GPU's collectives, and a number for each one's name that all traces share."""
    ops = filtered(trace.device.ops.select("end_ns", "gpu", "kind", "name"), kind=int(OpKind.COLLECTIVE))
    ops = ops.filter(gpu=ops["gpu"].min()).sort("end_ns") if ops.height else ops
    return column(ops, "end_ns"), ops["name"].cast(str).hash().to_numpy()


def _unmistakable(fits: list[Shift]) -> Shift | None:
    """The one fit that the uneven spacing of the collectives singles out, if there is one."""
    if len(fits) < 2:
        return None
    best, second, *_ = sorted(fits, key=lambda fit: fit.spread_ns)
    clear = best.spread_ns + units.US <= min(UNMISTAKABLE * second.spread_ns, PARTNER_SLACK_NS)
    return best if clear and best.matched >= MIN_UNMISTAKABLE else None


def _by_collectives(first: tuple[Ints, Ints], other: Trace, guess_ns: int) -> Shift | None:
    (ours_ns, our_names), (theirs_ns, their_names) = first, _collectives(other)
    if not len(ours_ns) or not len(theirs_ns):
        return None
    middle = len(theirs_ns) // 2
    near = int(np.searchsorted(ours_ns, theirs_ns[middle] + guess_ns)) - middle
    theirs = np.unique(np.linspace(0, len(theirs_ns) - 1, COMPARED_COLLECTIVES).astype(np.int64))
    fits = []
    # Around where the wall clocks point, and around captures that began together or ended together.
    likely = (near, 0, len(ours_ns) - len(theirs_ns))
    for slip in sorted({around + by for around in likely for by in range(-MAX_SLIP, MAX_SLIP + 1)}):
        rows = theirs[(theirs + slip >= 0) & (theirs + slip < len(ours_ns))]
        if 2 * len(rows) < min(len(theirs), len(ours_ns) * len(theirs) / len(theirs_ns)) or not len(rows):
            continue
        if (our_names[rows + slip] == their_names[rows]).mean() > CLEARLY_BETTER:
            apart_ns = np.sort(ours_ns[rows + slip] - theirs_ns[rows])
            shift_ns = int(apart_ns[len(rows) // 2])
            fits.append(Shift(shift_ns, len(rows), int(np.median(np.abs(apart_ns - shift_ns))), shift_ns - guess_ns))
    if certain := _unmistakable(fits):
        return certain
    fits = [fit for fit in fits if fit.spread_ns <= PARTNER_SLACK_NS and abs(fit.skew_ns) <= MAX_SKEW_NS]
    if not fits:
        return None
    best_ns = min(fit.spread_ns for fit in fits)
    good = [fit for fit in fits if CLEARLY_BETTER * fit.spread_ns <= best_ns + units.US]
    return min(good, key=lambda fit: abs(fit.skew_ns))


def _unrelated(first: Trace, other: Trace, shift_ns: int) -> str | None:
    if first.device.ops.is_empty() or other.device.ops.is_empty():
        return None  # a rank that ran nothing is still a rank
    ours, theirs = device_span(first), device_span(other)
    apart_ns = max(ours.start_ns, theirs.start_ns + shift_ns) - min(ours.end_ns, theirs.end_ns + shift_ns)
    if apart_ns > MAX_SKEW_NS:
        return f"they ran {units.duration(apart_ns)} apart"
    names = [
        set(counts(trace.device.ops, "name", "kind").filter(pl.col("kind") <= OpKind.COLLECTIVE)["name"])
        for trace in (first, other)
    ]
    talk = all(
        trace.host.mpi_calls.height or (trace.device.ops["kind"] == OpKind.COLLECTIVE).any() for trace in (first, other)
    )
    return None if talk or names[0] & names[1] else "they share no kernel, and do not both communicate"


def align(traces: list[Trace], names: list[str]) -> list[Shift]:
    first = next((trace for trace in traces if trace.device.ops.height), traces[0])
    first_name, shifts = names[[trace is first for trace in traces].index(True)], []
    collectives = _collectives(first)
    for trace, name in zip(traces, names, strict=True):
        ours_ns, theirs_ns = first.capture.zero_utc_ns, trace.capture.zero_utc_ns
        guess_ns = 0 if ours_ns is None or theirs_ns is None else theirs_ns - ours_ns
        shift = _by_collectives(collectives, trace, guess_ns) or Shift(guess_ns)
        if why := _unrelated(first, trace, shift.shift_ns):
            raise InputError(
                f"{first_name} and {name} are not ranks of one job: {why}; "
                "for unrelated traces use nsys-diagnose batch, and for before and after, nsys-diagnose compare"
            )
        shifts.append(shift)
    return shifts
