"""Runs the engine's tests that take the `device` fixture on the CUDA emulated GPU.

In the child process this module is also a pytest plugin, which leaves the other tests out.
"""

from pathlib import Path

import pytest

from tests import cuda_on_cpu

TESTS = Path(__file__).parents[1]


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "device" in item.fixturenames]


def run_on_emulated_gpu(*arguments):
    options = [
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-p",
        "tests.runtime.test_engine_on_emulated_gpu",
    ]
    child = cuda_on_cpu.run("-m", "pytest", *options, "--device", "cuda", *arguments, timeout=3000)
    assert child.returncode == 0, child.stdout[-8000:] + child.stderr[-4000:]


def test_a_checkpoint_moves_between_the_cpu_and_cuda():
    run_on_emulated_gpu(TESTS / "runtime" / "test_checkpoint.py", "-k", "moves_from_the_cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", ["formats", "frontend", "amp", "optim", "compiler", "runtime", "nn"]
)
def test_the_engine_on_cuda(folder):
    run_on_emulated_gpu(TESTS / folder, "-m", "not slow")


@pytest.mark.slow
def test_diagnosis_on_cuda():
    run_on_emulated_gpu(TESTS / "diagnosis" / "test_known_failures.py", "-m", "not slow")
