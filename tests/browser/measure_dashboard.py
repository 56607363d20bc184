"""What the dashboard costs, in real JupyterLab: `python -m tests.browser.measure_dashboard`.

The demo's MLP trains in blocks, by turns with no dashboard, with one that follows a plain loop and
with one that does the training, so that a change in the machine's load falls on all three alike.
That is done on NumPy's kernels, which a lesson has, and on Numba's, which a long run gets.
"""

import statistics
import tempfile
from pathlib import Path

from tests.browser.jupyterlab import running_lab

ROUNDS, BLOCK = 15, 2000

SETUP = f"""
import time
import amptutor as flow
from amptutor.widgets import TrainingDashboard

def new_graph():
    flow.manual_seed(0)
    model = flow.models.MLP([64, 64, 64, 10])
    sgd = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scaler = flow.amp.GradScaler(init_scale=2.0**24, growth_interval=50)
    loss = flow.nn.functional.cross_entropy
    return flow.nn.TrainGraph(model, loss, sgd, scaler=scaler, amp=flow.float16)

batches = flow.data.digits()[0].batches(batch_size=32, steps={BLOCK})
alone, followed = new_graph(), new_graph()
following, driving = TrainingDashboard(followed), TrainingDashboard(new_graph())
display(following, driving)

async def loop(graph):
    for x, y in batches:
        graph(x, y)

ways = {{
    "no dashboard": lambda: loop(alone),
    "plain loop": lambda: loop(followed),
    "await train": lambda: driving.train(batches),
}}
"""
MEASURE = f"""
times = {{name: [] for name in ways}}
for _ in range({ROUNDS}):
    for name, way in ways.items():
        wall, processor = time.perf_counter(), time.process_time()
        await way()
        times[name].append((time.perf_counter() - wall, time.process_time() - processor))
start = time.perf_counter()
following._picture()
picture = time.perf_counter() - start
"""


def measure(kernels):
    with tempfile.TemporaryDirectory() as home, running_lab(Path(home)) as lab:
        lab.page.set_default_timeout(0)
        notebook = lab.open(SETUP, f"flow.config.cpu_kernels = {kernels!r}", MEASURE)
        notebook.run_all()
        times, picture = notebook.evaluate("[times, picture]")
    base = times.pop("no dashboard")
    step = statistics.median(processor for _, processor in base) / BLOCK
    print(f"{kernels}: {ROUNDS * BLOCK:,} steps each way, of {step * 1e3:.3f} ms with no dashboard")
    for name, blocks in times.items():
        wall, processor = (
            statistics.median(a[clock] / b[clock] - 1 for a, b in zip(blocks, base, strict=True))
            for clock in (0, 1)
        )
        print(f"{name}: {wall:+.1%} on the clock, {processor:+.1%} of the kernel's processor time")
    print(f"The saved picture, drawn once when a cell that trained ends: {picture:.2f} s")


if __name__ == "__main__":
    for kernels in ("numpy", "numba"):
        measure(kernels)
