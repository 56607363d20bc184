"""The exercises of the how-to."""

import copy
import math
import warnings
from collections.abc import Callable

import numpy as np

import amptutor as flow
from amptutor.formats.dtypes import HostArray
from amptutor.lessons.checking import (
    exercise,
    given_as,
    given_number,
    require,
)

_SCALE_TOO_HIGH = "Nearly every step overflowed. Lower `init_scale`."


@exercise
def check_scaler(scale: float, updates: float) -> str:
    """The state after clean, clean, overflow, clean, overflow, clean, clean."""
    scale, updates = given_number(scale), given_number(updates)
    require(
        scale != 512,
        "That scale has grown once, or backed off only once. Each overflow backs off, and also "
        "restarts the count of clean steps: are there ever 3 in a row?",
    )
    require(scale == 256, f"The scale is not {scale:g}. Go through the table step by step.")
    require(updates != 7, "The scale is right, but a step that overflows applies no update.")
    require(updates == 5, "The scale is right. Now count the steps that were not skipped.")
    return "Two overflows cost two updates, and left the scale at a quarter."


@exercise
def check_conversion(make_graph: Callable[[flow.nn.Module], flow.nn.Graph]) -> str:
    """A graph with float16 AMP, a dynamic scale, and 4 linear steps from half the `lr`."""
    require(not isinstance(make_graph, flow.nn.Graph), "Pass the class itself, not an instance.")
    model = flow.models.MLP(sizes=[64, 16, 10])
    untrained = copy.deepcopy(model)
    graph = given_as(make_graph(model), flow.nn.Graph, "a subclass of `flow.nn.Graph`")
    dtype = graph.config.amp_dtype
    require(dtype is not None, "AMP is still off. The switch is in `self.config`.")
    require(dtype is flow.float16, f"AMP is on, but in {dtype}. Ask for float16.")
    require(
        graph.grad_scaler is not None,
        "AMP is on, but the graph has no scaler. Making one is not enough: hand it to "
        "`self.set_grad_scaler`.",
    )

    run, before = flow.record(graph), _weights(model)
    graph.inject_overflow()
    batches = list(flow.data.digits()[0].batches(batch_size=32, steps=40))
    with warnings.catch_warnings(action="ignore"):  # The feedback says what went wrong.
        for x, y in batches:
            graph(x, y)
    require(
        any(op.op == "linear" and op.dtype is flow.float16 for op in graph.explain().ops),
        "AMP is on, but a policy or a region keeps every layer in float32.",
    )
    require(
        run.skipped[0],
        "The check caused an overflow, and your scaler let it into the weights. Only an enabled "
        "`GradScaler` looks for overflows.",
    )
    lrs = run.lr[~run.skipped]
    require(len(lrs), _SCALE_TOO_HIGH)
    require(
        not np.array_equal(_weights(model), before),
        "The weights of the `model` that your graph was given did not move.",
    )
    first = int(np.argmin(run.skipped))
    ratio = run.grad_norm[first] / _gradient_norm(untrained, *batches[first])
    require(
        math.isclose(ratio, 1, rel_tol=0.1),
        f"The gradients are {ratio:.3g} times those of the loss that you were given. Leave `build` "
        "as it was: the graph scales the loss, and unscales the gradients.",
    )
    require(len(lrs) >= 6, _SCALE_TOO_HIGH if first > 30 else "Training diverges. Lower `lr`.")
    require(
        len(set(lrs)) > 1,
        f"The scaler works, but the learning rate stays at {lrs[0]:.4g} for {len(lrs)} updates. "
        "`add_optimizer` takes a linear `WarmUpLR` as `lr_sch`.",
    )
    require(lrs[0] != lrs[1], "The learning rate jumps instead of climbing: see `warmup_method`.")
    require(
        np.allclose(lrs[:6] / lrs[5], [0.5, 0.625, 0.75, 0.875, 1, 1]),
        f"The first learning rates are {', '.join(f'{lr:.4g}' for lr in lrs[:6])}. They should "
        "start at half of `lr` (`warmup_factor`) and reach it after 4 updates (`warmup_iters`).",
    )
    return "It runs in float16, survives an overflow, and warms up."


def _weights(model: flow.nn.Module) -> HostArray:
    return np.concatenate([weight.numpy().ravel() for weight in model.parameters()])


def _gradient_norm(model: flow.nn.Module, x: HostArray, y: HostArray) -> float:
    flow.nn.functional.cross_entropy(model.cpu()(flow.tensor(x)), flow.tensor(y)).backward()
    return float(flow.nn.utils.clip_grad_norm_(model.parameters(), max_norm=math.inf).item())
