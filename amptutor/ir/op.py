"""An op is one record: how it lowers, its result's dtype, its gradients and its AMP class.

Arguments go by name. Those that are tensors are the op's *inputs*, and their names their
*roles*; the rest are *attributes*. So `x * 2.0` and `x * y` are the same op. The roles in `LISTS`
may repeat, and arrive as lists.

The lowering doubles as the shape rule: run on placeholders, it yields the result's shape or
raises the error that the user sees.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, Shape, TensorType
from amptutor.ir.adjoint import adjoint
from amptutor.kernels.lazy import Lazy

OpClass = Literal["white", "black", "gray", "clear", "unlisted"]
OP_CLASSES: tuple[OpClass, ...] = ("white", "black", "gray", "clear", "unlisted")
LISTS = ("tensors", "constants")
Attributes = tuple[tuple[str, Any], ...]
Lowering = Callable[..., Lazy]


class Trait(enum.Flag):
    """What analyses know of an op, beyond its types."""

    VIEW = enum.auto()  # another way to look at its input's elements
    ALIAS = enum.auto()  # its input itself, in the same memory
    REARRANGES = enum.auto()  # holds each of its input's values once, and so does its gradient
    MARKER = enum.auto()  # computes nothing, and only steers the coloring
    SUMS = enum.auto()  # its inputs count by their size: a tiny term may be all noise
    # Gives an infinite input the value that it gives a huge one, and has a bounded slope.
    SATURATES = enum.auto()
    EXPONENTIAL = enum.auto()  # its slope is its result
    SCALES = enum.auto()  # multiplies, so that a huge negative factor makes a mask
    MASKS = enum.auto()  # may be meant to write -inf
    READS_MASKS = enum.auto()  # an inf that it absorbs is a mask
    CLASS_LOSS = enum.auto()  # a mean over the targets that are not ignored
    BATCH_STATISTICS = enum.auto()  # normalizes by its batch, unless it is given a `running_mean`
    QUANTIZES = enum.auto()  # rounds to the format of its `quantizer`


class Call(NamedTuple):
    """An op applied to inputs of known types: all that its kernels depend on."""

    op: Op
    roles: tuple[str, ...]
    types: tuple[TensorType, ...]
    attributes: Attributes

    def arguments(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Keyword arguments, with `inputs` standing in for the tensors."""
        arguments = dict(self.attributes)
        for role, value in zip(self.roles, inputs, strict=True):
            if role in LISTS:
                arguments.setdefault(role, []).append(value)
            else:
                arguments[role] = value
        return arguments

    def lower(self, inputs: Sequence[Lazy], dtype: DType) -> Lazy:
        """The op's result, not yet rounded to `dtype`. Operands arrive in its compute dtype."""
        if dtype.is_floating_point:
            inputs = [
                value if role in self.op.never_cast else value.to(dtype.compute)
                for role, value in zip(self.roles, inputs, strict=True)
            ]
        return self.op.lower(**self.arguments(inputs))

    @property
    def operands(self) -> list[TensorType]:
        """The types of the inputs that take part in promotion and casting."""
        pairs = zip(self.roles, self.types, strict=True)
        return [kind for role, kind in pairs if role not in self.op.never_cast]

    def __str__(self) -> str:
        inputs = (f"{role}: {kind}" for role, kind in zip(self.roles, self.types, strict=True))
        return f"{self.op.name}({', '.join(inputs)})"


def promoted(call: Call) -> DType:
    """The default dtype rule: PyTorch's promotion of the inputs and the scalar operands."""
    scalars = [
        v for name, v in call.attributes if name in call.op.scalar_operands and v is not None
    ]
    return dtypes.promote([*call.operands, *scalars])


def floating(call: Call) -> DType:
    """As `promoted`, but integers and booleans give float32."""
    dtype = promoted(call)
    return dtype if dtype.is_floating_point else dtypes.float32


def given_dtype(call: Call) -> DType:
    """For an op that has its result's dtype as the argument `dtype`."""
    dtype: DType = dict(call.attributes)["dtype"]
    return dtype


def only_floating(call: Call) -> DType:
    if not all(kind.dtype.is_floating_point for kind in call.operands):
        raise TypeError("expected floating-point inputs. Convert with .float().")
    return promoted(call)


@dataclass(frozen=True, eq=False)
class Op:
    """`lower` takes the arguments by name, with a `Lazy` for each input.

    `gradients` has a function for each differentiable role, written like `lower`. Its parameter
    names say what it needs, and so what is kept for the backward pass: any of the op's arguments,
    `grad`, `result`, and the `input_shape` and `position` of the input in question. What it
    returns is summed over broadcast axes, and rounded once.
    """

    name: str
    lower: Lowering
    gradients: Mapping[str, Lowering] = field(default_factory=dict)
    op_class: OpClass = "unlisted"  # in the default policy
    dtype: Callable[[Call], DType] = promoted
    # Indices, masks, and a norm's scale and statistics: AMP and promotion pass them by.
    never_cast: tuple[str, ...] = ()
    # Roles that may be given as Python numbers.
    scalar_operands: tuple[str, ...] = ()
    # Whether floating inputs of different dtypes are an error, as for a matmul.
    same_dtype: bool = False
    traits: Trait = Trait(0)  # noqa: RUF009
    # The arguments that end up in the result as they are, at least where the other operand is 0.
    fills: tuple[str, ...] = ()
    # Whether this op computes another's gradient. Its own gradients then come from its kernels.
    is_gradient: bool = False

    @functools.cached_property
    def gradient_ops(self) -> dict[str, GradientOp]:
        if self.is_gradient:
            return dict.fromkeys(self.gradients, _higher_order_op(self))
        return {role: _gradient_op(self, rule) for role, rule in self.gradients.items()}

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __deepcopy__(self, memo: object) -> Op:
        return self


class GradientOp(NamedTuple):
    op: Op
    needs: frozenset[str]


def _gradient_op(forward: Op, rule: Lowering) -> GradientOp:
    needs = frozenset(inspect.signature(rule).parameters)

    def lower(input_dtype: DType, **arguments: Any) -> Lazy:
        shape: Shape = arguments["input_shape"]
        gradient = rule(**{name: value for name, value in arguments.items() if name in needs})
        full = gradient if gradient.ndim >= len(shape) else gradient.expand(shape)
        return full.sum_to(shape)

    op = Op(
        f"{forward.name}_grad",
        lower,
        dict.fromkeys(needs | {"grad"}, adjoint),
        dtype=_input_dtype,
        never_cast=forward.never_cast,
        traits=forward.traits & Trait.REARRANGES,
        is_gradient=True,
    )
    return GradientOp(op, needs)


def _higher_order_op(inner: Op) -> GradientOp:
    """The gradient of a gradient op, whose inputs are `tensors` and whose other parts come too."""

    def lower(
        grad: Lazy,
        tensors: list[Lazy],
        roles: tuple[str, ...],
        attributes: Attributes,
        position: int,
        input_shape: Shape,
        input_dtype: DType,
    ) -> Lazy:
        def function(x: Lazy) -> Lazy:
            inputs = [*tensors[:position], x, *tensors[position + 1 :]]
            return Call(inner, roles, (), attributes).lower(inputs, grad.storage)

        return adjoint(function, tensors[position], grad)

    own_roles = ("grad", "tensors")
    op = Op(
        f"{inner.name}_grad",
        lower,
        dict.fromkeys(own_roles, adjoint),
        dtype=_input_dtype,
        never_cast=own_roles,
        is_gradient=True,
    )
    return GradientOp(op, frozenset(inner.gradients))


def _input_dtype(call: Call) -> DType:
    dtype: DType = dict(call.attributes)["input_dtype"]
    return dtype


def dtype_mismatch(call: Call) -> str | None:
    """What is wrong, if this op needs one floating dtype and has several."""
    if not call.op.same_dtype or len({kind.dtype for kind in call.operands}) <= 1:
        return None
    return (
        f"{call} needs its inputs in one dtype. AMP casts only float32 values; "
        "convert the odd one with .float() or .to(dtype)."
    )
