"""Pooling and maxout. A maximum only compares and copies, so it is clear, and exact in half.

An average adds, which makes it gray. A NaN wins every maximum, so no overflow is hidden.
"""

import math
from typing import NamedTuple

from amptutor.formats.dtypes import Shape, int32
from amptutor.ir.op import Op, only_floating
from amptutor.kernels.lazy import Lazy, where
from amptutor.ops.reductions import attains, first_position
from amptutor.ops.registry import define, register
from amptutor.ops.windows import (
    TAP_AXES,
    EvenWindows,
    Pair,
    UnevenWindows,
    Windows,
    check_images,
    slides,
)
from amptutor.support.checks import check_integer


class Sliding(NamedTuple):
    """A window of a given size, whatever the image."""

    kernel_size: Pair
    stride: Pair
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False
    count_include_pad: bool = True

    def over(self, shape: Shape) -> Windows:
        check_images(shape)
        if any(2 * margin > n for margin, n in zip(self.padding, self.kernel_size, strict=True)):
            raise ValueError(
                f"padding must be at most half of the kernel size {self.kernel_size}, "
                f"but got {self.padding}."
            )
        return EvenWindows(shape, *slides(shape, *self[:5]), self.count_include_pad)


class Adaptive(NamedTuple):
    """As many windows as the result is to have. None keeps a size."""

    output_size: tuple[int | None, int | None]

    def over(self, shape: Shape) -> Windows:
        check_images(shape)
        height, width = shape[-2:]
        down, across = self.output_size[0] or height, self.output_size[1] or width
        if height % down or width % across:
            return UnevenWindows(shape, (down, across))
        kernel = (height // down, width // across)
        return Sliding(kernel, stride=kernel).over(shape)


def _for_each_tap(pooled: Lazy, windows: Windows) -> Lazy:
    return pooled.reshape((*pooled.shape, 1, 1)).expand(windows.tap_shape)


def _maximum(x: Lazy, window: Sliding | Adaptive) -> Lazy:
    return window.over(x.shape).taps(x, -math.inf).max(TAP_AXES)


def _maximum_gradient(grad: Lazy, x: Lazy, result: Lazy, window: Sliding | Adaptive) -> Lazy:
    """All of it goes to the first maximum of each window."""
    windows = window.over(x.shape)
    taps = windows.taps(x, -math.inf)
    height, width = taps.shape[-2:]
    number = (taps.positions(-2) * width + taps.positions(-1)).to(int32)
    is_maximum = windows.only_inside(attains(taps, _for_each_tap(result, windows)))
    first = where(is_maximum, number, height * width).min(TAP_AXES, keep=True)
    return windows.fold(where(number.equals(first), _for_each_tap(grad, windows), 0), like=grad)


def _average(x: Lazy, window: Sliding | Adaptive, divisor: int | None = None) -> Lazy:
    windows = window.over(x.shape)
    total = windows.taps(x, 0).sum(TAP_AXES)
    return total / (divisor or windows.sizes(total))


def _average_gradient(
    grad: Lazy, input_shape: Shape, window: Sliding | Adaptive, divisor: int | None = None
) -> Lazy:
    windows = window.over(input_shape)
    sizes = divisor or _for_each_tap(windows.sizes(grad).expand(grad.shape), windows)
    return windows.fold(_for_each_tap(grad, windows) / sizes, like=grad)


def _pools(prefix: str) -> tuple[Op, Op]:
    return register(
        f"{prefix}max_pool2d",
        _maximum,
        op_class="clear",
        dtype=only_floating,
        gradients={"x": _maximum_gradient},
    ), register(
        f"{prefix}avg_pool2d",
        _average,
        op_class="gray",
        dtype=only_floating,
        gradients={"x": _average_gradient},
    )


max_pool2d, avg_pool2d = _pools("")
adaptive_max_pool2d, adaptive_avg_pool2d = _pools("adaptive_")


def check_maxout(groups: object, axis: object) -> None:
    try:
        check_integer("groups", groups, at_least=2)
        is_channel_axis = check_integer("axis", axis) in (1, 3, -1)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if not is_channel_axis:
        raise ValueError(f"axis must be 1 for NCHW, or 3 or -1 for NHWC, but got {axis}.")


def _runs(x: Lazy, groups: int, axis: int) -> tuple[Lazy, int]:
    """x with its channels split into (runs, groups), and the axis within a run."""
    if x.ndim != 4:
        raise ValueError(f"expected 4 dimensions, NCHW or NHWC, but got shape {x.shape}.")
    axis %= 4
    if x.shape[axis] % groups:
        raise ValueError(
            f"groups is the size of each run of channels, so it must divide their number, "
            f"{x.shape[axis]}, but got {groups}."
        )
    split = (x.shape[axis] // groups, groups)
    return x.reshape((*x.shape[:axis], *split, *x.shape[axis + 1 :])), axis + 1


def _maxout_gradient(grad: Lazy, x: Lazy, result: Lazy, groups: int, axis: int) -> Lazy:
    runs, within = _runs(x, groups, axis)
    peak = result.unsqueeze(within)
    is_first = runs.positions(within).equals(first_position(runs, peak, within))
    # `attains` adds nothing but a load of x, whose layout the gradient then takes.
    gradient = where(attains(runs, peak) & is_first, grad.unsqueeze(within), 0)
    return gradient.stored(grad.storage).reshape(x.shape)


@define("maxout", op_class="clear", dtype=only_floating, gradients={"x": _maxout_gradient})
def maxout(x: Lazy, groups: int, axis: int) -> Lazy:
    runs, within = _runs(x, groups, axis)
    return runs.max(within)
