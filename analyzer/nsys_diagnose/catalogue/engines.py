"""The engines that serve language models: their step ranges, their host work and their options."""

import re
from typing import Literal, NamedTuple

from nsys_diagnose.catalogue.table import load

Setting = Literal[
    "graph_sizes", "graphs", "prefill_graphs", "whole_graphs", "larger_chunks", "smaller_chunks", "overlap",
    "more_for_the_host", "detokenising", "sampling", "concurrency", "speculation", "weights", "kv_cache",
]  # fmt: skip
MAX_COUNT_DIGITS = 9  # a longer number is no count of tokens

_NAMES, _SETTINGS = load("engines"), load("engine_settings").entries
_STEPS = [re.compile(pattern) for pattern in _NAMES.regexes_in("step").values()]
STEP_RANGE = "|".join(re.sub(r"\?P<\w+>", "?:", pattern.pattern) for pattern in _STEPS)
HOST_WORK = _NAMES.regexes_in("host_work")
LANGUAGE_ENGINES = ("vLLM", "SGLang", "TensorRT-LLM", "llama.cpp")


class StepCounts(NamedTuple):
    """None where the range does not say."""

    prefill_requests: int | None
    prefill_tokens: int | None
    decode_requests: int | None
    speculates: bool


def step_counts(name: str) -> StepCounts | None:
    """What the range of an engine's step says of it."""
    if not (found := next(filter(None, (pattern.match(name) for pattern in _STEPS)), None)):
        return None
    given = {key: text for key, text in found.groupdict().items() if text}
    counts = {key: int(text[:MAX_COUNT_DIGITS]) for key, text in given.items() if text.isdecimal()}
    prefilling, decoding = counts.get("prefill_requests", 0), counts.get("decode_requests", 0)
    return StepCounts(
        prefill_requests=prefilling,
        prefill_tokens=counts.get("prefill_tokens", None if prefilling else 0),
        decode_requests=None if "mixed" in given else decoding,
        speculates="speculative" in given or counts.get("decode_tokens", 0) > decoding,
    )


def advice(setting: Setting, engine: str | None) -> str:
    """The change, and what it does to latency and to throughput."""
    row = _SETTINGS[setting]
    return f"{row.get(engine, row['other'])} {row['effect']}"
