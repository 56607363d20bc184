"""Pooling and maxout, as functions and as layers. Images are (N, C, H, W) or (C, H, W)."""

from collections.abc import Sequence

from amptutor.frontend import Tensor
from amptutor.frontend.dispatch import apply
from amptutor.layers.configured import Configured
from amptutor.layers.convolution import Size2d, as_pair
from amptutor.ops import pooling
from amptutor.support.checks import check_integer

OutputSize = int | Sequence[int | None]


def _sliding(
    kernel_size: Size2d,
    stride: Size2d | None,
    padding: Size2d,
    dilation: Size2d = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> pooling.Sliding:
    return pooling.Sliding(
        as_pair("kernel_size", kernel_size),
        as_pair("stride", kernel_size if stride is None else stride),
        as_pair("padding", padding, at_least=0),
        as_pair("dilation", dilation),
        bool(ceil_mode),
        bool(count_include_pad),
    )


def _adaptive(output_size: OutputSize) -> pooling.Adaptive:
    sizes = output_size if isinstance(output_size, Sequence) else [output_size]
    height, width = as_pair("output_size", [1 if size is None else size for size in sizes])
    return pooling.Adaptive((sizes[0] and height, sizes[-1] and width))


def max_pool2d(
    input: Tensor,
    kernel_size: Size2d,
    stride: Size2d | None = None,
    padding: Size2d = 0,
    dilation: Size2d = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window, or NaN if it holds one. The stride defaults to its size."""
    window = _sliding(kernel_size, stride, padding, dilation, ceil_mode)
    return apply(pooling.max_pool2d, x=input, window=window)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size2d,
    stride: Size2d | None = None,
    padding: Size2d = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. The stride defaults to its size."""
    window = _sliding(kernel_size, stride, padding, 1, ceil_mode, count_include_pad)
    if divisor_override is not None:
        check_integer("divisor_override", divisor_override, at_least=1)
    return apply(pooling.avg_pool2d, x=input, window=window, divisor=divisor_override)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`max_pool2d` with the windows that give `output_size`. None keeps a size."""
    return apply(pooling.adaptive_max_pool2d, x=input, window=_adaptive(output_size))


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool2d` with the windows that give `output_size`. None keeps a size."""
    return apply(pooling.adaptive_avg_pool2d, x=input, window=_adaptive(output_size))


def maxout(x: Tensor, groups: int, axis: int = 1) -> Tensor:
    """The largest of each run of `groups` adjacent channels, so C channels become C / groups.

    `axis` is 1 for NCHW, and 3 or -1 for NHWC. The first maximum of a run gets its whole gradient.
    """
    pooling.check_maxout(groups, axis)
    return apply(pooling.maxout, x=x, groups=groups, axis=axis)


class MaxPool2d(Configured):
    """`max_pool2d` as a layer."""

    def __init__(
        self,
        kernel_size: Size2d,
        stride: Size2d | None = None,
        padding: Size2d = 0,
        dilation: Size2d = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        _sliding(kernel_size, stride, padding, dilation)
        super().__init__(
            max_pool2d,
            kernel_size=kernel_size,
            stride=kernel_size if stride is None else stride,
            padding=padding,
            dilation=dilation,
            ceil_mode=ceil_mode,
        )


class AvgPool2d(Configured):
    """`avg_pool2d` as a layer."""

    def __init__(
        self,
        kernel_size: Size2d,
        stride: Size2d | None = None,
        padding: Size2d = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        _sliding(kernel_size, stride, padding)
        super().__init__(
            avg_pool2d,
            kernel_size=kernel_size,
            stride=kernel_size if stride is None else stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            divisor_override=divisor_override,
        )


class AdaptiveMaxPool2d(Configured):
    """`adaptive_max_pool2d` as a layer."""

    def __init__(self, output_size: OutputSize) -> None:
        _adaptive(output_size)
        super().__init__(adaptive_max_pool2d, output_size=output_size)


class AdaptiveAvgPool2d(Configured):
    """`adaptive_avg_pool2d` as a layer."""

    def __init__(self, output_size: OutputSize) -> None:
        _adaptive(output_size)
        super().__init__(adaptive_avg_pool2d, output_size=output_size)


class Maxout(Configured):
    """`maxout` as a layer."""

    def __init__(self, groups: int, axis: int = 1) -> None:
        pooling.check_maxout(groups, axis)
        super().__init__(maxout, groups=groups, axis=axis)
