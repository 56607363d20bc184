"""After any change to what `build` reads, a graph call gives what eager code would, or warns."""

import io
import logging
import weakref

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from tests.engine import FunctionGraph, compilations, minimizing
from tests.runtime.guarded import Run, X, module, three_calls

pytestmark = pytest.mark.filterwarnings("error")
NOTEBOOK = """
import amptutor as flow, functools, numpy as np, os, types

gain, table, config = 1.0, np.ones(1, "f"), {"gain": 1.0, "step": 0, "deep": [{"gain": 1.0}]}
helpers = types.ModuleType("helpers")
helpers.gain = 1.0
def activation(x, gain=1.0): return x * gain
def make(gain):
    def scaled(x): return x * gain
    def change():
        nonlocal gain
        gain = 2.0
    return scaled, change
scaled, change_closure = make(1.0)
@flow.no_grad()
def decorated(x): return x * inner_gain
inner_gain = partial_gain = op_gain = 1.0
bound = functools.partial(lambda x, y: x * y * partial_gain, y=1.0)
op = flow.custom_op("guarded", lambda x: x, lambda grad, x: grad)

class Slotted:
    __slots__ = ("gain",)
class Settings:
    temperature = 1.0
    @property
    def inverse(self): return 1 / self.temperature
    def apply(self, x): return x * self.inverse
class Base(flow.nn.Module):
    factor = 1.0
    def helper(self, x): return x
class Net(Base):
    def __init__(self):
        super().__init__()
        self.settings, self.mask, self.gains = Settings(), np.ones(1, "f"), [1.0]
        self.slotted, self.names, self.history = Slotted(), {"a"}, []
        self.slotted.gain, self.layers = 1.0, [flow.nn.LeakyReLU(1.0)]
    def forward(self, x):
        x = op(bound(decorated(scaled(activation(self.helper(x)))))) * gain * table * self.factor
        x = self.settings.apply(x) * self.mask * sum(self.gains) * self.slotted.gain
        x = -self.layers[0](-x) * len(self.names) * helpers.gain
        return x * config["gain"] * config["deep"][0]["gain"] * float(os.environ.get("GAIN", 1))
model = Net()
"""
CHANGES = [
    "gain = 2.0",
    "table[0] = 2",
    "config['gain'] = 2.0",
    "config['deep'][0]['gain'] = 2.0",
    "helpers.gain = 2.0",
    "os.environ['GAIN'] = '2'",
    "def activation(x): return x * 2",
    "activation.__defaults__ = (2.0,)",
    "activation.__code__ = (lambda x, gain: x * 2).__code__",
    "change_closure()",
    "inner_gain = 2.0",
    "partial_gain = 2.0",
    "op = flow.custom_op('guarded', lambda x: x * 2, lambda grad, x: grad * 2)",
    "Base.factor = 2.0",
    "Net.factor = 2.0",
    "model.factor = 2.0",
    "Net.helper = lambda self, x: x * 2",
    "Net.forward = lambda self, x: x * 2",
    "model.forward = lambda x: x * 2",
    "Settings.temperature = 0.5",
    "model.settings.temperature = 0.5",
    "Settings.inverse = property(lambda self: 2.0)",
    "model.slotted.gain = 2.0",
    "model.mask *= 2",
    "model.gains.append(1.0)",
    "model.gains[0] = 2.0",
    "model.names.add('b')",
    "model.layers[0].negative_slope = 2.0",
]


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    namespace = {"__name__": "__main__"}
    exec(NOTEBOOK, namespace)
    yield namespace
    flow.ops.CUSTOM.pop("guarded")


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(notebook, change):
    graph = Run(notebook["model"])
    assert three_calls(graph) == [1, 1, 1]
    exec(change, notebook)
    assert three_calls(graph) == [2, 2, 2] and notebook["model"](X).item() == 2


SETTINGS = """
import amptutor as flow, array, collections, contextvars, enum, functools, os, types, weakref

class Plain:
    gain = 1.0
    def _set(self, value): self.gain = value * gain
    doubled = property(None, _set)
class Doubling:
    gain = 2.0
class Attributes(dict):
    __getattr__ = dict.get
@functools.singledispatch
def dispatched(x): return 0
dispatched.register(int, lambda x: gain)
gain, name, config, table = 1.0, "gain", Plain(), {"gain": 1.0}
reference, view, proxy = weakref.ref(config), table.values(), types.MappingProxyType(table)
helpers, easy, listed = types.ModuleType("helpers"), Attributes(ndim=1), collections.UserList([1])
numbers, variable = array.array("f", [1]), contextvars.ContextVar("gain", default=1.0)
helpers.gain = 1.0
class Mode(str, enum.Enum):
    FAST = "fast"
    def factor(self): return gain
mode, modes, by_class, by_pair = Mode.FAST, [Mode.FAST], {Plain: 0}, {(config, 0): 0}
sgd = flow.optim.SGD([{"params": [flow.nn.Parameter([1.0])], "name": "a"}], weight_decay=1.0)
schedule, group = flow.optim.lr_scheduler.StepLR(sgd, 1), sgd.param_groups[0]
train = flow.data.Dataset([1.0], [0])
train.gain = 1.0
"""


@pytest.mark.parametrize(
    ("lines", "change"),
    [
        ("gain = config.gain\n return x * gain", "config.gain = 2.0"),
        ("gain = config.gain * 2 - 1\n return x * gain", "config.gain = 1.5"),
        ("self.leaky.negative_slope = config.negative_slope\n return -self.leaky(-x)", ""),
        ("config.doubled = 1.0\n return x * config.gain", "gain = 2.0"),
        ("return x * config.gain", "config.__class__ = Doubling"),
        ("return x * reference().gain", "config.gain = 2.0"),
        ("return x * getattr(config, 'extra', 1)", "config.extra = 2.0"),
        ("return x * getattr(config, 'ga' + name[2:])", "config.gain = 2.0"),
        ("return x * getattr(helpers, name)", "helpers.gain = 2.0"),
        ("return x * globals()[name]", "gain = 2.0"),
        ("return x * eval('gain * 1')", "gain = 2.0"),
        ("return x * easy.ndim", "easy['ndim'] = 2"),
        ("return x * sum(view)", "table['gain'] = 2.0"),
        ("return x * proxy['gain']", "table['gain'] = 2.0"),
        ("return x * listed[0]", "listed[0] = 2"),
        ("return x * numbers[0]", "numbers[0] = 2"),
        ("return x * variable.get()", "variable.set(2.0)"),
        ("return x * dispatched(0)", "gain = 2.0"),
        ("return x * float(os.getenv('GAIN'))", "os.environ['GAIN'] = '2'"),
        ("return x * mode.factor()", "gain = 2.0"),
        ("return x * modes[0].factor()", "gain = 2.0"),
        ("return x * Mode.FAST.factor()", "gain = 2.0"),
        ("return x * sum(kind.gain for kind in by_class)", "Plain.gain = 2.0"),
        ("return x * sum(key.gain for key, _ in by_pair)", "config.gain = 2.0"),
        ("return x * sgd.param_groups[0]['weight_decay']", "group['weight_decay'] = 2.0"),
        ("return x * group.get('weight_decay')", "group['weight_decay'] = 2.0"),
        ("return x * len(group['name'])", "group['name'] = 'ab'"),
        ("return x * len(sgd.param_groups)", "sgd.add_param_group({'params': flow.ones(1)})"),
        ("return x * schedule.step_size", "schedule.step_size = 2"),
        ("return x * train.gain", "train.gain = 2.0"),
        ("return x * getattr(train, 'extra', 1)", "train.extra = 2.0"),
        ("return x * train.x", "train.x[0] = 2"),
        ("return x * len(train)", "train.x = train.x.repeat(2)"),
        ("if gain == 1:\n  print()\n else:\n  x = x * 2\n return x", "gain = 2.0"),
        ("if gain == 1:\n  print()\n  return x\n return x * 2", "gain = 2.0"),
    ],
)
def test_a_change_is_followed_however_it_is_read(lines, change, monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    cell = {"__name__": "__main__"}
    exec(f"{SETTINGS}config.negative_slope = 1.0\ndef forward(self, x):\n {lines}", cell)
    graph = Run(module(cell["forward"], leaky=nn.LeakyReLU()))
    assert three_calls(graph) == [1, 1, 1]
    exec(change or "config.negative_slope = 2.0", cell)
    assert three_calls(graph) == [2, 2, 2]


@pytest.mark.parametrize(
    "lines",
    [
        "self.calls = self.calls + 1",
        "table['gain'] += 1",
        "self.calls += 1\n print(f'call {self.calls}')",
        "self.calls += 1\n logger.debug('call %d', self.calls)",
        "self.calls += 1\n if self.calls % 100 == 0:\n  print(self.calls, len(x))",
        "self.calls += 1\n x = x * getattr(config, 'gain', 1)",
        "x = x * next(iter([1]))\n file.write('')",
    ],
)
def test_counting_and_reporting_cost_no_trace(lines):
    traces = []
    cell = {"__name__": "__main__", "logger": logging.getLogger(), "file": io.StringIO()}
    exec(f"{SETTINGS}def forward(self, x):\n traces.append(1)\n {lines}\n return x", cell)
    cell["traces"] = traces
    graph = Run(module(cell["forward"], calls=0))
    assert three_calls(graph) + three_calls(graph) == [1] * 6 and len(traces) == 1


LOOP = """
import dataclasses, amptutor as flow, numpy as np

@dataclasses.dataclass
class Run:
    gain: float = 1.0
    step: int = 0
    activation: str = "relu"
    def __len__(self): return self.step
    def __next__(self): return self.step
    def __getitem__(self, index): return self.gain
    def scaled(self, x): return x * self.gain
class Indexed:
    gain1, step = 1.0, 0
    def __repr__(self): return str(vars(self))
    def __getitem__(self, index): return self.gain1
    def first(self): return self[0]
class Attributes(dict):
    __getattr__ = dict.__getitem__
run, indexed, config, easy = Run(), Indexed(), {"gain": 1.0}, Attributes(gain=1.0)
scaled, data, F = run.scaled, np.zeros(2**22 + 1, "f"), flow.nn.functional
"""


@pytest.mark.parametrize(
    "result",
    [
        "x * run.gain",
        "scaled(x)",
        "x * indexed.first()",
        "x * indexed[0]",
        "getattr(F, run.activation)(x) * run.gain",
        "x * getattr(indexed, f'gain{len(x)}')",
        "x * getattr(indexed, 'gain%d' % len(x))",
        "x * config.get('gain', 0)",
        "x * (config['gain'] if 'gain' in config else 0)",
        "x * easy.gain * (len(data) > 0)",
    ],
)
def test_a_loop_may_count_in_the_object_whose_settings_build_reads(result):
    traces, cell = [], {"__name__": "__main__"}
    exec(f"{LOOP}def forward(self, x):\n traces.append(1)\n return {result}", cell)
    cell["traces"], graph = traces, Run(module(cell["forward"]))
    for step in range(7):
        exec(f"run.step = indexed.step = config['step'] = easy['step'] = {step}", cell)
        assert graph(X).item() == 1
    assert len(traces) == 1
    exec("run.gain = indexed.gain1 = config['gain'] = easy['gain'] = 2.0", cell)
    assert graph(X).item() == 2


def test_what_build_does_not_read_may_change_freely(notebook):
    graph = Run(notebook["model"])
    traces = compilations(graph)
    for _ in range(8):
        exec(
            "config['step'] += 1; model.history.append(0); model.settings.seen = object()", notebook
        )
        graph(X)
    assert len(traces) == 1


def test_a_change_that_makes_no_difference_compiles_nothing():
    model = module(lambda self, x: x * (1 + (self.epoch > 1)), epoch=0)
    graph = Run(model)
    traces, results = compilations(graph), []
    for model.epoch in range(4):
        results.append(three_calls(graph)[-1])
    assert results == [1, 1, 2, 2] and len(traces) == 2


def test_an_object_that_is_passed_as_an_argument():
    batch = type("Batch", (), {})()
    graph, results = FunctionGraph(lambda batch: batch.x * 1), []
    for value in (1.0, 2.0, 3.0):
        batch.x = flow.tensor(value)
        results.append(graph(batch).item())
    assert results == [1, 2, 3]


def test_a_forward_that_hides_an_inherited_one(monkeypatch):
    graph = Run(nn.ReLU())
    assert graph(X).item() == 1
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x * 2)
    assert graph(X).item() == 2


def test_training_and_a_large_dataset_cost_no_trace_where_build_reads_their_settings():
    model, traces = nn.Linear(1, 1), []
    adam = flow.optim.Adam(model.parameters(), weight_decay=0.5)
    train = flow.data.Dataset(np.zeros(2**22 + 1, "f"), np.zeros(2**22 + 1, "f"))

    def loss_fn(x):
        traces.append(1)
        return model(x).sum() * adam.param_groups[0]["weight_decay"] / len(train)

    graph = minimizing(loss_fn, model, adam, unread=train)
    for step in range(8):
        adam.param_groups[0]["lr"] = train.epoch = 1 / (1 + step)
        graph(X)
    assert len(traces) == 1


def test_recompile_takes_up_what_no_guard_sees(tmp_path):
    file = tmp_path / "gain"
    graph = FunctionGraph(lambda x: x * float(file.read_text()))
    file.write_text("1")
    graph(X)
    file.write_text("2")
    graph.recompile()
    assert graph(X).item() == 2


def test_an_array_that_is_too_large_to_watch_warns():
    table = np.zeros(2**22 + 1, np.float32)
    with pytest.warns(UserWarning, match="table, and the graph will not see edits"):
        FunctionGraph(lambda x: x + table[:1])(X)
    assert FunctionGraph(lambda x: x * table.shape[0])(X).item() == len(table)


def test_guards_keep_no_graph_alive():
    graph = Run(nn.Linear(1, 1))
    three_calls(graph)
    remains = weakref.ref(graph)
    del graph
    assert remains() is None


def test_a_format_string_an_arrays_shape_and_a_patched_tensor_method_are_followed(monkeypatch):
    class Config:
        kind = 1

    config, table, gain = Config(), np.ones((1, 2), "f"), [1.0]
    monkeypatch.setattr(flow.Tensor, "amplified", lambda self: self * gain[0], raising=False)

    def forward(self, x):
        return x.amplified() * int("{0.kind}".format(config)) * table.shape[0]  # noqa: UP030, UP032

    graph = Run(module(forward))
    assert graph(X).item() == 1
    config.kind = 2
    assert graph(X).item() == 2
    table.shape = (2, 1)
    assert graph(X).item() == 4
    gain[0] = 2.0
    assert graph(X).item() == 8
