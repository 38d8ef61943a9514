"""The dependency graph's edges. An edge says: `target` happens no sooner than its weight after `source`.

Node 0 is the start of the sample. Then come the starts of the sample's operations, then host events.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.events.waits import NO_OP
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import HostTime
from nsys_diagnose.model.trace import OpKind

ORIGIN = 0
CAPTURABLE_KINDS = (OpKind.KERNEL, OpKind.COLLECTIVE, OpKind.DEVICE_COPY, OpKind.MEMSET)


class EdgeKind(IntEnum):
    FIXED = 0  # something outside the sample, at its recorded time
    HOST = 1  # one host event after another
    ARRIVAL = 2  # a batch from loader workers, which comes at its own time
    LAUNCH = 3  # an operation after its launch
    STREAM = 4  # an operation after the one before it on its stream
    EVENT = 5  # an operation after one on another stream
    GUESS = 6  # an event wait whose record is missing, and that did not hold anything up when traced
    RENDEZVOUS = 7  # the moment at which the last rank of a collective has arrived
    WAIT = 8  # a blocking call's return after the work that it waits for
    QUEUE = 9  # a launch after there is room in the queue
    RELEASE = 10  # one rank's transfer after the rendezvous
    READY = 11  # one rank's transfer after its own start
    HELPER = 12  # a host event after the work of a thread that launches nothing, which an earlier event began


START_DELAY = "start_delay"  # the usual delay between a dependency and the start of what waits for it
RECORDED = "recorded"  # a time since the origin, or a delay that no fix changes
# A weight is the duration of `op`, if there is one, plus these parts, which fixes scale one by one.
# DEVICE_WAIT is the delay that no dependency explains, which is carried over from the trace.
PARTS: tuple[str, ...] = (START_DELAY, RECORDED, *(cause.value for cause in Cause if cause != Cause.COMPUTE))
# The host code in which a thread was held up. Each has a column, which says how much of that part it is.
HELD_UP = {
    HostTime.COLLECTING: Reason.COLLECTING,
    HostTime.GIL_WAIT: Reason.GIL_WAIT,
    HostTime.PREEMPTED: Reason.PREEMPTED,
}

_DEFAULTS: dict[str, Any] = {
    "op": NO_OP,
    "call": NO_CALL,
    "capturable": False,  # between two kernel launches, so that a CUDA graph could absorb it
    "waiting": 0.0,  # the part of the data stall spent waiting for a batch that has an ARRIVAL edge
    "sure": True,  # false where the trace only suggests that the loader sets the pace
    "chain": -1,  # along a stream group's events, its first thread
    **dict.fromkeys(map(str, HELD_UP), 0.0),
    **dict.fromkeys(PARTS, 0.0),
}


def edges(kind: Any, source: Any, target: Any, parts: Mapping[str, Any] | None = None, **values: Any) -> pl.DataFrame:
    """Scalars among the arguments apply to every edge."""
    given = {"kind": kind, "source": source, "target": target, **_DEFAULTS, **values}
    given |= {str(name): part for name, part in (parts or {}).items()}
    return pl.DataFrame(
        {name: np.full(len(target), value, type(_DEFAULTS.get(name, ORIGIN))) for name, value in given.items()}
    )


def op_node(rows: Any) -> Any:
    return rows + 1
