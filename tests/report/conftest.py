import pytest

from tests.support import program

# Chromium would otherwise call home, which has nothing to do with the page.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


# Not for the session: while Playwright runs, no other test could start an event loop.
@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield chromium
        chromium.close()
