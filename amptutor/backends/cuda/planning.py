"""From a launch plan to its launches. Nothing here needs CuPy or a GPU."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from amptutor.backends.base import Target
from amptutor.backends.cuda.attention import plan_attention
from amptutor.backends.cuda.batches import plan_batch
from amptutor.backends.cuda.convolutions import plan_convolution
from amptutor.backends.cuda.launches import (
    THREADS,
    Address,
    KernelInterface,
    Launch,
    module_source,
)
from amptutor.backends.cuda.maps import plan_map
from amptutor.backends.cuda.products import UsesTensorCores, has_tensor_cores, plan_matmul
from amptutor.backends.cuda.reductions import plan_reduce, plan_together, sharing_groups
from amptutor.backends.cuda.scatter import plan_scatter_add
from amptutor.formats.dtypes import HostArray, int64
from amptutor.kernels.formulas import unfused
from amptutor.kernels.primitives import (
    AllReduce,
    Buffer,
    Convolution,
    FusedAttention,
    FusedEpilogue,
    Kernel,
    KernelGroup,
    LaunchPlan,
    Map,
    Matmul,
    Reduce,
    ScatterAdd,
)
from amptutor.kernels.strides import ceil_divide

TARGET = Target(
    updates_in_place=True,  # A launched graph runs to its end.
    stores_halves=True,
    fuses_relu_gradients=True,
    recomputes_scores=True,
)
_PIECE_BYTES = 1 << 15


def size_in_bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def plan_kernel(kernel: Kernel, uses_tensor_cores: UsesTensorCores) -> list[Launch]:
    """A buffer of these launches that the kernel does not name is needed only among them."""
    match kernel:
        case FusedEpilogue(Matmul() as matmul, dtype) if dtype is matmul.left.buffer.dtype:
            return plan_matmul(matmul, uses_tensor_cores, kernel)
        case FusedEpilogue(Convolution() as convolution):
            return plan_convolution(convolution, uses_tensor_cores, kernel)
        case KernelGroup(members):
            maps = [plan_map(member) for member in members if isinstance(member, Map)]
            groups = sharing_groups([member for member in members if isinstance(member, Reduce)])
            return plan_batch([*maps, *map(plan_together, groups)])
        case FusedAttention():
            return plan_attention(kernel, uses_tensor_cores)
        case FusedEpilogue():
            parts = unfused(kernel)
            return [launch for part in parts for launch in plan_kernel(part, uses_tensor_cores)]
        case Map():
            return plan_map(kernel)
        case Reduce():
            return plan_reduce(kernel)
        case Matmul():
            return plan_matmul(kernel, uses_tensor_cores, None)
        case Convolution():
            return plan_convolution(kernel, uses_tensor_cores, None)
        case ScatterAdd():
            return plan_scatter_add(kernel)
        case AllReduce():
            return []  # NCCL's work


def plan_commit(launch_plan: LaunchPlan) -> tuple[list[Launch], Buffer]:
    """The launch that makes all commits, if there are any, and the buffer for `commit_table`."""
    pieces = sum(
        ceil_divide(size_in_bytes(state), _PIECE_BYTES) for state, _ in launch_plan.commits
    )
    table = Buffer(3 * pieces, int64)
    if not pieces:
        return [], table
    signature = KernelInterface()
    signature.add("const long long*", "pieces", Address(table))
    signature.add("const bool*", "fault", launch_plan.fault and Address(launch_plan.fault))
    body = ["commit(pieces, fault);"]
    launch = signature.launch("commit", body, grid=(pieces, 1), block=THREADS, files=("commit",))
    return [launch], table


def commit_table(launch_plan: LaunchPlan, addresses: Mapping[Buffer, int]) -> HostArray:
    rows = [
        (addresses[state] + start, addresses[source] + start, min(_PIECE_BYTES, size - start))
        for state, source in launch_plan.commits
        for size in [size_in_bytes(state)]
        for start in range(0, size, _PIECE_BYTES)
    ]
    return np.array(rows, np.int64)


class LaunchSummary(NamedTuple):
    name: str
    grid: tuple[int, int]
    block: int
    source: str  # of this kernel's entry point alone


class LaunchDescription(NamedTuple):
    source: str  # compiles as it is: the .cu files, then each kernel once
    launches: tuple[LaunchSummary, ...]


def describe_launches(
    schedule: LaunchPlan, capability: tuple[int, int] = (8, 0)
) -> LaunchDescription:
    """The CUDA source and the launches of a launch plan on a GPU of this compute capability."""
    uses_tensor_cores = functools.partial(has_tensor_cores, capability)
    launches = [
        launch for kernel in schedule.kernels for launch in plan_kernel(kernel, uses_tensor_cores)
    ]
    launches += plan_commit(schedule)[0]
    return LaunchDescription(
        module_source(launch.function for launch in launches),
        tuple(
            LaunchSummary(function.name, grid, block, function.text)
            for function, grid, block, *_ in launches
        ),
    )
