"""What an op leaves behind for the backward pass, whether it ran or was traced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from amptutor.ir.op import Call
from amptutor.ir.program import Node
from amptutor.ops import casts

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

# Where a gradient goes: to an earlier entry, or to a leaf tensor.
Target: TypeAlias = "Entry | Tensor"

_clock = itertools.count()


@dataclass(eq=False)
class Entry:
    sources: Sequence[Target | None]  # by input
    node: Node | None
    time: int = field(default_factory=lambda: next(_clock), init=False)


@dataclass(eq=False)
class OpEntry(Entry):
    call: Call
    # The values that the gradient rules name, by their place among the inputs and the result.
    # None once `backward` has freed them.
    saved: dict[int, Tensor] | None


@dataclass(eq=False)
class FunctionEntry(Entry):
    """A call of an `autograd.Function`. It waits for the gradients of all its outputs."""

    # Takes this entry, those gradients by output, and whether to keep what was saved.
    backward: Callable[[FunctionEntry, Mapping[int, Tensor], bool], Sequence[Tensor | None]]


@dataclass(eq=False)
class OutputEntry(Entry):
    """Output number `index` of its one source, a `FunctionEntry`."""

    index: int


def target_of(tensor: Tensor) -> Target | None:
    return (tensor._entry or tensor) if tensor.requires_grad else None


def record(call: Call, inputs: Sequence[Tensor], result: Tensor) -> None:
    rules = call.op.gradient_ops
    sources: list[Target | None] = []
    needs: set[str] = set()
    for role, tensor in zip(call.roles, inputs, strict=True):
        if tensor.requires_grad and role in rules:
            sources.append(tensor._entry or tensor)
            needs |= rules[role].needs
        else:
            sources.append(None)
    named = (*zip(call.roles, inputs, strict=True), ("result", result))
    # A gradient op's `result` is one of its inputs: that of its forward op.
    named = named[:-1] if call.op.is_gradient else named
    saved = {at: tensor._snapshot() for at, (role, tensor) in enumerate(named) if role in needs}
    result._entry = OpEntry(sources, result._node, call, saved)
    result._requires_grad = True


def with_history(value: Tensor, target: Target | None) -> Tensor:
    """The present value, as a tensor whose gradient goes to `target`."""
    tensor = value._snapshot()
    if target is None:
        return tensor
    if not isinstance(target, Entry):
        target = OpEntry([target], None, Call(casts.output, ("x",), (value._type,), ()), {})
    tensor._entry, tensor._requires_grad = target, True
    return tensor


def history(
    roots: Iterable[Target | None], stops_at: Callable[[Entry], bool] = lambda entry: False
) -> Iterator[Entry]:
    """Each entry that a gradient from `roots` would reach, once."""
    waiting, seen = list(roots), set[Entry]()
    while waiting:
        if isinstance(entry := waiting.pop(), Entry) and entry not in seen:
            seen.add(entry)
            yield entry
            waiting += () if stops_at(entry) else entry.sources
