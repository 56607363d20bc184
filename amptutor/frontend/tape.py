"""What an op leaves behind for the backward pass, whether it ran or was traced."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from amptutor.ir.op import Call
from amptutor.ir.program import Node

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

_clock = itertools.count()


@dataclass(eq=False)
class Entry:
    call: Call
    # For each input, where its gradient goes: an earlier entry, a leaf tensor, or nowhere.
    sources: list[Entry | Tensor | None]
    # Only the values that the gradient rules name. None once `backward` has freed them.
    saved: list[tuple[str, Tensor]] | None
    node: Node | None
    time: int = field(default_factory=lambda: next(_clock))


def record(call: Call, inputs: Sequence[Tensor], result: Tensor) -> None:
    rules = call.op.gradient_ops
    sources: list[Entry | Tensor | None] = []
    needs: set[str] = set()
    for role, tensor in zip(call.roles, inputs, strict=True):
        if tensor.requires_grad and role in rules:
            sources.append(tensor._entry or tensor)
            needs |= rules[role].needs
        else:
            sources.append(None)
    named = (*zip(call.roles, inputs, strict=True), ("result", result))
    saved = [(role, tensor._snapshot()) for role, tensor in named if role in needs]
    result._entry = Entry(call, sources, saved, result._node)
    result._requires_grad = True
