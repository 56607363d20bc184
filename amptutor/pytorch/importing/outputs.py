"""Gives an imported module's results the shape that they had in PyTorch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of one tensor among the results."""

    position: int


class Outputs(dict[str, Any]):
    """In the place of a dataclass or of transformers' `ModelOutput`: by key, attribute or index."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The model returned {', '.join(self)}, but no {name}.")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def map_results(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Calls `convert` on all that is not a container."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | Slot):
        value = Outputs({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        has_fields = isinstance(value, Outputs) or dataclasses.is_dataclass(value)
        items = {key: map_results(item, convert) for key, item in value.items()}
        return Outputs(items) if has_fields else items
    if isinstance(value, tuple | list):
        parts = [map_results(item, convert) for item in value]
        kind: Any = type(value)
        return kind(*parts) if hasattr(value, "_fields") else kind(parts)
    return convert(value)


def fill(returned: Any, tensors: Sequence[Any]) -> Any:
    return map_results(returned, lambda v: tensors[v.position] if isinstance(v, Slot) else v)
