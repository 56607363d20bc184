"""Each control that the site promises, worked in a browser with no kernel."""

import re

from playwright.sync_api import expect

from tests.tutorials.rebuild import find_notebooks


def widget(page, site, lesson, title):
    (path,) = find_notebooks(lesson)
    page.goto(f"{site}tutorials/{path.stem}.html")
    frame = page.locator(f'iframe[title="{title}"]').first
    frame.content_frame.locator(".amp-saved-note").wait_for()
    frame.scroll_into_view_if_needed()
    return frame.content_frame


def press(view, name):
    view.get_by_role("button", name=name, exact=True).click()


def test_the_first_screen_has_a_graph_to_click(page, site):
    page.goto(site)
    view = page.frame_locator("iframe")
    op = view.locator('.amp-node[data-name="model.fc1/linear_0"]')
    op.wait_for()
    expect(page.locator(".lead")).to_be_in_viewport()
    expect(op).to_be_in_viewport()
    op.click()
    expect(view.locator(".amp-inspector .amp-reason")).to_contain_text("white")


def test_the_sweeps_folding_search_and_presets(page, site):
    view = widget(page, site, "03", "ColoringExplorer")
    halves, cards = view.locator('.amp-node[data-state="half"]'), view.locator(".amp-node")
    half_count, card_count = halves.count(), cards.count()
    assert half_count > 0
    press(view, "Classes")
    expect(halves).to_have_count(0)
    press(view, "Next step")
    expect(view.locator(".amp-coloring")).to_have_attribute("data-step", "1")
    press(view, "Casts")
    expect(halves).to_have_count(half_count)

    view.get_by_label("Preset").select_option("all_half")
    expect(view.locator(".amp-delta").first).to_contain_text("+")
    expect(view.get_by_label("Code to paste")).to_contain_text("all_half")
    press(view, "Undo all changes")
    expect(halves).to_have_count(half_count)

    press(view, "Fold all")
    expect(cards).not_to_have_count(card_count)
    view.get_by_label("Search").fill("tanh")  # Its hit is folded away.
    expect(view.locator(".amp-selected")).to_have_attribute("data-name", re.compile("tanh"))
    expect(view.locator(".amp-inspector .amp-reason")).to_contain_text("between")


def test_a_control_that_needs_python_says_so_and_goes_back(page, site):
    view = widget(page, site, "03", "ColoringExplorer")
    view.get_by_label("Search").fill("tanh")
    view.get_by_label("Class of every tanh").select_option("black")
    expect(view.locator(".amp-refusal")).to_contain_text("needs Python")
    expect(view.locator(".amp-refusal")).to_be_visible()
    expect(view.get_by_label("Class of every tanh")).to_have_value("gray")
    press(view, "Fold all")
    expect(view.locator(".amp-refusal")).to_be_hidden()


def test_the_dashboard_hovers_and_replays(page, site):
    view = widget(page, site, "01", "TrainingDashboard")
    dashboard = view.locator(".amp-dashboard")
    steps = dashboard.get_attribute("data-steps")
    view.locator(".amp-charts svg").first.hover()
    expect(view.locator(".amp-tooltip")).to_contain_text(re.compile("applied|skipped"))

    view.get_by_label("Point in the run").fill("0")
    expect(dashboard).not_to_have_attribute("data-steps", steps)
    assert 0 < int(dashboard.get_attribute("data-steps")) < int(steps) / 10
    view.get_by_label("Point in the run").fill("30")
    press(view, "Play")
    view.locator(f'.amp-dashboard[data-steps="{steps}"]').wait_for()
    expect(view.get_by_role("button", name="Replay")).to_be_visible()


def test_the_loss_scale_slider(page, site):
    view = widget(page, site, "05", "RangeExplorer")
    view.get_by_label("Loss scale").fill("0")
    expect(view.locator(".amp-verdict")).to_contain_text("none overflow")
    view.get_by_label("Loss scale").fill("40")
    expect(view.locator(".amp-verdict")).to_contain_text("One inf is enough")


def test_a_diagnosis(page, site):
    view = widget(page, site, "11", "ColoringExplorer")
    expect(page.locator(".verdict").first).to_contain_text("forward_overflow")
    culprit = view.locator(".amp-selected").get_attribute("data-name")
    view.locator(".amp-canvas").press("ArrowDown")
    expect(view.locator(".amp-selected")).not_to_have_attribute("data-name", culprit)
    press(view, "Culprit")
    expect(view.locator(".amp-selected")).to_have_attribute("data-name", culprit)
    expect(view.locator(".amp-inspector")).to_contain_text("headroom")
    press(view, "Precision")
    expect(view.locator('.amp-node[data-state="painted"]')).to_have_count(0)


def test_numbers_and_bits(page, site):
    view = widget(page, site, "02", "FloatExplorer")
    stored = view.locator('[data-format="float16"] .amp-stored')
    press(view, "2049")
    for text in ("-2048", "2048"):
        press(view, "float16 sign bit 0")
        expect(stored).to_have_text(re.compile(f"^{text.replace('-', '[-−]')}$"))
    view.get_by_label("Number").fill("12.34")
    expect(view.locator(".amp-refusal")).to_be_visible()


def test_schedules(page, site):
    view = widget(page, site, "07", "ScheduleExplorer")
    view.get_by_label("scheduler").select_option("StepLR")
    view.get_by_label("warmup_prefix").check()
    expect(view.locator("pre")).to_contain_text(re.compile("StepLR.*warmup_prefix=True", re.DOTALL))
    slider = view.get_by_label("warmup_iters")
    before = slider.input_value()
    slider.click()
    expect(view.locator(".amp-refusal")).to_be_visible()
    expect(slider).to_have_value(before)


def test_recipes_and_the_outlier(page, site):
    view = widget(page, site, "16", "BlockExplorer")
    verdict = view.locator(".amp-verdict")
    wiped_out = verdict.text_content()
    view.get_by_label("mxfp8").check()
    expect(verdict).not_to_have_text(wiped_out)
    view.get_by_label("fp8_tensorwise").check()
    expect(verdict).to_have_text(wiped_out)
    view.get_by_label("Outlier", exact=True).fill("0")
    expect(verdict).to_contain_text("The largest value")
    view.get_by_label("Operand").select_option("weight")
    expect(view.locator(".amp-refusal")).to_be_visible()
    expect(view.get_by_label("Operand")).to_have_value("input")
