"""Wording of a parallel job's axes and messages."""

from nsys_diagnose.core import units
from nsys_diagnose.model.parallelism import Axis, MessageSize
from nsys_diagnose.model.result import DiagnosisFields

AXIS_HEADINGS = ("Ranks", "Time", "Waiting", "Transfer", "Exposed")
SIZE_HEADINGS = (
    "Ranks",
    "Size",
    "Calls, all ranks",
    "Transfer",
    "Algorithm bandwidth",
    "Bus bandwidth",
    "Such GPUs reach",
)
SIZE_NOTE = (
    "Sizes and bandwidths are counted as nccl-tests counts them. The transfer is the median from the last rank's "
    "arrival or, with no partner in the trace, that of the fastest calls, which may still be mostly waiting. The last "
    "rate is for large messages within one machine. Only sizes from NCCL or a process group are read."
)
_EVIDENCE = {
    "group": "its process group's description",
    "kernels": "its kernels' names",
    "ranges": "the ranges around it",
    "pattern": "its operations, and the kind of program (inferred)",
}
Cell = tuple[float | None, str]


def operation(name: str) -> str:
    return "send and receive" if name == "send_receive" else name.replace("_", "-")


def axis_name(axis: Axis) -> str:
    kind = "Not known" if axis.kind == "unknown" else axis.kind.capitalize()
    return f"{kind} ({', '.join(map(operation, axis.operations))})"


def evidence(axis: Axis) -> str:
    return "" if axis.kind == "unknown" else _EVIDENCE[axis.evidence]


def axes_note(diagnosis: DiagnosisFields) -> str:
    span = "one step" if diagnosis.parallelism[0].per_step_ns is not None else "the window"
    return f"Times are for {span} of the average GPU. Exposed time has no compute beside it, and includes waiting."


def axis_cells(axis: Axis) -> list[Cell]:
    scale = 1 if axis.per_step_ns is None else axis.per_step_ns / max(axis.total_ns, 1)
    times_ns = (axis.total_ns, axis.waiting_ns, axis.transfer_ns, axis.exposed_ns)
    times = [(own, "" if own is None else units.duration(own * scale)) for own in times_ns]
    return [(axis.size, f"{axis.size:,}" if axis.size else ""), *times]


def size_cells(row: MessageSize) -> list[Cell]:
    rates = (row.algorithm_bytes_per_s, row.bus_bytes_per_s, row.link_bytes_per_s)
    return [
        (row.ranks, f"{row.ranks:,}" if row.ranks else ""),
        (row.size_bytes, units.size(row.size_bytes) if row.size_bytes else ""),
        (row.count, f"{row.count:,}"),
        (row.transfer_ns, units.duration(row.transfer_ns)),
        *((own, units.rate(own) if own else "") for own in rates),
    ]


def sized(diagnosis: DiagnosisFields) -> list[MessageSize]:
    return [row for row in diagnosis.message_sizes if row.size_bytes]
