"""State: the few tensors whose contents may change.

Parameters, buffers, and the variables of optimizers, schedules and scalers own their memory.
Writes go into that memory, and graphs bind it, so every user of it always sees the same values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from amptutor.formats.dtypes import DType, Scalar
from amptutor.frontend import conversion, creation, tracing
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.tensor import Tensor
from amptutor.frontend.writes import Writes
from amptutor.frontend.writes import write as write
from amptutor.support.errors import CheckpointError


class Parameter(Tensor):
    """A module's trainable tensor. It holds a copy of `data`."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        tracing.refuse_inside_build("A parameter was created", "Create layers in __init__.")
        super().__init__(conversion.as_tensor(data))
        make_state(self).requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def make_state(tensor: Tensor) -> Tensor:
    """Gives `tensor` memory of its own, which may be written from now on."""
    if not tensor._is_state:
        tensor._check_real()
        tensor._array, tensor._is_state = tensor._backend.copy(tensor._array), True
    return tensor


def variable(value: Scalar, dtype: DType) -> Tensor:
    return make_state(creation.tensor(value, dtype=dtype))


def relocate(state: Tensor, device: object = None, dtype: DType | None = None) -> None:
    """Moves or converts a state tensor. Graphs that bound its old memory compile again."""
    with tracing.active(None), no_grad():
        moved = state.to(device=device, dtype=dtype)
        if moved is not state:
            gradient = None if state.grad is None else state.grad.to(device=device, dtype=dtype)
            state._type, state._backend, state._array = moved._type, moved._backend, moved._array
            state.grad = gradient


class Restoration(NamedTuple):
    """Saved state that has been checked, and not yet put in place."""

    writes: Writes
    afterwards: list[Callable[[], None]]  # for settings that are not tensors


def restore(*parts: Restoration) -> None:
    write(pair for part in parts for pair in part.writes)
    for part in parts:
        for action in part.afterwards:
            action()


def check_state_dict(saved: object) -> None:
    if not isinstance(saved, Mapping):
        raise CheckpointError(
            f"Expected a state dict, but got {type(saved).__name__}. "
            "To read a file, pass amptutor.load(path)."
        )


def describe_keys(missing: Sequence[object], unexpected: Sequence[object]) -> str:
    def some(names: Sequence[object]) -> str:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        return ", ".join(map(str, names[:5])) + more if names else "nothing"

    return f"Missing: {some(missing)}. Unexpected: {some(unexpected)}."


def saved_entry(saved: Any, key: str, owner: str) -> Any:
    check_state_dict(saved)
    if key not in saved:
        raise CheckpointError(
            f"The saved state of {owner} has no {key!r}. Pass what its state_dict() returned."
        )
    return saved[key]


def saved_count(saved: Any, key: str, owner: str) -> Tensor:
    count = saved_entry(saved, key, owner)
    if type(count) is not int or not 0 <= count < 2**63:
        raise CheckpointError(
            f"In the saved state of {owner}, {key} must be at least 0 and fit an int64, "
            f"but is {count!r}."
        )
    return creation.tensor(count)


def restoring(state: Tensor, saved: Any, name: str) -> tuple[Tensor, Tensor]:
    """The write that loads `saved` into `state`, once it is known to fit."""
    try:
        value = creation.tensor(saved, dtype=state.dtype if isinstance(saved, float) else None)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"The saved {name} cannot be read as a tensor. {error}") from None
    if value.shape != state.shape:
        raise CheckpointError(
            f"{name} has shape {state.shape} here, but {value.shape} in the saved state. "
            "Build the model as it was when the state was saved."
        )
    return state, value
