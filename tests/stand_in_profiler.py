"""Stands in for nsys or ncu, by the name that it is called by. Its traces are the files that STAND_IN_TRACES lists."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

state = Path(os.environ["STAND_IN_STATE"])
verb, *arguments = sys.argv[1:]
output = next((own.removeprefix("--output=") for own in arguments if own.startswith("--output=")), "")
with (state / "calls").open("a") as calls:
    print(verb, *arguments, file=calls)


def stop():
    if (state / "collecting").exists():
        count = len((state / "calls").read_text().split("\nstart --session")) - 2
        traces = os.environ["STAND_IN_TRACES"].split(os.pathsep)
        shutil.copy(traces[min(count, len(traces) - 1)], (state / "collecting").read_text())
        (state / "collecting").unlink()


if "--help" in arguments:
    print({"start": "--sample= --output=", "launch": "--trace= --cuda-graph-trace="}.get(verb, ""))
elif verb == "start":
    (state / "collecting").write_text(output)
elif verb == "launch":
    print("Collecting data...", flush=True)
    status = subprocess.call(arguments[arguments.index("-I") - 1 :], close_fds=False)
    stop()
    sys.exit(status)
elif verb == "stop":
    stop()
elif verb == "export":
    shutil.copy(arguments[-1], output)
elif verb == "--import":
    print(Path(arguments[0]).read_text(), end="")
elif verb == "--set" and "STAND_IN_COUNTERS" in os.environ:
    subprocess.call(arguments[arguments.index("-o") + 2 :], close_fds=False)
    shutil.copy(os.environ["STAND_IN_COUNTERS"], arguments[arguments.index("-o") + 1])
elif verb == "--set":
    sys.exit("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission")
