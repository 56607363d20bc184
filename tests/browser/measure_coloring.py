"""How fast the explorer answers in real JupyterLab: `python -m tests.browser.measure_coloring`.

Each figure is the median time on the clock, from the event in the page to the next painted frame,
and then the processor time that the kernel and the page's main thread spent on it.
"""

import statistics
import tempfile
from pathlib import Path

from tests.browser.jupyterlab import running_lab

ROUNDS = 5

SETUP = """
import time
import numpy as np
import amptutor as flow
from amptutor.widgets import ColoringExplorer
from tests.viz.graphs import training

resnet = training(flow.models.ResNet50())
images, labels = np.zeros((8, 3, 224, 224), dtype=np.float32), np.zeros(8, dtype=np.int64)
transformer = training(flow.models.SmallTransformer(depth=12))
"""
RESNET = "ColoringExplorer(resnet, images, labels)"
TRANSFORMER = """
explorer = ColoringExplorer(transformer, images[:, :1, :8, :8], labels)
explorer
"""

# Each changes something whether it is done for the first time or again.
CHANGES = {
    "class": "flip(field('Class of every gelu'), 'black', 'gray')",
    "keep in float32": "field('Keep in float32').click()",
    "preset": "flip(field('Preset'), 'oneflow', 'default')",
    "marker": "press(round % 2 ? 'black_identity' : 'white_identity')",
}
TIMED = """async (root, [round, change]) => {
    const field = (name) => root.querySelector(`[aria-label="${name}"]`);
    const press = (name) =>
        [...root.querySelectorAll("button")].find((each) => each.textContent === name).click();
    const flip = (menu, one, other) => {
        menu.value = menu.value === one ? other : one;
        menu.dispatchEvent(new Event("change"));
    };
    const answer = new Promise((done) =>
        new MutationObserver(done).observe(root, { attributeFilter: ["data-answer"] }));
    const start = performance.now();
    eval(change);
    await answer;
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return (performance.now() - start) / 1000;
}"""


def main():
    with tempfile.TemporaryDirectory() as home, running_lab(Path(home)) as lab:
        devtools = lab.page.context.new_cdp_session(lab.page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        notebook = lab.open(SETUP, RESNET, TRANSFORMER)

        def processor():
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            page = next(each["value"] for each in metrics if each["name"] == "TaskDuration")
            return notebook.evaluate("time.process_time()"), page

        def report(name, work, rounds=ROUNDS):
            times = []
            for number in range(rounds):
                before = processor()
                clock = work(number)
                times.append([clock, *(b - a for a, b in zip(before, processor(), strict=True))])
            clock, kernel, page = (1000 * statistics.median(t) for t in zip(*times, strict=True))
            print(f"{name}: {clock:.0f} ms (kernel {kernel:.0f} ms, page {page:.0f} ms)")

        def run_cell(_):
            return lab.page.evaluate(
                """async () => {
                    const start = performance.now();
                    jupyterapp.commands.execute("notebook:run-cell-and-select-next");
                    while (!document.querySelector(".amp-node")) {
                        await new Promise((done) => setTimeout(done, 20));
                    }
                    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
                    return (performance.now() - start) / 1000;
                }"""
            )

        lab.command("notebook:run-cell-and-select-next")
        report("ResNet-50 opens, as the page's first widget", run_cell, rounds=1)
        lab.command("notebook:run-cell")
        root = notebook.output(2).locator(".amp-coloring")
        root.get_by_label("Search").fill("blocks.5/gelu")
        root.get_by_label("Search").press("Enter")
        root.get_by_label("Class of every gelu").wait_for()
        print(notebook.evaluate("len(explorer.plan.ops)"), "ops")
        for view in ("", "Unfold all", "Training step"):
            if view:
                root.evaluate(TIMED, [0, f"press('{view}')"])
            print(f"{view or 'As it opens'}, {root.locator('.amp-node').count()} boxes")
            for name, change in CHANGES.items():
                report(f"  {name}", lambda number, c=change: root.evaluate(TIMED, [number, c]))
            root.evaluate(TIMED, [0, "press('Undo all changes')"])


if __name__ == "__main__":
    main()
