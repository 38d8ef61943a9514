"""The part of a result that describes token generation."""

from dataclasses import dataclass
from typing import Literal

StepKind = Literal["prefill", "decode", "mixed"]
TokenEvidence = Literal["nvtx", "kernels", "shapes", "pattern"]


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The workload's decode steps. One gives a token to each sequence of its batch."""

    evidence: TokenEvidence
    token_ns: int
    """The mean decode step."""
    token_p50_ns: int
    token_p99_ns: int
    tokens_per_s: float
    """For one sequence."""
    decode_steps: int
    decode_bottleneck: str
    request_count: int | None
    """In prefills. A prompt that is cut into chunks counts for each. This and the fields below are null without any."""
    first_token_ns: int | None
    """The mean time from a prefill step's first launch to its end. Queueing and tokenising come on top."""
    first_token_max_ns: int | None
    """The same for the longest run of prefill steps with no other step between them."""
    prefill_share: float | None
    """Of the time in prefill and decode."""
    prefill_bottleneck: str | None


@dataclass(frozen=True, kw_only=True)
class StepsOfKind:
    """The timed steps of one kind, on the GPU that stands for the job. Amounts are means for a step."""

    kind: StepKind
    count: int
    step_ns: int
    p50_ns: int
    p99_ns: int
    requests: float | None
    tokens: float | None
    """Of prompts, and one for each request that decodes. Null where the trace does not say, as is `requests`."""
    tokens_per_s_per_gpu: float | None
    """While such steps run."""
    ledger_ns: dict[str, int]
    """Of all these steps."""
    bottleneck: str
    graph_launches: float


@dataclass(frozen=True, kw_only=True)
class BatchPoint:
    """The steps of one kind with one number of tokens."""

    kind: StepKind
    tokens: int
    count: int
    step_ns: int


@dataclass(frozen=True, kw_only=True)
class Serving:
    evidence: TokenEvidence
    kinds: tuple[StepsOfKind, ...]
    by_batch: tuple[BatchPoint, ...]
    gpu_count: int | None
    """The GPUs that share each step's tokens, traced or not. Null if the trace shows peers, but not how many."""
    output_tokens_per_s_per_gpu: float | None
    """Tokens decoded, over the time of all timed steps. With `speculates` it is a lower bound."""
    speculates: bool
    stolen_ns: int | None
    """The least time that running requests lost to others' prefills. Null without an engine's ranges."""
    stolen_share: float | None
    """Of the time in which requests were decoding."""
    weight_bytes: int | None
    kv_cache_bytes: int | None
    """What one GPU reads in a decode step."""
    bytes_source: Literal["given", "shapes", "uploads"] | None
    decode_mbu: float | None
    prefill_mfu: float | None
    flops_source: Literal["given", "shapes"] | None
    host_ns: dict[str, int]
    """The time in timed steps for which the GPU waited for the host, by what the host did. Empty if nothing says."""
