"""The 2-D convolution, as a function and as a layer."""

from collections.abc import Sequence

from amptutor.formats.dtypes import DType, Shape
from amptutor.frontend import Tensor
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions.assembly import pad
from amptutor.layers import init
from amptutor.layers.module import Module, empty_parameter
from amptutor.ops import convolution
from amptutor.ops.assembly import PAD_MODES
from amptutor.ops.windows import Pair
from amptutor.support.checks import check_choice, check_integer

Size2d = int | Sequence[int]  # one number for both, or (height, width)


def as_pair(name: str, value: Size2d, *, at_least: int = 1) -> Pair:
    both = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(both) not in (1, 2):
        raise ValueError(f"{name} must be an integer or (height, width), but got {value!r}.")
    height, width = (check_integer(name, n, at_least=at_least) for n in (both[0], both[-1]))
    return height, width


def _margins(padding: Size2d | str, kernel: Shape, stride: Pair, dilation: Pair) -> Shape:
    """(left, right, top, bottom)."""
    if not isinstance(padding, str):
        height, width = as_pair("padding", padding, at_least=0)
        return width, width, height, height
    if check_choice("padding", padding, ("valid", "same")) == "valid":
        return 0, 0, 0, 0
    if stride != (1, 1):
        raise ValueError(f"padding='same' needs a stride of 1, but got {stride}. Give a number.")
    height, width = (gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True))
    return width // 2, width - width // 2, height // 2, height - height // 2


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


class Conv2d(Module):
    """`conv2d` as a layer. `padding_mode` is "zeros", "reflect", "replicate" or "circular"."""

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
        self.kernel_size = as_pair("kernel_size", kernel_size)
        self.stride = as_pair("stride", stride)
        self.dilation = as_pair("dilation", dilation)
        top_and_left = _margins(padding, self.kernel_size, self.stride, self.dilation)[2::-2]
        self.padding = padding if isinstance(padding, str) else top_and_left
        self.padding_mode = check_choice("padding_mode", padding_mode, ("zeros", *PAD_MODES[1:]))
        self.groups = check_integer("groups", groups, at_least=1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups ({groups}) must divide in_channels ({in_channels}) and "
                f"out_channels ({out_channels})."
            )
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = empty_parameter(*shape, device=device, dtype=dtype)
        self.bias = empty_parameter(out_channels, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.reset_weight_and_bias(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        padding: Size2d | str = self.padding
        if self.padding_mode != "zeros":
            margins = _margins(padding, self.kernel_size, self.stride, self.dilation)
            input, padding = pad(input, margins, mode=self.padding_mode), 0
        return conv2d(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )

    def extra_repr(self) -> str:
        usual = {"padding": (0, 0), "dilation": (1, 1), "groups": 1, "padding_mode": "zeros"}
        shown = ["kernel_size", "stride", *(n for n in usual if getattr(self, n) != usual[n])]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        unbiased = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, {settings}{unbiased}"
