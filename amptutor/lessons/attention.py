"""What the two exercises on attention share: inputs that overflow, and the right weights."""

from collections.abc import Iterator

import numpy as np

import amptutor as flow
from amptutor.formats.dtypes import HostArray
from amptutor.lessons.checking import Mistake, require
from amptutor.observe.plan import Plan, PlannedOp

_MATMULS = ("matmul", "linear", "scaled_dot_product_attention")
KEYS = 5


def queries_and_keys() -> Iterator[tuple[str, HostArray, HostArray]]:
    """Ordinary inputs, and then large ones, which no answer may clip."""
    query, key = np.random.default_rng(seed=0).standard_normal((2, KEYS, 64), dtype=np.float32)
    yield "ordinary inputs", query, key
    # These scores are all beyond float16 until they are scaled. One lies far above the others,
    # so that rounding cannot change the weights.
    large = np.full((KEYS, 64), 40, dtype=np.float32)
    yield "entries near 40", large, large - np.array([[2], [1], [0], [3], [4]], dtype=np.float32)
    yield "large queries and small keys", query * 32, key / 32


def right_weights(query: HostArray, key: HostArray) -> HostArray:
    return flow.tensor(query @ key.T / 8).softmax(dim=-1).numpy()


def require_close(
    result: flow.Tensor, expected: HostArray, graph: flow.nn.Graph, *inputs: HostArray, wrong: str
) -> None:
    """A result that is off is blamed on the op that overflows, if there is one."""
    require(result.shape == expected.shape, f"{wrong} Its shape is {result.shape}.")
    if np.allclose(result.float().numpy(), expected, atol=0.01):
        return
    report = flow.diagnose(graph, *inputs)
    if report.verdict == "forward_overflow" and report.culprit is not None:
        raise Mistake(
            f"A value overflows at `{report.culprit.name}`, and no later op can bring it back."
        )
    raise Mistake(wrong)


def matmuls_of(plan: Plan) -> list[PlannedOp]:
    return [op for op in plan.ops if op.op in _MATMULS]
