"""The norms: (x - mean) / sqrt(variance + eps) * weight + bias, each over its own axes.

Each is one op, so its squares and sums stay in float32 even where its result is half. Scale,
shift and running statistics are never cast. Gradients and running statistics compute the mean and
variance again; in a graph those are the very kernels of the forward pass, and run once.
"""

import math

from amptutor.formats.dtypes import DType, Shape
from amptutor.ir.op import Call, Op, Trait, only_floating
from amptutor.kernels.lazy import Lazy, where
from amptutor.ops.registry import define
from amptutor.support.checks import check_integer, check_number

_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def _count(x: Lazy, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Lazy, axes: Shape) -> Lazy:
    """In the shape of x. Dividing after expanding saves a kernel."""
    return x.sum(axes, keep=True).expand(x.shape) / _count(x, axes)


def _squares(x: Lazy, axes: Shape) -> Lazy:
    return (x * x).sum(axes, keep=True)


def _reciprocal_spread(variance: Lazy, eps: float) -> Lazy:
    return 1 / (variance + check_number("eps", eps, at_least=0)).then("sqrt")


def _normalize(x: Lazy, axes: Shape, eps: float, *, center: bool = True) -> tuple[Lazy, Lazy]:
    """The normalized x, and the factor that did it."""
    x = x - _mean(x, axes) if center else x
    factor = _reciprocal_spread(_squares(x, axes) / _count(x, axes), eps)
    return x * factor, factor


def _unnormalize(
    grad: Lazy, normalized: Lazy, factor: Lazy, axes: Shape, *, center: bool = True
) -> Lazy:
    """The gradient of `_normalize`: what would only move the mean or the spread is taken out."""
    rest = grad - _mean(grad, axes) if center else grad
    return (rest - normalized * _mean(grad * normalized, axes)) * factor


def _affine(x: Lazy, weight: Lazy | None, bias: Lazy | None = None) -> Lazy:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _check_shapes(shape: Shape, **parameters: Lazy | None) -> None:
    for name, value in parameters.items():
        if value is not None and value.shape != shape:
            raise ValueError(
                f"this input needs a {name} of shape {shape}, but it has {value.shape}. "
                "Check the size that the layer was made with."
            )


# Layer and RMS norm: over the last axes of each example


def _last_axes(x: Lazy, normalized_shape: Shape) -> Shape:
    if not normalized_shape or x.shape[-len(normalized_shape) :] != normalized_shape:
        raise ValueError(
            f"the input's shape must end in normalized_shape {normalized_shape}, but is {x.shape}."
        )
    return tuple(range(x.ndim - len(normalized_shape), x.ndim))


def _norm_of_last_axes(name: str, *, center: bool) -> Op:
    def normalized(x: Lazy, normalized_shape: Shape, eps: float) -> Lazy:
        return _normalize(x, _last_axes(x, normalized_shape), eps, center=center)[0]

    def of_x(grad: Lazy, x: Lazy, weight: Lazy | None, normalized_shape: Shape, eps: float) -> Lazy:
        axes = _last_axes(x, normalized_shape)
        standardized = _normalize(x, axes, eps, center=center)
        return _unnormalize(_affine(grad, weight), *standardized, axes, center=center)

    def of_weight(grad: Lazy, x: Lazy, normalized_shape: Shape, eps: float) -> Lazy:
        return grad * normalized(x, normalized_shape, eps)

    @define(
        name,
        op_class="black",
        dtype=only_floating,
        never_cast=_PARAMETERS,
        gradients={"x": of_x, "weight": of_weight, "bias": lambda grad: grad},
    )
    def norm(
        x: Lazy, weight: Lazy | None, normalized_shape: Shape, eps: float, bias: Lazy | None = None
    ) -> Lazy:
        _check_shapes(normalized_shape, weight=weight, bias=bias)
        return _affine(normalized(x, normalized_shape, eps), weight, bias)

    return norm


layer_norm = _norm_of_last_axes("layer_norm", center=True)
rms_norm = _norm_of_last_axes("rms_norm", center=False)


# Batch norm: over all axes but the channels


def _all_but_channels(x: Lazy) -> Shape:
    if x.ndim < 2:
        raise ValueError(f"expected shape (batch, channels, ...), but got {x.shape}.")
    return (0, *range(2, x.ndim))


def _by_channel(value: Lazy, x: Lazy) -> Lazy:
    return value.reshape((value.size, *(1,) * (x.ndim - 2)))


def _channel_affine(x: Lazy, weight: Lazy | None, bias: Lazy | None = None) -> Lazy:
    return _affine(x, *(None if v is None else _by_channel(v, x) for v in (weight, bias)))


def _batch_moments(x: Lazy) -> tuple[Lazy, Lazy]:
    """Each channel's mean and variance, from two sums that do not wait for each other.

    mean(x^2) - mean(x)^2 would cancel where the mean is large against the spread. Measured from
    one of the channel's own values, the mean is not.
    """
    axes, pivot = _all_but_channels(x), x
    for axis in axes:
        pivot = pivot.narrow(axis, x.shape[axis] // 2, 1)

    def finite(value: Lazy) -> Lazy:
        return where(value.then("is_finite"), value, 0)

    offsets = x - finite(pivot.expand(x.shape))
    shift = offsets.mean(axes, keep=True)
    variance = _squares(offsets, axes) / _count(x, axes) - shift * shift
    return finite(pivot) + shift, variance.maximum(0)


def _batch_standardize(x: Lazy, eps: float) -> tuple[Lazy, Lazy]:
    mean, variance = _batch_moments(x)
    factor = _reciprocal_spread(variance, eps)
    return (x - mean) * factor, factor


def _batch_normalize(
    x: Lazy, running_mean: Lazy | None, running_var: Lazy | None, eps: float
) -> Lazy:
    if running_mean is None or running_var is None:
        return _batch_standardize(x, eps)[0]
    factor = _reciprocal_spread(running_var, eps)
    return (x - _by_channel(running_mean, x)) * _by_channel(factor, x)


def _batch_norm_gradient(
    grad: Lazy, x: Lazy, weight: Lazy | None, running_var: Lazy | None, eps: float
) -> Lazy:
    # The weight comes last, so that the two sums are also the gradients of weight and bias.
    if running_var is None:
        standardized = _batch_standardize(x, eps)
        return _channel_affine(_unnormalize(grad, *standardized, _all_but_channels(x)), weight)
    return _channel_affine(grad * _by_channel(_reciprocal_spread(running_var, eps), x), weight)


def _sum_by_channel(grad: Lazy) -> Lazy:
    return grad.sum(_all_but_channels(grad))


@define(
    "batch_norm",
    traits=Trait.BATCH_STATISTICS,
    op_class="gray",
    dtype=only_floating,
    never_cast=_PARAMETERS,
    gradients={
        "x": _batch_norm_gradient,
        "weight": lambda grad, x, running_mean, running_var, eps: _sum_by_channel(
            grad * _batch_normalize(x, running_mean, running_var, eps)
        ),
        "bias": _sum_by_channel,
    },
)
def batch_norm(
    x: Lazy,
    weight: Lazy | None,
    bias: Lazy | None,
    running_mean: Lazy | None,
    running_var: Lazy | None,
    eps: float,
) -> Lazy:
    """Without running statistics it uses those of the batch."""
    if _count(x, _all_but_channels(x)) < 2 and running_mean is None:
        raise ValueError(
            "statistics of a batch need two or more values for each channel. "
            "Use a larger batch, or call model.eval()."
        )
    _check_shapes(
        x.shape[1:2], weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    return _channel_affine(_batch_normalize(x, running_mean, running_var, eps), weight, bias)


def _running_dtype(call: Call) -> DType:
    return call.types[call.roles.index("running")].dtype


def _running(name: str, *, variance: bool) -> Op:
    """Moves a running statistic toward the batch's. No momentum means a plain average."""

    def lower(x: Lazy, running: Lazy, momentum: float | None, batches: Lazy | None) -> Lazy:
        _check_shapes(x.shape[1:2], **{name: running})
        count, (mean, biased) = _count(x, _all_but_channels(x)), _batch_moments(x)
        current = (biased * count / (count - 1) if variance else mean).reshape(running.shape)
        rate = momentum if batches is None else 1 / batches.to(running.dtype)
        assert rate is not None
        return running * (1 - rate) + current * rate

    return Op(name, lower, dtype=_running_dtype, never_cast=("running", "batches"))


# Bookkeeping beside the forward pass: these are never colored, so no policy can name them.
next_running_mean = _running("running_mean", variance=False)
next_running_var = _running("running_var", variance=True)
count_batch = Op("count_batch", lambda x: x + 1)


# Group norm: over each example's runs of channels


def _grouped(x: Lazy, num_groups: int) -> tuple[Lazy, Shape]:
    """x as (batch, groups, channels in a group, ...), and the axes of one group."""
    _all_but_channels(x)
    if x.shape[1] % check_integer("num_groups", num_groups, at_least=1):
        raise ValueError(f"num_groups ({num_groups}) must divide the {x.shape[1]} channels.")
    grouped = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    return grouped, tuple(range(2, grouped.ndim))


def _group_affine(grouped: Lazy, weight: Lazy | None, bias: Lazy | None = None) -> Lazy:
    shape = (*grouped.shape[1:3], *(1,) * (grouped.ndim - 3))
    return _affine(grouped, *(None if v is None else v.reshape(shape) for v in (weight, bias)))


def _group_norm_gradient(
    grad: Lazy, x: Lazy, weight: Lazy | None, num_groups: int, eps: float
) -> Lazy:
    grouped, axes = _grouped(x, num_groups)
    scaled = _group_affine(grad.reshape(grouped.shape), weight)
    gradient = _unnormalize(scaled, *_normalize(grouped, axes, eps), axes)
    return gradient.stored(x.storage).reshape(x.shape)


def _group_weight_gradient(grad: Lazy, x: Lazy, num_groups: int, eps: float) -> Lazy:
    grouped, axes = _grouped(x, num_groups)
    products = grad.reshape(grouped.shape) * _normalize(grouped, axes, eps)[0]
    return products.sum((0, *axes[1:])).reshape(x.shape[1:2])


@define(
    "group_norm",
    op_class="black",
    dtype=only_floating,
    never_cast=_PARAMETERS,
    gradients={
        "x": _group_norm_gradient,
        "weight": _group_weight_gradient,
        "bias": _sum_by_channel,
    },
)
def group_norm(
    x: Lazy, weight: Lazy | None, bias: Lazy | None, num_groups: int, eps: float
) -> Lazy:
    grouped, axes = _grouped(x, num_groups)
    _check_shapes(x.shape[1:2], weight=weight, bias=bias)
    result = _group_affine(_normalize(grouped, axes, eps)[0], weight, bias)
    # Stored before the groups are joined again, it keeps the layout of x.
    return result.stored(x.storage).reshape(x.shape)
