"""The 2-D convolution: white, since it and both of its gradients are matmuls at heart.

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


def _geometry(
    image: Shape, weight: Shape, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> ConvolutionGeometry:
    check_images(image)
    if len(weight) != 4 or 0 in weight or weight[0] % groups:
        raise ValueError(
            "the weight must be (out_channels, in_channels / groups, height, width), and groups "
            f"({groups}) must divide out_channels."
        )
    if image[-3] != weight[1] * groups:
        raise ValueError(
            f"expected {weight[1] * groups} input channels, but shape {image} has {image[-3]}. "
            "Images are (batch, channels, height, width): permute them, or change in_channels."
        )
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
        "bias": lambda grad: _batched(grad).sum((0, 2, 3)),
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
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"the bias must have shape {weight.shape[:1]}, one entry for each filter.")
    result = convolution("result", geometry, image=_batched(x), weight=weight, bias=bias)
    return result.reshape(result.shape[-x.ndim :])
