"""The results that users get: their fields, with a method for each view. No layer below imports a view."""

import os
from collections.abc import Iterator
from dataclasses import InitVar, dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.detail import Detail
from nsys_diagnose.model.errors import InputError, OptionError, refuse_if_forked
from nsys_diagnose.model.fixes import SYNTAX, parse_fix
from nsys_diagnose.model.result import DiagnosisFields, WhatIf
from nsys_diagnose.readers.saved_result import parse_comparison, parse_result
from nsys_diagnose.report import event_frames, frames, html, markdown, perfetto
from nsys_diagnose.report.files import check_outputs, write_outputs


def _field_values(result: Any) -> dict[str, Any]:
    return {spec.name: getattr(result, spec.name) for spec in fields(result)}


class _Json:
    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(self.to_json()))

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(_field_values(self)), indent=1).decode() + "\n"


@dataclass(frozen=True, kw_only=True, repr=False)
class Diagnosis(DiagnosisFields, _Json):
    _detail: InitVar[Detail | None] = None
    """The events behind the timeline and the frames. As an InitVar, `replace` keeps it and JSON leaves it out."""

    def __post_init__(self, _detail: Detail | None) -> None:
        vars(self)["_detail"] = _detail

    def __repr__(self) -> str:
        return f"<Diagnosis: {self.verdict.summary}>"

    @property
    def _events(self) -> Detail | None:
        if (events := vars(self).get("_detail")) is not None:
            refuse_if_forked()
        return events

    def _required_events(self) -> Detail:
        if self._events is None:
            raise InputError("a saved result does not hold single launches, gaps and steps; diagnose the trace itself")
        return self._events

    @staticmethod
    def from_json(text: str | bytes) -> "Diagnosis":
        """The inverse of `to_json`. Raises `InputError`."""
        return diagnosis_with_views(parse_result(text))

    def to_html(self) -> str:
        """The self-contained report."""
        return html.render_report(self, self._events)

    def to_markdown(self) -> str:
        """A summary to paste into a ticket."""
        return markdown.render_markdown("summary.md.j2", self)

    def _repr_html_(self) -> str:
        return html.render_cell(self)

    def _perfetto(self, path: Path) -> Iterator[bytes]:
        return perfetto.trace_events(self, self._required_events(), gzipped=path.suffix.lower() == ".gz")

    def write_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Every event as Trace Event JSON, gzipped if the name ends in .gz. Raises `OutputError`."""
        check_outputs([Path(path)], ())
        write_outputs({Path(path): self._perfetto(Path(path))})

    def launches_frame(self) -> pl.DataFrame:
        """One row for each kernel, graph, copy and memset of the whole run, with its launch, step and ranges."""
        return event_frames.launches_frame(self._required_events())

    def host_frame(self) -> pl.DataFrame:
        """One row for each CUDA, OS and MPI call and each range of the whole run, with its thread and step."""
        return event_frames.host_frame(self._required_events())

    def predict(self, *changes: str) -> WhatIf:
        """The answer to another `--what-if`, without reading the trace again. Raises `OptionError`."""
        if (follow_up := self._required_events().follow_up) is None:
            raise InputError("a pickled diagnosis does not hold its replay; diagnose the trace itself")
        if not changes:
            raise OptionError(f"give a change to predict; the changes are {SYNTAX}")
        return follow_up.what_if(tuple(map(parse_fix, changes)))

    def gaps_frame(self) -> pl.DataFrame:
        """One row for each idle interval of one cause in the window, with the thread and ranges behind it."""
        return event_frames.gaps_frame(self._required_events())

    def steps_frame(self) -> pl.DataFrame:
        """One row for each steady step, with its ledger."""
        return event_frames.steps_frame(self._required_events())

    def kernels_frame(self) -> pl.DataFrame:
        """One row for each kernel."""
        return frames.kernels_frame(self)

    def operators_frame(self) -> pl.DataFrame:
        """One row for each operator and shape."""
        return frames.operators_frame(self)

    def segments_frame(self) -> pl.DataFrame:
        """One row for each segment of each GPU's run, with its time by cause."""
        return frames.segments_frame(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(ComparisonFields, _Json):
    def __repr__(self) -> str:
        return f"<Comparison: {self.summary}>"

    @staticmethod
    def from_json(text: str | bytes) -> "Comparison":
        """The inverse of `to_json`. Raises `InputError`."""
        return comparison_with_views(parse_comparison(text))

    def to_html(self) -> str:
        """The self-contained report."""
        return html.render_comparison(self)

    def to_markdown(self) -> str:
        """A summary to paste into a ticket."""
        return markdown.render_markdown("comparison.md.j2", self)


def report_in_archive(diagnosis: Diagnosis) -> str:
    """The report, with a link to the index in the folder above its own."""
    return html.render_report(diagnosis, diagnosis._events, in_archive=True)


def diagnosis_with_views(result: DiagnosisFields, detail: Detail | None = None) -> Diagnosis:
    return Diagnosis(**_field_values(result), _detail=detail)


def comparison_with_views(result: ComparisonFields) -> Comparison:
    return Comparison(**_field_values(result))
