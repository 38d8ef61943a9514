"""The changes whose effect can be predicted, and how users write them."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import Floats, Ints
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.text import visible
from nsys_diagnose.model.errors import OptionError
from nsys_diagnose.model.redaction import REDACTED
from nsys_diagnose.model.trace import OpKind

WORTHWHILE = 1.02  # a smaller speed-up is hard to even measure


def predicted_factor(speedup: float) -> str:
    """Rounding must not make a gain that is dismissed look like one that is advised."""
    text = units.factor(speedup)
    return f"under {text}" if speedup < WORTHWHILE and text == units.factor(WORTHWHILE) else text


class FixKind(StrEnum):
    DATA = "data"
    GRAPH = "graph"
    SYNC = "sync"
    PIN = "pin"
    OVERLAP = "overlap"
    H2D = "h2d"
    D2H = "d2h"
    COMM = "comm"
    D2D = "d2d"
    ALLOC = "alloc"
    INIT = "init"
    HOST = "host"
    KERNELS = "kernels"
    GPU = "gpu"
    BATCH = "batch"
    GPUS = "gpus"


PROJECTIONS = (FixKind.GPU, FixKind.BATCH, FixKind.GPUS)
_NEEDS_FACTOR = {FixKind.BATCH, FixKind.GPUS, FixKind.KERNELS, FixKind.H2D, FixKind.D2H, FixKind.COMM, FixKind.D2D}
_TAKES_FACTOR = _NEEDS_FACTOR | {FixKind.DATA, FixKind.HOST}
_TAKES_TEXT = {FixKind.KERNELS, FixKind.SYNC}
_TARGETS = {FixKind.PIN: ("h2d", "d2h"), FixKind.OVERLAP: ("h2d", "d2h", "comm")}
FACTOR_RANGE = (0.001, 1e6)  # wide enough for any question, narrow enough that times stay finite
SYNTAX = (
    "kernels[:NAME]=N, data[=N], graph, sync[:SITE], pin[:h2d|d2h], overlap[:h2d|d2h|comm], "
    "h2d=N, d2h=N, d2d=N, comm=N, alloc, init, host[=N], gpu=NAME, batch=N, gpus=N"
)


class ByScenario(NamedTuple):
    """One value for each of the replay's scenarios."""

    pessimistic: float
    expected: float
    optimistic: float

    def times(self, factor: float) -> "ByScenario":
        return ByScenario(*(value * factor for value in self))


NONE_WON, ALL_WON = ByScenario(0, 0, 0), ByScenario(1, 1, 1)
UNKNOWN_WON = ByScenario(0, 0.5, 1)  # for a gain that has only a ceiling; the plan counts on half of it


class KernelSaving(NamedTuple):
    """The share of their time that the launches of one kernel and configuration save."""

    name: str
    grid: int
    block: int
    share: ByScenario
    most: float
    """The share that no change of this kind can exceed."""
    launches_gone: ByScenario = NONE_WON
    """The share of the launches that is no longer made at all, whether their work goes or joins that of others."""
    is_helper: bool = False
    """Whether a library launches it on the way to another kernel. The dispatch before it is then that one's."""


class HostTime(StrEnum):
    """The targets of the `host` fixes that findings advise."""

    WORK = "work"
    OVERLAPPED_WORK = "overlapped_work"
    COLLECTING = "collecting"
    GIL_WAIT = "gil_wait"
    PREEMPTED = "preempted"
    BLOCKING_LAUNCHES = "blocking_launches"


GAPS = "gaps"  # the target of `graph` for kernels that are in graphs already: the time between them


@dataclass(frozen=True)
class Fix:
    kind: FixKind
    target: str = ""
    """Part of a kernel's name or of a sync's site, or one of h2d, d2h and comm. Empty for all. Or a GPU's name."""
    factor: float = math.inf
    """How many times faster. Infinite where the time goes away altogether."""
    is_assumed: bool = False
    """Whether `factor` is only a what-if. The time may then as well stay, or go altogether."""
    floor: ByScenario | None = None
    """For `data`: the least time that the loader's limits leave, as a share of the time now."""
    beside_share: float = 1
    """For `overlap:comm`: the share of the compute that can run beside the collectives."""

    def __str__(self) -> str:
        if self.kind == FixKind.GPU:
            return f"{self.kind}={self.target}"
        target = f":{self.target}" if self.target else ""
        return f"{self.kind}{target}" + (f"={self.factor:g}" if math.isfinite(self.factor) else "")

    def shown(self, redact: bool) -> str:
        withheld = redact and self.target and self.kind in _TAKES_TEXT
        return str(replace(self, target=REDACTED if withheld else visible(self.target)))

    def covers(self, target: str) -> bool:
        return self.target in ("", target)


def halved(kind: FixKind, target: str = "") -> Fix:
    """For a change whose effect the trace cannot tell."""
    return Fix(kind, target, factor=2, is_assumed=True)


# Users cannot write the changes below. Each is known by its identity, since arrays have no hash.


@dataclass(frozen=True, eq=False)
class FasterKernels:
    savings: tuple[KernelSaving, ...]


class HostMeanwhile(Enum):
    """What the threads do while the GPU loses time."""

    HELD_UP = auto()  # they lose it too
    MAY_WAIT = auto()  # they work, unless their long gaps are waits for the GPU
    WORKS = auto()


@dataclass(frozen=True, eq=False)
class Shorten:
    """All work and all delays lose a share of the time that they spend in `spans`."""

    spans: Mapping[int, Spans]
    """By GPU index. A thread goes by the GPU that it mostly launches on."""
    won: ByScenario = ALL_WON
    only: tuple[OpKind, ...] = ()
    """If given, operations of these kinds alone lose time."""
    host: HostMeanwhile = HostMeanwhile.HELD_UP
    least_left: float = 0
    """Of the kernels' time after this change, the share that no saving in kernels can go below."""


@dataclass(frozen=True, eq=False)
class Skip:
    """The calls in `spans` are no longer made, so that their operations, their waits and the host's time there go."""

    spans: Mapping[int, Spans]
    """By thread."""


@dataclass(frozen=True, eq=False)
class Rebalance:
    """Each GPU's kernels take a factor of their time, which changes from step to step."""

    edges_ns: Mapping[int, Ints]
    factors: Mapping[int, Floats]
    """Both are by GPU index. The factors have a row for each scenario, and a column for each step."""


KernelKey = tuple[str, int, int]
"""A kernel's name, and its packed grid and block."""


class Scaling(NamedTuple):
    """Of an operation's time, all beyond `fixed_ns` takes a factor."""

    fixed_ns: float
    factor: ByScenario


@dataclass(frozen=True, eq=False)
class Rescale:
    """The job on another GPU, at another batch size or on more GPUs."""

    work: float
    """The work of a step, over today's. A gain is in throughput."""
    kernels: Mapping[KernelKey, ByScenario]
    other_kernels: ByScenario
    """Both are factors on the time."""
    transfers: Mapping[OpKind, Scaling]
    batch: float
    """The factor on a loader's work."""
    host_work: ByScenario
    added_share: ByScenario
    """New communication that kernels have to wait for, as a share of their time today."""
    least_share: ByScenario
    """The time that CPUs which the GPUs share need for a step, as a share of today's."""
    most_speedup: float
    """On the same GPU, more work never makes a step shorter. Infinite where there is no such limit."""


Change = Fix | FasterKernels | Shorten | Skip | Rebalance | Rescale


def work_of(changes: Iterable[Change]) -> float:
    return math.prod(change.work for change in changes if isinstance(change, Rescale))


def savings_of(changes: Iterable[Change]) -> list[KernelSaving]:
    return [saving for change in changes if isinstance(change, FasterKernels) for saving in change.savings]


class SyncSelector(NamedTuple):
    """The SITE of `sync:SITE`, in lower case. A site matches by the whole text, or by all of the other fields."""

    text: str
    direction: str | None
    """d2h or h2d."""
    size_bytes: int | None
    call: str
    range_name: str
    words: tuple[str, ...]
    """Each is part of the call's name or of the range's."""


def parse_sync_selector(site: str) -> SyncSelector:
    """A site is as in `readback`, `metrics`, or `readback of 4 B (cudaMemcpy) in "metrics"`. Every part is optional."""
    rest = text = site.lower()

    def take(pattern: str) -> str:
        nonlocal rest
        match = re.search(pattern, rest)
        rest = re.sub(pattern, " ", rest, count=1)
        return match[1] if match else ""

    range_name = take('["\u201c](.*?)["\u201d]?\\s*$')
    call, size = take(r"\(([^)]*)\)?"), take(r"\b(\d{1,9})(?: b)?(?!\S)")
    direction = {"readback": "d2h", "upload": "h2d", "blocking": "h2d"}.get(take(r"\b(readback|upload|blocking)\b"))
    words = tuple(word for word in re.findall(r"[^\s)\u201d]+", rest) if word not in ("of", "in", "upload"))
    return SyncSelector(text, direction, int(size) if size else None, call, range_name, words)


def parse_fix(text: str) -> Fix:
    def refuse(why: str) -> OptionError:
        return OptionError(f"cannot read the what-if {text!r}: {why}; the changes are {SYNTAX}")

    if named := re.fullmatch(r"\s*gpu\s*(?:=(.*))?", text, re.S):
        if not (named[1] or "").strip():
            raise refuse("gpu needs a name, as in gpu=H100")
        return Fix(FixKind.GPU, named[1].strip())
    head, equals, number = text.strip().rpartition("=")
    if not equals or head.startswith("sync:"):
        head, equals = text.strip(), ""
    name, _, target = head.partition(":")
    try:
        kind = FixKind(name)
    except ValueError:
        raise refuse(f"there is no change called {name!r}") from None
    if kind == FixKind.GPU or (target and kind not in _TAKES_TEXT and target not in _TARGETS.get(kind, ())):
        raise refuse(f"{kind} cannot be limited to {target!r}")
    if not equals:
        if kind in _NEEDS_FACTOR:
            raise refuse(f"{kind} needs a factor, as in {head}=2")
        return Fix(kind, target)
    if kind not in _TAKES_FACTOR:
        raise refuse(f"{kind} takes no factor")
    try:
        factor = float(number)
    except ValueError:
        factor = math.nan
    if not FACTOR_RANGE[0] <= factor <= FACTOR_RANGE[1]:
        raise refuse(f"the factor must be a number from {FACTOR_RANGE[0]:g} to {FACTOR_RANGE[1]:,.0f}")
    if kind == FixKind.GPUS and not factor.is_integer():
        raise refuse("the GPUs must be a whole number")
    return Fix(kind, target, factor)
