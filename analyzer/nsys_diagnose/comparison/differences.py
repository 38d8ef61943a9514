"""How the two runs were set up differently, as far as both results show it."""

from collections import Counter
from collections.abc import Callable, Iterator

from nsys_diagnose.comparison.alignment import agree, step_count
from nsys_diagnose.comparison.changes import ScaledRun, main_precision
from nsys_diagnose.comparison.items import batch_size
from nsys_diagnose.comparison.pairing import has_opaque_graphs
from nsys_diagnose.comparison.work import MIN_INPUT_BYTES, copied_bytes
from nsys_diagnose.core import units
from nsys_diagnose.model.comparison import Difference
from nsys_diagnose.model.result import DiagnosisFields, Direction
from nsys_diagnose.model.trace import Profiler

_COPIED: dict[Direction, str] = {"h2d": "Uploaded", "d2h": "Downloaded"}


def _gpus(run: DiagnosisFields) -> str | None:
    counts = Counter(device.name or "unnamed GPU" for device in run.devices)
    listed = (name if count == 1 else f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in counts.items())
    return ", ".join(sorted(listed)) or None


def _batch(run: DiagnosisFields) -> str | None:
    return str(size) if (size := batch_size(run)) else None


def _host_memory(run: DiagnosisFields) -> str | None:
    sizes: Counter[str] = Counter()
    for transfer in run.transfers:
        if transfer.direction:
            sizes["pageable" if transfer.pageable else "pinned"] += transfer.size_bytes
    if sizes.total() < MIN_INPUT_BYTES * step_count(run):
        return None
    kind, size_bytes = sizes.most_common(1)[0]
    return kind if agree(size_bytes, sizes.total()) else "partly pinned"


def _workers(run: DiagnosisFields) -> str | None:
    """Workers that were not traced leave no sign, so none seen does not mean none."""
    return str(run.capture.worker_processes) if run.capture.worker_processes else None


_SETTINGS: dict[str, Callable[[DiagnosisFields], str | None]] = {
    "GPU": _gpus,
    "Main precision": main_precision,
    "Batch": _batch,
    "Host memory of copies": _host_memory,
    "Worker processes": _workers,
    "CUDA graphs traced whole": lambda run: "yes" if has_opaque_graphs(run) else "no",
    "Profiler": lambda run: Profiler(run.capture.profiler).product,
    "Nsight Systems exporter": lambda run: run.capture.exporter_version,
}


def _amounts(before: ScaledRun, after: ScaledRun) -> Iterator[Difference]:
    runs = (before, after)
    if (before.diagnosis.steps is None) != (after.diagnosis.steps is None):
        return
    unit = "" if before.diagnosis.steps is None else " in a step" if after.scale == 1 else " for the same work"
    for direction, name in _COPIED.items():
        first, second = (copied_bytes(run.diagnosis, direction) * run.scale for run in runs)
        if max(first, second) >= MIN_INPUT_BYTES and not (first and second and agree(first, second)):
            yield Difference(name=name + unit, before=units.size(first), after=units.size(second))
    first, second = (
        sum(kernel.count for kernel in run.diagnosis.kernels) / step_count(run.diagnosis) * run.scale for run in runs
    )
    is_hidden = any(has_opaque_graphs(run.diagnosis) for run in runs)
    if first and second and not agree(first, second) and not is_hidden:
        yield Difference(name=f"Kernels launched{unit}", before=units.figure(first), after=units.figure(second))


def differences(before: ScaledRun, after: ScaledRun) -> Iterator[Difference]:
    for name, read in _SETTINGS.items():
        first, second = read(before.diagnosis), read(after.diagnosis)
        if first and second and first != second:
            yield Difference(name=name, before=first, after=second)
    yield from _amounts(before, after)
    one, other = before.diagnosis.capture.profiler_options, after.diagnosis.capture.profiler_options
    if one is not None and other is not None:
        for flag in sorted({*one} ^ {*other}):
            first, second = ("on" if flag in flags else "off" for flags in (one, other))
            yield Difference(name=f"Profiler option {flag}", before=first, after=second)
