"""The base of layers that are one function with some settings."""

from collections.abc import Callable
from typing import Any

from amptutor.frontend import Tensor
from amptutor.layers.module import Module


class Configured(Module):
    """Calls `function` with its inputs and its settings, which are ordinary attributes."""

    def __init__(self, function: Callable[..., Tensor], **settings: Any) -> None:
        super().__init__()
        self._function = function
        self._setting_names = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names}

    def forward(self, *inputs: Any, **named_inputs: Any) -> Tensor:
        return self._function(*inputs, **named_inputs, **self._settings())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
