"""Pages of unlike programs and outcomes, in a browser."""

from dataclasses import replace

import pytest

from browser import serious_violations
from conftest import COUNTERS, diagnosed, sample
from nsys_diagnose import Job, compare, diagnose
from running import batch_here
from sample_traces.simulator.workload import MS, Workload

LAPTOP = {"width": 1366, "height": 650}


def bottom_px(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] + box["height"]


@pytest.mark.parametrize("name", ["data-stall", "server", "late-rank", "halo-exchange"])
def test_the_first_screen_fits_a_laptop(show, name):
    with show(diagnose(sample(name), job=Job(gpu_hour_price=2)).to_html(), folded=True, viewport=LAPTOP) as page:
        assert max(bottom_px(page, part) for part in ("h1", "#answer", ".cards")) <= LAPTOP["height"]
        assert (page.locator("#serving").count(), page.locator("#ranks").count()) == (
            name == "server",
            name in ("late-rank", "halo-exchange"),
        )


def test_a_server_s_steps_are_charted_by_kind(show):
    result = diagnosed("server")
    with show(result.to_html()) as page:
        assert page.locator("#batch-chart .scatterlayer .point").count() == len(result.serving.by_batch)
        assert serious_violations(page, within="#serving") == []


def test_64_ranks_have_one_bar_on_the_first_screen_and_the_late_one_is_named(show, simulated):
    result = simulated(Workload(ranks=64, layers=1, steps=8, straggler=41, straggler_load_ns=20 * MS))
    with show(result.to_html(), viewport=LAPTOP) as page:
        assert "41" in page.inner_text("h1")
        assert page.locator("#ledger .bar").count() == 1
        assert bottom_px(page, ".cards") <= LAPTOP["height"]
        assert page.evaluate("document.documentElement.scrollWidth") <= LAPTOP["width"]


@pytest.mark.parametrize(("after", "outcome"), [("data-stall", "slower"), ("healthy", "unchanged")])
def test_a_comparison_with_no_gain_claims_none(show, after, outcome):
    comparison = compare(diagnosed("healthy"), diagnosed(after))
    with show(comparison.to_html()) as page:
        assert (comparison.outcome, comparison.summary in page.inner_text("h1")) == (outcome, True)
        assert "prediction held" not in page.inner_text("body")
        assert serious_violations(page) == []


def test_a_redacted_archive_leads_to_each_report_and_back_and_names_nothing(browser, tmp_path):
    batch_here(sample("data-stall"), sample("healthy"), output=tmp_path, redact=True)
    with browser.opened(tmp_path / "index.html") as page:
        assert "simulated" not in page.content()
        page.locator("#profiles tbody a").first.click()
        page.wait_for_selector("body[data-ready] #verdict")
        assert page.locator("#kernels td summary").first.text_content().startswith("kernel ")
        page.locator("a[href$='index.html']").first.click()
        page.wait_for_selector("#profiles")


def test_the_rows_under_a_range_add_up_to_it(show):
    compute = diagnosed("data-stall").compute
    with show(diagnosed("data-stall").to_html()) as page:
        rows = page.locator("#range-tree tbody tr").evaluate_all(
            "(rows) => rows.map((row) => [Number(row.dataset.depth), parseFloat(row.cells[3]?.textContent) || 0])"
        )
    assert len(rows) > len(compute.tree)
    for place, (depth, share) in enumerate(rows):
        end = next((later for later in range(place + 1, len(rows)) if rows[later][0] <= depth), len(rows))
        below = [own for own_depth, own in rows[place + 1 : end] if own_depth == depth + 1]
        assert not (share and below) or sum(below) == pytest.approx(share, abs=0.5 * (len(below) + 1))


def test_a_click_on_a_large_point_picks_it_and_not_a_small_one_within_it(show):
    result = diagnosed("data-stall", COUNTERS)
    large, *others = (own for own in result.operators if own.flops_per_byte)
    small = replace(large, name="small", total_ns=1, flops_per_byte=large.flops_per_byte * 1.02)
    with show(replace(result, operators=(large, small, *others)).to_html()) as page:
        page.locator("#operator-chart").scroll_into_view_if_needed()
        page.locator("#operator-chart .scatterlayer .point").first.click(force=True)
        assert page.inner_text("#operator-choice [open] summary") == f"1. {large.name}"


def test_operators_that_are_not_drawn_are_counted(show, stalled):
    first, *others = (own for own in stalled.operators if own.flops_per_byte and own.share > 0.01)
    with show(replace(stalled, operators=(replace(first, flops_per_byte=None), *others)).to_html()) as page:
        assert page.inner_text("#not-drawn").startswith(f"Not drawn: 1 operator, with {first.share:.0%}")


@pytest.mark.parametrize("chart", ["steps-chart", "roofline-chart"])
def test_printing_keeps_a_chart_s_zoom_and_the_whole_can_be_had_again(show, chart):
    shown = f"document.getElementById('{chart}')._fullLayout.xaxis.range"
    with show(diagnosed("data-stall", COUNTERS).to_html()) as page:
        whole = page.evaluate(shown)
        page.evaluate(f"Plotly.relayout('{chart}', {{'xaxis.range': [1, 2]}}).then(() => null)")
        for event in ("beforeprint", "afterprint"):
            assert page.evaluate(f"dispatchEvent(new Event('{event}')), {shown}") == [1, 2]
        page.locator(f"#{chart}").hover()
        page.locator(f"#{chart} [data-title='Reset axes']").click()
        assert page.evaluate(shown) == pytest.approx(whole)
