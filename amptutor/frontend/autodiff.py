"""The backward walk. On eager tensors it computes gradients; under a trace it writes them."""

from __future__ import annotations

import contextlib
import heapq
from typing import TYPE_CHECKING

from amptutor.frontend import dispatch, tracing
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.tape import Entry
from amptutor.ops import arithmetic, casts
from amptutor.support.source import locate

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def gradients(root: Tensor, seed: Tensor, *, keep: bool = False) -> list[tuple[Tensor, Tensor]]:
    """Each leaf that `root` depends on, with its gradient. `seed` is the gradient of `root`."""
    pending: dict[int, tuple[Entry | Tensor, Tensor]] = {}
    latest_first: list[tuple[int, int]] = []

    def send(target: Entry | Tensor, gradient: Tensor) -> None:
        if id(target) in pending:
            gradient = dispatch.apply(arithmetic.add, x=pending[id(target)][1], other=gradient)
        elif isinstance(target, Entry):
            heapq.heappush(latest_first, (-target.time, id(target)))
        pending[id(target)] = (target, gradient)

    # Gradients take their dtypes from the forward pass, so no region applies to them.
    with no_grad(), tracing.outside_regions():
        send(root._entry or root, seed)
        while latest_first:
            entry, gradient = pending.pop(heapq.heappop(latest_first)[1])
            assert isinstance(entry, Entry)
            with _attributed_to(entry):
                for position, source in enumerate(entry.sources):
                    if source is not None:
                        send(source, _input_gradient(entry, position, gradient))
            if entry.saved and not keep:
                entry.saved = None
    return [(leaf, gradient) for leaf, gradient in pending.values() if not isinstance(leaf, Entry)]


def _attributed_to(entry: Entry) -> contextlib.AbstractContextManager[None]:
    trace = tracing.current.trace
    if trace is None or entry.node is None:
        return contextlib.nullcontext()
    return trace.on_behalf_of(entry.node, "backward")


def _input_gradient(entry: Entry, position: int, gradient: Tensor) -> Tensor:
    call = entry.call
    shape, dtype = call.types[position]
    if call.op is casts.cast:
        return gradient.to(dtype)
    if call.op is casts.output:
        return gradient
    if call.op is casts.transfer:
        return gradient.to(dict(call.attributes)["source"])
    if entry.saved is None:
        raise RuntimeError(
            f"backward has already run through this {call.op.name} and freed its values. "
            f"Run the forward pass again, or pass retain_graph=True the first time.{locate()}"
        )
    op, needs = call.op.gradient_ops[call.roles[position]]
    inputs = [("grad", gradient), *((role, value) for role, value in entry.saved if role in needs)]
    attributes = [(name, value) for name, value in call.attributes if name in needs]
    attributes += [("input_shape", shape), ("input_dtype", dtype), ("position", position)]
    roles, values = zip(*inputs, strict=True)
    return dispatch.dispatch(op, roles, values, tuple(attributes))


def backward(root: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
    """`Tensor.backward`. Inside `build` it only names the loss: coloring has to come first."""
    if not root.requires_grad:
        raise RuntimeError(
            "backward needs a tensor that depends on one with requires_grad=True. Check for "
            "no_grad, detach and frozen parameters on the way to this one. What a graph returns "
            f"has no history: there, call backward inside build.{locate()}"
        )
    if gradient is None and root.numel() != 1:
        raise ValueError(
            f"backward needs a scalar, but this tensor has shape {root.shape}. "
            f"Reduce it with .mean() or .sum(), or pass a gradient.{locate()}"
        )
    if gradient is not None and gradient.shape != root.shape:
        raise ValueError(f"The gradient must have shape {root.shape}, but has {gradient.shape}.")
    if (trace := tracing.current.trace) is not None:
        trace.add_loss(root if gradient is None else (root * gradient.detach()).sum())
        return
    seed = root.new_ones(root.shape) if gradient is None else gradient._snapshot()
    with no_grad(), tracing.outside_regions():
        for leaf, total in gradients(root, seed.to(root.device, root.dtype), keep=retain_graph):
            total = total.to(leaf.device, leaf.dtype)
            leaf.grad = total if leaf.grad is None else leaf.grad + total
