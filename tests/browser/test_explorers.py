"""The range, schedule, float and block explorers in real JupyterLab, by mouse and by key."""

import pytest
from playwright.sync_api import expect

from amptutor.viz.theme import DARK, LIGHT

MARKUP = "<img src=x onerror=alert(1)>"
CELLS = {
    "ranges": """
import amptutor as flow
from amptutor.widgets import FloatExplorer, RangeExplorer, ScheduleExplorer
train, test = flow.data.digits()
flow.manual_seed(0)
model = flow.models.MLP([64, *[32] * 6, 10], activation="sigmoid", init="default")
adam = flow.optim.Adam(model.parameters(), lr=0.01)
graph = flow.nn.TrainGraph(model, flow.nn.functional.cross_entropy, adam, amp=flow.float16)
ranges = RangeExplorer(graph, train.x[:512], train.y[:512])
ranges""",
    "schedules": "schedules = ScheduleExplorer()\nschedules",
    "floats": "floats = FloatExplorer()\nfloats",
    "inference": f"""
class Inference(flow.nn.Graph):
    def __init__(self):
        super().__init__()
        self.model = flow.nn.Sequential()
        self.model.add_module({MARKUP!r}, flow.nn.Linear(64, 4))

    def build(self, x):
        return self.model(x)

RangeExplorer(Inference(), train.x[:8] * 1e6)""",
    "blocks": """
from amptutor.widgets import BlockExplorer
blocks = BlockExplorer(graph, train.x[:96], train.y[:96])
blocks""",
}


@pytest.fixture(scope="module")
def notebook(shared_lab):
    """One kernel for all the widgets, as starting it takes longer than working them."""
    notebook = shared_lab.open(*CELLS.values())
    notebook.run_all()
    yield notebook
    assert shared_lab.tidy() == []


def widget(notebook, name):
    found = notebook.output(list(CELLS).index(name)).locator(".amp-card")
    found.scroll_into_view_if_needed()
    return found


def drag(slider, fraction):
    """Drags the handle to this fraction of the track."""
    slider.scroll_into_view_if_needed()
    box, mouse = slider.bounding_box(), slider.page.mouse
    middle = box["y"] + box["height"] / 2
    mouse.move(box["x"] + box["width"] / 2, middle)
    mouse.down()
    mouse.move(box["x"] + box["width"] * fraction, middle, steps=4)
    mouse.up()


def test_the_slider_moves_gradients_from_flushed_to_overflowed(notebook):
    ranges = widget(notebook, "ranges")
    slider, verdict = ranges.get_by_role("slider"), ranges.locator(".amp-verdict")
    first = ranges.locator('[data-layer="model.fc1/linear_0"]')
    gradients, activations = (
        first.locator(f'[data-kind="{k}"]') for k in ("gradients", "activations")
    )
    unscaled = activations.inner_html()
    expect(gradients.locator(".amp-flushed")).to_have_text("100%")
    expect(verdict).to_contain_text(f"flushes {notebook.evaluate('ranges.flushed'):.0%}")
    # The bars, and not only the text, lie in the zone of what is flushed.
    zone, bars = (
        gradients.locator("rect").first.bounding_box(),
        gradients.locator("path").first.bounding_box(),
    )
    assert zone["width"] > 50 and bars["width"] > 15 and bars["height"] > 20
    assert bars["x"] + bars["width"] <= zone["x"] + zone["width"] + 1

    for _ in range(16):
        slider.press("ArrowRight")
    expect(slider).to_have_attribute("aria-valuetext", "2¹⁶")
    assert notebook.evaluate("[ranges.loss_scale, ranges.overflowed]") == [65536, 0]
    expect(verdict).to_contain_text("none overflow")
    expect(gradients.locator(".amp-flushed")).not_to_have_text("100%")

    drag(slider, 1)
    expect(slider).to_have_value("40")
    expect(verdict).to_contain_text(f"{notebook.evaluate('ranges.overflowed'):.0%} overflow")
    expect(ranges.locator('thead [data-kind="gradients"] .amp-overflowed')).to_contain_text("%")
    expect(gradients.locator(".amp-flushed")).to_be_empty()
    assert activations.inner_html() == unscaled

    own = ranges.get_by_role("button", name="Graph's scale")
    own.click()
    expect(slider).to_have_value("0")
    notebook.evaluate("setattr(ranges, 'loss_scale', 256)")
    expect(slider).to_have_value("8")
    own.press("Enter")
    expect(slider).to_have_value("0")


def test_the_format_and_the_filter_of_the_ranges(notebook):
    ranges = widget(notebook, "ranges")
    layers, only = ranges.locator("tbody tr:visible"), ranges.get_by_role("checkbox")
    expect(layers).to_have_count(15)
    only.click()
    expect(ranges.locator('[data-layer="model.fc7/linear_0"]')).to_be_hidden()
    expect(ranges.locator('[data-layer="model.fc1/linear_0"]')).to_be_visible()
    bfloat16 = ranges.get_by_role("radio", name="bfloat16")
    bfloat16.click()
    expect(layers).to_have_count(0)
    expect(ranges.get_by_text("No layer loses a value")).to_be_visible()
    assert notebook.evaluate("[ranges.dtype.name, ranges.flushed]") == ["bfloat16", 0]
    only.press("Space")
    expect(layers).to_have_count(15)
    bfloat16.press("ArrowLeft")
    expect(ranges.locator(".amp-verdict")).to_contain_text("scale float16 flushes")


def test_an_inference_graph_has_no_slider_and_names_stay_text(notebook):
    ranges = widget(notebook, "inference")
    expect(ranges.locator(".amp-verdict")).to_contain_text("x overflows float16 in the forward")
    expect(ranges.get_by_role("slider")).to_have_count(0)
    expect(ranges.get_by_role("rowheader").last).to_contain_text(MARKUP)
    expect(ranges.locator("img")).to_have_count(0)


def test_each_control_of_the_schedules(notebook):
    schedules = widget(notebook, "schedules")
    code, notes = schedules.locator("pre"), schedules.locator(".amp-notes")
    combined = schedules.locator(".amp-line").first
    box = combined.bounding_box()
    assert box["width"] > 400 and box["height"] > 100

    def changes(action, text):
        before = combined.get_attribute("d")
        action()
        expect(code).to_contain_text(text)
        expect(combined).not_to_have_attribute("d", before)

    def control(role, name):
        return schedules.get_by_role(role, name=name)

    length, factor = control("slider", "warmup_iters"), control("slider", "warmup_factor")
    changes(lambda: length.press("ArrowRight"), "warmup_iters=26")
    changes(lambda: drag(length, 0.5), "warmup_iters=50")
    changes(lambda: factor.press("ArrowLeft"), "warmup_factor=0.09")
    changes(lambda: drag(factor, 0), "warmup_factor=0.0,")
    changes(control("radio", "constant").click, 'warmup_method="constant"')
    changes(lambda: control("radio", "constant").press("ArrowLeft"), 'warmup_method="linear"')
    changes(control("checkbox", "warmup_prefix").click, "warmup_prefix=True")
    expect(notes).to_contain_text("starts from its own step 0")
    changes(lambda: control("checkbox", "warmup_prefix").press("Space"), "warmup_prefix=False")
    changes(lambda: control("slider", "decay_steps").press("ArrowRight"), "decay_steps=76")

    expect(control("slider", "gamma")).to_have_count(0)
    changes(lambda: control("combobox", "scheduler").select_option("StepLR"), "StepLR(")
    changes(lambda: drag(control("slider", "step_size"), 0.5), "step_size=5")
    changes(lambda: control("slider", "gamma").press("ArrowLeft"), "gamma=0.49")
    changes(lambda: drag(control("slider", "gamma"), 1), "gamma=1.0")
    changes(lambda: control("combobox", "scheduler").press("ArrowUp"), "WarmRestarts(")

    expect(schedules.locator(".amp-line")).to_have_count(3)
    control("slider", "opening skips").press("ArrowRight")
    expect(notes).to_contain_text("after 1 skip the first update still uses 0.")
    expect(schedules.locator(".amp-line")).to_have_count(4)
    drag(control("slider", "opening skips"), 0.5)
    expect(notes).to_contain_text("after 50 skips")
    assert notebook.evaluate("schedules.code") == code.inner_text()

    notebook.evaluate("schedules.set_trait('_settings', ScheduleExplorer(skips=12)._settings)")
    expect(notes).to_contain_text("after 12 skips")
    plot, legend = control("group", "Learning rates"), schedules.locator(".amp-legend b")
    plot.press("Home")
    expect(legend).to_have_text(["0.01", "0.01", "0.1", "0.01"])
    plot.press("ArrowRight")
    expect(legend).to_have_text(["0.0126", "0.0136", "0.09996", "0.01"])
    plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 100})
    expect(schedules.locator("figcaption")).to_contain_text("Step 100")
    expect(legend).to_have_text(["0", "0.1", "0", "0"])


def test_each_control_of_the_floats(notebook):
    floats = widget(notebook, "floats")
    number, stored = floats.get_by_role("textbox"), floats.locator(".amp-stored")
    half = floats.locator('[data-format="float16"]')
    expect(stored).to_have_text(["0.1000000014901…", "0.10009765625", "0.0999755859375"])
    assert "".join(half.locator(".amp-bits button").all_inner_texts()) == "0010111001100110"
    assert half.locator("svg").bounding_box()["width"] > 250

    number.fill("")
    number.press_sequentially("2^11 + 1")
    expect(stored).to_have_text(["2049", "2048", "2048"])
    expect(half).to_contain_text("A tie")
    number.press_sequentially(MARKUP)
    expect(floats.locator(".amp-hint")).to_contain_text(MARKUP)
    expect(number).to_have_attribute("aria-invalid", "true")
    expect(stored.first).to_have_text("2049")

    floats.get_by_role("button", name="65504").click()
    expect(stored).to_have_text(["65504", "65536", "65504"])
    expect(number).to_have_attribute("aria-invalid", "false")
    above, below = (
        half.get_by_role("button", name=f"Next float16 {s}") for s in ("above", "below")
    )
    above.click()
    expect(number).to_have_value("inf")
    expect(above).to_have_attribute("aria-disabled", "true")
    below.press("Enter")
    below.press("Enter")
    expect(number).to_have_value("65472")

    half.get_by_role("button", name="sign bit").click()
    expect(number).to_have_value("-65472")
    for key in ("End", "Space"):
        floats.page.keyboard.press(key)
    expect(number).to_have_value("-65504")
    for key in ("Home", "ArrowRight", "Enter"):
        floats.page.keyboard.press(key)
    expect(stored.last).to_have_text("-0.99951171875")
    assert notebook.evaluate("floats.value") == -65504 / 2**16

    floats.get_by_role("button", name="1e-8").press("Enter")
    expect(half).to_contain_text("flushed to zero")


def test_the_floats_gain_and_lose_a_format(notebook):
    floats = widget(notebook, "floats")
    floats.get_by_role("checkbox", name="e4m3").click()
    floats.get_by_role("button", name="500", exact=True).click()
    expect(floats.locator('[data-format="e4m3"] .amp-stored')).to_have_text("448")
    floats.get_by_role("checkbox", name="e4m3").click()
    expect(floats.locator("[data-format]")).to_have_count(3)


def test_each_control_of_the_blocks(notebook):
    blocks = widget(notebook, "blocks")
    verdict, lost = blocks.locator(".amp-verdict"), blocks.locator(".amp-area").last
    blocks.get_by_label("Layer").select_option("model.fc2/linear_0")
    expect(blocks.locator(".amp-across").first).to_have_text("in_features 0 to 31")
    blocks.get_by_label("From row").fill("32")
    expect(blocks.locator(".amp-down").first).to_have_text("batch 32 to 95")
    for key in ("ArrowDown", "ArrowDown", "ArrowRight", "Enter"):
        lost.press(key)
    expect(blocks.locator(".amp-readout")).to_contain_text("[33, 1] 10000 ×")
    blocks.get_by_role("slider").press("End")
    expect(verdict).to_contain_text("1e6 sets the scale for 3,071 nonzero values: 100% are flushed")

    # What is painted as flushed shrinks from the whole map to one row, and then to one column.
    flushed, area = lost.locator('[data-level="17"]'), lost.bounding_box()
    assert flushed.bounding_box() == pytest.approx(area, abs=1)
    blocks.get_by_role("radio", name="fp8_rowwise").click()
    expect(verdict).to_contain_text("the 31 nonzero values in its block")
    assert flushed.bounding_box()["height"] == pytest.approx(area["height"] / 64, abs=1)
    blocks.get_by_label("Operand").select_option("input_for_grad_weight")
    expect(verdict).to_contain_text("the 95 nonzero values in its block")
    assert flushed.bounding_box()["width"] == pytest.approx(area["width"] / 32, abs=1)
    assert notebook.evaluate("[blocks.recipe.name, *blocks.outlier_at]") == ["fp8_rowwise", 33, 1]


def test_each_explorer_is_saved_with_a_picture(notebook):
    for cell in notebook.content().cells:
        output, _ = cell.outputs
        assert len(output.data["image/png"]) > 10_000


@pytest.mark.slow
def test_each_explorer_follows_the_theme(notebook, shared_lab):
    for theme, palette in (("dark", DARK), ("light", LIGHT)):
        shared_lab.set_theme(theme)
        paper = "rgb({}, {}, {})".format(*bytes.fromhex(palette.paper[1:]))
        for name in CELLS:
            shown = widget(notebook, name)
            expect(shown).to_have_css("background-color", paper)
            assert shown.evaluate("card => card.scrollWidth <= card.clientWidth")
            shared_lab.screenshot(f"{name}-{theme}", shown)
