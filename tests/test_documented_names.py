"""The names that the user docs show exist. `test_docs.py` does the same for the commands' options and the findings."""

import dataclasses
import inspect
import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest

import nsys_diagnose
from conftest import COUNTERS, ROOT, diagnosed, sample
from nsys_diagnose import DiagnoseError, Gate, InputError, Job, OptionError, OutputError, batch, compare, diagnose
from running import without_worker_processes

API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
SCHEMA = json.loads((ROOT / "docs" / "result.schema.json").read_text(encoding="utf-8"))
# What the tables of fields quote that is the value of a field, and not its name.
VALUES = {
    "what_if",
    "gpu_bound",
    "inconclusive",
    "no_gpu_activity",
    "nsys",
    "pytorch",
    "found",
    "clear",
    "not_checkable",
}
VALUES |= {"replay", "estimate", "ceiling", "measured", "one_gpu", "saturated_loader", "h2d", "d2h"}
# Options that only a command has, and those whose keyword is spelt otherwise.
NO_KEYWORD = {"output", "json", "markdown", "perfetto", "config", "quiet", "version", "help"}
KEYWORDS = {
    "job": "job_name",
    "label": "labels",
    "gpu-price": "gpu_prices",
    "device": "devices",
    "data-pattern": "data_patterns",
    "collective-pattern": "collective_patterns",
    "max-step": "max_step_ns",
}


def table_rows(section):
    text = API.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| `")]


def quoted_names(cell):
    return [name.replace("[]", "") for name in re.findall(r"`([a-z][\w.\[\]]*)(?:\(\))?`", cell)]


def field_paths(node, path=""):
    if "$ref" in node:
        node = SCHEMA["$defs"][node["$ref"].rpartition("/")[2]]
    for inner in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from field_paths(inner, path)
    for name, child in node.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from field_paths(child, f"{path}.{name}")


def test_the_example_runs(tmp_path):
    (tmp_path / "profiles").mkdir()
    for name, source in {"report": "data-stall", "after": "healthy", "profiles/run": "healthy"}.items():
        shutil.copy(sample(source), tmp_path / f"{name}.sqlite")
    for name, source in {"main": "healthy", "branch": "data-stall"}.items():
        (tmp_path / f"{name}.json").write_text(diagnosed(source).to_json(), encoding="utf-8")
    shutil.copy(COUNTERS, tmp_path / "prof.csv")
    code = "import polars as pl\n" + "\n".join(re.findall(r"```python\n(.*?)```", API, re.S))
    printed = []
    with chdir(tmp_path), without_worker_processes():
        exec(code.replace("/data/profiles", "profiles"), {"print": lambda first, *_: printed.append(first)})
    assert (printed[0], *printed[2:]) == ("data_stall", True, False, {})


def test_the_fields_exist_where_the_docs_put_them():
    paths, absent = set(field_paths(SCHEMA)), []
    for fields, meaning in table_rows("The result"):
        owners = quoted_names(fields)
        absent += [name for name in owners if not any(path.endswith(f".{name}") for path in paths)]
        below = {path.rpartition(".")[2] for path in paths if any(f".{owner}" in path for owner in owners)}
        absent += [f"{owners[0]}.{name}" for name in quoted_names(meaning) if name not in below | VALUES]
    assert absent == []


def test_the_frames_have_their_columns(stalled):
    rows = table_rows("Frames")
    assert {quoted_names(method)[0] for method, _, _ in rows} == {name for name in dir(stalled) if "_frame" in name}
    for method, _, columns in rows:
        own = [] if "fields of" in columns else quoted_names(columns)
        assert set(own) <= set(getattr(stalled, quoted_names(method)[0])().columns)


def test_the_causes_are_those_of_the_method(stalled):
    text = (ROOT / "docs" / "method.md").read_text(encoding="utf-8").split("## The ledger")[1].split("\n## ")[0]
    assert set(stalled.devices[0].ledger_ns) <= set(quoted_names(text))


@pytest.mark.parametrize(("function", "verb"), [(diagnose, []), (compare, ["compare"]), (batch, ["batch"])])
def test_each_option_of_a_command_is_a_keyword_of_its_function(command, function, verb):
    options = set(re.findall(r"^  (?:-\w, )?--([\w-]+)", command(*verb, "--help").stdout, re.M)) - NO_KEYWORD
    keywords = set(inspect.signature(function).parameters)
    if function is diagnose:
        keywords |= {field.name for kind in (Job, Gate) for field in dataclasses.fields(kind)}
    assert options
    assert {KEYWORDS.get(option, option.replace("-", "_")) for option in options} - keywords == set()


def test_the_errors_have_one_base():
    assert all(issubclass(error, DiagnoseError) for error in (InputError, OptionError, OutputError))


def test_no_submodule_hides_a_public_name():
    """Importing a submodule binds its name in the package, where it would replace a function of the same name."""
    script = (
        "import importlib, inspect, pkgutil, nsys_diagnose as package\n"
        "for module in pkgutil.walk_packages(package.__path__, 'nsys_diagnose.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(*(name for name in package.__all__ if not inspect.ismodule(getattr(package, name))))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == nsys_diagnose.__all__, done.stderr
