"""How long a report takes to load in Chromium, and to redraw its timeline.

python -m benchmarks.timeline TRACE    (one with more events than a page holds, to measure at the cap)
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import click
from playwright.sync_api import sync_playwright

from nsys_diagnose import diagnose

LOADS, FRAMES = 3, 40
_TIMELINE = "document.getElementById('timeline-frame').timeline"
# Frames are counted as the browser shows them, while the view moves a little in each.
_FRAME_MS = f"""async (share) => {{
    const timeline = {_TIMELINE};
    const [first, last] = timeline.data.bounds;
    const middle = (timeline.data.views.step ?? timeline.data.views.run)[0];
    const length = share * (last - first);
    const frame = () => new Promise(requestAnimationFrame);
    await frame();
    const began = performance.now();
    for (let count = 0; count < {FRAMES}; count++) {{
        const from = middle - length * (0.5 + count / 1000);
        timeline.setView([from, from + length]);
        await frame();
    }}
    return (performance.now() - began) / {FRAMES};
}}"""


@click.command(help=__doc__)
@click.argument("trace", type=click.Path(exists=True, path_type=Path))
@click.option("--chromium", default=shutil.which("chromium"), help="The browser's path.")
def main(trace: Path, chromium: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder) / "report.html"
        report.write_text(diagnose(trace).to_html(), encoding="utf-8")
        browser, loads_s = playwright.chromium.launch(executable_path=chromium), []
        for _ in range(LOADS):
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            page.goto(report.as_uri(), wait_until="commit")
            drawn = page.wait_for_function(
                f"() => document.getElementById('timeline-frame') && {_TIMELINE} && performance.now()"
            )
            ready = page.wait_for_function("() => document.body.dataset.ready && performance.now()")
            loads_s.append((drawn.json_value() / 1000, ready.json_value() / 1000))
        count = page.evaluate(f"Object.values({_TIMELINE}.data.tables).reduce((sum, own) => sum + own.start.length, 0)")
        timeline_s, charts_s = map(statistics.median, zip(*loads_s, strict=True))
        click.echo(f"{count:,} events in {report.stat().st_size / 1e6:.2f} MB")
        click.echo(f"Timeline drawn after {timeline_s:.2f} s, and all charts after {charts_s:.2f} s")
        page.locator("#timeline-frame").scroll_into_view_if_needed()
        for share in (1, 0.1, 0.001, 0.00001):
            click.echo(
                f"{share:.3%} of the trace in view: {1000 / page.evaluate(_FRAME_MS, share):.0f} frames a second"
            )
        browser.close()


if __name__ == "__main__":
    main()
