"""The exercises of "My loss is NaN"."""

from collections.abc import Callable
from typing import Any

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import exercise, given_as, require


@exercise
def check_scale(highest: float, skips: int) -> str:
    """The highest usable scale for a largest gradient of 5, and the skips from 65,536."""
    require(
        highest * 5 <= 65_504,
        f"5 times {highest:g} is more than 65,504, so that gradient would be inf.",
    )
    require(highest == 8192, "That scale fits, but it is not the highest power of two that does.")
    require(skips == 3, "The scale is right. Now count the halvings that lead there from 65,536.")
    return "Three skips, and no harm done: `scale_too_high` needs no fix under a `GradScaler`."


class _Attending(flow.nn.Graph):
    def __init__(self, attention: Callable[..., flow.Tensor]) -> None:
        super().__init__()
        self.attention = attention
        self.config.enable_amp(True, dtype=flow.float16)

    def build(self, query: flow.Tensor, key: flow.Tensor) -> Any:
        return self.attention(query, key)


@exercise
def check_attention(attention: Callable[..., flow.Tensor]) -> str:
    """Attention weights for entries near 40 and a head size of 64, with the product in float16."""
    graph = _Attending(attention)
    # Each query has one score far above the others, so that rounding cannot change the weights.
    query = np.full((4, 64), 40, dtype=np.float32)
    key = query - np.arange(4, dtype=np.float32)[:, None]
    report = flow.diagnose(graph, query, key)
    culprit = report.culprit.name if report.culprit else "the graph"
    require(
        report.verdict != "forward_overflow",
        f"`{culprit}` still overflows. What comes after it is too late to help.",
    )
    require(report.verdict == "healthy", f"Now the verdict is `{report.verdict}`, at `{culprit}`.")
    mild = np.random.default_rng(seed=0).standard_normal((2, 4, 64), dtype=np.float32)
    weights = given_as(graph(*mild), flow.Tensor, "a function that returns a tensor").numpy()
    expected = flow.tensor(mild[0] @ mild[1].T / 8).softmax(dim=-1).numpy()
    require(
        weights.shape == expected.shape and np.allclose(weights, expected, atol=5e-3),
        "Nothing overflows, but on mild inputs the weights are no longer "
        "`softmax(query @ key.T / 8)`.",
    )
    require(
        any(op.op == "matmul" and op.dtype is flow.float16 for op in report.plan.ops),
        "That fixes it, but the product now runs in float32, off the tensor cores. Can you make "
        "its result smaller instead?",
    )
    return "The scores now reach 12,800, and the product stays in float16."
