"""What back ends implement: five kinds of kernel, an all-reduce, and a fixed list to launch.

Learners see about a hundred ops. Each lowers to these few, so a new op needs no new kernel code.
Kernels read and write flat buffers through strides. They compute in float32 (or float64, or
integers): loading a half value widens it, and storing to a half buffer rounds once.
No kernel has a length of 0.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from amptutor.formats.dtypes import DType, Shape, int64
from amptutor.kernels.strides import Strides

Part = TypeVar("Part")


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat run of `size` elements. The back end decides where it lives."""

    size: int
    dtype: DType


# The imaginary buffer that "index" steps read: its element i is i.
COUNTING = Buffer(0, int64)


class Operand(NamedTuple):
    """Coordinates c stand for element `offset + sum(c * strides)`. No stride is negative."""

    buffer: Buffer
    strides: Strides
    offset: int = 0


class Instruction(NamedTuple):
    """One line of a scalar formula. `arguments` are positions of earlier steps.

    `function` is a key of `scalars.FUNCTIONS`, or one of:

    - "load": the element of `operand` at the current coordinates
    - "index": that element's position, as int64
    - "take": element `operand.offset + argument` of the buffer; the position is in range
    - "constant": `value`
    - "convert": the argument as `dtype`, as a C cast would give it
    """

    function: str
    dtype: DType
    arguments: tuple[int, ...] = ()
    operand: Operand | None = None
    bits: bytes = b""  # of a constant. Numbers would make 0.0 equal -0.0, and NaN differ from NaN.

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype.numpy)[0]


Formula = tuple[Instruction, ...]


class Store(NamedTuple):
    """Writes a step, whose dtype is `target.buffer.dtype.compute`."""

    step: int
    target: Operand


class Map(NamedTuple):
    """Evaluates a formula at every coordinate of `shape`, and stores some of its steps.

    It may load from a buffer that it stores to, but only through the very same operand.
    """

    shape: Shape
    formula: Formula
    stores: tuple[Store, ...]


class Reduce(NamedTuple):
    """Combines a formula's last step over all axes of `shape` but the first `kept`.

    `target` has strides for the kept axes only. "max" and "min" return NaN if they meet one;
    on booleans they are "any" and "all". Booleans are never summed.
    """

    function: Literal["sum", "max", "min"]
    shape: Shape
    kept: int
    formula: Formula
    target: Operand


class Matmul(NamedTuple):
    """target[b, r, c] = sum over d of left[b, r, d] * right[b, d, c], plus bias[c].

    `left`, `right` and `bias` share a floating dtype; the dense `target` has that or its compute
    dtype. Each matrix is dense along one of its axes, unless an axis has length 1 (stride 0).
    """

    batch: int
    rows: int
    columns: int
    depth: int
    left: Operand
    right: Operand
    bias: Operand | None
    target: Buffer


class ConvolutionGeometry(NamedTuple):
    """The sizes of a 2-D convolution. Pairs are (height, width)."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    in_size: tuple[int, int]
    out_size: tuple[int, int]
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]


class Convolution(NamedTuple):
    """Computes one of a convolution's three tensors from the other two.

    All are dense, channels last and of one floating dtype:

        image    (batch, *in_size, in_channels)
        weight   (out_channels, *kernel, in_channels / groups)
        result   (batch, *out_size, out_channels)

    With `computes="image"` or `"weight"`, that buffer receives its gradient and `result` holds
    the result's gradient. A bias (out_channels) comes only with `computes="result"`.
    """

    computes: Literal["result", "image", "weight"]
    geometry: ConvolutionGeometry
    image: Buffer
    weight: Buffer
    result: Buffer
    bias: Buffer | None = None

    @property
    def target(self) -> Buffer:
        return {"result": self.result, "image": self.image, "weight": self.weight}[self.computes]


class ScatterAdd(NamedTuple):
    """Zeroes `target`, then target[o, index[o, n, i], i] += source[o, n, i], in order of n.

    `shape` is (outer, count, inner). `target` is dense, (outer, length, inner), and has the
    source's compute dtype. Indices are int64 and in range.
    """

    shape: Shape
    length: int
    index: Operand  # type: ignore[assignment]  # It hides tuple.index.
    source: Operand
    target: Buffer


class AllReduce(NamedTuple):
    """target = the sum of every rank's `source`, with the same bits on all. Neither is half."""

    source: Buffer
    target: Buffer


class FusedEpilogue(NamedTuple):
    """A contraction that does more with each sum before it stores it. Fusion makes these.

    The sum, with its bias, is rounded to `dtype`. Then `addend`, a buffer laid out like the target,
    is added and the result rounded again. Then comes relu. The target may be wider than `dtype`.
    A `gate`, also laid out like the target, is relu's gradient: it zeroes where it is at most 0.
    """

    contraction: Matmul | Convolution
    dtype: DType
    addend: Buffer | None
    relu: bool
    gate: Buffer | None = None


class FusedAttention(NamedTuple):
    """`products`, then `loop`, then `matmul` if the loop is a map. Only the last writes to memory.

    The products have half operands, float32 targets and one shape. The loop visits their elements
    in order, with the columns as its last axis. It reduces that axis, or makes the matmul's left
    operand, plain or transposed. Fusion makes these.
    """

    products: tuple[Matmul, ...]
    loop: Map | Reduce
    matmul: Matmul | None = None

    @property
    def parts(self) -> list[Matmul | Map | Reduce]:
        return [*self.products, self.loop, *filter(None, [self.matmul])]


class KernelGroup(NamedTuple):
    """Kernels that may run in any order, or all at once. Fusion makes these."""

    members: tuple[Map | Reduce, ...]


Primitive = Map | Reduce | Matmul | Convolution | ScatterAdd | AllReduce
Kernel = Primitive | FusedEpilogue | FusedAttention | KernelGroup


def written(kernel: Kernel) -> list[Buffer]:
    if isinstance(kernel, KernelGroup):
        return [buffer for member in kernel.members for buffer in written(member)]
    if isinstance(kernel, FusedEpilogue):
        return [kernel.contraction.target]
    if isinstance(kernel, FusedAttention):
        return written(kernel.parts[-1])
    if isinstance(kernel, Map):
        return [store.target.buffer for store in kernel.stores]
    return [kernel.target.buffer if isinstance(kernel, Reduce) else kernel.target]


def read(kernel: Kernel) -> Iterator[Buffer]:
    match kernel:
        case KernelGroup():
            return (buffer for member in kernel.members for buffer in read(member))
        case FusedEpilogue():
            return filter(None, (*read(kernel.contraction), kernel.addend, kernel.gate))
        case FusedAttention():
            inner = {buffer for part in kernel.parts for buffer in written(part)}
            return (buffer for part in kernel.parts for buffer in read(part) if buffer not in inner)
        case Map() | Reduce():
            operands = [step.operand for step in kernel.formula if step.function != "index"]
        case Matmul():
            operands = [kernel.left, kernel.right, kernel.bias]
        case ScatterAdd():
            operands = [kernel.index, kernel.source]
        case AllReduce():
            return iter([kernel.source])
        case Convolution():
            buffers = (kernel.image, kernel.weight, kernel.result, kernel.bias)
            return (buffer for buffer in buffers if buffer and buffer is not kernel.target)
    return (operand.buffer for operand in operands if operand is not None)


class Commit(NamedTuple):
    """After the last kernel, `state` takes the contents of `source`, a buffer just like it."""

    state: Buffer
    source: Buffer


class MemoryPlan(NamedTuple):
    offsets: dict[Buffer, int]  # in bytes, for every buffer but the inputs and the state
    size: int


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    """A whole computation as a fixed list of launches, with no question for the host.

    Kernels never write to `inputs`, and to `state` only for a back end that `updates_in_place`.
    Outputs, sources of commits and `report` are whole buffers that kernels write; one buffer may
    serve as several of them.

    `report` is a small float64 vector for the host. It opens with one number for each of
    `checks`: -inf if the check passed, else the offending value, which completes its message.
    `fault` is a boolean that is true if any check failed. Nothing is committed then.
    """

    inputs: tuple[Buffer, ...]
    state: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...]
    outputs: tuple[Buffer, ...]
    commits: tuple[Commit, ...] = ()
    checks: tuple[str, ...] = ()
    fault: Buffer | None = None
    report: Buffer | None = None
    memory: MemoryPlan | None = None  # The compiler's last stage sets it.

    @property
    def results(self) -> list[Buffer]:
        """The buffers that are still needed after the last kernel."""
        extras = [buffer for buffer in (self.fault, self.report) if buffer is not None]
        return [*self.outputs, *(commit.source for commit in self.commits), *extras]

    @property
    def all_reduce(self) -> AllReduce | None:
        """A launch plan has at most one."""
        return next((kernel for kernel in self.kernels if isinstance(kernel, AllReduce)), None)

    def stretches(self, plans: Sequence[Sequence[Part]]) -> list[list[Part]]:
        """Joins the kernels' plans, and any more, into one list, or two around the all-reduce."""
        stretches: list[list[Part]] = [[]]
        for kernel, plan in itertools.zip_longest(self.kernels, plans):
            if isinstance(kernel, AllReduce):
                stretches.append([])
            stretches[-1] += plan
        return stretches

    def with_kernels(self, kernels: Iterable[Kernel]) -> LaunchPlan:
        return replace(self, kernels=tuple(kernels))


def raise_failed_check(checks: tuple[str, ...], report: Any) -> None:
    for message, value in zip(checks, report[: len(checks)].tolist(), strict=True):
        if value != -np.inf:
            raise ValueError(message.replace("{value}", f"{value:.15g}", 1))
