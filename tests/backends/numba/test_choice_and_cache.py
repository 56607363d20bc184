"""When Numba is used, and what becomes of its cache in a hostile folder."""

import os
import subprocess
import sys

import numpy as np
import pytest

import amptutor as flow
from amptutor.backends import CPU, runner_for
from amptutor.backends.numba.executable import NumbaRunner
from amptutor.runtime import compiled_step
from tests.engine import batch, bits, compilations, full_graph

SCRIPT = """
import sys, amptutor as flow
flow.config.cpu_kernels = "numba"
class Double(flow.nn.Graph):
    def build(self, x):
        return x * 2.0
print(Double()([1.0, 2.0]).tolist(), "numba" in sys.modules)
"""
COMPILED, CACHED = "[2.0, 4.0] True\n", "[2.0, 4.0] False\n"


def start(cache, script=SCRIPT):
    environment = os.environ | {"AMPTUTOR_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", script]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    return process.communicate()[0]


def test_processes_share_the_cache_and_mend_it(tmp_path):
    assert COMPILED in [output(process) for process in [start(tmp_path), start(tmp_path)]]
    assert output(start(tmp_path)) == CACHED
    first, second, third, *_ = sorted((tmp_path / "numba").iterdir())
    third.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-9])
    second.write_bytes(b"")
    assert output(start(tmp_path)) == COMPILED
    assert output(start(tmp_path)) == CACHED


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path):
    # Permissions would not stop root; a file in the folder's place stops everyone.
    (tmp_path / "file").touch()
    assert output(start(tmp_path / "file" / "cache")) == COMPILED


def work_of(sizes, rows):
    model = flow.models.MLP(sizes)
    graph = flow.nn.TrainGraph(
        model,
        flow.nn.functional.cross_entropy,
        flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        scaler=flow.amp.GradScaler(),
        amp=flow.float16,
    )
    return graph.explain(
        np.zeros((rows, sizes[0])), np.zeros(rows, int)
    )._step.compilation.training_work


def test_auto_leaves_the_lessons_to_numpy():
    flow.config.cpu_kernels = "auto"
    for sizes, rows in (
        ([64, 64, 64, 10], 32),
        ([64, *[32] * 6, 10], 512),
        ([64, 128, 128, 10], 256),
    ):
        assert runner_for(CPU, work_of(sizes, rows)) is CPU
    large = work_of([784, 256, 256, 10], 128)
    assert isinstance(runner_for(CPU, large), NumbaRunner)
    flow.config.cpu_kernels = "numpy"
    assert runner_for(CPU, large) is CPU


def test_auto_moves_a_long_run_to_numba_at_a_call_that_a_checkpoint_keeps(monkeypatch):
    monkeypatch.setattr(compiled_step, "LONG_RUN", 3)
    flow.config.cpu_kernels = "auto"
    graph = full_graph()
    traces, start = compilations(graph), graph.state_dict()

    def train(graph, steps):
        kernels = []
        for step in steps:
            graph(*batch(seed=step))
            kernels.append(graph._parts.executor.latest.kernels)
        return kernels

    assert train(graph, range(4)) == ["Numpy"] * 3 + ["Numba"]
    resumed = full_graph()
    resumed.load_state_dict(graph.state_dict())
    assert train(resumed, range(4, 12)) == train(graph, range(4, 12)) == ["Numba"] * 8
    assert bits(resumed.state_dict()) == bits(graph.state_dict())
    graph.load_state_dict(start)
    assert train(graph, range(1)) == ["Numpy"] and len(traces) == 1


def test_without_numba_numpy_serves(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    flow.config.cpu_kernels = "auto"
    assert runner_for(CPU, 10**9) is CPU
    with pytest.raises(ValueError, match="pip install numba"):
        flow.config.cpu_kernels = "numba"


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("cpu_kernels", "fast", ValueError),
        ("cpu_threads", 0, ValueError),
        ("kernels", "auto", AttributeError),
    ],
)
def test_settings_are_checked(name, value, error):
    with pytest.raises(error, match=name):
        setattr(flow.config, name, value)
