"""The part of a result that answers "fix, batch or buy", and what the work costs."""

from dataclasses import dataclass
from typing import Literal

from nsys_diagnose.model.speedup import Speedup

OptionKind = Literal["fix", "batch", "gpu", "gpus"]


@dataclass(frozen=True, kw_only=True)
class BeforeAndAfter:
    now: float
    after_plan: float
    """For the same work. With no plan, it is `now`."""


@dataclass(frozen=True, kw_only=True)
class WorkCost:
    """Of the analysed GPUs, in the currency of the price. Each is null where its amount of work is not known."""

    currency: str
    job_gpu_count: int
    """Of the whole job, if the trace shows more than are analysed."""
    per_step: BeforeAndAfter | None
    per_million_tokens: BeforeAndAfter | None
    per_million_samples: BeforeAndAfter | None
    per_run: BeforeAndAfter | None
    tokens_source: Literal["given", "trace"] | None
    """From the trace, they are the tokens that a server decodes."""


@dataclass(frozen=True, kw_only=True)
class Option:
    """One way to go faster."""

    kind: OptionKind
    label: str
    what_if: str | None
    """The value of --what-if that asks about it."""
    after_plan: bool
    """Whether it is set against the job once the plan is carried out, rather than as it is."""
    is_faster: bool
    """Whether it is a GPU whose peaks are clearly higher."""
    speedup: Speedup | None
    """In throughput. Null where the trace cannot support a range, and `notes` then says why."""
    next_bottleneck: str | None
    next_path: dict[str, float]
    """The predicted critical path, as shares by cause, the largest first."""
    known_share: float | None
    """Of the kernels' time, that whose work is known."""
    fits: bool | None
    unit_cost: float | None
    """For the decision's `unit` of work, given prices."""
    break_even_ratio: float | None
    """For another GPU: the price, over today's GPU's, at which the work costs the same."""
    break_even_price: float | None
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class BatchProjection:
    batch: float
    """As a factor on today's, as are the next two."""
    throughput: float
    latency: float
    fits: bool | None


@dataclass(frozen=True, kw_only=True)
class Decision:
    summary: str
    winner: OptionKind | None
    """Null if nothing gains much, or the trace cannot tell."""
    options: tuple[Option, ...]
    unit: Literal["step", "million_tokens", "million_samples"] | None
    batches: tuple[BatchProjection, ...]
    largest_batch: float | None
    """The factor on today's batch that fills the memory. Null without memory records."""
    run_ns: BeforeAndAfter | None
    """How long the whole run takes, given its steps or tokens."""
    after_fixes: tuple[str, ...] = ()
    """The plan's findings that the options `after_plan` count on: those with no assumed factor or mere ceiling."""
