"""Writes new weights and optimizer state over the old, instead of beside them and then again."""

import math
from dataclasses import replace

from amptutor.formats.dtypes import boolean
from amptutor.kernels.fusion.spaces import find_uses
from amptutor.kernels.kernel_list import simplified_map
from amptutor.kernels.primitives import (
    Buffer,
    Instruction,
    LaunchPlan,
    Map,
    Operand,
    Store,
    written,
)


def commit_in_place(launch_plan: LaunchPlan, sealed: set[Buffer]) -> LaunchPlan:
    readers, writers = find_uses(launch_plan.kernels)
    results = launch_plan.results
    state_for = {source: state for state, source in launch_plan.commits}
    shared = {*launch_plan.outputs, *sealed}
    if len(state_for) < len(launch_plan.commits):
        shared.update(source for source in state_for if results.count(source) > 1)

    # Maps whose results no kernel reads move to the end, after every check and every other reader.
    last = [
        kernel
        for kernel in launch_plan.kernels
        if isinstance(kernel, Map)
        and kernel.shape
        and all(buffer in state_for and buffer not in readers for buffer in written(kernel))
        and all(len(writers[buffer]) == 1 for buffer in written(kernel))
    ]
    moved = set(map(id, last))
    kernels = [kernel for kernel in launch_plan.kernels if id(kernel) not in moved] + last
    readers = find_uses(kernels).readers
    done = set()
    for position, kernel in enumerate(last, start=len(kernels) - len(last)):
        formula, stores = list(kernel.formula), []
        for step, target in kernel.stores:
            home = target._replace(buffer=state_for[target.buffer])
            loads = {
                s.operand for s in kernel.formula if s.operand and s.operand.buffer is home.buffer
            }
            is_safe = loads <= {home} and max(readers.get(home.buffer, {0})) <= position
            if (
                is_safe
                and target.buffer not in shared
                and math.prod(kernel.shape) == home.buffer.size
            ):
                done.add(target.buffer)
                step, target = _unless_fault(formula, step, home, launch_plan.fault), home
            stores.append(Store(step, target))
        kernels[position] = simplified_map(kernel.shape, tuple(formula), stores)
    commits = tuple(commit for commit in launch_plan.commits if commit.source not in done)
    return replace(launch_plan, kernels=tuple(kernels), commits=commits)


def _unless_fault(formula: list[Instruction], new: int, home: Operand, fault: Buffer | None) -> int:
    """Appends the steps that keep the old value if a check has failed."""
    if fault is None:
        return new
    dtype = formula[new].dtype
    formula.append(Instruction("load", boolean, (), Operand(fault, (0,) * len(home.strides))))
    formula.append(Instruction("load", dtype, (), home))
    formula.append(Instruction("where", dtype, (len(formula) - 2, len(formula) - 1, new)))
    return len(formula) - 1
