"""Whether something outside the program, such as a camera or a timer, sets the pace of its main loop."""

import math
from typing import NamedTuple

import numpy as np

from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.trace import THREADS_PER_PID, OsKind
from nsys_diagnose.program.window import Window

WAITS = (Reason.HOST_WORK, Reason.LOADER_PATTERN, Reason.AFTER_SYNC)  # what the ledger takes an unnamed wait for
FRAME_RATES = (10, 24, 25, 30, 50, 60, 100)  # of video, and of control loops; NTSC's rates are within the tolerance
MIN_PACED_STEPS = 12  # fewer can keep time by chance
CATCH_UP_STEPS = 4
MIN_SLACK_SHARE = 0.1  # of a step; a loop with less is at its own limit, whatever feeds it
MIN_VARIATION = 0.02  # of a step; a wait that absorbs less than this may be absorbing timer noise
RATE_TOLERANCE = 0.005  # a crystal keeps far better time, but steps jitter
# Log-odds. Absorbing the work's variation is proof enough; a frame rate and a sleep convince only together.
PRIOR_ODDS, ABSORBS_ODDS, FRAME_RATE_ODDS, ASLEEP_ODDS = -5.0, 8.0, 3.5, 3.5


class Pace(NamedTuple):
    period_ns: float
    waits: Spans
    """The GPU's idle time while the launching thread is in a host gap."""
    slack_share: float
    """Of a step."""
    absorbed_share: float
    """Of the variance in the rest of a step, the share that the wait takes up."""
    frame_rate: float | None
    asleep_share: float
    """Of the waits, the time that the thread is in an OS call that waits."""


def _absorbed(step_ns: Ints, wait_ns: Ints) -> float:
    """Over a few steps at a time, since a queue of frames lets a late step be made up for by the next ones."""
    step_ns, wait_ns = (np.convolve(own, np.ones(CATCH_UP_STEPS, np.int64), "valid") for own in (step_ns, wait_ns))
    work_ns = step_ns - wait_ns
    noise_ns = MIN_VARIATION * step_ns.mean() / CATCH_UP_STEPS
    return float(max(1 - (step_ns.var() + noise_ns**2) / (work_ns.var() + noise_ns**2), 0))


def find_pace(window: Window, timeline: Timeline, activity: HostActivity) -> Pace | None:
    gpu = window.leader
    if gpu is None or gpu.step_count < MIN_PACED_STEPS or gpu.tokens:
        return None
    if sum(gpu.by_reason[reason] for reason in WAITS) < MIN_SLACK_SHARE * gpu.parts.total_ns:
        return None
    edges_ns, step_ns = gpu.edges_ns, np.diff(gpu.edges_ns)
    threads = [own for own in timeline.threads.group_leaders if own // THREADS_PER_PID in gpu.timeline.pids]
    thread = max(threads, key=lambda own: activity.host_gaps(own).time_in(gpu.span), default=None)
    if thread is None:
        return None
    gaps = activity.host_gaps(thread).clip(gpu.span)
    waits = Spans.merge(gpu.pieces(reason) & gaps for reason in WAITS)
    sleeps = activity.os_time(thread, OsKind.WAIT) & waits
    # Dispatch counts too, or a gap that is now above and now below the line would seem to absorb something.
    late = Spans.merge(gpu.pieces(reason) for reason in (*WAITS, Reason.DISPATCH))
    idle_ns, late_ns, gap_ns = (np.diff(spans.covered_before(edges_ns)) for spans in (waits, late, gaps))
    if np.median(idle_ns) < MIN_SLACK_SHARE * step_ns.mean():
        return None
    # Host work of a fixed length also leaves the GPU less idle when its kernels are longer, so both must absorb.
    absorbed = math.sqrt(_absorbed(step_ns, late_ns) * _absorbed(step_ns, gap_ns))
    # Half the loop at a time, so that the jitter of its first and last steps does not count.
    half = gpu.step_count // 2
    period_ns = float(np.median(edges_ns[half:] - edges_ns[:-half])) / half
    rate = min(FRAME_RATES, key=lambda own: abs(own * period_ns / SECOND - 1))
    is_frame_rate = abs(rate * period_ns / SECOND - 1) <= RATE_TOLERANCE
    asleep = sleeps.total_ns / waits.total_ns
    if PRIOR_ODDS + ABSORBS_ODDS * absorbed + FRAME_RATE_ODDS * is_frame_rate + ASLEEP_ODDS * asleep <= 0:
        return None
    slack = float(idle_ns.sum() / step_ns.sum())
    return Pace(gpu.step_ns, waits, slack, absorbed, rate if is_frame_rate else None, asleep)
