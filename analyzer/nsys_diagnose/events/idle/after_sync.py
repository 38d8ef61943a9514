"""The cost of a blocking call: the idle time after it that queued work would have hidden."""

import numpy as np

from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.core.intervals import FOREVER_NS, Spans, first_after
from nsys_diagnose.core.units import MS

QUEUE_LAUNCHES = 1024  # the driver blocks the host once about this many launches are pending
SAME_STOP_LAUNCHES = 8  # blocking calls with fewer launches between them are one stop of the program
AHEAD_NS = 1 * MS  # a launch that waits this long has two slow dispatches of work before it: the host is ahead again


def _take_idle(idle: Spans, return_ns: Ints, budget_ns: Ints, until_ns: Ints, calls: Ints) -> Spans:
    """From each return, take idle time until the budget is spent. Pieces are tagged with the call's row."""
    if not len(idle) or not len(return_ns):
        return Spans.of()
    spent_ns = idle.covered_before(return_ns) + budget_ns
    reached_ns = idle.reached_ns
    last = np.minimum(np.searchsorted(reached_ns, spent_ns), len(idle) - 1)
    exhausted_ns = idle.end_ns[last] - np.maximum(reached_ns[last] - spent_ns, 0)
    next_ns = np.append(return_ns[1:], FOREVER_NS)
    return Spans.of(return_ns, np.minimum(np.minimum(exhausted_ns, until_ns), next_ns), calls) & idle


def idle_after_sync(
    idle: list[Spans], unhidden: Spans, calls: Ints, return_ns: Ints, waited_ns: Ints, launch_ns: Ints, lag_ns: Ints
) -> Spans:
    """The parts of one process's `idle` time (dispatch and host work) that its blocking calls exposed.

    `calls`, `return_ns` and `waited_ns` describe the blocking calls, in order of return: `waited_ns` is
    the GPU work that each sat through. `launch_ns` (sorted) and `lag_ns` say when each launch was made
    and how long its operation then waited to start. Queued work would also have run out during `unhidden`,
    which is set-up and waiting for requests.
    """
    ahead_ns = first_after(blocks.mapped(lambda own, lag: own[lag >= AHEAD_NS], launch_ns, lag_ns), return_ns)
    next_stop_ns = first_after(return_ns, first_after(launch_ns, return_ns, SAME_STOP_LAUNCHES))
    until_ns = np.minimum(np.minimum(ahead_ns, first_after(launch_ns, return_ns, QUEUE_LAUNCHES)), next_stop_ns)
    after_return = Spans.union(return_ns, until_ns)
    left = Spans.merge(spans.where(lambda part: part.touches(after_return)) for spans in (*idle, unhidden))
    # Long waits first: in `a.item(); b.item()` the second call finds the queue drained, and must not
    # end the time that is charged to the first.
    exposed = []
    for chosen in (waited_ns >= AHEAD_NS, (waited_ns > 0) & (waited_ns < AHEAD_NS)):
        if chosen.any():
            exposed.append(_take_idle(left, return_ns[chosen], waited_ns[chosen], until_ns[chosen], calls[chosen]))
            left -= exposed[-1]
    return Spans.merge(exposed) - unhidden
