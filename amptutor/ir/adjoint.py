"""Differentiates a lowering: this is where gradients of gradients come from.

A gradient rule lowers to the same five kinds of kernel as any op. Walking those kernels backward
differentiates the rule, so no op needs a second-order rule of its own. What comes out is kernels
again, and can be differentiated once more.
"""

import math
import weakref
from collections.abc import Callable

from amptutor.formats.dtypes import Shape, int64
from amptutor.ir.slopes import NoDerivativeError, chain, step_value
from amptutor.kernels import contractions
from amptutor.kernels.kernel_list import KernelList
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.primitives import (
    COUNTING,
    Buffer,
    Convolution,
    Formula,
    Instruction,
    Kernel,
    Map,
    Matmul,
    Operand,
    Reduce,
    ScatterAdd,
    read,
    written,
)
from amptutor.kernels.strides import dense_strides

# Buffers that no gradient passes through.
_DETACHED: weakref.WeakSet[Buffer] = weakref.WeakSet()


def detached(x: Lazy) -> Lazy:
    """A copy that `adjoint` takes for a constant."""
    copy = _fresh_copy(x)
    _DETACHED.add(copy.buffer)
    return Lazy.load(x.kernels, x.shape, copy)


def _fresh_copy(x: Lazy) -> Operand:
    copy = Operand(Buffer(x.size, x.storage), dense_strides(x.shape))
    x.kernels.write(x.shape, [x.formula], [copy])
    return copy


def adjoint(function: Callable[[Lazy], Lazy], x: Lazy, grad: Lazy) -> Lazy:
    """The gradient of `x`, given the gradient `grad` of `function(x)`."""
    kernels, zeros = x.kernels, x.constant(0, shape=x.shape)
    if not x.size or not grad.size:
        return zeros
    # No earlier kernel reads this copy, so all that depend on it are emitted from here on.
    copy = _fresh_copy(x)
    start = len(kernels._kernels)
    result = function(Lazy.load(kernels, x.shape, copy)).dense()
    emitted = kernels._kernels[start:]

    walk = _Walk(kernels, {copy.buffer})
    for kernel in emitted:
        if not walk.varying.isdisjoint(read(kernel)):
            targets = (buffer for buffer in written(kernel) if buffer not in _DETACHED)
            walk.varying.update(buffer for buffer in targets if buffer.dtype.is_floating_point)
    walk.send(result, grad)
    for kernel in reversed(emitted):
        if not walk.gradients.keys().isdisjoint(written(kernel)):
            walk.undo(kernel)
    found = walk.gradients.get(copy.buffer)
    return zeros if found is None else found.reshape(x.shape)


class _Walk:
    """The gradient of a buffer is flat, and in the order of the buffer's elements."""

    def __init__(self, kernels: KernelList, varying: set[Buffer]) -> None:
        self.kernels = kernels
        self.varying = varying
        self.gradients: dict[Buffer, Lazy] = {}

    def send(self, buffer: Buffer, gradient: Lazy) -> None:
        if buffer in self.varying:
            flat = gradient.to(buffer.dtype.compute).reshape((buffer.size,))
            earlier = self.gradients.get(buffer)
            self.gradients[buffer] = flat if earlier is None else earlier + flat

    def gradient_at(self, operand: Operand, shape: Shape) -> Lazy:
        whole = self.gradients[operand.buffer].dense()
        return Lazy.load(self.kernels, shape, operand._replace(buffer=whole))

    def undo(self, kernel: Kernel) -> None:
        match kernel:
            case Map(shape, formula, stores):
                for step, target in stores:
                    if target.buffer in self.gradients:
                        self._formula(formula, step, self.gradient_at(target, shape), target)
            case Reduce():
                self._reduce(kernel)
            case Matmul():
                self._matmul(kernel)
            case Convolution():
                self._convolution(kernel)
            case ScatterAdd():
                self._scatter_add(kernel)
            case _:
                raise NoDerivativeError(type(kernel).__name__)

    def _formula(self, formula: Formula, result: int, gradient: Lazy, target: Operand) -> None:
        for position, step in enumerate(formula):
            # A map that reads its own target adds to it, which leaves that gradient as it is.
            if not step.operand or step.operand == target:
                continue
            buffer = step.operand.buffer
            part = chain(gradient, formula, result, position) if buffer in self.varying else None
            if part is not None and step.function == "take":
                places = step_value(self.kernels, part.shape, formula, step.arguments[0])
                self._send_to_places(buffer, places + step.operand.offset, part)
            elif part is not None:
                self._send_through(step.operand, part)

    def _send_to_places(self, buffer: Buffer, places: Lazy, gradient: Lazy) -> None:
        source, index = (value.reshape((gradient.size,)) for value in (gradient, places))
        self.send(buffer, contractions.scatter_add(source, index, 0, buffer.size))

    def _send_through(self, operand: Operand, gradient: Lazy) -> None:
        """Undoes a strided load: an element gets the sum over all places that read it."""
        buffer, strides, offset = operand
        if buffer not in self.varying:
            return
        if repeated := [axis for axis, stride in enumerate(strides) if not stride]:
            gradient = gradient.sum(repeated)
        strides = tuple(stride for stride in strides if stride)
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        gradient, strides = gradient.permute(*order), tuple(strides[axis] for axis in order)
        shape = gradient.shape
        spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        if any(span and strides[i] <= sum(spans[i + 1 :]) for i, span in enumerate(spans)):
            step = Instruction("index", int64, (), Operand(COUNTING, strides, offset))
            self._send_to_places(buffer, Lazy(self.kernels, shape, (step,)), gradient)
        elif math.prod(shape) == buffer.size:
            self.send(buffer, gradient)
        else:
            piece = (lambda whole: whole.restride(shape, lambda _: (strides, offset)), gradient)
            self.send(buffer, contractions.paste((buffer.size,), gradient.dtype, [piece], fill=0))

    def _reduce(self, kernel: Reduce) -> None:
        function, shape, kept, formula, target = kernel
        spread = target._replace(strides=target.strides + (0,) * (len(shape) - kept))
        gradient, last = self.gradient_at(spread, shape), len(formula) - 1
        if function != "sum":
            ties = Lazy(self.kernels, shape, formula).equals(Lazy.load(self.kernels, shape, spread))
            gradient = where(ties, gradient / ties.sum(range(kept, len(shape)), keep=True), 0)
        self._formula(formula, last, gradient, target)

    def _rounded_gradient(self, target: Buffer, shape: Shape) -> Lazy:
        """In the dtype of the contraction's result, so that half work stays on tensor cores."""
        return Lazy.load(self.kernels, shape, self.gradients[target].dense(target.dtype))

    def _matmul(self, kernel: Matmul) -> None:
        batch, rows, columns, depth = kernel[:4]
        gradient = self._rounded_gradient(kernel.target, (batch, rows, columns))
        left = Lazy.load(self.kernels, (batch, rows, depth), kernel.left)
        right = Lazy.load(self.kernels, (batch, depth, columns), kernel.right)
        for operand, factors in (
            (kernel.left, (gradient, right.swap())),
            (kernel.right, (left.swap(), gradient)),
        ):
            if operand.buffer in self.varying:
                self._send_through(operand, contractions.matmul(*factors, rounded=False))
        if kernel.bias is not None:
            self._send_through(kernel.bias, gradient.sum((0, 1)))

    def _convolution(self, kernel: Convolution) -> None:
        """Each of the three tensors follows from the other two, and so does its gradient."""
        sizes = kernel.geometry
        shapes = {
            "image": (sizes.batch, *sizes.in_size, sizes.in_channels),
            "weight": (sizes.out_channels, *sizes.kernel, sizes.in_channels // sizes.groups),
            "result": (sizes.batch, *sizes.out_size, sizes.out_channels),
        }
        values = {n: Lazy.load(self.kernels, s, getattr(kernel, n)) for n, s in shapes.items()}
        values[kernel.computes] = self._rounded_gradient(kernel.target, shapes[kernel.computes])
        for name in ("image", "weight", "result"):
            if name != kernel.computes and getattr(kernel, name) in self.varying:
                others = {n: v.permute(0, 3, 1, 2) for n, v in values.items() if n != name}
                gradient = contractions.convolution(name, sizes, **others)
                self.send(getattr(kernel, name), gradient.permute(0, 2, 3, 1))
        if kernel.bias is not None:
            self.send(kernel.bias, values["result"].sum((0, 1, 2)))

    def _scatter_add(self, kernel: ScatterAdd) -> None:
        index, inner = Lazy.load(self.kernels, kernel.shape, kernel.index), kernel.shape[2]
        places = (index.positions(0) * kernel.length + index) * inner + index.positions(2)
        self._send_through(kernel.source, self.gradients[kernel.target].take(places))
