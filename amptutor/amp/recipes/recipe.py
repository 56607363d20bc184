"""A recipe is a record: a quantizer for each operand of each of a linear layer's three matmuls.

    output      = input @ weight.T         sums over the input features
    grad_input  = grad_output @ weight     sums over the output features
    grad_weight = grad_output.T @ input    sums over the batch

Blocks run along the summed axis. So each tensor is quantized twice, both times from its original.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from amptutor.amp.recipes.presets import PRESETS, by_tensor
from amptutor.formats.dtypes import DType
from amptutor.formats.quantizer import Quantizer
from amptutor.support.checks import check_choice, check_flag, check_integer


class OperandRole(NamedTuple):
    matmul: str
    tensor: str
    axis: int  # of the tensor as a matrix: the one that this matmul sums over


OPERANDS = {
    "input": OperandRole("output", "input", 1),
    "weight": OperandRole("output", "weight", 1),
    "grad_output": OperandRole("grad_input", "grad_output", 1),
    "weight_for_grad_input": OperandRole("grad_input", "weight", 0),
    "grad_output_for_grad_weight": OperandRole("grad_weight", "grad_output", 0),
    "input_for_grad_weight": OperandRole("grad_weight", "input", 0),
}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Recipe:
    """How linear layers quantize their operands. None leaves an operand as it is.

    - `input` and `weight` make the output.
    - `grad_output` and `weight_for_grad_input` make the input's gradient.
    - `grad_output_for_grad_weight` and `input_for_grad_weight` make the weight's gradient. With
      `hadamard`, these two are first rotated along the batch.
    - `exclude` holds the module paths or op names, with globs, of layers to leave out.
    - Delayed scaling goes by the largest of the last `history_length` amaxes, and stays a factor
      of 2^`margin` below the top of the format.
    """

    input: Quantizer | None = None
    weight: Quantizer | None = None
    grad_output: Quantizer | None = None
    weight_for_grad_input: Quantizer | None = None
    grad_output_for_grad_weight: Quantizer | None = None
    input_for_grad_weight: Quantizer | None = None
    hadamard: bool = False
    exclude: Collection[str] = ()
    history_length: int = 1024
    margin: int = 0

    def __post_init__(self) -> None:
        for name, value in quantizers_of(self).items():
            if not isinstance(value, Quantizer):
                raise TypeError(
                    f"{name} must be None or a quantizer such as amp.Quantizer('e4m3'), "
                    f"but got {value!r}."
                )
        if not quantizers_of(self):
            raise ValueError("This recipe quantizes nothing. Start from Recipe.preset('mxfp8').")
        check_flag("hadamard", self.hadamard)
        check_integer("history_length", self.history_length, at_least=1)
        if check_integer("margin", self.margin, at_least=0) > 64:
            raise ValueError(
                f"margin counts powers of two, and must be at most 64, not {self.margin}."
            )
        is_delayed = any(each.scale == "delayed" for each in quantizers_of(self).values())
        if not is_delayed and (self.history_length, self.margin) != (Recipe.history_length, 0):
            raise ValueError(
                "history_length and margin are for delayed scaling, as in 'fp8_delayed'."
            )
        listed = (self.exclude,) if isinstance(self.exclude, str) else self.exclude
        entries = tuple(listed) if isinstance(listed, Iterable) else (listed,)
        if not all(isinstance(entry, str) for entry in entries):
            raise TypeError(
                f"exclude takes names, such as ['model.fc3'], but got {self.exclude!r}."
            )
        object.__setattr__(self, "exclude", entries)

    @classmethod
    def preset(cls, name: str) -> Recipe:
        """One of "tf32", "fp8_unscaled", "fp8_tensorwise", "fp8_delayed", "fp8_rowwise",
        "fp8_blockwise", "mxfp8", "mxfp4" and "nvfp4".
        """
        return cls(**PRESETS[check_choice("The recipe's name", name, tuple(PRESETS))])

    @classmethod
    def uniform(cls, quantizer: Quantizer, grad_output: Quantizer | None = None) -> Recipe:
        """One quantizer for all six operands, or another one for the gradient's two."""
        return cls(**by_tensor(quantizer, quantizer, grad_output or quantizer))

    def replace(self, **changes: Any) -> Recipe:
        """A copy with some fields replaced."""
        return dataclasses.replace(self, **changes)

    @property
    def name(self) -> str:
        """That of the preset which quantizes as this does, or "custom"."""
        own = quantizers_of(self) | ({"hadamard": True} if self.hadamard else {})
        return next((name for name, fields in PRESETS.items() if fields == own), "custom")

    def __repr__(self) -> str:
        base = None if self.name == "custom" else Recipe.preset(self.name)
        changes = ", ".join(
            f"{field.name}={value!r}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != getattr(base or Recipe, field.name)
        )
        if base is None:
            return f"Recipe({changes})"
        return f"Recipe.preset({self.name!r})" + (f".replace({changes})" if changes else "")


def quantizers_of(recipe: Recipe) -> dict[str, Quantizer]:
    return {name: value for name in OPERANDS if (value := getattr(recipe, name)) is not None}


def as_recipe(recipe: Recipe | str | None) -> Recipe | None:
    if not isinstance(recipe, Recipe | str | None):
        fix = " Wrap it: amp.Recipe.uniform(quantizer)." * isinstance(recipe, Quantizer)
        raise TypeError(
            f"recipe must be an amp.Recipe, a preset's name or None, not {recipe!r}.{fix}"
        )
    return Recipe.preset(recipe) if isinstance(recipe, str) else recipe


def excluding_entries(recipe: Recipe, paths: Iterable[str]) -> set[str]:
    """The entries of `exclude` that match a path. The leading `model.` may be left off."""
    names = {name for path in paths for name in (path, path.partition(".")[2]) if name}
    return {e for e in recipe.exclude if any(e == n or fnmatchcase(n, e) for n in names)}


def unmatched_message(entry: str, layers: Iterable[str]) -> str:
    known = list(dict.fromkeys(filter(None, layers)))
    return (
        f"The recipe's exclude names {entry!r}, which holds no linear layer that ran. "
        f"The layers are: {', '.join(known[:8]) or 'in no module'}{', ...' * (len(known) > 8)}."
    )


def no_effect_message(quantized: Collection[tuple[Recipe, DType]]) -> str | None:
    """If no number would change, given the recipe and the dtype of each quantized layer."""
    if not quantized:
        return (
            "The recipe has no effect: it found no amptutor nn.Linear or functional.linear that is "
            "not left out. Convolutions and matmul are not quantized, and a PyTorch model needs "
            "amptutor.from_torch first."
        )
    if all(
        quantizer.elements.exponent_bits >= dtype.format.exponent_bits
        and quantizer.elements.fraction_bits >= dtype.format.fraction_bits
        for recipe, dtype in quantized
        for quantizer in quantizers_of(recipe).values()
    ):
        return (
            "The recipe has no effect: its format holds every number that the layers' own dtype "
            "does. TF32 is for float32 layers, so turn AMP off to see it."
        )
    return None
