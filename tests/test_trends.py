"""An archive's runs over time."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import pytest

from benchmarks.trends import rates
from conftest import diagnosed, sample
from nsys_diagnose import OptionError
from nsys_diagnose.archive import batch as batch_module
from nsys_diagnose.archive.catalogue import Catalogue
from nsys_diagnose.archive.changes import lasting_changes
from running import batch_here
from sample_traces.simulator.program import simulate
from sample_traces.simulator.workload import MS, Workload

FIRST_NIGHT_NS, DAY_NS = 1_767_225_600 * 10**9, 86_400 * 10**9  # 1 January 2026


def nightly(path, night, **changes):
    simulate(replace(Workload(steps=8, item_sync=True), **changes)).recording.write(path)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DROP TABLE IF EXISTS TARGET_INFO_SESSION_START_TIME")
        database.execute("CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs)")
        database.execute("INSERT INTO TARGET_INFO_SESSION_START_TIME VALUES (?)", [FIRST_NIGHT_NS + night * DAY_NS])
    return path


def jobs(folder):
    return json.loads((folder / "trends.json").read_text(encoding="utf-8"))["jobs"]


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in", tmp_path / "out"


def test_the_first_slower_night_is_named_with_its_cause(folders, browser):
    source, out = folders
    for night in range(10):  # the names are in another order than the dates
        nightly(source / f"run{9 - night}.sqlite", night, host_ns=2 * MS * (night >= 6))
    shutil.copy(sample("launch-bound-decode"), source / "other.sqlite")
    batch_here(source, output=out)
    job, other = jobs(out)
    (change,) = job["changes"]

    assert (job["name"], len(other["runs"])) == ("run", 1)
    assert [run["date"][:10] for run in job["runs"]] == [f"2026-01-{day:02}" for day in range(1, 11)]
    assert change["run"] == "run3.sqlite"
    assert change["cause"] in ("host_code", "sync")
    assert change["step_ratio"] == pytest.approx(job["runs"][6]["step_ns"] / job["runs"][5]["step_ns"], rel=1e-3)
    with browser.opened(out / "index.html") as page:
        page.get_by_role("link", name="run", exact=True).click()
        assert "slower since 2026-01-07" in page.inner_text("h1")
        page.get_by_role("link", name="Against the run before").click()
        assert "slower" in page.inner_text("h1")


def test_a_file_that_is_overwritten_each_night_keeps_every_run_and_its_label(folders):
    source, out = folders
    for night in range(3):
        (source / "nightly.sqlite").unlink(missing_ok=True)
        nightly(source / "nightly.sqlite", night)
        batch_here(source, output=out, labels={"commit": f"c{night}"})
    batch_here(source, output=out, labels={"commit": "later"}, gpu_hour_price=2)  # diagnosed again, for the price
    (job,) = jobs(out)
    assert [run["labels"]["commit"] for run in job["runs"]] == ["c0", "c1", "c2"]
    assert all((out / run["report"]).exists() for run in job["runs"])


@pytest.mark.parametrize("killed", [(Catalogue, "move"), (batch_module, "_remove_report"), (Catalogue, "record")])
def test_a_kill_while_a_run_is_set_aside_loses_nothing(folders, killed):
    source, out = folders
    batch_here(nightly(source / "nightly.sqlite", 0), output=out)
    (source / "nightly.sqlite").unlink()
    nightly(source / "nightly.sqlite", 1, kernel_speed=2)
    with patch.object(*killed, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        batch_here(source, output=out)
    batch_here(source, output=out)
    (job,) = jobs(out)
    stored = [json.loads((out / run["report"]).with_suffix(".json").read_text(encoding="utf-8")) for run in job["runs"]]
    assert [result["capture"]["began_utc_ns"] for result in stored] == [FIRST_NIGHT_NS, FIRST_NIGHT_NS + DAY_NS]


def test_a_saved_result_stands_for_its_trace_once_that_is_gone(folders):
    source, out = folders
    trace = shutil.copy(sample("healthy"), source)
    (source / "healthy.json").write_text(diagnosed("healthy").to_json(), encoding="utf-8")
    assert batch_here(source, output=out).analysed == 1
    (source / trace).unlink()
    assert not batch_here(source, output=out).failures
    assert [[run["name"] for run in job["runs"]] for job in jobs(out)] == [["healthy.json"]]
    assert batch_here(source, output=out.with_name("redacted"), redact=True).failures


def test_the_ranks_of_one_capture_are_one_run(folders):
    source, out = folders
    for rank, recording in enumerate(simulate(Workload(ranks=2, steps=6), file_per_rank=True).recordings):
        recording.write(source / f"job_rank{4 * rank}.sqlite")
    batch_here(source, output=out)
    assert [[run["gpu_count"] for run in job["runs"]] for job in jobs(out)] == [[2]]


def test_jobs_are_ranked_by_money_a_month(folders):
    source, out = folders
    for name in ("data-stall", "pageable-h2d"):
        batch_here(shutil.copy(sample(name), source), output=out, job_name=name)
    options = {"gpu_prices": {"A100-40GB": 2, "A100": 2}, "gpu_hour_price": 2}
    batch_here(source, output=out, gpu_hours={"data-stall": 10, "pageable-h2d": 5000}, **options)
    first, second = jobs(out)
    assert (first["name"], first["cost_per_month"], second["cost_per_month"]) == ("pageable-h2d", 10_000, 20)
    assert first["saving_per_month"] == pytest.approx(10_000 * first["recoverable_share"])
    with pytest.raises(OptionError, match="no job called 'typo'"):
        batch_here(source, output=out, gpu_hours={"typo": 1}, **options)


def test_nine_changes_in_ten_are_found_with_few_false_alarms():
    found, alarms = rates(30, 200)
    assert found >= 0.9
    assert alarms <= 1


@pytest.mark.parametrize("odd", [(0,), (4,), (4, 5), (8, 9), (9,)])
def test_a_bad_night_or_two_is_no_lasting_change(odd):
    assert lasting_changes([1.5 if night in odd else 1 for night in range(10)]) == []
