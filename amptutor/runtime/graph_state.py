"""A graph's state dict: all that an exact resume needs, under keys that name no instance.

Each module has its state dict under its attribute's name, as in OneFlow. The other keys hold a
dot, so they cannot be an attribute's name.
"""

from collections.abc import Mapping
from typing import Any

from amptutor.amp.scaler import Scaler
from amptutor.compiler.setup import Setup
from amptutor.core.checks import check_integer
from amptutor.core.errors import CheckpointError
from amptutor.frontend import Tensor, creation, state
from amptutor.frontend.state import Restoration, saved_entry
from amptutor.layers.module import Module

COUNTERS = "graph.counters"
_SAVED_COUNTERS = ("calls", "updates", "seed")


def _owners(setup: Setup, scaler: Scaler | None) -> dict[str, Any]:
    owners: dict[str, Any] = {
        name: value
        for name, value in setup.attributes.items()
        if (value._state() if isinstance(value, Module) else value._is_state)
    }
    held = {
        tensor
        for value in owners.values()
        for tensor in (value.parameters() if isinstance(value, Module) else [value])
    }
    for number, parameter in enumerate(setup.trained):
        if parameter not in held:
            owners[f"graph.parameter_{number}"] = parameter
    for number, (optimizer, _) in enumerate(setup.optimizations):
        owners[f"graph.optimizer_{number}"] = optimizer
        if optimizer._schedule is not None:
            owners[f"graph.scheduler_{number}"] = optimizer._schedule
    return owners | ({"graph.scaler": scaler} if scaler is not None else {})


def save_state(setup: Setup, scaler: Scaler | None) -> dict[str, Any]:
    saved = {
        name: owner._snapshot() if isinstance(owner, Tensor) else owner.state_dict()
        for name, owner in _owners(setup, scaler).items()
    }
    return saved | {COUNTERS: {n: getattr(setup.counters, n).item() for n in _SAVED_COUNTERS}}


def load_state(setup: Setup, scaler: Scaler | None, saved: Mapping[str, Any]) -> None:
    """Checks every part before it changes any."""
    counts = saved_entry(saved, COUNTERS, "a graph")
    owners = _owners(setup, scaler)
    if (keys := set(saved) - {COUNTERS}) != set(owners):
        raise CheckpointError(
            f"The saved state has {sorted(map(str, keys))}, but this graph has {sorted(owners)}. "
            "Set up the graph as it was when the state was saved. To take only the weights, pass "
            "a module's entry to that module's load_state_dict."
        )
    writes = [(setup.counters.inject, creation.tensor(False))]
    for name in _SAVED_COUNTERS:
        try:
            count = check_integer(name, saved_entry(counts, name, "a graph"), at_least=0)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"The graph's saved counters are not valid. {error}") from None
        writes.append((getattr(setup.counters, name), creation.tensor(count)))
    parts = []
    for name, owner in owners.items():
        if isinstance(owner, Tensor):
            writes.append(state.restoring(owner, saved[name], name))
        elif isinstance(owner, Module):
            writes += owner._loading(saved[name], strict=True)[0]
        else:
            parts.append(owner._loading(saved[name]))
    state.restore(Restoration(writes, []), *parts)
