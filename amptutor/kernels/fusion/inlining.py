"""Drops a map, and lets the maps and reductions that read its result compute it themselves."""

import math

from amptutor.formats.dtypes import HALVES
from amptutor.kernels.formulas import move_operands, prune
from amptutor.kernels.fusion.spaces import (
    LONGEST_FORMULA,
    as_loaded,
    common_loop,
    find_uses,
    substitute,
)
from amptutor.kernels.kernel_list import simplified_map
from amptutor.kernels.primitives import (
    Buffer,
    Formula,
    Instruction,
    Kernel,
    LaunchPlan,
    Map,
    Operand,
    Reduce,
    Store,
    read,
)

# Cheaper than a trip through memory, so several readers may each do them again.
_CHEAP = {"load", "constant", "convert", "add", "subtract", "multiply", "negative", "where"}
_CHEAP |= {"maximum", "less", "less_equal", "equal", *(f"round_{half}" for half in HALVES)}
_NEARBY = 24  # kernels


def inline_maps(launch_plan: LaunchPlan, sealed: set[Buffer]) -> LaunchPlan:
    kernels: dict[int, Kernel] = dict(enumerate(launch_plan.kernels))
    readers, writers = find_uses(launch_plan.kernels)
    needed = {*launch_plan.results, *sealed}
    for position in range(len(launch_plan.kernels)):
        producer = kernels[position]
        if not isinstance(producer, Map) or len(producer.stores) > 1:
            continue
        buffer = producer.stores[0].target.buffer
        is_whole = math.prod(producer.shape) == buffer.size and len(writers[buffer]) == 1
        users = readers.get(buffer, set())
        if buffer in needed or not is_whole:
            continue
        if not _pays(producer, {user - position: kernels[user] for user in users}):
            continue
        rewritten = {user: new for user in users if (new := _inline(producer, kernels[user]))}
        if len(rewritten) == len(users):
            kernels.update(rewritten)
            del kernels[position]
            for source in set(read(producer)):
                readers[source].discard(position)
                readers[source] |= users
    return launch_plan.with_kernels(kernels.values())


def _full_loads(kernel: Map) -> list[Operand]:
    operands = (step.operand for step in kernel.formula if step.function == "load")
    return [operand for operand in operands if operand and all(operand.strides)]


def _is_cheap(step: Instruction, formula: Formula) -> bool:
    if step.function != "divide":
        return step.function in _CHEAP
    # By one number, as in unscaling. Stored, every gradient would take a float32 copy.
    divisor = formula[step.arguments[1]]
    return not divisor.arguments and not (divisor.operand and any(divisor.operand.strides))


def _pays(producer: Map, users: dict[int, Kernel]) -> bool:
    """Whether recomputing moves no more bytes, and keeps no more alive, than storing would.

    `users` are by their distance from the producer.
    """
    if len(users) == 1:
        return True
    formula = producer.formula
    if not producer.shape or len(formula) > 8 or not all(_is_cheap(s, formula) for s in formula):
        return False
    loaded = sum(operand.buffer.dtype.itemsize for operand in _full_loads(producer))
    stored = producer.stores[0].target.buffer.dtype.itemsize
    if loaded <= stored:
        return True
    # Maps alone do better to share one loop with the producer; see merging.py.
    if max(users) > _NEARBY or all(isinstance(user, Map) for user in users.values()):
        return False
    return loaded * len(users) <= loaded + stored * (len(users) + 1)


def _inline(producer: Map, user: Kernel) -> Map | Reduce | None:
    ((result, target),) = producer.stores
    if not isinstance(user, Map | Reduce):
        return None
    value = as_loaded(producer.formula, result, target.buffer)
    loads = {s for s in user.formula if s.operand and s.operand.buffer is target.buffer}
    if len(loads) > 1 or len(value) + len(user.formula) > LONGEST_FORMULA:
        return None
    (load,) = loads
    is_repeated = math.prod(user.shape) > target.buffer.size
    if load.function != "load" or load.operand is None or (is_repeated and len(value) > 1):
        return None
    if isinstance(user, Map) and (user.shape, load.operand) == (producer.shape, target):
        # The links of a chain already loop alike.
        formula, moved = substitute(user.formula, {target: value})
        return Map(user.shape, formula, tuple(Store(moved[s.step], s.target) for s in user.stores))
    loop = common_loop(user.shape, load.operand, producer.shape, target)
    if loop is None:
        return None
    value = move_operands(value, loop.of_writer)
    formula, moved = substitute(
        move_operands(user.formula, loop.of_reader), {loop.of_reader(load.operand): value}
    )
    if isinstance(user, Map):
        stores = [Store(moved[step], loop.of_reader(target)) for step, target in user.stores]
        return simplified_map(loop.shape, formula, stores)
    # Back ends choose the order of a sum by its loop and its layout. Both must stay as they were.
    layouts = {loop.of_writer(operand).strides for operand in _full_loads(producer)}
    if loop.shape != user.shape or layouts != {load.operand.strides}:
        return None
    return user._replace(formula=prune(formula[: moved[-1] + 1])[0])
