"""The tests in on_device/ need a device: a GPU, with `--device cuda`, or the emulated GPU.

Without one they are not collected here, and test_on_emulated_gpu.py runs them in child processes.
"""

import pytest

from amptutor.backends import get_backend
from tests import cuda_on_cpu


def pytest_ignore_collect(collection_path, config):
    has_device = cuda_on_cpu.installed_device() or config.getoption("--device", "cpu") != "cpu"
    if collection_path.parent.name != "on_device":
        return None
    if collection_path.name == "test_emulated_gpu_only.py":
        return cuda_on_cpu.installed_device() is None or None
    return not has_device or None


@pytest.fixture
def backend():
    return get_backend("cuda")


@pytest.fixture
def emulated_gpu():
    return cuda_on_cpu.installed_device()
