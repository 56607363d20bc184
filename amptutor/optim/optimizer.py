"""What optimizers share: groups, state, clipping, and saving."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from amptutor.formats.dtypes import float64
from amptutor.frontend import Tensor, conversion, creation, state, tracing
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.state import Restoration, saved_entry
from amptutor.frontend.writes import Writes
from amptutor.optim.groups import CHECKS, ParamGroup
from amptutor.optim.half_weights import COMPENSATION
from amptutor.optim.update_rule import Settings, Slots, UpdateRule, slot_type
from amptutor.support.errors import CheckpointError
from amptutor.support.source import warn

if TYPE_CHECKING:
    from amptutor.optim.schedule import LRScheduler

Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]


def _check_parameters(params: list[Any]) -> None:
    for parameter in params:
        if not isinstance(parameter, Tensor) or not parameter.is_leaf:
            kind = "a computed tensor" if isinstance(parameter, Tensor) else type(parameter)
            fix = conversion.pytorch_hint(parameter) or " Pass model.parameters()."
            raise TypeError(f"An optimizer takes parameters or leaf tensors, but got {kind}.{fix}")
    if len(set(params)) != len(params):
        raise ValueError("A parameter is listed twice, and would be updated twice. Keep one.")


class Optimizer(ABC):
    """The base of SGD, Adam, AdamW and RMSprop.

    The arithmetic and the state are float32 even for half parameters, which are rounded once, as
    `weight_rounding` says: to the "nearest", by "stochastic" rounding, or with "kahan" summation.
    """

    _all: ClassVar[weakref.WeakSet[Optimizer]] = weakref.WeakSet()

    def __init__(
        self, params: Parameters, defaults: Settings, weight_rounding: str = "nearest"
    ) -> None:
        self.defaults = {**defaults, "clip_grad_max_norm": None, "clip_grad_norm_type": 2.0}
        self.defaults["weight_rounding"] = weight_rounding
        self.param_groups: list[ParamGroup] = []
        self._schedule: LRScheduler | None = None
        self._drivers: list[weakref.ref[Any]] = []  # the graphs that advance that schedule
        self._state: dict[Tensor, Slots] = defaultdict(dict)
        if isinstance(params, Tensor | Mapping) or not isinstance(params, Iterable):
            raise TypeError(
                f"params must be model.parameters(), or a list of tensors or of groups, "
                f"but got {type(params).__name__}."
            )
        listed: list[Any] = list(params)
        if not listed:
            raise ValueError("The optimizer got no parameters. Pass a fresh model.parameters().")
        for group in listed if isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)
        self._all.add(self)

    @abstractmethod
    def _slots(self, settings: Settings) -> tuple[str, ...]:
        """The state of each parameter. "step" is a count, the rest start as zeros of its shape."""

    @classmethod
    @abstractmethod
    def _rule(
        cls,
        weight: Tensor,
        gradient: Tensor,
        lr: Tensor,
        slots: dict[str, Tensor],
        settings: Settings,
    ) -> Tensor:
        """Returns the next weight, and replaces the entries of `slots` by their next values."""

    def _all_slots(self, settings: Settings) -> tuple[str, ...]:
        slots = self._slots(settings)
        return (*slots, COMPENSATION) if settings["weight_rounding"] == "kahan" else slots

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds parameters, with settings that override the defaults."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError("A parameter group must be a dict with the key 'params'.")
        given = dict(param_group)
        listed = given.pop("params")
        params = [listed] if isinstance(listed, Tensor) else list(listed)
        _check_parameters([*self._parameters(), *params])
        group = ParamGroup(self, params, self.defaults | given)
        self._slots(group.settings)  # Settings that contradict each other fail here.
        for parameter in params:
            state.make_state(parameter)
        self.param_groups.append(group)

    @property
    def state(self) -> dict[Tensor, Slots]:
        """Each parameter's moments and counts, by name, from its first step on. Edits count."""
        return self._state

    @state.setter
    def state(self, value: dict[Tensor, Slots]) -> None:
        self._state = value

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_drivers": []}  # A copy is in no graph.

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._all.add(self)

    def _parameters(self) -> list[Tensor]:
        if not all(isinstance(group, ParamGroup) for group in self.param_groups):
            raise TypeError(
                "param_groups holds a plain dict. Take it out, and pass it to add_param_group."
            )
        return [parameter for group in self.param_groups for parameter in group.params]

    @classmethod
    def _trained_by_any(cls) -> set[int]:
        """The parameters' ids. One optimizer's bad edit must not fail other optimizers' graphs."""
        groups = (group for optimizer in list(cls._all) for group in optimizer.param_groups)
        return {id(p) for group in groups if isinstance(group, ParamGroup) for p in group.params}

    def _adopt_parameters(self) -> list[Tensor]:
        """Before a step, since a group's list of parameters may have been edited."""
        _check_parameters(parameters := self._parameters())
        return [state.make_state(parameter) for parameter in parameters]

    def _lr(self, group: ParamGroup) -> Tensor:
        return self._schedule._current_lr(group.base_lr) if self._schedule else group.base_lr

    def _state_of(self, parameter: Tensor, settings: Settings) -> Slots:
        """Made on first use, and moved to wherever the parameter has gone."""
        slots = self._all_slots(settings)
        owned = self._state.setdefault(parameter, {}) if slots else {}
        for slot in slots:
            shape, dtype = slot_type(parameter, slot)
            value = owned.get(slot)
            if not getattr(
                value, "_is_state", False
            ):  # None yet, or one that the user has put here.
                value = (
                    creation.zeros(shape, dtype=dtype)
                    if value is None
                    else creation.tensor(value, dtype)
                )
                if value.shape != shape:
                    raise ValueError(
                        f"The optimizer's state {slot!r} must have shape {shape}, but was set to "
                        f"one of shape {value.shape}. To start it afresh, delete it."
                    )
                owned[slot] = state.make_state(value)
            state.relocate(owned[slot], parameter.device, dtype)
        return {slot: owned[slot] for slot in slots}

    def _update_rule(self, group: ParamGroup) -> UpdateRule:
        settings = dict(group.settings)
        slots, rounding = self._all_slots(settings), settings["weight_rounding"]
        if rounding != "nearest" and not any(p.dtype.is_half for p in self._parameters()):
            warn(
                f"weight_rounding={rounding!r} has no effect on float32 weights. It is for a model "
                "with no master weights: convert it with model.to(amptutor.bfloat16)."
            )
        return UpdateRule(tuple(group.params), settings, group.base_lr, slots, self._rule)

    def _refuse_in_graph(self, method: str) -> None:
        tracing.refuse_inside_build(
            f"optimizer.{method} was called",
            "A graph schedules its optimizer: pass it to add_optimizer, and call loss.backward().",
        )

    def step(self) -> None:
        """Updates the parameters that have a `.grad`. A graph does this by itself."""
        self._refuse_in_graph("step")
        gradients = {p: p.grad for p in self._adopt_parameters() if p.grad is not None}
        with no_grad(), tracing.outside_regions():
            writes = []
            for group in self.param_groups:
                slots_of = partial(self._state_of, settings=group.settings)
                writes += self._update_rule(group).writes(self._lr(group), gradients, slots_of)
            state.write(writes)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._refuse_in_graph("zero_grad")
        for parameter in self._parameters():
            if parameter.grad is not None:
                parameter.grad = None if set_to_none else creation.zeros_like(parameter)

    def _numbered(self) -> list[tuple[int, Tensor, ParamGroup]]:
        pairs = [(parameter, group) for group in self.param_groups for parameter in group.params]
        return [(number, parameter, group) for number, (parameter, group) in enumerate(pairs)]

    def state_dict(self) -> dict[str, Any]:
        """Copies of the state by parameter number, and each group's settings and base lr."""
        numbered = self._numbered()
        return {
            "type": type(self).__name__,
            "state": {
                number: {
                    k: v._snapshot() for k, v in self._state_of(parameter, group.settings).items()
                }
                for number, parameter, group in numbered
                if parameter.requires_grad or parameter in self._state
            },
            "param_groups": [
                {
                    "params": [number for number, _, owner in numbered if owner is group],
                    "lr": group.base_lr.item(),
                    **group.settings,
                }
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads everything, or raises `CheckpointError` and changes nothing."""
        state.restore(self._loading(state_dict))

    def _loading(self, saved: Mapping[str, Any]) -> Restoration:
        name = type(self).__name__
        kind, states, groups = (
            saved_entry(saved, k, name) for k in ("type", "state", "param_groups")
        )
        try:
            sizes = [len(group["params"]) for group in groups]
            if (kind, sizes) != (name, own := [len(group.params) for group in self.param_groups]):
                raise ValueError(
                    f"It is for {kind} with groups of {sizes} parameters, not of {own}."
                )
            # Files from before `weight_rounding` was a setting have none.
            groups = [
                {"weight_rounding": own["weight_rounding"], **group}
                for own, group in zip(self.param_groups, groups, strict=True)
            ]
            settings = [
                {key: CHECKS[key](key, group[key]) for key in self.defaults} for group in groups
            ]
            loaded = dict(zip(self.param_groups, settings, strict=True))
            writes = [(g.base_lr, creation.tensor(s.pop("lr"), float64)) for g, s in loaded.items()]
            for number, parameter, group in self._numbered():
                writes += self._loading_slots(parameter, loaded[group], states.get(number), number)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            problem = f"It has no {error}." if isinstance(error, KeyError) else error
            raise CheckpointError(
                f"The saved state does not fit this {name}. {problem} "
                "Make the optimizer as it was when the state was saved."
            ) from None

        def finish() -> None:
            for group, values in loaded.items():
                group.update(values)

        return Restoration(writes, [finish])

    def _loading_slots(
        self, parameter: Tensor, settings: Settings, saved: Any, number: int
    ) -> Writes:
        """What the saved state lacks, as for a parameter that was frozen then, starts afresh."""
        if saved is not None:
            self._state_of(parameter, settings)
        wanted = () if saved is None else self._all_slots(settings)
        return [
            state.restoring(tensor, saved[slot], f"{slot} of parameter {number}")
            if slot in wanted
            else (tensor, creation.zeros_like(tensor))
            for slot, tensor in self._state.get(parameter, {}).items()
            if getattr(tensor, "_is_state", False)
        ]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.param_groups))})"
