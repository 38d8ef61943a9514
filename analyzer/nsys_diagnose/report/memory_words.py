"""Wording of a GPU's memory."""

from nsys_diagnose.core import units
from nsys_diagnose.model.memory import Memory, MemoryHolder
from nsys_diagnose.model.result import Device, DiagnosisFields
from nsys_diagnose.report import finding_words


def fullest(diagnosis: DiagnosisFields) -> Device | None:
    return next((device for device in diagnosis.devices if device.memory and device.memory.series), None)


def _peak(memory: Memory) -> str:
    text = f"{'at least ' * (not memory.is_complete)}{units.size(memory.peak_reserved_bytes)} reserved"
    if (capacity := memory.capacity_bytes) and memory.peak_reserved_bytes > capacity:
        text += f", which only managed memory allows on a GPU of {units.size(capacity)}"
    elif capacity:
        text += f", or {units.percent(memory.peak_reserved_bytes / capacity)} of {units.size(capacity)}"
    if memory.peak_allocated_bytes is not None:
        text += f"; {units.size(memory.peak_allocated_bytes)} in tensors"
    missed = " What was allocated before the capture began is not recorded." * (not memory.is_complete)
    return f"{text}, at {units.timestamp(memory.peak_ns)}.{missed}"


def facts(memory: Memory) -> dict[str, str]:
    found = {"Peak": _peak(memory)}
    if memory.persistent_bytes is not None and memory.step_bytes is not None:
        adds = f"up to {units.size(memory.step_bytes)}" if memory.step_bytes else "nothing"
        found["In a step"] = f"{units.size(memory.persistent_bytes)} persist, and a step adds {adds}."
    if memory.growth_bytes_per_step:
        found["Growth"] = (
            f"It grows by {units.size(memory.growth_bytes_per_step)} a step, as a leak or a KV cache does."
        )
    else:
        found["Growth"] = (
            "Too few steps to tell." if memory.growth_bytes_per_step is None else "None from step to step."
        )
    if memory.failed_allocations:
        found["Failed allocations"] = f"{memory.failed_allocations:,} in the capture."
    return found


def place(holder: MemoryHolder) -> str:
    return finding_words.code_place(holder.place) if holder.place else "" if holder.operator else "not known"
