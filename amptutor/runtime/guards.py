"""All that a trace depended on, apart from its inputs, as one value that can be compared."""

import operator
from collections.abc import Collection, Hashable, Iterable
from itertools import chain
from typing import Any

from amptutor.frontend import Tensor
from amptutor.layers.module import Module
from amptutor.optim.schedule import LRScheduler
from amptutor.ranks.world import world
from amptutor.runtime.members import Members
from amptutor.support.config import config

# By what to tell the user when it changes.
Guards = dict[str, object]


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
        # A tracer that `build` left in an attribute is a result of tracing, not a cause.
        return None if value._trace else (_Same(value._array), value._type, value.requires_grad)
    if isinstance(value, int | float | str | None):
        return repr(value)
    return tuple(map(_describe, value)) if isinstance(value, tuple) else _Same(value)


def take_guards(
    attributes: dict[str, Any], members: Members, captured: Iterable[Module | Tensor]
) -> Guards:
    """`captured` are modules and tensors that `build` used but the graph does not hold."""
    guards: Guards = {f"graph.{name}": _describe(value) for name, value in attributes.items()}
    owners = [
        *members.attributes.items(),
        *((f"<{type(s).__name__} {id(s)}>", s) for s in captured),
    ]
    for name, owner in owners:
        if isinstance(owner, Tensor):
            guards[name] = _describe(owner)
            continue
        for path, module in owner.named_modules(name):
            guards.update((f"{path}.{key}", _describe(v)) for key, v in vars(module).items())
    guards["an optimizer or a schedule"] = [
        (
            _Same(optimizer),
            advances_schedule,
            [(dict(g.settings), _describe(tuple(g.params))) for g in optimizer.param_groups],
            (schedule := optimizer._schedule) and (_Same(schedule), schedule._describe()),
        )
        for optimizer, advances_schedule in members.optimizations
    ]
    guards["the scaler"] = members.scaler and (_Same(members.scaler), members.scaler._rule)
    setup = members.setup
    guards["the config"] = (setup.amp_dtype, setup.policy, setup.accumulation_steps, setup.fusion)
    guards["data parallelism"] = setup.place
    guards["config.cpu_kernels"] = config.cpu_kernels
    return {name: value for name, value in guards.items() if value is not None}


def first_difference(old: Guards, new: Guards) -> str | None:
    return next((name for name in (*new, *old) if old.get(name) != new.get(name)), None)


class Watch:
    """Tells in microseconds that nothing which the guards describe has been assigned to.

    It holds a live view of each dict, and compares what is in them by identity, in C.
    """

    def __init__(
        self, own: list[object], members: Members, captured: Iterable[Module | Tensor]
    ) -> None:
        """`own` are the values that the graph itself holds."""
        owners = [*members.attributes.values(), *captured]
        holders: list[object] = [m for o in owners if isinstance(o, Module) for m in o.modules()]
        self._views: list[Collection[object]] = []
        for optimizer, _ in members.optimizations:
            holders.append(optimizer)
            self._views += [
                optimizer.param_groups,
                *(g.settings.values() for g in optimizer.param_groups),
            ]
            schedule = optimizer._schedule
            while isinstance(schedule, LRScheduler):
                holders.append(schedule)
                schedule = getattr(schedule, "scheduler", None)
        self._views += [vars(holder).values() for holder in holders]
        held = [*owners, *members.setup.trained, *chain.from_iterable(self._views)]
        tensors = [value for value in held if isinstance(value, Tensor)]
        tensors += [*members.setup.counters, *(members.setup.scaling or ())[:2]]
        fields: list[tuple[object, str]] = [(config, "_cpu_kernels"), (world, "place")]
        fields += [
            (t, name) for t in dict.fromkeys(tensors) for name in ("_array", "_requires_grad")
        ]
        fields += [(members.scaler, "_rule")] * (members.scaler is not None)
        self._objects, self._names = zip(*fields, strict=True)
        self._seen = self._look(own)

    def _look(self, own: list[object]) -> list[object]:
        return [*own, *chain.from_iterable(self._views), *map(getattr, self._objects, self._names)]

    def is_unchanged(self, own: list[object]) -> bool:
        now = self._look(own)
        return len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))
