"""The words for a quantizer, alike in every view."""

from collections.abc import Iterable
from typing import NamedTuple

from amptutor.amp.recipes.recipe import OPERANDS, Recipe
from amptutor.formats.quantizer import Quantizer, depends_on_axis

_SUMMED_AXES = {
    "output": "in_features",
    "grad_input": "out_features",
    "grad_weight": "batch",
}
_SCALE_RULES = {
    None: "There is no scale.",
    "current": "The scale makes the amax {largest}.",
    "current_divisor": "The scale makes the amax {largest}.",
    "current_power_of_two": "The scale is a power of two: the largest at which the amax fits.",
    "delayed": "The scale comes from the amaxes of earlier steps, so a larger value is clipped.",
    "mx_floor": "The scale is a power of two that gives the amax the top exponent. It may clip.",
    "mx_rceil": "The scale is a power of two: the largest at which the amax fits.",
    "mx_ceil": "The scale is a power of two, made from the amax rounded up to one.",
    "mx_even": "The scale is a power of two, made from the rounded amax. It may clip.",
    "one_level": "The scale is stored as an E4M3 number, and brings the amax near {largest}.",
    "two_level": "The scale brings the amax near {largest}. It is an E4M3 number, under one "
    "float32 scale for the whole tensor.",
}


def format_name(name: str) -> str:
    return name if name.startswith(("float", "bfloat")) else name.upper()


def block_name(quantizer: Quantizer) -> str:
    if quantizer.scale is None:
        return "no scale"
    if isinstance(quantizer.block, tuple):
        return "{}×{}".format(*quantizer.block)
    return "delayed" if quantizer.scale == "delayed" else f"per {quantizer.block}"


def short_name(quantizer: Quantizer) -> str:
    """Such as "E4M3 1×32"."""
    return f"{format_name(quantizer.format)} {block_name(quantizer)}"


def direction(quantizer: Quantizer, operand: str) -> str:
    """Such as "along batch". Empty where the blocks are the same both ways."""
    return f"along {_SUMMED_AXES[OPERANDS[operand].matmul]}" if depends_on_axis(quantizer) else ""


def explanation(quantizer: Quantizer, operand: str) -> str:
    along = direction(quantizer, operand)
    if quantizer.scale is None:
        blocks = ""
    elif isinstance(quantizer.block, tuple):
        blocks = f", with a scale for each block of {block_name(quantizer)} {along}".rstrip()
    elif along:
        blocks = f", with a scale for each whole run {along}"
    else:
        blocks = ", with one scale for the whole tensor"
    rule = _SCALE_RULES[quantizer.scale].format(largest=f"{quantizer.elements.largest:g}")
    rounding = " It rounds stochastically." * quantizer.is_stochastic
    return f"{format_name(quantizer.format)}{blocks}. {rule}{rounding}"


class Quantization(NamedTuple):
    """One operand of one of a linear layer's matmuls, as a picture shows it."""

    operand: str  # a field of `Recipe`
    quantizer: Quantizer
    is_rotated: bool = False

    @property
    def label(self) -> str:
        """Such as "input as", or in the backward pass "for ∂ weight: input as"."""
        matmul, tensor, _ = OPERANDS[self.operand]
        purpose = "" if matmul == "output" else f"for ∂ {matmul.removeprefix('grad_')}: "
        return f"{purpose}{'rotated ' * self.is_rotated}{tensor.removesuffix('_output')} as"

    @property
    def text(self) -> str:
        """Such as "E4M3 1×32 along in_features"."""
        words = f"{short_name(self.quantizer)} {direction(self.quantizer, self.operand)}".strip()
        return words + ", stochastic" * self.quantizer.is_stochastic

    @property
    def explanation(self) -> str:
        rotation = "After a Hadamard rotation: " * self.is_rotated
        return rotation + explanation(self.quantizer, self.operand)


def recipe_names(recipes: Iterable[Recipe]) -> str:
    return " and ".join(dict.fromkeys(recipe.name for recipe in recipes))
