"""The `auto_cast` region and the `use_recipe` block that this thread is in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from amptutor.formats.dtypes import DType
from amptutor.ir.op import Call, OpClass
from amptutor.support.source import Source


@dataclass(frozen=True, eq=False)
class Region:
    """One entry into an `auto_cast` block. It inherits `dtype` and `classes` from `parent`."""

    enable: bool
    dtype: DType | None
    classes: Mapping[str, OpClass]  # the custom lists, by op type
    parent: Region | None
    source: Source
    # In eager code, the dtype that each input of an op is to have. `amp` supplies the rule.
    input_dtypes: Callable[[Region, Call], list[DType]]
    expects_amp: bool = False  # An enabled `autocast`: a graph without AMP warns of it.


class RecipeScope(Protocol):
    """One entry into a `use_recipe` block. `amp` supplies it."""

    @property
    def recipe(self) -> object: ...

    def run_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def inside_part(self, part: str) -> AbstractContextManager[None]:
        """For an imported model, which plays its parts' ops and does not call the parts."""

    def linear(self, x: Any, weight: Any, bias: Any) -> Any: ...


class _Current(threading.local):
    region: Region | None = None
    recipe: RecipeScope | None = None


current = _Current()
