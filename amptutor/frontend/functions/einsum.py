"""`einsum` as matmuls, which is also how PyTorch runs it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from amptutor.frontend.tensor_base import is_tensor

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

    Term = tuple[Tensor, list[str]]  # a tensor, and a label for each of its dimensions

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _labels(subscripts: str, rank: int) -> list[str]:
    """The dimensions of an ellipsis are numbered from the right, as they broadcast."""
    if not _SUBSCRIPTS.fullmatch(subscripts):
        raise ValueError(f"einsum takes letters and at most one '...', but got {subscripts!r}.")
    before, ellipsis, after = subscripts.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ValueError(f"einsum's {subscripts!r} does not fit a tensor of {rank} dimensions.")
    return [*before, *map(str, range(hidden, 0, -1)), *after]


def _result_labels(wanted: str | None, every: list[str]) -> list[str]:
    if wanted is None:  # With no arrow, the letters that occur once, in order.
        wanted = "..." + "".join(sorted(c for c in every if c.isalpha() and every.count(c) == 1))
    broadcast = len({label for label in every if label.isdigit()}) if "..." in wanted else 0
    labels = _labels(wanted, len(wanted.replace("...", "")) + broadcast)
    if len(set(labels)) < len(labels) or not set(labels) <= set(every):
        raise ValueError(f"Each letter of einsum's result {wanted!r} must be an operand's, once.")
    return labels


def _diagonal(term: Term) -> Term:
    """Leaves each label once, as "ii" does."""
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        rest = [axis for axis in range(x.ndim) if axis not in pair]
        if (length := x.shape[pair[0]]) != x.shape[pair[1]]:
            raise ValueError(f"einsum's {repeated!r} has two sizes in a tensor of shape {x.shape}.")
        x = x.permute(rest + pair).flatten(-2)[..., :: length + 1]
        labels = [*(labels[axis] for axis in rest), repeated]
    return x, labels


def _broadcast(terms: list[Term]) -> list[Term]:
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                name = "'...'" if label.isdigit() else repr(label)
                raise ValueError(f"einsum's {name} has the sizes {sizes[label]} and {size}.")
    shapes = [tuple(sizes[label] for label in labels) for _, labels in terms]
    pairs = zip(terms, shapes, strict=True)
    return [(x if x.shape == shape else x.expand(shape), labels) for (x, labels), shape in pairs]


def _arranged(term: Term, *groups: list[str]) -> Tensor:
    """One dimension for each group of labels. The other labels are summed over."""
    x, labels = term
    order = [label for group in groups for label in group]
    if summed := [axis for axis, label in enumerate(labels) if label not in order]:
        x, labels = x.sum(summed), [label for label in labels if label in order]
    sizes = dict(zip(labels, x.shape, strict=True))
    x = x if labels == order else x.permute([labels.index(label) for label in order])
    shape = tuple(math.prod(sizes[label] for label in group) for group in groups)
    return x if x.shape == shape else x.reshape(shape)


def _contract(left: Term, right: Term, needed: set[str]) -> Term:
    sizes = {
        label: n for x, labels in (left, right) for label, n in zip(labels, x.shape, strict=True)
    }
    batch = [label for label in left[1] if label in right[1] and label in needed]
    inner = [label for label in left[1] if label in right[1] and label not in needed]
    rows = [label for label in left[1] if label not in right[1] and label in needed]
    columns = [label for label in right[1] if label not in left[1] and label in needed]
    each = [[label] for label in batch]
    product = _arranged(left, *each, rows, inner) @ _arranged(right, *each, inner, columns)
    shape = (*product.shape[:-2], *(sizes[label] for label in rows + columns))
    return product if product.shape == shape else product.reshape(shape), batch + rows + columns


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Sums products, as in `einsum("bid,bjd->bij", q, k)`. AMP sees matmuls, from left to right."""
    listed = operands[0] if operands and isinstance(operands[0], list | tuple) else operands
    tensors = [x for x in listed if is_tensor(x)]
    if not isinstance(equation, str) or len(tensors) < max(len(listed), len(operands)):
        raise TypeError("einsum takes an equation as text, and then tensors.")
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(subscripts := given.split(",")) != len(tensors):
        raise ValueError(f"{equation!r} is for {len(subscripts)} tensors, but got {len(tensors)}.")
    terms = [(x, _labels(each, x.ndim)) for x, each in zip(tensors, subscripts, strict=True)]
    result = _result_labels(wanted if arrow else None, [n for _, labels in terms for n in labels])
    terms = _broadcast([_diagonal(term) for term in terms])
    total, *rest = terms
    while rest:
        following = rest.pop(0)
        total = _contract(total, following, set(result).union(*(labels for _, labels in rest)))
    return _arranged(total, *([label] for label in result))
