"""The host does long work of its own while the GPU has nothing queued."""

from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.rules.base import Draft, Rule, fact, needs_calls
from nsys_diagnose.rules.evidence import by_event, by_range
from nsys_diagnose.rules.frames import hot_frames
from nsys_diagnose.study import Study


def _draft(study: Study) -> Draft:
    ranges, os_calls = by_range(study, Reason.HOST_WORK), by_event(study, study.trace.os_calls, Reason.HOST_WORK)
    frames = hot_frames(study, study.host_time([Reason.HOST_WORK]))
    name_it = (
        "The trace does not say what this code is: wrap the suspects in NVTX ranges, or capture with CPU sampling."
    )
    paging = study.time_ns(Reason.HOST_PAGING) > study.time_ns(Reason.HOST_WORK)
    return Draft(
        title="Take host work off the GPU's critical path",
        seen=f"The GPU waited for host code for {study.amount(study.time_ns(Cause.HOST_CODE))}.",
        why=(
            "After its last launch the program went on reading managed memory, which the GPU only served."
            if paging
            else "The launching thread had issued nothing for over 0.5 ms, longer than a framework needs to "
            "dispatch an operation, and nothing marks this time as loading, communication or set-up."
        ),
        facts=(fact("NVTX ranges", ranges), fact("OS calls", os_calls)),
        frames=frames,
        actions=(
            *(() if ranges or os_calls or frames else (name_it,)),
            "Launch the next GPU work first and do this work while it runs, or move it to another thread or process.",
            "Do it less often if it is logging, checkpointing or checking; move it to the GPU if it is arithmetic.",
        ),
        confirm="Skip or stub this code for one run, and compare the times.",
        fixes=() if paging else (Fix(FixKind.HOST),),
        assumption="this host work no longer delays a launch",
    )


RULE = Rule("host-code", "Host code", Cause.HOST_CODE, _draft, needs_calls)
