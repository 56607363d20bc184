"""Batches as data loaders make them, and models that compute their own loss."""

import collections
import dataclasses
import enum
import pathlib
import types
import warnings

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from tests.engine import FunctionGraph, compilations
from tests.runtime.guarded import Run, module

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


CLASSES = """
import collections, dataclasses, itertools, typing

gain, numbers = 1.0, itertools.count()
class Methods:
    factor = 1.0
    def scaled(self): return self.x * gain * self.factor
@dataclasses.dataclass
class Record(Methods):
    x: object
    step: int = 0
    def __post_init__(self): next(numbers)
    def __getitem__(self, index): return self.scaled()
class Named(typing.NamedTuple):
    x: object
    factor = 1.0
    scaled = Methods.scaled
class Items(Methods, dict):
    __getattr__ = dict.__getitem__
run = Methods()
run.step = 0
"""


@pytest.mark.parametrize("kind", ["Record", "Named", "Items"])
@pytest.mark.parametrize(
    "change", ["gain = 2.0", "{}.factor = 2.0", "{}.scaled = lambda self: self.x * 2"]
)
def test_the_class_of_a_batch_is_guarded(kind, change):
    cell = {"__name__": "__main__"}
    exec(CLASSES, cell)
    graph, batches = FunctionGraph(lambda batches: batches[0].scaled().sum()), (cell[kind](x=X),)
    assert graph(batches).item() == 2
    exec(change.format(kind), cell)
    assert graph(batches).item() == 4


@pytest.mark.filterwarnings("error")
def test_of_a_batchs_special_methods_only_those_count_that_build_may_call():
    cell = {"__name__": "__main__"}
    exec(f"{CLASSES}def build(batch): return batch[0].sum() * run.factor", cell)
    graph = FunctionGraph(cell["build"])
    for cell["run"].step in range(7):
        assert graph(cell["Record"](X)).item() == 2
    cell["gain"] = 2.0
    assert graph(cell["Record"](X)).item() == 4


@pytest.mark.parametrize("pack", [lambda mode: (mode,), lambda mode: {0: mode}])
def test_an_enum_of_texts_is_told_from_its_text(pack):
    fast = enum.StrEnum("Mode", "fast").fast
    graph = FunctionGraph(lambda x, modes: x.sum() * (1 + (modes[0] is fast)))
    assert [graph(X, pack(mode)).item() for mode in ("fast", fast)] == [2, 4]


def test_an_unread_list_of_such_enums_is_a_label():
    graph = FunctionGraph(lambda batch: batch["x"].sum())
    traces = compilations(graph)
    for source in enum.StrEnum("Source", "web book news"):
        graph({"x": X, "sources": [source]})
    assert len(traces) == 1


class ByGetattr(dict):
    __slots__ = ()
    __getattr__ = dict.__getitem__


class Mirrored(collections.OrderedDict):
    def __init__(self, *, x):
        super().__init__(x=x)
        self.x = x


class OwnNamespace(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class Encoding(collections.UserDict):
    def __init__(self, *, x):
        super().__init__(x=x)
        self.offsets, self.words, self.number = [[0], [0, 1]], {object()}, float(x[0])
        self.weights, self.mask = x + 1, None

    def __getattr__(self, name):
        if name not in self.data:
            raise AttributeError(name)
        return self.data[name]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [ByGetattr, Mirrored, OwnNamespace, Encoding])
def test_a_subclass_of_dict_keeps_its_class(kind):
    model = module(lambda self, batch: (batch.x + batch["x"]).sum() * isinstance(batch, kind))
    graph = Run(model)
    traces = compilations(graph)
    assert [graph(kind(x=X * n)).item() for n in range(7)] == [*range(0, 28, 4)]
    assert len(traces) == 1
    assert flow.diagnose(graph, kind(x=X)).verdict == "healthy"


@pytest.mark.filterwarnings("error")
def test_what_it_holds_beside_its_items_is_followed_once_build_reads_it():
    graph = FunctionGraph(lambda batch: batch.weights.sum() * (batch.mask is None))
    assert [graph(Encoding(x=X * n)).item() for n in range(7)] == [*range(2, 16, 2)]
    assert flow.diagnose(graph, Encoding(x=X)).verdict == "healthy"
    graph = FunctionGraph(lambda batch: batch.x.sum() * batch.number)
    assert [graph(Encoding(x=X * n)).item() for n in (1, 2)] == [2, 8]
    graph = FunctionGraph(lambda batch: batch["x"].sum() + batch["missing"])
    assert graph(collections.defaultdict(lambda: 1, x=X)).item() == 3


@pytest.mark.parametrize("base", [dict, collections.UserDict])
@pytest.mark.parametrize("method", ["__getitem__", "__setitem__"])
def test_a_class_that_converts_its_items_does_not_get_tracers(base, method):
    def build(batch):
        batch["x"] = batch["x"] * 2
        return batch["x"].sum()

    methods = {
        "__getitem__": lambda self, key: np.asarray(base.__getitem__(self, key)),
        "__setitem__": lambda self, key, value: base.__setitem__(self, key, np.asarray(value)),
    }
    kind = type("Arrays", (base,), {method: methods[method]})
    assert FunctionGraph(build)(kind(x=X)).item() == 4


@pytest.mark.filterwarnings("error")
def test_items_that_are_loaded_on_access_are_inputs():
    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            return X * int(self.data[key])

    graph = FunctionGraph(lambda batch: batch["x"].sum())
    assert [graph(Lazy(x=str(n))).item() for n in range(7)] == [*range(0, 14, 2)]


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
