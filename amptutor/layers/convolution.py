"""Convolutions, as functions and as layers. A 1-D one is a 2-D one over images of height 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from amptutor.formats.dtypes import DType, Shape
from amptutor.frontend import Tensor
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions.assembly import pad
from amptutor.frontend.functions.views import unsqueeze
from amptutor.layers import init
from amptutor.layers.module import Module, empty_parameter
from amptutor.ops import convolution
from amptutor.ops.assembly import PAD_MODES
from amptutor.ops.windows import Pair
from amptutor.support.checks import check_choice, check_integer
from amptutor.support.source import locate

Size2d = int | Sequence[int]  # one number for both, or (height, width)


def as_sizes(name: str, value: Size2d, dimensions: int, *, at_least: int = 1) -> Shape:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(sizes) not in (1, dimensions):
        listed = "(height, width)" if dimensions == 2 else "(length,)"
        raise ValueError(f"{name} must be an integer or {listed}, but got {value!r}.")
    checked = tuple(check_integer(name, size, at_least=at_least) for size in sizes)
    return checked * (dimensions // len(sizes))


def as_pair(name: str, value: Size2d, *, at_least: int = 1) -> Pair:
    height, width = as_sizes(name, value, 2, at_least=at_least)
    return height, width


def _margins(padding: Size2d | str, kernel: Shape, stride: Shape, dilation: Shape) -> Shape:
    """As `pad` takes them: (left, right), and for images also (top, bottom)."""
    if not isinstance(padding, str):
        totals = [2 * side for side in as_sizes("padding", padding, len(stride), at_least=0)]
    elif check_choice("padding", padding, ("valid", "same")) == "valid":
        totals = [0] * len(stride)
    elif max(stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, but got {stride}. Give a number.")
    else:
        totals = [gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True)]
    return tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size2d = 1,
    padding: Size2d | str = 0,
    dilation: Size2d = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters (out_channels, in_channels / groups, height, width) over images (N, C, H, W).

    `padding` may also be "valid" or "same". Sums are made in float32 and rounded once.
    """
    stride, dilation = as_pair("stride", stride), as_pair("dilation", dilation)
    left, right, top, bottom = _margins(padding, weight.shape[-2:], stride, dilation)
    if (left, top) != (right, bottom):
        input = pad(input, (0, right - left, 0, bottom - top))
    return apply(
        convolution.conv2d,
        x=input,
        weight=weight,
        bias=bias,
        stride=stride,
        padding=(top, left),
        dilation=dilation,
        groups=check_integer("groups", groups, at_least=1),
    )


def over_one_row(
    function: Callable[..., Tensor], input: Tensor, weight: Tensor, channels: int, **settings: Any
) -> Tensor:
    """Runs a 2-D convolution on signals, which must have `channels` channels."""
    if weight.ndim != 3:
        raise ValueError(f"The weight needs 3 dimensions, but has shape {weight.shape}.{locate()}")
    if input.ndim not in (2, 3) or input.shape[-2] != channels:
        raise ValueError(
            f"Expected signals of shape (batch, {channels}, length) or ({channels}, length), but "
            f"got {input.shape}. If the channels are last, use .transpose(-1, -2).{locate()}"
        )
    for name, neutral in {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}.items():
        if name in settings and not isinstance(settings[name], str):
            settings[name] = (neutral, *as_sizes(name, settings[name], 1, at_least=neutral))
    return function(unsqueeze(input, -2), unsqueeze(weight, -2), **settings).squeeze(-2)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size2d = 1,
    padding: Size2d | str = 0,
    dilation: Size2d = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters (out_channels, in_channels / groups, length) over signals (N, C, L).

    A graph shows it as a `conv2d` over images of height 1.
    """
    channels = math.prod(weight.shape[1:2]) * check_integer("groups", groups, at_least=1)
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return over_one_row(conv2d, input, weight, channels, bias=bias, **settings)


class ConvolutionLayer(Module):
    """The settings and parameters that all convolutions have."""

    _dimensions: ClassVar[int]
    _is_transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2d,
        stride: Size2d = 1,
        padding: Size2d | str = 0,
        dilation: Size2d = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = check_integer("in_channels", in_channels, at_least=1)
        self.out_channels = check_integer("out_channels", out_channels, at_least=1)
        self.kernel_size = as_sizes("kernel_size", kernel_size, self._dimensions)
        self.stride = as_sizes("stride", stride, self._dimensions)
        self.dilation = as_sizes("dilation", dilation, self._dimensions)
        top_and_left = _margins(padding, self.kernel_size, self.stride, self.dilation)[-2::-2]
        self.padding = padding if isinstance(padding, str) else top_and_left
        self.padding_mode = check_choice("padding_mode", padding_mode, ("zeros", *PAD_MODES[1:]))
        self.groups = check_integer("groups", groups, at_least=1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups ({groups}) must divide in_channels ({in_channels}) and "
                f"out_channels ({out_channels})."
            )
        first, second = (out_channels, in_channels)[:: -1 if self._is_transposed else 1]
        shape = (first, second // groups, *self.kernel_size)
        self.weight = empty_parameter(*shape, device=device, dtype=dtype)
        self.bias = empty_parameter(out_channels, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.reset_weight_and_bias(self.weight, self.bias)

    def _convolve(self, function: Callable[..., Tensor], input: Tensor) -> Tensor:
        padding: Size2d | str = self.padding
        if self.padding_mode != "zeros":
            margins = _margins(padding, self.kernel_size, self.stride, self.dilation)
            input, padding = pad(input, margins, mode=self.padding_mode), 0
        return function(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._dimensions, (1,) * self._dimensions
        usual = {
            "padding": zeros,
            "output_padding": zeros,
            "dilation": ones,
            "groups": 1,
            "padding_mode": "zeros",
        }
        unusual = (name for name, value in usual.items() if getattr(self, name, value) != value)
        settings = ", ".join(
            f"{n}={getattr(self, n)!r}" for n in ("kernel_size", "stride", *unusual)
        )
        unbiased = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, {settings}{unbiased}"


class Conv1d(ConvolutionLayer):
    """`conv1d` as a layer. `padding_mode` is "zeros", "reflect", "replicate" or "circular"."""

    _dimensions = 1

    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(conv1d, input)


class Conv2d(ConvolutionLayer):
    """`conv2d` as a layer. `padding_mode` is "zeros", "reflect", "replicate" or "circular"."""

    _dimensions = 2

    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(conv2d, input)
