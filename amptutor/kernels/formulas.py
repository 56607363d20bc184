"""Small operations on the scalar formulas of maps and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amptutor.formats.dtypes import DType, boolean
from amptutor.kernels.primitives import (
    Formula,
    FusedAttention,
    FusedEpilogue,
    Instruction,
    Kernel,
    KernelGroup,
    Map,
    Operand,
    Primitive,
    Store,
)

# These only pass on an argument, so on values of a half format they need no rounding.
_SELECTING = {"where", "maximum", "minimum", "negative", "absolute"}
# The scalar function with which a reduction combines two values.
COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}


def identity(function: str, dtype: DType) -> Any:
    """What a reduction starts from, as a NumPy scalar."""
    lowest: float
    highest: float
    if dtype.is_floating_point:
        lowest, highest = -np.inf, np.inf
    elif dtype.is_integer:
        lowest, highest = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    else:
        lowest, highest = False, True
    return dtype.numpy.type({"sum": 0, "max": lowest, "min": highest}[function])


def move_operands(formula: Formula, move: Callable[[Operand], Operand]) -> Formula:
    return tuple(s._replace(operand=move(s.operand)) if s.operand else s for s in formula)


def prune(formula: Formula, wanted: Sequence[int] = (-1,)) -> tuple[Formula, list[int]]:
    """Only the steps that the wanted ones need, each once, and where the wanted ones now are."""
    wanted = [position % len(formula) for position in wanted]
    live = set(wanted)
    for position in reversed(range(len(formula))):
        if position in live:
            live.update(formula[position].arguments)
    positions: dict[Instruction, int] = {}
    moved: dict[int, int] = {}
    for position in sorted(live):
        step = formula[position]
        if step.arguments:
            step = step._replace(arguments=tuple([moved[i] for i in step.arguments]))
        moved[position] = positions.setdefault(step, len(positions))
    return tuple(positions), [moved[position] for position in wanted]


def is_exact(formula: Formula, position: int, dtype: DType) -> bool:
    """Whether a step can only yield values of the half format `dtype`."""
    if formula[position].arguments and formula[position].function not in (*_SELECTING, "take"):
        return formula[position].function == f"round_{dtype}"
    exact: list[bool] = []
    for step in formula[: position + 1]:
        if step.function == "constant":
            exact.append(not any(step.bits) or not np.isfinite(step.value))
        elif step.operand is not None:
            exact.append(step.operand.buffer.dtype is dtype)
        elif step.function in _SELECTING:
            exact.append(all(exact[i] for i in step.arguments[step.function == "where" :]))
        else:
            exact.append(step.function == f"round_{dtype}")
    return exact[position]


def epilogue_map(kernel: FusedEpilogue) -> Map:
    """The epilogue as a map of its own, in place on what the plain contraction has written."""
    target = Operand(kernel.contraction.target, (1,))
    compute = kernel.dtype.compute
    steps = [Instruction("load", compute, (), target)]

    def append(function: str, *others: Instruction) -> None:
        steps.extend(others)
        steps.append(
            Instruction(function, compute, tuple(range(len(steps) - 1 - len(others), len(steps))))
        )

    if kernel.dtype is not target.buffer.dtype:
        append(f"round_{kernel.dtype}")
    if kernel.addend is not None:
        append("add", Instruction("load", compute, (), Operand(kernel.addend, (1,))))
        if kernel.dtype.is_half:
            append(f"round_{kernel.dtype}")
    zero = Instruction("constant", compute, bits=bytes(compute.itemsize))
    if kernel.relu:
        append("maximum", zero)
    if kernel.gate is not None:
        value = len(steps) - 1
        steps.append(Instruction("load", compute, (), Operand(kernel.gate, (1,))))
        steps += [zero, Instruction("less_equal", boolean, (value + 1, value + 2))]
        steps.append(Instruction("where", compute, (value + 3, value + 2, value)))
    return Map((target.buffer.size,), tuple(steps), (Store(len(steps) - 1, target),))


def unfused(kernel: Kernel) -> list[Primitive]:
    """Plain primitives that do a kernel's work, one after another."""
    if isinstance(kernel, KernelGroup):
        return list(kernel.members)
    if isinstance(kernel, FusedAttention):
        return list(kernel.parts)
    return (
        [kernel.contraction, epilogue_map(kernel)]
        if isinstance(kernel, FusedEpilogue)
        else [kernel]
    )
