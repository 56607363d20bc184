"""The `lab` fixture. Every test in this folder is marked `browser` and runs on the same worker."""

from pathlib import Path

import pytest

from tests.browser.jupyterlab import find_chromium, running_lab


@pytest.hookimpl(tryfirst=True)  # Before `-m` and xdist read the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.browser)
            item.add_marker(pytest.mark.xdist_group("browser"))


# Not for the whole session: while Playwright lives, no other test could call `asyncio.run`.
@pytest.fixture(scope="package")
def shared_lab(tmp_path_factory):
    if find_chromium() is None:
        pytest.skip("browser tests need `chromium` on PATH")
    with running_lab(tmp_path_factory.mktemp("jupyterlab")) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    assert shared_lab.tidy() == []
