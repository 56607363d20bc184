"""The casts, the two AMP markers, and the identity that ends a forward pass."""

from typing import Any

from amptutor.formats.dtypes import DType, float32
from amptutor.ir.op import Call, Op, Trait
from amptutor.ir.program import OUTPUT
from amptutor.kernels.lazy import Lazy
from amptutor.ops.registry import register

_PASS_THROUGH = {"x": lambda grad: grad}

# The gradient takes its input's dtype as every gradient does, so it is the opposite cast.
cast = register(
    "cast",
    lambda x, dtype: x,
    dtype=lambda call: dict(call.attributes)["dtype"],
    gradients=_PASS_THROUGH,
)
white_identity = register(
    "white_identity", lambda x: x, op_class="white", gradients=_PASS_THROUGH, traits=Trait.MARKER
)
black_identity = register(
    "black_identity", lambda x: x, op_class="black", gradients=_PASS_THROUGH, traits=Trait.MARKER
)


def _dtype_of_like(call: Call) -> DType:
    return call.types[call.roles.index("like")].dtype


# A trace sees float32 where AMP will choose half. These two ask for the dtype that `like` ends up
# with, and never for its values. The first becomes an ordinary cast once that is known.
cast_like = Op(
    "cast",
    lambda x, like: x,
    gradients=_PASS_THROUGH,
    op_class="clear",
    dtype=_dtype_of_like,
    never_cast=("like",),
)


def _look_up(like: Lazy, values: tuple[Any, ...], other: Lazy | None = None) -> Lazy:
    dtypes = (like.storage,) if other is None else (like.storage, other.storage)
    return like.constant(dict(values)[dtypes], float32)


# A number such as `finfo(like.dtype).min`. `values` pairs the inputs' dtypes with each answer.
finfo = Op("finfo", _look_up, dtype=lambda call: float32, never_cast=("like", "other"))
FOLLOWERS = (cast_like, finfo)

output = Op(OUTPUT, lambda x: x, gradients=_PASS_THROUGH, traits=Trait.ALIAS | Trait.REARRANGES)
# On the eager tape only: a copy to another device, whose gradient is the copy back.
transfer = Op("transfer", lambda x: x, gradients=_PASS_THROUGH)
