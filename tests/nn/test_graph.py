"""What a graph takes and returns, and what it shows of itself."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

import amptutor as flow
from amptutor import nn
from tests.engine import FunctionGraph, batch, bits, classifier, full_graph

X, Y = batch()
FORMS = {
    "float64": (X.astype(np.float64), Y),
    "Fortran order": (np.asfortranarray(X), Y),
    "strided": (np.repeat(X[::-1], 2, axis=1)[::-1, ::2], np.repeat(Y, 2)[::2]),
    "big-endian": (X.astype(">f4"), Y.astype(">i4")),
    "read-only": (np.broadcast_to(X, X.shape), Y),
    "lists": (X.tolist(), Y.tolist()),
    "lists of rows": (list(X), list(Y)),
    "tensors": (flow.tensor(X), flow.tensor(Y)),
    "PyTorch's": (torch.tensor(X, requires_grad=True), torch.tensor(Y)),
    **{
        f"{kind} labels": (X, Y.astype(kind))
        for kind in (f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64))
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_inputs_just_work(form, device):
    graph = classifier(device)
    start = graph.state_dict()
    expected = bits([graph(X, Y), graph.state_dict()])
    graph.load_state_dict(start)
    loss = graph(*FORMS[form])
    assert loss.device == device and bits([loss, graph.state_dict()]) == expected
    x, y = FORMS[form]
    if form not in ("lists", "lists of rows", "tensors") or device == "cpu":
        eager = nn.functional.cross_entropy(graph.model(x), y)
        assert eager.item() == pytest.approx(graph(X, Y).item(), rel=5e-3)


def test_a_shorter_last_batch(device):
    graph = classifier(device, amp=None)
    run = flow.record(graph)
    for x, y in flow.data.Dataset(x=X, y=Y).batches(batch_size=7, epochs=2):
        expected = nn.functional.cross_entropy(graph.model(x), y)
        assert graph(x, y).item() == pytest.approx(expected.item(), rel=1e-5)
    assert run.updates.tolist() == [1, 2, 3, 4]


class Pair(NamedTuple):
    first: object
    second: object


def test_tuples_dicts_and_keywords_go_in_and_come_out():
    def build(pair, *, extra, flag=None):
        total = pair.first + pair.second["b"] + extra[0]
        return {"total": total, "both": Pair(total, [extra[1], flag]), "name": "text"}

    found = FunctionGraph(build)(Pair([1.0], {"b": np.ones(1)}), extra=(flow.ones(1), [5]), flag=2)
    total = flow.tensor([3.0])
    assert found["both"].first.item() == 3 and found["name"] == "text"
    assert bits([found["total"], found["both"].second]) == bits([total, [flow.tensor([5]), 2]])


def test_only_a_float64_tensor_stays_float64():
    graph = FunctionGraph(lambda x: x @ x, amp=flow.float16)
    assert graph(np.ones(2)).dtype is flow.float32
    assert graph(flow.tensor(np.ones(2))).dtype is flow.float64


def test_train_graph_passes_all_but_the_last_argument_to_the_model():
    class Product(nn.Linear):
        def forward(self, a, b):
            return super().forward(a * b)

    model = Product(4, 3)
    expected = nn.functional.cross_entropy(model(X, X), Y)
    graph = nn.TrainGraph(model, nn.CrossEntropyLoss(), flow.optim.SGD(model.parameters()))
    assert graph(X, X, Y).item() == pytest.approx(expected.item())


def test_a_buffer_written_in_build_is_written_on_each_call(device):
    counter = nn.Module()
    counter.register_buffer("total", flow.zeros(1, device=device))

    def build(x):
        counter.total += x
        return counter.total

    graph = FunctionGraph(build, counter=counter)
    assert [graph([2.0]).item() for _ in range(3)] == [2, 4, 6] and counter.total.item() == 6


def test_repr_shows_modules_config_and_dtypes():
    graph = full_graph()
    assert graph.training and not graph.is_compiled and not FunctionGraph(abs).training
    for part in (
        "training, on cpu",
        "amp=float16",
        "(1): BatchNorm1d(",
        "AdamW",
        "WarmUpLR",
        "GradScaler(scale=1048576.0",
        "5 float32",
    ):
        assert part in repr(graph)
    graph(X, Y)
    assert graph.is_compiled
    assert "(inputs): float32[8, 4], int64[8]" in repr(graph)
    assert "(ops): 5 float16, 1 float32; 5 casts" in repr(graph)


@pytest.mark.parametrize("level", range(4))
def test_debug_prints_more_at_each_level_once_for_each_compilation(level, capsys):
    graph = classifier()
    graph(X, Y)
    graph.debug(v_level=level)
    graph(X, Y)
    graph(X, Y)
    graph.debug(v_level=-1)
    graph(X[:2], Y[:2])
    text = capsys.readouterr().out
    parts = ("TrainGraph compiled for", "model.fc1/linear_0  ", "Stage train_step", "Stage traced")
    assert [part in text for part in parts] == [number <= level for number in range(4)]
    assert text.count(parts[0]) == 1
