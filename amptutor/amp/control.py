"""What a model's own code can say about precision: markers and regions."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from typing import Self

from amptutor.amp.coloring import per_op_dtypes
from amptutor.amp.policy import Policy, class_of, sort_into_classes
from amptutor.formats.dtypes import DType, check_half, float16
from amptutor.frontend import Tensor
from amptutor.frontend.dispatch import apply
from amptutor.frontend.grad_mode import Function, decorate
from amptutor.ir import regions
from amptutor.ir.op import Call
from amptutor.ir.regions import Region
from amptutor.ops import casts
from amptutor.support.checks import check_flag
from amptutor.support.source import calling_line


def white_identity(x: Tensor) -> Tensor:
    """Returns x, and counts as a white op: gray ops between it and another one become half."""
    return apply(casts.white_identity, x=x)


def black_identity(x: Tensor) -> Tensor:
    """Returns x, and counts as a black op: the gray ops after it stay float32."""
    return apply(casts.black_identity, x=x)


def check_device_type(name: str, device: object) -> str:
    """Returns "cuda" or "cpu". The device need not be there."""
    kind, _, index = str(device).partition(":")
    if kind not in ("cuda", "cpu") or (index and not index.isdecimal()):
        raise ValueError(f"{name} must be 'cuda' or 'cpu', but got {device!r}.")
    return kind


@functools.cache
def _eager_policy() -> Policy:
    return Policy.preset("pytorch")


def _eager_input_dtypes(region: Region, call: Call) -> list[DType]:
    outer: Region | None = region
    while outer is not None and not outer.enable:
        outer = outer.parent
    if outer is None or call.op is casts.cast:
        return [kind.dtype for kind in call.types]
    listed = region.classes.get(call.op.name) or class_of(_eager_policy(), call.op)
    return per_op_dtypes(call, listed if region.enable else "black", region.dtype or float16)


class auto_cast:
    """A region of code, as a `with` block or a decorator.

    In a graph with AMP on, ops inside `enable=False` are treated as black, and the custom lists
    move op types to white or black. In eager code the region turns AMP on, op by op as under the
    "pytorch" policy, in `dtype` (float16 by default). Regions nest and are per thread; an inner
    one inherits the dtype and the lists.
    """

    def __init__(
        self,
        enable: bool = True,
        *,
        dtype: DType | None = None,
        custom_white_list: Iterable[str] = (),
        custom_black_list: Iterable[str] = (),
    ) -> None:
        if callable(enable):
            raise TypeError("auto_cast needs parentheses as a decorator: @auto_cast(enable=True).")
        if isinstance(enable, str):
            raise TypeError(
                f"auto_cast takes no device. Leave out {enable!r}, or use autocast({enable!r})."
            )
        self._enable = check_flag("enable", enable)
        self._dtype = None if dtype is None else check_half(dtype)
        self._classes = sort_into_classes(
            white=custom_white_list or (), black=custom_black_list or ()
        )
        self._source = calling_line()
        # What each open block will restore, by thread. The innermost region's parent would not
        # do: a generator may yield inside a block of its own.
        self._outer: dict[int, list[Region | None]] = {}

    def __enter__(self) -> Self:
        parent = regions.current.region
        self._outer.setdefault(threading.get_ident(), []).append(parent)
        regions.current.region = self._region(parent)
        return self

    def _region(self, parent: Region | None) -> Region:
        return Region(
            enable=self._enable,
            dtype=self._dtype or (parent.dtype if parent else None),
            classes={**(parent.classes if parent else {}), **self._classes},
            parent=parent,
            source=self._source,
            input_dtypes=_eager_input_dtypes,
        )

    def __exit__(self, *exception: object) -> None:
        regions.current.region = self._outer[threading.get_ident()].pop()

    def __call__(self, function: Function) -> Function:
        return decorate(function, self)
