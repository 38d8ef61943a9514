"""What to change in a loader, in the terms of the one that the trace shows."""

import math
from dataclasses import dataclass
from typing import Protocol

from nsys_diagnose import catalogue
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import Needs
from nsys_diagnose.findings.rule import MAJORITY_SHARE
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.program.description import PLAIN_CUDA, Framework
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.loader_limits import LoaderLimits

_WORKERS = {
    "PyTorch": "Raise `num_workers` on the `DataLoader`.",
    "JAX": "Load in background workers (Grain's `mp_prefetch`, or `tf.data`), and `jax.device_put` one batch ahead.",
    "TensorFlow": "Use `num_parallel_calls=tf.data.AUTOTUNE` in `map` and `interleave`, and end with `prefetch`.",
    PLAIN_CUDA: "Load in producer threads that fill a ring of pinned buffers, a few batches ahead of the GPU.",
}
_ANY_LOADER = "Load ahead in more background workers: if it is a `DataLoader`, raise `num_workers`."


@dataclass(frozen=True)
class LoaderAdvice:
    more_workers: str
    cheaper: str = "Make a sample cheaper: decode and resize once offline, cache the result, or augment on the GPU."
    uploads_itself: bool = False
    """Whether it already copies from pinned memory on a stream of its own."""


DALI = LoaderAdvice(
    "Raise `num_threads` and `prefetch_queue_depth` on the DALI pipeline.",
    'Relieve its slowest CPU operator: move it to the GPU (`device="gpu"`, or `"mixed"` for decoding) or, if it is a '
    "reader, store the samples in a smaller type.",
    uploads_itself=True,
)
VIDEO = LoaderAdvice(
    "Decode several videos, or several parts of one, at once, each with its own decoder and thread.",
    "If not every frame is needed at this size, transcode once to the rate and the size that are used.",
)


def _shows_data_loader(timeline: Timeline) -> bool:
    return catalogue.named(timeline.host.ranges.select("label"), "label", catalogue.TORCH_LOADER_RANGE).height > 0


def loader_advice(timeline: Timeline, framework: Framework) -> LoaderAdvice:
    # Inside a framework's workers, a decoder is just one more step of a sample.
    launchers = [thread // THREADS_PER_PID for thread in timeline.threads.group_leaders]
    for pattern, advice in ((catalogue.DALI_RANGE, DALI), (catalogue.VIDEO_DECODER_RANGE, VIDEO)):
        ranges = catalogue.named(timeline.host.ranges, "label", pattern)
        if (ranges["thread"] // THREADS_PER_PID).is_in(launchers).any():
            return advice
    if framework.name == "PyTorch" and not _shows_data_loader(timeline):
        return LoaderAdvice(_ANY_LOADER)
    return LoaderAdvice(_WORKERS.get(framework.name, _WORKERS[PLAIN_CUDA]))


def waits_for_video(window: Window, timeline: Timeline) -> bool:
    """Whether much of the time goes by in a video decoder, whose engine is a part of the GPU that no model covers."""
    decoding = Spans.cover(catalogue.named(timeline.host.ranges, "label", catalogue.VIDEO_DECODER_RANGE))
    idle = (gpu.pieces(reason) for gpu in window.gpus for reason in (Reason.HOST_WORK, Reason.AFTER_SYNC))
    return len(decoding) > 0 and sum((own & decoding).total_ns for own in idle) > MAJORITY_SHARE * window.total_ns


def workers_needed(limits: LoaderLimits, more_cores: bool = False, inline: bool = False) -> Fact | None:
    """How many workers would close the gap. With `inline`, the launching thread does the loading now."""
    needed, (speedup, stall_share) = None, limits.in_starved_loop(more_cores)
    if inline:
        # The thread that loads also launches, so a worker needs only the loading part of a step.
        needed = math.ceil(speedup * stall_share)
        text = f"about {units.count(needed, 'background worker')}, each as fast as the launching thread is now"
        text += "; more if other fixes shorten the step"
    elif limits.workers:
        needed = math.ceil(limits.workers * speedup)
        seen = units.count(limits.workers, "worker process", "worker processes")
        text = f"about {needed}, if they scale evenly ({seen} seen)"
    else:
        text = f"{units.factor(speedup)} as many as now, if they are the limit (no worker process has records here)"
    label = "Workers to close the gap"
    if not more_cores and limits.short_of_cores:
        label = "Workers for these CPUs"
    elif not more_cores and limits.serial_share and limits.floor().expected > limits.fed_share:
        label = "Workers up to the next limit"
    return fact(
        label,
        text,
        workers_seen=None if inline else limits.workers,
        workers_needed=needed,
        worker_ratio=None if inline else speedup,
        logical_cores=limits.cpus,
    )


class LoaderNeeds(Needs, Protocol):
    loader_limits: LoaderLimits
    loader_advice: LoaderAdvice
