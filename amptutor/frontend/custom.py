"""`custom_op`: the user's own op, which is colored as one node and needs no kernel.

Its two functions are traced into small programs in float32. Lowering the op lowers those in its
place, so every back end runs it, and only its results are rounded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amptutor.backends import CPU
from amptutor.formats.dtypes import DType, TensorType, promote
from amptutor.frontend import Tensor, conversion, tracing
from amptutor.frontend.dependencies import Dependencies
from amptutor.frontend.dispatch import apply
from amptutor.frontend.function import sums_to
from amptutor.frontend.grad_mode import no_grad
from amptutor.ir.lowering import lower_inline
from amptutor.ir.op import OP_CLASSES, Call, Op
from amptutor.ir.program import Program, drop_dead_nodes
from amptutor.kernels.lazy import Lazy
from amptutor.ops import BUILT_IN, CUSTOM
from amptutor.support.checks import check_choice
from amptutor.support.errors import GraphError
from amptutor.support.source import locate


@dataclass(frozen=True, eq=False, repr=False)
class _Body:
    """The op for one kind of arguments. Floating inputs are "tensors"; the rest "constants"."""

    forward: Program
    backward: Program  # with one output for each of `tensors`
    tensors: list[str]
    constants: list[str]
    captured: list[Tensor]  # the real tensors that the functions used: the last constants

    def lower(self, program: Program, position: int, *groups: Sequence[Lazy]) -> Lazy:
        names = [*self.tensors, *self.constants, "grad"]
        values = dict(zip(names, (value for group in groups for value in group), strict=False))
        return lower_inline(program, values)[position]


def _result_dtype(call: Call) -> DType:
    program = dict(call.attributes)["body"].forward
    own: DType = program.by_name[program.outputs[0]].dtype
    return promote(call.operands) if own.is_floating_point and call.operands else own


def _forward(body: _Body, tensors: Sequence[Lazy] = (), constants: Sequence[Lazy] = ()) -> Lazy:
    return body.lower(body.forward, 0, tensors, constants)


def _backward(
    grad: Lazy, body: _Body, position: int, tensors: Sequence[Lazy], constants: Sequence[Lazy] = ()
) -> Lazy:
    return body.lower(body.backward, position, tensors, constants, [grad])


def _trace_body(
    name: str,
    forward: Callable[..., Tensor],
    backward: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: tuple[tuple[str, Any], ...],
    options_text: str,  # For the cache: 1, 1.0 and True are equal keys, but trace differently.
) -> _Body:
    trace = tracing.Trace(tracing.Bindings(CPU))
    with tracing.active(trace), no_grad():
        args = [
            trace.add_input(f"input_{i}", a) if isinstance(a, TensorType) else a[0]
            for i, a in enumerate(arguments)
        ]
        inputs = [a for a in args if isinstance(a, Tensor)]
        floats = [tensor for tensor in inputs if tensor.dtype.is_floating_point]
        result = forward(*args, **dict(options))
        if not isinstance(result, Tensor):
            raise TypeError(f"{name}'s forward must return one tensor, not {result!r}.{locate()}")
        forward_program = drop_dead_nodes(trace.program(outputs=[result]))
        gradients = []
        if result.dtype.is_floating_point:
            returned = backward(trace.add_input("grad", result._type), *args, **dict(options))
            gradients = _match_gradients(name, returned, args)
        backward_program = drop_dead_nodes(trace.program(outputs=gradients))
    captured = trace.bindings.tensors
    if any(tensor.requires_grad for tensor in captured.values()) or trace.updates:
        raise GraphError(
            f"{name} uses a parameter that is not among its inputs, or writes to a buffer. "
            f"Pass parameters as arguments, and write outside the op.{locate()}"
        )
    others = [tensor._name for tensor in inputs if not tensor.dtype.is_floating_point]
    names = [tensor._name for tensor in floats]
    return _Body(
        forward_program, backward_program, names, [*others, *captured], [*captured.values()]
    )


class _Bodies:
    """The traced bodies of one op. They go stale with anything that its functions read."""

    def __init__(self, name: str, objects: tuple[object, ...]) -> None:
        """`objects` are those of the op's arguments that have attributes which may change."""
        self._name, self._objects = name, objects
        self._read: Dependencies | None = None

    def current(
        self, forward: Callable[..., Tensor], backward: Callable[..., Any]
    ) -> Callable[..., _Body]:
        if self._read is None or not self._read.watchlist.is_unchanged():
            roots = {"forward": forward, "backward": backward, "arguments": self._objects}
            before, self._read = self._read, Dependencies(roots)
            if before is None or before.facts != self._read.facts:
                trace = functools.partial(_trace_body, self._name, forward, backward)
                self._body_for = functools.lru_cache(256)(trace)
        return self._body_for


def _is_object(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_object, value))
    return not isinstance(value, Tensor | int | float | str | np.generic | DType | None)


def _match_gradients(name: str, returned: Any, args: list[Any]) -> list[Tensor]:
    gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
    inputs = args if len(gradients) == len(args) else [a for a in args if isinstance(a, Tensor)]
    if len(gradients) != len(inputs):
        raise ValueError(
            f"{name}'s backward must return one gradient for each of its {len(inputs)} tensor "
            f"inputs, None for one that has none, but returned {len(gradients)}.{locate()}"
        )
    matched = []
    for position, (tensor, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        if not isinstance(tensor, Tensor) or not tensor.dtype.is_floating_point:
            continue
        gradient = tensor.new_zeros(()).expand(tensor.shape) if gradient is None else gradient
        if not isinstance(gradient, Tensor) or not sums_to(gradient.shape, tensor.shape):
            raise ValueError(
                f"{name}'s backward must return a tensor of shape {tensor.shape} for input "
                f"{position}, but returned {gradient!r}.{locate()}"
            )
        matched.append(gradient)
    return matched


def _is_data(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | list) or conversion.is_foreign(value)


def custom_op(
    name: str,
    forward: Callable[..., Tensor],
    backward: Callable[..., Any],
    *,
    op_class: str = "unlisted",
) -> Callable[..., Tensor]:
    """Defines an op type, and returns the function that calls it.

    `forward(*inputs)` returns one tensor. `backward(grad, *inputs)` returns the gradient of each
    tensor input: a tuple, or one tensor if there is one input. Both are written in ordinary ops,
    see half inputs as float32, and get the call's other arguments too. Each result is rounded once.
    Policies know the op by `name`; defining the name again replaces it.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be text, such as 'swish', but got {name!r}.")
    if name in BUILT_IN or name in ("input", "output", "parameter", "buffer", "state", "constant"):
        raise ValueError(
            f"{name!r} is a built-in op type. Choose another name, such as 'my_{name}'."
        )
    if not callable(forward) or not callable(backward):
        raise TypeError("forward and backward must be functions.")
    fields: dict[str, Any] = {"op_class": check_choice("op_class", op_class, OP_CLASSES)}
    op = CUSTOM[name] = Op(
        name,
        _forward,
        {"tensors": _backward},
        dtype=_result_dtype,
        never_cast=("constants",),
        **fields,
    )
    bodies = functools.lru_cache(32)(functools.partial(_Bodies, name))

    def call(*args: Any, **options: Any) -> Tensor:
        device = next((a.device for a in args if isinstance(a, Tensor) and a.device != "cpu"), None)
        values = [conversion.as_tensor(a, device) if _is_data(a) else a for a in args]
        if any(map(_is_data, options.values())):
            raise TypeError(
                f"Pass tensors, arrays and lists to {name} by position, not by keyword. "
                f"For a setting, use a tuple.{locate()}"
            )
        kinds = tuple(
            TensorType(v.shape, v.dtype.compute) if isinstance(v, Tensor) else (v, repr(v))
            for v in values
        )
        inputs = [value for value in values if isinstance(value, Tensor)]
        if not inputs:
            raise TypeError(f"{name} needs a tensor. Make one with amptutor.tensor(...).{locate()}")
        objects = tuple(filter(_is_object, (*values, *options.values())))
        body_for = bodies(objects).current(forward, backward)
        body = body_for(kinds, tuple(options.items()), repr(options))
        others = [tensor for tensor in inputs if not tensor.dtype.is_floating_point]
        return apply(
            op,
            tensors=[tensor for tensor in inputs if tensor.dtype.is_floating_point],
            constants=[*others, *(tensor.to(device) for tensor in body.captured)],
            body=body,
        )

    call.__name__ = call.__qualname__ = name
    call.__doc__ = forward.__doc__
    return call
