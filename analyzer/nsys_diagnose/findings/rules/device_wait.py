"""Work is queued, yet the GPU runs nothing that this trace shows."""

from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.findings.facts import amount, fact
from nsys_diagnose.findings.rules.base import Draft, Rule, needs_calls
from nsys_diagnose.model.causes import Cause


def _draft(window: Window) -> Draft:
    sharing = max(gpu.timeline.ops["pid"].n_unique() for gpu in window.gpus)
    return Draft(
        title="Find what queued work is waiting for",
        seen=f"Launched work waited on an idle GPU for {amount(window, window.time_ns(Cause.DEVICE_WAIT))}.",
        why=(
            "The launch calls had returned, so the host was not late. The trace shows the wait but not its source: "
            "an event on another GPU, a host callback, another process on this GPU, or batching by Windows' driver."
        ),
        facts=(fact("Processes on one GPU", str(sharing) if sharing > 1 else None, process_count=sharing),),
        actions=(
            "Look for other users of the GPU with `nvidia-smi`; processes that must share it do better under MPS.",
            "If streams wait on another GPU's events, even out the work between the GPUs.",
            "On Windows or WSL, turn on hardware-accelerated GPU scheduling, or use the TCC driver.",
        ),
        confirm="Capture with `--gpuctxsw=true`, which shows when the GPU runs another context.",
        assumption="queued work starts at once",
    )


RULE = Rule("device-wait", "Device wait", Cause.DEVICE_WAIT, _draft, needs_calls)
