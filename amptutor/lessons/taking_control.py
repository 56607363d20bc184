"""The exercises on regions, `keep_fp32` and markers."""

from collections.abc import Callable, Collection

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import exercise, require
from amptutor.lessons.graphs import Forward

_GAINS = (10, 100, 100, 2, 0.001, 1)  # by which each layer of the sealed model multiplies


@exercise
def check_region(attend: Callable[..., flow.Tensor]) -> str:
    """Attention whose scores overflow unless they are computed in float32, or scaled first."""
    graph = Forward(attend)
    large = flow.full((3, 64), 40.0)
    value = flow.arange(6).reshape(3, 2).float()
    products = [op for op in graph.explain(large, large, value).ops if op.op == "matmul"]
    require(len(products) == 2, "Keep both matmuls.")
    require(
        graph(large, large, value).isfinite().all().item(),
        f"The result is still NaN. The scores are inf as they leave `{products[0].name}`, and no "
        "later op can bring them back.",
    )
    small = flow.tensor(np.random.default_rng(0).normal(size=(3, 64)), dtype=flow.float32)
    expected = (small @ small.transpose(0, 1) / 8).softmax(dim=-1) @ value
    require(
        np.allclose(graph(small, small, value).numpy(), expected.numpy(), atol=5e-3),
        "The result is finite, but no longer softmax(query @ keyᵀ / 8) @ value.",
    )
    require(
        products[1].dtype is flow.float16,
        "The result is right, but the region also holds the last product, which is safe in half.",
    )
    return "The scores survive, and the last product is still half."


def sealed_model() -> flow.nn.Module:
    """An MLP whose activations leave float16's range for a while, on an input of ones."""
    model = flow.models.MLP(sizes=[8] * (len(_GAINS) + 1))
    for layer, gain in zip(model.children(), _GAINS, strict=True):
        flow.nn.init.constant_(dict(layer.named_parameters())["weight"], val=gain / 8)
    return model


@exercise
def check_keep_fp32(keep: Collection[str]) -> str:
    """The layers that write or read a value beyond 65,504, and no others."""
    graph = Forward(sealed_model(), flow.amp.Policy.preset("default").replace(keep_fp32=keep))
    plan = graph.explain(flow.ones(1, 8))
    for warning in plan.warnings:
        require("keep_fp32 entry" not in warning, warning)
    outputs = np.cumprod(_GAINS)
    layers = [op for op in plan.ops if op.op == "linear"]
    for op, reads, writes in zip(layers, [1, *outputs[:-1]], outputs, strict=True):
        if op.dtype is flow.float16:
            require(writes < 65504, f"`{op.module}` is half, and its result does not fit.")
            require(reads < 65504, f"`{op.module}` is half, and the cast of its input overflows.")
        else:
            require(max(reads, writes) > 65504, f"`{op.module}` would be safe in half.")
    return f"The output is {graph(flow.ones(1, 8)).max().item():.0f}, and three layers stay half."


@exercise
def check_marker(tail: Callable[..., flow.Tensor]) -> str:
    """gelu and mul in half, and tanh not, by one white marker."""
    ops = Forward(tail).explain(flow.ones(2, 2), flow.ones(2, 2)).ops
    markers = sum(op.op == "white_identity" for op in ops)
    require(
        markers, "The graph has no `flow.amp.white_identity`. Mark a value, and use the result."
    )
    require(markers == 1, "One marker is enough.")
    by_type = {op.op: op for op in ops}
    require({"gelu", "mul", "tanh"} <= by_type.keys(), "Keep `gelu`, `mul` and `tanh`.")
    for name in ("gelu", "mul"):
        require(
            by_type[name].dtype is flow.float16,
            f"`{name}` is still float32: it has a white op before it, but none after it.",
        )
    require(by_type["tanh"].dtype is flow.float32, "`tanh` is half too. Mark an earlier value.")
    return "The marker closes the half stretch just before `tanh`."
