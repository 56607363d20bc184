"""From ops to kernels: one op for eager mode and for type inference, or a whole program."""

import functools
import math
from typing import NamedTuple

from amptutor.formats.dtypes import DType, TensorType, float64
from amptutor.ir.adjoint import detached
from amptutor.ir.op import Call
from amptutor.ir.program import INPUT, Program
from amptutor.kernels.kernel_list import KernelList
from amptutor.kernels.lazy import Lazy
from amptutor.kernels.primitives import Buffer, Commit, LaunchPlan, Operand
from amptutor.kernels.strides import dense_strides


class LoweredCall(NamedTuple):
    type: TensorType
    launch_plan: LaunchPlan
    same_as: int | None  # the input that already holds the result's elements, as for a reshape


def lower_alone(call: Call) -> LoweredCall:
    # 1, 1.0 and True are equal keys, and so are 0.0 and -0.0. Their texts are not.
    return _lower_alone(call, repr(call.attributes))


@functools.lru_cache(maxsize=8192)
def _lower_alone(call: Call, attributes_text: str) -> LoweredCall:
    kernels = KernelList()
    kernels.subject = call.op.name
    buffers = [Buffer(kind.size, kind.dtype) for kind in call.types]
    inputs = [Lazy.load(kernels, k.shape, b) for k, b in zip(call.types, buffers, strict=True)]
    dtype = call.op.dtype(call)
    result = call.lower(inputs, dtype)
    whole = result.dense(dtype)
    same_as = buffers.index(whole) if whole in buffers and not kernels.checks else None
    launch_plan = _close(kernels, buffers, [], outputs=[(result, dtype)], updates=[], report=[])
    return LoweredCall(TensorType(result.shape, dtype), launch_plan, same_as)


def lower_inline(program: Program, given: dict[str, Lazy]) -> list[Lazy]:
    """The outputs of a small program, as a part of the op that it is the body of."""
    values = dict(given)
    for node in program.nodes:
        if node.definition is not None:
            inputs = [values[name] for name in node.inputs]
            result = node.call(program.by_name).lower(inputs, node.dtype)
            stored = result.stored(node.dtype)
            values[node.name] = detached(stored) if node.op == "detach" else stored
    return [values[name] for name in program.outputs]


def lower_program(program: Program) -> tuple[LaunchPlan, dict[str, Buffer]]:
    """The unfused launch plan, and the buffer in which each node's result lies.

    The plan's inputs and state are the program's, in the order of its nodes.
    """
    kernels = KernelList()
    values: dict[str, Lazy] = {}
    buffers: dict[str, Buffer] = {}
    for node in program.nodes:
        if node.definition is None:
            buffers[node.name] = Buffer(node.type.size, node.dtype)
            values[node.name] = Lazy.load(kernels, node.shape, buffers[node.name])
            continue
        kernels.subject = f"{node.name} at {node.source}" if node.source else node.name
        inputs = [values[name] for name in node.inputs]
        values[node.name] = node.call(program.by_name).lower(inputs, node.dtype).stored(node.dtype)
    is_input = {name: program.by_name[name].op == INPUT for name in buffers}
    launch_plan = _close(
        kernels,
        inputs=[buffer for name, buffer in buffers.items() if is_input[name]],
        state=[buffer for name, buffer in buffers.items() if not is_input[name]],
        outputs=[(values[name], program.by_name[name].dtype) for name in program.outputs],
        updates=[(buffers[name], values[new]) for name, new in program.updates.items()],
        report=[values[name] for name in program.report.values()],
    )
    return launch_plan, {name: v.operand.buffer for name, v in values.items() if v.operand}


def _close(
    kernels: KernelList,
    inputs: list[Buffer],
    state: list[Buffer],
    outputs: list[tuple[Lazy, DType]],
    updates: list[tuple[Buffer, Lazy]],
    report: list[Lazy],
) -> LaunchPlan:
    given = {*inputs, *state}

    def computed(value: Lazy, dtype: DType) -> Buffer:
        buffer = value.dense(dtype)
        if buffer in given:
            return kernels.map(value.shape, value.formula, dtype, dense_strides(value.shape)).buffer
        return buffer

    worst_values = [Lazy.load(kernels, (), buffer) for buffer in kernels.checks]
    faults = [value.differs(-math.inf) for value in worst_values]
    launch_plan = LaunchPlan(
        inputs=tuple(inputs),
        state=tuple(state),
        kernels=(),
        outputs=tuple(computed(value, dtype) for value, dtype in outputs),
        commits=tuple(Commit(buffer, computed(value, buffer.dtype)) for buffer, value in updates),
        checks=tuple(kernels.checks.values()),
        fault=functools.reduce(lambda a, b: (a | b).stored(), faults).dense() if faults else None,
        report=_write_report(kernels, worst_values + report),
    )
    return launch_plan.with_kernels(kernels.needed_for(launch_plan.results))


def _write_report(kernels: KernelList, values: list[Lazy]) -> Buffer | None:
    if not values:
        return None
    report = Buffer(sum(value.size for value in values), float64)
    offset = 0
    for value in values:
        target = Operand(report, dense_strides(value.shape), offset)
        kernels.write(value.shape, [value.to(float64).formula], [target])
        offset += value.size
    return report
