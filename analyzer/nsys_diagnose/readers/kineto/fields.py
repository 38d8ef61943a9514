"""The fields of a trace's JSON that a diagnosis uses."""

from typing import Any

from msgspec import Raw, Struct, field

_NULL = Raw(b"null")

Number = int | float | str | None
"""Kineto writes "N/A" or "inf" where it has no number, and old versions write thread ids as text."""
Dimensions = tuple[int, int, int] | str | None
"""A Triton operator gives its grid as Python source."""


class Args(Struct, frozen=True, gc=False):
    correlation: Number = None
    operator_id: Number = field(default=None, name="External id")
    device: Number = None
    stream: Number = None
    size_bytes: Number = field(default=None, name="bytes")
    grid: Dimensions = None
    block: Dimensions = None
    in_device: Number = field(default=None, name="inDevice")  # a peer copy has this in place of `device`
    copy_kind: Number = field(default=None, name="copy kind")
    source_kind: Number = field(default=None, name="src kind")
    target_kind: Number = field(default=None, name="dst kind")
    registers: Number = field(default=None, name="registers per thread")
    shared_bytes: Number = field(default=None, name="shared memory")
    shapes: Raw = field(default=_NULL, name="Input Dims")
    types: Raw = field(default=_NULL, name="Input type")
    scalars: Raw = field(default=_NULL, name="Concrete Inputs")
    call_stack: Any = field(default=None, name="Call stack")  # in old versions, in place of Python's own events
    elements_in: Number = field(default=None, name="In msg nelems")
    elements_out: Number = field(default=None, name="Out msg nelems")
    dtype: Number = None
    group_size: Number = field(default=None, name="Group size")
    group_ranks: Any = field(default=None, name="Process Group Ranks")
    group_description: Any = field(default=None, name="Process Group Description")
    device_type: Number = field(default=None, name="Device Type")
    memory_device: Number = field(default=None, name="Device Id")
    address: Number = field(default=None, name="Addr")
    change_bytes: Number = field(default=None, name="Bytes")
    allocated_bytes: Number = field(default=None, name="Total Allocated")
    reserved_bytes: Number = field(default=None, name="Total Reserved")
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
    total_global_mem: int | None = None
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
    base_time_nanoseconds: int | float = 0
    profile_memory: Number | bool = field(default=None, name="profile_memory")
