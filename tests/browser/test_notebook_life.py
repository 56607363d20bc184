"""What happens to widgets after the first Run All. One notebook serves all the tests."""

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

SETUP = """
import amptutor as flow
from amptutor.widgets import *
from tests.widgets.graphs import digits_graph
train, _ = flow.data.digits()
batch = train.x[:32], train.y[:32]
graph, others = digits_graph(), [digits_graph(amp=a, scaled=False) for a in (None, flow.bfloat16)]
run = flow.record(graph)
dashboard = TrainingDashboard(graph, *others)
"""
TRAIN = "await dashboard.train(train.batches(batch_size=32, steps=60), paused={})"
WIDGETS = {
    "TrainingDashboard": TRAIN.format(False),
    "FloatExplorer": "FloatExplorer()",
    "ScheduleExplorer": "ScheduleExplorer(lr=0.3)",
    "RangeExplorer": "RangeExplorer(graph, *batch)",
    "ColoringExplorer": "ColoringExplorer(graph, *batch)",
}
CELL = {name: index for index, name in enumerate(WIDGETS, start=1)}
DASHBOARD, SPARE = CELL["TrainingDashboard"], len(WIDGETS) + 1


@pytest.fixture(scope="module")
def notebook(shared_lab):
    notebook = shared_lab.open(SETUP, *WIDGETS.values(), "")
    notebook.run_all()
    yield notebook
    assert shared_lab.tidy() == []


def live(notebook, index):
    return notebook.output(index).locator(".amp").first


def picture(notebook, index):
    return notebook.output(index).locator('img[src^="data:image/png"]')


def press(board, *names):
    for name in names:
        board.get_by_role("button", name=name, exact=True).click()


def start_paused(notebook, index):
    notebook.set_source(index, TRAIN.format(True))
    notebook.start(index)
    expect(live(notebook, index)).to_have_attribute("data-state", "paused")
    return live(notebook, index)


def test_a_live_widget_hides_its_picture(notebook):
    for index in CELL.values():
        expect(live(notebook, index)).to_be_visible()
        expect(picture(notebook, index)).to_have_count(1)
        expect(picture(notebook, index)).to_be_hidden()
        assert "Run this cell" not in notebook.output(index).inner_text()


def test_the_dashboard_shows_each_modules_headroom(notebook):
    board = live(notebook, DASHBOARD)
    expect(board.locator('[data-field="headroom"] .amp-line')).to_have_count(4)
    expect(board.locator(".amp-modules b")).to_contain_text(
        ["float16, scaled: model.fc", "bfloat16: model.fc"]
    )


@pytest.mark.parametrize("name", WIDGETS)
def test_ctrl_s_saves_after_a_click_and_plain_keys_stay_in_the_widget(name, notebook, shared_lab):
    note = f"# Edited before a click in the {name}."
    notebook.set_source(SPARE, note)
    live(notebook, CELL[name]).locator("button, input, [tabindex]").locator(
        "visible=true"
    ).first.click()
    shared_lab.page.keyboard.type("dd")  # On a cell, that would delete it.
    shared_lab.page.keyboard.press("Control+s")
    notebook.wait_until_saved()
    saved = nbformat.read(notebook.path, as_version=4)
    assert [cell.source for cell in saved.cells] == [SETUP, *WIDGETS.values(), note]


def test_the_schedules_code_runs_as_copied_and_gives_the_curve(notebook):
    schedules = live(notebook, CELL["ScheduleExplorer"])
    schedules.get_by_role("group", name="Learning rates").press("Home")
    for _ in range(3):
        schedules.page.keyboard.press("Shift+ArrowRight")
    shown = float(schedules.locator(".amp-legend b").first.inner_text())
    code = schedules.locator("pre").inner_text()
    notebook.set_source(SPARE, f"del flow\n{code}\nfor _ in range(30): schedule.step()")
    notebook.run(SPARE)
    assert notebook.evaluate("schedule.get_last_lr()") == [pytest.approx(shown, rel=1e-3)]


def test_the_float_explorer_takes_the_lessons_spellings(notebook):
    floats = live(notebook, CELL["FloatExplorer"])
    for text, words in [
        ("65,504", "Exact."),
        ("1e-4 × 1e-4", "Underflow"),
        ("1e400", "Overflow"),
        ("2049.0001", "Rounded twice"),
    ]:
        floats.get_by_role("textbox").fill(text)
        expect(floats.locator('[data-format="float16"] .amp-sentence')).to_contain_text(words)
    floats.get_by_role("textbox").fill("1/0")
    expect(floats.locator('[data-format="float16"]')).to_have_css("opacity", "0.3")
    floats.get_by_role("textbox").fill("1")


def test_each_run_of_the_training_cell_shows_the_dashboard(notebook):
    for _ in range(2):
        press(start_paused(notebook, DASHBOARD), "Stop")
        notebook.finish()
        expect(notebook.output(DASHBOARD).locator(".amp-dashboard")).to_have_count(1)


def test_the_dashboard_and_the_recording_tell_one_story(notebook):
    board = start_paused(notebook, DASHBOARD)
    press(board, "Step", "Step", "Reset", "Step", "Inject overflow")
    expect(board).to_contain_text("Left alone, with no GradScaler to skip it: float32; bfloat16.")
    press(board, "Resume")
    notebook.finish()
    expect(board).to_have_attribute("data-steps", "120")
    assert notebook.evaluate("run.step.tolist()") == list(range(120))
    assert notebook.evaluate("run.step[run.injected].tolist()") == [61]
    legend = notebook.evaluate("[t.get_text() for t in run.plot().legends[0].get_texts()]")
    counts = board.locator(".amp-summary .amp-count").all_inner_texts()
    assert counts == [entry.replace(" skipped:", "") for entry in legend]
    assert min(notebook.evaluate("[train.accuracy(other.model) for other in others]")) > 0.5


def test_the_dashboards_last_columns_fit_a_narrow_window(notebook, shared_lab):
    board = live(notebook, DASHBOARD)
    shared_lab.screenshots("dashboard-overlaid", board)
    shared_lab.narrow()
    board.get_by_role("group").press("End")
    expect(board.locator(".amp-tooltip")).to_be_visible()
    shared_lab.screenshot("dashboard-narrow-pointed", board)
    outside = board.evaluate(
        """(board) => [...board.querySelectorAll("th, td")].filter((cell) =>
            cell.getBoundingClientRect().right > board.getBoundingClientRect().right
            || cell.scrollWidth > cell.clientWidth).map((cell) => cell.textContent)"""
    )
    assert outside == [] and board.bounding_box()["width"] < 560
    shared_lab.widen()


def test_a_reopened_notebook_shows_each_picture_and_says_what_to_do(notebook, shared_lab):
    def expect_pictures():
        for name, index in CELL.items():
            expect(picture(notebook, index)).to_be_visible()
            assert picture(notebook, index).evaluate("image => image.naturalWidth") > 300
            invitation = f"Run this cell, and those above it, to use the live {name}."
            expect(notebook.output(index)).to_have_text(invitation, use_inner_text=True)

    shared_lab.command("docmanager:save")
    notebook.wait_until_saved()
    notebook.restart_kernel()
    expect_pictures()
    shared_lab.reload()
    expect(notebook.root).to_contain_text("model not found")  # JupyterLab has given up, unseen.
    expect_pictures()
    shared_lab.screenshot("reopened")

    notebook.run(0)
    notebook.run(CELL["FloatExplorer"])
    expect(live(notebook, CELL["FloatExplorer"])).to_be_visible()
    expect(picture(notebook, CELL["FloatExplorer"])).to_be_hidden()
    expect(picture(notebook, DASHBOARD)).to_be_visible()


def test_a_paused_run_brings_back_a_dashboard_that_was_cleared(notebook):
    notebook.set_source(SPARE, "dashboard")
    notebook.run(SPARE)
    notebook.clear_outputs()
    press(start_paused(notebook, DASHBOARD), "Stop")
    notebook.finish()
