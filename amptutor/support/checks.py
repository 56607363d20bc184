"""Checks of numeric arguments, which give the requirement and the value when they fail."""

import math
import numbers


def check_number(
    name: str,
    value: object,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    number = float(value)
    bounds = [
        (f"at least {at_least}", at_least, at_least is None or number >= at_least),
        (f"above {above}", above, above is None or number > above),
        (f"at most {at_most}", at_most, at_most is None or number <= at_most),
        (f"below {below}", below, below is None or number < below),
    ]
    if not (math.isfinite(number) and all(holds for _, _, holds in bounds)):
        wanted = " and ".join(text for text, bound, _ in bounds if bound is not None)
        raise ValueError(f"{name} must be a finite number {wanted}".strip() + f", but got {value}.")
    return number


def check_integer(name: str, value: object, *, at_least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if at_least is not None and int(value) < at_least:
        raise ValueError(f"{name} must be at least {at_least}, but got {value}.")
    return int(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return value


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}."
        )
    return value
