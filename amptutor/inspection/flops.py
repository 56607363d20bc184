"""Counts a forward pass's arithmetic, to say how much of it runs in half."""

import math

from amptutor.ir.lowering import lower_alone
from amptutor.ir.program import Program
from amptutor.kernels.primitives import Convolution, Kernel, Map, Matmul, Reduce


def _kernel_flops(kernel: Kernel) -> int:
    match kernel:
        case Matmul():
            return 2 * kernel.batch * kernel.rows * kernel.columns * kernel.depth
        case Convolution(geometry=sizes):
            taps = math.prod(sizes.kernel) * sizes.in_channels // sizes.groups
            return 2 * sizes.batch * math.prod(sizes.out_size) * sizes.out_channels * taps
        # A kernel that only copies computes nothing.
        case Reduce() | Map() if isinstance(kernel, Reduce) or len(kernel.formula) > 1:
            return math.prod(kernel.shape)
    return 0


def half_share(program: Program) -> float:
    """Of the user's ops: two operations for each multiply-add, and one for any other element."""
    total = in_half = 0
    for node in program.nodes:
        if node.is_user_op and node.op != "cast":
            kernels = lower_alone(node.call(program.by_name)).launch_plan.kernels
            count = sum(map(_kernel_flops, kernels))
            total += count
            in_half += count * node.dtype.is_half
    return in_half / total if total else 0.0
