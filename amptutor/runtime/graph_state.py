"""A graph's state dict: all that an exact resume needs, under keys that name no instance.

Each module has its state dict under its attribute's name, as in OneFlow. The other keys hold a
dot, so they cannot be an attribute's name.
"""

from collections.abc import Mapping
from typing import Any

from amptutor.amp.scaler import Scaler
from amptutor.compiler.compilation import Compilation
from amptutor.frontend import Tensor, creation, state
from amptutor.frontend.state import Parameter, Restoration, saved_entry
from amptutor.layers.module import Module
from amptutor.runtime.frozen_state import listed
from amptutor.runtime.members import Members
from amptutor.support.errors import CheckpointError
from amptutor.support.source import warn

COUNTERS = "graph.counters"
HISTORIES = "graph.amax_histories"  # Only a graph that has run under delayed scaling has it.
_SAVED_COUNTERS = ("calls", "updates", "seed")


def _owners(members: Members, scaler: Scaler | None) -> dict[str, Any]:
    owners: dict[str, Any] = {
        name: value
        for name, value in members.attributes.items()
        if (value._state() if isinstance(value, Module) else value._is_state)
    }
    held = {
        tensor
        for value in owners.values()
        for tensor in (value.parameters() if isinstance(value, Module) else [value])
    }
    for number, parameter in enumerate(members.setup.trained):
        if parameter not in held:
            owners[f"graph.parameter_{number}"] = parameter
    for number, (optimizer, _) in enumerate(members.optimizations):
        owners[f"graph.optimizer_{number}"] = optimizer
        if optimizer._schedule is not None:
            owners[f"graph.scheduler_{number}"] = optimizer._schedule
    return owners | ({"graph.scaler": scaler} if scaler is not None else {})


def warn_of_unsaved_state(compilation: Compilation) -> None:
    """A module that `build` finds in a list or a global has no name to be saved under."""
    bindings, program = compilation.bindings, compilation.stages["pruned"]
    unsaved = [
        str(tensor._type)
        for name, tensor in bindings.tensors.items()
        if name in program.by_name and tensor not in bindings.known
        if isinstance(tensor, Parameter) or name in program.updates
    ]
    if unsaved:
        warn(
            "This state dict is not complete: build uses parameters, or updates buffers, of a "
            f"module that is no attribute of the graph or of its modules ({listed(unsaved)}). "
            "Assign it in __init__, and use nn.ModuleList for a list."
        )


def save_state(members: Members, scaler: Scaler | None) -> dict[str, Any]:
    saved = {
        name: owner._snapshot() if isinstance(owner, Tensor) else owner.state_dict()
        for name, owner in _owners(members, scaler).items()
    }
    if members.histories:
        saved[HISTORIES] = members.histories.state_dict()
    return saved | {
        COUNTERS: {n: getattr(members.setup.counters, n).item() for n in _SAVED_COUNTERS}
    }


def load_state(members: Members, scaler: Scaler | None, saved: Mapping[str, Any]) -> None:
    """Checks every part before it changes any."""
    if isinstance(saved, Mapping) and COUNTERS not in saved:
        raise CheckpointError(
            f"This is not a graph's state: it has no {COUNTERS!r}. Pass what graph.state_dict() "
            "returned. A module's weights go to that module's load_state_dict."
        )
    counts = saved_entry(saved, COUNTERS, "a graph")
    owners = _owners(members, scaler)
    missing = [name for name in owners if name not in saved]
    unexpected = [name for name in saved if name not in (*owners, COUNTERS, HISTORIES)]
    if missing or unexpected:
        raise CheckpointError(
            f"The saved state does not fit this graph. {state.describe_keys(missing, unexpected)} "
            "Set up the graph as it was when the state was saved. To take only the weights, pass "
            "a module's entry to that module's load_state_dict."
        )
    writes = [(members.setup.counters.inject, creation.tensor(False))]
    for name in _SAVED_COUNTERS:
        writes.append(
            (getattr(members.setup.counters, name), state.saved_count(counts, name, "a graph"))
        )
    parts = [members.histories._loading(saved.get(HISTORIES, {}))]
    for name, owner in owners.items():
        try:
            if isinstance(owner, Tensor):
                writes.append(state.restoring(owner, saved[name], name))
            elif isinstance(owner, Module):
                writes += owner._loading(saved[name], strict=True)[0]
            else:
                parts.append(owner._loading(saved[name]))
        except CheckpointError as error:
            raise CheckpointError(f"In the entry {name!r}: {error}") from None
    state.restore(Restoration(writes, []), *parts)
