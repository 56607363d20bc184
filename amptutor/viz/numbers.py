"""Numbers as text that does not mislead: a share that is not nothing never reads as 0%."""

import math
from decimal import Context, Decimal

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def power_of_two(exponent: int) -> str:
    return "2" + str(exponent).translate(_SUPERSCRIPTS) if exponent else "1"


def share(count: int, total: int) -> str:
    """A percentage. Only none is "0%", and only all is "100%"."""
    if count in (0, total):
        return "100%" if count else "0%"
    percent = 100 * count / total
    if percent < 0.1:
        return "<0.1%"
    if percent > 99.9:
        return ">99.9%"
    return f"{percent:.0f}%" if 10 <= percent <= 99 else f"{percent:.1f}%"


def decimal(value: float, digits: int = 13) -> str:
    """The value's true decimal digits. An ellipsis stands for those that are cut off."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    exact = Decimal(value)
    cut = Context(prec=digits, rounding="ROUND_DOWN").create_decimal(exact)
    more = "" if cut == exact else "…"
    if value == 0 or -5 < cut.adjusted() < digits:
        return f"{cut:f}{more}"
    mantissa, _, exponent = f"{cut if more else cut.normalize():e}".partition("e")
    return f"{mantissa}{more}e{int(exponent)}"
