"""_site/ on a loopback server, under a path prefix, and a browser's page to open it in."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.jupyterlab import _CHROMIUM_FLAGS, TIMEOUT_SECONDS, find_chromium
from tests.site.runs import ROOT

SITE = ROOT / "_site"
PREFIX = "/some/course/"


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.site)


class _Handler(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        inside = path.removeprefix(PREFIX) if path.startswith(PREFIX) else "outside-the-prefix"
        return super().translate_path(f"/{inside}")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="package")
def built():
    if not SITE.is_dir():
        pytest.skip("the site is not built: run `make test-site`")
    return SITE


@pytest.fixture(scope="package")
def site(built):
    """The address of the front page's folder."""
    handler = functools.partial(_Handler, directory=built)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{PREFIX}"
        server.shutdown()


@pytest.fixture(scope="package")
def browser():
    if find_chromium() is None:
        pytest.skip("browser tests need `chromium` on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=_CHROMIUM_FLAGS) as opened,
    ):
        yield opened


@pytest.fixture
def page(browser):
    """The test fails if a script throws, a file is missing, or another host is asked for one."""
    problems = []

    def check(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:")):
            problems.append(request.url)

    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.on("request", check)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        yield page
    assert problems == []
