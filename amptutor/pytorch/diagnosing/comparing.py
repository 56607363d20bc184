"""Measures a tensor against its float32 reference, piece by piece, to need little memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from amptutor.observe.measurements import EDGES, LOWEST, OCTAVES, Comparison, Magnitudes
from amptutor.observe.replays import Choices
from amptutor.pytorch import internals

aten = torch.ops.aten
_NEAR_TIE = 0.02  # of the spread of a row's scores
_MOSTLY = 2 / 3
_SLOTS = len(EDGES) + 1
_MANTISSA, _BIAS, _INFINITY = 23, 127, 0x7F800000
# Added to a float32's bits, each of these carries into the exponent from one of the edges on.
_CARRIES = (2**_MANTISSA - 1, *(round((1 - edge) * 2 ** (_MANTISSA + 1)) for edge in EDGES[1:]))


def _pieces(*tensors: Any) -> Iterator[tuple[Any, ...]]:
    tensors = tuple(torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors)
    strides = tensors[0].stride()
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    size = 2**17 if tensors[0].is_cpu else 2**24  # what a cache holds; what keeps a GPU busy
    return zip(*(t.detach().permute(order).reshape(-1).split(size) for t in tensors), strict=True)


def _compare_piece(own: Any, reference: Any, flush: float | None) -> list[float]:
    is_shared = own.data_ptr() == reference.data_ptr()
    own = own.to(reference.dtype)
    least, most = map(float, reference.aminmax())
    own_least, own_most = (least, most) if is_shared else map(float, own.aminmax())
    high, low, faults = most, least, 0
    if not all(map(math.isfinite, (least, most, own_least, own_most))):
        is_finite, is_regular = own.isfinite(), reference.isfinite()
        faults = int((~is_finite & (own != reference) & ~reference.isnan()).sum())
        low, high = map(float, reference.where(is_regular, 0).aminmax())
        own, reference = (values.where(is_finite & is_regular, 0) for values in (own, reference))
    if not 1e-12 < max(high, -low) < 1e12:  # Their squares would not fit float32.
        own, reference = (values.cpu().double() for values in (own, reference))

    def squares(values: Any) -> float:
        return float(values.dot(values))

    zeroed = flushed = 0.0
    if flush is not None and not is_shared and not own.abs().amin():
        lost = reference * (1 - own.sign().abs_())
        if zeroed := squares(lost):
            flushed = max(zeroed - squares(torch.nn.functional.hardshrink(lost, flush)), 0.0)
    error = 0.0 if is_shared else squares(own - reference)
    return [most, least, own_most, high, low, squares(reference), error, faults, zeroed, flushed]


def compare(own: Any, reference: Any, scale: float = 1.0, flush: float | None = None) -> Comparison:
    """For a gradient, both are times `scale`, and `flush` is where its half format ends."""
    rows = np.array([_compare_piece(a, b, flush) for a, b in _pieces(own, reference)])
    most, least, sums = rows.max(0) / scale, rows.min(0) / scale, rows[:, 5:].sum(0)
    sums[[0, 1, 3, 4]] /= scale**2
    extremes = most[0], least[1], most[2], max(most[3], 0), min(least[4], 0)
    return Comparison(*map(float, (*extremes, *sums)))


def _count_bits(values: Any) -> Any:
    """By slot of `Magnitudes`, where the octaves are numbered as a float32's exponent is."""
    bits = (values.view(torch.int32) & 0x7FFFFFFF).clamp_(max=_INFINITY)
    slots = bits >> _MANTISSA
    for carry in _CARRIES:
        slots += (bits + carry).bitwise_right_shift_(_MANTISSA)
    return slots.bincount(minlength=256 * _SLOTS).cpu().numpy()


def count(reference: Any, scale: float = 1.0) -> Magnitudes:
    counts = np.zeros(OCTAVES * _SLOTS + 2, np.int64)
    start = (1 - _BIAS - LOWEST) * _SLOTS  # of the normal numbers
    for (piece,) in _pieces(reference):
        values = (piece / scale if scale != 1 else piece).float().contiguous()
        found = _count_bits(values)
        counts[start:-2] += found[_SLOTS : 255 * _SLOTS]
        counts[-2:] += found[0], found[255 * _SLOTS :].sum()
        if found[1:_SLOTS].any():
            subnormals = values[values.abs() < 2.0 ** (1 - _BIAS)] * 2.0**_MANTISSA
            counts[:start] += _count_bits(subnormals)[_SLOTS : _SLOTS + start]
    return Magnitudes(counts)


def compare_choices(op: Any, args: Any, kwargs: Any, own: Any, reference: Any) -> Choices:
    """For a kernel's integer result. The arguments are the reference's."""
    given = dict(zip(internals.argument_names(op), args, strict=False)) | kwargs
    differs, axis = own != reference, given.get("dim", -1)
    if op.overloadpacket is aten.topk:  # Their order does not matter, nor which of two equals.
        scores = args[0] if given.get("largest", True) else -args[0]
        differs = scores.gather(axis, own) < scores.gather(axis, reference).amin(axis, keepdim=True)
    elif op.overloadpacket is aten.sort and own.ndim:  # In a long list, neighbors swap harmlessly.
        moves = (own.argsort(axis) - reference.argsort(axis)).abs()
        is_tie = args[0].gather(axis, own) == args[0].gather(axis, reference)
        differs = (moves.gather(axis, own) > own.shape[axis] // 50) & ~is_tie
    return Choices(int(differs.sum()), own.numel())


def compare_rankings(own: Any, reference: Any) -> Choices | None:
    """For an output that may be scores: the best of each row, or the ten best of a single list."""
    own, reference = own.squeeze(), reference.squeeze()
    if own.ndim not in (1, 2, 3) or own.is_complex():
        return None
    top = own.topk(min(10, len(own))) if own.ndim == 1 else own.max(-1, keepdim=True)
    best = reference.topk(top.values.shape[-1]).values
    regret = (best - reference.gather(-1, top.indices)).abs()
    # Near the peak of a smooth signal, any entry is as good. So is any label of a classifier that
    # is sure of several. But a list that mostly ties at 1 has lost its order.
    spread = reference.where(reference > -1e4, best[..., :1]).std(-1, keepdim=True)
    is_saturated = own.ndim == 1 and float((own == 1).float().mean()) > _MOSTLY
    matters = regret > (1e-6 if is_saturated else _NEAR_TIE * spread)
    changed = matters & (regret > 1e-6 * best.abs())
    return Choices(int(changed.sum()), best.numel(), is_implied=True)


def tied_at_one(own: Any, reference: Any) -> int:
    """How many scores of a single list a sigmoid has made equal, if that is more than a few."""
    if own.squeeze().ndim != 1 or own.is_complex():
        return 0
    tied = reference[own == 1]
    return len(tied) if len(tied) > 3 and tied.max() - tied.min() > 1e-6 else 0


def sample(tensor: Any, most: int) -> Any:
    """Elements from all over it, as float64 on the host."""
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    places = torch.linspace(0, len(flat) - 1, min(most, len(flat)), dtype=torch.float64)
    return flat.detach()[places.round().long().to(flat.device)].cpu().double()
