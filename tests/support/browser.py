"""Opening a generated page in Chromium."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def open_page(path):
    """Yield the loaded page at `path`, and the lists that record its request URLs and its console messages."""
    requests, console_messages = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        # Bypass the page's Content-Security-Policy, which would block requests before they are recorded.
        page = browser.new_page(bypass_csp=True, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(path.as_uri(), wait_until="networkidle")
        yield page, requests, console_messages
