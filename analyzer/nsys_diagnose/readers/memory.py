"""How much memory a trace may take."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

if sys.platform != "win32":
    import resource

# `ulimit` counts memory that is only reserved: threads' stacks, and the allocators' spare room.
RESERVED_BYTES, USED_SHARE = 300 * 10**6, 0.8
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory_bytes() -> int:
    """The least of what the machine, a container and `ulimit` still allow."""
    held, limits = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()) - held.rss)
    if sys.platform != "win32":
        for kind, held_bytes in ((resource.RLIMIT_AS, held.vms), (resource.RLIMIT_DATA, getattr(held, "data", 0))):
            if (limit := resource.getrlimit(kind)[0]) > 0:
                limits.append(int((limit - held_bytes - RESERVED_BYTES) * USED_SHARE))
    return max(min(limits), 0)
