"""Real Chromium, for the tests that open pages. They never skip: a missing browser is a failure."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
HANG_MS = 600_000  # a busy machine can outlast Playwright's own 30 s


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, timeout=HANG_MS)
        yield browser
        browser.close()


@contextmanager
def opened(browser, html, folder, folded=False, **options):
    """The page, loaded from a file, with its sections and findings open unless they are to stay `folded`.

    Leaving checks that it logged no error and requested nothing.
    """
    path = folder / "page.html"
    path.write_text(html, encoding="utf-8")
    context = browser.new_context(offline=True, **options)
    context.set_default_timeout(HANG_MS)
    page, faults = context.new_page(), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda request: request.url.split("#")[0] != path.as_uri() and faults.append(request.url))
    page.goto(path.as_uri())
    if options.get("java_script_enabled", True):
        page.wait_for_selector("body[data-ready]")
    if not folded:
        page.evaluate("document.querySelectorAll('.fold, .finding > details').forEach((fold) => (fold.open = true))")
    yield page
    context.close()
    assert faults == []
