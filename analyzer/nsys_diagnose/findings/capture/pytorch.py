"""How to record a better capture with `torch.profiler`."""

from dataclasses import replace

from nsys_diagnose.findings.capture.advice import Need, Remedy
from nsys_diagnose.model.profiler import SLOWING_OPTIONS
from nsys_diagnose.model.result import Check
from nsys_diagnose.model.trace import CaptureInfo

_SYNC_EVENTS = "experimental_config=torch.profiler._ExperimentalConfig(enable_cuda_sync_events=True)"
REMEDIES = {
    Need.WARM_STEPS: Remedy("Give the profiler a schedule with 20 or more active steps, and call its step() in each."),
    Need.ALL_RECORDS: Remedy(
        "Call torch.cuda.synchronize() before the profiler stops, and record fewer steps if its log says that the "
        "GPU buffer is full."
    ),
    Need.GPU_WORK: Remedy("Include ProfilerActivity.CUDA, and profile the process that uses the GPU."),
    Need.WHOLE_GRAPHS: Remedy("Record a few steps with CUDA graphs turned off, or time each graph whole with nsys."),
    Need.LESS_OVERHEAD: Remedy("Give the schedule some warmup steps."),
    Need.CUDA_CALLS: Remedy("Include ProfilerActivity.CUDA."),
    Need.RANGES: Remedy("Include ProfilerActivity.CPU, and use torch.profiler.record_function."),
    Need.PYTHON_STACKS: Remedy(
        "Recording them slows the host, so take idle time from this capture.", ("with_stack=True",), "No Python stacks"
    ),
    Need.SHAPES: Remedy(options=("record_shapes=True",)),
    Need.STREAM_WAITS: Remedy("PyTorch 2.1 and later can record them.", (_SYNC_EVENTS,)),
    Need.PLAIN_HOST: Remedy("Take idle time and its gains from a trace without them."),
}


def explained(check: Check) -> Check:
    """A rule names the option of Nsight Systems that would let it check. Only one has an equivalent here."""
    if check.capture_flag == "--trace=cuda":
        return replace(check, reason=f"{check.reason} {REMEDIES[Need.CUDA_CALLS].text}", capture_flag=None)
    other = "This needs Nsight Systems: the PyTorch profiler cannot record it."
    return replace(check, reason=f"{check.reason} {other}") if check.capture_flag else check


def command(options: list[str], capture: CaptureInfo, plain_host: bool) -> str:
    """It keeps the options that this capture had. With `plain_host`, it leaves out all that slow the host."""
    had = [f"{name}=True" if name in SLOWING_OPTIONS else _SYNC_EVENTS for name in capture.profiler_options or ()]
    wanted = [
        option for option in dict.fromkeys([*had, *options]) if not (plain_host and option.startswith(SLOWING_OPTIONS))
    ]
    arguments = [
        "activities=[torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]",
        "schedule=torch.profiler.schedule(wait=5, warmup=3, active=20, repeat=1)",
        'on_trace_ready=lambda done: done.export_chrome_trace("trace.pt.trace.json.gz")',
        *wanted,
    ]
    loop = ["for batch in loader:", "    ...  # one step", "    profiler.step()"]
    lines = ["with torch.profiler.profile(", *(f"    {text}," for text in arguments), ") as profiler:"]
    return "\n".join([*lines, *(f"    {line}" for line in loop)])
