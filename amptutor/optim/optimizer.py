"""What optimizers share: groups, state, clipping, and saving."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from amptutor.core import revision
from amptutor.core.dtypes import float64, int64
from amptutor.core.errors import CheckpointError
from amptutor.core.grad_mode import no_grad
from amptutor.frontend import Tensor, conversion, creation, state, tracing
from amptutor.frontend.state import Restoration, Writes, saved_entry
from amptutor.optim.clipping import clip, total_norm
from amptutor.optim.groups import CHECKS, ParamGroup

if TYPE_CHECKING:
    from amptutor.optim.schedule import LRScheduler

Settings = Mapping[str, Any]
Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class Optimizer(ABC):
    """The base of SGD, Adam and AdamW.

    The arithmetic and the state are float32 even for half parameters, which are rounded once.
    """

    def __init__(self, params: Parameters, defaults: Settings) -> None:
        self.defaults = {**defaults, "clip_grad_max_norm": None, "clip_grad_norm_type": 2.0}
        self.param_groups: list[ParamGroup] = []
        self._schedule: LRScheduler | None = None
        self._drivers: list[weakref.ref[Any]] = []  # the graphs that advance that schedule
        self._state: dict[Tensor, dict[str, Tensor]] = {}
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

    @abstractmethod
    def _slots(self, settings: Settings) -> tuple[str, ...]:
        """The state of each parameter. "step" is a count, the rest start as zeros of its shape."""

    @abstractmethod
    def _rule(
        self,
        weight: Tensor,
        gradient: Tensor,
        rate: Tensor,
        slots: dict[str, Tensor],
        settings: Settings,
    ) -> Tensor:
        """Returns the next weight, and replaces the entries of `slots` by their next values."""

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds parameters, with settings that override the defaults."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError("A parameter group must be a dict with the key 'params'.")
        given = dict(param_group)
        listed = given.pop("params")
        params = [listed] if isinstance(listed, Tensor) else list(listed)
        for parameter in params:
            if not isinstance(parameter, Tensor) or not parameter.is_leaf:
                kind = "a computed tensor" if isinstance(parameter, Tensor) else type(parameter)
                cure = conversion.pytorch_hint(parameter) or " Pass model.parameters()."
                raise TypeError(
                    f"An optimizer takes parameters or leaf tensors, but got {kind}.{cure}"
                )
        if len({*params, *self._parameters()}) != len(params) + len(self._parameters()):
            raise ValueError("A parameter is listed twice, and would be updated twice. Keep one.")
        group = ParamGroup(self, params, self.defaults | given)
        self._slots(group.settings)  # Settings that contradict each other fail here.
        for parameter in params:
            state.make_state(parameter)
        self.param_groups.append(group)
        revision.bump()

    @property
    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        """Each parameter's moments and counts, by name, from its first step on."""
        return {parameter: dict(slots) for parameter, slots in self._state.items() if slots}

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group.params]

    def _rate(self, group: ParamGroup) -> Tensor:
        return self._schedule._current_rate(group) if self._schedule else group.base_rate

    def _state_of(self, parameter: Tensor, settings: Settings) -> dict[str, Tensor]:
        """Made on first use, and moved to wherever the parameter has gone."""
        owned = self._state.setdefault(parameter, {})
        slots = self._slots(settings)
        for slot in slots:
            shape, dtype = (
                ((), int64) if slot == "step" else (parameter.shape, parameter.dtype.compute)
            )
            if slot not in owned:
                owned[slot] = state.make_state(creation.zeros(shape, dtype=dtype))
            state.relocate(owned[slot], parameter.device, dtype)
        return {slot: owned[slot] for slot in slots}

    def _update(
        self, group: ParamGroup, rate: Tensor, gradients: Mapping[Tensor, Tensor]
    ) -> Writes:
        """One step for the group's parameters that have a gradient."""
        settings = group.settings
        params = [parameter for parameter in group.params if parameter in gradients]
        chosen = [gradients[parameter].to(parameter.dtype.compute) for parameter in params]
        if params and settings["clip_grad_max_norm"] is not None:
            norm = total_norm(chosen, settings["clip_grad_norm_type"])
            chosen = clip(chosen, norm, settings["clip_grad_max_norm"])
        targets = dict.fromkeys((p.device, p.dtype.compute) for p in params)
        rates = {target: rate.to(*target) for target in targets}
        writes = []
        for parameter, gradient in zip(params, chosen, strict=True):
            owned = self._state_of(parameter, settings)
            slots, dtype = dict(owned), gradient.dtype
            weight = self._rule(
                parameter.to(dtype), gradient, rates[parameter.device, dtype], slots, settings
            )
            writes.append((parameter, weight.to(parameter.dtype)))
            writes += [(owned[slot], slots[slot]) for slot in owned]
        return writes

    def _refuse_in_graph(self, method: str) -> None:
        tracing.refuse_inside_build(
            f"optimizer.{method} was called",
            "A graph schedules its optimizer: pass it to add_optimizer, and call loss.backward().",
        )

    def step(self) -> None:
        """Updates the parameters that have a `.grad`. A graph does this by itself."""
        self._refuse_in_graph("step")
        gradients = {p: p.grad for p in self._parameters() if p.grad is not None}
        with no_grad(), tracing.outside_regions():
            updates = [self._update(g, self._rate(g), gradients) for g in self.param_groups]
            state.write(write for writes in updates for write in writes)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._refuse_in_graph("zero_grad")
        for parameter in self._parameters():
            if parameter.grad is not None:
                parameter.grad = None if set_to_none else creation.zeros_like(parameter)

    def _numbered(self) -> list[tuple[int, Tensor, ParamGroup]]:
        pairs = [(parameter, group) for group in self.param_groups for parameter in group.params]
        return [(number, parameter, group) for number, (parameter, group) in enumerate(pairs)]

    def state_dict(self) -> dict[str, Any]:
        """Copies of the state by parameter number, and each group's settings and base rate."""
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
                    "lr": group.base_rate.item(),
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
            settings = [
                {key: CHECKS[key](key, group[key]) for key in self.defaults} for group in groups
            ]
            loaded = dict(zip(self.param_groups, settings, strict=True))
            writes = [
                (g.base_rate, creation.tensor(s.pop("lr"), float64)) for g, s in loaded.items()
            ]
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
        wanted = () if saved is None else self._slots(settings)
        return [
            state.restoring(tensor, saved[slot], f"{slot} of parameter {number}")
            if slot in wanted
            else (tensor, creation.zeros_like(tensor))
            for slot, tensor in self._state.get(parameter, {}).items()
        ]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.param_groups))})"
