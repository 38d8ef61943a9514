"""An archive loses no profile, counts none twice, and keeps no result past its time."""

import gzip
import lzma
import os
import re
import shutil
import sqlite3
import sys
from contextlib import closing

import polars as pl
import pytest

from builders import add_table
from conftest import ROOT, sample
from nsys_diagnose import __version__
from nsys_diagnose.archive.catalogue import open_catalogue
from nsys_diagnose.archive.discovery import find_items
from running import batch_here
from sample_traces.simulator.kineto import write_kineto
from sample_traces.simulator.program import simulate
from sample_traces.simulator.workload import Workload
from test_gate import SESSIONS

HEALTHY, STALLED = sample("healthy"), sample("data-stall")


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "in").mkdir()
    return folder


@pytest.fixture
def rerun(source, tmp_path):
    """Run the batch, and give its rows by name."""

    def run(*paths):
        run.result = batch_here(*(paths or [source]), output=tmp_path / "out")
        run.text = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", run.result.index.read_text("utf-8"), flags=re.S)
        return {
            row["name"]: row
            for row in pl.read_parquet(tmp_path / "out" / "profiles.parquet").sort("is_current").to_dicts()
        }

    return run


def found(*paths):
    return [item.name for item in find_items(paths, paths[0].parent / "out")]


def test_profiles_that_only_share_a_name_are_all_kept(source, tmp_path):
    shutil.copy(HEALTHY, source / "run.sqlite")
    (source / "run.sqlite.xz").write_bytes(lzma.compress(HEALTHY.read_bytes(), preset=0))
    (source / "run.sqlite.gz").write_bytes(gzip.compress(HEALTHY.read_bytes()[:-1] + b"\1"))
    torch = write_kineto(simulate(Workload(steps=4)).recording, tmp_path / "t.json")
    (source / "run.pt.trace.json.gz").write_bytes(gzip.compress(torch.read_bytes()))
    assert found(source) == ["run.pt.trace.json.gz", "run.sqlite", "run.sqlite.gz"]


def test_a_report_is_not_taken_for_a_pytorch_trace_of_its_name(source):
    for name in ("run.nsys-rep", "run.pt.trace.json"):
        (source / name).touch()
    assert len(found(source)) == 2


def test_links_are_followed_and_count_once(source, tmp_path):
    for folder in (tmp_path / "share", source / "runs"):
        folder.mkdir()
        shutil.copy(HEALTHY, folder / "run.sqlite")
    links = {"far": tmp_path / "share", "again": tmp_path / "share", "a": source / "runs", "runs/up": tmp_path}
    for name, target in (links | {"latest.sqlite": source / "runs" / "run.sqlite", "unmounted": "/no/such"}).items():
        (source / name).symlink_to(target)
    assert found(source) == ["again/run.sqlite", "runs/run.sqlite", "unmounted"]


def test_equal_names_stay_apart_and_a_lone_file_s_folder_stays_out(tmp_path):
    for site in "ab":
        (tmp_path / site / "ada").mkdir(parents=True)
        (tmp_path / site / "ada" / "run.sqlite").touch()
    assert found(tmp_path / "a" / "ada", tmp_path / "b" / "ada") == ["ada/run.sqlite", "ada/run.sqlite (2)"]
    assert found(tmp_path / "a" / "ada" / "run.sqlite") == ["run.sqlite"]


def test_a_profile_that_was_moved_or_compressed_counts_once(source, tmp_path, rerun):
    shutil.copy(STALLED, source / "run.sqlite")
    rerun()
    moved = source.rename(tmp_path / "moved")
    assert [row["path"] for row in rerun(moved).values()] == [str(moved / "run.sqlite")]
    assert "1 profile:" in rerun.text
    (moved / "run.sqlite.gz").write_bytes(gzip.compress(STALLED.read_bytes()))
    (moved / "run.sqlite").unlink()
    assert list(rerun(moved)) == ["run.sqlite.gz"]
    assert len(list((tmp_path / "out" / "reports").iterdir())) == 2


def test_a_newer_report_makes_an_export_stale_and_the_index_says_so(source, rerun):
    export = shutil.copy(HEALTHY, source / "run.sqlite")
    add_table(export, "META_DATA_CAPTURE", "name value", [("PROFILING_SESSION_UUID", SESSIONS[0])])
    assert "stale" not in rerun()["run.sqlite"]["warnings"] + rerun.text
    (source / "run.nsys-rep").write_text(f"NVIDIA Tegra Profiler Report 1.\n${SESSIONS[1]}\n")
    assert "stale_export" in rerun()["run.sqlite"]["warnings"]
    assert "1 stale export" in rerun.text


def test_a_profile_that_has_become_damaged_fails_and_its_earlier_run_stays(source, tmp_path, rerun):
    shutil.copy(HEALTHY, source / "run.sqlite")
    rerun()
    (source / "run.sqlite").write_bytes(HEALTHY.read_bytes()[:50_000])
    assert rerun()["run.sqlite"]["status"] == "failed"
    (kept,) = pl.read_parquet(tmp_path / "out" / "profiles.parquet").filter(status="ok", is_current=0)["report"]
    assert list((tmp_path / "out" / "reports").glob("*.html")) == [tmp_path / "out" / kept]


def test_another_file_of_the_same_size_and_date_is_diagnosed(source, rerun):
    size_bytes, path = max(HEALTHY.stat().st_size, STALLED.stat().st_size), source / "run.sqlite"
    verdicts = []
    for content in (HEALTHY, STALLED):
        path.write_bytes(content.read_bytes().ljust(size_bytes, b"\0"))
        os.utime(path, ns=(1, 1))
        verdicts.append(rerun()["run.sqlite"]["bottleneck"])
    assert verdicts == ["gpu_bound", "data_stall"]


def test_the_index_has_no_absolute_path(source, tmp_path, rerun):
    shutil.copy(HEALTHY, source / "run.sqlite")
    rerun()
    report = next((tmp_path / "out" / "reports").glob("*.html"))
    report.unlink()
    report.mkdir()  # so that it cannot be written, and the error names it
    os.utime(source / "run.sqlite")
    assert rerun()["run.sqlite"]["status"] == "failed"
    assert tmp_path.name not in rerun.text


def test_a_gain_that_whole_graphs_could_hide_is_unknown(source, rerun):
    simulate(Workload(graph=True, graph_nodes=False, batch_bytes=1000)).recording.write(source / "graphs.sqlite")
    assert rerun()["graphs.sqlite"]["recoverable_ns"] is None
    assert "unknown" in rerun.text and "none" not in rerun.text


def test_an_inconclusive_profile_shapes_no_total(source, rerun):
    shutil.copy(STALLED, source / "run.sqlite")
    rerun()
    headline = re.search(r"profile(: .*? could be recovered)", rerun.text)[1]
    with closing(sqlite3.connect(shutil.copy(HEALTHY, source / "lost.sqlite"))) as database, database:
        database.execute("DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE rowid % 4")
    lost = rerun()["lost.sqlite"]
    assert (lost["bottleneck"], headline in rerun.text) == ("inconclusive", True)
    with open_catalogue(rerun.result.index.parent / "catalogue.sqlite") as catalogue:
        assert catalogue.cause_totals()["unexplained"] >= lost["window_ns"]


def test_another_build_of_the_same_version_diagnoses_again(source, rerun, monkeypatch):
    shutil.copy(HEALTHY, source / "run.sqlite")
    rerun()
    monkeypatch.setattr(sys.modules["nsys_diagnose.archive.batch"], "build_id", lambda: f"{__version__}+other")
    rerun()
    assert (rerun.result.analysed, rerun.result.skipped) == (1, 0)


def test_an_earlier_version_s_result_is_kept_and_not_as_current(source, tmp_path, rerun):
    (tmp_path / "out").mkdir()
    with closing(sqlite3.connect(tmp_path / "out" / "catalogue.sqlite")) as database:
        database.executescript((ROOT / "tests" / "stored" / "catalogue-1.sql").read_text("utf-8"))
    shutil.copy(STALLED, source / "run.sqlite")
    rows = rerun()
    assert {(row["is_current"], row["tool_version"]) for row in rows.values()} == {(1, __version__), (0, None)}
    assert "earlier run, earlier version" in rerun.text
