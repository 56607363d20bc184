"""Batches as data loaders make them, and models that compute their own loss."""

import dataclasses
import pathlib
import types
import warnings

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from tests.engine import FunctionGraph, compilations

X = np.ones(2, np.float32)


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: np.ndarray
    path: object = None


LABELS = [
    lambda n: [f"{n}.png", "b.png"],
    lambda n: f"{n}.png",
    lambda n: np.array([f"{n}.png"]),
    lambda n: [pathlib.Path(str(n))],
    lambda n: [(f"{n}", "a"), ("b", "c")],
]


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("kind", [Batch, types.SimpleNamespace, dict])
def test_new_labels_compile_nothing(kind, label):
    graph = FunctionGraph(lambda b: (b["x"] if isinstance(b, dict) else b.x).sum())
    traces = compilations(graph)
    with warnings.catch_warnings(action="error"):
        assert [graph(kind(x=X * n, path=label(n))).item() for n in range(7)] == [*range(0, 14, 2)]
    assert len(traces) == 1
    assert flow.diagnose(graph, kind(x=X, path=label(0))).verdict == "healthy"


def swallowing(text):
    try:
        return text.startswith("d")
    except Exception:
        return False


@pytest.mark.parametrize(
    "is_double",
    [
        lambda task: task == "double",
        lambda task: task in ("double", "twice"),
        lambda task: {"double": True}.get(task, False),
        lambda task: isinstance(task, str) and len(task) > 4,
        lambda task: "".join([task]) == "double",
        swallowing,
    ],
)
def test_a_label_that_build_reads_is_followed(is_double):
    graph = FunctionGraph(lambda batch: batch["x"].sum() * (1 + is_double(batch["task"])))
    tasks = ["once", "double", "once"]
    results = [graph({"x": X, "task": t, "path": [str(n)]}).item() for n, t in enumerate(tasks)]
    assert results == [2, 4, 2]


def test_a_batch_comes_back_with_its_labels():
    graph = FunctionGraph(lambda batch: dataclasses.replace(batch, x=batch.x * 2))
    for path in ("a", "b"):
        returned = graph(Batch(X, path))
        assert (returned.x.tolist(), returned.path) == ([2, 2], path)


class OwnLoss(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.w, self.pack = nn.Parameter([0.0]), pack

    def forward(self, x, labels=None):
        return self.pack((self.w * x - labels).square().mean())


@pytest.mark.parametrize(
    "pack",
    [
        lambda v: v,
        lambda v: (v, v * 2),
        lambda v: {"loss": v},
        lambda v: types.SimpleNamespace(loss=v),
    ],
)
def test_a_model_that_returns_its_own_loss(pack):
    model = OwnLoss(pack)
    graph = nn.TrainGraph(model, optimizer=flow.optim.SGD(model.parameters(), lr=0.25))
    assert [graph(X, labels=X).item(), graph(x=X, labels=X).item()] == [1, 0.25]


def test_a_model_that_does_not():
    model = nn.Linear(2, 2)
    sgd = flow.optim.SGD(model.parameters())
    with pytest.raises(flow.GraphError, match=r"returned a float32\[2\].*loss_fn"):
        nn.TrainGraph(model, None, sgd)(X)
    with pytest.raises(TypeError, match="optimizer=optimizer"):
        nn.TrainGraph(model, sgd)
