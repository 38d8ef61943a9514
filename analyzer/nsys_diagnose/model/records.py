"""The records that rules need, each as the option of `nsys` that collects it."""

from collections.abc import Iterable
from enum import StrEnum


class Record(StrEnum):
    CUDA = "--trace=cuda"
    RANGES = "--trace=nvtx"
    OS_CALLS = "--trace=osrt"
    MPI = "--trace=cuda,mpi"
    GIL = "--trace=cuda,nvtx,python-gil"
    GRAPH_NODES = "--cuda-graph-trace=node"
    CPU_SAMPLES = "--sample=process-tree"
    CPU_SLICES = "--cpuctxsw=process-tree"
    PYTHON_SAMPLES = "--python-sampling=true"
    GPU_SLICES = "--gpuctxsw=true"


# A first capture has these. The others slow the program or need privileges, so a report asks for them given cause.
FIRST_RECORDS = (Record.CUDA, Record.RANGES, Record.OS_CALLS, Record.GRAPH_NODES, Record.CPU_SAMPLES, Record.CPU_SLICES)
_LISTS = ("--trace", "--pytorch", "--cudabacktrace")


def singly(options: Iterable[str]) -> list[str]:
    """`--trace=a,b` as `--trace=a` and `--trace=b`."""
    parts = (option.partition("=") for option in options)
    return [
        f"{flag}={value}" for flag, _, values in parts for value in (values.split(",") if flag in _LISTS else [values])
    ]


def merged(options: Iterable[str]) -> list[str]:
    """Each flag once, as nsys demands: lists are joined, and otherwise the last value wins."""
    values: dict[str, list[str]] = {}
    for flag, _, value in (option.partition("=") for option in singly(options)):
        values[flag] = [*values.get(flag, []), value] if flag in _LISTS else [value]
    return [f"{flag}={','.join(dict.fromkeys(listed))}" for flag, listed in values.items()]
