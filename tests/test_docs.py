"""The manual keeps step with the code. `UPDATE_DOCS=1 pytest tests/test_docs.py` rewrites what is generated."""

import doctest
import os
import re
import shlex
import subprocess
from copy import copy
from itertools import pairwise

import click
import pytest
from markdown_it import MarkdownIt

from conftest import ROOT
from nsys_diagnose.cli.commands import COMMANDS, diagnose_command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def tokens_of(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def links_of(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = (text.content for opening, text in pairwise(tokens_of(page)) if opening.type == "heading_open")
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def same_as_generated(path, text):
    if os.environ.get("UPDATE_DOCS"):
        path.write_text(text, encoding="utf-8")
    assert path.read_text(encoding="utf-8") == text, f"{path.name} is out of date"


def test_the_command_reference_is_the_help_text():
    commands = {"nsys-diagnose": diagnose_command} | {f"nsys-diagnose {name}": own for name, own in COMMANDS.items()}
    text, listed = "# Commands\n\nGenerated from `--help`. An option is explained where it first appears.\n", set()
    for name, command in commands.items():
        context = click.Context(command, info_name=name, terminal_width=110, **command.context_settings)
        records = {own: own.get_help_record(context) for own in command.params if isinstance(own, click.Option)}
        assert all(option.help for option in records)
        repeated = [option for option, record in records.items() if record in listed]
        listed |= set(records.values())
        shorter = copy(command)
        shorter.params = [option for option in command.params if option not in repeated]
        text += f"\n## {name}\n\n```text\n{shorter.get_help(context)}\n```\n"
        text += f"\nIt also takes {', '.join(f'`{own.opts[-1]}`' for own in repeated)}.\n" * bool(repeated)
    same_as_generated(ROOT / "docs" / "commands.md", text)


def test_each_finding_has_one_section(stalled):
    sections = re.findall(r"^### `(.+?)`\n\n\w", text_of(ROOT / "docs" / "findings.md"), re.M)
    assert sorted(sections) == sorted(check.id for check in stalled.checks)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "sample_traces" / "README.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_to_one_heading_in_it(page):
    for link in links_of(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchors_of(target).count(anchor) == 1, link


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} - set(links_of(PAGES[0])) == set()


def test_the_walkthrough_s_commands_print_what_it_says(command, tmp_path):
    (tmp_path / "sample_traces").symlink_to(ROOT / "sample_traces")
    tokens = tokens_of(ROOT / "docs" / "walkthrough.md")
    session = "".join(token.content for token in tokens if token.info == "console")
    steps = re.findall(r"^\$ (.+)\n((?:(?!\$ ).*\n)*)", session, re.M)
    status, printed = 0, ""
    for line, quoted in steps:
        if line == "echo $?":
            output, status = f"{status}\n", 0
        else:
            assert status == 0, f"the page does not say that the command before {line!r} fails"
            program, *arguments = shlex.split(line)
            if program == "nsys-diagnose":
                done = command(*arguments)
            else:
                done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, encoding="utf-8")
            output, status = done.stdout or done.stderr, done.returncode
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(quoted, output, flags), f"$ {line}\n{output}"
        printed += output
    assert status == 0

    figure = re.compile(r"[\d.]*\d(?:\N{MULTIPLICATION SIGN}|%| ms| steps/s)")
    in_prose = set(figure.findall(" ".join(token.content for token in tokens if token.type == "inline")))
    assert in_prose
    assert in_prose <= set(figure.findall(printed))
