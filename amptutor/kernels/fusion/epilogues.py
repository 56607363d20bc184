"""Lets a contraction finish the job: add a residual, apply relu, and widen to float32.

In the backward pass it may apply relu's gradient instead.
"""

from amptutor.kernels.fusion.spaces import find_uses
from amptutor.kernels.primitives import (
    Buffer,
    Convolution,
    FusedEpilogue,
    Instruction,
    Kernel,
    LaunchPlan,
    Map,
    Matmul,
    Operand,
)


def fuse_epilogues(
    launch_plan: LaunchPlan, sealed: set[Buffer], only: set[Buffer] | None = None
) -> LaunchPlan:
    """With `only`, it fuses just the maps that write one of those."""
    kernels: dict[int, Kernel] = dict(enumerate(launch_plan.kernels))
    readers, writers = find_uses(launch_plan.kernels)
    needed = {*launch_plan.results, *sealed}
    for position, kernel in enumerate(launch_plan.kernels):
        if not isinstance(kernel, Map) or (found := _match(kernel)) is None:
            continue
        terms, relu = found
        target = kernel.stores[0].target.buffer
        # Of two terms, the one that is computed later takes in the other.
        *addend, product = sorted(terms, key=lambda term: max(writers.get(term, {-1})))
        contraction = kernels.get(host := max(writers.get(product, {-1})))
        is_private = product not in needed and readers[product] == {position}
        if (
            is_private
            and isinstance(contraction, Matmul | Convolution)
            and len(writers[target]) == 1
            and (only is None or target in only)
        ):
            redirected = _redirect(contraction, target)
            kernels[host] = FusedEpilogue(redirected, product.dtype, next(iter(addend), None), relu)
            writers[target] = {host}
            del kernels[position]
    return launch_plan.with_kernels(kernels.values())


def fuse_relu_gradients(launch_plan: LaunchPlan, sealed: set[Buffer]) -> LaunchPlan:
    """It comes before inlining, which would leave a copy of the gradient's rule in each reader."""
    gated = {found[0] for kernel in launch_plan.kernels if (found := _match_gate(kernel))}
    # Where a residual branches off, the incoming gradient is a sum, which has to be fused first.
    launch_plan = fuse_epilogues(launch_plan, sealed, only=gated)
    kernels: dict[int, Kernel] = dict(enumerate(launch_plan.kernels))
    readers, writers = find_uses(launch_plan.kernels)
    needed = {*launch_plan.results, *sealed}
    for position, kernel in enumerate(launch_plan.kernels):
        if (found := _match_gate(kernel)) is None:
            continue
        gradient, gate, target = found
        producer = kernels.get(host := max(writers.get(gradient, {-1})))
        if isinstance(producer, Matmul | Convolution):
            producer = FusedEpilogue(producer, gradient.dtype, None, relu=False)
        is_private = gradient not in needed and readers[gradient] == {position}
        is_ready = max(writers.get(gate, {-1})) < host and len(writers[target]) == 1
        if not (is_private and is_ready and isinstance(producer, FusedEpilogue)):
            continue
        if producer.dtype is gradient.dtype and producer.gate is None:
            redirected = _redirect(producer.contraction, target)
            kernels[host] = producer._replace(contraction=redirected, gate=gate)
            writers[target] = {host}
            del kernels[position]
    return launch_plan.with_kernels(kernels.values())


def _match_gate(kernel: Kernel) -> tuple[Buffer, Buffer, Buffer] | None:
    """The three buffers, if this is just `target = where(gate <= 0, 0, gradient)`."""
    if not isinstance(kernel, Map) or len(kernel.shape) != 1 or len(kernel.stores) != 1:
        return None
    formula, ((result, target),) = kernel.formula, kernel.stores
    if formula[result].function != "where":
        return None
    condition, zero, gradient = (formula[i] for i in formula[result].arguments)
    if condition.function != "less_equal":
        return None
    gate, limit = (formula[i] for i in condition.arguments)
    loads = [step.operand for step in (gradient, gate) if step.function == "load" and step.operand]
    is_alike = all(_is_whole(o, kernel) and o.buffer.dtype is target.buffer.dtype for o in loads)
    if len(loads) == 2 and is_alike and _is_whole(target, kernel) and _is_zero(zero):
        return (loads[0].buffer, loads[1].buffer, target.buffer) if _is_zero(limit) else None
    return None


def _is_whole(operand: Operand, kernel: Map) -> bool:
    return (operand.strides, operand.offset, operand.buffer.size) == ((1,), 0, kernel.shape[0])


def _redirect(kernel: Matmul | Convolution, target: Buffer) -> Matmul | Convolution:
    if isinstance(kernel, Matmul):
        return kernel._replace(target=target)
    buffers = {"image": kernel.image, "weight": kernel.weight, "result": kernel.result}
    buffers[kernel.computes] = target
    return Convolution(kernel.computes, kernel.geometry, **buffers, bias=kernel.bias)


def _match(kernel: Map) -> tuple[list[Buffer], bool] | None:
    """The terms, and whether there is a relu, if the map is just `relu(a + b)` or a part of it."""
    if len(kernel.shape) != 1 or len(kernel.stores) != 1:
        return None
    formula, ((result, target),) = kernel.formula, kernel.stores
    step = formula[result]
    relu = step.function == "maximum" and _is_zero(formula[step.arguments[1]])
    step = formula[step.arguments[0]] if relu else step
    rounding = f"round_{target.buffer.dtype}"
    if step.function.startswith("round_"):
        rounding, step = step.function, formula[step.arguments[0]]
    loads = [formula[i] for i in step.arguments] if step.function == "add" else [step]
    operands = [load.operand for load in loads if load.function == "load" and load.operand]
    terms = list(dict.fromkeys(operand.buffer for operand in operands))
    is_whole = all(_is_whole(operand, kernel) for operand in (*operands, target))
    if len(terms) != len(loads) or not is_whole or terms[0].dtype is not terms[-1].dtype:
        return None
    dtype = terms[0].dtype
    only_widens = len(terms) == 1 and rounding == f"round_{dtype.compute}"
    if target.buffer.dtype in (dtype, dtype.compute) and (
        rounding == f"round_{dtype}" or only_widens
    ):
        return terms, relu
    return None


def _is_zero(step: Instruction) -> bool:
    return step.function == "constant" and not any(step.bits)
