"""Notebooks choose the GPU where there is one. Here that is CuPy on the emulator, not a GPU."""

import pytest

from tests import cuda_on_cpu

pytestmark = pytest.mark.slow


def run_on_emulated_gpu(name, checks, **constants):
    code = f"""
from tests.tutorials.rebuild import find_notebooks
from tests.tutorials.running import Lesson
lesson = Lesson(*find_notebooks({name!r}), **{constants!r})
assert lesson.device == "cuda", lesson.device
{checks}
"""
    child = cuda_on_cpu.run("-c", code, timeout=900)
    assert child.returncode == 0, child.stdout + child.stderr


def test_the_how_to_keeps_its_claims():
    checks = """
from tests.tutorials import test_01_train_with_amp as claims
assert lesson.graph.device == lesson.baseline.device == "cuda"
for name, claim in vars(claims).items():
    if name.startswith("test_"):
        claim(lesson)
"""
    run_on_emulated_gpu("01", checks, STEPS_PER_SECOND=None)


def test_the_gpu_notebook_shows_the_launches_that_the_device_gets():
    checks = """
from amptutor.backends.cuda import describe_launches
graph = lesson.graphs["float16"]
loaded = describe_launches(graph._parts.executor.latest.launch_plan)
assert lesson.CudaView(graph.explain()).launches == loaded.launches
assert "tensor cores take" in " ".join(lesson.what_to_expect(lesson.wide).split())
"""
    run_on_emulated_gpu("10", checks, FULL_SIZE=False, STEPS=2, TIMED_STEPS=1, WIDTH=16, ROWS=8)
