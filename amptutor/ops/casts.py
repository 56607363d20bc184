"""The cast, the two AMP markers, and the identity that ends a forward pass."""

from amptutor.ir.op import Op, Trait
from amptutor.ir.program import OUTPUT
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

output = Op(OUTPUT, lambda x: x, gradients=_PASS_THROUGH, traits=Trait.ALIAS | Trait.REARRANGES)
# On the eager tape only: a copy to another device, whose gradient is the copy back.
transfer = Op("transfer", lambda x: x, gradients=_PASS_THROUGH)
