"""The exercises of the how-to."""

from collections.abc import Callable

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import exercise, given_as, require


@exercise
def check_scaler(scale: float, updates: int) -> str:
    """The state after clean, clean, overflow, clean, overflow, clean, clean."""
    require(
        scale != 512,
        "That scale has grown once, or backed off only once. Each overflow backs off, and also "
        "restarts the count of clean steps: are there ever 3 in a row?",
    )
    require(scale == 256, f"The scale is not {scale!r}. Go through the table step by step.")
    require(updates != 7, "The scale is right, but a step that overflows applies no update.")
    require(updates == 5, "The scale is right. Now count the steps that were not skipped.")
    return "Two overflows cost two updates, and left the scale at a quarter."


@exercise
def check_conversion(make_graph: Callable[[flow.nn.Module], flow.nn.Graph]) -> str:
    """A graph with float16 AMP, a dynamic scale, and 4 linear steps from half the rate."""
    model = flow.models.MLP(sizes=[64, 16, 10])
    graph = given_as(make_graph(model), flow.nn.Graph, "a subclass of `flow.nn.Graph`")
    dtype = graph.config.amp_dtype
    require(dtype is not None, "AMP is still off. The switch is in `self.config`.")
    require(dtype is flow.float16, f"AMP is on, but in {dtype}. Ask for float16.")
    require(
        graph.grad_scaler is not None,
        "AMP is on, but the graph has no scaler. Making one is not enough: hand it to "
        "`self.set_grad_scaler`.",
    )

    run = flow.record(graph)
    graph.inject_overflow()
    for x, y in flow.data.digits()[0].batches(batch_size=32, steps=40):
        graph(x, y)
    require(
        run.skipped[0],
        "The check caused an overflow, and your scaler let it into the weights. Only an enabled "
        "`GradScaler` looks for overflows.",
    )
    rates = run.lr[~run.skipped][:6]
    require(len(rates) == 6, "Nearly every step overflowed. Lower `init_scale`.")
    require(
        rates[0] != rates[-1],
        "The scaler works, but the rate never changes. Pass a `WarmUpLR` to `add_optimizer` as "
        "`lr_sch`.",
    )
    require(rates[0] != rates[1], "The rate jumps instead of climbing: see `warmup_method`.")
    require(
        np.allclose(rates / rates[-1], [0.5, 0.625, 0.75, 0.875, 1, 1]),
        f"The first rates are {', '.join(f'{rate:.4g}' for rate in rates)}. They should start at "
        "half the full rate (`warmup_factor`) and reach it after 4 updates (`warmup_iters`).",
    )
    return "It runs in float16, survives an overflow, and warms up."
