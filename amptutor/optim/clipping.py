"""The norm of a set of gradients, and clipping by it."""

import functools
import math
from collections.abc import Iterable, Sequence

from amptutor.formats.dtypes import float64
from amptutor.frontend import Tensor, creation, tracing
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions import elementwise
from amptutor.frontend.grad_mode import no_grad
from amptutor.ir.op import Op
from amptutor.kernels.lazy import Lazy, call
from amptutor.support.checks import check_number


def _power_sum(x: Lazy, p: float) -> Lazy:
    if p == math.inf:
        return abs(x).max() if x.size else x.constant(0)
    return (x * x if p == 2 else call("power", abs(x), p)).sum()


# In float64 no float32 number's square overflows. So the norm is finite exactly if every
# gradient is, and one pass over them serves the scaler's check, the clipping and the curves.
_POWER_SUM = Op("power_sum", _power_sum, dtype=lambda call: float64)


def check_norm_type(name: str, value: object) -> float:
    return math.inf if value in (math.inf, "inf") else check_number(name, value, above=0)


def total_norm(gradients: Sequence[Tensor], norm_type: float = 2.0) -> Tensor:
    """The norm of all gradients as one vector, in float64."""
    parts = [apply(_POWER_SUM, x=gradient, p=float(norm_type)) for gradient in gradients]
    if norm_type == math.inf:
        return functools.reduce(elementwise.maximum, parts)
    return functools.reduce(elementwise.add, parts) ** (1 / norm_type)


def clip(gradients: Sequence[Tensor], norm: Tensor, max_norm: float) -> list[Tensor]:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    return [
        (gradient * factor.to(gradient.dtype.compute)).to(gradient.dtype) for gradient in gradients
    ]


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamps each element of each `.grad` to the range from -clip_value to clip_value.

    With a loss scaler, call `scaler.unscale_(optimizer)` first.
    """
    is_off = clip_value == math.inf
    limit = math.inf if is_off else check_number("clip_value", clip_value, at_least=0)
    with no_grad(), tracing.outside_regions():
        for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clamp(-limit, limit)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Multiplies each `.grad` by min(1, max_norm / (norm + 1e-6)), and returns that norm.

    With a loss scaler, call `scaler.unscale_(optimizer)` first. In a graph, set a parameter
    group's `clip_grad_max_norm` instead.
    """
    limit = math.inf if max_norm == math.inf else check_number("max_norm", max_norm, at_least=0)
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    graded = [(parameter, parameter.grad) for parameter in listed if parameter.grad is not None]
    if not graded:
        return creation.tensor(0.0)
    gradients = [gradient for _, gradient in graded]
    with no_grad(), tracing.outside_regions():
        norm = total_norm(gradients, check_norm_type("norm_type", norm_type))
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"The gradients' norm is {norm.item()}, so they cannot be clipped. Under a loss "
                "scaler that is normal now and then: leave error_if_nonfinite off."
            )
        for (parameter, _), gradient in zip(graded, clip(gradients, norm, limit), strict=True):
            parameter.grad = gradient
        return norm.to(gradients[0].dtype.compute)
