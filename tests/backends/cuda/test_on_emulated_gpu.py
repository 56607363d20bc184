"""Runs the tests that need a device in child processes, where CuPy sees the emulator."""

from pathlib import Path

import pytest

from tests import cuda_on_cpu

HERE = Path(__file__).parent
TESTS = HERE.parents[1]
ON_DEVICE = HERE / "on_device"
KERNELS = ON_DEVICE / "test_kernels.py"


def run_pytest(*arguments, options=(), **settings):
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *arguments]
    child = cuda_on_cpu.run(*options, *command, timeout=3000, **settings)
    assert child.returncode == 0, child.stdout[-8000:] + child.stderr[-4000:]


def test_the_back_end_as_sm_80():
    run_pytest(ON_DEVICE, "-m", "not slow and not gpu", arch="sm_80")


def test_the_kernels_as_sm_75_with_threads_in_reverse():
    run_pytest(KERNELS, "-m", "not slow", arch="sm_75", options=["--reverse"])


@pytest.mark.slow
def test_all_of_the_back_end_as_sm_75():
    run_pytest(ON_DEVICE, "-m", "not gpu", arch="sm_75")


@pytest.mark.slow
def test_all_of_the_back_end_under_the_sanitizers():
    run_pytest(ON_DEVICE, "-m", "not gpu", arch="sm_80", sanitize=True)


def plant(*, file, old, new, occurrence=1, sanitize=False):
    return cuda_on_cpu.run(HERE / "planted.py", file, old, new, str(occurrence), sanitize=sanitize)


@pytest.mark.parametrize(
    ("file", "occurrence"),
    [
        ("reduce", 1),
        pytest.param("loading", 1, marks=pytest.mark.slow),
        *(pytest.param("gemm", number, marks=pytest.mark.slow) for number in (1, 2)),
    ],
)
def test_a_missing_barrier_is_caught(file, occurrence):
    child = plant(file=file, old="__syncthreads();", new="", occurrence=occurrence)
    assert child.stdout.startswith("caught by"), child.stdout + child.stderr


@pytest.mark.slow
def test_an_overrun_that_changes_no_result_is_caught_by_the_sanitizers():
    """The row beyond an operand's last feeds only sums that are never stored."""
    child = plant(file="loading", old="row < length", new="row <= length", sanitize=True)
    assert "AddressSanitizer: heap-buffer-overflow" in child.stderr, child.stdout + child.stderr


def test_a_harmless_change_is_not_caught():
    child = plant(file="reduce", old="#pragma unroll 1", new="")
    assert child.stdout == "no failure\n", child.stderr


def test_a_second_process_finds_its_kernels_on_disk(tmp_path):
    code = """
import sys
from cupy.cuda import compiler
from amptutor.backends import get_backend
from tests import cuda_on_cpu
from tests.backends.cuda.launch_plans import Accumulator
compiler._kernel_cache_backend = type(compiler._kernel_cache_backend)(sys.argv[1])
Accumulator(get_backend("cuda"))
print(cuda_on_cpu.installed_device().counts.compilations)
"""
    first, second = (cuda_on_cpu.run("-c", code, tmp_path) for _ in range(2))
    assert (first.stdout, second.stdout) == ("2\n", "0\n"), first.stderr + second.stderr


@pytest.mark.slow
@pytest.mark.xdist_group("op table")  # A group starts early, and this is the longest test.
def test_the_whole_op_table():
    run_pytest(TESTS / "ops" / "test_table.py", "--device", "cuda", arch="sm_80")


@pytest.mark.slow
@pytest.mark.xdist_group("op table")
def test_the_op_tables_tensor_core_rows_as_sm_75():
    """The kernels of all other rows have the same source for every capability."""
    rows = "matmul or linear or conv or attention"
    run_pytest(TESTS / "ops" / "test_table.py", "--device", "cuda", "-k", rows, arch="sm_75")


@pytest.mark.slow
def test_a_step_of_resnet_50():
    run_pytest(TESTS / "models" / "test_resnet_on_a_device.py", "--device", "cuda", arch="sm_80")
