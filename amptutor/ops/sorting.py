"""Sorting: `argsort` finds the order, and `sort` and `topk` look the values up in it.

The order comes from a stable merge sort that is made of lookups, so it needs no kernel of its
own. Each round merges neighboring sorted runs, and each element of a merged run finds its source
by a binary search. A row of n elements takes log2(n) rounds, and memory in proportion to n.
"""

import math

from amptutor.formats.dtypes import boolean, int32, int64
from amptutor.ir.op import Op, Trait
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.strides import normalize_axis
from amptutor.ops.indexing import gather_along, gather_gradient
from amptutor.ops.registry import define, register


def _precedes(first: Lazy, second: Lazy, descending: bool) -> Lazy:
    """Whether `first` must come before `second`. As in PyTorch, NaN is the largest value."""
    small, large = (second, first) if descending else (first, second)
    return ~(large <= small) & small.equals(small)


def _merge_sources(keys: Lazy, run: int, merged_run: int, descending: bool) -> Lazy:
    """Where in `keys` the first `merged_run` elements of each merged pair of runs come from.

    `keys` is (rows, length), in sorted runs of `run` elements. A row's last run may be shorter.
    """
    rows, length = keys.shape
    pairs, rest = divmod(length, 2 * run)
    grid = keys.constant(0, shape=(rows, pairs * merged_run + min(rest, merged_run)))
    pair = grid.positions(1) // merged_run
    rank = grid.positions(1) - pair * merged_run
    row_start = grid.positions(0) * length
    start = row_start + pair * (2 * run)
    middle, end = ((start + runs * run).minimum(row_start + length) for runs in (1, 2))

    def right_goes_first(left: Lazy, right: Lazy) -> Lazy:
        left, right = (keys.take(p.maximum(0).minimum(keys.size - 1)) for p in (left, right))
        return _precedes(right, left, descending)

    # Once `rank` elements are merged, the two runs' next positions add up to this.
    both = start + middle + rank
    left, furthest = start.maximum(both - end), middle.minimum(start + rank)
    for power in reversed(range(run.bit_length())):
        trial = (left + 2**power).minimum(furthest)
        left = where(right_goes_first(trial - 1, both - trial), left, trial)
    right = both - left
    return where((left >= middle) | ((right < end) & right_goes_first(left, right)), right, left)


@define("argsort", dtype=lambda call: int64)
def argsort(x: Lazy, dim: int, descending: bool, k: int | None) -> Lazy:
    """With `k`, only the first k positions. Runs are then cut to k, which saves much work."""
    axis = normalize_axis(dim, x.ndim)
    length = x.shape[axis] if x.ndim else 1
    count = length if k is None else k
    if count > length:
        raise ValueError(f"k must be at most {length}, the size of dim {dim}, but got {k}.")
    if not x.ndim:
        return x.positions()
    lines = (x.to(int32) if x.dtype is boolean else x).swap(axis, -1)
    shape = (*lines.shape[:-1], count)
    if not math.prod(shape):
        return x.constant(0, int64, shape).swap(axis, -1)
    keys = lines.reshape((x.size // length, length))
    order, run = keys.positions(1), 1
    while run < keys.shape[1]:
        merged_run = min(2 * run, count)
        sources = _merge_sources(keys, run, merged_run, descending).stored()
        keys, order, run = keys.take(sources).stored(), order.take(sources).stored(), merged_run
    return order.reshape(shape).swap(axis, -1)


def _in_order(name: str, traits: Trait) -> Op:
    """Takes what `argsort` gave as its `index`. It only copies, so it is clear."""
    return register(
        name,
        gather_along,
        op_class="clear",
        never_cast=("index",),
        gradients={"x": gather_gradient},
        traits=traits,
    )


sort = _in_order("sort", Trait.REARRANGES)
topk = _in_order("topk", Trait(0))
