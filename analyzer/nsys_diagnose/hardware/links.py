"""What collectives reach between the GPUs of one machine."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple

from nsys_diagnose.core.units import US

MACHINE_GPUS = 8  # a larger group spans machines, whose network the trace does not show
_ROWS = tomllib.loads(Path(__file__).with_name("links.toml").read_text(encoding="utf-8"))["links"]


class PeerLink(NamedTuple):
    bus_bytes_per_s: float
    latency_ns: float
    is_nvlink: bool


def peer_link(gpu_name: str | None, ranks: int) -> PeerLink | None:
    """For the smallest measured group that has so many ranks, or else the largest."""
    if not (row := next((own for own in _ROWS if re.search(own["name"], gpu_name or "")), None)):
        return None
    count = next((own for own in row["gb_per_s"] if int(own) >= ranks), str(MACHINE_GPUS))
    return PeerLink(row["gb_per_s"][count] * 1e9, row["latency_us"][count] * US, row["nvlink"])


def bus_factor(operation: str, ranks: float) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    if operation in ("broadcast", "send_receive"):
        return 1
    return (2 if operation == "all_reduce" else 1) * (ranks - 1) / ranks
