import random
from dataclasses import replace
from string import ascii_lowercase

from conftest import sample

HOSTILE = ["</script><b>x", "=1+1", "a|b", '<a href="//x">y</a> &amp; %{x} `c`']


def hostile(trace):
    for step in range(0, 16_000, 4000):
        for name, start in zip(HOSTILE, range(step, step + 4000, 1000), strict=True):
            trace.range(name, start, start + 990)
            trace.kernel(start, start + 10, start + 400, name)
    return trace


def test_the_first_screen_has_verdict_ledger_and_fixes_and_the_charts_are_drawn(show, stalled):
    with show(stalled.to_html(), viewport={"width": 1280, "height": 720}) as page:
        for selector in ("h1", "#ledger .bar", ".cards"):
            box = page.locator(selector).bounding_box()
            assert box["y"] + box["height"] < 720
        assert page.locator("#timeline-canvas").is_visible()
        assert page.locator("#steps-chart .point").count() >= stalled.steps.count
        assert page.locator("[data-title*='Share']").count() == 0


def test_a_first_finding_with_no_estimate_is_not_called_worthless(stalled):
    findings = tuple(replace(finding, speedup=None, worth_fixing=False) for finding in stalled.findings)
    html = replace(stalled, findings=findings, plan=()).to_html()
    assert "cannot tell what fixing it would gain" in html
    assert "would gain 2%" not in html


def test_tables_sort_and_filter(show, stalled):
    with show(stalled.to_html()) as page:
        page.locator("#kernels").get_by_role("button", name="Launches").press("Enter")
        counts = [int(text) for text in page.locator("#kernels td:nth-child(4)").all_inner_texts()]
        assert counts == sorted((kernel.count for kernel in stalled.kernels), reverse=True)

        page.locator("#kernels input").fill("softmax")
        assert page.locator("#kernels tbody tr:visible").count() == 2


def test_it_reads_with_scripts_off(show, stalled):
    with show(stalled.to_html(), java_script_enabled=False) as page:
        text = page.locator("main").inner_text()
        for words in (stalled.verdict.summary, stalled.findings[0].title, "num_workers", "ampere_sgemm_128x64_nn"):
            assert words in text
        assert page.locator("button:visible, select:visible").count() == 0


def test_names_stay_text(show, trace):
    with show(hostile(trace).diagnose().to_html()) as page:
        for name in HOSTILE:
            assert name in page.locator("#kernels").inner_text()
            assert name in page.locator("#nvtx").inner_text()
            page.fill("#timeline-search", name)
            page.press("#timeline-search", "Enter")
            assert page.locator("#timeline-chosen b").all_inner_texts() == [name]
        assert page.locator("a[href*='//']").count() == 0


def test_a_trace_with_no_gpu_work_still_gets_a_report(show, trace):
    with show(trace.diagnose().to_html()) as page:
        assert "nsys profile --trace=cuda" in page.locator("#capture").inner_text()


def test_the_size_is_bounded_whatever_the_names(trace):
    """Even compressed, these names are over the limit."""
    draw = random.Random(0)
    for number in range(2500):
        start = 1000 * number
        trace.range("".join(draw.choices(ascii_lowercase, k=900)), start, start + 900)
        name = "".join(draw.choices(ascii_lowercase, k=1800)) + "<" * 1000 * (number < 100)
        trace.kernel(start, start + 10, start + 100, name, device=number % 2, stream=number % 48)
    assert len(trace.diagnose().to_html().encode()) < 4_000_000


def test_no_line_in_the_terminal_is_padded(command):
    lines = command(sample("data-stall"), "-o", "/dev/null").stdout.splitlines()
    assert len(lines) > 8
    assert lines == [line.rstrip() for line in lines]
