"""Data parallelism over more GPUs: the gradients' all-reduce, and the CPUs that the GPUs of a machine share."""

import math
import re
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import frames, units
from nsys_diagnose.core.parts import Parts
from nsys_diagnose.core.units import SECOND, US
from nsys_diagnose.hardware.gpus import link_bytes_per_s
from nsys_diagnose.hardware.links import MACHINE_GPUS, bus_factor, peer_link
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.model.operators import TYPE_BYTES
from nsys_diagnose.model.trace import Gpu, HostEvents
from nsys_diagnose.replay.scenarios import EXPOSED_COLLECTIVE

NETWORK_BYTES_PER_S = 45e9  # one 400 Gb/s port for each machine, less its protocol's share
NETWORK_HOP_NS = 5 * US
# A GPU whose link was not measured gets that of one of these, scaled by their links to the host.
_NVLINK_MODEL, _PCIE_MODEL = "A100-SXM4-80GB", "L40S"
LINK_DOUBT = ByScenario(1.25, 1, 0.9)  # factors on an all-reduce's time: buckets are smaller than the best messages
GRADIENT_BYTES = ByScenario(4, 4, 2)  # for each parameter: FP32 under autocast, or 16 bits throughout
# An optimizer's time, in passes over the gradients at the full bandwidth: from plain SGD to an unfused Adam.
OPTIMIZER_PASSES = ByScenario(3, 12, 80)


class Ring(NamedTuple):
    """The GPUs of a data-parallel job, and what joins them."""

    ranks: int
    bus_bytes_per_s: float
    latency_ns: float
    in_words: str

    def all_reduce_ns(self, size_bytes: float) -> float:
        moved_ns = size_bytes * bus_factor("all_reduce", self.ranks) / self.bus_bytes_per_s * SECOND
        return self.latency_ns + moved_ns if self.ranks > 1 else 0


def ring_of(gpu: Gpu, ranks: int, traced_ranks: int = 1) -> Ring:
    """A job that has a link already keeps its rate."""
    like = (
        _NVLINK_MODEL
        if re.search(r"SXM|DGXS|\bH[28]00?\b|\bH100$", gpu.name or "") and "PCIe" not in str(gpu.name)
        else _PCIE_MODEL
    )
    keeps_rate = traced_ranks > 1
    group = traced_ranks if keeps_rate else ranks
    link = (measured := peer_link(gpu.name, group)) or peer_link(like, group)
    assert link
    rate = link.bus_bytes_per_s * (1 if measured else link_bytes_per_s(gpu.name) / link_bytes_per_s(like))
    inside = f"{'NVLink' if link.is_nvlink else 'PCIe'} at {units.rate(rate)} of bus bandwidth"
    inside = "the link that the job has now" if keeps_rate else inside
    if ranks <= MACHINE_GPUS:
        return Ring(
            ranks, rate, link.latency_ns, f"{inside}, between all" if keeps_rate else f"one machine, with {inside}"
        )
    machines = -(-ranks // MACHINE_GPUS)
    words = f"{machines:,} machines of {MACHINE_GPUS} GPUs, with {inside} in each and 400 Gb/s between them"
    return Ring(
        ranks, min(rate, NETWORK_BYTES_PER_S), link.latency_ns + 2 * machines.bit_length() * NETWORK_HOP_NS, words
    )


def exposed_ns(ring: Ring, gradient_bytes: ByScenario, backward_ns: float) -> ByScenario:
    """Buckets are reduced while the backward pass goes on, but for the last, and for what outlasts it."""
    times_ns = (ring.all_reduce_ns(size) * doubt for size, doubt in zip(gradient_bytes, LINK_DOUBT, strict=True))
    pairs = zip(times_ns, EXPOSED_COLLECTIVE, strict=True)
    return ByScenario(*(max(time_ns * last, time_ns - backward_ns) for time_ns, last in pairs))


def accumulated_bytes(host: HostEvents, parts: Parts) -> ByScenario:
    """Of the gradients that autograd hands to parameters, where the trace has their shapes."""
    gradients = catalogue.named(host.signatures, "name", catalogue.GRADIENT_OPERATOR).drop_nulls("shapes")
    calls = frames.filtered(
        host.operators, parts.hold_start, pl.col("signature").is_in(gradients["signature"].implode())
    )
    counts, totals = dict(frames.counts(calls, "signature").rows()), np.zeros(3)
    for signature, shapes, types in gradients["signature", "shapes", "types"].rows():
        value_bytes = TYPE_BYTES.get(types[0]) if types else None
        totals += (
            np.multiply(value_bytes or GRADIENT_BYTES, math.prod(shapes[0]) * counts.get(signature, 0)) if shapes else 0
        )
    return ByScenario(*totals.tolist())
