"""The plain attributes of PyTorch's modules, such as a dropout's `p` and `training`.

An import has its own copy of them, as of the weights. They are lent to the PyTorch modules for the
time of an export.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

Settings = dict[str, dict[str, Any]]  # by module path, and then by attribute


def is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_setting, value))
    return isinstance(value, int | float | str | None)


def settings_of(module: Any) -> dict[str, Any]:
    attributes = vars(module).items()
    return {name: v for name, v in attributes if not name.startswith("_") and is_setting(v)}


@contextmanager
def lent(modules: Mapping[str, Any], settings: Settings) -> Iterator[None]:
    before = {path: settings_of(module) for path, module in modules.items()}
    try:
        for path, module in modules.items():
            vars(module).update(settings[path])
        yield
    finally:
        for path, module in modules.items():
            vars(module).update(before[path])
