"""The coloring explorer as a learner meets it: each control, by mouse and by keyboard."""

import base64
import re

import pytest
from playwright.sync_api import expect

from tests.viz.graphs import HOSTILE

SETUP = """
import amptutor as flow
from amptutor.widgets import ColoringExplorer
from tests.viz.graphs import *
"""
GATED = "graph = training(Gated())\nexplorer = ColoringExplorer(graph, X, Y)\nexplorer"


class Explorer:
    def __init__(self, notebook, cell):
        self.root = notebook.output(cell).locator(".amp-coloring")
        self.root.wait_for()
        self.canvas = self.root.get_by_role("application")
        self.details = self.root.locator(".amp-details")
        self.title = self.details.locator("h3")
        self.casts = self.root.locator('[data-count="casts"]')
        self.code = self.root.locator(".amp-code pre")
        self.cards = self.root.locator(".amp-node")
        self.selected = self.root.locator(".amp-selected")

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def field(self, name):
        return self.root.get_by_label(name, exact=True)

    def card(self, name):
        return self.root.locator(f'.amp-node[data-name="{name}"]').first

    def names(self, selector):
        cards = self.root.locator(f".amp-node{selector}")
        return cards.evaluate_all("cards => cards.map(card => card.dataset.name)")

    def places(self):
        """Of each card on the screen, from the widget's corner."""
        return self.root.evaluate(
            """root => [...root.querySelectorAll(".amp-node .amp-title")].map(title => {
                const [box, corner] = [title, root].map(each => each.getBoundingClientRect());
                return [Math.round(box.x - corner.x), Math.round(box.y - corner.y)];
            })"""
        )

    def camera(self):
        transform = self.root.locator(".amp-world").get_attribute("transform")
        return [float(number) for number in re.findall(r"-?[\d.]+(?:e-?\d+)?", transform)]

    def is_in_sight(self, card):
        inner, outer = card.bounding_box(), self.canvas.bounding_box()
        return all(
            outer[start] <= inner[start] <= outer[start] + outer[size] - inner[size]
            for start, size in (("x", "width"), ("y", "height"))
        )


def test_steps_reasons_and_changes(lab):
    notebook = lab.open(SETUP, GATED)
    notebook.run_all()
    explorer, keyboard = Explorer(notebook, 1), lab.page.keyboard
    places = explorer.places()
    assert explorer.camera()[2] >= 0.8
    expect(explorer.casts).to_have_text(str(notebook.evaluate("len(graph.explain(X, Y).casts)")))
    saved, _ = notebook.content().cells[1].outputs
    assert base64.b64decode(saved.data["image/png"])[1:4] == b"PNG"
    lab.screenshot("coloring", explorer.root)

    # Each step shows what the engine's sweep added, and nothing moves.
    sweeps = notebook.evaluate("graph.explain(X, Y).sweeps")
    explorer.button("Classes").click()
    expect(explorer.root.locator(".amp-cast").first).to_be_hidden()
    explorer.button("Next step").focus()
    for number, (_, description, added) in enumerate(sweeps, start=1):
        keyboard.press("Enter")
        expect(explorer.root).to_have_attribute("data-step", str(number))
        expect(explorer.root.locator(".amp-sentence")).to_contain_text(description)
        assert added and sorted(explorer.names(".amp-new")) == sorted(added)
        assert explorer.places() == places
        if number == 3:
            lab.screenshot("coloring-sweep", explorer.root)
    explorer.button("Previous step").click()
    explorer.button("Play").click()
    expect(explorer.button("Pause")).to_be_visible()
    expect(explorer.root).to_have_attribute("data-step", "7")
    expect(explorer.root.locator(".amp-cast").first).to_be_visible()
    assert explorer.places() == places
    explorer.button("Play").press("Space")
    explorer.button("Pause").click()
    expect(explorer.button("Casts")).to_have_attribute("aria-pressed", "false")
    explorer.button("Casts").click()

    explorer.card("model/tanh_0").click()
    expect(explorer.title).to_have_text("model/tanh_0")
    for words in ("gray", "float16, 32×32", "hidden = hidden.tanh()", "between the white ops"):
        expect(explorer.details).to_contain_text(words)
    path = ["model.first/linear_0", "model/tanh_0", "model/relu_0", "model.second/linear_0"]
    assert explorer.names(".amp-lit") == path
    expect(explorer.root.locator(".amp-link.amp-lit")).to_have_count(3)

    explorer.field("Class of every tanh").select_option("black")
    expect(explorer.card("model/tanh_0")).to_have_attribute("data-state", "float32")
    expect(explorer.code).to_contain_text("with_class(op='tanh', op_class='black')")
    expect(explorer.casts).to_have_text(str(notebook.evaluate("len(explorer.plan.casts)")))
    assert explorer.places() == places
    explorer.field("Class of every tanh").press("ArrowDown")  # Gray again, which is no change.
    expect(explorer.code).to_be_hidden()
    expect(explorer.field("Class of every tanh")).to_be_focused()

    explorer.button("model.second/linear_0").click()
    expect(explorer.title).to_have_text("model.second/linear_0")
    explorer.field("Keep in float32").press("Space")
    expect(explorer.selected).to_have_attribute("data-state", "float32")
    explorer.card("model/sigmoid_0").click()
    expect(explorer.title).to_have_text("model/sigmoid_0")
    explorer.field("Place of the marker").select_option(label="its input x")
    explorer.button("white_identity").click()
    expect(explorer.card("model/white_identity_0")).to_have_attribute("data-state", "half")
    expect(explorer.root.get_by_role("alert")).to_contain_text("round trip")
    lab.screenshots("coloring-what-if", explorer.root)
    explorer.card("model/white_identity_0").click()
    explorer.button("Remove this marker").click()
    expect(explorer.card("model/white_identity_0")).to_have_count(0)

    explorer.field("Preset").select_option("pytorch")
    expect(explorer.root.locator(".amp-steps > *")).to_have_text(["Classes", "Op by op", "Casts"])
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    explorer.button("Copy").click()
    expect(explorer.button("Copied")).to_be_visible()
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert "preset('pytorch')" in copied and copied == notebook.evaluate("explorer.code")
    explorer.button("Undo all changes").click()
    expect(explorer.code).to_be_hidden()
    expect(explorer.root).to_have_attribute("data-step", "7")

    explorer.button("Training step").click()
    expect(explorer.card("∂ linear")).to_contain_text("float16 → float32")
    assert explorer.is_in_sight(explorer.card("optimizer"))
    explorer.card("∂ tanh").click()
    expect(explorer.title).to_have_text("The gradient of model/tanh_0")
    explorer.field("Keep in float32").check()
    expect(explorer.card("∂ tanh")).to_have_attribute("data-state", "float32")
    lab.screenshot("coloring-train-step", explorer.root)
    explorer.button("Forward").press("Enter")
    expect(explorer.card("∂ linear")).to_have_count(0)


def test_finding_the_way_in_resnet_50(lab):
    resnet = "ColoringExplorer(training(flow.models.ResNet50()), IMAGES, Y[:2])"
    notebook = lab.open(SETUP, resnet)
    notebook.run_all()
    explorer, keyboard, mouse = Explorer(notebook, 1), lab.page.keyboard, lab.page.mouse
    folded = explorer.cards.count()
    assert folded < 40 and explorer.is_in_sight(explorer.card("model.conv1/conv2d_0"))
    assert explorer.root.locator(".amp-title").first.bounding_box()["height"] >= 12
    lab.screenshot("coloring-resnet", explorer.root)

    explorer.card("model.layer1.0").locator("[data-unfold]").click()
    expect(explorer.cards).to_have_count(folded + 10)
    explorer.root.locator('[data-fold="module:model.layer1.0@1"]').click()
    expect(explorer.cards).to_have_count(folded)
    explorer.card("model.layer1.0").dblclick()
    expect(explorer.cards).to_have_count(folded + 10)
    explorer.button("Fold model.layer1.0").click()
    expect(explorer.title).to_have_text("model.layer1.0")
    explorer.canvas.press("ArrowDown")
    expect(explorer.title).to_have_text("model.layer1.1")
    keyboard.press("ArrowRight")
    expect(explorer.title).to_have_text("model.layer1.1.conv1/conv2d_0")
    keyboard.press("ArrowLeft")
    keyboard.press("ArrowUp")
    expect(explorer.title).to_have_text("model.layer1.0")
    keyboard.press("Escape")
    expect(explorer.selected).to_have_count(0)
    expect(explorer.cards).to_have_count(folded)

    x, y, scale = explorer.camera()
    keyboard.press("Shift+ArrowDown")
    assert explorer.camera() == [x, pytest.approx(y - 80), scale]
    box = explorer.canvas.bounding_box()
    mouse.move(box["x"] + 30, box["y"] + 300)
    mouse.down()
    mouse.move(box["x"] + 80, box["y"] + 200, steps=2)
    mouse.up()
    assert explorer.camera() == pytest.approx([x + 50, y - 180, scale], abs=1)
    wheel = "(canvas, how) => canvas.dispatchEvent(new WheelEvent('wheel', how))"
    turn = {"deltaY": 100, "cancelable": True}
    assert not explorer.canvas.evaluate(wheel, turn)
    assert explorer.camera()[1] == pytest.approx(y - 280, abs=1)
    for zoom_in, zoom_out in (
        (lambda: keyboard.press("+"), lambda: keyboard.press("-")),
        (explorer.button("Zoom in").click, explorer.button("Zoom out").click),
        (
            lambda: explorer.canvas.evaluate(wheel, {"deltaY": -100, "ctrlKey": True}),
            lambda: explorer.canvas.evaluate(wheel, {"deltaY": 100, "ctrlKey": True}),
        ),
    ):
        zoom_in()
        assert explorer.camera()[2] > 1.2 * scale
        zoom_out()
        assert explorer.camera()[2] == pytest.approx(scale)
    assert explorer.canvas.evaluate(wheel, turn), "without the focus, the wheel is the page's"

    explorer.field("Search").fill("layer4.2 batch_norm")
    expect(explorer.root.locator(".amp-found-count")).to_have_text("1 of 3 hits")
    assert explorer.names(".amp-found") == [f"model.layer4.2.bn{n}/batch_norm_0" for n in (1, 2, 3)]
    keyboard.press("Enter")
    expect(explorer.title).to_have_text("model.layer4.2.bn2/batch_norm_0")
    assert explorer.is_in_sight(explorer.selected)
    lab.screenshot("coloring-search", explorer.root)

    explorer.button("Fit").click()
    assert explorer.is_in_sight(explorer.card("x")) and explorer.is_in_sight(explorer.card("loss"))
    explorer.button("Unfold all").click()
    expect(explorer.cards).to_have_count(179)
    explorer.button("Fold all").click()
    expect(explorer.cards).to_have_count(5)


def test_names_stay_text_and_pictures_open_at_a_readable_size(lab):
    notebook = lab.open(
        SETUP,
        "ColoringExplorer(training(Named(HOSTILE)), X, Y)",
        "ColoringExplorer(training(WithRegion()), X, Y)",
        "mlp().explain(X, Y)",
        "mlp().explain(X, Y).draw(stage='train_step')",
    )
    notebook.run_all()
    explorer = Explorer(notebook, 1)
    explorer.root.locator('.amp-node[data-kind="op"]').first.click()
    expect(explorer.title).to_have_text(f"model.{HOSTILE}.0/linear_0")
    explorer.field("Keep in float32").check()
    expect(explorer.code).to_contain_text("<img src=x")
    expect(explorer.root.locator("img")).to_have_count(0)

    other = Explorer(notebook, 2)
    expect(other.root.locator('.amp-frame[data-kind="region"]')).to_have_count(1)
    expect(other.code).to_be_hidden()
    lab.screenshot("coloring-region", other.root)

    for cell in (3, 4):
        (output,) = notebook.content().cells[cell].outputs  # No warning in red beside it.
        picture = notebook.output(cell).locator("img")
        intended = float(re.search(r'width="(\d+)pt"', output.data["image/svg+xml"])[1]) * 4 / 3
        assert picture.bounding_box()["width"] == pytest.approx(intended, rel=0.02)
    lab.screenshot("drawing", notebook.output(4))
