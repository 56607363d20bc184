"""All that a trace depended on, apart from its inputs, as one value that can be compared."""

from collections.abc import Hashable, Iterable
from typing import Any

from amptutor.compiler.setup import Setup
from amptutor.core.config import config
from amptutor.frontend import Tensor
from amptutor.layers.module import Module

# By what to tell the user when it changes.
Fingerprint = dict[str, object]


class _Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        # A stand-in that `build` left in an attribute is a result of tracing, not a cause.
        return None if value._trace else (_Same(value._array), value._type, value.requires_grad)
    if isinstance(value, int | float | str | None):
        return repr(value)
    return tuple(map(_describe, value)) if isinstance(value, tuple) else _Same(value)


def take_fingerprint(
    attributes: dict[str, Any], setup: Setup, strangers: Iterable[Module | Tensor]
) -> Fingerprint:
    """`strangers` are modules and tensors that `build` used but the graph does not hold."""
    prints: Fingerprint = {f"graph.{name}": _describe(value) for name, value in attributes.items()}
    owners = [*setup.attributes.items(), *((f"<{type(s).__name__} {id(s)}>", s) for s in strangers)]
    for name, owner in owners:
        if isinstance(owner, Tensor):
            prints[name] = _describe(owner)
            continue
        for path, module in owner.named_modules(name):
            prints.update((f"{path}.{key}", _describe(v)) for key, v in vars(module).items())
    prints["an optimizer or a schedule"] = [
        (
            _Same(optimizer),
            advances_schedule,
            [(dict(g.settings), _describe(tuple(g.params))) for g in optimizer.param_groups],
            (schedule := optimizer._schedule) and (_Same(schedule), schedule._describe()),
        )
        for optimizer, advances_schedule in setup.optimizations
    ]
    prints["the scaler"] = setup.scaler and (_Same(setup.scaler), setup.scaler._rule)
    prints["the config"] = (setup.amp_dtype, setup.policy, setup.accumulation_steps, setup.fusion)
    prints["data parallelism"] = setup.place
    prints["config.cpu_kernels"] = config.cpu_kernels
    return {name: value for name, value in prints.items() if value is not None}


def first_difference(old: Fingerprint, new: Fingerprint) -> str | None:
    return next((name for name in (*new, *old) if old.get(name) != new.get(name)), None)
