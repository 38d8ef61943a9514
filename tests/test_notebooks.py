"""What a notebook asks of a diagnosis."""

import pickle
import shutil

import polars as pl
import pytest

from conftest import diagnosed, sample
from nsys_diagnose import InputError, OptionError, diagnose


def test_another_what_if_needs_no_trace(tmp_path):
    diagnosis = diagnose(path := shutil.copy(sample("data-stall"), tmp_path / "trace.sqlite"))
    path.unlink()
    assert diagnosis.predict("data", "gpu=H100") == diagnose(sample("data-stall"), what_if=["data", "gpu=H100"]).what_if
    assert diagnosis.launches_frame().height
    with pytest.raises(OptionError, match="no kernel matches"):
        diagnosis.predict("kernels:nothing=2")
    with pytest.raises(InputError, match="pickled"):
        pickle.loads(pickle.dumps(diagnosis)).predict("data")


def test_launches_have_their_pass_family_and_label():
    launches = diagnosed("data-stall").launches_frame().filter("in_window")
    kernels, copies = launches.filter(kind="kernel"), launches.filter(kind="h2d")
    assert {"forward", "backward", "optimizer"} <= set(kernels["pass"])
    assert set(kernels["family"]) == {kernel.family for kernel in diagnosed("data-stall").kernels if kernel.count}
    assert (kernels["size_bytes"].count(), copies["size_bytes"].null_count(), copies["family"].count()) == (0, 0, 0)
    assert not launches["range_label"].str.contains(r"\d").any()


def test_host_events_hold_each_launch_call_and_range():
    diagnosis = diagnosed("data-stall")
    events = diagnosis.host_frame()
    assert events.filter(name="cudaLaunchKernel").height == diagnosis.launches_frame().filter(kind="kernel").height
    steps = events.filter(pl.col("label") == "step #", kind="range")
    assert steps["name"].n_unique() == steps.height > diagnosis.steps.count
