"""ATen's ops in ours. Each function here has the arguments of its ATen op, in their order.

An entry is for all overloads of an op ("add"), or for one ("max.dim"). Big ops stay big, and a
composite is built so that PyTorch's autocast and our "pytorch" policy give it the same dtype.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from amptutor.formats.dtypes import DType, HostArray, Shape
from amptutor.frontend import Tensor, creation, state
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions import assembly, elementwise, indexing, reductions, sorting
from amptutor.frontend.functions.einsum import einsum
from amptutor.frontend.grad_mode import no_grad
from amptutor.kernels.lazy import Lazy, where
from amptutor.nn import functional
from amptutor.ops import arithmetic
from amptutor.ops.numbers import rounded
from amptutor.pytorch.importing import scatters
from amptutor.pytorch.importing.casting import cast, cast_like, finfo
from amptutor.pytorch.importing.exported import CAST_LIKE, FINFO, READ_DTYPE, TAKE, WRITE_THROUGH

_REDUCTIONS = ("none", "mean", "sum")
Translation = Callable[..., Any]


def _same(x: Tensor, *_: Any) -> Tensor:
    return x


def _to(x: Tensor, *targets: Any, dtype: DType | None = None, copy: bool = False) -> Tensor:
    target = next((t for t in (*targets, dtype) if isinstance(t, Tensor | DType)), x)
    return cast_like(x, target) if isinstance(target, Tensor) else cast(x, target)


def _item(x: Tensor) -> Tensor:
    """A tensor with no dimensions promotes as the Python number would."""
    return (cast(x, x.dtype.compute) if x.dtype.is_floating_point else x).detach().reshape(())


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _div(x: Tensor, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode != "trunc":
        return x // other if rounding_mode else x / other
    magnitude = abs(x) // abs(other)
    return elementwise.where((x < 0) != (other < 0), -magnitude, magnitude)


def _within_bounds(grad: Lazy, x: Lazy, min: float, max: float) -> Lazy:
    low, high = rounded(min, grad.storage), rounded(max, grad.storage)
    return where((x > low) & (x < high), grad, 0)


# Unlike a plain clamp, it passes no gradient at the bounds themselves.
_OPEN_CLAMP = replace(arithmetic.clamp, gradients={"x": _within_bounds})


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return apply(_OPEN_CLAMP, x=x, min=low, max=high)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if bias.shape == weight.shape[1:] and alpha == beta == 1:
        return functional.linear(x, weight.t(), bias)
    return _baddbmm(bias, x, weight, beta=beta, alpha=alpha)


def _baddbmm(
    bias: Tensor, x: Tensor, other: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product: Tensor = _times(x, alpha) @ other
    if beta == 0:
        return product
    # Autocast casts all three inputs, so the sum is half too.
    total: Tensor = product + cast_like(_times(bias, beta), product)
    return total


def _along(x: Tensor, dim: int, entry: Any) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), entry)]


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    everything = range(x.shape[dim])
    part = slice(start, end, step)
    return x if everything[part] == everything else _along(x, dim, part)


def _index(x: Tensor, indices: Any) -> Tensor:
    return x[tuple(slice(None) if index is None else index for index in indices)]


def _unflatten(x: Tensor, dim: int, sizes: Shape) -> Tensor:
    axis = dim % x.ndim
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _movedim(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return x.permute(order)


def _roll(x: Tensor, shifts: Shape, dims: Shape = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, (0,)).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _along(x, dim, np.roll(np.arange(x.shape[dim]), shift))
    return x


def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = assembly.cat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        x = _slice(x, dim, 1) - _slice(x, dim, 0, -1)
    return x


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    source = cast_like(source, x)
    return source if source.shape == x.shape else source.expand(x.shape)


def _fill(x: Tensor, value: Any) -> Tensor:
    return _copy(x, value if isinstance(value, Tensor) else creation.full_like(x, value))


def _write_through(x: Tensor, view: Tensor, written: Tensor, elements: HostArray) -> Tensor:
    """`x`, with element `elements[i]` of `written` at each place i where that is not negative."""
    if x.requires_grad and not view.requires_grad:
        raise ValueError("it writes behind autograd's back, through .data or .detach()")
    if np.array_equal(elements.ravel(), np.arange(written.numel())):
        return written if written.shape == x.shape else written.reshape(x.shape)
    taken = written.flatten()[np.asarray(np.maximum(elements, 0))]
    return elementwise.where(creation.tensor(elements >= 0, device=x.device), taken, x)


def _spread(function: Translation) -> Translation:
    def translation(
        x: Tensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool):  # The overload without dimensions.
            dim, unbiased = None, dim
        return function(x, dim or None, unbiased, keepdim, correction=correction)

    return translation


def _with_mean(function: Translation) -> Translation:
    def both(x: Tensor, dim: Any, unbiased: bool, keepdim: bool, correction: Any) -> Any:
        return function(x, dim, unbiased, keepdim, correction=correction), x.mean(dim, keepdim)

    return _spread(both)


def _over(function: Translation) -> Translation:
    """For ATen, an empty list of dimensions means all."""
    return lambda x, dim=None, keepdim=False, **options: function(
        x, None if dim == () else dim, keepdim, **options
    )


def _norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return (cast(x, dtype) if dtype else x).norm(2 if ord is None else ord, dim or None, keepdim)


def _softmax(function: Translation) -> Translation:
    return lambda x, dim, dtype=None: function(cast(x, dtype) if dtype else x, dim)


def _interpolate(mode: str, antialias: bool = False) -> Translation:
    """Takes both overloads: with a size or a list of factors, and with a size and each factor."""

    def translation(x: Tensor, size: Shape | None, *rest: Any) -> Tensor:
        corners, *factors = (None, *rest) if mode.startswith("nearest") else rest
        given: Any = factors[0] if size is None else tuple(factors)
        if not given or None in given:
            return functional.interpolate(x, size, None, mode, corners, antialias=antialias)
        return functional.interpolate(x, None, given, mode, corners, antialias=antialias)

    return translation


def _max_pool1d(
    x: Tensor,
    size: Shape,
    stride: Shape = (),
    padding: Shape = (0,),
    dilation: Shape = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    settings = (1, *size), (1, *(stride or size)), (0, *padding), (1, *dilation), ceil_mode
    return functional.max_pool2d(x.unsqueeze(-2), *settings).squeeze(-2)


def _pool(function: Translation) -> Translation:
    return lambda x, size, stride=(), *rest: function(x, size, stride or None, *rest)


def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    uses_input: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Without running statistics to update, it is decomposed."""
    if mean is None or not uses_input:
        raise NotImplementedError
    with no_grad():
        rows = cast(x, mean.dtype).flatten(2)
        found = (mean, rows.mean(2).mean(0)), (variance, rows.var(2).mean(0))
        state.write([(old, (1 - momentum) * old + momentum * new) for old, new in found])
    return cast_like(functional.group_norm(x, x.shape[1], weight, bias, eps), x)


def _embedding(
    weight: Tensor,
    index: Tensor,
    padding_idx: int = -1,
    by_count: bool = False,
    sparse: bool = False,
) -> Tensor:
    if by_count:
        raise ValueError("scale_grad_by_freq is not supported")
    return functional.embedding(index, weight, None if padding_idx < 0 else padding_idx)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *rest: Any, **options: Any
) -> Tensor:
    """Autocast casts an additive mask as it does the values, so -1e9 becomes -inf."""
    if mask is not None and mask.dtype.is_floating_point:
        mask = cast_like(mask, value)
    return functional.scaled_dot_product_attention(query, key, value, mask, *rest, **options)


def _dropout2d(x: Tensor, p: float, train: bool) -> Tensor:
    if not (p and train):
        return x
    kept = creation.rand(*x.shape[:2], *[1] * (x.ndim - 2), device=x.device) >= p
    return elementwise.where(kept, x * (1 / (1 - p) if p < 1 else 0), 0)


def _class_loss(function: Translation) -> Translation:
    def translation(
        x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, *rest: Any
    ) -> Any:
        options = dict(zip(("ignore_index", "label_smoothing"), rest, strict=False))
        return function(x, target, weight, reduction=_REDUCTIONS[reduction], **options)

    return translation


def _distance(function: Translation) -> Translation:
    return lambda x, target, reduction=1, *beta: function(
        x, target, reduction=_REDUCTIONS[reduction], **dict(zip(["beta"], beta, strict=False))
    )


def _bce_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    return functional.binary_cross_entropy_with_logits(
        x, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
    )


def _same_names(namespace: Any, names: str) -> dict[str, Translation]:
    return {name: getattr(namespace, name) for name in names.split()}


TRANSLATIONS: dict[str, Translation] = {
    **_same_names(
        elementwise,
        """mul floor_divide remainder maximum minimum eq ne lt le gt ge logical_and logical_or
        logical_not isfinite isnan isinf neg abs floor round square reciprocal sqrt rsqrt exp log
        log1p sin cos tanh erf sigmoid relu pow clamp where masked_fill""",
    ),
    **_same_names(
        Tensor,
        """matmul mm bmm argmax argmin any all max min logsumexp cumsum reshape view flatten squeeze
        unsqueeze transpose t permute expand expand_as view_as reshape_as gather index_select flip
        narrow chunk unbind repeat tril triu detach __and__ __or__ __invert__""",
    ),
    **_same_names(assembly, "cat stack split pad"),
    **_same_names(
        functional,
        """linear conv1d conv2d conv_transpose1d conv_transpose2d
        gelu silu leaky_relu softplus rms_norm dropout one_hot adaptive_avg_pool2d""",
    ),
    **dict.fromkeys(
        ("alias", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "positive"), _same
    ),
    **dict.fromkeys(("to", "_to_copy", "type_as"), _to),
    "item": _item,
    "getitem": lambda results, position: results[position],
    # Steps of our own
    READ_DTYPE: lambda *tensors, equals: None,
    CAST_LIKE: cast_like,
    FINFO: finfo,
    TAKE: lambda x, elements: x.flatten()[np.asarray(elements)],
    WRITE_THROUGH: _write_through,
    # Elementwise
    "add": lambda x, other, alpha=1: x + _times(other, alpha),
    "sub": lambda x, other, alpha=1: x - _times(other, alpha),
    "rsub": lambda x, other, alpha=1: other - _times(x, alpha),
    "div": _div,
    "true_divide": elementwise.div,
    "addcmul": lambda x, first, second, *, value=1: x + _times(first * second, value),
    "ceil": lambda x: -(-x).floor(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "clip": elementwise.clamp,
    "clamp_min": elementwise.clamp,
    "clamp_max": lambda x, max: x.clamp(max=max),
    "hardtanh": _hardtanh,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (_hardtanh(x + 3, 0, 6) / 6),
    "elu": lambda x, alpha=1.0: functional.elu(x, alpha),  # With a scale, it is decomposed.
    "bitwise_and": Tensor.__and__,
    "bitwise_or": Tensor.__or__,
    "bitwise_not": Tensor.__invert__,
    # Reductions
    **{name: _over(getattr(reductions, name)) for name in ("sum", "mean", "amax", "amin")},
    "var": _spread(reductions.var),
    "std": _spread(reductions.std),
    "var_mean": _with_mean(reductions.var),
    "std_mean": _with_mean(reductions.std),
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "softmax": _softmax(reductions.softmax),
    "_softmax": lambda x, dim, half_to_float: x.softmax(dim),
    "_log_softmax": lambda x, dim, half_to_float: x.log_softmax(dim),
    "log_softmax": _softmax(reductions.log_softmax),
    # Products
    "mv": Tensor.matmul,
    "addmm": _addmm,
    "baddbmm": _baddbmm,
    "einsum": lambda equation, tensors, *, path=None: einsum(equation, tensors),
    "outer": lambda x, other: x.unsqueeze(1) * other,
    # Views and copies
    "slice": _slice,
    "select": _along,
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    "_unsafe_view": Tensor.reshape,
    "unflatten": _unflatten,
    "movedim.int": _movedim,
    "swapaxes": Tensor.transpose,
    "numpy_T": lambda x: x.T,
    "mT": lambda x: x.transpose(-2, -1),
    "broadcast_to": Tensor.expand,
    "broadcast_tensors": lambda tensors: [
        x if x.shape == shape else x.expand(shape)
        for shape in [np.broadcast_shapes(*(x.shape for x in tensors))]
        for x in tensors
    ],
    "concat": assembly.cat,
    "split_with_sizes": assembly.split,
    "repeat_interleave.self_int": assembly.repeat_interleave,
    "constant_pad_nd": lambda x, pad, value=0: assembly.pad(x, pad, value=value),
    "roll": _roll,
    "diff": _diff,
    "copy": _copy,
    "fill": _fill,
    "zero": lambda x: _fill(x, 0),
    # Sorting and scattering
    **_same_names(sorting, "sort argsort topk"),
    **_same_names(indexing, "scatter_add index_add"),
    **_same_names(scatters, "scatter scatter_reduce index_copy index_reduce masked_scatter"),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), scatters.index_put),
    "index_fill": scatters.index_copy,
    "histc": scatters.histogram,
    # The primitives that PyTorch's decompositions call by name
    "prims::convert_element_type": cast,
    # Layers. The argument that is dropped from the norms is cudnn_enabled.
    **{
        op: _interpolate(mode, antialias=op.endswith("_aa"))
        for mode, ops in {
            "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
            "nearest-exact": " ".join(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
            "linear": "upsample_linear1d",
            "bilinear": "upsample_bilinear2d _upsample_bilinear2d_aa",
            "bicubic": "upsample_bicubic2d _upsample_bicubic2d_aa",
            "trilinear": "upsample_trilinear3d",
        }.items()
        for op in ops.split()
    },
    "max_pool1d": _max_pool1d,
    "max_pool2d": _pool(functional.max_pool2d),
    "avg_pool2d": _pool(functional.avg_pool2d),
    "layer_norm": lambda *args: functional.layer_norm(*args[:5]),
    "group_norm": lambda *args: functional.group_norm(*args[:5]),
    "batch_norm": lambda x, weight, bias, mean, variance, training, momentum, eps, _: (
        functional.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    ),
    "instance_norm": _instance_norm,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    "feature_dropout": _dropout2d,
    "cross_entropy_loss": _class_loss(functional.cross_entropy),
    "nll_loss_nd": _class_loss(functional.nll_loss),
    "binary_cross_entropy": _class_loss(functional.binary_cross_entropy),
    "binary_cross_entropy_with_logits": _bce_with_logits,
    "mse_loss": _distance(functional.mse_loss),
    "l1_loss": _distance(functional.l1_loss),
    "smooth_l1_loss": _distance(functional.smooth_l1_loss),
}

# Ops that make a tensor from nothing. The export knows its shape and dtype; these give the values.
CONSTANTS: dict[str, Translation] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda *_: 0),
    **dict.fromkeys(
        ("empty", "empty_like", "new_empty", "empty_strided", "empty_permuted"), lambda *_: 0
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda *args: args[-1]),
    **_same_names(np, "arange linspace eye"),
}
# Where each op has its dropout rate.
DROPOUT_RATES = {"dropout": 1, "feature_dropout": 1, "scaled_dot_product_attention": 4}
