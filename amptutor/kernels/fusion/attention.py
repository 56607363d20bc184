"""Keeps attention's scores out of memory: whoever reads them computes them again, tile by tile.

The scores are a shallow matmul whose result is far larger than its operands. Maps turn them into
weights, and those only ever go into a reduction along rows or into another matmul. Each such
reader takes in the first matmul and the maps' formulas, so every rounding stays where it was.
"""

import math
from typing import NamedTuple

from amptutor.kernels.formulas import move_operands, prune
from amptutor.kernels.fusion.spaces import as_loaded, common_loop, find_uses, substitute
from amptutor.kernels.kernel_list import needed_kernels
from amptutor.kernels.primitives import (
    Buffer,
    FusedAttention,
    Kernel,
    LaunchPlan,
    Map,
    Matmul,
    Operand,
    Reduce,
    Store,
    read,
    written,
)
from amptutor.kernels.strides import dense_strides

# For wider heads, computing the scores again would cost more than a trip through memory.
WIDEST_HEAD = 128
# Fewer scores than fill one tile would not repay the compilation of seven large kernels.
FEWEST_SCORES = 64 * 64


class _Unwritten(NamedTuple):
    """How to compute an array shaped like the scores: some products, and a map over those."""

    products: tuple[Matmul, ...]
    map: Map | None = None


def recompute_scores(launch_plan: LaunchPlan) -> LaunchPlan:
    scores = {k.target for k in launch_plan.kernels if isinstance(k, Matmul) and _is_scores(k)}
    while scores:
        kernels = needed_kernels(_rewrite(launch_plan, scores), launch_plan.results)
        # Scores that something else reads, such as a mask's gradient, are written after all.
        if not (kept := scores.intersection(b for kernel in kernels for b in written(kernel))):
            return launch_plan.with_kernels(kernels)
        scores -= kept
    return launch_plan


def _is_scores(kernel: Matmul) -> bool:
    _, rows, columns, depth, left, _, bias, target = kernel
    is_unrounded = target.dtype is not left.buffer.dtype and bias is None
    outweighs_operands = 2 * rows * columns > (rows + columns) * depth
    is_large = rows * columns >= FEWEST_SCORES and min(rows, columns) > 1
    return is_unrounded and outweighs_operands and is_large and depth <= WIDEST_HEAD


def _rewrite(launch_plan: LaunchPlan, scores: set[Buffer]) -> list[Kernel]:
    """Replaces the readers. What they no longer need is still there."""
    writers = find_uses(launch_plan.kernels).writers
    unwritten: dict[Buffer, _Unwritten] = {}
    kernels = []
    for kernel in launch_plan.kernels:
        if isinstance(kernel, Matmul) and kernel.left.buffer in unwritten:
            kernel = _into_matmul(kernel, unwritten[kernel.left.buffer]) or kernel
        elif isinstance(kernel, Matmul) and kernel.target in scores:
            unwritten[kernel.target] = _Unwritten((kernel,))
        elif isinstance(kernel, Reduce):
            kernel = _into_reduction(kernel, unwritten) or kernel
        elif isinstance(kernel, Map) and len(kernel.stores) == 1:
            target = kernel.stores[0].target
            is_dense = target[1:] == (dense_strides(kernel.shape), 0)
            if is_dense and len(writers[target.buffer]) == 1:
                found = _expanded(kernel, unwritten)
                if found and target.buffer.size == found.products[0].target.size:
                    unwritten[target.buffer] = found
        kernels.append(kernel)
    return kernels


def _expanded(kernel: Map, unwritten: dict[Buffer, _Unwritten]) -> _Unwritten | None:
    """The map in terms of the products alone, if it visits their elements in order."""
    products: dict[Matmul, None] = {}
    for buffer in dict.fromkeys(buffer for buffer in read(kernel) if buffer in unwritten):
        own, producer = unwritten[buffer]
        load = Operand(buffer, dense_strides(kernel.shape))
        steps = [s for s in kernel.formula if s.operand and s.operand.buffer is buffer]
        is_alike = kernel.shape[-1:] == (own[0].columns,) and math.prod(kernel.shape) == buffer.size
        if not is_alike or any((s.function, s.operand) != ("load", load) for s in steps):
            return None
        products |= dict.fromkeys(own)
        if producer is None:
            continue
        ((step, target),) = producer.stores
        if (loop := common_loop(kernel.shape, load, producer.shape, target)) is None:
            return None
        value = move_operands(as_loaded(producer.formula, step, buffer), loop.of_writer)
        formula, moved = substitute(
            move_operands(kernel.formula, loop.of_reader), {loop.of_reader(load): value}
        )
        formula, (result,) = prune(formula, [moved[kernel.stores[0].step]])
        kernel = Map(loop.shape, formula, (Store(result, loop.of_reader(kernel.stores[0].target)),))
    kinds = {(*product[:3], product.left.buffer.dtype) for product in products}
    return _Unwritten(tuple(products), kernel) if len(kinds) == 1 else None


def _into_reduction(kernel: Reduce, unwritten: dict[Buffer, _Unwritten]) -> FusedAttention | None:
    function, shape, kept, formula, target = kernel
    store = Store(len(formula) - 1, target._replace(strides=(*target.strides, 0)))
    if kept != len(shape) - 1 or not (found := _expanded(Map(shape, formula, (store,)), unwritten)):
        return None
    assert found.map is not None
    shape, formula, ((_, target),) = found.map
    if formula[-1].dtype is not found.products[0].target.dtype:
        return None
    target = target._replace(strides=target.strides[:-1])
    return FusedAttention(found.products, Reduce(function, shape, len(shape) - 1, formula, target))


def _into_matmul(kernel: Matmul, weights: _Unwritten) -> FusedAttention | None:
    batch, rows, columns, _, query, *_ = weights.products[0]
    strides = dense_strides((batch, rows, columns))
    left = ((kernel.batch, kernel.rows, kernel.depth), *kernel.left[1:])
    is_plain = left == ((batch, rows, columns), strides, 0)
    is_transposed = left == ((batch, columns, rows), (strides[0], 1, columns), 0)
    fits = kernel.columns <= WIDEST_HEAD and kernel.left.buffer.dtype is query.buffer.dtype
    if weights.map and fits and kernel.bias is None and (is_plain or is_transposed):
        is_private = kernel.right.buffer is not kernel.left.buffer
        return FusedAttention(weights.products, weights.map, kernel) if is_private else None
    return None
