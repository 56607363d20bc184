"""`amptutor doctor --full`: what it covers, and that its checks can fail."""

import itertools
import json
from functools import partial

import numpy as np
import pytest

import amptutor as flow
from amptutor.acceptance import matmuls, steps
from amptutor.backends.cuda import describe_launches
from tests import cuda_on_cpu
from tests.backends.cuda.launch_plans import gpu_plan_of

# What the lessons train on a GPU, with the shapes of their batches.
LESSONS = [
    (partial(flow.models.MLP, [64, 64, 64, 10]), (32, 64)),
    (partial(flow.models.MLP, [64, 128, 128, 10]), (256, 64)),
    (partial(flow.models.MLP, [512, 512, 512, 10]), (8192, 512)),
    (partial(flow.models.MLP, [8, 8, 8, 8, 2]), (64, 8)),
    (partial(flow.models.MLP, [1, 1]), (1, 1)),
    (flow.models.MaxoutNet, (32, 1, 8, 8)),
    (flow.models.SmallCNN, (32, 1, 8, 8)),
    (partial(flow.models.ResNet18, in_channels=1, num_classes=10), (256, 1, 64, 64)),
]


def gemms(launch_plan):
    return {each.name for each in describe_launches(launch_plan).launches if "gemm<" in each.source}


@pytest.mark.slow
def test_every_gemm_variant_of_the_lessons_is_checked():
    checked = set().union(*(gemms(case.launch_plan()) for case in matmuls.variants()))
    for (make, shape), amp in itertools.product(LESSONS, (None, flow.float16, flow.bfloat16)):
        model = make()
        sgd = flow.optim.SGD(model.parameters(), lr=0.1)
        graph = flow.nn.TrainGraph(model, flow.nn.functional.cross_entropy, sgd, amp=amp)
        plan = gpu_plan_of(graph, np.zeros(shape, np.float32), np.zeros(shape[0], np.int64))
        assert set() < gemms(plan) <= checked, (make, amp)


def test_every_shipped_model_is_checked():
    assert set(steps.EXAMPLES) == set(flow.models.__all__) - {"TransformerBlock"}  # a part of two


@pytest.mark.slow
def test_it_needs_only_numpy_ml_dtypes_and_cupy_and_finds_a_planted_bug(tmp_path):
    """A sample of the checks, since the emulator takes many minutes for all."""
    code = """
import sys
for name in ("anywidget graphviz IPython ipywidgets jupyterlab llvmlite matplotlib mpi4py numba "
             "pooch pygraphviz safetensors torch tqdm traitlets").split():
    sys.modules[name] = None
from amptutor import acceptance, doctor
from amptutor.backends.cuda import launches
from amptutor.cli import main

read = launches.read_kernel_file  # The bug: relu's gradient passes where it should not.
launches.read_kernel_file = lambda name: read(name).replace("lane]) <= 0", "lane]) < 0")
wanted = ("MLP, float16", "recipe mxfp8", "DLPack with CuPy", "DLPack with PyTorch")
every = acceptance.checks
acceptance.checks = lambda backend: [check for check in every(backend) if check[0] in wanted]
doctor._comparisons = lambda backend: []
sys.exit(main(["doctor", "--full", "--json", sys.argv[1]]))
"""
    child = cuda_on_cpu.run("-c", code, tmp_path / "report.json")
    assert "Failed: MLP, float16." in child.stdout, child.stdout + child.stderr
    *_, mlp, recipe, cupy, torch = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert "the update differs" in mlp["detail"] and child.returncode == 1
    assert [row["status"] for row in (recipe, cupy, torch)] == ["ok", "ok", "missing"]
