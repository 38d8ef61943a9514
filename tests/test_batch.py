import base64
import csv
import gzip
import math
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import psutil
import pytest
from distributed import LocalCluster

from browser import serious_violations
from conftest import COUNTERS, diagnosed, sample
from nsys_diagnose import Diagnosis, OptionError, OutputError, batch
from nsys_diagnose.archive import pools
from nsys_diagnose.archive.catalogue import open_catalogue
from nsys_diagnose.archive.discovery import find_items
from running import batch_here
from test_cli import foreign_database

GOOD = ("data-stall", "healthy")
BAD = {"bad/cut.sqlite": "truncated", "bad/empty.sqlite": "empty", "bad/foreign.sqlite": "not an Nsight Systems export"}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Four profiles that share two names, three bad files, and some files that are no profiles."""
    root = tmp_path_factory.mktemp("archive")
    for name in GOOD:
        (root / name).mkdir()
        for copy in ("run.sqlite", "=1+1 <b>.sqlite"):
            shutil.copy(sample(name), root / name / copy)
    shutil.copy(COUNTERS, root / "data-stall" / "run-counters.csv")
    (root / "bad").mkdir()
    (root / "bad" / "cut.sqlite").write_bytes(sample("healthy").read_bytes()[:50_000])
    (root / "bad" / "empty.sqlite").touch()
    foreign_database(root / "bad" / "foreign.sqlite")
    (root / "notes.txt").write_text("hello")
    (root / "losses.csv").write_text("step,loss\n1,2\n")
    return root


@pytest.fixture(scope="module")
def clean(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return batch_here(archive, output=folder, gpu_hour_price=4), folder


@pytest.fixture(scope="module")
def long_index(archive, tmp_path_factory):
    """Of two copies of the archive, since a table needs eight rows to get a filter."""
    root, folder = tmp_path_factory.mktemp("copies"), tmp_path_factory.mktemp("index")
    for copy in "ab":
        shutil.copytree(archive, root / copy)
    return batch_here(root, output=folder).index


def catalogue(folder):
    with closing(sqlite3.connect(folder / "catalogue.sqlite")) as database:
        return {
            table: sorted(database.execute(f"SELECT * FROM {table}"), key=str)
            for table in ("profiles", "causes", "kernels")
        }


def wait_for(condition):
    deadline = time.monotonic() + 600  # only so that a hang ends
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_bad_files_fail_alone_and_the_rest_are_ranked(clean):
    result, folder = clean
    rows = pl.read_parquet(folder / "profiles.parquet")

    assert result.failures.keys() == BAD.keys()
    assert all(words in result.failures[name] for name, words in BAD.items())
    assert rows["status"].to_list() == ["ok"] * 4 + ["failed"] * 3
    assert (rows["bottleneck"][0], rows["recoverable_ns"].drop_nulls().is_sorted(descending=True)) == (
        "data_stall",
        True,
    )
    assert rows["recoverable_cost"][0] == pytest.approx(4 * rows["recoverable_ns"][0] / 3600e9)
    assert len({report for report in rows["report"].drop_nulls() if (folder / report).is_file()}) == 4


def test_ncu_files_go_with_their_trace(archive, tmp_path):
    together = [item for item in find_items([archive], tmp_path) if len(item.paths) > 1]
    assert [(item.name, item.paths[1].name) for item in together] == [("data-stall/run.sqlite", "run-counters.csv")]


def test_a_report_its_export_and_a_packed_copy_are_one_profile(tmp_path):
    for name in ("a.nsys-rep", "a.sqlite", "a.sqlite.gz", "b.nsys-rep"):
        (tmp_path / name).touch()
    assert [item.name for item in find_items([tmp_path], tmp_path / "out")] == ["a.sqlite", "b.nsys-rep"]


def test_the_index_links_filters_and_keeps_names_as_text(long_index, browser):
    with browser.opened(long_index) as page:
        assert serious_violations(page) == []
        page.locator("#profiles input").fill("=1+1 <b>")
        assert page.locator("#profiles tbody tr:visible a[href^='reports/']").count() == 4
        assert page.locator("#failures tbody tr").count() == 6


def test_the_index_gives_money_per_gpu_hour_and_the_first_fix_its_own_gain(clean, show):
    row = pl.read_parquet(clean[1] / "profiles.parquet").row(0, named=True)
    result = Diagnosis.from_json((clean[1] / row["report"]).with_suffix(".json").read_bytes())
    plan, first = math.prod(step.added for step in result.plan), result.findings[0].speedup.expected
    assert result.plan[-1].speedup.method == "ceiling"
    assert result.plan[-1].speedup.expected > plan > first  # what is expected counts, not the best case
    assert row["saving_per_gpu_hour"] == pytest.approx(4 * (1 - 1 / plan), rel=1e-3)
    with show((clean[1] / "index.html").read_text(encoding="utf-8"), viewport={"width": 800, "height": 900}) as page:
        cells = [
            " ".join(text.split()) for text in page.locator("#profiles tbody tr").first.locator("td").all_inner_texts()
        ]
        assert page.locator("#profiles .scroll").evaluate("(box) => box.scrollWidth <= box.clientWidth")
    assert (cells[0], cells[3]) == ("1 of 4", f"{4 * (1 - 1 / plan):.2f} USD")
    assert cells[4] == f"roughly {plan:.1f}\N{MULTIPLICATION SIGN} {len(result.plan)} fixes"
    assert cells[-1] == f"{result.findings[0].title} {first:.1f}\N{MULTIPLICATION SIGN} on its own"


def test_the_filter_and_sort_survive_back_and_a_report_s_link_to_the_index(long_index, browser):
    with browser.opened(long_index, folded=True) as page:
        page.locator("#profiles input").fill("run.sqlite")
        for _ in range(2):
            page.locator("#profiles th button", has_text="Profile").click()
        links = page.locator("#profiles tbody tr:visible a")
        for leave in (page.go_back, page.get_by_role("link", name="All profiles").click):
            links.first.click()
            page.wait_for_selector("#contents")
            leave()
            page.wait_for_selector("body[data-ready] #profiles")
            assert links.all_inner_texts() == [f"{copy}/{name}/run.sqlite" for copy in "ba" for name in GOOD[::-1]]
    assert "All profiles" not in diagnosed("healthy").to_html()


def everything_in(folder):
    """Names and contents of all files, with what is packed in pages and Parquet unpacked."""
    parts = [pl.read_parquet(folder / "profiles.parquet").write_csv().encode()]
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        packed = re.findall(rb'type="application/gzip" id="(?!plotly)[^"]*">([^<]*)', content)
        parts += [path.name.encode(), content, *(gzip.decompress(base64.b64decode(data)) for data in packed)]
    return b"\n".join(parts)


def test_a_redacted_batch_holds_no_name_of_a_file_a_kernel_or_a_range(command, trace, tmp_path):
    source = tmp_path / "planted-folder"
    source.mkdir()
    for start in range(0, 6000, 1000):
        trace.range("planted-range", start, start + 900)
        trace.kernel(start + 1, start + 10, start + 500, "planted-kernel")
    shutil.copy(trace.write(), source / "planted-run.sqlite")
    (source / "planted-bad.sqlite").write_text("no profile")
    (source / "planted-counters").mkdir()
    counters = COUNTERS.read_text().replace("softmax", "planted-counted")
    (source / "planted-counters" / "planted.csv").write_text(counters)
    (tmp_path / "s.toml").write_text("redact = true")

    batch_here(source, output=tmp_path / "plain")
    plain = everything_in(tmp_path / "plain")
    assert all(f"planted-{name}".encode() in plain for name in ("folder", "range", "kernel", "run", "bad", "counted"))
    # The second fails on its option, and that error lists the ranges that there are.
    for folder, options in {"a": ["--config", "s.toml"], "b": ["--redact", "--step-marker", "nope"]}.items():
        done = command("batch", source, "-o", folder, "-j", "1", *options)
        assert (done.returncode, "Failed: profile 1" in done.stderr) == (1, True)
        assert b"planted" not in everything_in(tmp_path / folder) + (done.stdout + done.stderr).encode()
    assert sorted(path.name for path in tmp_path.glob("a/reports/*.html")) == ["profile-2.html", "profile-3.html"]


def test_redacted_and_plain_batches_never_share_a_folder(clean, tmp_path):
    with pytest.raises(OutputError, match="is not redacted"):
        batch(sample("healthy"), output=clean[1], redact=True)
    batch_here(sample("healthy"), output=tmp_path, redact=True)
    with pytest.raises(OutputError, match="add --redact"):
        batch(sample("healthy"), output=tmp_path)


def test_a_redacted_rerun_follows_a_number_to_its_new_profile(tmp_path):
    source, folder = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    first, _ = (shutil.copy(sample(name), source) for name in ("data-stall", "healthy"))
    assert [batch_here(source, output=folder, redact=True).analysed for _ in range(2)] == [2, 0]
    Path(first).unlink()
    batch_here(source, output=folder, redact=True)
    assert pl.read_parquet(folder / "profiles.parquet").select("name", "bottleneck").rows() == [
        ("profile 1", "gpu_bound")
    ]
    assert sorted(path.name for path in folder.glob("reports/*")) == ["profile-1.html", "profile-1.json"]


@pytest.mark.parametrize(("memory_gb", "limit_bytes"), [(None, 48 * 10**9), (7, 7 * 10**9)])
def test_a_cluster_s_default_memory_limit_is_that_of_the_worker_s_machine(
    tmp_path, monkeypatch, memory_gb, limit_bytes
):
    machine, limits = SimpleNamespace(available=10**9), []

    def on_a_larger_machine(client, tasks, given):
        machine.available = 64 * 10**9
        yield from ((task.key, pools._run_on_worker(task.payload, given, pools.build_id())) for task in tasks)

    def run(self, payload, timeout_s, memory_bytes):
        limits.append(memory_bytes)
        return pools.failure("not run")

    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(pools.machine, "cgroup_free_bytes", lambda: None)
    monkeypatch.setattr(
        sys.modules["nsys_diagnose.archive.batch"], "connect", lambda address: SimpleNamespace(close=lambda: None)
    )
    monkeypatch.setattr(pools, "run_on_cluster", on_a_larger_machine)
    monkeypatch.setattr(pools.Supervisor, "run", run)
    batch(sample("healthy"), output=tmp_path, scheduler="mock", memory_gb=memory_gb)
    assert limits == [limit_bytes]


def test_a_name_is_no_formula_in_the_csv(archive, tmp_path):
    batch_here(archive / "healthy" / "=1+1 <b>.sqlite", output=tmp_path)
    with (tmp_path / "profiles.csv").open(newline="", encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=1+1 <b>.sqlite"]


def test_a_rerun_does_only_what_changed(archive, tmp_path):
    source = shutil.copytree(archive / "healthy", tmp_path / "in")

    def analysed(**options):
        return batch_here(source, output=source / "out", **options).analysed

    assert (analysed(), analysed()) == (2, 0)
    os.utime(source / "run.sqlite", ns=(1, 1))
    assert analysed() == 1
    next((source / "out" / "reports").glob("run-*.html")).unlink()
    assert (analysed(), analysed(window="full")) == (1, 2)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_stopped_and_resumed_gives_the_clean_catalogue(archive, clean, tmp_path, command, how):
    # It holds still after two profiles, so that it cannot finish first. Its other worker goes on meanwhile.
    script = (
        "import signal, sys; from nsys_diagnose import batch\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "hold = lambda stage: stage.startswith('2 of') and (print(stage, flush=True), sys.stdin.read())\n"
        "batch(sys.argv[1], output=sys.argv[2], gpu_hour_price=4, jobs=2, progress=hold)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, archive, tmp_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as process:
        assert process.stdout.readline().startswith(b"2 of 7")
        workers = psutil.Process(process.pid).children()
        process.send_signal(how)
    wait_for(lambda: not [own for own in workers if own.is_running() and own.status() != psutil.STATUS_ZOMBIE])

    assert len(catalogue(tmp_path)["profiles"]) == 2
    assert command("batch", archive, "-o", tmp_path, "--gpu-hour-price", "4", "-q", "-j", "1").returncode == 1
    assert catalogue(tmp_path) == catalogue(clean[1])


@pytest.mark.parametrize(
    ("trouble", "limits", "words"),
    [
        ("time.sleep(600)", {"timeout_s": 1}, "took over 1 s"),
        ("os.kill(os.getpid(), 9)", {}, "was killed"),
        ("(hoard := b'x' * 900_000_000, time.sleep(600))", {"memory_gb": 0.7}, "needs over 700 MB"),
    ],
)
def test_a_hanging_killed_or_huge_item_fails_alone_and_is_tried_again(
    archive, tmp_path, monkeypatch, trouble, limits, words
):
    script = (
        "import os, time; from nsys_diagnose.archive import worker; real = worker.run_task\n"
        f"worker.run_task = lambda task: {trouble} if task['paths'][0].endswith('run.sqlite') else real(task)\n"
        "worker.main()"
    )
    if limits:  # the sound profile is done beforehand, so that it need not keep within them
        batch_here(archive / "healthy", output=tmp_path)
        next(tmp_path.glob("reports/run-*.html")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(pools, "WORKER_COMMAND", (sys.executable, "-c", script))
        failures = batch(archive / "healthy", output=tmp_path, **limits).failures
    assert list(failures) == ["run.sqlite"]
    assert words in failures["run.sqlite"]
    again = batch_here(archive / "healthy", output=tmp_path)
    assert (again.analysed, again.failures) == (1, {})


def test_running_tasks_stay_within_the_memory_budget(monkeypatch):
    running, peaks, lock = [], [], threading.Lock()

    def run(self, payload, timeout_s, memory_bytes):
        with lock:
            running.append(payload["size"])
            peaks.append((sum(running), len(running)))
        time.sleep(0.05)
        running.remove(payload["size"])
        return {}

    monkeypatch.setattr(pools.Supervisor, "run", run)
    tasks = [pools.Task(str(number), {"size": size}, size) for number, size in enumerate([60, 60, 30, 10, 150, 40])]
    assert len(list(pools.run_locally(tasks, pools.Limits(4, 100, 10)))) == 6
    assert all(total <= 100 or count == 1 for total, count in peaks)


def test_a_dask_cluster_that_loses_a_worker_gives_the_clean_catalogue(archive, clean, tmp_path):
    loopback = {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, scheduler_kwargs=scheduler, dashboard=False, **loopback
    ) as cluster:
        victim = cluster.workers[0].pid

        def kill_one(stage):
            if stage.startswith("2 of"):
                os.kill(victim, signal.SIGKILL)

        batch(archive, output=tmp_path, gpu_hour_price=4, scheduler=cluster.scheduler_address, progress=kill_one)
        wait_for(lambda: cluster.workers[0].pid != victim)
    assert catalogue(tmp_path) == catalogue(clean[1])


def test_an_in_process_address_is_refused(archive, tmp_path):
    with pytest.raises(OptionError, match="tcp://HOST:PORT"):
        batch(archive, output=tmp_path, scheduler="inproc://x")


def test_other_people_s_files_and_newer_catalogues_are_left_alone(archive, clean, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(OutputError, match="would be lost"):
        batch(archive, output=tmp_path)
    with closing(sqlite3.connect(shutil.copy(clean[1] / "catalogue.sqlite", tmp_path))) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(OutputError, match="upgrade"):
        batch(archive, output=tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"


def test_a_profile_that_cannot_be_recorded_whole_keeps_its_earlier_rows(tmp_path):
    with open_catalogue(tmp_path / "catalogue.sqlite") as catalogue:
        catalogue.record({"key": "a", "name": "earlier"}, {"compute": 5}, [["gemm", 1, 5]])
        with pytest.raises(sqlite3.IntegrityError):
            catalogue.record({"key": "a", "name": "later"}, {"compute": 9}, [["twice", 1, 4], ["twice", 1, 5]])
    with open_catalogue(tmp_path / "catalogue.sqlite") as catalogue:
        assert [row["name"] for row in catalogue.profiles()] == ["earlier"]
        assert catalogue.cause_totals() == {"compute": 5}
        assert [row["name"] for row in catalogue.top_kernels(5)] == ["gemm"]
