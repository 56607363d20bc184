"""The ops at which PyTorch's decompositions end, and that are no ops of ours.

Each is one kernel in PyTorch. So these formulas run only as the body of one op, in float32, where
no step of theirs can overflow a half format. The arguments are those of the ATen op.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amptutor.formats.dtypes import Shape, boolean
from amptutor.frontend import Tensor, creation
from amptutor.frontend.functions import assembly
from amptutor.frontend.functions.elementwise import where
from amptutor.nn import functional
from amptutor.pytorch.importing.exported import ExportedOp


def _count(length: int, beside: Tensor) -> Tensor:
    return creation.arange(length, device=beside.device)


def _sign(x: Tensor) -> Any:
    return where(x > 0, 1, where(x < 0, -1, x.floor()))  # As in PyTorch, its gradient is 0.


def _trunc(x: Tensor) -> Any:
    return where(x < 0, -(-x).floor(), x.floor())


def _expm1(x: Tensor) -> Any:
    half = (x.clamp(-1, 1) / 2).tanh()
    return where(abs(x) < 1, 2 * half / (1 - half), x.exp() - 1)


def _atan2(y: Tensor, x: Any) -> Any:
    """By Newton's method. Its last step also gives the right gradient."""
    size = abs(y) + abs(x)
    y, x = y / where(size == 0, 1, size), where(size == 0, 1, x / where(size == 0, 1, size))
    angle = (where(y < 0, x - 1, 1 - x) * (math.pi / 2)).detach()
    for _ in range(3):
        angle = angle.detach()
        sine, cosine = angle.sin(), angle.cos()
        angle = angle + (y * cosine - x * sine) / (x * cosine + y * sine)
    return angle


def _asinh(x: Tensor) -> Any:
    size = where(x < 0, -x, x)
    result = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return where(x < 0, -result, result)


def _log_gamma(x: Tensor) -> Any:
    """Stirling's series after a shift by 8, in float64, with the reflection for x < 0."""
    wide = x.double()
    z = where(wide < 0, 1 - wide, wide)
    shift = sum((z + step).log() for step in range(8))
    z = z + 8
    series = (1 / 12 - (1 / 360 - 1 / (1260 * z * z)) / (z * z)) / z
    value = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - shift
    sine = abs((math.pi * where(wide < 0, wide - wide.floor(), 0.5)).sin())
    return where(wide < 0, math.log(math.pi) - sine.log() - value, value).to(x.dtype)


def _digamma(x: Tensor) -> Any:
    wide = x.double()
    z = where(wide < 0, 1 - wide, wide)
    shift = sum(1 / (z + step) for step in range(8))
    z = z + 8
    value = z.log() - 0.5 / z - (1 / 12 - (1 / 120 - 1 / (252 * z * z)) / (z * z)) / (z * z) - shift
    turn = math.pi * where(wide < 0, wide, 0.5)
    return where(wide < 0, value - math.pi * turn.cos() / turn.sin(), value).to(x.dtype)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * where(x > 0, x, alpha * _expm1(x.clamp(max=0) * input_scale))


def _sinc(x: Tensor) -> Any:
    angle = math.pi * where(x == 0, 1, x)
    return where(x == 0, 1, angle.sin() / angle)


def _xlogy(x: Any, y: Any) -> Any:
    if not isinstance(y, Tensor):
        y = creation.full_like(x, y)
    return x * where((y <= 0) & (x == 0), 1, y).log()


def _passing_nan(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: where(choose(x, other) | (other != other), x, other)


def _fake_quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Any:
    """The gradient passes straight through, wherever the value is in range."""
    level = (x * (1 / scale)).round() + zero_point
    value = ((level.clamp(low, high) - zero_point) * scale).detach()
    return value + where((level >= low) & (level <= high), x - x.detach(), 0)


def _fake_quantize_channels(x: Tensor, scale: Any, zero_point: Any, axis: int, *bounds: int) -> Any:
    shape = (-1, *[1] * (x.ndim - 1 - axis))
    return _fake_quantize(x, scale.reshape(shape), zero_point.reshape(shape), *bounds)


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = np.triu_indices(len(x), 1)
    return (x[first] - x[second]).norm(p, -1)


def _xor(x: Tensor, other: Any) -> Any:
    if x.dtype is not boolean:
        raise ValueError("it is supported for booleans only")
    return x != other


def _scan(combine: Callable[[Tensor, Tensor], Any], x: Tensor, dim: int) -> Tensor:
    """Each round doubles the number of elements that a result has seen."""
    length, reach = x.shape[dim], 1
    while reach < length:
        later = combine(x.narrow(dim, 0, length - reach), x.narrow(dim, reach, length - reach))
        x, reach = assembly.cat([x.narrow(dim, 0, reach), later], dim), 2 * reach
    return x


def _cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    wanted = dtype or (x.dtype if x.dtype.is_floating_point else x.long().dtype)
    return _scan(Tensor.__mul__, x.to(wanted), dim)


def _prod(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if dim is None:
        return _prod(x.flatten(), 0, dtype=dtype)
    last = _cumprod(x, dim, dtype=dtype).narrow(dim, x.shape[dim] - 1, 1)
    return last if keepdim else last.squeeze(dim)


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    parts = (part.narrow(dim, k - 1, 1) for part in x.sort(dim))
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two in the middle, or NaN if there is one."""
    if dim is None:
        value = _median(x.flatten(), 0)[0].detach()
        is_it = x == value  # Ties share the gradient.
        return value + where(is_it, x - x.detach(), 0).sum() / is_it.sum()
    values, places = _kth(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    last, last_places = _kth(x, x.shape[dim], dim, keepdim)
    return where(last != last, last, values), where(last != last, last_places, places)


def _log_add_exp(x: Tensor, other: Tensor) -> Tensor:
    return assembly.stack([x, other]).logsumexp(0)


def _bilinear(x: Tensor, other: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    pairs = (x.unsqueeze(-1) * other.unsqueeze(-2)).flatten(-2)
    return functional.linear(pairs, weight.flatten(1), bias)


def _searchsorted(edges: Tensor, x: Tensor, *, right: bool = False, side: Any = None) -> Any:
    rows, column = edges if edges.ndim == 1 else edges.unsqueeze(-2), x.unsqueeze(-1)
    return (rows <= column if right or side == "right" else rows < column).sum(-1)


def _each(values: Shape, rank: int) -> Shape:
    return values * rank if len(values) == 1 else values


def _windows(x: Tensor, axis: int, starts: Any, offsets: Any, ends: Any, fill: float) -> Tensor:
    """Replaces `axis` by one entry for each window, and adds the window's elements as the last."""
    places = starts[:, None] + offsets
    places = np.where((places >= 0) & (places < np.reshape(ends, (-1, 1))), places, x.shape[axis])
    padded = assembly.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, 1), value=fill)
    taken = padded[(*[slice(None)] * axis, places)]
    return taken.permute([*(a for a in range(taken.ndim) if a != axis + 1), axis + 1])


def _largest(x: Tensor, plans: list[tuple[Any, Any, Any]]) -> tuple[Tensor, Tensor]:
    """The values and positions of a max pool, from `_windows`' arguments for each pooled axis."""
    first = x.ndim - len(plans)
    places = _count(math.prod(x.shape[first:]), x).reshape(x.shape[first:])
    for axis, plan in enumerate(plans):
        x, places = _windows(x, first + axis, *plan, -math.inf), _windows(places, axis, *plan, 0)
    x, places = x.flatten(-len(plans)), places.flatten(-len(plans))
    best = x.argmax(-1, keepdim=True)
    return x.gather(-1, best).squeeze(-1), places.expand(x.shape).gather(-1, best).squeeze(-1)


def _max_pool(
    rank: int,
    x: Tensor,
    size: Shape,
    stride: Shape = (),
    padding: Shape = (0,),
    dilation: Shape = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    plans = []
    settings = (_each(values, rank) for values in (size, stride or size, padding, dilation))
    for length, taps, step, margin, gap in zip(x.shape[-rank:], *settings, strict=True):
        last = length + margin - gap * (taps - 1) - 1 + ceil_mode * (step - 1)
        plans.append(
            (np.arange(-margin, min(last + 1, length), step), gap * np.arange(taps), length)
        )
    return _largest(x, plans)


def _adaptive_max_pool(x: Tensor, sizes: Shape) -> tuple[Tensor, Tensor]:
    plans = []
    for length, count in zip(x.shape[-len(sizes) :], sizes, strict=True):
        starts, ends = (
            np.arange(count) * length // count,
            -(-np.arange(1, count + 1) * length // count),
        )
        plans.append((starts, np.arange((ends - starts).max()), ends))
    return _largest(x, plans)


def _in_two_pools(pool: Callable[..., Tensor], x: Tensor, planes: Any, depth: Any) -> Tensor:
    """An average over three dimensions: first in each plane, and then across the planes."""
    flat = pool(x.flatten(0, -3), *planes)
    columns = flat.reshape(-1, x.shape[-3], flat.shape[-2] * flat.shape[-1])
    return pool(columns, *depth).reshape(*x.shape[:-3], -1, *flat.shape[-2:])


def _avg_pool3d(
    x: Tensor, size: Shape, stride: Shape = (), padding: Shape = (0,), *rest: Any
) -> Any:
    size, stride, padding = (_each(values, 3) for values in (size, stride or size, padding))
    if rest[2:] not in ((), (None,)):
        raise ValueError("divisor_override is not supported")
    planes = (size[1:], stride[1:], padding[1:], *rest[:2])
    depth = ((size[0], 1), (stride[0], 1), (padding[0], 0), *rest[:2])
    return _in_two_pools(functional.avg_pool2d, x, planes, depth)


def _adaptive_avg_pool3d(x: Tensor, sizes: Shape) -> Tensor:
    depth = [(sizes[0], sizes[1] * sizes[2])]
    return _in_two_pools(functional.adaptive_avg_pool2d, x, [sizes[1:]], depth)


def _conv3d(x: Tensor, weight: Tensor, bias: Any, settings: Any, groups: int) -> Any:
    """One 2-D convolution for each plane of the kernel, with the depth as a part of the batch."""
    stride, padding, dilation = settings
    x = assembly.pad(x, (0, 0, 0, 0, padding[0], padding[0])).transpose(1, 2)
    reach = x.shape[1] - dilation[0] * (weight.shape[2] - 1)
    planes = stride[1:], padding[1:], dilation[1:], groups
    total: Any = 0 if bias is None else bias.reshape(-1, 1, 1)
    for tap in range(weight.shape[2]):
        rows = x[:, tap * dilation[0] : tap * dilation[0] + reach : stride[0]].flatten(0, 1)
        total = functional.conv2d(rows, weight[:, :, tap], None, *planes) + total
    return total.reshape(len(x), -1, *total.shape[1:]).transpose(1, 2)


def _convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = (_each(settings[i], rank) for i in (0, 1, 2, 4))
    is_transposed, groups = settings[3], settings[5]
    if rank < 3 and is_transposed:
        convolve = (functional.conv_transpose1d, functional.conv_transpose2d)[rank - 1]
        return convolve(x, weight, bias, stride, padding, extra, groups, dilation)
    if rank < 3:
        return (functional.conv1d, functional.conv2d)[rank - 1](
            x, weight, bias, stride, padding, dilation, groups
        )
    if is_transposed:  # A convolution with the mirrored kernel, of the input with gaps in it.
        for axis, step, margin, gap, more in zip(
            (2, 3, 4), stride, padding, dilation, extra, strict=True
        ):
            border, length = gap * (weight.shape[axis] - 1) - margin, x.shape[axis]
            places = np.arange(-border, (length - 1) * step + 1 + border + more)
            places = np.where(places % step == 0, places // step, -1)
            x = _windows(x, axis, places, np.arange(1), length, 0).squeeze(-1)
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2)
        weight, stride, padding = grouped.flatten(0, 1).flip((2, 3, 4)), (1, 1, 1), (0, 0, 0)
    return _conv3d(x, weight, bias, (stride, padding, dilation), groups)


def _embedding_bag(
    weight: Tensor,
    index: Tensor,
    offsets: Tensor,
    by_count: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    if by_count:
        raise ValueError("scale_grad_by_freq is not supported")
    starts = offsets[:-1] if has_last_offset else offsets
    bags = _searchsorted(starts, _count(len(index), index), right=True) - 1
    is_member = (bags == _count(len(starts), index).unsqueeze(1)) & (
        index != (-1 if padding_idx is None else padding_idx)
    )
    rows, counts = weight[index], is_member.sum(1, keepdim=True)
    if mode == 2:
        largest = where(is_member.unsqueeze(-1), rows, -math.inf).max(1)[0]
        return (where(counts > 0, largest, 0),)
    sums = is_member.to(rows.dtype) @ (rows if factors is None else rows * factors.unsqueeze(1))
    return (sums / counts.clamp(min=1) if mode else sums,)


def _grouped_mm(x: Tensor, weights: Tensor, offs: Tensor) -> Any:
    """Each group's matrix meets all rows, since no shape may depend on the groups' sizes."""
    if (x.ndim, weights.ndim) != (2, 3):
        raise ValueError("it is supported for rows and a stack of matrices only")
    group = _searchsorted(offs, _count(len(x), x), right=True).unsqueeze(1)
    return sum(where(group == number, x, 0) @ matrix for number, matrix in enumerate(weights))


FORMULAS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sign", "sgn"), _sign),
    "trunc": _trunc,
    "fmod": lambda x, other: where(x < 0, -(-x % abs(other)), x % abs(other)),
    "expm1": _expm1,
    "exp2": lambda x: 2.0**x,
    "erfc": lambda x: (1 - x.double().erf()).to(x.dtype),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "atan2": _atan2,
    "atan": lambda x: _atan2(x.clamp(-1e30, 1e30), 1.0),
    "asin": lambda x: _atan2(x, ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: _atan2(((1 - x) * (1 + x)).sqrt(), x),
    "asinh": _asinh,
    "acosh": lambda x: (x + ((x - 1) * (x + 1)).sqrt()).log(),
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "lgamma": _log_gamma,
    "digamma": _digamma,
    # PyTorch's decompositions of these have the right values, but other gradients.
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "sinc": _sinc,
    "xlogy": _xlogy,
    "fmax": _passing_nan(Tensor.__ge__),
    "fmin": _passing_nan(Tensor.__le__),
    "hypot": lambda x, other: (x.double().square() + other.double().square()).sqrt().to(x.dtype),
    "pdist": _pdist,
    "fake_quantize_per_tensor_affine": _fake_quantize,
    "fake_quantize_per_channel_affine": _fake_quantize_channels,
    "logical_xor": lambda x, other: x.bool() != other.bool(),
    "bitwise_xor": _xor,
    "_cdist_forward": lambda x, y, p, mode: (x.unsqueeze(-2) - y.unsqueeze(-3)).norm(p, -1),
    "cumprod": _cumprod,
    "prod": _prod,
    "logcumsumexp": functools.partial(_scan, _log_add_exp),
    "kthvalue": _kth,
    "median": _median,
    "bilinear": _bilinear,
    "searchsorted": _searchsorted,
    "bucketize": lambda x, edges, *, right=False: _searchsorted(edges, x, right=right),
    **{f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank) for rank in (2, 3)},
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _adaptive_max_pool),
    "avg_pool3d": _avg_pool3d,
    "adaptive_avg_pool3d": _adaptive_avg_pool3d,
    "convolution": _convolution,
    "embedding_bag": _embedding_bag,
    **dict.fromkeys(("_grouped_mm", "transformers::grouped_mm_fallback"), _grouped_mm),
}


def has(step: ExportedOp) -> bool:
    return step.name in FORMULAS


def count_results(step: ExportedOp) -> int | None:
    """None for a single tensor. Of an embedding bag's four, only the first is for the caller."""
    has_places = "max_pool" in step.name or step.op in ("kthvalue.default", "median.dim")
    return 1 if step.name == "embedding_bag" else 2 if has_places else None
