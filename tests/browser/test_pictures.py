"""Pictures and pasted code in JupyterLab. The tests share one notebook, with a cell for each."""

import io
import itertools
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from amptutor.viz.theme import DARK, LIGHT
from tests.browser.test_coloring_explorer import Explorer

pytestmark = pytest.mark.slow

SETUP = """
import numpy as np
import amptutor as flow
from amptutor.widgets import ColoringExplorer, RangeExplorer
from tests.viz.graphs import IMAGES, Gated, X, Y, mlp, training

class Loud(flow.nn.Module):
    def __init__(self, loud):
        super().__init__()
        self.first, self.norm = flow.nn.Linear(64, 64), flow.nn.LayerNorm(64)
        flow.nn.init.normal_(self.first.weight, std=40_000.0 if loud else 0.1)

    def forward(self, x):
        return self.norm(self.first(x)).tanh() + x  # The line at fault.

def outcome(plan):
    return [[op.name, str(op.dtype)] for op in plan.ops], len(plan.casts)

flow.manual_seed(0)
graph, noise = mlp(), np.random.default_rng(0).normal(size=X.shape).astype("float32")
"""
CELLS = {
    "setup": SETUP,
    "paste": "",
    "what_if": "mine = mlp()\nexplorer = ColoringExplorer(mine, X, Y)\nexplorer",
    "resnet": "ColoringExplorer(training(flow.models.ResNet18()), IMAGES, Y[:2])",
    "drawing": """
parallel = training(Gated())
parallel.config.enable_data_parallel()
parallel.explain(X, Y).draw(stage="train_step")""",
    "report": """
failing = training(flow.nn.Sequential(*(Loud(number == 9) for number in range(12))))
for _ in range(28):
    failing(noise, Y)
report = flow.diagnose(failing, noise, Y)
report""",
    "ranges": "ranges = RangeExplorer(graph, noise, Y)\nranges.loss_scale = 2.0**30\nranges",
    "pytorch": "from tests.viz.torch_models import overflow_report\ndeep = overflow_report()\ndeep",
    "pytorch_ranges": "RangeExplorer(deep)",
}
CULPRIT = "blocks.6.out/linear_0"
PLACES = {name: place for place, name in enumerate(CELLS)}


@pytest.fixture(scope="module")
def notebook(shared_lab):
    notebook = shared_lab.open(*map(str.strip, CELLS.values()))
    notebook.run_all()
    yield notebook
    assert shared_lab.tidy() == []


@pytest.fixture
def lab(shared_lab):
    """Unlike the usual one, it leaves the notebook open."""
    yield shared_lab
    shared_lab.widen()
    shared_lab.set_theme("light")


def paste(notebook, code):
    notebook.set_source(PLACES["paste"], code)
    notebook.run(PLACES["paste"])


def is_in_window(lab, locator):
    """Whether the notebook's scrolling leaves all of it in sight."""
    inner = locator.bounding_box()
    outer = lab.page.locator(".jp-WindowedPanel-outer:visible").bounding_box()
    return all(
        outer[start] <= inner[start] <= outer[start] + outer[size] - inner[size]
        for start, size in (("x", "width"), ("y", "height"))
    )


def test_copied_code_gives_what_was_shown(lab, notebook):
    explorer = Explorer(notebook, PLACES["what_if"])
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    untouched = notebook.evaluate("outcome(graph.explain(X, Y))")

    def copy_and_run():
        explorer.button("Copy").click()
        expect(explorer.button("Copied")).to_be_visible()
        for _ in range(2):
            paste(notebook, lab.page.evaluate("navigator.clipboard.readText()"))
            ops, casts = notebook.evaluate("outcome(mine.explain(X, Y))")
            assert [ops, casts] == notebook.evaluate("outcome(explorer.plan)")
            expect(explorer.casts).to_have_text(str(casts))
            expect(explorer.root.locator(".amp-cast")).to_have_count(casts)
        return ops

    explorer.card("model.fc2/linear_0").click()
    explorer.field("Keep in float32").check()
    expect(explorer.code).to_contain_text("keep_fp32")
    assert ["model.fc2/linear_0", "float32"] in copy_and_run()

    explorer.button("Undo all changes").click()
    expect(explorer.code).not_to_contain_text("keep_fp32")
    explorer.card("model/relu_0").click()  # Its line is in the package, where nobody can edit it.
    expect(explorer.title).to_have_text("model/relu_0")
    explorer.button("black_identity").click()
    expect(explorer.code).to_contain_text("black_identity")
    ops = copy_and_run()
    assert ["model.fc2/linear_0", "float16"] in ops and ["model/black_identity_0", "float32"] in ops
    assert notebook.evaluate("outcome(graph.explain(X, Y))") == untouched
    lab.screenshot("pictures-paste", explorer.root)


def test_a_report_opens_on_the_culprit_and_its_fix_can_be_pasted(lab, notebook):
    output, explorer = notebook.output(PLACES["report"]), Explorer(notebook, PLACES["report"])
    expect(explorer.title).to_have_text("model.9.first/linear_0")
    assert explorer.is_in_sight(explorer.selected) and explorer.camera()[2] >= 0.8
    expect(explorer.selected).to_contain_text("CULPRIT")
    expect(explorer.root.locator(".amp-legend")).to_contain_text("in a folded box, its ops")
    expect(explorer.root.locator("select, input[type=checkbox], .amp-play:visible")).to_have_count(
        0
    )
    expect(explorer.details).to_contain_text("Cell In[1], line 13")
    expect(output.locator("dl").first).to_contain_text("Cell In[1], line 13")
    expect(output).to_contain_text("Cell In[5]:3: UserWarning: The gradients overflowed")
    assert "ipykernel" not in output.inner_text()
    lab.screenshots("pictures-report", explorer.root)
    lab.screenshot("pictures-report-whole", output)

    explorer.button("Unfold all").click()
    expect(explorer.card("model.0.first/linear_0")).to_be_attached()
    explorer.button("Fit").click()
    explorer.button("Culprit").click()
    expect(explorer.root.locator(".amp-world")).to_have_attribute(
        "transform", re.compile(r"\(0.8\)")
    )
    assert explorer.is_in_sight(explorer.selected)

    assert notebook.evaluate("failing.grad_scaler.get_scale()") == 1
    paste(notebook, output.locator(".diagnosis pre").first.inner_text())
    assert notebook.evaluate("failing.grad_scaler.get_scale()") >= 1024
    assert notebook.evaluate("flow.diagnose(failing, noise, Y).verdict") == "healthy"


def test_a_pytorch_report_opens_on_the_culprit_and_no_cast_is_covered(lab, notebook):
    explorer = Explorer(notebook, PLACES["pytorch"])
    expect(explorer.title).to_have_text(CULPRIT)
    assert explorer.is_in_sight(explorer.selected) and explorer.camera()[2] >= 0.8
    explorer.button("Unfold all").click()
    expect(explorer.card("blocks.0.query/linear_0")).to_be_attached()
    lab.screenshot("pictures-pytorch", explorer.root)
    boxes = explorer.canvas.locator(".amp-cast rect").evaluate_all(
        "pills => pills.map(pill => pill.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) == int(explorer.casts.inner_text())
    for a, b in itertools.combinations(boxes, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) < 3


def test_the_ranges_of_a_long_report_open_on_the_culprit_and_can_be_searched(lab, notebook):
    ranges = notebook.output(PLACES["pytorch_ranges"]).locator(".amp-ranges")
    ranges.evaluate("root => root.scrollIntoView()")
    expect(ranges).to_contain_text(f"The diagnosis is forward_overflow, at {CULPRIT}.")
    row = ranges.locator(f'[data-layer="{CULPRIT}"]')
    expect(row).to_contain_text("CULPRIT")
    expect(row).to_be_in_viewport(ratio=0.9)
    expect(row.locator(".amp-overflowed")).to_contain_text("%")
    ranges.get_by_label("bfloat16").check()
    expect(row.locator(".amp-overflowed")).to_be_empty()
    ranges.get_by_label("float16", exact=True).check()

    ranges.get_by_label("Search").fill("OUT linear")
    expect(ranges.locator("tbody tr:visible")).to_have_count(8)
    expect(ranges.locator("tbody tr:visible svg:not(:empty)")).to_have_count(8)
    lab.narrow()
    lab.screenshot("pictures-pytorch-ranges", ranges)
    ranges.get_by_label("Search").fill("conv")
    expect(ranges).to_contain_text("No layer has that name.")


def test_a_search_hit_is_in_sight_and_can_be_read(lab, notebook):
    explorer = Explorer(notebook, PLACES["resnet"])
    explorer.button("Unfold all").click()
    expect(explorer.card("model.layer4.1.bn2/batch_norm_0")).to_be_attached()
    for query, name in (
        ("layer4.1 BatchNorm", "model.layer4.1.bn1/batch_norm_0"),
        ("half layer1", "model.layer1.0.conv1/conv2d_0"),
    ):
        explorer.button("Fit").click()
        assert explorer.camera()[2] < 0.3
        explorer.field("Search").fill(query)
        expect(explorer.title).to_have_text(name)
        assert explorer.camera()[2] >= 0.8
        assert explorer.is_in_sight(explorer.selected) and is_in_window(lab, explorer.selected)
    explorer.field("Search").fill("")
    explorer.button("Fit").click()
    explorer.card("model.layer2.0.conv1/conv2d_0").click()
    expect(explorer.title).to_have_text("model.layer2.0.conv1/conv2d_0")
    assert explorer.camera()[2] == pytest.approx(0.8) and explorer.is_in_sight(explorer.selected)
    explorer.button("Training step").click()
    expect(explorer.card("optimizer")).to_be_attached()
    assert explorer.is_in_sight(explorer.selected)


@pytest.mark.parametrize("is_narrow", [False, True])
def test_the_training_step_opens_with_its_update_in_sight(lab, notebook, is_narrow):
    explorer = Explorer(notebook, PLACES["what_if"])
    if is_narrow:
        lab.narrow()
    explorer.field("Search").fill("fc1")  # A selection must not pull the view back.
    expect(explorer.title).to_have_text("model.fc1/linear_0")
    explorer.field("Search").fill("")
    explorer.button("Training step").click()
    expect(explorer.card("optimizer")).to_be_attached()
    lab.screenshot(f"pictures-update-{is_narrow}", explorer.root)
    for name in ("x", "gradients", "scaler", "optimizer", "commit"):
        assert explorer.is_in_sight(explorer.card(name)), name
    explorer.card("optimizer").locator("[data-unfold]").click()
    expect(explorer.card("optimizer/sub_0")).to_contain_text("alike for 6 parameters")
    assert explorer.is_in_sight(explorer.card("optimizer/sub_0"))
    lab.screenshot(f"pictures-optimizer-{is_narrow}", explorer.root)
    explorer.root.locator('[data-fold="section:optimizer"]').click()
    expect(explorer.title).to_have_text("optimizer")
    explorer.canvas.press("Escape")
    explorer.button("Forward").click()
    expect(explorer.card("optimizer")).to_have_count(0)


def test_a_narrow_window_shows_a_reason_and_covers_no_bar(lab, notebook):
    explorer = Explorer(notebook, PLACES["what_if"])
    explorer.button("Fit").click()
    lab.narrow()
    explorer.root.evaluate("root => root.scrollIntoView()")
    lab.screenshot("pictures-narrowed")
    assert explorer.is_in_sight(explorer.card("model.fc1/linear_0"))
    first, last = (explorer.button(name).bounding_box() for name in ("Classes", "Casts"))
    assert first["y"] == last["y"]
    explorer.card("model.fc1/linear_0").click()
    reason = explorer.root.locator(".amp-callout")
    expect(reason).to_contain_text("linear is white")
    assert is_in_window(lab, reason)
    lab.screenshot("pictures-narrow-reason")

    ranges = notebook.output(PLACES["ranges"]).locator(".amp-ranges")
    gaps = ranges.locator(".amp-histogram span:not(:empty)").evaluate_all(
        """labels => labels.map(label => label.parentNode.firstChild.getBoundingClientRect().top
            - label.getBoundingClientRect().bottom)"""
    )
    assert gaps and min(gaps) >= 0
    lab.screenshot("pictures-narrow-ranges", ranges)


def test_a_drawing_fits_the_window_and_follows_the_theme(lab, notebook):
    lab.narrow()
    picture = notebook.output(PLACES["drawing"]).locator("img")
    picture.scroll_into_view_if_needed()
    assert picture.evaluate("img => img.parentNode.scrollWidth <= img.parentNode.clientWidth")
    lab.screenshot("pictures-narrow-drawing")
    for theme, palette in (("dark", DARK), ("light", LIGHT)):
        lab.set_theme(theme)
        pixels = Image.open(io.BytesIO(picture.screenshot())).convert("RGB")
        assert "#" + bytes(pixels.getpixel((2, 2))).hex() == palette.paper


@pytest.mark.parametrize("font", ["sans-serif", "serif", "monospace"])
def test_text_stays_in_its_box_in_any_font(lab, notebook, font):
    svg = notebook.content().cells[PLACES["drawing"]].outputs[-1].data["image/svg+xml"]
    problems = lab.page.evaluate(
        """([svg, font]) => {
            const holder = document.body.appendChild(document.createElement("div"));
            holder.innerHTML = svg;
            holder.firstChild.setAttribute("font-family", font);
            const edges = (element) => element.getBoundingClientRect();
            const texts = [...holder.querySelectorAll("text")];
            const problems = texts.filter((text) => {
                const own = edges(text);
                const box = edges(text.parentNode.querySelector("path, polygon") ?? holder);
                const middle = (own.top + own.bottom) / 2;
                const meets = (other) => other.top < middle && middle < other.bottom
                    && other.left < own.right - 1.5 && own.left < other.right - 1.5;
                const sticksOut = text.closest("a")
                    && (own.left < box.left || own.right > box.right);
                return sticksOut || texts.some((other) => other !== text && meets(edges(other)));
            });
            holder.remove();
            return texts.length ? problems.map((text) => text.textContent) : ["no text"];
        }""",
        [svg, font],
    )
    assert problems == []
