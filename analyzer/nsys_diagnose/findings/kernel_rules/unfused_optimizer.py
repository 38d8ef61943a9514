"""An optimizer's update runs as one kernel for each arithmetic step."""

from nsys_diagnose.analysis.compute.chains import Chains
from nsys_diagnose.analysis.compute.groups import KernelGroup
from nsys_diagnose.analysis.compute.traits import ProgramTraits, is_foreach_step
from nsys_diagnose.findings.framework import PLAIN_CUDA
from nsys_diagnose.findings.kernel_rules.base import NO_HEADROOM, Headroom, KernelRule, left_of_whole
from nsys_diagnose.model.fixes import Outcomes

MIN_STEPS = 2  # a single foreach operator is plain SGD, or clipping, and has nothing to fuse with
# Fused, Adam reads or writes a parameter's values 7 times, against 18 to 20 step by step. With momentum alone, 5 for 8.
ADAPTIVE_LEFT = Outcomes(cautious=0.55, expected=0.38, hopeful=0.3)
MOMENTUM_LEFT = Outcomes(cautious=0.85, expected=0.63, hopeful=0.5)


def _judge(group: KernelGroup, program: ProgramTraits, chains: Chains) -> Headroom | None:
    if group.gpu is None:
        return None
    if program.foreach_steps >= MIN_STEPS and is_foreach_step(group.name):
        return Headroom.leaving(ADAPTIVE_LEFT if program.adaptive else MOMENTUM_LEFT, "one step of the update")
    if program.trains and (share := chains.update.get((group.name, *group.packed))):
        left = left_of_whole(ADAPTIVE_LEFT, share)
        return Headroom.leaving(left, "one step of the update, for one tensor at a time", update_share=share)
    return NO_HEADROOM


RULE = KernelRule(
    id="unfused-optimizer",
    name="Unfused optimizer",
    title="Use a fused optimizer",
    seen="of an unfused optimizer update",
    why="Each arithmetic step reads and writes all the parameters or their state. A fused update does so once.",
    advice={
        "PyTorch": ("Use `torch.optim`'s optimizer with `fused=True`, or put your own `step` under `torch.compile`.",),
        "TensorFlow": ("Train with `jit_compile=True`.",),
        PLAIN_CUDA: ("Do the whole update in one kernel, for many tensors at once.",),
    },
    confirm="In a new trace, the update should be a few launches of one kernel.",
    judge=_judge,
    assumption="the update reads and writes each value once",
    launches_go=True,
)
