"""Joins a map to an earlier one, as one loop with several results.

That serves a value that has several readers, such as the velocity in an update, and it gathers
the scalar arithmetic of the scaler, the launch plan and the counters into a few kernels.
"""

import math

from amptutor.kernels.formulas import move_operands
from amptutor.kernels.fusion.spaces import (
    LONGEST_FORMULA,
    as_loaded,
    common_loop,
    substitute,
)
from amptutor.kernels.kernel_list import simplified_map
from amptutor.kernels.primitives import Buffer, Kernel, LaunchPlan, Map, Store, read, written


def merge_maps(launch_plan: LaunchPlan, sealed: set[Buffer]) -> LaunchPlan:
    kernels: list[Kernel] = []
    last_writer: dict[Buffer, int] = {}
    latest_scalar = -1
    for kernel in launch_plan.kernels:
        position = len(kernels)
        merged = None
        if isinstance(kernel, Map) and sealed.isdisjoint(written(kernel)):
            # It can move up as far as the last kernel that it has to wait for, and into that one.
            host = max(last_writer.get(b, -1) for b in (*read(kernel), *written(kernel)))
            host = host if kernel.shape else max(host, latest_scalar)
            earlier = kernels[host] if host >= 0 else None
            if isinstance(earlier, Map) and sealed.isdisjoint(written(earlier)):
                merged = _merge(earlier, kernel)
        if merged is not None:
            position, kernels[host] = host, merged
        else:
            kernels.append(kernel)
            if isinstance(kernel, Map) and not kernel.shape:
                latest_scalar = position
        last_writer.update(dict.fromkeys(written(kernel), position))

    needed, live = set(launch_plan.results), []
    for kernel in reversed(kernels):
        if not needed.isdisjoint(written(kernel)):
            live.append(_without_dead_stores(kernel, needed))
            needed.update(read(live[-1]))
    return launch_plan.with_kernels(reversed(live))


def _merge(first: Map, second: Map) -> Map | None:
    size = math.prod(first.shape)
    if size != math.prod(second.shape) or len(first.formula + second.formula) > LONGEST_FORMULA:
        return None
    targets = {store.target.buffer: store.target for store in first.stores}
    steps = [s for s in second.formula if s.operand and s.operand.buffer in targets]
    if any(
        buffer.size != size for step in steps if step.operand and (buffer := step.operand.buffer)
    ):
        return None  # It reads an array that is put together from pieces.
    if second.shape:
        if not steps or steps[0].operand is None or not targets.keys().isdisjoint(written(second)):
            return None
        load = steps[0].operand
        loop = common_loop(second.shape, load, first.shape, targets[load.buffer])
        # Every element of the first must still be computed, so the second must visit each once.
        if loop is None or not _visits_each_once(second.shape, load.strides):
            return None
        first, second = (
            Map(
                loop.shape,
                move_operands(kernel.formula, move),
                tuple(Store(step, move(target)) for step, target in kernel.stores),
            )
            for kernel, move in ((first, loop.of_writer), (second, loop.of_reader))
        )
    values = {
        target: as_loaded(first.formula, step, target.buffer) for step, target in first.stores
    }
    for step in second.formula:
        reads_first = step.operand and step.operand.buffer in targets
        if reads_first and (step.function != "load" or step.operand not in values):
            return None
    if any(store.target in values for store in second.stores):
        return None
    shifted = tuple(
        step._replace(arguments=tuple(i + len(first.formula) for i in step.arguments))
        for step in second.formula
    )
    if not targets.keys().isdisjoint(read(first)):
        return None  # The first adds to what is there, so its loads are not of its results.
    formula, moved = substitute(first.formula + shifted, values)
    stores = [Store(moved[len(first.formula) + step], target) for step, target in second.stores]
    stores += [Store(moved[step], target) for step, target in first.stores]
    return simplified_map(second.shape, formula, stores)


def _visits_each_once(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if stride != expected:
            return False
        expected *= length
    return True


def _without_dead_stores(kernel: Kernel, needed: set[Buffer]) -> Kernel:
    if not isinstance(kernel, Map) or needed.issuperset(written(kernel)):
        return kernel
    stores = [store for store in kernel.stores if store.target.buffer in needed]
    return simplified_map(kernel.shape, kernel.formula, stores)
