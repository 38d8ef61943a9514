"""Servers and token generation."""

from functools import partial

from nsys_diagnose.findings.ledger_rule import Needs
from nsys_diagnose.findings.rule import Section
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.topics.serving import (
    figures,
    memory_bound_decode,
    missing_kv_cache,
    prefill_interference,
    waiting_for_requests,
)

RULES = (waiting_for_requests.RULE, memory_bound_decode.RULE, missing_kv_cache.RULE, prefill_interference.RULE)


def section(run: Needs) -> Section:
    if (gpu := run.window.generator) is None or gpu.tokens is None or run.lost.too_many:
        return partial(DiagnosisFields, generation=None, serving=None)
    return partial(
        DiagnosisFields, generation=figures.generation(gpu, gpu.tokens), serving=figures.serving(run, gpu, gpu.tokens)
    )
