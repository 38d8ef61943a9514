"""Servers and token generation."""

from functools import partial
from typing import Protocol

from nsys_diagnose.findings.ledger_rule import Needs
from nsys_diagnose.findings.rule import Section
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.model.serving import Serving
from nsys_diagnose.topics.serving import (
    figures,
    memory_bound_decode,
    missing_kv_cache,
    prefill_interference,
    waiting_for_requests,
)

RULES = (waiting_for_requests.RULE, memory_bound_decode.RULE, missing_kv_cache.RULE, prefill_interference.RULE)


def serving_figures(run: Needs) -> Serving | None:
    gpu = run.window.generator
    return figures.serving(run, gpu, gpu.tokens) if gpu and gpu.tokens and not run.lost.too_many else None


class ServingNeeds(Needs, Protocol):
    serving: Serving | None


def section(run: ServingNeeds) -> Section:
    gpu = run.window.generator
    generation = figures.generation(gpu, gpu.tokens) if gpu and gpu.tokens and run.serving else None
    return partial(DiagnosisFields, generation=generation, serving=run.serving)
