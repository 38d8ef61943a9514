"""Look a GPU up in gpus.toml and architectures.toml, whose headers explain the fields.

Exports do not record the link between host and GPU, so that comes from the GPU's model too.
"""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from nsys_diagnose.model.trace import Gpu

Capability = tuple[int, int]

GB = 10**9
LARGE_COPY_BYTES = 1 << 20  # below this, a copy's fixed cost hides the link's rate
_INTEGRATED = "integrated"


class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    source: tuple[str, ...]
    capability: str | None = None
    tflops: dict[str, float] = {}
    sms: int | None = None
    mhz: int | None = None
    gb_per_s: float | None = None
    memory_gb: tuple[int, ...] = ()
    link: str | None = None
    geforce: bool = False
    tensor_divisor: int = 1
    per_clock: dict[str, int] = {}
    tensor_cores: bool = True
    peer_access: bool = True


class Architecture(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    per_clock: dict[str, int] = {}
    integrated: bool = False
    top_mhz: int | None = None


@cache
def table(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


@cache
def model(gpu_name: str | None) -> Model:
    """A GPU that is not listed gets a row of defaults."""
    name, listed = gpu_name or "", table("gpus")
    row = next((row for row in listed["gpus"] if re.search(row["name"], name, re.I)), {"name": "", "source": ()})
    if re.search(listed["variant"], name):
        row = {key: row[key] for key in row.keys() - {"capability", "tflops", "sms", "mhz", "gb_per_s", "memory_gb"}}
    return msgspec.convert(row, Model)


@cache
def architecture(capability: Capability | None) -> Architecture:
    key = ".".join(map(str, capability or ()))
    return msgspec.convert(table("architectures").get(key, {"source": ""}), Architecture)


def capability_of(gpu_name: str | None) -> Capability | None:
    major, _, minor = (model(gpu_name).capability or "").partition(".")
    return (int(major), int(minor)) if major else None


def may_be_geforce(capability: Capability | None, gpu_name: str | None) -> bool:
    """With no name, whether its architecture has any."""
    if gpu_name:
        return model(gpu_name).geforce
    key = ".".join(map(str, capability or ()))
    return any(row.get("geforce") and row.get("capability") == key for row in table("gpus")["gpus"])


class Link(NamedTuple):
    name: str
    bytes_per_s: int
    """What large pinned copies reach in practice."""


def is_integrated(gpu: Gpu) -> bool:
    """Whether it shares the host's memory, as on a Jetson, so that there is no link for a copy to cross."""
    return architecture(gpu.capability).integrated or model(gpu.name).link == _INTEGRATED


def host_link(gpu_name: str | None) -> Link | None:
    """The best link that the GPU supports. None for a model that is not known, or has no link."""
    name = model(gpu_name).link
    return Link(name, table("gpus")["links"][name] * GB) if name and name != _INTEGRATED else None


def link_bytes_per_s(gpu_name: str | None) -> int:
    """An unknown GPU is taken to have the slowest link, so that gains from pinning are not overstated."""
    link = host_link(gpu_name)
    return link.bytes_per_s if link else min(table("gpus")["links"].values()) * GB


def lacks_peer_access(gpu_name: str | None) -> bool:
    """GeForce cards since the 40 series have no NVLink, and their driver allows no peer access over PCIe."""
    return not model(gpu_name).peer_access
