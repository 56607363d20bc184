"""Resizing, one axis at a time: each new element is a weighted sum of a few old ones, its *taps*.

Coordinates are computed in float32, or float64, in PyTorch's order of operations. That decides
which element is the nearest where two are about as near.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from amptutor.formats.dtypes import Shape, float32, int64
from amptutor.ir.op import only_floating
from amptutor.kernels.lazy import Lazy, where
from amptutor.ops.indexing import pick, put_back
from amptutor.ops.registry import define


class Resizing(NamedTuple):
    mode: str
    size: Shape  # of the axes after the batch and the channels
    scale_factor: tuple[float, ...] | None  # if it, and not the ratio of sizes, places the elements
    align_corners: bool
    antialias: bool


class SourcePixels(NamedTuple):
    axis: int
    places: Lazy  # (taps, new length); or just (new length,), with no weights
    weights: Lazy | None


def _cubic(distance: Lazy, a: float) -> Lazy:
    """Keys' cubic convolution kernel, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, far)


def _grid(anchor: Lazy, taps: int, length: int) -> tuple[Lazy, Lazy]:
    """Each tap's number, and that of its new element."""
    grid = anchor.constant(0, shape=(taps, length))
    return grid.positions(0).to(anchor.dtype), grid.positions(1).to(anchor.dtype)


def _interpolating(anchor: Lazy, new: int, step: float, how: Resizing) -> tuple[Lazy, Lazy]:
    is_cubic = how.mode == "bicubic"
    tap, element = _grid(anchor, 4 if is_cubic else 2, new)
    source = element * step if how.align_corners else (element + 0.5) * step - 0.5
    source = source if is_cubic else source.maximum(0)
    below = source.then("floor")
    fraction = source - below
    if is_cubic:
        return below + (tap - 1), _cubic(abs(tap - 1 - fraction), a=-0.75)
    return below + tap, where(tap > 0, fraction, 1 - fraction)


def _antialiasing(anchor: Lazy, old: int, new: int, step: float, mode: str) -> tuple[Lazy, Lazy]:
    """When shrinking, the kernel is stretched so that it leaves no old element out."""
    radius, stretch = 2 if mode == "bicubic" else 1, max(step, 1.0)
    tap, element = _grid(anchor, 2 * math.ceil(radius * stretch) + 1, new)
    center = (element + 0.5) * step
    first = (center - radius * stretch + 0.5).then("floor").maximum(0)
    end = (center + radius * stretch + 0.5).then("floor").minimum(old)
    distance = abs(first + tap - center + 0.5) / stretch
    curve = _cubic(distance, a=-0.5) if mode == "bicubic" else 1 - distance
    weights = where((first + tap < end) & (distance < radius), curve, 0).stored()
    return (first + tap).minimum(end - 1), weights / weights.sum(0, keep=True)


def _step(old: int, new: int, factor: float | None, how: Resizing) -> float:
    """How far apart the new elements lie, counted in old ones."""
    if how.align_corners:
        return (old - 1) / (new - 1) if new > 1 else 0.0
    # PyTorch's CPU kernels have shortcuts for these sizes, and those ignore the factor.
    is_copied = new == old and (how.antialias or how.mode not in ("bicubic", "nearest-exact"))
    is_doubled = new == 2 * old and how.mode == "nearest"
    return old / new if factor is None or is_copied or is_doubled else 1 / factor


def _all_taps(anchor: Lazy, shape: Shape, how: Resizing) -> Iterator[SourcePixels]:
    for number, (old, new) in enumerate(zip(shape[2:], how.size, strict=True)):
        step = _step(old, new, how.scale_factor[number] if how.scale_factor else None, how)
        if old == new and (step == 1 or old == 1):
            continue
        weights = None
        if how.mode.startswith("nearest"):
            element = anchor.constant(0, shape=(new,)).positions().to(float32)
            places = ((element + 0.5 * (how.mode == "nearest-exact")) * step).then("floor")
        else:
            places, weights = (
                _antialiasing(anchor, old, new, step, how.mode)
                if how.antialias
                else _interpolating(anchor, new, step, how)
            )
            weights = weights.stored().reshape(weights.shape + (1,) * (len(how.size) - number - 1))
        yield SourcePixels(
            number + 2, places.to(int64).maximum(0).minimum(old - 1).stored(), weights
        )


def _gradient(grad: Lazy, input_shape: Shape, how: Resizing) -> Lazy:
    for axis, places, weights in _all_taps(grad, input_shape, how):
        shares = grad if weights is None else grad.unsqueeze(axis) * weights
        grad = put_back(shares, axis, places, input_shape[axis])
    return grad


@define("interpolate", op_class="gray", dtype=only_floating, gradients={"x": _gradient})
def interpolate(x: Lazy, how: Resizing) -> Lazy:
    for axis, places, weights in reversed(list(_all_taps(x, x.shape, how))):
        x = pick(x, axis, places)
        x = x if weights is None else (x * weights).sum(axis)
    return x
