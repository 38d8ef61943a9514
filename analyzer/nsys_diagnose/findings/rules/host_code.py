"""The host does long work of its own while the GPU has nothing queued."""

from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.findings.evidence import Evidence
from nsys_diagnose.findings.facts import amount
from nsys_diagnose.findings.hot_frames import HotFrames
from nsys_diagnose.findings.rules.base import Draft, Rule, needs_calls
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind


def _draft(window: Window, timeline: Timeline, evidence: Evidence, code: HotFrames) -> Draft:
    ranges = evidence.by_range("NVTX ranges", Reason.HOST_WORK)
    os_calls = evidence.by_event("OS calls", timeline.host.os_calls, Reason.HOST_WORK)
    frames = code.during(evidence.idle_by_thread([Reason.HOST_WORK]))
    name_it = (
        "The trace does not say what this code is: wrap the suspects in NVTX ranges, or capture with CPU sampling."
    )
    paging = window.time_ns(Reason.HOST_PAGING) > window.time_ns(Reason.HOST_WORK)
    return Draft(
        title="Take host work off the GPU's critical path",
        seen=f"The GPU waited for host code for {amount(window, window.time_ns(Cause.HOST_CODE))}.",
        why=(
            "After its last launch the program went on reading managed memory, which the GPU only served."
            if paging
            else "The launching thread had issued nothing for over 0.5 ms, longer than a framework needs to "
            "dispatch an operation, and nothing marks this time as loading, communication or set-up."
        ),
        facts=(ranges, os_calls),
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
