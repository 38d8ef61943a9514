"""A kernel's time on another GPU or at another batch size, as a factor on its time in the trace."""

import math
from typing import NamedTuple

from nsys_diagnose.catalogue import families
from nsys_diagnose.catalogue.families import MATRIX_FAMILIES, Family
from nsys_diagnose.catalogue.meanings import is_library
from nsys_diagnose.core.mappings import sums
from nsys_diagnose.core.units import SECOND, US
from nsys_diagnose.hardware import efficiency
from nsys_diagnose.hardware.efficiency import Curve, Kind, Roofs
from nsys_diagnose.hardware.gpus import model
from nsys_diagnose.hardware.peaks import sm_cycles_per_s
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.model.operators import MATRIX_OPERATORS, OperatorFamily
from nsys_diagnose.model.trace import Gpu
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.traits import group_precision, is_hand_written_product
from nsys_diagnose.topics.operators.operators import OperatorGroup
from nsys_diagnose.topics.projections.move import BITS, Target, usable

# The logarithm of the ratio that nine projections in ten stay within. `python -m benchmarks.efficiency` measures them.
GPU_ERROR, BATCH_ERROR = 0.18, 0.2
# A kernel that is this near its curve, as a logarithm, is off it partly by a quirk of its GPU.
USUAL_DEVIATION = 0.3
KERNEL_FLOOR_NS = 2 * US  # the shortest kernels take about this long on every GPU
BUSY_SM_THREADS = 256  # one block of so many can keep an SM busy, as any block does that feeds its tensor cores
SM_THREADS = 1024  # what every SM holds, for a trace that does not say
FILL_DOUBT = 1.5  # a GPU can be busy before its SMs are full, or have room when they are
# The part of an unknown kernel's time that follows the arithmetic peak rather than the bandwidth: least, likely, most.
_MATRIX, _STREAMING, _ANY = (0.55, 0.8, 1.0), (0.0, 0.0, 0.15), (0.0, 0.4, 1.0)
_PLAIN_MATRIX = (0.75, 0.95, 1.0)  # without tensor cores the peak is so low that few products wait for memory
_STREAMS = (
    Family.POINTWISE,
    Family.REDUCTION,
    Family.NORMALISATION,
    Family.DATA_MOVEMENT,
    Family.MATRIX_VECTOR,
    Family.OPTIMIZER,
)
UNCHANGED = ByScenario(1, 1, 1)
OWN_PEAK_SHARE = ByScenario(0.6, 0.8, 1)  # the most of the FP32 peak that a kernel of the program's own reaches
CACHE_LOST = ByScenario(1, 0.5, 0)  # of what a kernel gains from the cache, on another GPU


class Role(NamedTuple):
    """What the program's description says of a kernel."""

    is_model: bool
    """Whether a framework for models launched it, rather than code that may compute in FP64."""
    precision: str
    """Of its matrix work, if its name does not say."""
    optimizer_share: float
    """Of its time. That work does not grow with the batch."""
    tokens: ByScenario | None
    """In a decode step, the tokens that share one reading of the weights."""


class _Side(NamedTuple):
    curve: Curve
    roofs: Roofs
    bits: int


def _side(gpu: Gpu, precision: str, kind: Kind | None) -> _Side | None:
    """With no `kind`, it is a product."""
    if not (found := usable(gpu, precision)):
        return None
    is_plain = not efficiency.has_tensor_peak(gpu, found[0])
    kind = kind if kind == Kind.STREAMING else Kind.PLAIN_PRODUCT if is_plain else kind
    return _Side(efficiency.curves()[kind or efficiency.product_kind(found[0])], found[1], BITS[found[0]])


def _sides(gpu: Gpu, target: Target, precision: str, kind: Kind | None, convolves: bool) -> tuple[_Side, _Side] | None:
    if target.precision and kind != Kind.STREAMING and BITS[target.precision] <= BITS[precision] <= BITS["fp32"]:
        precision = target.precision
    # Frameworks let convolutions use TF32 wherever there is any.
    gains_tf32 = convolves and precision == "fp32" and (usable(gpu, "tf32") or [""])[0] != "tf32"
    before, after = _side(gpu, precision, kind), _side(target.gpu or gpu, "tf32" if gains_tf32 else precision, kind)
    return (before, after) if before and after else None


def _combined(*factors: ByScenario) -> ByScenario:
    """The product of factors whose doubts are independent, so that they are not all at their worst at once."""
    expected = math.prod(own.expected for own in factors)
    slower, faster = (math.hypot(*(math.log(end(own) / own.expected) for own in factors)) for end in (max, min))
    return ByScenario(expected * math.exp(slower), expected, expected / math.exp(faster))


def _error(target: Target) -> ByScenario:
    by_batch = BATCH_ERROR * (1 - min(target.batch, 1 / target.batch))
    error = math.exp(math.hypot(GPU_ERROR * bool(target.gpu), by_batch))
    return ByScenario(error, 1, 1 / error)


def waves_of(group: KernelGroup) -> float | None:
    """How many times over its blocks fill the GPU."""
    sms = group.sm_count or model(group.gpu_name).sms
    if not (sms and group.blocks and group.block_threads):
        return None
    resident = group.waves or group.blocks * group.block_threads / (sms * SM_THREADS)
    busy = 1 if families.uses_tensor_cores(group.name) else min(group.block_threads / BUSY_SM_THREADS, 1)
    return max(resident, min(group.blocks / sms, 1) * busy)


def from_shapes(call: OperatorGroup, group: KernelGroup, role: Role, target: Target) -> ByScenario | None:
    """Its work moves from one curve to the other. None if its work or a GPU's peaks are not known."""
    is_matrix, attends = call.family in MATRIX_OPERATORS, call.family == OperatorFamily.ATTENTION
    kind = Kind.ATTENTION if attends else None if is_matrix else Kind.STREAMING
    precision = call.precision if call.precision in BITS else role.precision if is_matrix else "fp32"
    sides = _sides(call.gpu, target, precision or "", kind, call.family == OperatorFamily.CONVOLUTION)
    if not (sides and call.size_bytes and call.total_ns) or (is_matrix and not call.flops):
        return None
    (before, after), flops, size_bytes = sides, (call.flops or 0) / call.count, call.size_bytes / call.count
    batch = 1 if call.family == OperatorFamily.OPTIMIZER else target.batch + (1 - target.batch) * role.optimizer_share
    grown_bytes = size_bytes * (batch + (1 - batch) * call.weight_share) * after.bits / before.bits
    before_ns = before.curve.time_ns(before.roofs, flops, size_bytes)
    after_ns = after.curve.time_ns(after.roofs, flops * batch, grown_bytes)

    # How far it is off its curve stays, unless that is the GPU's own quirk, or is of a limit that no longer binds.
    deviation = math.log(call.total_ns / call.count / before_ns)
    quirk = min(max(deviation, -USUAL_DEVIATION), USUAL_DEVIATION) * (1 - before.curve.carried) * bool(target.gpu)
    settled = (1 - before.curve.latency_us * US / before_ns) * min(waves_of(group) or 1, 1)
    shift = after.curve.compute_share(after.roofs, flops * batch, grown_bytes) - before.curve.compute_share(
        before.roofs, flops, size_bytes
    )
    kept = (deviation - quirk) * (settled + (1 - settled) / max(batch, 1)) * (1 - abs(shift))
    lost = UNCHANGED
    if call.bound == "cache":  # more data no longer fit there, and another GPU's cache may not hold even these
        kept *= min(size_bytes / grown_bytes, 1)
        lost = ByScenario(*(math.exp(-min(kept, 0) * part * bool(target.gpu)) for part in CACHE_LOST))
    return _combined(_error(target), lost).times(after_ns / before_ns * math.exp(kept - deviation))


def _compute_parts(group: KernelGroup, role: Role, precision: str) -> tuple[float, float, float]:
    light = group.profile.speed_of_light if group.profile else {}
    if light.get("compute") and light.get("memory"):
        # L1 and shared memory are part of the SM, so they grow with its arithmetic and not with DRAM.
        beyond_sm = max(light.get("dram", 0), light.get("l2", 0))
        in_sm = max(light["compute"], light.get("l1", 0) if beyond_sm else 0)
        part = in_sm**2 / (in_sm**2 + (beyond_sm or light["memory"]) ** 2)
        return part**2, part, math.sqrt(part)
    if group.family in _STREAMS or (role.tokens and group.family in (*MATRIX_FAMILIES, Family.GRAPH)):
        return _STREAMING
    if group.family == Family.MATMUL and precision == "fp32" and is_library(group.name):
        return _PLAIN_MATRIX
    return _MATRIX if group.family in MATRIX_FAMILIES and not is_hand_written_product(group) else _ANY


def _by_instructions(group: KernelGroup, gpu: Gpu) -> float | None:
    """A program's own kernel may be bound by integers, branches or latency, which follow only the SMs and the clock.

    So may one that gathers, or whose kind is unknown, whoever wrote it.
    """
    may_be = is_hand_written_product(group) or (group.family == Family.REDUCTION and not is_library(group.name))
    may_be |= group.family in (Family.OTHER, Family.DATA_MOVEMENT)
    before, after = (own and sm_cycles_per_s(own) for own in (group.gpu, gpu))
    return before / after if may_be and before and after and not group.profile else None


def _at_the_peak(group: KernelGroup, gpu: Gpu) -> float:
    """The least factor: the cycles of its FMA pipe, at the other GPU's FP32 peak. A library may use other units."""
    profile, peaks = group.profile, [own and usable(own, "fp32") for own in (group.gpu, gpu)]
    if not (profile and group.gpu and peaks[0] and peaks[1] and (cycles_per_s := sm_cycles_per_s(group.gpu))):
        return 0
    cycles = (profile.fma_active or 0) * (profile.duration_ns or 0) * (profile.clock_hz or 0) * (group.sm_count or 0)
    least_ns = cycles / cycles_per_s * peaks[0][1].flops_per_s / peaks[1][1].flops_per_s
    return 0 if is_library(group.name) else least_ns * group.count / group.total_ns


def _precisions(group: KernelGroup, role: Role) -> list[str]:
    """Those that it may compute in, the likeliest first."""
    named = group_precision(group)
    if group.profile and group.profile.flops:
        named = max(group.profile.flops, key=group.profile.flops.__getitem__).removeprefix("tensor_")
    if group.family in (*MATRIX_FAMILIES, Family.GRAPH) and (named in BITS or role.is_model):
        is_plain = families.uses_tensor_cores(group.name) is False and named != "fp64"
        return ["fp32" if is_plain else named if named and named in BITS else role.precision]
    has_no_fp64 = group.profile is not None and group.profile.fp64_active == 0
    return ["fp64"] if named == "fp64" else ["fp32"] if named or role.is_model or has_no_fp64 else ["fp32", "fp64"]


def _on_other_gpu(group: KernelGroup, role: Role, target: Target) -> ByScenario:
    assert group.gpu
    kind = Kind.ATTENTION if group.family == Family.ATTENTION else None
    kind = kind if group.family in (*MATRIX_FAMILIES, Family.GRAPH) else Kind.STREAMING
    fixed, factors = min(KERNEL_FLOOR_NS * group.count / group.total_ns, 1), []
    # Libraries tile a product anew for each GPU. Any other kernel that leaves SMs empty has no use for more of them.
    fill = 1 if group.family in MATRIX_FAMILIES or target.batch > 1 else group.sm_fill or 1
    # A 16-bit convolution that is kept off the tensor cores has no TF32 to move to.
    convolves = role.is_model and group.family == Family.CONVOLUTION and BITS.get(role.precision, 0) >= BITS["fp32"]
    for precision in _precisions(group, role):
        sides = _sides(group.gpu, target, precision, kind, convolves)
        assert sides, "both GPUs have peaks"
        before, after = (side.curve.reached(side.roofs) for side in sides)
        by_memory = before.bytes_per_s / after.bytes_per_s * sides[1].bits / sides[0].bits
        by_compute, power = before.flops_per_s / after.flops_per_s, sides[1].curve.sharpness
        # As on the curve, whichever of the two then takes longer weighs more.
        parts = _compute_parts(group, role, target.precision or precision)
        factors += [(part * by_compute**power + (1 - part) * by_memory**power) ** (1 / power) for part in parts]
    factors += filter(None, [target.gpu and _by_instructions(group, target.gpu)])
    factors = [own**fill if own < 1 else max(own * fill, 1) for own in factors]
    factors = [own + (1 - own) * fixed / max(target.batch, 1) for own in factors]
    slowest = max(factors)
    if fill == 1 and target.batch <= 1 and slowest < 1:  # a small product may have no better tiling
        slowest **= group.sm_fill or 1
    least = _at_the_peak(group, target.gpu) if target.gpu and not target.precision else 0
    found = zip((slowest, factors[1], min(factors)), OWN_PEAK_SHARE, strict=True)
    return ByScenario(*(max(own, least / share) for own, share in found))


def _decode_growth(group: KernelGroup, role: Role, target: Target) -> ByScenario | None:
    """The weights are read once, until the tokens' arithmetic takes longer than that."""
    side = group.gpu and _side(target.gpu or group.gpu, _precisions(group, role)[0], None)
    if not (side and role.tokens) or group.family not in (Family.MATMUL, Family.MATRIX_VECTOR):
        return None
    size_bytes = group.total_ns / group.count / SECOND * side.curve.reached(side.roofs).bytes_per_s
    token_flops = 2 * size_bytes * 8 / side.bits

    def time_ns(tokens: float) -> float:
        return side.curve.time_ns(side.roofs, token_flops * tokens, size_bytes)

    tokens = UNCHANGED if group.family == Family.MATRIX_VECTOR else role.tokens
    return ByScenario(*(time_ns(own * target.batch) / time_ns(own) for own in tokens))


def onto_tensor_cores(group: KernelGroup, role: Role, target: Target) -> ByScenario:
    """A library keeps a 16-bit problem off the tensor cores while it is too small for their tiles."""
    gpu, waves = target.gpu or group.gpu, waves_of(group)
    is_narrow = (families.precision(group.name) or role.precision) in ("fp16", "bf16")
    if not (gpu and waves and waves < 1 and is_narrow and families.uses_tensor_cores(group.name) is False):
        return UNCHANGED
    if not ((plain := _side(gpu, "fp32", None)) and (tensor := _side(gpu, "fp16", None)) and is_library(group.name)):
        return UNCHANGED
    ratio = plain.curve.reached(plain.roofs).flops_per_s / tensor.curve.reached(tensor.roofs).flops_per_s
    least = 1 / max(target.batch * waves, 1)  # it gets no shorter than it is
    return ByScenario(*(max(min(ratio, 1) ** part, least) for part in _MATRIX))


def _growth(group: KernelGroup, role: Role, target: Target) -> ByScenario:
    """A larger batch first fills the SMs that are idle, and then adds waves of blocks."""
    if (batch := target.batch) == 1 or group.family == Family.OPTIMIZER:
        return UNCHANGED
    if not (growth := _decode_growth(group, role, target)):
        waves = waves_of(group)
        fills = (waves * FILL_DOUBT, waves, waves / FILL_DOUBT if waves < 1 else waves) if waves else (1, 1, 1 / batch)
        by_waves = ByScenario(*(max(batch * fill, 1) / max(fill, 1) for fill in fills))
        growth = _combined(by_waves, onto_tensor_cores(group, role, target))
    return ByScenario(*(own + (1 - own) * role.optimizer_share for own in growth))


def from_family(group: KernelGroup, role: Role, target: Target) -> ByScenario:
    """Its work is not known, so it lies between the ratios of bandwidth and of compute."""
    moved = _on_other_gpu(group, role, target) if target.gpu else UNCHANGED
    return _combined(moved, _growth(group, role, target))


def pooled(factors: list[tuple[KernelGroup, ByScenario]], target: Target) -> list[ByScenario]:
    """The same factors, drawn in so that their sum has the range of independent doubts, one for each family.

    The curves' own error is common to all, so no range is narrower than that.
    """

    def kept(row: int) -> float:
        by_family = sums((group.family, group.total_ns * abs(own[row] - own.expected)) for group, own in factors)
        return math.hypot(*by_family.values()) / (sum(by_family.values()) or 1)

    slower, faster, error = kept(0), kept(2), _error(target)
    return [
        ByScenario(
            max(own.expected + (own.pessimistic - own.expected) * slower, own.expected * error.pessimistic),
            own.expected,
            min(own.expected + (own.optimistic - own.expected) * faster, own.expected * error.optimistic),
        )
        for _, own in factors
    ]
