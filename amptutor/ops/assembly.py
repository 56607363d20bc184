"""Ops that put a tensor together from parts of others, and from a fill value. All are clear."""

import itertools
from functools import partial

from amptutor.formats.dtypes import Scalar, Shape, widest
from amptutor.ir.op import Op, Trait
from amptutor.kernels.contractions import Piece, paste
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.strides import normalize_axis
from amptutor.ops.indexing import pick, put_back
from amptutor.ops.registry import define, register
from amptutor.support.checks import check_choice, check_integer

PAD_MODES = ("constant", "reflect", "replicate", "circular")


def join(parts: list[Lazy], axis: int) -> Lazy:
    first = parts[0]
    if len(parts) == 1:
        return first
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    pieces: list[Piece] = [
        (partial(Lazy.narrow, axis=axis, start=start, length=part.shape[axis]), part)
        for start, part in zip(starts, parts, strict=False)
    ]
    shape = (*first.shape[:axis], starts[-1], *first.shape[axis + 1 :])
    return paste(shape, widest(part.storage for part in parts), pieces, order=first.layout())


def _cat_gradient(grad: Lazy, shapes: tuple[Shape, ...], position: int, dim: int) -> Lazy:
    start = sum(shape[dim] for shape in shapes[:position])
    return grad.narrow(dim, start, shapes[position][dim])


@define("cat", op_class="clear", gradients={"tensors": _cat_gradient}, traits=Trait.SUMS)
def cat(tensors: list[Lazy], dim: int, shapes: tuple[Shape, ...]) -> Lazy:
    """`shapes` are those of the tensors, so that the gradient need not keep the tensors."""
    if not all(shapes):
        raise ValueError("scalars have no dimension to join along. Use stack.")
    axis = normalize_axis(dim, len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the shapes must be equal in every dimension but {axis}.")
    return join(tensors, axis)


def _stack_gradient(grad: Lazy, input_shape: Shape, position: int, dim: int) -> Lazy:
    return grad.narrow(dim, position, 1).reshape(input_shape)


@define("stack", op_class="clear", gradients={"tensors": _stack_gradient}, traits=Trait.SUMS)
def stack(tensors: list[Lazy], dim: int) -> Lazy:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError("the shapes must be equal. To join along an existing dimension, use cat.")
    axis = normalize_axis(dim, tensors[0].ndim + 1)
    return join([tensor.unsqueeze(axis) for tensor in tensors], axis)


def _margins(shape: Shape, pad: Shape) -> list[tuple[int, int, int]]:
    """(axis, before, after) for each axis that changes. `pad` starts at the last axis."""
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        raise ValueError(
            f"pad must be pairs (before, after) for at most {len(shape)} dimensions, starting "
            f"with the last, but got {pad}."
        )
    triples = zip(reversed(range(len(shape))), pad[::2], pad[1::2], strict=False)
    return [(axis, before, after) for axis, before, after in triples if before or after]


def pad_with_constant(x: Lazy, pad: Shape, value: Scalar) -> Lazy:
    """A negative margin crops."""
    shape, starts = list(x.shape), {}
    for axis, before, after in _margins(x.shape, pad):
        kept = shape[axis] + min(before, 0) + min(after, 0)
        if kept < 0:
            raise ValueError(f"pad {pad} crops more than there is.")
        x = x.narrow(axis, max(-before, 0), kept)
        shape[axis] += before + after
        starts[axis] = max(before, 0)
    if tuple(shape) == x.shape:
        return x

    def interior(whole: Lazy) -> Lazy:
        for axis, start in starts.items():
            whole = whole.narrow(axis, start, x.shape[axis])
        return whole

    return paste(tuple(shape), x.storage, [(interior, x)], fill=value, order=x.layout())


def _sources(anchor: Lazy, length: int, before: int, after: int, mode: str) -> Lazy:
    """For each place along a padded axis, the place that it copies."""
    # Only what is left after a negative side has cropped wraps around.
    kept = length + min(before, 0) + min(after, 0)
    limit = {"reflect": length - 1, "circular": kept}.get(mode, max(before, after))
    if max(before, after) > limit or not length or before + length + after < 1:
        raise ValueError(
            f"{mode} padding of ({before}, {after}) does not fit a dimension of size {length}."
        )
    place = anchor.constant(0, shape=(before + length + after,)).positions() - before
    if mode == "reflect":
        return (length - 1) - abs((length - 1) - abs(place))
    if mode == "replicate":
        return place.maximum(0).minimum(length - 1)
    return place - (place - max(-before, 0)) // kept * kept


def _pad_gradient(grad: Lazy, input_shape: Shape, pad: Shape, mode: str) -> Lazy:
    if mode == "constant":
        return pad_with_constant(grad, tuple(-margin for margin in pad), 0)
    for axis, before, after in _margins(input_shape, pad):
        length = input_shape[axis]
        grad = put_back(grad, axis, _sources(grad, length, before, after, mode), length)
    return grad


@define("pad", op_class="clear", gradients={"x": _pad_gradient}, fills=("value",))
def pad(x: Lazy, pad: Shape, mode: str, value: Scalar | None) -> Lazy:
    if check_choice("mode", mode, PAD_MODES) == "constant":
        return pad_with_constant(x, pad, 0 if value is None else value)
    if value:
        raise ValueError(f"a value goes with mode='constant' only, but the mode is {mode!r}.")
    for axis, before, after in _margins(x.shape, pad):
        x = pick(x, axis, _sources(x, x.shape[axis], before, after, mode))
    return x


def _triangle(name: str, side: int) -> Op:
    def keep(x: Lazy, diagonal: int) -> Lazy:
        if x.ndim < 2:
            raise ValueError("expected a matrix, or a batch of them.")
        above = x.positions(-1) - x.positions(-2) - check_integer("diagonal", diagonal)
        return where(above * side >= 0, x, x.constant(0))

    gradients = {"x": lambda grad, diagonal: keep(grad, diagonal)}
    return register(name, keep, op_class="clear", gradients=gradients)


tril = _triangle("tril", side=-1)
triu = _triangle("triu", side=1)
