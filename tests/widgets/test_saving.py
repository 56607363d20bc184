"""`widget.save`, as far as it can be told without a browser. tests/site has the rest."""

import base64
import gzip
import re
from pathlib import Path

import pytest

import amptutor as flow
from amptutor import widgets
from amptutor.widgets.saving import explorer_views, replies


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    monkeypatch.setattr(explorer_views, "_MOST_VIEWS", 2)
    monkeypatch.setattr(replies, "_MOST_REPLIES", 1)


class Model(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = flow.nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x).tanh()


def trained(steps):
    model, x = Model(), flow.ones(2, 4)
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = flow.nn.TrainGraph(model, flow.nn.functional.mse_loss, sgd, amp=flow.bfloat16)
    dashboard = widgets.TrainingDashboard(graph, headroom=False)
    for _ in range(steps):
        graph(x, x)
    return graph, dashboard


def data_of(path):
    (packed,) = re.findall('data-saved="(.*?)"', path.read_text(encoding="utf-8"))
    return gzip.decompress(base64.b64decode(packed)).decode()


@pytest.mark.parametrize(
    "make",
    [
        widgets.FloatExplorer,
        widgets.ScheduleExplorer,
        lambda: widgets.ColoringExplorer(trained(1)[0]),
        lambda: trained(0)[1],
        lambda: trained(5)[1],
    ],
)
def test_saving_changes_nothing_and_tells_no_view(make, tmp_path, monkeypatch):
    widget, sent = make(), []
    widget.save(tmp_path / "first.html")  # A dashboard may have had a frame to catch up on.
    before = replies.state_of(widget)
    monkeypatch.setattr(widget.comm, "send", lambda *message, **named: sent.append(named))
    widget.save(tmp_path / "second.html")
    assert sent == [] and replies.state_of(widget) == before
    assert (tmp_path / "first.html").read_bytes() == (tmp_path / "second.html").read_bytes()


def test_a_dashboard_goes_on_after_saving_and_saves_after_closing(tmp_path):
    graph, dashboard = trained(3)
    dashboard.save(tmp_path / "run.html")
    graph(flow.ones(2, 4), flow.ones(2, 4))
    dashboard.close()
    dashboard.save(tmp_path / "run.html")
    assert len(dashboard._histories[0].curve()) == len(dashboard._saved().replay) == 4


def test_the_file_has_lines_of_source_and_no_folder(tmp_path):
    explorer = widgets.ColoringExplorer(trained(1)[0])
    explorer._act("search", query="tanh")
    explorer.save(tmp_path / "view.html")
    data = data_of(tmp_path / "view.html")
    assert "return self.fc(x).tanh()" in data and Path(__file__).name in data
    assert str(Path(__file__).parents[2]) not in data


def test_a_bad_path_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.html, but got '.*view\.png'"):
        widgets.ScheduleExplorer().save(tmp_path / "view.png")
    with pytest.raises(FileNotFoundError, match="Create it first"):
        widgets.ScheduleExplorer().save(tmp_path / "missing" / "view.html")
    assert list(tmp_path.iterdir()) == []
