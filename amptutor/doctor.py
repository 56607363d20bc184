"""`amptutor doctor`: says what works here, and gives the command that fixes each lack.

On a GPU it also runs every primitive and a short training, and compares them with NumPy.
"""

import importlib
import importlib.metadata
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

import amptutor as flow
from amptutor.backends import get_backend
from amptutor.backends.base import Backend
from amptutor.backends.cuda import comparison, discovery
from amptutor.formats.dtypes import HALVES, DType
from amptutor.observe.recording import Recording
from amptutor.support.errors import DeviceError

# One unit in the last place of a loss between 1 and 2.
LOSS_TOLERANCE = {half: half.format.epsilon for half in HALVES}


class CheckResult(NamedTuple):
    """Something "missing" limits what can be done here. Something that "FAILED" is wrong."""

    status: Literal["ok", "missing", "FAILED"]
    subject: str
    detail: str


def main() -> int:
    """Prints the findings. Returns 1 if a GPU cannot be used or differs from NumPy, else 0."""
    failures = 0
    for status, subject, detail in examine():
        print(f"{status:8}{subject:26}{detail}", flush=True)
        failures += status == "FAILED"
    if failures:
        print(f'\n{failures} FAILED. Until that is fixed, use device="cpu".')
    return int(failures > 0)


def examine() -> Iterator[CheckResult]:
    yield CheckResult("ok", "Python", f"{platform.python_version()} at {sys.executable}")
    yield _graphviz()
    yield _packages("Jupyter", ["jupyterlab", "ipywidgets", "anywidget"])
    yield from _gpu()


def _packages(subject: str, names: list[str]) -> CheckResult:
    for name in names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            return CheckResult("missing", subject, f"{error}. Run: pip install {' '.join(names)}")
    versions = (f"{name} {importlib.metadata.version(name)}" for name in names)
    return CheckResult("ok", subject, ", ".join(versions))


def _graphviz() -> CheckResult:
    finding = _packages("Graphviz", ["graphviz", "pygraphviz"])
    if finding.status == "ok":
        import pygraphviz

        try:
            pygraphviz.AGraph(string="digraph { a -> b }").draw(format="svg", prog="dot")
        except (OSError, ValueError) as error:
            fix = 'pip install --upgrade --only-binary pygraphviz "pygraphviz>=2"'
            return CheckResult("missing", "Graphviz", f"It cannot draw ({error}). Run: {fix}")
    return finding


def _gpu() -> Iterator[CheckResult]:
    driver = discovery.driver_version()
    try:
        yield CheckResult("ok", "CuPy", discovery.import_cupy(driver).__version__)
    except DeviceError:
        command = discovery.install_command(driver)
        yield CheckResult("missing", "CuPy", f"Only a GPU needs it, from 14.0.1 on. Run: {command}")
    if driver:
        yield CheckResult(
            "ok", "NVIDIA driver", f"supports CUDA {discovery.format_version(driver)}"
        )
    else:
        fix = "Only a GPU needs it. On Ubuntu, run: sudo ubuntu-drivers install"
        yield CheckResult("missing", "NVIDIA driver", fix)
    try:
        backend = get_backend("cuda")
    except DeviceError as error:
        is_absent = isinstance(error, discovery.NoGpuError)
        yield CheckResult("missing" if is_absent else "FAILED", "GPU", str(error))
        return
    yield CheckResult("ok", "GPU", backend.describe())
    for subject, find_difference in _comparisons(backend):
        yield _compare(subject, find_difference)


def _comparisons(backend: Backend) -> Iterator[tuple[str, Callable[[], str | None]]]:
    for case in comparison.one_of_each():
        yield case.name, partial(case.difference, backend)
    for dtype in LOSS_TOLERANCE:
        yield f"training in {dtype}", partial(training_difference, backend.device, dtype)


def _compare(subject: str, find_difference: Callable[[], str | None]) -> CheckResult:
    # A back end that distrusts the tensor cores warns, and then gives the right results.
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", category=RuntimeWarning)
        try:
            difference = find_difference()
        except DeviceError as error:
            difference = str(error)
    problems = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    if problem := difference or " ".join(problems):
        return CheckResult("FAILED", subject, problem)
    return CheckResult("ok", subject, "agrees with NumPy")


def train(device: str, dtype: DType, *, steps: int) -> Recording:
    """Trains on the digits under AMP, with warm-up, a growing scale and injected overflows."""
    flow.manual_seed(0)
    model = flow.models.MLP([64, 64, 10]).to(device)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    graph = flow.nn.TrainGraph(
        model,
        flow.nn.functional.cross_entropy,
        optimizer,
        lr_sch=flow.optim.lr_scheduler.WarmUpLR(optimizer, warmup_factor=0.5, warmup_iters=8),
        scaler=flow.amp.GradScaler(init_scale=2.0**8, growth_interval=6),
        amp=dtype,
    )
    run = flow.record(graph)
    digits, _ = flow.data.digits()
    for step, (x, y) in enumerate(digits.batches(32, steps=steps)):
        if step % 16 in (3, 4):
            graph.inject_overflow()
        graph(x, y)
    graph.flush()
    return run


def training_difference(device: str, dtype: DType, *, steps: int = 20) -> str | None:
    """Skips, scales and learning rates must equal the CPU's, and losses agree but for rounding."""
    found, expected = (train(each, dtype, steps=steps) for each in (device, "cpu"))
    for field in ("step", "skipped", "loss_scale", "lr", "loss"):
        ours, theirs = (np.asarray(getattr(run, field), np.float64) for run in (found, expected))
        tolerance = LOSS_TOLERANCE[dtype] if field == "loss" else 0
        if ours.shape != theirs.shape:
            return f"{ours.size} steps were reported, but {theirs.size} were taken"
        if (wrong := np.flatnonzero(~np.isclose(ours, theirs, tolerance, tolerance))).size:
            step = wrong[0]
            return f"{field} at step {step} is {ours[step]}, but NumPy gives {theirs[step]}"
    return None
