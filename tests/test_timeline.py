"""The page's timeline, used in Chromium as a reader would."""

import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from builders import add_table, ns
from nsys_diagnose import diagnose
from nsys_diagnose.report.timeline import packing
from sample_traces.simulator.recording import PID, global_tid

TIMELINE = "document.getElementById('timeline-frame').timeline"
LABELS_PX = 150


def view_ns(page):
    return page.evaluate(f"{TIMELINE}.view.map((time) => time + {TIMELINE}.data.originS * 1e9)")


def go(page, start_ns, end_ns):
    page.evaluate("(hash) => (location.hash = hash)", f"timeline={start_ns / 1e9:.9f}s:{end_ns / 1e9:.9f}s")
    page.wait_for_function(f"() => Math.abs({TIMELINE}.view[1] + {TIMELINE}.data.originS * 1e9 - {end_ns}) < 2")


def lane_px(page, label, number=0):
    """The top and the height of the first row of the lane, on the canvas."""
    strip = f"{TIMELINE}.layout.strips.filter((strip) => strip.label === '{label}')[{number}]"
    return page.evaluate(f"[{TIMELINE}.topOf({strip}), {strip}.height]")


def point(page, label, time_ns, number=0):
    page.locator("#timeline-frame").scroll_into_view_if_needed()
    box, (low_ns, high_ns) = page.locator("#timeline-canvas").bounding_box(), view_ns(page)
    top, height = lane_px(page, label, number)
    share = (time_ns - low_ns) / (high_ns - low_ns)
    return box["x"] + LABELS_PX + share * (box["width"] - LABELS_PX), box["y"] + top + height / 2


def read(page, element):
    terms, values = (page.locator(f"{element} {tag}").all_text_contents() for tag in ("dt", "dd"))
    return {"title": page.locator(f"{element} b").text_content(), **dict(zip(terms, values, strict=True))}


def hover(page, label, time_ns, number=0):
    page.mouse.move(*point(page, label, time_ns, number))
    page.wait_for_selector("#timeline-tip", state="visible")
    return read(page, "#timeline-tip")


def times_ns(text):
    length, unit, start = re.search(r"([\d.]+) (ns|µs|ms|s), from ([\d.]+) s", text).groups()
    return float(start) * 1e9, float(length) * {"ns": 1, "µs": 1e3, "ms": 1e6, "s": 1e9}[unit]


def filled_share(page, label):
    """Of the lane's pixels, those in a solid colour."""
    top, height = lane_px(page, label)
    return page.evaluate(
        f"""() => {{
            {TIMELINE}.draw();
            const canvas = {TIMELINE}.canvas;
            const lane = [{LABELS_PX}, {top + 1}, canvas.width - {LABELS_PX}, {height - 1}];
            const {{ data }} = canvas.getContext("2d").getImageData(...lane);
            return data.filter((value, place) => place % 4 === 3 && value === 255).length / (data.length / 4);
        }}"""
    )


def loop(trace, steps, kernels):
    """In each step of 100 us a kernel, every kernel runs for 28 us."""
    for step in range(steps):
        began = step * kernels * 100
        trace.range(f"step {step}", began, began + kernels * 100 - 1)
        for number in range(kernels):
            start = began + number * 100
            trace.kernel(start + 1, start + 10, start + 38, f"layer_{number % 50}")
    return trace


@pytest.mark.parametrize("step", [6, 11])
def test_a_kernel_of_any_step_and_its_launch_read_as_the_trace_has_them(show, corpus, step):
    [path] = corpus.inputs("torch-lm-small-train-62k-kernels-a100")
    diagnosis = diagnose(path)
    start_ns, duration_ns = diagnosis.steps_frame().filter(step=step).select("start_ns", "duration_ns").row(0)
    offset_ns = diagnosis.devices[0].clock_offset_ns
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        began_ns, ended_ns, name, grid_x, call_began_ns, call_ended_ns, call, tid = database.execute(
            """SELECT k.start, k.end, s.value, gridX, r.start, r.end, c.value, r.globalTid & 0xFFFFFF
            FROM CUPTI_ACTIVITY_KIND_KERNEL k JOIN CUPTI_ACTIVITY_KIND_RUNTIME r USING (correlationId)
            JOIN StringIds s ON s.id = shortName JOIN StringIds c ON c.id = r.nameId
            WHERE k.start > ? AND k.end - k.start > 8000 ORDER BY k.start LIMIT 1""",
            (start_ns + duration_ns // 7,),
        ).fetchone()
    began_ns, ended_ns = began_ns - offset_ns, ended_ns - offset_ns

    with show(diagnosis.to_html()) as page:
        page.fill("#timeline-step", str(step))
        page.press("#timeline-step", "Enter")
        assert view_ns(page) == pytest.approx([start_ns - duration_ns / 20, start_ns + duration_ns * 1.05], abs=200)
        page.mouse.move(*point(page, "Stream 7", began_ns))
        for _ in range(8):
            page.keyboard.down("Control")
            page.mouse.wheel(0, -250)
            page.keyboard.up("Control")
        page.wait_for_function(f"() => {TIMELINE}.view[1] - {TIMELINE}.view[0] < {duration_ns / 200}")
        go(page, call_began_ns - 20_000, ended_ns + 20_000)

        kernel = hover(page, "Stream 7", (began_ns + ended_ns) / 2)
        assert name in kernel["title"]
        assert times_ns(kernel["Time"]) == pytest.approx((began_ns, ended_ns - began_ns), abs=150)
        assert kernel["Size"].startswith(f"grid {grid_x} ")
        assert kernel["On"] == f"gpu0, stream 7, in Step {step}"
        assert kernel["Launch"].startswith(call.partition("_v")[0])
        assert times_ns(kernel["Launch"]) == pytest.approx((call_began_ns, call_ended_ns - call_began_ns), abs=150)
        assert kernel["Thread"] == f"python, tid {tid}"
        assert kernel["In"].startswith("forward")

        launch = hover(page, "CUDA calls", (call_began_ns + call_ended_ns) / 2)
        assert launch["Launched"] == f"{kernel['title']}: {kernel['Time']}"


def test_a_wide_kernel_answers_anywhere_and_a_gap_gives_its_cause(show, trace):
    name_id = trace.out.intern("trainer")
    trace.range("forward", 0, 20)
    trace.kernel(0, 10, 5010, "wide")
    trace.range("data loading", 5000, 9000)
    trace.kernel(9000, 9005, 9100, "late")
    path = trace.write()
    add_table(path, "ThreadNames", "nameId globalTid", [(name_id, global_tid(PID, PID))])

    with show(diagnose(path, window="full").to_html()) as page:
        for time_us in (40, 1234, 4990):
            seen = hover(page, "Stream 7", ns(time_us))
            assert (seen["title"], seen["Time"], seen["In"]) == ("wide", "5 ms, from 1.000010000 s", "forward")
        assert seen["Thread"] == f"trainer, tid {PID}"
        gap = hover(page, "GPU time by cause", ns(7000))
        assert (gap["title"], gap["Next to run"], gap["In"]) == ("Data stall", "late", "data loading")
        assert "names data loading" in gap["Evidence"]


@pytest.mark.parametrize("room", [10**6, 4_000])
def test_a_stream_that_idles_72_percent_of_the_time_is_drawn_28_percent_full(show, trace, monkeypatch, room):
    monkeypatch.setattr(packing, "MAX_EVENTS", room)
    with show(loop(trace, 200, 50).diagnose().to_html()) as page:
        assert filled_share(page, "Stream 7") == pytest.approx(0.28, abs=0.03)
        assert page.locator("#timeline-thinned").count() == (room < 10**6)


def test_a_long_run_keeps_whole_steps_and_all_evidence_and_marks_the_rest(show, trace, monkeypatch):
    monkeypatch.setattr(packing, "MAX_EVENTS", 12_000)
    diagnosis = loop(trace, 200, 50).diagnose(window="auto")
    steps = diagnosis.steps_frame()
    with show(diagnosis.to_html()) as page:
        detailed = (
            np.array(page.evaluate(f"{TIMELINE}.data.detailed")) + page.evaluate(f"{TIMELINE}.data.originS") * 1e9
        )

        def is_whole(start_ns, duration_ns):
            return ((detailed[:, 0] <= start_ns) & (start_ns + duration_ns <= detailed[:, 1])).any()

        whole = [step for step, *span in steps.select("step", "start_ns", "duration_ns").rows() if is_whole(*span)]
        assert 30 < len(whole) < 70
        assert np.diff([0, *whole, 200]).max() < 30  # from all over the run
        instances = [instance for finding in diagnosis.findings for instance in finding.instances]
        assert instances
        assert all(is_whole(instance.start_ns, instance.duration_ns) for instance in instances)

        start_ns, duration_ns = steps.filter(step=whole[10]).select("start_ns", "duration_ns").row(0)
        go(page, start_ns, start_ns + duration_ns)
        assert hover(page, "Stream 7", start_ns + 4_914_000)["title"] == "layer_49"

        lacking = next(step for step in steps["step"][1:] if not {step - 1, step, step + 1} & set(whole))
        page.fill("#timeline-step", str(lacking))
        page.press("#timeline-step", "Enter")
        assert "density" in page.inner_text("#timeline-status")
        assert hover(page, "Stream 7", sum(view_ns(page)) / 2)["title"].startswith("Density only")


def test_an_instance_leads_to_its_gap_the_address_keeps_the_view_and_back_returns(show, stalled):
    instance = stalled.findings[0].instances[1]
    with show(stalled.to_html()) as page:
        page.locator("#data-stall a[data-span]").nth(1).click()
        low_ns, high_ns = view_ns(page)
        assert low_ns == pytest.approx(instance.start_ns - instance.duration_ns / 2, abs=2)
        assert high_ns - low_ns == pytest.approx(2 * instance.duration_ns, abs=2)
        assert read(page, "#timeline-chosen")["title"] == "Data stall"

        page.reload()
        page.wait_for_selector("body[data-ready]")
        assert view_ns(page) == pytest.approx([low_ns, high_ns], abs=2)
        page.go_back()
        assert "#" not in page.url


def test_a_step_s_bar_a_slow_step_and_a_segment_lead_to_the_timeline(show, stalled):
    steps = {step: (start_ns, start_ns + length_ns) for step, start_ns, length_ns, *_ in stalled.steps_frame().rows()}

    def shows(span):
        margin_ns = (span[1] - span[0]) / 20
        return view_ns(page) == pytest.approx([span[0] - margin_ns, span[1] + margin_ns], abs=2)

    with show(stalled.to_html()) as page:
        page.locator("#steps a[data-step]").first.click()
        assert shows(steps[stalled.steps.slow[0].first])

        page.locator("#steps-chart .trace").first.locator(".point").nth(4).click(force=True)
        page.wait_for_function("() => document.activeElement.id === 'timeline-frame'")
        assert shows(steps[stalled.steps.series[4].first])

        page.locator("#segments tr", has_text="Warm-up").locator("a").click()
        warm_up = next(segment for segment in stalled.segments if segment.kind == "warmup")
        assert view_ns(page)[0] <= warm_up.start_ns < warm_up.end_ns <= view_ns(page)[1] < 2 * warm_up.end_ns


def test_keys_and_drags_move_the_view_and_never_leave_the_trace(show, trace):
    with show(loop(trace, 10, 10).diagnose().to_html()) as page:
        go(page, ns(4000), ns(6000))
        page.press("#timeline-frame", "w")
        assert view_ns(page) == pytest.approx([ns(4500), ns(5500)], abs=2)
        page.press("#timeline-frame", "d")
        assert view_ns(page) == pytest.approx([ns(4750), ns(5750)], abs=2)

        page.mouse.move(*point(page, "Stream 7", ns(5500)))
        page.mouse.down()
        page.mouse.move(*point(page, "Stream 7", ns(5000)))
        page.mouse.up()
        assert view_ns(page) == pytest.approx([ns(5250), ns(6250)], abs=3000)

        for _ in range(30):
            page.press("#timeline-frame", "a")
        assert view_ns(page)[0] == ns(0)
        assert filled_share(page, "Stream 7") > 0.2


def test_the_keyboard_alone_finds_a_kernel_its_neighbour_and_its_launch(show, trace):
    with show(loop(trace, 10, 10).diagnose().to_html()) as page:
        page.fill("#timeline-search", " LAYER_3 ")
        page.press("#timeline-search", "Enter")
        page.press("#timeline-search", "Enter")
        assert page.inner_text("#timeline-status") == "2 of 10 matches."
        assert read(page, "#timeline-chosen")["Time"] == "28 µs, from 1.001310000 s"

        page.press("#timeline-frame", "ArrowRight")
        assert read(page, "#timeline-chosen")["title"] == "layer_4"
        page.press("#timeline-frame", "l")
        assert read(page, "#timeline-chosen")["Time"] == "5 µs, from 1.001401000 s"
        page.press("#timeline-frame", "ArrowDown")
        assert read(page, "#timeline-chosen")["title"] == "step 1"

        page.fill("#timeline-search", "nothing")
        page.press("#timeline-search", "Enter")
        assert page.inner_text("#timeline-status") == "No name has “nothing”."


def test_several_gpus_share_one_axis_with_the_critical_path(show, trace):
    for start in range(0, 5000, 1000):
        trace.kernel(start, start + 10, start + 900, "first", pid=PID)
        trace.kernel(start, start + 10, start + 400, "second", pid=PID + 1, device=1)
    with show(trace.diagnose().to_html()) as page:
        assert [hover(page, "Stream 7", ns(2200), gpu)["title"] for gpu in (0, 1)] == ["first", "second"]
        assert hover(page, "Critical path", ns(4500))["title"] == "Critical path: compute, on gpu0"


def test_a_link_keeps_the_search_and_the_chosen_event_until_the_view_moves_on(show, trace):
    with show(loop(trace, 10, 8).diagnose(window="auto").to_html(), viewport={"width": 1366, "height": 650}) as page:
        page.fill("#timeline-search", "layer_3")
        page.press("#timeline-search", "Enter")
        chosen = read(page, "#timeline-chosen")
        page.click("#timeline-copy")
        page.reload()
        page.wait_for_selector("body[data-ready]")
        assert (page.input_value("#timeline-search"), read(page, "#timeline-chosen")) == ("layer_3", chosen)
        assert page.locator("#timeline-chosen").bounding_box()["y"] < 650

        for _ in range(2):  # the same step twice in a row
            page.click("[data-action=run]")
            page.fill("#timeline-step", "6")
            page.press("#timeline-step", "Enter")
            assert page.locator("#timeline-chosen").is_hidden()
        page.click("[data-match='1']")
        assert page.inner_text("#timeline-status") == "7 of 10 matches."


def test_a_search_matches_full_names_and_warm_up_steps_have_numbers(show, stalled):
    with show(stalled.to_html()) as page:
        page.fill("#timeline-search", "at::native")
        page.press("#timeline-search", "Enter")
        assert "at::native" not in read(page, "#timeline-chosen")["title"]
        page.fill("#timeline-step", "0")
        page.press("#timeline-step", "Enter")
        assert view_ns(page)[0] < stalled.steps.series[0].start_ns
        assert page.inner_text("#timeline-status") == ""
