"""Transposed convolutions, which enlarge their input, as functions and as layers."""

import math
from collections.abc import Callable, Sequence

from amptutor.formats.dtypes import DType, Shape
from amptutor.frontend import Tensor
from amptutor.frontend.dispatch import apply
from amptutor.layers.convolution import ConvolutionLayer, Size2d, as_pair, as_sizes, over_one_row
from amptutor.ops import convolution
from amptutor.support.checks import check_choice, check_integer
from amptutor.support.source import locate


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size2d = 1,
    padding: Size2d = 0,
    output_padding: Size2d = 0,
    groups: int = 1,
    dilation: Size2d = 1,
) -> Tensor:
    """Each pixel adds a copy of its filters (in_channels, out_channels / groups, height, width).

    The copies lie `stride` apart. `padding` crops each side of the result, and `output_padding`
    extends its bottom and right.
    """
    return apply(
        convolution.conv_transpose2d,
        x=input,
        weight=weight,
        bias=bias,
        stride=as_pair("stride", stride),
        padding=as_pair("padding", padding, at_least=0),
        output_padding=as_pair("output_padding", output_padding, at_least=0),
        dilation=as_pair("dilation", dilation),
        groups=check_integer("groups", groups, at_least=1),
    )


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size2d = 1,
    padding: Size2d = 0,
    output_padding: Size2d = 0,
    groups: int = 1,
    dilation: Size2d = 1,
) -> Tensor:
    """`conv_transpose2d` for signals (N, C, L), which a graph shows as images of height 1."""
    return over_one_row(
        conv_transpose2d,
        input,
        weight,
        channels=math.prod(weight.shape[:1]),
        bias=bias,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        groups=groups,
        dilation=dilation,
    )


class _TransposedLayer(ConvolutionLayer):
    _is_transposed = True
    padding: Shape

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2d,
        stride: Size2d = 1,
        padding: Size2d = 0,
        output_padding: Size2d = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size2d = 1,
        padding_mode: str = "zeros",
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            as_sizes("padding", padding, self._dimensions, at_least=0),
            dilation,
            groups,
            bias,
            check_choice("padding_mode", padding_mode, ("zeros",)),
            device,
            dtype,
        )
        self.output_padding = as_sizes(
            "output_padding", output_padding, self._dimensions, at_least=0
        )

    def _output_padding_for(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        """`output_size` may be a whole shape, or only its last dimensions."""
        smallest = convolution.transposed_size(
            input.shape, self.kernel_size, self.stride, self.padding, self.dilation
        )
        largest = tuple(n + step - 1 for n, step in zip(smallest, self.stride, strict=True))
        size = tuple(output_size[-self._dimensions :])
        if len(output_size) not in (self._dimensions, input.ndim) or not all(
            low <= n <= high for low, n, high in zip(smallest, size, largest, strict=True)
        ):
            raise ValueError(
                f"For an input of shape {input.shape}, output_size must be from {smallest} to "
                f"{largest}, but got {tuple(output_size)}.{locate()}"
            )
        return tuple(n - low for n, low in zip(size, smallest, strict=True))

    def _enlarge(
        self, function: Callable[..., Tensor], input: Tensor, output_size: Sequence[int] | None
    ) -> Tensor:
        extra = self.output_padding
        if output_size is not None:
            extra = self._output_padding_for(input, output_size)
        settings = (self.stride, self.padding, extra, self.groups, self.dilation)
        return function(input, self.weight, self.bias, *settings)


class ConvTranspose1d(_TransposedLayer):
    """`conv_transpose1d` as a layer. A call's `output_size` overrides `output_padding`."""

    _dimensions = 1

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self._enlarge(conv_transpose1d, input, output_size)


class ConvTranspose2d(_TransposedLayer):
    """`conv_transpose2d` as a layer. A call's `output_size` overrides `output_padding`."""

    _dimensions = 2

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self._enlarge(conv_transpose2d, input, output_size)
