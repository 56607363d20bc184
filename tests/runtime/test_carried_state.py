"""State that `forward` keeps in Python is followed or warned of, and looking never changes it."""

import functools

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from tests.engine import compilations
from tests.runtime.guarded import Run, X, module, three_calls

pytestmark = pytest.mark.filterwarnings("error")


def counting(self, x):
    self.t += 1
    return x * self.t


def on_first_use(self, x):
    if self.table is None:
        self.table = flow.arange(1.0).cos()
    return x * self.table


def from_the_first_batch(self, x):
    if not self.ready:
        self.mean.copy_(x)
        self.ready = True
    return x - self.mean


def stashing(self, x):
    self.calls += 1
    self.extra = x * 2
    self.seen.append(x)
    return x + self.extra


def normalizing():
    model = module(from_the_first_batch, ready=False)
    model.register_buffer("mean", flow.zeros(1))
    return model


def test_a_python_counter_is_followed_and_is_said_to_be_slow():
    graph = Run(module(counting, t=0))
    with pytest.warns(UserWarning, match=r"model\.t keeps changing(.|\n)*x \* self\.t") as heard:
        assert three_calls(graph) + three_calls(graph) == [1, 2, 3, 4, 5, 6]
    assert len(heard) == 1


def test_a_table_made_on_first_use_serves_other_shapes_and_eager_code():
    graph = Run(module(on_first_use, table=None))
    assert three_calls(graph) == [1, 1, 1]
    assert graph(np.ones(2, "f")).tolist() == [1, 1] and graph.model(X).item() == 1


def test_a_flag_makes_only_the_first_call_differ():
    graph = Run(normalizing())
    assert [graph(X * value).item() for value in (5, 6, 7)] == [0, 1, 2]
    graph.model.ready = False
    assert [graph(X * value).item() for value in (1, 3)] == [0, 2]


def test_values_that_are_only_kept_for_later_cost_no_compilation():
    graph = Run(module(stashing, calls=0, extra=None, seen=[]))
    traces = compilations(graph)
    assert three_calls(graph) + three_calls(graph) == [3] * 6 and len(traces) == 1


def from_none(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h


def in_a_tuple(self, x):
    self.h = (self.h[0] + x,)
    return self.h[0]


def in_a_list(self, x):
    self.h.append(x)
    return sum(self.h)


@pytest.mark.parametrize(
    ("forward", "start"),
    [(from_none, None), (from_none, 0.0), (in_a_tuple, (X * 0,)), (in_a_list, [])],
)
def test_a_tensor_that_is_carried_from_call_to_call_warns_once_at_its_line(forward, start):
    graph = Run(module(forward, h=start))
    with pytest.warns(
        UserWarning, match=r"carries graph\.model\.h(.|\n)*test_carried_state"
    ) as heard:
        assert three_calls(graph) == [1, 1, 1]
    assert len(heard) == 1


def test_a_state_that_is_reset_before_each_call_is_not_carried():
    graph = Run(module(from_none, h=None))
    traces = compilations(graph)
    for value in range(8):
        graph.model.h = None
        assert graph(X * value).item() == value
    assert len(traces) == 1


@pytest.mark.parametrize("look", [nn.Graph.explain, flow.diagnose])
@pytest.mark.parametrize(
    "make",
    [
        normalizing,
        lambda: module(counting, t=0),
        lambda: module(on_first_use, table=None),
        lambda: module(stashing, calls=0, seen=[]),
        lambda: module(in_a_list, h=[]),
    ],
)
def test_looking_leaves_the_model_as_it_was(make, look):
    model = make()
    before = repr(vars(model))
    look(Run(model), X)
    assert repr(vars(model)) == before


TALLIES = """
import amptutor as flow, numpy as np

class Slotted:
    __slots__ = ("calls",)
class Base(flow.nn.Module):
    calls, log, totals = 0, [], np.zeros(2)
class Net(Base):
    steps = 0
    def __init__(self):
        super().__init__()
        self.counts, self.sums, self.seen = np.zeros(2), {"a": np.zeros(2)}, []
        self.slotted = Slotted()
        self.slotted.calls = 0
    def tallies(self):
        own = self.counts, self.sums, self.seen, self.slotted.calls
        return repr((Net.steps, Net.calls, Net.log, Net.totals, own))
"""


@pytest.mark.parametrize("look", [nn.Graph.explain, flow.diagnose])
@pytest.mark.parametrize(
    "line",
    [
        "self.counts[0] += 1",
        "self.counts[0] = 1",
        "self.counts += 1",
        "self.sums['a'] += 1",
        "self.seen += [1]",
        "self.slotted.calls += 1",
        "Net.steps += 1",
        "Net.calls += 1",
        "self.__class__.steps += 1",
        "self.log.append(1)",
        "Net.totals[0] += 1",
        "Base.totals += 1",
    ],
)
def test_looking_takes_back_what_forward_only_counts(line, look):
    cell = {"__name__": "__main__"}
    exec(f"{TALLIES}    def forward(self, x):\n        {line}\n        return x", cell)
    graph = Run(cell["Net"]())
    before = graph.model.tallies()
    look(graph, X)
    assert graph.model.tallies() == before
    assert three_calls(graph) + three_calls(graph) == [1] * 6 and graph.model.tallies() != before


@pytest.mark.parametrize("size", [None, 8])
def test_a_table_in_a_functions_cache_serves_later_traces_and_eager_code(size):
    table = functools.lru_cache(size)(lambda length: flow.arange(length).float().cos())
    graph = Run(module(lambda self, x: x * table(1)))
    graph.explain(X)
    assert graph(X).item() == 1 and graph.model(X).item() == 1


@pytest.mark.parametrize("make", [lambda kind: kind, lambda kind: kind()])
def test_explain_takes_back_a_table_that_it_made_outside_the_model(make):
    store = make(type("Store", (), {}))

    def forward(self, x):
        if not hasattr(store, "table"):
            store.table = flow.arange(1.0).cos()
        return x * store.table

    Run(module(forward)).explain(X)
    assert not hasattr(store, "table")


def test_a_table_that_is_drawn_on_first_use_is_no_frozen_draw():
    def forward(self, x):
        if self.table is None:
            self.table = np.random.rand(1).astype("f")
        return x * self.table

    graph = Run(module(forward, table=None))
    for _ in range(2):
        assert three_calls(graph) == [graph.model.table.item()] * 3
        graph.model.table = None
