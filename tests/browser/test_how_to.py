"""The how-to as a newcomer meets it: Run All, in real JupyterLab."""

from playwright.sync_api import expect

from tests.tutorials.rebuild import find_notebooks

FIELDS = ["loss", "loss_scale", "lr"]
# Keeps every frame that the dashboard draws, by its number of steps. Polling would miss some.
WATCH_CURVES = """(root, fields) => {
    const frames = {};
    new MutationObserver(() => {
        const board = root.querySelector(".amp-dashboard[data-steps]");
        const line = (field) => board.querySelector(`[data-field="${field}"] .amp-line`);
        if (board) frames[board.dataset.steps] = fields.map((f) => line(f)?.getAttribute("d"));
    }).observe(root, { subtree: true, childList: true, attributeFilter: ["data-steps", "d"] });
    return frames;
}"""


def test_run_all_shows_a_readable_graph_and_then_growing_curves(lab):
    notebook = lab.open_file(*find_notebooks("01"))
    frames = notebook.root.evaluate_handle(WATCH_CURVES, FIELDS)
    notebook.run_all()

    board = notebook.root.locator(".amp-dashboard")
    expect(board).to_have_attribute("data-steps", "1000")
    expect(board).to_be_in_viewport(ratio=0.75)  # Although Run All jumps to the last cell.
    seen = {int(steps): paths for steps, paths in frames.json_value().items()}
    early = min(steps for steps in seen if steps > 1)
    assert early < 1000
    for field, early_path, last_path in zip(FIELDS, seen[early], seen[1000], strict=True):
        assert early_path and early_path != last_path
        box = board.locator(f'[data-field="{field}"] .amp-line').bounding_box()
        assert box["width"] > 350 and box["height"] > 40

    # At the size that Graphviz laid it out for, the picture's text is as large as the page's.
    picture = notebook.root.locator('img[src^="data:image/svg"]').first
    width, height = notebook.evaluate("plan.draw().size")
    box = picture.bounding_box()
    assert box["width"] >= 0.95 * width > 400 and box["height"] >= 0.95 * height > 400
    assert picture.evaluate("image => image.complete && image.naturalWidth > 0")

    expect(notebook.root.get_by_text("Your turn.")).to_be_visible()
    solution = notebook.root.locator("details").first
    expect(solution.locator("pre")).to_be_hidden()
    solution.locator("summary").click()
    expect(solution.locator("pre")).to_be_visible()
