"""What a step is worth where the traces show it: a batch of samples, or a token for each sequence."""

from nsys_diagnose.comparison.alignment import (
    agree,
    same_step_count,
    step_count,
)
from nsys_diagnose.model.operators import MATRIX_OPERATORS
from nsys_diagnose.model.result import DiagnosisFields


def batch_size(run: DiagnosisFields) -> int | None:
    batch = run.program and run.program.batch
    return int(batch.value) if batch and batch.value.isdecimal() else None


def steps_are_tokens(before: DiagnosisFields, after: DiagnosisFields) -> bool:
    """Whether a step is a token for as many sequences in both runs, however much each computes for it."""
    if not (before.generation or after.generation) or batch_size(before) != batch_size(after):
        return False
    return batch_size(before) is not None and (
        bool(before.generation and after.generation) or same_step_count(before, after)
    )


def batches_of(before: DiagnosisFields, after: DiagnosisFields) -> tuple[float, float] | None:
    """The two batches, if the traces show them, and they are all that differs in a step's work."""
    first, second = batch_size(before), batch_size(after)
    if not (first and second and before.steps and after.steps) or first == second:
        return None
    # With more micro-batches in a step, or longer sequences, the batch alone is not the step's work.
    runs = [
        ([own for own in run.operators if own.family in MATRIX_OPERATORS], step_count(run)) for run in (before, after)
    ]
    calls = [sum(own.count for own in operators) / steps for operators, steps in runs]
    flops = [sum(own.flops or 0 for own in operators) / steps for operators, steps in runs]
    if all(calls) and all(flops):
        return (first, second) if agree(*calls) and agree(flops[0] / first, flops[1] / second) else None
    return (first, second) if before.generation and after.generation else None
