"""In inference, batch norm is a fixed scale and shift that the convolution before it could do."""

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.kernel_names import qualified_name
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.program.description import PLAIN_CUDA, PYTORCH_ON_WINDOWS
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule

# Folding leaves a bias. The tools that are advised fuse it, and eager PyTorch adds it in a kernel of its own.
LEFT = ByScenario(pessimistic=0.5, expected=0.1, optimistic=0)


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom:
    is_convnet_inference = run.traits.convolves and not run.program.trains
    is_foldable = is_convnet_inference and catalogue.INFERENCE_NORM_KERNEL.search(qualified_name(group.name))
    if not is_foldable:
        return NO_HEADROOM
    # DenseNet and others also normalise what they have joined or pooled, which no filter can take over.
    share = run.chains.after_convolution.get((group.name, *group.packed), 0) if group.gpu else 1
    note = "its statistics are fixed" + ", and these launches follow a convolution" * bool(group.gpu)
    return Headroom.leaving(LEFT, note, share)


RULE = KernelRule(
    id="unfolded-batch-norm",
    name="Batch norm in inference",
    title="Fold batch norm into the convolutions",
    seen="applying batch norm with fixed statistics",
    why="The window has no backward pass and gathers no statistics, so each norm only scales and shifts a tensor.",
    advice={
        "PyTorch": (
            "Export the model to TensorRT or, from PyTorch 2.1, compile it with `TORCHINDUCTOR_FREEZING=1`. Both fold "
            "the norms and fuse the bias that is left; `fuse_conv_bn_eval` alone leaves it as a kernel.",
        ),
        PYTORCH_ON_WINDOWS: (
            "Export the model to TensorRT, which folds the norms and fuses the bias that is left; `fuse_conv_bn_eval` "
            "alone leaves it as a kernel.",
        ),
        PLAIN_CUDA: ("Multiply each filter by its norm's scale once, and add the shift as the convolution's bias.",),
    },
    confirm="In a new trace, the norms that follow a convolution should be gone, with the same outputs.",
    headroom=_headroom,
    assumption="each norm that follows a convolution becomes part of it",
    launches_go=True,
)
