"""Headless Chromium for the tests of pages."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def browser_page(*more_flags):
    """A page, and the list of its script errors and of its requests to anywhere but this machine."""
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        flags = ["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = driver.chromium.launch(executable_path=program, args=[*flags, *more_flags])
        page, problems = browser.new_page(viewport={"width": 900, "height": 600}), []
        local = ("file:", "data:", "blob:", "http://127.0.0.1:")
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith(local) or problems.append(request.url))
        try:
            yield page, problems
        finally:
            browser.close()
