"""The exercises of "My loss is NaN"."""

from collections.abc import Callable

import amptutor as flow
from amptutor.lessons.attention import matmuls_of, queries_and_keys, require_close, right_weights
from amptutor.lessons.checking import (
    exercise,
    given_number,
    require,
    returned_tensor,
)
from amptutor.lessons.graphs import Forward


@exercise
def check_scale(highest: float, skips: float) -> str:
    """The highest usable scale for a largest gradient of 5, and the skips from 65,536."""
    highest, skips = given_number(highest), given_number(skips)
    require(highest > 0, "A scale is a positive number.")
    require(
        highest * 5 <= 65_504,
        f"5 times {highest:g} is more than 65,504, the largest number of float16.",
    )
    require(highest == 8192, "That scale fits, but it is not the highest power of two that does.")
    require(skips == 3, "The scale is right. Now count the halvings that lead there from 65,536.")
    return "Three skips, and no harm done: `scale_too_high` needs no fix under a `GradScaler`."


@exercise
def check_attention(attention: Callable[..., flow.Tensor]) -> str:
    """Attention weights for entries near 40 and a head size of 64, with the matmul in float16."""
    graph = Forward(attention)
    for kind, query, key in queries_and_keys():
        weights = returned_tensor(graph(query, key), "attention")
        wrong = f"For {kind}, the weights are no longer `softmax(query @ keyᵀ / 8)`."
        require_close(weights, right_weights(query, key), graph, query, key, wrong=wrong)
    matmuls = matmuls_of(graph.explain())
    require(matmuls, "The weights are right, but there is no matmul left for the tensor cores.")
    for op in matmuls:
        require(
            op.dtype is flow.float16,
            f"That fixes it, but the matmul now runs in {op.dtype}. Can you make its result "
            "smaller instead?",
        )
    return "The weights are right, and the matmul stays in float16."
