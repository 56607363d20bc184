"""`einsum` as matmuls, which is also how PyTorch runs it."""

import math
from collections.abc import Sequence
from typing import Any

from amptutor.frontend import Tensor

Term = tuple[Tensor, list[str]]  # a tensor, and a label for each of its dimensions


def _labels(subscripts: str, rank: int) -> list[str]:
    """The dimensions of an ellipsis are numbered from the right, as they broadcast."""
    before, _, after = subscripts.partition("...")
    return [*before, *map(str, range(rank - len(before) - len(after), 0, -1)), *after]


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


def einsum(equation: str, tensors: Sequence[Tensor], *, path: Any = None) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [(x, _labels(s, x.ndim)) for x, s in zip(tensors, given.split(","), strict=True)]
    if any(len(set(labels)) < len(labels) for _, labels in terms):
        raise ValueError("a subscript that repeats within one operand is not supported")
    every = [label for _, labels in terms for label in labels]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in every if c.isalpha() and every.count(c) == 1))
    broadcast = len({label for label in every if label.isdigit()}) if "..." in wanted else 0
    result = _labels(wanted, len(wanted.replace("...", "")) + broadcast)
    total, *rest = terms
    while rest:
        following = rest.pop(0)
        total = _contract(total, following, set(result).union(*(labels for _, labels in rest)))
    return _arranged(total, *([label] for label in result))
