"""Resizing of signals, images and volumes, as a function and as a layer."""

import math
from collections.abc import Sequence
from typing import Any

from amptutor.frontend import Tensor
from amptutor.frontend.dispatch import apply
from amptutor.layers.configured import Configured
from amptutor.layers.pooling import adaptive_avg_pool2d
from amptutor.ops import resampling
from amptutor.support.checks import check_choice, check_integer, check_number
from amptutor.support.source import locate

# The numbers of dimensions that each mode can resize.
_MODES = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
    "area": (1, 2),
}


def _check_settings(
    size: object, scale_factor: object, mode: str, align_corners: object, recompute: object
) -> None:
    check_choice("mode", mode, tuple(_MODES))
    if (size is None) == (scale_factor is None):
        raise ValueError(f"Give either size or scale_factor, and not both.{locate()}")
    if size is not None and recompute:
        raise ValueError(f"recompute_scale_factor goes with scale_factor, not with size.{locate()}")
    if align_corners is not None and not mode.endswith(("linear", "cubic")):
        raise ValueError(f"Mode {mode!r} has no corners to align. Drop align_corners.{locate()}")


def _for_each_dimension(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) else (value,) * count
    if len(values) != count:
        raise ValueError(
            f"{name} needs one number, or {count}: one for each dimension after the batch and the "
            f"channels. It got {value!r}.{locate()}"
        )
    return values


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the dimensions after (batch, channels), to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear" (1-D), "bilinear" or "bicubic" (2-D),
    "trilinear" (3-D), or "area" (1-D and 2-D). Sums are made in float32 and rounded once.
    """
    _check_settings(size, scale_factor, mode, align_corners, recompute_scale_factor)
    old = input.shape[2:]
    if len(old) not in _MODES[mode] or 0 in input.shape[1:]:
        raise ValueError(
            f"Mode {mode!r} needs a shape of (batch, channels) and then "
            f"{' or '.join(map(str, _MODES[mode]))} more sizes, all above 0, but got "
            f"{input.shape}. Unsqueeze the input, or choose another mode.{locate()}"
        )
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"antialias needs mode 'bilinear' or 'bicubic', not {mode!r}.{locate()}")
    factors = None
    if size is None:
        given = _for_each_dimension("scale_factor", scale_factor, len(old))
        factors = tuple(check_number("scale_factor", factor, above=0) for factor in given)
        size = [math.floor(length * factor) for length, factor in zip(old, factors, strict=True)]
    lengths = _for_each_dimension("size", size, len(old))
    new = tuple(check_integer("Each size of the result", n, at_least=1) for n in lengths)
    if mode == "area":
        if len(new) == 2:
            return adaptive_avg_pool2d(input, new)
        return adaptive_avg_pool2d(input.unsqueeze(2), (1, *new)).squeeze(2)
    how = resampling.Resizing(
        mode, new, None if recompute_scale_factor else factors, bool(align_corners), bool(antialias)
    )
    return apply(resampling.interpolate, x=input, how=how)


class Upsample(Configured):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        _check_settings(size, scale_factor, mode, align_corners, recompute_scale_factor)
        super().__init__(
            interpolate,
            size=size,
            scale_factor=scale_factor,
            mode=mode,
            align_corners=align_corners,
            recompute_scale_factor=recompute_scale_factor,
        )
