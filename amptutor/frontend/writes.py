"""Writes to state tensors: at once in eager code, and as a program's updates under a trace."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from amptutor.frontend import tracing

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

Writes = list[tuple["Tensor", "Tensor"]]  # pairs of a state tensor and its next value
edits = 0  # Counts the writes of which the other ranks know nothing.


def note_edit(state: Tensor) -> None:
    global edits
    state._edit = edits = edits + 1


def write(writes: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Makes all the writes or, if one cannot be made, none. Values broadcast and convert."""
    trace = tracing.current.trace
    by_backend: dict[Any, list[tuple[Any, Any]]] = {}
    for state, value in writes:
        value = (value if trace is None else trace.lift(value))._snapshot()
        value = value.to(state.device, None if value.dtype is state.dtype else state.dtype)
        value = value if value.shape == state.shape else value.expand(state.shape)
        if trace is not None:
            trace.write(state, value)
        else:
            value._check_real()
            note_edit(state)
            by_backend.setdefault(state._backend, []).append((state._array, value._array))
    for backend, pairs in by_backend.items():
        backend.assign(pairs)
