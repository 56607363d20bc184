"""The files of `widget.save`, opened from the disk."""

import json
import random
import re

import anywidget
import pytest
import traitlets
from playwright.sync_api import expect

import amptutor as flow
from amptutor.widgets import BlockExplorer, ColoringExplorer, RangeExplorer, TrainingDashboard
from amptutor.widgets.base import StaticPicture, script
from amptutor.widgets.saving import explorer_views
from amptutor.widgets.saving.explorer_views import without_paths
from amptutor.widgets.static_files import read

ODD_NAME = """</script><img src=x onerror=alert(1)>"'&"""
QUERIES = ["", " ", "relu", "nn.LayerNorm", "fp16 gray", "cast", "nothing", "constructor", "mm"]
ANSWERS = f"""async ([text, messages]) => {{
  {read("saved_model.js", "saved_coloring.js")}
  const saved = await unpack(text);
  const model = new SavedModel(saved, respond(saved.responder_data), () => {{}});
  return messages.map((message) => (model.ask("send", message), JSON.stringify(model.values)));
}}"""


class Forward(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.config.enable_amp(True, dtype=flow.float16)

    def build(self, x):
        return self.model(x)


def block(last):
    return flow.nn.Sequential(flow.nn.Linear(4, 4), last)


def training(model):
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    return flow.nn.TrainGraph(model, flow.nn.functional.mse_loss, sgd, amp=flow.bfloat16)


def opened(page, widget, tmp_path):
    widget.save(tmp_path / "view.html")
    page.goto((tmp_path / "view.html").as_uri())
    page.locator(".amp-saved-note").wait_for()


def clicks(explorer):
    """All that the front end could send now, by action."""
    film, panels = json.loads(explorer._film_text), explorer._panels
    cards = [card["key"] for card in film["cards"]]
    return {
        "select": [{"key": key} for key in [*cards, None]],
        "move": [{"by": 1}, {"by": -1}],
        "reveal": [{"name": name} for name in (panels["details"] or {}).get("path", [])],
        "set_preset": [{"name": name} for name in ["", *panels["presets"]]],
        "reset": [{}],
        "show": [{"whole_step": True}, {"whole_step": False}] * panels["canTrain"],
        "search": [{"query": query} for query in QUERIES],
        "next_match": [{"by": 1}, {"by": -1}],
        "unfold": [{}, *({"key": key} for key in cards)],
        "fold": [{}, *({"key": f["key"]} for f in film["frames"] if f["kind"] == "module")],
        "unfold_all": [{}],
        "fold_all": [{}],
    }


@pytest.mark.parametrize("trains", [False, True])
def test_a_saved_explorer_answers_as_the_live_one(page, tmp_path, trains):
    model = flow.nn.Sequential(block(flow.nn.ReLU()), block(flow.nn.LayerNorm(4)))
    x = flow.ones(2, 4)
    live = (
        ColoringExplorer(training(model), x, x) if trains else ColoringExplorer(Forward(model), x)
    )
    live.save(tmp_path / "view.html")
    (data,) = re.findall('data-saved="(.*?)"', (tmp_path / "view.html").read_text())

    # A whole step has more foldings than are saved, so there only the first six actions are exact.
    chance, messages, expected = random.Random(0), [], []
    for _ in range(100 if trains else 250):
        actions = [pair for pair in [*clicks(live).items()][: 6 if trains else None] if pair[1]]
        action, choices = chance.choice(actions)
        messages.append({"action": action} | chance.choice(choices))
        live._act(**messages[-1])
        expected.append([json.dumps(without_paths(live._panels)), live._film_text, live._step])

    answers = map(json.loads, page.evaluate(ANSWERS, [data, messages]))
    for message, (panels, film, step), answer in zip(messages, expected, answers, strict=True):
        assert answer["_panels"] == json.loads(panels), message
        assert (json.loads(answer["_film_text"]), answer["_step"]) == (json.loads(film), step)


def test_a_folding_that_was_not_saved_goes_to_one_that_was(page, tmp_path, monkeypatch):
    monkeypatch.setattr(explorer_views, "_MOST_VIEWS", 0)
    model = flow.nn.Sequential(block(flow.nn.ReLU()), block(flow.nn.Tanh()))
    opened(page, ColoringExplorer(Forward(model), flow.ones(2, 4)), tmp_path)
    page.get_by_role("button", name="Fold all", exact=True).click()
    page.locator("[data-unfold]").click()
    expect(page.locator('.amp-node[data-kind="op"]')).to_have_count(4)


@pytest.mark.parametrize("kind", [ColoringExplorer, RangeExplorer, TrainingDashboard])
def test_names_stay_text(page, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(explorer_views, "_MOST_VIEWS", 0)
    model = flow.nn.Sequential()
    model.add_module(ODD_NAME, block(flow.nn.ReLU()))
    graph, x = training(model), flow.ones(2, 4)
    opened(
        page,
        kind(graph, names=[ODD_NAME]) if kind is TrainingDashboard else kind(graph, x, x),
        tmp_path,
    )
    expect(page.locator("main")).to_contain_text(ODD_NAME)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


class Counter(StaticPicture, anywidget.AnyWidget):
    """A widget that does nothing about being saved."""

    _esm = script("dom.js", "controls.js") + (
        """const ownExport = { render({ model, el }) {
          const own = slider("own", { min: 0, max: 9 }, (value) => store(model, "_own", value));
          const asks = slider("asks", { min: 0, max: 9 }, (value) => store(model, "_asks", value));
          const limit = html("output", {}, `${model.get("_limit")}`);
          el.append(card("", own.element, asks.element, limit));
          follow(model, ["_own"], () => own.show(model.get("_own")));
          follow(model, ["_asks"], () => asks.show(model.get("_asks")));
        } };"""
        + read("host.js")
    )
    _own = traitlets.Int(1).tag(sync=True)
    _asks = traitlets.Int(2).tag(sync=True)
    _limit = traitlets.Float(float("-inf")).tag(sync=True)

    @traitlets.observe("_asks")
    def _on_asks(self, change):
        self._limit = self._asks


def test_any_widget_can_be_saved(page, tmp_path):
    opened(page, Counter(), tmp_path)
    expect(page.locator("output")).to_have_text("-Infinity")
    page.get_by_label("own").press("ArrowRight")
    expect(page.locator(".amp-refusal")).to_be_hidden()
    page.get_by_label("asks").press("ArrowRight")
    expect(page.locator(".amp-refusal")).to_be_visible()
    expect(page.locator(".amp-slider b")).to_have_text(["2", "2"])


def test_a_saved_block_explorer_switches_recipes_and_sizes_its_outlier(page, tmp_path):
    opened(page, BlockExplorer(flow.ones(4, 64)), tmp_path)
    verdict = page.locator(".amp-verdict")
    page.get_by_label("Outlier", exact=True).press("End")
    expect(verdict).to_contain_text("1e7 sets the scale for 255 nonzero values: 100% are flushed")
    page.get_by_role("radio", name="mxfp8").click()
    expect(verdict).to_contain_text("the 31 nonzero values in its block")
    page.locator(".amp-area").first.click()
    expect(page.locator(".amp-refusal")).to_be_visible()


def test_a_dashboard_marks_a_clipped_step_and_reads_its_scale(page, tmp_path):
    graph = training(flow.nn.Linear(4, 4))
    graph.config.set_recipe("fp8_delayed")
    dashboard = TrainingDashboard(graph, headroom=False)
    for size in (1, 1, 32):
        graph(size * flow.ones(2, 4), flow.zeros(2, 4))
    opened(page, dashboard, tmp_path)
    expect(page.locator(".amp-tensors")).to_contain_text("32× too large at step 2")
    expect(page.locator('[data-kind="clipped"]').first).to_be_visible()
    page.locator(".amp-charts").press("End")
    expect(page.locator(".amp-tensors")).to_contain_text("step 2: amax 32, scale 448")
