"""Square brackets: integers, slices, None and the ellipsis."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from amptutor.core.source import locate
from amptutor.frontend import dispatch
from amptutor.ops import views

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def getitem(input: Tensor, key: Any) -> Tensor:
    entries = list(key) if isinstance(key, tuple) else [key]
    used = sum(entry is not None and entry is not ... for entry in entries)
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    if used > input.ndim or len(ellipses) > 1:
        raise IndexError(f"Too many indices for a tensor of shape {input.shape}.{locate()}")
    gap = ellipses[0] if ellipses else len(entries)
    entries[gap : gap + 1] = [slice(None)] * (input.ndim - used)

    ranges: list[tuple[int, int, int]] = []
    shape = []
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        length = input.shape[len(ranges)]
        if isinstance(entry, slice):
            picked = range(length)[entry]
            if picked.step < 0:
                raise ValueError(f"A slice's step must be positive, but got {entry}.{locate()}")
            ranges.append((picked.start if picked else 0, len(picked), picked.step))
            shape.append(len(picked))
        elif -length <= (index := operator.index(entry)) < length:
            ranges.append((index % length, 1, 1))
        else:
            raise IndexError(f"Index {index} is out of range for a size of {length}.{locate()}")
    return dispatch.apply(views.slice, x=input, ranges=tuple(ranges), shape=tuple(shape))
