"""A watched PyTorch loop in real JupyterLab, and the page that `amptutor watch` writes of it."""

import pytest
from playwright.sync_api import expect

from tests.tutorials.rebuild import find_notebooks
from tests.tutorials.running import code_of

pytestmark = pytest.mark.slow

# The loop is held at step 100 until the test has seen the dashboard.
HELD = """
import pathlib, time
from amptutor.cli.watch import _write

def hold(event):
    time.sleep(2 * (event.step == 98))  # So that a frame is due.
    while event.step == 100 and not pathlib.Path("go_on").exists():
        time.sleep(0.05)
"""


def test_the_dashboard_is_live_and_the_cell_can_run_again(lab):
    _, _, setup, loop, watching, *_ = (cell.source for cell in code_of(*find_notebooks("14")))
    watching = watching.replace("    train(", "    run.register_step_hook(hold)\n    train(")
    writing = "_write(run, pathlib.Path.cwd(), 'train.py', None)"
    notebook = lab.open(f"{setup}\n{loop}\n{HELD}", watching, writing)
    notebook.start_all()
    board = notebook.output(1).locator(".amp-dashboard")
    expect(board).to_have_attribute("data-steps", "100", timeout=240_000)
    expect(board).to_contain_text("attention")
    expect(notebook.output(1)).to_contain_text("Headroom is down")
    lab.screenshot("watching-live", notebook.output(1))
    (lab.folder / "go_on").touch()
    notebook.finish()

    steps = notebook.evaluate("len(run)")
    notebook.run(1)
    expect(board).to_have_attribute("data-steps", str(steps))
    expect(notebook.output(1)).to_contain_text("Headroom is down")

    with lab.page.context.browser.new_page() as page:
        page.set_content((lab.folder / "report.html").read_text(encoding="utf-8"))
        expect(page.locator("p.alert")).to_have_count(2)
        assert page.locator("img").evaluate("(image) => image.naturalWidth") > 0
        lab.screenshot("watching-report", page.locator("body"))
