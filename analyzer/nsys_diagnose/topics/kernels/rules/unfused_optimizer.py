"""An optimizer's update runs as one kernel for each arithmetic step."""

from dataclasses import replace

from nsys_diagnose.catalogue.meanings import FUSABLE_OPTIMIZERS
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.program.description import PLAIN_CUDA, Advice, Framework
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule
from nsys_diagnose.topics.kernels.traits import is_foreach_step

MIN_STEPS = 2  # a single foreach operator is plain SGD, or clipping, and has nothing to fuse with
# Fused, Adam reads or writes a parameter's values 7 times, against 18 to 20 step by step. With momentum alone, 5 for 8.
ADAPTIVE_LEFT = ByScenario(pessimistic=0.55, expected=0.38, optimistic=0.3)
MOMENTUM_LEFT = ByScenario(pessimistic=0.85, expected=0.63, optimistic=0.5)
_OTHER_FRAMEWORKS: Advice = {
    "TensorFlow": ("Train with `jit_compile=True`.",),
    PLAIN_CUDA: ("Do the whole update in one kernel, for many tensors at once.",),
}


def _advice(framework: Framework) -> Advice:
    fusable, others = sorted(framework.optimizers & FUSABLE_OPTIMIZERS), framework.optimizers - FUSABLE_OPTIMIZERS
    own = (
        "do its update in one kernel of your own" if framework.lacks_triton else "put its `step` under `torch.compile`"
    )
    actions = [f"Give {' and '.join(f'`torch.optim.{name}`' for name in fusable)} `fused=True`."] if fusable else []
    if "Adagrad" in fusable:
        actions.append("Older releases of PyTorch fuse Adagrad only on the CPU: there, give it `foreach=True`.")
    if others:
        actions.append(f"`torch.optim` has no fused form of {'the other' if fusable else 'this'} optimizer: {own}.")
    unnamed = f"If it is `torch.optim`'s Adam, AdamW, SGD or Adagrad, give it `fused=True`. Otherwise, {own}."
    return {**_OTHER_FRAMEWORKS, "PyTorch": tuple(actions or [unnamed])}


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    if group.gpu is None:
        return None
    if run.traits.foreach_steps >= MIN_STEPS and is_foreach_step(group.name):
        headroom = Headroom.leaving(ADAPTIVE_LEFT if run.traits.adaptive else MOMENTUM_LEFT, "one step of the update")
    elif run.program.trains and (share := run.chains.update.get((group.name, *group.packed))):
        note = "one step of the update, for one tensor at a time"
        headroom = Headroom.leaving(ADAPTIVE_LEFT, note, share, update_share=share)
    else:
        return NO_HEADROOM
    return replace(headroom, advice=_advice(run.program.framework))


RULE = KernelRule(
    id="unfused-optimizer",
    name="Unfused adaptive optimizer",
    title="Use a fused optimizer",
    seen="of an unfused optimizer update",
    why="Each arithmetic step reads and writes all the parameters or their state. A fused update does so once.",
    advice=_OTHER_FRAMEWORKS,
    confirm="In a new trace, the update should be a few launches of one kernel.",
    headroom=_headroom,
    assumption="the update reads and writes each value once",
    launches_go=True,
)
