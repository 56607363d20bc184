"""The cells that lessons share, in a narrow window of real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.tutorials.rebuild import find_notebooks
from tests.tutorials.running import code_of

pytestmark = pytest.mark.slow

LINES_ON_SCREEN = """(pre) => {
    const range = document.createRange();
    range.selectNodeContents(pre);
    return new Set([...range.getClientRects()].filter((r) => r.width).map((r) => r.top)).size;
}"""


def test_the_table_of_launches_does_not_wrap_and_the_source_unfolds(lab):
    _, setup, *cells, source = code_of(*find_notebooks("10"))
    (launches,) = [cell for cell in cells if cell.source.endswith("\ntiny_view")]
    notebook = lab.open(setup.source, launches.source, source.source)
    lab.narrow()
    notebook.run_all()

    table = notebook.output(1).locator("pre")
    expect(table).to_contain_text("∂ linear")
    assert table.evaluate(LINES_ON_SCREEN) == len(table.inner_text().strip().splitlines())

    listing = notebook.output(2).locator("details")
    expect(listing.locator("pre")).to_be_hidden()
    listing.locator("summary").click()
    expect(listing.get_by_text("plan_kernel").first).to_be_visible()
    table.scroll_into_view_if_needed()
    lab.screenshot("launches")


def test_an_installation_that_fails_gives_its_reason_and_no_traceback(lab):
    notebook = lab.open(
        "import sys\n"
        "from amptutor.lessons import extras\n"
        "extras._installer = lambda: [sys.executable, '-c', 'raise SystemExit(\"No network\")']",
        "extras.install_missing('an_extra')",
        "print('Run All went on')",
    )
    notebook.start_all()
    notebook.finish(allow_errors=True)
    expect(notebook.output(1)).to_contain_text("This notebook needs an_extra")
    expect(notebook.output(1)).not_to_contain_text("Traceback")
    expect(notebook.output(2)).to_be_empty()
