"""The scale rules: from a block's largest magnitude, its amax, to the block's scale.

A format of 8 bits spans too few powers of two for a network's tensors. So each block is multiplied
until its amax is near the top of the format. The rules differ in how they store that multiplier.
"""

from typing import NamedTuple

from amptutor.formats.float_format import FORMATS, FloatFormat
from amptutor.formats.quantizer import Quantizer
from amptutor.kernels.lazy import Lazy, where
from amptutor.ops.narrowing import saturate_to

_LEAST_AMAX = 1e-12  # As in torchao. It keeps the multiplier of a block of zeros finite.
_LEAST_TENSOR_SCALE = 2.0**-120  # The same for NVFP4, where torchao gives NaN.


class Scales(NamedTuple):
    """code = round(x * multiplier), and x is about code * divisor."""

    multiplier: Lazy
    divisor: Lazy | None  # None: the code is divided by the multiplier.
    stored: Lazy  # the number that hardware keeps for each block


def _filling(amax: Lazy, elements: FloatFormat) -> Lazy:
    """The multiplier that makes the amax the format's largest number."""
    return (elements.largest / amax).minimum(elements.largest / _LEAST_AMAX)


def delayed_multiplier(history: Lazy, elements: FloatFormat, margin: int) -> Lazy:
    """From the amaxes of earlier steps. Before the first is known, it is 1."""
    amax = history.max()
    return where(amax > 0, _filling(amax, elements) * 2.0**-margin, 1)


def _mx(amax: Lazy, elements: FloatFormat, rule: str) -> Scales:
    """A power of two, which gives the amax the format's highest exponent, or the one below."""
    power, top = amax.then("binade"), 2.0**elements.max_exponent
    multiplier = top / power
    if rule != "mx_floor":  # That one clips an amax whose fraction is above the largest number's.
        takes_lower = {
            "mx_ceil": amax > power,
            "mx_rceil": amax > power * (elements.largest / top),  # just where it would clip
            "mx_even": amax >= power * (2 - elements.epsilon / 2),  # where it rounds up to 2
        }[rule]
        multiplier = where(takes_lower, top / 2 / power, multiplier)
    limit = FORMATS["e8m0"].largest
    multiplier = multiplier.minimum(limit).maximum(1 / limit).stored()
    return Scales(multiplier, 1 / multiplier, 1 / multiplier)


def _nvfp4(amax: Lazy, elements: FloatFormat, has_two_levels: bool) -> Scales:
    """A block's scale is an E4M3 number, so those scales need one float32 scale of their own."""
    e4m3, outer = FORMATS["e4m3"], amax.constant(1)
    if has_two_levels:
        outer = (amax.max() / (elements.largest * e4m3.largest)).maximum(_LEAST_TENSOR_SCALE)
    inner = (amax / elements.largest / outer).maximum(e4m3.smallest_normal)
    inner = saturate_to(inner, e4m3).stored()
    return Scales(1 / outer / inner, outer * inner, inner)


def scales_of(amax: Lazy, quantizer: Quantizer, history: Lazy | None, margin: int) -> Scales:
    rule, elements = quantizer.scale, quantizer.elements
    if rule is not None and rule.startswith("mx_"):
        return _mx(amax, elements, rule)
    if rule in ("one_level", "two_level"):
        return _nvfp4(amax, elements, rule == "two_level")
    if rule in (None, "delayed"):
        multiplier = amax.constant(1)
        if history is not None:
            multiplier = delayed_multiplier(history, elements, margin)
        return Scales(multiplier, None, multiplier)
    multiplier = _filling(amax, elements)
    if rule == "current_divisor":
        return Scales(multiplier, 1 / multiplier, 1 / multiplier)
    if rule == "current_power_of_two":
        multiplier = multiplier.then("binade")
        return Scales(multiplier, 1 / multiplier, multiplier)
    return Scales(multiplier, None, multiplier)
