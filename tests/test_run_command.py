"""`nsys-diagnose run`. Set NSYS to a real one to also run the tests that need it; they need no GPU."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import COUNTERS, sample
from nsys_diagnose.capture.launchers import split_launcher
from nsys_diagnose.capture.nsys import find_tool
from nsys_diagnose.model.records import FIRST_RECORDS, Record, singly
from sample_traces.simulator.recording import Recording

REAL_NSYS = find_tool("nsys")
needs_nsys = pytest.mark.skipif(not REAL_NSYS, reason="there is no nsys")
ECHO = "import sys; print(sys.argv[1:], sys.stdin.read()); sys.exit(7)"
ENDLESS = """
import time
try:
    print("ready", flush=True)
    while True: time.sleep(0.02)
except KeyboardInterrupt:
    time.sleep(0.5)
    print("saved")
    raise SystemExit(9)
"""
# It does what the hook asks of PyTorch, and exports a sample.
TORCH = """
import shutil, sys, types
class profile:
    start = stop = lambda self: None
    export_chrome_trace = lambda self, path: shutil.copy({trace!r}, path)
profiler = types.SimpleNamespace(profile=profile)
cuda = sys.modules["torch.cuda"] = types.SimpleNamespace(_initialized=True, synchronize=lambda: None)
"""


@pytest.fixture
def start(tmp_path):
    script = tmp_path / "profiler"
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("stand_in_profiler.py")}" "$@"\n')
    script.chmod(0o755)

    def started(*arguments, traces=None, **variables):
        listed = os.pathsep.join(map(str, traces or [sample("data-stall")]))
        tools = {"NSYS": script, "NCU": script, "STAND_IN_STATE": tmp_path, "STAND_IN_TRACES": listed}
        environment = os.environ | {name: str(value) for name, value in (tools | variables).items()}
        command = [
            sys.executable,
            "-m",
            "nsys_diagnose",
            "run",
            "--json",
            "out.json",
            "--capture-dir",
            "kept",
            *arguments,
        ]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            command,
            cwd=tmp_path,
            env=environment,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **streams,
        )

    return started


def ended(process, typed=""):
    out, err = process.communicate(typed)
    return process.returncode, out, err


def result(folder):
    return json.loads((folder / "out.json").read_text(encoding="utf-8"))


PROFILERS = [{}, pytest.param({"NSYS": REAL_NSYS}, marks=needs_nsys)]


@pytest.mark.parametrize("variables", PROFILERS)
def test_a_program_that_ends_early_keeps_its_arguments_streams_and_status(start, tmp_path, variables):
    arguments = ["a b", "$HOME", "--delay", "%h", "", ";"]
    status, out, err = ended(
        start("--delay", "10min", "--", sys.executable, "-c", ECHO, *arguments, **variables), "typed"
    )
    assert (status, out) == (7, f"{arguments} typed\n")
    assert "failed with exit status 7" in err
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("variables", PROFILERS)
def test_a_program_is_interrupted_after_the_capture_and_may_finish(start, tmp_path, variables):
    process = start("--delay", "3s", "--duration", "1s", "--", sys.executable, "-c", ENDLESS, **variables)
    status, _, err = ended(process)
    assert status == 0
    assert "interrupted as by Ctrl-C" in err.splitlines()[0]
    assert sorted(path.name for path in (tmp_path / "kept").glob("capture-*")) == [
        "capture-2.nsys-rep",
        "capture-2.sqlite",
    ]


@pytest.mark.parametrize("variables", PROFILERS)
def test_ctrl_c_reaches_the_program_and_still_gives_a_report(start, tmp_path, variables):
    process = start("--delay", "0s", "--duration", "10min", "--", sys.executable, "-c", ENDLESS, **variables)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert ended(process)[:2] == (9, "saved\n")
    assert result(tmp_path)["verdict"]


def test_it_waits_for_load_and_keeps_the_steady_stretch(start, tmp_path):
    idle = Recording().write(tmp_path / "idle.sqlite")
    traces = [idle, idle, sample("launch-bound-decode"), sample("data-stall"), sample("data-stall"), idle]
    status, _, err = ended(start("--duration", "100ms", "--", sys.executable, "-c", ENDLESS, traces=traces))
    assert (status, err.count("no load yet")) == (0, 1)
    assert result(tmp_path)["verdict"]["bottleneck"] == "data_stall"
    assert [path.name for path in (tmp_path / "kept").glob("*.sqlite")] == ["capture-5.sqlite"]
    assert "--python-sampling" not in (tmp_path / "calls").read_text()  # this nsys does not have it


def test_a_program_may_run_on(start, tmp_path):
    process = start("--delay", "0s", "--duration", "100ms", "--keep-running", "--", sys.executable, "-c", ECHO)
    assert any("runs on" in line and "written" in line for line in process.stderr)
    assert result(tmp_path)["findings"]
    assert ended(process, "late")[:2] == (7, "[] late\n")


@pytest.mark.parametrize("is_allowed", [True, False])
def test_counters_come_from_a_second_run(start, tmp_path, is_allowed):
    variables = {"STAND_IN_COUNTERS": COUNTERS} if is_allowed else {}
    status, out, err = ended(start("--counters", "--", sys.executable, "-c", "print('ran')", **variables))
    assert "second time" in err.splitlines()[0]
    assert (status, out.count("ran"), bool(result(tmp_path)["roofline"])) == (
        (0, 2, True) if is_allowed else (2, 1, False)
    )
    assert ("NVreg_RestrictProfilingToAdminUsers" in err) != is_allowed


def test_with_no_nsys_a_python_program_gets_the_pytorch_profiler(start, tmp_path):
    (tmp_path / "torch.py").write_text(TORCH.format(trace=str(sample("data-stall"))))
    program = f"import torch{ENDLESS}"
    status, _, err = ended(
        start("--delay", "50ms", "--duration", "50ms", "--", sys.executable, "-c", program, NSYS="none")
    )
    assert (status, result(tmp_path)["verdict"]["bottleneck"]) == (0, "data_stall")
    assert "install Nsight Systems" in err


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["true"], {"NSYS": "none"}, "install Nsight Systems"),
        (["no-such-program"], {}, "no such program"),
        (["--delay", "30", "true"], {}, "give a unit"),
        (["--nsys-option=--no-such=1", "true"], {}, "no option"),
        (["--counters", "torchrun"], {}, "one process"),
    ],
)
def test_a_mistake_is_named_before_the_program_runs(start, arguments, variables, words):
    status, _, err = ended(start(*arguments, **variables))
    assert status == 2
    assert words in err


def test_an_earlier_capture_is_never_overwritten(start, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "capture-1.sqlite").touch()
    assert "not empty" in ended(start("true"))[2]


def test_the_program_is_found_after_its_launchers_options():
    assert split_launcher(["srun", "-n", "4", "-p", "test", "--gpus=4", "sh", "-n"]) == (
        ["srun", "-n", "4", "-p", "test", "--gpus=4"],
        ["sh", "-n"],
    )
    assert split_launcher(["python", "train.py"]) is None


@needs_nsys
def test_the_real_nsys_has_every_option():
    text = "".join(subprocess.check_output([REAL_NSYS, verb, "--help"], text=True) for verb in ("start", "launch"))
    for flag, _, value in (option.partition("=") for option in singly([*FIRST_RECORDS, *Record])):
        assert re.search(rf"{flag}=.*?'{value}'", text, re.S), flag
