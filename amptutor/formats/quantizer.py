"""How an operand of a matmul is stored: its format, its blocks, and the rule for their scales."""

import dataclasses
import math
from typing import Any

from amptutor.formats.float_format import FORMATS, FloatFormat
from amptutor.support.checks import check_choice, check_integer

ELEMENT_FORMATS = ("e4m3", "e5m2", "e2m1", "tf32", "bfloat16", "float16")
# Each rule, with the format in which it stores a block's scale.
SCALE_RULES = {
    **dict.fromkeys(("current", "current_divisor", "current_power_of_two", "delayed"), "float32"),
    **dict.fromkeys(("mx_floor", "mx_ceil", "mx_rceil", "mx_even"), "e8m0"),
    **dict.fromkeys(("one_level", "two_level"), "e4m3"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Quantizer:
    """Each block is multiplied by its scale, rounded to `format`, and divided by the scale again.

    - `format` is "e4m3", "e5m2", "e2m1", or with no scale also "tf32", "bfloat16" or "float16".
    - `block` is "tensor", "row", or (rows, length). Rows and lengths run along the summed axis.
    - `scale` is None, or the rule that makes a scale of a block's largest magnitude, its amax:
      "current", "current_divisor", "current_power_of_two", "delayed", "mx_floor", "mx_ceil",
      "mx_rceil", "mx_even", "one_level" or "two_level".
    - `rounding` is "nearest" (ties to even) or "stochastic". Both saturate.
    """

    format: str
    block: str | tuple[int, int] = "tensor"
    scale: str | None = "current"
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        if self.format == "e8m0":
            raise ValueError("e8m0 has no sign and no zero, so it holds only scales: see mx_rceil.")
        check_choice("format", self.format, ELEMENT_FORMATS)
        check_choice("rounding", self.rounding, ("nearest", "stochastic"))
        if isinstance(self.block, tuple | list) and len(self.block) == 2:
            sizes = tuple(check_integer("A block's size", size, at_least=1) for size in self.block)
            object.__setattr__(self, "block", sizes)
        elif self.block not in ("tensor", "row"):
            raise ValueError(
                f"block must be 'tensor', 'row' or a pair such as (1, 32), but got {self.block!r}."
            )
        if self.scale is not None:
            check_choice("scale", self.scale, tuple(SCALE_RULES))
            if self.elements.bits > 8:
                raise ValueError(
                    f"Only formats of up to 8 bits are scaled. For {self.format}, pass scale=None."
                )
        if self.scale in (None, "delayed") and self.block != "tensor":
            raise ValueError(
                f"scale={self.scale!r} has no blocks. Pass block='tensor', or another rule."
            )

    def replace(self, **changes: Any) -> "Quantizer":
        """A copy with some fields replaced."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        fields = f"{self.format!r}, block={self.block!r}, scale={self.scale!r}"
        rounding = ", rounding='stochastic'" * self.is_stochastic
        return f"Quantizer({fields}{rounding})"

    @property
    def elements(self) -> FloatFormat:
        """The range and precision of `format`."""
        return FORMATS[self.format]

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "stochastic"


def block_shape(quantizer: Quantizer, rows: int, length: int) -> tuple[int, int]:
    """Of a matrix with `length` along the summed axis. A block is never larger than the matrix."""
    block = quantizer.block
    wanted = block if isinstance(block, tuple) else (rows if block == "tensor" else 1, length)
    return max(min(wanted[0], rows), 1), max(min(wanted[1], length), 1)


def depends_on_axis(quantizer: Quantizer) -> bool:
    """If not, one copy of a tensor serves both of the matmuls that it takes part in."""
    block = quantizer.block
    return block[0] != block[1] if isinstance(block, tuple) else block == "row"


def has_exact_scale(quantizer: Quantizer) -> bool:
    """Whether scaling only moves the exponent, so that values have no more digits than codes."""
    rule = quantizer.scale
    return rule in (None, "current_power_of_two") or SCALE_RULES[rule] == "e8m0"


def stored_bytes(quantizer: Quantizer, rows: int, length: int) -> tuple[int, int]:
    """What real hardware holds for the elements, and for the scales. TF32 lies in 32 bits."""
    width = 1 << (quantizer.elements.bits - 1).bit_length()
    elements = math.ceil(rows * length * width / 8)
    if quantizer.scale is None:
        return elements, 0
    height, run = block_shape(quantizer, rows, length)
    blocks = math.ceil(rows / height) * math.ceil(length / run)
    each = FORMATS[SCALE_RULES[quantizer.scale]].bits // 8
    return elements, blocks * each + 4 * (quantizer.scale == "two_level")
