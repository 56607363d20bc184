"""The exercises on regions, `keep_fp32` and markers."""

import warnings
from collections.abc import Callable, Collection, Iterable

import numpy as np

import amptutor as flow
from amptutor.ir.program import INPUT
from amptutor.lessons import attention
from amptutor.lessons.checking import (
    Mistake,
    exercise,
    given_as,
    require,
    returned_tensor,
)
from amptutor.lessons.graphs import Forward
from amptutor.observe.stage import Stage

_GAINS = (10, 100, 100, 2, 0.001, 1)  # by which each layer of the sealed model multiplies


def _computed_from_last_input(stage: Stage) -> set[str]:
    reached = {[node.name for node in stage if node.op == INPUT][-1]}
    for node in stage:
        if not reached.isdisjoint(node.inputs):
            reached.add(node.name)
    return reached


@exercise
def check_region(attend: Callable[..., flow.Tensor]) -> str:
    """Attention whose scores overflow unless they are computed in float32, or scaled first."""
    graph = Forward(attend)
    value = np.random.default_rng(seed=1).standard_normal((attention.KEYS, 2), dtype=np.float32)
    for kind, query, key in attention.queries_and_keys():
        result = returned_tensor(graph(query, key, value), "attend")
        expected = attention.right_weights(query, key) @ value
        wrong = f"For {kind}, the result is no longer `softmax(query @ keyᵀ / 8) @ value`."
        attention.require_close(result, expected, graph, query, key, value, wrong=wrong)
    plan = graph.explain()
    weighted = _computed_from_last_input(plan.stages["traced"])
    every = attention.matmuls_of(plan)
    # The first of several makes the scores, even if it reads a tensor that `value` is packed in.
    matmuls = [op for op in every[1:] or every if op.name in weighted]
    require(matmuls, "The result is right, but no matmul weighs `value`. That one can be half.")
    for op in matmuls:
        require(
            op.dtype is flow.float16,
            f"The result is right, but the matmul with `value`, `{op.name}`, runs in "
            f"{op.dtype}. It is safe in float16.",
        )
    return "The scores survive, and the last matmul is still half."


def sealed_model() -> flow.nn.Module:
    """An MLP whose activations leave float16's range for a while, on an input of ones."""
    model = flow.models.MLP(sizes=[8] * (len(_GAINS) + 1))
    for layer, gain in zip(model.children(), _GAINS, strict=True):
        flow.nn.init.constant_(dict(layer.named_parameters())["weight"], val=gain / 8)
    return model


def _keeping(entries: list[str]) -> Forward:
    return Forward(sealed_model(), flow.amp.Policy.preset("default").replace(keep_fp32=entries))


def _matches_an_op(entry: str) -> bool:
    with warnings.catch_warnings(action="ignore"):
        plan = _keeping([entry]).explain(flow.ones(1, 8))
    return not any("keep_fp32 entry" in warning for warning in plan.warnings)


@exercise
def check_keep_fp32(keep: Collection[str]) -> str:
    """The layers that write or read a value beyond 65,504, and no others."""
    entries = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    for entry in entries:
        given_as(entry, str, 'a list of paths in quotes, such as `["model.fc1"]`')
        if not _matches_an_op(entry):
            require(
                not _matches_an_op(f"model.{entry}"),
                f"A path starts at the graph, which holds the MLP as `model`. Write "
                f"`model.{entry}`, not `{entry}`.",
            )
            raise Mistake(f"`{entry}` matches no op. The layers are `model.fc1` to `model.fc6`.")
    graph = _keeping(entries)
    plan = graph.explain(flow.ones(1, 8))
    outputs = np.cumprod(_GAINS)
    layers = [op for op in plan.ops if op.op == "linear"]
    for op, reads, writes in zip(layers, [1, *outputs[:-1]], outputs, strict=True):
        if op.dtype is flow.float16:
            require(writes < 65504, f"`{op.module}` is half, and its result does not fit.")
            require(reads < 65504, f"`{op.module}` is half, and the cast of its input overflows.")
        else:
            require(max(reads, writes) > 65504, f"`{op.module}` would be safe in half.")
    for entry in entries:
        alone = _keeping([entry]).explain(flow.ones(1, 8)).ops
        require(
            any(op.op == "linear" and op.dtype is flow.float32 for op in alone),
            f"That fixes it, but `{entry}` keeps no layer, and you can do without it.",
        )
    return f"The output is {graph(flow.ones(1, 8)).max().item():.0f}, and three layers stay half."


@exercise
def check_marker(tail: Callable[..., flow.Tensor]) -> str:
    """gelu and mul in half, and tanh not, by one white marker."""
    graph = Forward(tail)
    x, weight = map(flow.tensor, np.random.default_rng(0).standard_normal((2, 4, 4), np.float32))
    result = returned_tensor(graph(x, weight), "tail").float().numpy()
    expected = (flow.nn.functional.gelu(x @ weight) * 0.5).tanh().numpy()
    ops = graph.explain().ops
    types = [op.op for op in ops]
    require(
        "tanh" in types
        and result.shape == expected.shape
        and np.allclose(result, expected, atol=5e-3),
        "The result is no longer `tanh(gelu(x @ weight) * 0.5)`.",
    )
    require(
        "white_identity" in types,
        "The graph has no `flow.amp.white_identity`. Mark a value, and use the result.",
    )
    markers = types.count("white_identity") + types.count("black_identity")
    require(markers == 1, f"The graph has {markers} markers, and one is enough.")
    *before, tanh = ops[: types.index("tanh") + 1]
    for op in before:
        require(op.dtype is flow.float16, f"`{op.op}` is still float32: {op.reason}")
    require(tanh.dtype is flow.float32, f"`tanh` is half too: {tanh.reason}")
    return "The marker closes the half stretch just before `tanh`."
