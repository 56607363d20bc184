"""Where PyTorch would fail on a graph's imported ops, although the engine runs them."""

import math

from amptutor.amp.policy import Policy
from amptutor.compiler.compilation import Compilation
from amptutor.ir.program import Node

# In PyTorch these refuse a Python number that their tensor's dtype cannot hold.
_CHECK_THEIR_NUMBERS = ("masked_fill", "clamp")


def is_imported(node: Node) -> bool:
    """`from_torch` gives a node's line the site of its PyTorch call."""
    return hasattr(node.source, "site")


def follows_pytorch(policy: Policy) -> bool:
    return policy.replace(keep_fp32=()) == Policy.preset("pytorch")


def errors_in_pytorch(compilation: Compilation) -> dict[str, str]:
    """By the name of the node that would raise."""
    setup = compilation.setup
    if setup.amp_dtype is not None and not follows_pytorch(setup.policy):
        return {}
    return {
        node.name: f"RuntimeError: {value:.4g} cannot be converted to {node.dtype} without overflow"
        for node in compilation.stages["cast"].nodes
        if is_imported(node) and node.dtype.is_half and node.op in _CHECK_THEIR_NUMBERS
        for _, value in node.attributes
        if isinstance(value, int | float) and node.dtype.format.largest < abs(value) < math.inf
    }
