"""The operators of the window: their GPU time, and the work that their shapes imply."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import polars as pl

from nsys_diagnose.catalogue import families
from nsys_diagnose.catalogue import operators as catalogue
from nsys_diagnose.core import units
from nsys_diagnose.core.mappings import grouped, heaviest
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.hardware.peaks import gpu_peaks, peak_bytes_per_s
from nsys_diagnose.model.operators import MATRIX_OPERATORS, OperatorFamily, Shape, Signature
from nsys_diagnose.model.options import PRECISIONS, Job
from nsys_diagnose.model.trace import Gpu
from nsys_diagnose.program.window import Window
from nsys_diagnose.topics.operators.calls import FOLLOWERS, like_calls, operator_calls, timed_work
from nsys_diagnose.topics.operators.work import Call, Work, work_of

ROOF_TOLERANCE = 1.05  # GPUs boost a little past the clock that their peaks are quoted at


@dataclass(frozen=True)
class OperatorGroup:
    """The calls of one operator with one set of shapes, at one precision on one model of GPU. Amounts are totals."""

    name: str
    family: OperatorFamily
    shapes: tuple[Shape, ...] | None
    precision: str | None
    gpu: Gpu
    kernel: str
    """The full name of the kernel that does most of its work."""
    packed: tuple[int, int]
    """That kernel's `grid` and `block`."""
    count: int
    total_ns: int
    flops: int | None
    size_bytes: int | None
    upper_bound: bool = False
    weight_share: float = 0
    """Of the bytes, those that are read once whatever the batch."""
    peak_flops_per_s: float | None = None
    peak_bytes_per_s: float | None = None

    @property
    def is_modelled(self) -> bool:
        return bool(self.flops or self.size_bytes)

    @property
    def compute_ns(self) -> float | None:
        """The time that its FLOPs take at the peak."""
        if self.flops and self.peak_flops_per_s:
            return self.flops / self.peak_flops_per_s * units.SECOND
        return 0 if self.flops == 0 else None

    @property
    def memory_ns(self) -> float | None:
        """The time that its bytes take at the peak."""
        peak = self.peak_bytes_per_s
        return self.size_bytes / peak * units.SECOND if self.size_bytes and peak else None

    @property
    def bound(self) -> Literal["compute", "dram", "cache"] | None:
        if self.compute_ns is None or self.memory_ns is None:
            return None
        if self.compute_ns >= self.memory_ns:
            return "compute"
        return "cache" if self.memory_ns > ROOF_TOLERANCE * self.total_ns else "dram"

    @property
    def roof_share(self) -> float | None:
        """None above the roof: its data stay in a cache, or its algorithm needs fewer FLOPs, as Winograd's does."""
        if self.compute_ns is None or self.memory_ns is None:
            return None
        share = max(self.compute_ns, self.memory_ns) / self.total_ns
        return min(share, 1) if share <= ROOF_TOLERANCE else None


@dataclass(frozen=True)
class Operators:
    groups: list[OperatorGroup] = field(default_factory=list)
    """The longest first. No GPU time and no work is in two of them."""
    all_ns: int = 0
    """The time of all kernels, graphs, device copies and memsets in the window. Zero if the trace has no operators."""
    has_shapes: bool = False

    @property
    def modelled_share(self) -> float:
        return sum(group.total_ns for group in self.groups if group.is_modelled) / max(self.all_ns, 1)

    @property
    def matrix_groups(self) -> list[OperatorGroup]:
        """The matrix operators whose FLOPs are known."""
        return [group for group in self.groups if group.family in MATRIX_OPERATORS and group.flops]

    @property
    def precision_by_flops(self) -> str | None:
        """The precision of most of the matrix FLOPs."""
        return heaviest((own.precision, own.flops or 0) for own in self.matrix_groups if own.precision in PRECISIONS)

    def matrix_flops(self, peak_flops_per_s: float) -> float:
        """The FLOPs of all matrix operators. None counts for more than one GPU with this peak could do in its time."""
        return sum(
            min(group.flops or 0, group.total_ns / units.SECOND * peak_flops_per_s) for group in self.matrix_groups
        )


def peak_flops_per_s(gpu: Gpu, precision: str | None) -> float | None:
    sheet = gpu_peaks(gpu)
    return sheet.flops_per_s(precision) if sheet and precision and precision in PRECISIONS else None


def _precision(call: Call, family: OperatorFamily) -> str | None:
    formula = catalogue.formula(call.signature.name)
    recorded, named = call.signature.type_of(formula.first if formula else 0), families.precision(call.kernel)
    if family not in MATRIX_OPERATORS:  # these widen narrow types, and compute on the plain cores
        return "fp64" if (recorded or named) == "fp64" else "fp32"
    on_tensor_cores = named == "tf32" or families.uses_tensor_cores(call.kernel)
    return "tf32" if (recorded or named) == "fp32" and on_tensor_cores else recorded or named


def _signatures(frame: pl.DataFrame, wanted: pl.Series) -> dict[int, Signature]:
    is_wanted = pl.col("signature").is_in(wanted.implode()) | pl.col("name").str.ends_with("convolution_backward")
    return {
        key: Signature(
            name,
            None if shapes is None else tuple(map(tuple, shapes)),
            tuple(types or ()),
            tuple(None if values is None else tuple(values) for values in scalars or ()),
        )
        for key, name, shapes, types, scalars in frame.filter(is_wanted).iter_rows()
    }


def _backward_results(signatures: dict[int, Signature]) -> dict[tuple[Shape, ...], set[Shape]]:
    """By input and weight, the results that convolutions had: their backward pass is given a gradient of that shape."""
    results = defaultdict(set)
    for signature in signatures.values():
        formula = catalogue.formula(signature.name)
        if formula and formula.form == catalogue.Form.CONVOLUTION_BACKWARD and signature.shapes:
            results[signature.shapes[1:3]].add(signature.shapes[0])
    return results


def _outputs(followers: list[Signature], in_backward: set[Shape]) -> tuple[Shape, ...]:
    """What a convolution's result may be. One input and weight can have several, with different strides."""
    if len(in_backward) == 1:
        return tuple(in_backward)
    used = (shape for follower in followers for shape in (follower.shapes or ())[:1])
    return tuple(shape for shape in used if shape in in_backward or not in_backward)


def _group(call: Call, row: dict[str, Any], gpu: Gpu) -> OperatorGroup:
    signature, formula = call.signature, catalogue.formula(call.signature.name)
    family = formula.family if formula else catalogue.kernel_family(call.kernel)
    work = work_of(call).times(row["whole_calls"])
    if row["is_copy"]:  # it launched no kernel, so it did no arithmetic
        family, work = OperatorFamily.COPY, Work(0, round(row["copied_bytes"]) or None)
    return OperatorGroup(
        name=signature.name,
        family=family,
        shapes=None if signature.shapes is None else tuple(shape for shape in signature.shapes if shape),
        precision=_precision(call, family) if work.flops or family in MATRIX_OPERATORS else None,
        gpu=gpu,
        kernel=call.kernel,
        packed=(row["grid"], row["block"]),
        count=row["calls"],
        total_ns=row["inside_ns"],
        flops=work.flops,
        size_bytes=work.size_bytes,
        upper_bound=work.upper_bound,
        weight_share=work.weight_share,
    )


def summed(alike: list[OperatorGroup]) -> OperatorGroup:
    """The sum of groups that all know, or all do not know, each amount."""
    main = max(alike, key=lambda group: (group.total_ns, group.kernel))
    if len(alike) == 1:
        return main
    return replace(
        main,
        count=sum(group.count for group in alike),
        total_ns=sum(group.total_ns for group in alike),
        flops=None if main.flops is None else sum(group.flops or 0 for group in alike),
        size_bytes=None if main.size_bytes is None else sum(group.size_bytes or 0 for group in alike),
        upper_bound=any(group.upper_bound for group in alike),
    )


def kind_of(group: OperatorGroup) -> tuple[object, ...]:
    """Apart from their shapes, what groups must share to be summed."""
    return group.name, group.family, group.precision, group.gpu.name, group.flops is None, group.size_bytes is None


def _with_peaks(found: Operators, job: Job) -> Operators:
    """--peak-tflops is of the precision that the user gave, or else of the main one."""
    given = job.precision or found.precision_by_flops
    peaks = {
        (gpu, precision): (
            job.peak_tflops * 1e12 if job.peak_tflops and precision == given else peak_flops_per_s(gpu, precision),
            peak_bytes_per_s(gpu, job),
        )
        for gpu, precision in {(group.gpu, group.precision) for group in found.groups}
    }
    pairs = ((group, peaks[group.gpu, group.precision]) for group in found.groups)
    groups = [replace(group, peak_flops_per_s=flops, peak_bytes_per_s=moved) for group, (flops, moved) in pairs]
    return replace(found, groups=groups)


def group_operators(timeline: Timeline, window: Window, job: Job) -> Operators:
    host = timeline.host
    if host.operators.is_empty() or not window.gpus:
        return Operators()
    calls, all_ns, parts = operator_calls(host), 0, []
    for gpu in window.gpus:
        ops = timed_work(gpu)
        all_ns += int(ops["inside_ns"].sum())
        parts.append((gpu.device, like_calls(ops, calls)))
    keys = [part[key] for _, part in parts for key in ("signature", *FOLLOWERS)]
    signatures = _signatures(host.signatures, pl.concat(keys))
    in_backward, alike = _backward_results(signatures), defaultdict(list)
    for device, part in parts:
        for row in part.iter_rows(named=True):
            signature, followers = signatures[row["signature"]], [signatures[row[key]] for key in FOLLOWERS if row[key]]
            outputs = _outputs(followers, in_backward.get((signature.shapes or ())[:2], set()))
            group = _group(Call(signature, row["name"], row["gradients"], outputs), row, device)
            alike[group.shapes, kind_of(group)].append(group)
    groups = sorted(map(summed, alike.values()), key=lambda group: (-group.total_ns, group.name, group.shapes or ()))
    return _with_peaks(Operators(groups, all_ns, host.signatures["shapes"].is_not_null().any()), job)


def roof_shares(operators: Operators) -> dict[str, float]:
    """By kernel: how much of its roof it reaches, where that is known for most of its operators' time."""
    shares = {}
    for kernel, calls in grouped((own.kernel, own) for own in operators.groups).items():
        known = [(own.total_ns, own.roof_share) for own in calls if own.roof_share and not own.upper_bound]
        if 2 * (known_ns := sum(time_ns for time_ns, _ in known)) > sum(own.total_ns for own in calls):
            shares[kernel] = sum(time_ns * share for time_ns, share in known) / known_ns
    return shares
