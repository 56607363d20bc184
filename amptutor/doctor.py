"""`amptutor doctor`: says what works here, and gives the command that fixes each lack.

On a GPU it also runs every primitive and a short training, and compares them with NumPy.
`--full` adds the checks of `amptutor.acceptance`.
"""

import importlib
import importlib.metadata
import json
import platform
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

import amptutor as flow
from amptutor.backends import get_backend
from amptutor.backends.base import Backend
from amptutor.backends.cuda import comparison, discovery
from amptutor.formats.dtypes import HALVES, DType, float32
from amptutor.observe.recording import Recording
from amptutor.support.config import config
from amptutor.support.errors import DeviceError
from amptutor.support.files import replacing

# One unit in the last place of a loss between 1 and 2.
LOSS_TOLERANCE = {half: half.format.epsilon for half in HALVES}
_COMMAND = [sys.executable, "-m", "amptutor", "doctor"]


class CheckResult(NamedTuple):
    """Something "missing" limits what can be done here. Something that "FAILED" is wrong."""

    status: Literal["ok", "missing", "FAILED"]
    subject: str
    detail: str
    seconds: float = 0.0
    figures: dict[str, float] | None = None  # of a benchmark: the seconds that a step takes


# A subject, and a function that gives None if all agrees, else the difference or a whole result.
Check = tuple[str, Callable[[], str | CheckResult | None]]
MoreChecks = Callable[[Backend], Iterable[Check]] | None


def main(more_checks: MoreChecks = None, *, json_path: str | None = None) -> int:
    """Prints the findings. Returns 1 if a GPU cannot be used or differs from NumPy, else 0.

    With `more_checks`, having no GPU is a failure too, since nothing has been accepted then.
    """
    start = time.perf_counter()
    results: list[CheckResult] = []

    def save(*, is_finished: bool) -> None:
        if json_path is not None:
            passed = is_finished and all(result.status != "FAILED" for result in results)
            report = {"full": more_checks is not None, "finished": is_finished, "passed": passed}
            checks = [result._asdict() for result in results]
            with replacing(json_path) as file:
                file.write_text(json.dumps({**report, "checks": checks}, indent=2) + "\n")

    save(is_finished=False)  # A bad path fails now, and a crash keeps what has been found.
    for result in examine(more_checks):
        print(f"{result.status:8}{result.subject:25} {result.detail}", flush=True)
        results.append(result)
        save(is_finished=False)
    save(is_finished=True)
    failed = [result.subject for result in results if result.status == "FAILED"]
    if more_checks is not None:
        passed = sum(result.status == "ok" for result in results)
        print(f"\n{passed} of {len(results)} ok, in {time.perf_counter() - start:.0f} s.", end="")
        print(f" Failed: {'; '.join(failed)}." if failed else "")
    if failed:
        print(f'\n{len(failed)} FAILED. Until that is fixed, use device="cpu".')
    return int(bool(failed))


def examine(more_checks: MoreChecks = None) -> Iterator[CheckResult]:
    yield CheckResult("ok", "Python", f"{platform.python_version()} at {sys.executable}")
    if more_checks is not None:
        yield CheckResult("ok", "System", platform.platform())
        yield _packages("Arrays", ["numpy", "ml_dtypes"])
    yield _graphviz()
    yield _packages("Jupyter", ["jupyterlab", "ipywidgets", "anywidget"])
    yield from _gpu(more_checks)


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


def _gpu(more_checks: MoreChecks) -> Iterator[CheckResult]:
    driver = discovery.driver_version()
    try:
        yield CheckResult("ok", "CuPy", discovery.import_cupy(driver).__version__)
    except DeviceError:
        command = discovery.cupy_command(driver)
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
        is_absent = isinstance(error, discovery.NoGpuError) and more_checks is None
        yield CheckResult("missing" if is_absent else "FAILED", "GPU", str(error))
        return
    yield CheckResult("ok", "GPU", backend.describe())
    yield CheckResult("ok", "NVRTC", "{}.{}".format(*discovery.nvrtc_version()))
    yield from _run_checks(backend, more_checks, first=0)


def _run_checks(backend: Backend, more_checks: MoreChecks, first: int) -> Iterator[CheckResult]:
    checks = [*_comparisons(backend), *(more_checks(backend) if more_checks else ())]
    for number, check in enumerate(checks[first:], start=first):
        yield (result := _compare(*check))
        if result.status == "FAILED" and not _responds(backend):
            yield from _in_new_process(number + 1, is_full=more_checks is not None)
            return


def _responds(backend: Backend) -> bool:
    """After some faults, such as a bad address, every later call of the process fails."""
    try:
        backend.download(backend.upload(np.zeros(1), float32), float32)
    except DeviceError:
        return False
    return True


def _in_new_process(first: int, *, is_full: bool) -> Iterator[CheckResult]:
    command = [*_COMMAND, *["--full"] * is_full, f"--resume-at={first}"]
    folder = Path(flow.__file__).parents[1]  # A checkout need not be installed.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as child:
        rows = (line for line in child.stdout or () if line.startswith('["'))
        yield from (CheckResult(*json.loads(row)) for row in rows)
    if child.returncode:
        detail = f"They did not finish: their process ended with status {child.returncode}."
        yield CheckResult("FAILED", "the remaining checks", detail)


def resume(first: int, more_checks: MoreChecks) -> int:
    """The other side of `_in_new_process`."""
    for result in _run_checks(get_backend("cuda"), more_checks, first):
        print(json.dumps(result), flush=True)
    return 0


def _comparisons(backend: Backend) -> Iterator[Check]:
    for case in comparison.one_of_each():
        yield case.name, partial(case.difference, backend)
    for dtype in LOSS_TOLERANCE:
        yield f"training in {dtype}", partial(training_difference, backend.device, dtype)


def _compare(subject: str, check: Callable[[], str | CheckResult | None]) -> CheckResult:
    start, kernels = time.perf_counter(), config.cpu_kernels
    # A back end that distrusts the tensor cores warns, and then gives the right results.
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", category=RuntimeWarning)
        try:
            config.cpu_kernels = "numpy"  # The reference, and it has nothing to compile.
            outcome = check()
        except DeviceError as error:
            outcome = str(error)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            outcome = (
                f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})"
            )
        finally:
            config.cpu_kernels = kernels
    problems = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    if problem := outcome if isinstance(outcome, str) else " ".join(problems):
        outcome = CheckResult("FAILED", subject, problem)
    elif not isinstance(outcome, CheckResult):
        outcome = CheckResult("ok", subject, "agrees with NumPy")
    return outcome._replace(subject=subject, seconds=round(time.perf_counter() - start, 2))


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
