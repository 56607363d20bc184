"""The dashboard as a learner meets it: each control, in real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

SETUP = """
import asyncio, itertools, pathlib, time
import amptutor as flow
from amptutor.widgets import TrainingDashboard
from tests.widgets.graphs import digits_graph
train, test = flow.data.digits()
graph = digits_graph()
run = flow.record(graph)
"""
SHOW = "dashboard = TrainingDashboard(graph)\ndashboard"


def dashboard_in(notebook, cell):
    board = notebook.output(cell).locator(".amp-dashboard")
    board.wait_for()
    return board


def expect_steps(board, count):
    expect(board).to_have_attribute("data-steps", str(count))


def expect_at_least_100_steps(board):
    expect(board).to_have_attribute("data-steps", re.compile(r"\d{3,}"))


def cells(row):
    return row.locator("th, td").all_inner_texts()


def marks(board, kind):
    path = board.locator(f'[data-field="loss_scale"] [data-kind="{kind}"]')
    return path.get_attribute("d").count("M")


def test_curves_grow_during_a_plain_loop_and_complete_after_it(lab):
    loop = """
for x, y in train.batches(batch_size=32, steps=100_000):
    graph(x, y)
    if pathlib.Path("seen").exists():
        break
    time.sleep(0.002)
# However soon the page saw it, the gradient norm then spans a decade.
for x, y in train.batches(batch_size=32, steps=307):
    graph(x, y)
"""
    notebook = lab.open(SETUP, SHOW, loop)
    notebook.start_all()
    board = dashboard_in(notebook, 1)
    expect_at_least_100_steps(board)
    line = board.locator('[data-field="loss"] .amp-line')
    expect(line).not_to_have_attribute("d", line.get_attribute("d"))
    expect(board.get_by_role("button")).to_have_count(0)
    (lab.folder / "seen").touch()
    notebook.finish()

    expect_steps(board, notebook.evaluate("len(run)"))
    expect(board).to_contain_text("Training on cpu")
    skips = marks(board, "calibrating") + marks(board, "probing")
    assert skips == notebook.evaluate("int(run.skipped.sum())")
    for chart in board.locator('.amp-chart:not([data-field="headroom"], [hidden])').all():
        box = chart.locator(".amp-line").bounding_box()
        assert box["width"] > 350 and box["height"] > 40
    saved, _ = notebook.content().cells[1].outputs
    assert len(saved.data["image/png"]) > 20_000
    lab.screenshots("dashboard", board)


def test_each_button(lab):
    training = "await dashboard.train(train.batches(batch_size=32, steps=10**7), paused=True)"
    notebook = lab.open(SETUP, SHOW, training, "print('the next cell')")
    notebook.start_all()
    board = dashboard_in(notebook, 1)
    latest = board.locator(".amp-summary tr").last

    def button(name):
        return board.get_by_role("button", name=name, exact=True)

    expect(board).to_have_attribute("data-state", "paused")
    expect(button("Pause")).to_be_disabled()
    button("Step").click()
    expect_steps(board, 1)
    first_step = cells(latest)

    button("Resume").click()
    expect_at_least_100_steps(board)
    expect(button("Resume")).to_be_disabled()
    button("Pause").click()
    expect(board).to_have_attribute("data-state", "paused")
    paused_at = int(board.get_attribute("data-steps"))

    button("Inject overflow").click()
    expect(board).to_contain_text("The next step will get an inf")
    button("Step").focus()
    lab.page.keyboard.press("Enter")
    expect_steps(board, paused_at + 1)
    expect(latest).to_contain_text("1 injected")
    assert marks(board, "injected") == 1
    lab.screenshots("dashboard-buttons", board)

    button("Reset").click()
    expect_steps(board, 0)
    button("Step").focus()
    lab.page.keyboard.press("Space")
    expect_steps(board, 1)
    assert cells(latest) == first_step

    expect(notebook.output(3)).to_have_text("")
    button("Stop").click()
    notebook.finish()
    expect(notebook.output(3)).to_contain_text("the next cell")
    expect(board).to_have_attribute("data-state", "stopped")
    expect(board.get_by_role("button")).to_have_count(0)
    assert notebook.evaluate("run.step.tolist()") == [0]


def test_train_shows_the_dashboard_and_an_interrupt_ends_it(lab):
    training = "await TrainingDashboard(graph).train(train.batches(batch_size=32, steps=10**7))"
    notebook = lab.open(SETUP, training)
    notebook.start_all()
    board = dashboard_in(notebook, 1)
    expect_at_least_100_steps(board)
    lab.command("notebook:interrupt-kernel")
    (error,) = notebook.finish(allow_errors=True)
    assert error.traceback == ["Training was interrupted. The steps so far are kept."]
    expect(board).to_have_attribute("data-state", "interrupted")


def test_several_graphs_with_hover_and_keyboard_values(lab):
    name = "<img src=x onerror=alert(1)> & co"
    compare = """
others = [digits_graph(amp=amp, scaled=False) for amp in (None, flow.float16, flow.bfloat16)]
dashboard = TrainingDashboard(graph, *others)
await dashboard.train(train.batches(batch_size=32, steps=400))
"""
    notebook = lab.open(SETUP, compare, f"TrainingDashboard(graph, names=[{name!r}])")
    notebook.run_all()
    board = dashboard_in(notebook, 1)
    expect(board).to_have_attribute("data-state", "finished")
    names = ["float16, scaled", "float32", "float16, unscaled", "bfloat16"]
    expect(board.locator('.amp-summary th[scope="row"]')).to_have_text(names)
    lines = board.locator('[data-field="loss"] .amp-line')
    assert len(set(lines.evaluate_all("all => all.map(l => getComputedStyle(l).stroke)"))) == 4
    expect(dashboard_in(notebook, 2).locator('th[scope="row"]')).to_have_text(name)
    lab.screenshots("dashboard-four-graphs", board)

    tooltip = board.locator(".amp-tooltip")
    row = tooltip.locator("tr").nth(1)
    board.locator('[data-field="loss"] > svg').hover()
    expect(tooltip).to_be_visible()
    _, step, _, loss, *_ = cells(row)
    assert 150 < int(step) < 220
    assert float(loss) == pytest.approx(notebook.evaluate(f"float(run.loss[{step}])"), rel=1e-2)
    lab.screenshot("dashboard-hover", board)
    lab.page.mouse.move(0, 0)
    expect(tooltip).to_be_hidden()

    board.get_by_role("group").focus()
    lab.page.keyboard.press("Home")
    lab.page.keyboard.press("ArrowRight")
    _, step, updates, _, scale, _, _, fate = cells(row)
    assert (step, updates, scale, fate) == ("1", "0", "2²¹", "skipped: calibrating")
    lab.page.keyboard.press("End")
    assert cells(row)[1] == "399"


@pytest.mark.slow
def test_100_000_steps_lose_no_skip(lab):
    long_run = """
model = flow.models.MLP([2, 2])
sgd = flow.optim.SGD(model.parameters(), lr=0.01)
scaler = flow.amp.GradScaler(init_scale=2.0**20, growth_interval=500)
loss = flow.nn.functional.cross_entropy
graph = flow.nn.TrainGraph(model, loss, sgd, scaler=scaler, amp=flow.float16)
run = flow.record(graph)
pixels = flow.data.Dataset(x=train.x[:, 20:22], y=train.y % 2)
await TrainingDashboard(graph).train(pixels.batches(batch_size=8, steps=100_000))
"""
    notebook = lab.open(SETUP, long_run)
    notebook.run_all()
    board = dashboard_in(notebook, 1)
    expect_steps(board, 100_000)
    skips = notebook.evaluate("int(run.skipped.sum())")
    assert marks(board, "calibrating") + marks(board, "probing") == skips > 100
    assert board.locator('[data-field="loss"] .amp-noise').get_attribute("d").count("L") < 5000
    lab.screenshots("dashboard-long", board)
