"""The main pages in real Firefox. Playwright drives only its own build of it, so these use Mozilla's driver."""

import os
import shutil
import socket

import pytest
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from conftest import COUNTERS, diagnosed, sample
from nsys_diagnose import compare
from running import batch_here

HANG_S = 600


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    path = os.environ.get("FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
    assert path, "install Firefox, or set FIREFOX to its path"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder = tmp_path_factory.mktemp("firefox")
    places = {"workspace": str(folder), "gecko_log": str(folder / "log")}
    driver = Marionette(bin=path, port=port, headless=True, startup_timeout=HANG_S, socket_timeout=HANG_S, **places)
    driver.start_session()
    driver.set_window_rect(width=1366, height=900)
    yield driver
    driver.cleanup()


def first(firefox, selector):
    return firefox.find_element(By.CSS_SELECTOR, selector)


def count(firefox, selector):
    return len(firefox.find_elements(By.CSS_SELECTOR, selector))


def wait_for(firefox, selector):
    Wait(firefox, timeout=HANG_S).until(lambda _: count(firefox, selector))


def load(firefox, path, html=None):
    if html:
        path.write_text(html, encoding="utf-8")
    firefox.navigate(path.as_uri())
    wait_for(firefox, "body[data-ready]")


def test_a_report_draws_its_charts_and_its_timeline_finds_a_kernel(firefox, tmp_path):
    result = diagnosed("data-stall", COUNTERS)
    load(firefox, tmp_path / "report.html", result.to_html())
    first(firefox, "[data-unfold=true]").click()
    assert result.verdict.summary in first(firefox, "h1").text
    assert count(firefox, "#steps-chart .point") >= result.steps.count
    assert count(firefox, "#roofline-chart .scatterlayer .point") > 1
    assert firefox.execute_script("return document.documentElement.scrollWidth <= innerWidth")

    name = result.kernels[0].short_name
    first(firefox, "#timeline-search").send_keys(name + Keys.ENTER)
    assert first(firefox, "#timeline-chosen b").text == name
    first(firefox, "#timeline-copy").click()
    firefox.refresh()
    wait_for(firefox, "#timeline-chosen b")
    assert first(firefox, "#timeline-chosen b").text == name


def test_a_comparison_gives_its_outcome(firefox, tmp_path):
    comparison = compare(diagnosed("data-stall"), diagnosed("healthy"))
    load(firefox, tmp_path / "comparison.html", comparison.to_html())
    assert comparison.summary in first(firefox, "header").text


def test_the_index_restores_its_filter_with_its_rows(firefox, tmp_path):
    batch_here(sample("healthy").parent, output=tmp_path)
    load(firefox, tmp_path / "index.html")
    first(firefox, "#profiles .filter input").send_keys("healthy")
    first(firefox, "#profiles tbody tr:not([hidden]) a").click()
    wait_for(firefox, "#verdict")
    firefox.go_back()
    wait_for(firefox, "body[data-ready] #profiles")
    assert first(firefox, "#profiles .filter input").get_property("value") == "healthy"
    assert count(firefox, "#profiles tbody tr:not([hidden])") == 1
