"""Decode a trace a block of events at a time, so that the file never has to fit in memory."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from nsys_diagnose.model.errors import InputError

BLOCK_CHARS = 8 << 20  # some 25,000 events, which repay the fixed cost of making a frame
MAX_PENDING_BLOCKS = 8  # no event, header or trailer is this long, so text that still does not decode is damaged

OTHER_PROGRAM = "a Trace Event file of another program, not of the PyTorch profiler"
_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[')
# Up to the last object that another follows. A quote ends a string, so `{"` is seldom inside one.
_WHOLE_EVENTS = re.compile(r'(.*\})\s*,\s*(?=\{\s*")', re.S)
_NULL = Raw(b"null")

Number = int | float | str | None
"""Kineto writes "N/A" or "inf" where it has no number, and old versions write thread ids as text."""


class Args(Struct, frozen=True, gc=False):
    correlation: Number = None
    device: Number = None
    stream: Number = None
    size_bytes: Number = field(default=None, name="bytes")
    grid: tuple[int, int, int] = (0, 0, 0)
    block: tuple[int, int, int] = (0, 0, 0)
    registers: Number = field(default=None, name="registers per thread")
    shared_bytes: Number = field(default=None, name="shared memory")
    shapes: Raw = field(default=_NULL, name="Input Dims")
    types: Raw = field(default=_NULL, name="Input type")
    scalars: Raw = field(default=_NULL, name="Concrete Inputs")
    elements_in: Number = field(default=None, name="In msg nelems")
    elements_out: Number = field(default=None, name="Out msg nelems")
    dtype: Number = None
    name: Any = None  # of a thread
    record_stream: Number = field(default=None, name="wait_on_stream")
    record_correlation: Number = field(default=None, name="wait_on_cuda_event_record_corr_id")


_NO_ARGS = Args()


class Event(Struct, gc=False):
    phase: str = field(default="", name="ph")
    category: str = field(default="", name="cat")
    name: str | None = None
    pid: Number = None
    tid: Number = None
    start_us: Number = field(default=None, name="ts")
    duration_us: Number = field(default=None, name="dur")
    args: Args = _NO_ARGS


class Device(Struct, rename="camel"):
    id: int
    name: str | None = None
    compute_major: int | None = None
    compute_minor: int | None = None
    num_sms: int | None = None
    max_threads_per_multiprocessor: int | None = None
    regs_per_multiprocessor: int | None = None
    shared_mem_per_multiprocessor: int | None = None


class Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None


class Document(Struct, rename="camel"):
    """The allow-list: other keys hold user, host and job names."""

    trace_events: list[Event] | None = None
    device_properties: list[Device] | None = None
    distributed_info: Distributed | None = None
    base_time_nanoseconds: int = 0
    profile_memory: Number | bool = field(default=None, name="profile_memory")


def not_kineto(shown: Path, what: str) -> InputError:
    return InputError(f"{shown} is {what}; give a trace from torch.profiler's export_chrome_trace(), or from nsys")


def _refusal(shown: Path, error: Exception, event_count: int) -> InputError:
    # Its position is within one block, which would mislead.
    cause = re.sub(r" \(byte \d+\)|\$\.traceEvents\[\d+\]\.?", "", str(error))
    if "truncated" in cause:
        return InputError(f"{shown} is cut short; wait until the profiler has written it, or copy it again")
    where = f" after event {event_count:,}" if event_count else ""
    return InputError(f"{shown} is damaged{where}, or is not from the PyTorch profiler ({cause!r}); export it again")


def read_events(path: Path, shown: Path, take: Callable[[list[Event]], None]) -> Document:
    """Hands the events to `take` in blocks, and returns what stands around them."""
    with path.open("rb") as binary:
        encoding = json.detect_encoding(binary.read(4))
    decoder, event_count = msgspec.json.Decoder(list[Event]), 0
    header, pending = "", ""
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        while len(pending) <= MAX_PENDING_BLOCKS * BLOCK_CHARS and (block := file.read(BLOCK_CHARS)):
            pending += block
            if not header and pending.lstrip().startswith("["):
                raise not_kineto(shown, OTHER_PROGRAM)
            if not header and (opening := _EVENTS.search(pending)):
                header, pending = pending[: opening.end()], pending[opening.end() :]
            if header and (whole := _WHOLE_EVENTS.match(pending)):
                events = []
                # The cut can fall inside an event, or after the last one. Real damage fails again at the end.
                with suppress(msgspec.MsgspecError, RecursionError):
                    events, pending = decoder.decode(f"[{whole[1]}]"), pending[whole.end() :]
                take(events)
                event_count += len(events)
    try:
        document = msgspec.json.decode(header + pending, type=Document)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise _refusal(shown, error, event_count) from error
    if document.trace_events is None:
        raise not_kineto(shown, "a JSON file with no traceEvents, not a profile")
    take(document.trace_events)
    return document
