"""Summaries to paste into a ticket: CommonMark with tables, as GitHub, GitLab and Jira's editor take it."""

import re
from functools import cache

import jinja2

from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.report.environment import new_environment
from nsys_diagnose.report.page import WORDING

_MARKUP = re.compile(r"([\\`*_\[\]<>|~&$!{}]|^[#+=-])")
# Trackers turn these into mentions, issue links, addresses and emoji even when escaped; only code is left alone.
_LINKABLE = re.compile(r"([^\s\u201c]*(?:@|://|www\.|[#!]\d|:\w+:)[^\s\u201d]*)")


class _Markdown(str):
    """Text that is Markdown already."""


def _code(text: str) -> _Markdown:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text else ""
    return _Markdown(f"{fence}{padding}{text}{padding}{fence}")


def _block(text: str) -> _Markdown:
    """A fenced block for our own commands, which hold no backticks."""
    return _Markdown(f"```\n{text}\n```")


def _cell_code(text: str) -> _Markdown:
    return _Markdown(_code(text).replace("|", "\\|"))


def _escaped(value: object) -> str:
    if isinstance(value, _Markdown):
        return value
    parts = _LINKABLE.split(" ".join(str(value).splitlines()))
    return "".join(_code(part) if number % 2 else _MARKUP.sub(r"\\\1", part) for number, part in enumerate(parts))


@cache
def _environment() -> jinja2.Environment:
    """Every value is escaped on its way out, unless a filter has made it Markdown."""
    filters = {"code": _code, "block": _block, "cell_code": _cell_code, "with_code": _Markdown}
    environment = new_environment(filters, finalize=_escaped)
    environment.globals |= WORDING
    return environment


def render_markdown(template: str, result: DiagnosisFields | ComparisonFields) -> str:
    return re.sub(r"\n{3,}", "\n\n", _environment().get_template(template).render(d=result)).strip() + "\n"
