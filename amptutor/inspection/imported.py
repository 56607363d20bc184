"""Where PyTorch would fail on a graph's imported ops, although the engine runs them."""

import math
from collections.abc import Iterator

from amptutor.amp.policy import Policy
from amptutor.compiler.compilation import Compilation
from amptutor.formats.dtypes import float16
from amptutor.ir.program import Node

# In PyTorch these refuse a Python number that their tensor's dtype cannot hold.
_CHECK_THEIR_NUMBERS = ("masked_fill", "clamp")


def _is_imported(node: Node) -> bool:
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
        if _is_imported(node) and node.dtype.is_half and node.op in _CHECK_THEIR_NUMBERS
        for _, value in node.attributes
        if isinstance(value, int | float) and node.dtype.format.largest < abs(value) < math.inf
    }


def half_weight_warnings(compilation: Compilation) -> Iterator[tuple[object, str]]:
    trained = compilation.setup.trained
    halves = dict.fromkeys(p.dtype for p in trained if p.dtype.is_half and p.requires_grad)
    if not any(map(_is_imported, compilation.stages["cast"].nodes)):
        return
    for dtype in halves:
        state = (
            " PyTorch keeps an optimizer's state in float16 too, where Adam's epsilon is 0 and its "
            "update can be NaN. Ours is float32."
        )
        yield (
            dtype,
            f"The imported model trains {dtype} weights, so an update that is small beside its "
            f"weight is rounded away.{state * (dtype is float16)} A diagnosis of a graph does not "
            "judge updates, but flow.pytorch.diagnose(..., optimizer=optimizer) does. "
            "To be safe, call model.float() and let AMP make the half copies.",
        )
