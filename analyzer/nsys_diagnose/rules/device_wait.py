"""Work is queued, yet the GPU runs nothing that this trace shows."""

from nsys_diagnose.causes import Cause
from nsys_diagnose.rules.base import Draft, Rule, fact, needs_calls
from nsys_diagnose.study import Study


def _draft(study: Study) -> Draft:
    sharing = max(scope.timeline.ops["pid"].n_unique() for scope in study.scopes)
    return Draft(
        title="Find what queued work is waiting for",
        seen=f"Launched work waited on an idle GPU for {study.amount(study.time_ns(Cause.DEVICE_WAIT))}.",
        why=(
            "The launch calls had returned, so the host was not late. The trace shows the wait but not its source: "
            "an event on another GPU, a host callback, another process on this GPU, or batching by Windows' driver."
        ),
        facts=(fact("Processes on one GPU", str(sharing) if sharing > 1 else None),),
        actions=(
            "Look for other users of the GPU with `nvidia-smi`; processes that must share it do better under MPS.",
            "If streams wait on another GPU's events, even out the work between the GPUs.",
            "On Windows or WSL, turn on hardware-accelerated GPU scheduling, or use the TCC driver.",
        ),
        confirm="Capture with `--gpuctxsw=true`, which shows when the GPU runs another context.",
        assumption="queued work starts at once",
    )


RULE = Rule("device-wait", "Device wait", Cause.DEVICE_WAIT, _draft, needs_calls)
