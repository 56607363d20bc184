"""Lets a contraction finish the job: add a residual, apply relu, and widen to float32."""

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
)


def fuse_epilogues(launch_plan: LaunchPlan, sealed: set[Buffer]) -> LaunchPlan:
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
        ):
            redirected = _redirect(contraction, target)
            kernels[host] = FusedEpilogue(redirected, product.dtype, next(iter(addend), None), relu)
            writers[target] = {host}
            del kernels[position]
    return launch_plan.with_kernels(kernels.values())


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
    is_whole = all(
        (o.strides, o.offset, o.buffer.size) == ((1,), 0, kernel.shape[0])
        for o in (*operands, target)
    )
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
