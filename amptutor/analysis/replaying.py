"""What all replays of a step share: its nodes in float32, and its batch in parts."""

from collections.abc import Sequence

import numpy as np

from amptutor.core.dtypes import DType, HostArray, TensorType
from amptutor.core.program import Node
from amptutor.frontend import Tensor


def widened(node: Node) -> Node:
    """The same op with float32 for each half dtype, in its result and in its arguments."""
    attributes = tuple(
        (name, value.compute if isinstance(value, DType) else value)
        for name, value in node.attributes
    )
    return node._replace(type=TensorType(node.shape, node.dtype.compute), attributes=attributes)


def micro_batches(data: Sequence[Tensor | HostArray], parts: int) -> list[list[HostArray]]:
    """The inputs of each part, as gradient accumulation splits them. A scalar goes to all."""
    arrays = [value.numpy() if isinstance(value, Tensor) else value for value in data]
    pieces = [np.split(array, parts) if array.ndim else [array] * parts for array in arrays]
    return [[piece[part] for piece in pieces] for part in range(parts)]
