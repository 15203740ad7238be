"""The system's Chromium, which reaches nothing but loopback."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.environment import program

PATIENCE_MILLISECONDS = 120_000


@contextmanager
def browser_page():
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"),
            args=[
                "--disable-gpu",  # With none, Chromium would spend a core on imitating one.
                "--disable-quic",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ],
        )
        page = browser.new_page(viewport={"width": 1700, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        yield page
        browser.close()


def visit(page, url):
    """Go to a page of the UI as a link does, since starting the UI anew takes seconds of CPU."""
    if page.url == "about:blank":
        page.goto(url)
    else:
        page.evaluate("url => history.pushState({}, '', url)", url)
        page.evaluate("dispatchEvent(new PopStateEvent('popstate', {state: {}}))")


def look_away(page):
    """Leave the UI, which keeps the server and the browser busy, and remembers what it has seen."""
    page.goto("about:blank")
