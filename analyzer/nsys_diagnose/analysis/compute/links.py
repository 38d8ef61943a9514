"""What the link between host and GPU can carry. Exports do not record it, so it comes from the GPU's model."""

import re
from typing import NamedTuple

GB = 10**9
LARGE_COPY_BYTES = 1 << 20  # below this, a copy's fixed cost hides the link's rate


class Link(NamedTuple):
    name: str
    bytes_per_s: int
    """What large pinned copies reach in practice, about four fifths of the nominal rate."""


# The best link that each model supports; the first match wins.
_LINKS = (
    (r"\bG[HB][23]00\b", Link("NVLink-C2C", 300 * GB)),
    (r"\b(H[128]00|H20|B[123]00)\b|RTX 50\d\d(?! Ada)[^0]*$|Blackwell", Link("PCIe 5.0 x16", 50 * GB)),
    (r"RTX (30|40)[56]0\b", Link("PCIe 4.0 x8", 12 * GB)),
    (r"\b(A[18]00|A10G?|A[34]0|L4|L[24]0S?)\b|RTX (A\d000|[34]0[789]0)|\bAda\b", Link("PCIe 4.0 x16", 24 * GB)),
    (r"\b(V100S?|P100|T4)\b|RTX 20[678]0|Quadro|GTX|TITAN", Link("PCIe 3.0 x16", 12 * GB)),
)
# Assumed for an unknown GPU: the slowest link still common, so that gains from pinning are not overstated.
SLOWEST_LINK = Link("PCIe 3.0 x16", 12 * GB)


def host_link(gpu_name: str | None) -> Link | None:
    return next((link for pattern, link in _LINKS if re.search(pattern, gpu_name or "")), None)


def lacks_peer_access(gpu_name: str | None) -> bool:
    """GeForce cards since the 40 series have no NVLink, and their driver allows no peer access over PCIe."""
    return bool(re.search(r"GeForce RTX [45]0\d\d", gpu_name or ""))
