"""The backward walk. On eager tensors it computes gradients; under a trace it writes them.

With `create_graph` the walk's own ops go on the tape, so that their results have gradients too.
"""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from amptutor.frontend import dispatch, tape, tracing
from amptutor.frontend.grad_mode import is_grad_enabled, set_grad_enabled
from amptutor.frontend.tape import Entry, FunctionEntry, OpEntry, OutputEntry, Target
from amptutor.ops import arithmetic, casts
from amptutor.support.source import locate

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def gradients(root: Tensor, seed: Tensor, *, keep: bool = False) -> list[tuple[Tensor, Tensor]]:
    """Each leaf that `root` depends on, with its gradient. `seed` is the gradient of `root`."""
    found = walk([(root, seed)], keep=keep)
    return [(leaf, gradient) for leaf, gradient in found.items() if not isinstance(leaf, Entry)]


def walk(
    roots: Collection[tuple[Tensor, Tensor]],
    wanted: Collection[Tensor] | None = None,
    *,
    keep: bool = False,
    create_graph: bool = False,
    scope: str = "",
) -> dict[Target, Tensor]:
    """The gradients of `wanted`, or of all leaves, by `tape.target_of`.

    `roots` are pairs of a tensor and its gradient. Under a trace the new nodes are the backward
    pass, or with a `scope` they are a part of the forward pass that has this module path.
    """
    targets = {tensor._entry or tensor for tensor in wanted or ()}
    useful = None if wanted is None else _leading_to(targets, (root for root, _ in roots))
    pending: dict[Target, Tensor] = {}
    arrived: dict[Entry, dict[int, Tensor]] = {}  # by function, and by its output
    latest_first: list[tuple[int, Entry]] = []

    def is_useful(target: Target | None) -> bool:
        return target is not None and (useful is None or target in useful)

    def collect(totals: dict[Any, Tensor], key: object, gradient: Tensor) -> None:
        if key in totals:
            gradient = dispatch.apply(arithmetic.add, x=totals[key], other=gradient)
        totals[key] = gradient

    def send(target: Target, gradient: Tensor) -> None:
        if isinstance(target, Entry) and target not in pending:
            heapq.heappush(latest_first, (-target.time, target))
        collect(pending, target, gradient)

    def visit(entry: Entry) -> None:
        if isinstance(entry, FunctionEntry):
            found = entry.backward(entry, arrived.pop(entry), keep)
            for source, part in zip(entry.sources, found, strict=True):
                if source is not None and part is not None and is_useful(source):
                    send(source, part)
            return
        gradient = pending[entry] if entry in targets else pending.pop(entry)
        onward = [(at, s) for at, s in enumerate(entry.sources) if s is not None and is_useful(s)]
        for position, source in onward:
            if isinstance(entry, OpEntry):
                send(source, _input_gradient(entry, position, gradient))
            elif isinstance(entry, OutputEntry) and isinstance(source, FunctionEntry):
                if source not in arrived:
                    heapq.heappush(latest_first, (-source.time, source))
                collect(arrived.setdefault(source, {}), entry.index, gradient)
        if onward and isinstance(entry, OpEntry) and entry.saved and not keep:
            entry.saved = None

    # Gradients take their dtypes from the forward pass, so no region applies to them.
    with set_grad_enabled(create_graph), tracing.outside_regions():
        for root, seed in roots:
            send(root._entry or root, seed)
        while latest_first:
            _, entry = heapq.heappop(latest_first)
            with _attributed_to(entry, scope):
                visit(entry)
    return pending


def _leading_to(targets: set[Target], roots: Iterable[Tensor]) -> set[Target]:
    useful = set(targets)
    for entry in sorted(tape.history(root._entry for root in roots), key=lambda e: e.time):
        if not useful.isdisjoint(entry.sources):
            useful.add(entry)
    return useful


def _attributed_to(entry: Entry, scope: str) -> contextlib.AbstractContextManager[None]:
    trace, node = tracing.current.trace, entry.node
    if trace is None or node is None:
        return contextlib.nullcontext()
    if not scope:
        return trace.on_behalf_of(node, "backward")
    module = f"{scope}.{node.module}" if node.module else scope
    return trace.inside(module, tracing.NodeMetadata("forward", node.name, node.source))


def freed_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"backward has already run through this {name} and freed its values. "
        f"Run the forward pass again, or pass retain_graph=True the first time.{locate()}"
    )


def _input_gradient(entry: OpEntry, position: int, gradient: Tensor) -> Tensor:
    call = entry.call
    shape, dtype = call.types[position]
    if call.op is casts.cast:
        return gradient.to(dtype)
    if call.op is casts.output:
        return gradient
    if call.op is casts.transfer:
        return gradient.to(dict(call.attributes)["source"])
    if entry.saved is None:
        raise freed_error(call.op.name)
    op, needs = call.op.gradient_ops[call.roles[position]]
    roles, sources = (*call.roles, "result"), (*entry.sources, entry)
    saved = [
        (roles[at], tape.with_history(value, sources[at]) if is_grad_enabled() else value)
        for at, value in entry.saved.items()
        if roles[at] in needs
    ]
    attributes: list[tuple[str, Any]]
    if call.op.is_gradient:
        saved = [("tensors", value) for _, value in saved]
        attributes = [("roles", call.roles), ("attributes", call.attributes)]
    else:
        attributes = [(name, value) for name, value in call.attributes if name in needs]
    attributes += [("input_shape", shape), ("input_dtype", dtype), ("position", position)]
    names, values = zip(("grad", gradient), *saved, strict=True)
    return dispatch.dispatch(op, names, values, tuple(attributes))
