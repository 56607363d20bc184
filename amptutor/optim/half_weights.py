"""Three ways to store a float32 update in a half weight, for training with no master weights.

To the nearest number, an update below half the gap between two numbers is lost in every step.
"""

from amptutor.formats.dtypes import DType
from amptutor.frontend import Tensor
from amptutor.frontend.creation import random_key
from amptutor.frontend.dispatch import apply
from amptutor.ops.narrowing import stochastic_cast

ROUNDINGS = ("nearest", "stochastic", "kahan")
COMPENSATION = "compensation"  # Kahan summation's slot. It has the weight's dtype.


def round_weight(exact: Tensor, dtype: DType, rounding: str, slots: dict[str, Tensor]) -> Tensor:
    if rounding == "nearest" or not dtype.is_half:
        return exact.to(dtype)
    if rounding == "stochastic":  # Up or down by chance, so that on average nothing is lost.
        return apply(stochastic_cast, x=exact, dtype=dtype, **random_key())
    # What rounding drops is carried into the next step, until it amounts to a whole gap.
    owed = exact + slots[COMPENSATION].to(exact.dtype)
    rounded = owed.to(dtype)
    slots[COMPENSATION] = (owed - rounded.to(exact.dtype)).to(dtype)
    return rounded
