"""Small graphs and comparisons that the tests of the engine share."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

import amptutor as flow
from amptutor import nn
from amptutor.backends.base import Target
from amptutor.compiler.pipeline import resume

REFERENCE = Path(__file__).parent / "reference"
HALVES = (flow.float16, flow.bfloat16)


def reference_cases(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())["cases"]


class FunctionGraph(nn.Graph):
    """A graph whose `build` is a function. `members` become its attributes."""

    def __init__(self, function, *, amp=None, policy="default", **members):
        super().__init__()
        self.build = function
        for name, member in members.items():
            setattr(self, name, member)
        if amp is not None:
            self.config.enable_amp(True, dtype=amp, policy=policy)


def explain(function, *inputs, amp=flow.float16, **settings):
    return FunctionGraph(function, amp=amp, **settings).explain(*inputs)


def dtypes_of(plan):
    return {op.name: op.dtype.name for op in plan.ops}


def weights(device="cpu", **values):
    """A module with one parameter for each keyword."""
    module = nn.Module()
    for name, value in values.items():
        module.register_parameter(name, nn.Parameter(value))
    return module.to(device)


def minimizing(loss_fn, model, optimizer, *, lr_sch=None, scaler=None, **settings):
    """A training graph for `loss_fn(*inputs)`."""

    def build(*inputs):
        loss = loss_fn(*inputs)
        loss.backward()
        return loss

    graph = FunctionGraph(build, model=model, **settings)
    graph.add_optimizer(optimizer, lr_sch=lr_sch)
    graph.set_grad_scaler(scaler)
    return graph


def batch(seed=0, rows=8):
    """Inputs and labels for `classifier` and `full_graph`."""
    generator = np.random.default_rng(seed=seed)
    return generator.normal(size=(rows, 4)).astype(np.float32), generator.integers(3, size=rows)


def classifier(device="cpu", *, amp=flow.float16, scaler=None, **settings):
    model = flow.models.MLP([4, 8, 3]).to(device)
    sgd = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loss_fn = nn.functional.cross_entropy
    return nn.TrainGraph(model, loss_fn, sgd, amp=amp, scaler=scaler, **settings)


def full_graph(device="cpu", *, width=8):
    """One of each kind of state: batch norm, dropout, Adam, warm-up and a scaler."""
    model = nn.Sequential(
        nn.Linear(4, width, bias=False),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Dropout(p=0.25),
        nn.Linear(width, 3),
    ).to(device)
    adam = flow.optim.AdamW([{"params": model.parameters(), "clip_grad_max_norm": 1.0}], lr=0.01)
    cosine = flow.optim.lr_scheduler.CosineDecayLR(adam, decay_steps=30)
    return nn.TrainGraph(
        model,
        nn.functional.cross_entropy,
        adam,
        lr_sch=flow.optim.lr_scheduler.WarmUpLR(cosine, warmup_factor=0.25, warmup_iters=6),
        scaler=flow.amp.GradScaler(init_scale=2.0**20, growth_interval=3),
        amp=flow.float16,
    )


def bits(state):
    """A nested state in a form that is equal only if every type and every bit is."""
    if isinstance(state, flow.Tensor | np.ndarray):
        return type(state).__name__, str(state.dtype), state.shape, np.asarray(state).tobytes()
    if isinstance(state, dict):
        return {repr(key): bits(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(bits(item) for item in state)
    return repr(state)


def compilations(graph):
    """A list that grows by one each time `graph` is traced."""
    traces = []
    graph.register_pass_hook(lambda name, stage: traces.append(stage) if name == "traced" else None)
    return traces


def launch_plan_of(compilation, *, in_place=False):
    """The remaining stages, for a device that stores halves in two bytes."""
    target = Target(updates_in_place=in_place, stores_halves=True)
    return replace(
        resume(compilation.at(compilation.stage, target=target)).launch_plan, memory=None
    )
