"""The columns of a `Trace`'s frames. Every reader's output is checked against them.

Times are nanoseconds since the capture began, and `end_ns >= start_ns`.
A `thread` is `pid * THREADS_PER_PID + tid`, and a `gpu` is an index into `Trace.gpus`.
"""

import polars as pl

Schema = dict[str, type[pl.DataType]]

_TIMES: Schema = {"start_ns": pl.Int64, "end_ns": pl.Int64}
_HOST_EVENT: Schema = {**_TIMES, "thread": pl.Int64, "name": pl.Enum}
_ON_STREAM: Schema = {"gpu": pl.Int16, "pid": pl.Int32, "stream": pl.Int32, "correlation": pl.UInt32}

SCHEMAS: dict[str, Schema] = {
    # Kernels, graphs, copies and memsets.
    "ops": {
        **_TIMES,
        **_ON_STREAM,
        "kind": pl.UInt8,  # an OpKind
        "name": pl.Enum,
        "size_bytes": pl.Int64,  # 0 for kernels
        "pageable": pl.Boolean,  # whether the host side of a copy is not pinned
        "grid": pl.Int64,  # packed by GRID_FACTORS; 0 if not known
        "block": pl.Int64,  # likewise by BLOCK_FACTORS
    },
    # What a sync, an event record or a stream wait acted on.
    "stream_refs": {**_ON_STREAM, "event": pl.Int64},
    # The streams that synchronise implicitly: a context's legacy default stream, and those created as blocking.
    "blocking_streams": {"pid": pl.Int32, "stream": pl.Int32, "legacy": pl.Boolean},
    # Page faults on managed memory.
    "faults": {**_TIMES, "gpu": pl.Int16},
    # Why managed memory moved. These rows are in `ops` too. `reason` is a MigrationReason, or null if not recorded.
    "migrations": {**_TIMES, "gpu": pl.Int16, "size_bytes": pl.Int64, "inbound": pl.Boolean, "reason": pl.UInt8},
    # The time slices that contexts had on a GPU, those of other programs too.
    "gpu_slices": {**_TIMES, "gpu": pl.Int16, "pid": pl.Int32, "context": pl.Int64},
    "metrics": {
        "start_ns": pl.Int64,
        "gpu": pl.Int16,
        "metric": pl.Enum,  # sm_active, occupancy, tensor_active, dram_read, dram_write or clock_hz
        "value": pl.Float64,
    },
    # Allocations and frees of a GPU's memory, which take no time. The totals are those after each.
    "memory": {
        **_TIMES,
        "gpu": pl.Int16,
        "thread": pl.Int64,
        "address": pl.Int64,
        "change_bytes": pl.Int64,  # negative for a free, and 0 for an allocation that failed
        "allocated_bytes": pl.Int64,  # in live tensors; null if the profiler sees only CUDA's own allocations
        "reserved_bytes": pl.Int64,
    },
    # CUDA API calls, one for each correlation id. `kind` is a CallKind.
    "calls": {**_HOST_EVENT, "correlation": pl.UInt32, "kind": pl.UInt8, "failed": pl.Boolean},
    # NVTX ranges.
    "ranges": {
        **_HOST_EVENT,
        "label": pl.Enum,  # the name with its counters replaced by #
        "library": pl.Boolean,  # whether a library opened it, not the program
    },
    # Calls of a framework's operators, outer ones first. `signature` is a hash, never 0, of its row in the next frame.
    "operators": {**_TIMES, "thread": pl.Int64, "signature": pl.UInt64},
    # The fields of a `Signature`. Each list has an item for each argument, and is null if the trace does not record it.
    "signatures": {"signature": pl.UInt64, "name": pl.String, "shapes": pl.List, "types": pl.List, "scalars": pl.List},
    "os_calls": {**_HOST_EVENT, "kind": pl.UInt8},  # an OsKind
    # `group` is equal on all ranks of one communicator. The last three are null if not recorded.
    "mpi_calls": {**_HOST_EVENT, "size_bytes": pl.Int64, "group": pl.UInt64, "group_size": pl.Int64},
    # Each side of a message whose partner is recorded, from its posting to the return of the call that completed it.
    # Both sides have one `channel`: their communicator, two ranks and tag.
    "mpi_messages": {**_TIMES, "thread": pl.Int64, "channel": pl.UInt64, "is_send": pl.Boolean},
    # Calls to a library of GPU collectives that recorded their size.
    "messages": {
        **_TIMES,
        "thread": pl.Int64,
        "size_bytes": pl.Int64,
        "group": pl.UInt64,  # equal on all ranks of one communicator; null if not recorded, as are the next two
        "group_size": pl.Int64,
        "group_axis": pl.UInt8,  # the place in AXES of what the group's description calls it
    },
    # The profiler's records of overhead. With `setup`, it is the program's own loading or JIT compilation.
    "overhead": {**_HOST_EVENT, "setup": pl.Boolean},
    # A thread's time slices. `runnable` says whether it could have gone on at the end, and is null if not known.
    "cpu_slices": {**_TIMES, "thread": pl.Int64, "cpu": pl.Int32, "runnable": pl.Boolean},
    "interpreter": {**_TIMES, "thread": pl.Int64, "state": pl.UInt8},  # an InterpreterState
    # When a process ran and its CUDA work was not traced. `thread` is any one of its threads.
    "untraced": {**_TIMES, "thread": pl.Int64},
    # If a thread has several, the last holds.
    "thread_names": {"thread": pl.Int64, "name": pl.String},
}


def check_frames(events: object) -> None:
    """Raises `TypeError` if one of the object's frames differs from the schema of its name."""
    for name, frame in vars(events).items():
        if isinstance(frame, pl.DataFrame):
            columns = {column_name: dtype.base_type() for column_name, dtype in frame.schema.items()}
            if columns != SCHEMAS[name]:
                raise TypeError(f"the frame {name} has the columns {columns}, not {SCHEMAS[name]}")


def empty_frames(*names: str) -> dict[str, pl.DataFrame]:
    """The frames for what a profiler does not record."""
    return {
        name: pl.DataFrame(
            schema={key: pl.Enum([]) if kind is pl.Enum else kind for key, kind in SCHEMAS[name].items()}
        )
        for name in names
    }
