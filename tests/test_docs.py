"""The manual keeps step with the code. `UPDATE_DOCS=1 pytest tests/test_docs.py` rewrites what is generated."""

import os
import re

import click
import pytest

from conftest import ROOT
from nsys_diagnose.cli.commands import COMMANDS
from nsys_diagnose.cli.diagnose import diagnose_command
from nsys_diagnose.findings.kernel_rules import slower_than_profiled
from nsys_diagnose.findings.kernel_rules.registry import KERNEL_RULES
from nsys_diagnose.findings.rules.registry import RULES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def same_as_generated(path, text):
    if os.environ.get("UPDATE_DOCS"):
        path.write_text(text, encoding="utf-8")
    assert path.read_text(encoding="utf-8") == text, f"{path.name} is out of date"


def test_the_command_reference_is_the_help_text():
    commands = {"nsys-diagnose": diagnose_command} | {f"nsys-diagnose {name}": own for name, own in COMMANDS.items()}
    text = "# Commands\n\nGenerated from `--help`.\n"
    for name, command in commands.items():
        context = click.Context(command, info_name=name, terminal_width=110, **command.context_settings)
        text += f"\n## {name}\n\n```text\n{command.get_help(context)}\n```\n"
        assert all(option.help for option in command.params if isinstance(option, click.Option))
    same_as_generated(ROOT / "docs" / "commands.md", text)


def test_the_list_of_findings_is_the_registry():
    first_cells = re.findall(
        r"^\| (`[^|]+) \|", (ROOT / "docs" / "findings.md").read_text().split("## Warnings")[0], re.M
    )
    ids = [rule.id for rule in (*RULES, *KERNEL_RULES)]
    assert sorted(re.findall(r"`(.+?)`", " ".join(first_cells))) == sorted([*ids, slower_than_profiled.ID])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_every_page(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8")
