"""Pointwise kernels in a row each read and write the whole tensor."""

import re

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.catalogue.meanings import INDUCTOR_PREFIX
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.program.ddp import has_compiled_backward, reducing_threads
from nsys_diagnose.program.description import PLAIN_CUDA, PYTORCH_ON_WINDOWS, VLLM
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels import roofline
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule, pass_share

# A chain's later links cost nothing once fused, but links that only happen to be neighbours do not fuse.
WON = ByScenario(pessimistic=0.2, expected=0.6, optimistic=1)
_LEFT_OUT = (
    "Part of the model is compiled already, and these kernels are not: find the breaks with "
    "`TORCH_LOGS=graph_breaks`, and put what lies outside, such as the loss, under `torch.compile`.",
)
_OF_THE_ENGINE = ("The engine launches these kernels itself, so fusing them takes a change to its code.",)
_OTHER_BACKEND = (
    "The model is compiled already, but no kernel is Inductor's: use that backend, the default of `torch.compile`, "
    "which fuses such chains.",
)


def _fills_buckets(group: KernelGroup, run: KernelNeeds) -> bool:
    """DDP scales each gradient into its bucket, outside the module and so out of a compiler's reach."""
    if group.longest is None or not re.search(catalogue.SCALING_KERNEL, group.name):
        return False
    index, row = group.longest
    return run.timeline.gpus[index].ops["thread"][row] in reducing_threads(run.timeline)


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    if group.gpu is None:
        return None  # only a trace shows the order
    limit = roofline.bound(group.profile) if group.profile else None
    key = (group.name, *group.packed)
    share = group.chained_ns / group.total_ns + run.chains.after_lone_norm.get(key, 0)
    if group.family != Family.POINTWISE or not share or (limit and limit.by == roofline.COMPUTE):
        return NO_HEADROOM
    if re.search(catalogue.FILL_KERNEL, group.name):
        return NO_HEADROOM  # a fill reads nothing from the kernel before it
    if re.search(catalogue.CUDNN_HELPER_KERNEL, group.name):
        return NO_HEADROOM  # a part of one of cuDNN's calls, which no compiler opens
    # The optimizer's kernels go from one parameter to the next, outside the module.
    updating = pass_share(run, group, Pass.OPTIMIZER)
    share -= run.chains.attention.get(key, 0) + pass_share(run, group, Pass.INPUT)
    share -= max(run.chains.update.get(key, 0), run.chains.by_parameter.get(key, 0), updating)
    # In a kernel of its own, the compiler has fused what it could.
    if share <= 0 or INDUCTOR_PREFIX.match(group.name) or _fills_buckets(group, run):
        return NO_HEADROOM
    note = "it could be fused with the kernel before it"
    if key in run.chains.after_lone_norm and run.chains.after_convolution:
        note += ", a batch norm. Its launches after a norm that can be folded are not counted, since that norm would go"
    compiled = _LEFT_OUT if run.traits.is_compiled else _OTHER_BACKEND if has_compiled_backward(run.timeline) else None
    advice = compiled
    if engine := run.program.framework.engine:
        advice = None if engine == VLLM and not compiled else _OF_THE_ENGINE
    return Headroom(share, note, {"chained_share": share}, WON, advice=advice, basis=Basis.PREDICTED, affected=share)


RULE = KernelRule(
    id="fusable-chain",
    name="Memory-bound chains",
    title="Fuse chains of pointwise kernels",
    seen="running straight after another kernel that works element by element",
    why="Each kernel of a chain moves its tensors through memory again. Fused, they move once, if one feeds the next.",
    advice={
        "PyTorch": (
            "Wrap the module in `torch.compile` (PyTorch 2), which fuses such chains, or use a fused operator.",
        ),
        PYTORCH_ON_WINDOWS: (
            "Use operators that are fused already, such as `F.rms_norm`, `F.gelu` and `addcmul`, in place of their "
            "parts. PyTorch's compiler would fuse the rest, but it needs Triton, which its wheels bring only to Linux "
            "and WSL.",
        ),
        VLLM: ("Leave `enforce_eager` off, so that vLLM compiles the model and fuses such chains.",),
        "JAX": ("Bring the operations under one `jax.jit`, so that XLA can fuse them.",),
        "CuPy": ("Write the chain as one function under `cupy.fuse`, or as one `ElementwiseKernel`.",),
        "TensorFlow": ("Use `tf.function(jit_compile=True)`, so that XLA can fuse them.",),
        PLAIN_CUDA: ("Merge the kernels, and keep intermediate values in registers.",),
    },
    confirm="A new trace should show fewer pointwise kernels, with less time in all.",
    headroom=_headroom,
    assumption="most kernels that follow another pointwise kernel are fused into it",
    launches_go=True,
    scope="It counts only pointwise kernels in a row, and none that a compiler made.",
)
