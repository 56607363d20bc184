"""Every op of every tensor goes through `dispatch`: it runs now, or joins the active trace."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from amptutor.backends import CPU
from amptutor.backends.base import Backend
from amptutor.formats.dtypes import DType
from amptutor.frontend import conversion, tape, tracing
from amptutor.frontend.grad_mode import is_grad_enabled
from amptutor.frontend.tensor_base import TensorBase, is_tensor, wrap
from amptutor.ir import regions
from amptutor.ir.lowering import LoweredCall, lower_alone
from amptutor.ir.op import LISTS, Attributes, Call, Op, dtype_mismatch
from amptutor.ops import casts
from amptutor.support.errors import DeviceError
from amptutor.support.source import locate

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor


def apply(op: Op, /, **arguments: Any) -> Tensor:
    """Sorts arguments into inputs and attributes. Arrays and lists count as tensors."""
    roles: list[str] = []
    inputs: list[Any] = []
    attributes = []
    for name, value in arguments.items():
        if name in LISTS:
            roles += [name] * len(value)
            inputs += value
        elif isinstance(value, TensorBase | np.ndarray | list) or conversion.is_foreign(value):
            roles.append(name)
            inputs.append(value)
        else:
            value = value.item() if isinstance(value, np.generic) else value
            is_operand = name in op.scalar_operands and value is not None
            if (name == "x" and not is_operand) or (
                is_operand and not isinstance(value, int | float)
            ):
                raise TypeError(f"{op.name} expected a tensor, but got {value!r}.{locate()}")
            attributes.append((name, value))
    if not inputs:
        raise TypeError(f"{op.name} needs a tensor. Make one with amptutor.tensor(...).{locate()}")
    given = [value for value in inputs if is_tensor(value)]
    if len(given) < len(inputs):
        device = given[0].device if given else None
        if any(conversion.is_foreign(v) and getattr(v, "requires_grad", False) for v in inputs):
            raise TypeError(
                f"{op.name} got another library's tensor that requires grad, and no gradient "
                f"would reach it. Detach it, or copy it with nn.Parameter(...).{locate()}"
            )
        inputs = [conversion.as_tensor(value, device) for value in inputs]
    return dispatch(op, tuple(roles), inputs, tuple(attributes))


def dispatch(
    op: Op, roles: tuple[str, ...], inputs: Sequence[Tensor], attributes: Attributes
) -> Tensor:
    trace = tracing.current.trace
    if trace is not None:
        inputs = [trace.lift(tensor) for tensor in inputs]
    call = Call(op, roles, tuple([tensor._type for tensor in inputs]), attributes)
    if trace is None and regions.current.region is not None:
        call, inputs = auto_cast_inputs(call, inputs)
    lowered = _lower(call)
    requires_grad = (
        lowered.type.dtype.is_floating_point
        and is_grad_enabled()
        and any(t.requires_grad and r in op.gradients for r, t in zip(roles, inputs, strict=True))
    )
    if trace is None:
        result = _run(call, lowered, inputs)
    else:
        result = trace.add(call, inputs, lowered.type, requires_grad)
    if requires_grad:
        tape.record(call, inputs, result)
    return result


def _lower(call: Call) -> LoweredCall:
    try:
        return lower_alone(call)
    except (ValueError, TypeError, OverflowError, AttributeError) as error:
        kind = ValueError if isinstance(error, ValueError | OverflowError) else TypeError
        problem = _not_a_tensor(call, error) if isinstance(error, AttributeError) else error
        trace = tracing.current.trace
        module = f" in {trace.module}" if trace is not None and trace.module else ""
        raise kind(f"{call}{module}: {problem}{locate()}") from None


def _not_a_tensor(call: Call, error: AttributeError) -> str:
    """A lowering that finds a number or None in a tensor's place fails on its first method."""
    for name, value in call.attributes:
        if value is error.obj:
            return f"expected a tensor, an array or a list for {name}, but got {value!r}."
    return f"expected a tensor ({error})."


def _run(call: Call, lowered: LoweredCall, inputs: Sequence[Tensor]) -> Tensor:
    if call.op.same_dtype and (mismatch := dtype_mismatch(call)):
        raise TypeError(mismatch + locate())
    backend = _common_backend(call, inputs)
    arrays = [tensor._array_on(backend) for tensor in inputs]
    if lowered.same_as is not None and not inputs[lowered.same_as]._is_state:
        return wrap(lowered.type, backend, arrays[lowered.same_as])
    try:
        (array,) = backend.run(lowered.launch_plan, arrays)
    except ValueError as error:
        raise ValueError(f"{error}{locate()}") from None
    return wrap(lowered.type, backend, array)


def _common_backend(call: Call, inputs: Sequence[Tensor]) -> Backend:
    """As in PyTorch, a scalar on the CPU may join tensors on a GPU."""
    backends = {t._backend for t in inputs if t._backend is not CPU or t.shape}
    if len(backends) > 1:
        places = ", ".join(f"{r} on {t.device}" for r, t in zip(call.roles, inputs, strict=True))
        raise DeviceError(
            f"{call.op.name} needs its inputs on one device, but got {places}. "
            f"Move them with .to(device).{locate()}"
        )
    return backends.pop() if backends else CPU


def auto_cast_inputs(call: Call, inputs: Sequence[Tensor]) -> tuple[Call, Sequence[Tensor]]:
    """As the region of eager code wants them, if there is one."""
    if (region := regions.current.region) is None:
        return call, inputs
    wanted = region.input_dtypes(region, call)
    inputs = [_auto_cast(tensor, dtype) for tensor, dtype in zip(inputs, wanted, strict=True)]
    return call._replace(types=tuple(tensor._type for tensor in inputs)), inputs


def _auto_cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Casts afresh, so that a weight's half copy is never stale.

    A graph shares one cast among a value's consumers, and so sums their gradients before it
    casts back. To give the same bits, the casts of one value share their place on the tape.
    """
    if tensor.dtype is dtype:
        return tensor
    result = dispatch(casts.cast, ("x",), [tensor], (("dtype", dtype),))
    if isinstance(result._entry, tape.OpEntry):
        shared = tensor._cast_entry and tensor._cast_entry()
        if shared and shared.call == result._entry.call:
            result._entry = shared
        tensor._cast_entry = weakref.ref(result._entry)
    return result
