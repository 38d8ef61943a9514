"""Every view is fit to quote to a client: none of our own jargon, one gain a fix, and shares of something."""

import io
import json
import re
from dataclasses import replace
from html import unescape

import pytest
from rich.console import Console

from conftest import COUNTERS, diagnosed, sample
from nsys_diagnose import Job, compare, diagnose
from nsys_diagnose.report import comparison_words, finding_words, terminal
from running import batch_here
from sample_traces.simulator.scenarios import SAMPLES
from sample_traces.simulator.workload import MS, Workload

JARGON = re.compile(
    r"\b(?:rungs?|ladder|ledgers?|(?<!be )judged|gives up a lead|FLOP a (?:\w+ )?byte|validated in simulation)\b",
    re.IGNORECASE,
)


def readable(html):
    """The text, tooltips and labels for screen readers. Anchors and scripts are not read."""
    html = re.sub(r"<(script|style)\b.*?</\1>", "", html, flags=re.DOTALL)
    labels = re.findall(r'(?:title|aria-label)="([^"]*)"', html)
    return unescape(" ".join([re.sub(r"<[^>]*>", " ", html), *labels]))


def printed(write, result, width=400):
    console = Console(file=io.StringIO(), width=width)
    write(console, result)
    return console.file.getvalue()


def with_new_figures(diagnosis, **changes):
    """With these fields changed, and the figures that follow from them worked out again, as for a stored result."""
    document = replace(diagnosis, **changes).to_dict()
    del document["ledger_ns"]
    return diagnosis.from_json(json.dumps(document))


def views(diagnosis):
    return {
        "page": readable(diagnosis.to_html()),
        "notebook": readable(diagnosis._repr_html_()),
        "markdown": diagnosis.to_markdown(),
        "terminal": printed(terminal.print_summary, diagnosis),
    }


def jargon_in(texts):
    return [
        (view, " ".join(text[max(found.start() - 40, 0) : found.end() + 40].split()))
        for view, text in texts.items()
        for found in JARGON.finditer(text)
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_no_view_of_a_sample_has_jargon(name):
    assert jargon_in(views(diagnosed(name))) == []


def test_no_view_of_counters_ranks_or_phases_has_jargon(simulated, trace):
    job = Job(gpu_hour_price=2, parameters=1e8, tokens_per_step=1024, inference=True)
    results = {
        "joined": diagnose(sample("data-stall"), COUNTERS, job=job, what_if="data=2"),
        "counters": diagnose(COUNTERS),
        "ranks": simulated(Workload(ranks=5, layers=1, straggler=2, straggler_load_ns=20 * MS, validate_every=5)),
        "empty": trace.diagnose(),
    }
    assert [(name, *found) for name, result in results.items() for found in jargon_in(views(result))] == []


def test_no_comparison_or_index_has_jargon(tmp_path):
    comparison = compare(diagnosed("data-stall"), diagnosed("healthy"))
    batch_here(sample("data-stall"), output=tmp_path, gpu_hour_price=2)
    texts = {
        "page": readable(comparison.to_html()),
        "markdown": comparison.to_markdown(),
        "terminal": printed(terminal.print_comparison, comparison),
        "index": readable((tmp_path / "index.html").read_text()),
    }
    assert jargon_in(texts) == []


def test_no_chart_has_jargon(show):
    with show(diagnosed("data-stall", COUNTERS).to_html()) as page:
        labels = page.locator(".chart svg text").all_text_contents()
    assert "TFLOP/s" in labels
    assert jargon_in({"charts": " ".join(labels)}) == []


@pytest.mark.parametrize("position", [0, 1])
def test_a_finding_with_no_estimate_is_shown_beside_the_fixes(show, stalled, position):
    """It ranks first, or it explains the verdict from second place."""
    unpriced = replace(stalled.findings[0], speedup=None, worth_fixing=False)
    findings = [replace(stalled.findings[0], id="other", cause="host_code", title="Another fix")]
    findings.insert(position, unpriced)
    diagnosis = replace(stalled, findings=tuple(findings), plan=())

    for text in views(diagnosis).values():
        assert all(shown in text for shown in (unpriced.title, "Another fix", "cannot tell what fixing it would gain"))
    with show(diagnosis.to_html(), folded=True, viewport={"width": 1280, "height": 720}) as page:
        link = page.locator(".cards a").nth(position)
        assert link.inner_text() == f"{position + 1}. {unpriced.title}"
        assert link.bounding_box()["y"] < 700


@pytest.mark.parametrize(
    ("alone", "added", "labels"),
    [
        ((1.01, 1.01), (1.012, 1.5), [("1.52", "together with fix 2"), ("1.52", "together with fix 1")]),
        ((2.0, 1.05), (2.0, 1.4), [("2.0", "(range"), ("1.40", "after fix 1")]),
    ],
)
def test_a_fix_has_one_labelled_gain(stalled, alone, added, labels):
    first = stalled.findings[0]
    findings = [replace(first, id=f"fix-{n}", speedup=replace(first.speedup, expected=alone[n])) for n in (0, 1)]
    plan = [replace(stalled.plan[0], finding=f"fix-{n}", added=added[n]) for n in (0, 1)]
    diagnosis = with_new_figures(stalled, findings=tuple(findings), plan=tuple(plan))

    for finding, (figure, kind) in zip(diagnosis.findings, labels, strict=True):
        gain, label = finding_words.headline_gain(diagnosis, finding)
        assert gain == f"{figure}\N{MULTIPLICATION SIGN}"
        assert label.startswith("predicted speed-up")
        assert kind in label
        assert "\N{MULTIPLICATION SIGN}" not in re.sub(r"\(range.*\)", "", label)


def test_a_card_is_no_surer_than_the_plan(stalled):
    first = stalled.findings[0]
    findings = [replace(first, id=f"fix-{n}", speedup=replace(first.speedup, expected=1.1)) for n in (0, 1)]
    ceiling = replace(first.speedup, expected=8.0, low=1.0, high=8.0, method="ceiling")
    plan = (
        replace(stalled.plan[0], finding="fix-0", added=1.1),
        replace(stalled.plan[0], finding="fix-1", added=5.0, speedup=ceiling),
    )
    diagnosis = with_new_figures(stalled, findings=tuple(findings), plan=plan)

    expected = "roughly 5.0\N{MULTIPLICATION SIGN} predicted speed-up after fix 1 (too uncertain for a range)"
    assert finding_words.labelled_gain(diagnosis, diagnosis.findings[1]) == expected


def test_a_list_of_shares_names_its_whole(stalled):
    fact = next(fact for fact in stalled.findings[0].facts if len(fact.shares) == 1)
    assert re.search(r"% of this wait(;|$)", fact.value)
    assert f": {fact.value}\n" in stalled.to_markdown()


def test_the_terminal_gives_a_fix_in_whole_sentences(stalled):
    finding = stalled.findings[0]
    text = " ".join(printed(terminal.print_summary, stalled, width=60).split())
    assert f"1. {finding.title} ({finding_words.cost(stalled, finding)})" in text
    assert f"{finding_words.labelled_gain(stalled, finding)}, if {finding.assumption}." in text


def test_a_comparison_says_what_its_times_and_colours_are():
    comparison = compare(diagnosed("data-stall"), diagnosed("healthy"))
    html = comparison.to_html()

    assert f"The times below are {comparison_words.basis(comparison)}." in comparison.to_markdown()
    assert "step" in comparison_words.basis(comparison)
    legend = readable(re.search(r'<ul class="legend">.*?</ul>', html, re.DOTALL)[0])
    assert all(cause in legend for cause in ("Compute", "Data stall"))


def test_the_utilisation_table_opens_with_the_share_that_computes(trace):
    """Ten kernels of 60 us, one each millisecond: they span the capture, and the GPU waits nearly all of it."""
    for start in range(0, 10_000, 1000):
        trace.kernel(start, start + 10, start + 70)
    measures = trace.diagnose(window="full").utilisation.rungs

    assert (measures[0].name, measures[0].value) == ("Computing", pytest.approx(600 / 9060, abs=1e-5))
    assert measures[-1].id == "in_use"


def test_no_column_is_a_share_of_nothing(stalled):
    assert "Share" not in re.findall(r"<th[^>]*>([^<]*)</th>", stalled.to_html())
    assert "| Share |" not in stalled.to_markdown()
    assert finding_words.cost(stalled, stalled.findings[0]).endswith("% of the window")


def test_the_markdown_has_what_a_ticket_needs(simulated):
    diagnosis = simulated(Workload(ranks=2, straggler=1, straggler_load_ns=20 * MS))
    markdown = diagnosis.to_markdown()

    assert all(finding.title in markdown for finding in diagnosis.findings)
    assert f"`{diagnosis.communication[0].name}`" in markdown
    for heading in ("| Compute per step", "| Computing |", "| Transfers in", "(straggler) |", "| Top kernels"):
        assert heading in markdown


@pytest.mark.parametrize("inputs", [[sample("data-stall"), COUNTERS], [COUNTERS], [sample("launch-bound-decode")]])
def test_every_row_of_a_markdown_table_has_as_many_cells_as_its_rule(inputs):
    tables = [
        table.splitlines() for table in re.findall(r"(?:^\|.*\n)+", diagnose(*inputs).to_markdown(), re.MULTILINE)
    ]
    assert tables
    for rows in tables:
        assert re.fullmatch(r"(\|:?-+:?)+\|", rows[1])
        assert {len(re.findall(r"(?<!\\)\|", row)) for row in rows} == {rows[1].count("|")}
