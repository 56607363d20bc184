"""The imported model: a tree of modules that mirrors PyTorch's, with a root that can be called."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from amptutor.frontend import Tensor, conversion, tracing
from amptutor.layers.module import Module, describe_tree
from amptutor.pytorch.importing.outputs import fill
from amptutor.pytorch.importing.playback import Playback
from amptutor.pytorch.importing.pytorch_fix import pytorch_code
from amptutor.runtime.inputs import Signature
from amptutor.support.errors import GraphError
from amptutor.support.pytree import flatten

if TYPE_CHECKING:
    from amptutor.pytorch.importing.importer import Importer


def read_call(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], device: str
) -> tuple[Signature, list[Tensor]]:
    """Sorts arguments into tensors and the rest, which an export freezes."""

    def as_leaf(value: Any) -> Tensor | None:
        is_data = isinstance(value, Tensor | np.ndarray) or conversion.is_foreign(value)
        return conversion.as_tensor(value, device) if is_data else None

    tensors: list[Tensor] = []
    spec = flatten((args, dict(sorted(kwargs.items()))), as_leaf, tensors)
    return Signature(spec, tuple(tensor._type for tensor in tensors)), tensors


class Part(Module):
    """Holds one PyTorch module's parameters, buffers, settings and children, by their names."""

    def __init__(self, title: str, details: str) -> None:
        super().__init__()
        self._title, self._details = title, details

    def __setattr__(self, name: str, value: Any) -> None:
        """The code is PyTorch's, so it would not call another kind of module."""
        old = vars(self).get(name)
        if isinstance(old, Part) and getattr(value, "_title", type(value).__name__) != old._title:
            raise GraphError(
                f"{name} is a part of an imported model, and cannot be replaced by a "
                f"{type(value).__name__}. Change the PyTorch module, and call from_torch again."
            )
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise GraphError(
            f"This {self._title} is a part of an imported model, and runs only within it. "
            "To call it alone, pass the PyTorch submodule to from_torch."
        )

    def __getitem__(self, key: int | str) -> Module:
        children = dict(self.named_children())
        return children[key] if isinstance(key, str) else list(children.values())[key]

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __repr__(self) -> str:
        return describe_tree(self._title, self._details, dict(self.named_children()))


class ImportedModule(Part):
    """What `from_torch` returns. It is called as the PyTorch module was."""

    _importer: Importer
    _translate_fix = staticmethod(pytorch_code)  # A diagnosis looks for this.

    def _tensor_at(self, path: str) -> Tensor:
        tensor: Any = functools.reduce(getattr, path.split("."), self)
        assert isinstance(tensor, Tensor)
        return tensor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = {path: self._tensor_at(path) for path in self._importer.state_paths}
        device = next((tensor.device for tensor in state.values()), None)
        signature, inputs = read_call(args, kwargs, device or "cpu")
        device = device or next((tensor.device for tensor in inputs), "cpu")
        recording = self._importer.recording(self, signature, state)
        trace = tracing.current.trace
        playback = Playback(recording, state, device, trace.module if trace else "")
        return fill(recording.returned, playback.run(inputs))
