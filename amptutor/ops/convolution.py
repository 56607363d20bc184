"""The 2-D convolution and its transpose: white, since they and their gradients are matmuls.

Shapes are PyTorch's, (batch, channels, height, width). In memory the result has its channels
last, as tensor cores want them, and the ops that follow keep that layout.
"""

from amptutor.formats.dtypes import Shape
from amptutor.ir.op import only_floating
from amptutor.kernels.contractions import convolution
from amptutor.kernels.lazy import Lazy
from amptutor.kernels.primitives import ConvolutionGeometry
from amptutor.ops.registry import define
from amptutor.ops.windows import Pair, check_images, slides


def _batched(x: Lazy) -> Lazy:
    return x.unsqueeze(0) if x.ndim == 3 else x


def _check_channels(image: Shape, channels: int) -> None:
    if image[-3] != channels:
        raise ValueError(
            f"expected {channels} input channels, but shape {image} has {image[-3]}. "
            "Images are (batch, channels, height, width): permute them, or change in_channels."
        )


def _check_bias(bias: Lazy | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"the bias must have shape {(channels,)}, one entry for each filter.")


def _bias_gradient(grad: Lazy) -> Lazy:
    return _batched(grad).sum((0, 2, 3))


def _geometry(
    image: Shape, weight: Shape, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> ConvolutionGeometry:
    check_images(image)
    if len(weight) != 4 or 0 in weight or weight[0] % groups:
        raise ValueError(
            "the weight must be (out_channels, in_channels / groups, height, width), and groups "
            f"({groups}) must divide out_channels."
        )
    _check_channels(image, weight[1] * groups)
    kernel = (weight[2], weight[3])
    rows, columns = slides(image, kernel, stride, padding, dilation)
    return ConvolutionGeometry(
        batch=image[0] if len(image) == 4 else 1,
        in_channels=image[-3],
        out_channels=weight[0],
        groups=groups,
        in_size=(rows.length, columns.length),
        out_size=(rows.windows, columns.windows),
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
    )


def _image_gradient(
    grad: Lazy,
    weight: Lazy,
    input_shape: Shape,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Lazy:
    geometry = _geometry(input_shape, weight.shape, stride, padding, dilation, groups)
    return convolution("image", geometry, weight=weight, result=_batched(grad)).reshape(input_shape)


def _weight_gradient(
    grad: Lazy,
    x: Lazy,
    input_shape: Shape,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Lazy:
    geometry = _geometry(x.shape, input_shape, stride, padding, dilation, groups)
    return convolution("weight", geometry, image=_batched(x), result=_batched(grad))


@define(
    "conv2d",
    op_class="white",
    dtype=only_floating,
    same_dtype=True,
    gradients={
        "x": _image_gradient,
        "weight": _weight_gradient,
        "bias": _bias_gradient,
    },
)
def conv2d(
    x: Lazy,
    weight: Lazy,
    bias: Lazy | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Lazy:
    geometry = _geometry(x.shape, weight.shape, stride, padding, dilation, groups)
    _check_bias(bias, geometry.out_channels)
    result = convolution("result", geometry, image=_batched(x), weight=weight, bias=bias)
    return result.reshape(result.shape[-x.ndim :])


def _transposed_geometry(
    x: Shape, weight: Shape, size: Pair, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> ConvolutionGeometry:
    """That of the convolution which takes images of `size` to the shape `x`."""
    image = (*x[:-3], weight[1] * groups, *size)
    # An output_padding beyond the stride makes room for more windows than x has.
    geometry = _geometry(image, weight, stride, padding, dilation, groups)
    return geometry._replace(out_size=(x[-2], x[-1]))


def _transposed_input_gradient(
    grad: Lazy,
    weight: Lazy,
    input_shape: Shape,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Lazy:
    size = (grad.shape[-2], grad.shape[-1])
    sizes = _transposed_geometry(input_shape, weight.shape, size, stride, padding, dilation, groups)
    return convolution("result", sizes, image=_batched(grad), weight=weight).reshape(input_shape)


def _transposed_weight_gradient(
    grad: Lazy,
    x: Lazy,
    input_shape: Shape,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Lazy:
    size = (grad.shape[-2], grad.shape[-1])
    sizes = _transposed_geometry(x.shape, input_shape, size, stride, padding, dilation, groups)
    return convolution("weight", sizes, image=_batched(grad), result=_batched(x))


def transposed_size(
    x: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Shape:
    """The result's size with no `output_padding`, for as many last axes of `x` as `kernel` has."""
    axes = zip(x[-len(kernel) :], kernel, stride, padding, dilation, strict=True)
    return tuple(
        (length - 1) * step - 2 * margin + gap * (taps - 1) + 1
        for length, taps, step, margin, gap in axes
    )


@define(
    "conv_transpose2d",
    op_class="white",
    dtype=only_floating,
    same_dtype=True,
    gradients={
        "x": _transposed_input_gradient,
        "weight": _transposed_weight_gradient,
        "bias": _bias_gradient,
    },
)
def conv_transpose2d(
    x: Lazy,
    weight: Lazy,
    bias: Lazy | None,
    stride: Pair,
    padding: Pair,
    output_padding: Pair,
    dilation: Pair,
    groups: int,
) -> Lazy:
    """What `conv2d` computes as its image's gradient. The bias is added to the rounded sums."""
    check_images(x.shape)
    if weight.ndim != 4 or 0 in weight.shape or weight.shape[0] % groups:
        raise ValueError(
            "the weight must be (in_channels, out_channels / groups, height, width), and groups "
            f"({groups}) must divide in_channels."
        )
    _check_channels(x.shape, weight.shape[0])
    if any(
        extra >= max(s, d) for extra, s, d in zip(output_padding, stride, dilation, strict=True)
    ):
        raise ValueError(
            f"output_padding {output_padding} must be smaller than the stride {stride} or the "
            f"dilation {dilation}."
        )
    height, width = transposed_size(x.shape, weight.shape[2:], stride, padding, dilation)
    size = (height + output_padding[0], width + output_padding[1])
    if min(size) < 1:
        raise ValueError(f"padding {padding} crops the whole result. Use less.")
    geometry = _transposed_geometry(x.shape, weight.shape, size, stride, padding, dilation, groups)
    _check_bias(bias, geometry.in_channels)
    result = convolution("image", geometry, weight=weight, result=_batched(x))
    result = result if bias is None else result + bias.reshape((bias.size, 1, 1))
    return result.reshape(result.shape[-x.ndim :])
