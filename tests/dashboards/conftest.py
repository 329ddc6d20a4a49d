import shutil
from urllib.parse import urlsplit

import pytest


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed; on Debian: apt-get install chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as started:
        # Names resolve to nothing, so the browser's own background requests go nowhere either.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield started.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser):
    yield from offline_page(browser)


@pytest.fixture(scope="module")
def shared_page(browser):
    yield from offline_page(browser)


def offline_page(browser):
    """A page that reaches only files and loopback. `errors` and `blocked` list what went wrong on it."""
    page = browser.new_page(viewport={"width": 1900, "height": 2400})  # MLflow draws only the rows in view
    page.set_default_timeout(90_000)
    page.errors, page.blocked = [], []

    def route(route):
        url = urlsplit(route.request.url)
        # Asked about its assistant, MLflow's server would look for model servers on this machine.
        if url.scheme == "file" or (url.hostname == "127.0.0.1" and "/assistant/" not in url.path):
            route.continue_()
        else:
            page.blocked.append(route.request.url)
            route.abort()

    page.route("**/*", route)
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    yield page
    page.close()
