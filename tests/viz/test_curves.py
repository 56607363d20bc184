import subprocess
import sys

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import amptutor as flow
from amptutor.viz.curves import plot_outlines
from amptutor.viz.figures import to_png
from amptutor.viz.series import outline
from tests.browser.jupyterlab import ROOT, private_environment
from tests.viz.runs import scripted_run
from tests.widgets.graphs import digits_graph

RECORD = """
import amptutor as flow
from tests.widgets.graphs import digits_graph
graph = digits_graph()
run = flow.record(graph)
for x, y in flow.data.digits()[0].batches(batch_size=32, steps=5):
    graph(x, y)
"""


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_plot_shows_the_recorded_numbers():
    graph = digits_graph()
    run = flow.record(graph)
    for x, y in flow.data.digits()[0].batches(batch_size=32, steps=80):
        graph(x, y)
    figure = run.plot()
    loss, scale, rate = figure.axes
    titles = [axes.get_title(loc="left") for axes in figure.axes]
    assert titles == ["Loss", "Loss scale", "Learning rate"]
    for axes, values in [(loss, run.loss), (scale, run.loss_scale), (rate, run.lr)]:
        np.testing.assert_array_equal(axes.lines[0].get_xydata().T, [run.step, values])
    assert scale.yaxis.get_transform().base == 2

    marks = {line.get_label(): line.get_xdata().tolist() for line in scale.lines[1:]}
    assert list(marks) == ["calibrating", "probing"]
    assert marks["calibrating"] + marks["probing"] == run.step[run.skipped].tolist()
    assert legend(figure) == [f"{len(steps)} skipped: {kind}" for kind, steps in marks.items()]


def test_an_empty_recording_says_what_to_do():
    figure = flow.record(digits_graph()).plot()
    assert "Record the graph first" in figure.axes[0].texts[0].get_text()
    assert to_png(figure).startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("loss", "axis"),
    [([1.0], "log"), ([1, 0, 3e38], "log"), ([0, 0], "linear"), ([1, -1], "linear")],
)
def test_awkward_losses_are_drawn_without_a_warning(loss, axis):
    run = scripted_run([0] * len(loss), scale=2.0**127, interval=50)
    run["loss"][:] = loss
    figure = plot_outlines([outline(run)], title="")
    to_png(figure)
    low, high = figure.axes[0].get_ylim()
    assert figure.axes[0].get_yscale() == axis
    assert low < max(loss) < high


def test_a_loss_that_is_not_finite_is_marked():
    run = scripted_run([0] * 4, scale=1.0, interval=50)
    run["loss"][2:] = np.inf, np.nan
    figure = plot_outlines([outline(run)], title="")
    assert figure.axes[0].lines[1].get_xdata().tolist() == [2, 3]
    assert legend(figure) == ["inf or NaN"]


def test_names_are_not_read_as_formulas():
    run = scripted_run([0, 0], scale=1.0, interval=50, name=r"_cost $\nonsense{$")
    figure = plot_outlines([outline(run)], title=r"$\nonsense{$")
    to_png(figure)
    assert legend(figure) == [r"_cost \$\nonsense{\$"]


def test_a_script_needs_no_pyplot_but_may_use_it():
    script = f"""{RECORD}
import sys
run.plot()
assert "matplotlib.pyplot" not in sys.modules and "IPython" not in sys.modules
import matplotlib.pyplot as plt
plt.switch_backend("agg")
assert run.plot() is plt.gcf()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_notebook_shows_the_plot_exactly_once(tmp_path):
    ways = [
        "run.plot()",
        "run.plot()\nprint('done')",
        "figure = run.plot()\nfigure.suptitle('Mine')\nfigure",
        "display(run.plot())",
    ]
    pyplot = "import matplotlib.pyplot as plt\nplt.close(plt.figure())"
    sources = [RECORD, *ways, pyplot, *ways, "pass"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
    NotebookClient(notebook).execute(env=private_environment(tmp_path))
    pictures = [
        sum("image/png" in output.get("data", {}) for output in cell.outputs)
        for cell in notebook.cells
    ]
    assert pictures == [0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 0]


def test_a_loss_that_is_never_finite_gets_words_for_an_axis():
    graph = digits_graph()
    run = flow.record(graph)
    graph(np.full((2, 64), np.nan), [0, 1])
    loss, scale, _ = run.plot().axes
    assert [text.get_text() for text in loss.texts] == ["inf or NaN at every step"]
    assert len(loss.get_yticks()) == 0 < len(scale.get_yticks())
