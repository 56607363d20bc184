"""A parameter group: a dict of settings whose learning rate lives in a tensor."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from amptutor.formats.dtypes import float64
from amptutor.frontend import Tensor, creation, state, tracing
from amptutor.optim.clipping import check_norm_type
from amptutor.optim.half_weights import ROUNDINGS
from amptutor.support.checks import check_choice, check_flag, check_number
from amptutor.support.source import warn

if TYPE_CHECKING:
    from amptutor.optim.optimizer import Optimizer


def _not_negative(name: str, value: object) -> float:
    return check_number(name, value, at_least=0)


def _betas(name: str, value: Any) -> tuple[float, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair of numbers, but got {value!r}.")
    return tuple(check_number(f"Each of {name}", beta, at_least=0, below=1) for beta in value)


CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("lr", "momentum", "dampening", "weight_decay", "eps"), _not_negative),
    "nesterov": check_flag,
    "amsgrad": check_flag,
    "centered": check_flag,
    "alpha": lambda name, value: check_number(name, value, at_least=0, at_most=1),
    "betas": _betas,
    "weight_rounding": lambda name, value: check_choice(name, value, ROUNDINGS),
    "clip_grad_max_norm": lambda name, value: None if value is None else _not_negative(name, value),
    "clip_grad_norm_type": check_norm_type,
}
# PyTorch's and OneFlow's options that would change the update, with the value at which they do not.
_UNSUPPORTED = {"maximize": False, "differentiable": False, "do_bias_correction": True}
_CHANGE_NO_RESULT = (
    "foreach",
    "fused",
    "capturable",
    "contiguous_params",
    "initial_lr",
    "param_names",
)


def refuse_reading_lr() -> None:
    tracing.refuse_inside_build(
        "A learning rate was read",
        "It would stay at this first value. Read it between calls, or from a step hook's event.",
    )


class ParamGroup(MutableMapping[str, Any]):
    """Reading "lr" gives the next update's lr. Writing it sets the base that a schedule scales.

    A new lr is only a write to a tensor. Any other new setting makes graphs compile again.
    """

    def __init__(
        self, optimizer: Optimizer, params: list[Tensor], given: Mapping[str, Any]
    ) -> None:
        self._optimizer = optimizer
        self.params = params
        self.base_lr = state.variable(0.0, float64)
        self.settings: dict[str, Any] = {}
        self.extras: dict[str, Any] = {}  # the user's own keys, such as "name"
        self.update(given)

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return self.params
        if key == "lr":
            refuse_reading_lr()
            with tracing.outside_regions():
                return float(self._optimizer._lr(self).item())
        return self.settings[key] if key in self.settings else self.extras[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            self.params = [value] if isinstance(value, Tensor) else list(value)
        elif key == "lr":
            tracing.refuse_inside_build(
                "A learning rate was set", "Set it between calls of the graph."
            )
            state.write([(self.base_lr, creation.tensor(CHECKS[key](key, value), dtype=float64))])
        elif key in self._optimizer.defaults:
            self.settings[key] = CHECKS[key](key, value)
        elif key in CHECKS:
            raise ValueError(f"{type(self._optimizer).__name__} has no setting {key!r}.")
        else:
            self._check_extra(key, value)
            self.extras[key] = value

    def _check_extra(self, key: str, value: object) -> None:
        """Text is taken for a label, such as the group's name. Anything else may be an option."""
        name, known = type(self._optimizer).__name__, self._optimizer.defaults
        if key in _UNSUPPORTED and value != _UNSUPPORTED[key]:
            raise ValueError(
                f"{name} does not support {key}={value!r}. Its settings are {', '.join(known)}."
                + " To maximize, negate the loss." * (key == "maximize")
            )
        if key in self.extras or key in _UNSUPPORTED or key in _CHANGE_NO_RESULT:
            return
        if close := difflib.get_close_matches(str(key), known, cutoff=0.75):
            warn(f"The group's key {key!r} has no effect. Did you mean {close[0]!r}?")
        elif not isinstance(value, str):
            warn(f"The group's key {key!r} is only stored: {name} has no such setting.")

    def __delitem__(self, key: str) -> None:
        del self.extras[key]

    def __iter__(self) -> Iterator[str]:
        return iter(("params", "lr", *self.settings, *self.extras))

    def __len__(self) -> int:
        return 2 + len(self.settings) + len(self.extras)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        with tracing.active(None):  # Printing is harmless, also inside `build`.
            shown = ", ".join(f"{key}={self[key]!r}" for key in self if key != "params")
        return f"<{len(self.params)} parameters: {shown}>"
