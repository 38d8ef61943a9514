"""Correct the waits for requests once the run's structure is known. The first ledger has only names to go by."""

from nsys_diagnose import catalogue
from nsys_diagnose.core import frames
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import RequestTimes
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.program.cuts import MIN_SHARE
from nsys_diagnose.program.repeats import MIN_REPEATS
from nsys_diagnose.program.window import Window


def _is_server(window: Window, timeline: Timeline) -> bool:
    """An event loop alone makes no server. It needs requests, or sockets, or bursts of inference that each wake it."""
    host = timeline.host
    if window.generator or catalogue.named(host.ranges, "label", catalogue.REQUEST_WAIT_RANGE).height:
        return True
    if any(
        catalogue.TRAINING_KERNEL.search(name) for gpu in window.gpus for name in frames.names_in_use(gpu.ops["name"])
    ):
        return False
    wakings = max(len(set(gpu.ledger.pieces[Reason.REQUEST_WAIT].tag.tolist())) for gpu in window.gpus)
    return wakings >= MIN_REPEATS or catalogue.named(host.os_calls, "name", catalogue.SOCKET_CALL).height > 0


def corrected_waits(window: Window, timeline: Timeline) -> RequestTimes | None:
    """None if the ledger has them right already."""
    generating = [(gpu.ledger.pieces, gpu.tokens) for gpu in window.gpus if gpu.tokens]
    if any(len(gpu.ledger.pieces[Reason.REQUEST_WAIT]) for gpu in window.gpus) and not _is_server(window, timeline):
        return RequestTimes(never=Spans.of([0], [max(gpu.timeline.extent.end_ns for gpu in window.gpus)]))
    # An engine looks for new requests in every step. While it has some running, that is its scheduler's work.
    never = Spans.overlay([tokens.with_requests for _, tokens in generating]) if generating else Spans.of()
    reasons = (Reason.HOST_WORK, Reason.LOADER_PATTERN, Reason.AFTER_SYNC)
    unnamed_ns = sum(
        (pieces[own] & tokens.between_requests).total_ns for pieces, tokens in generating for own in reasons
    )
    if unnamed_ns > MIN_SHARE * window.total_ns and timeline.host.os_calls.height:
        return RequestTimes(Spans.overlay([tokens.between_requests for _, tokens in generating]), never)
    return RequestTimes(never=never) if any(len(tokens.waits & never) for _, tokens in generating) else None
