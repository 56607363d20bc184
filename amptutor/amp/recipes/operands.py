"""Quantizes a linear layer's operands. Eager code runs this, and the compiler traces it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from amptutor.amp.recipes.recipe import OPERANDS, Recipe, as_recipe
from amptutor.formats.dtypes import DType, float32
from amptutor.formats.quantizer import Quantizer, has_exact_scale
from amptutor.frontend import Tensor, conversion
from amptutor.frontend.creation import random_key
from amptutor.frontend.dispatch import apply
from amptutor.ir.op import given_dtype
from amptutor.ops import linear_algebra, quantizing

# `linear`, for operands that are wider than its result.
WIDE_LINEAR = replace(
    linear_algebra.linear,
    lower=lambda x, weight, bias, dtype: linear_algebra.linear.lower(x, weight, bias),
    dtype=given_dtype,
    same_dtype=False,
)


def second_order_message(layer: str) -> str:
    return (
        f"A recipe has no gradients of gradients, and {layer} needs them. Leave it out with "
        "recipe.replace(exclude=[...]), or use no recipe."
    )


def _holder(dtype: DType, quantizer: Quantizer) -> DType:
    """A dtype that holds the quantized values exactly: if it can be, the layer's own."""
    has_room = dtype.format.exponent_bits == float32.format.exponent_bits
    return dtype if has_room and has_exact_scale(quantizer) else dtype.compute


def _quantized(x: Tensor, quantizer: Quantizer, **arguments: object) -> Tensor:
    key = random_key() if quantizer.is_stochastic else {}
    return apply(quantizing.quantize, x=x, quantizer=quantizer, **arguments, **key)


def quantize(x: Tensor, recipe: Recipe | Quantizer | str) -> Tensor:
    """`x` as a linear layer under `recipe` sees its input, in the dtype of `x`.

    Blocks run along the last axis, and delayed scaling is at its first step. The gradient passes
    straight through.
    """
    x = conversion.as_tensor(x)
    if not x.dtype.is_floating_point:
        raise TypeError(f"quantize needs a floating-point tensor, but got {x.dtype}. Use .float().")
    quantizer = (
        recipe if isinstance(recipe, Quantizer) else getattr(as_recipe(recipe), "input", None)
    )
    return x if quantizer is None else _quantized(x, quantizer, axis=1, dtype=x.dtype)


@dataclass
class LayerCall:
    """One call of a linear layer, from its forward pass to its backward pass."""

    recipe: Recipe
    history_of: Callable[[str, Tensor], Tensor]  # a tensor's amaxes, before this call
    # For delayed scaling: each history, and the tensor whose amax it is to get.
    measured: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def operand(self, name: str, x: Tensor) -> Tensor:
        matmul, tensor, axis = OPERANDS[name]
        quantizer: Quantizer | None = getattr(self.recipe, name)
        if matmul == "grad_weight" and self.recipe.hadamard:
            x = apply(quantizing.rotate, x=x)
            tensor = f"rotated_{tensor}"
        if quantizer is None:
            return x
        delay: dict[str, object] = {}
        if quantizer.scale == "delayed":
            if tensor not in self.measured:
                self.measured[tensor] = self.history_of(tensor, x), x
            delay = {"history": self.measured[tensor][0], "margin": self.recipe.margin}
        dtype = _holder(x.dtype, quantizer)
        return _quantized(x, quantizer, axis=axis, dtype=dtype, operand=name, **delay)
