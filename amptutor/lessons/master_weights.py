"""The exercises on master weights."""

import math
from collections.abc import Callable

import amptutor as flow
from amptutor.lessons.checking import (
    exercise,
    given_number,
    require,
)


@exercise
def check_lost_update(update: float) -> str:
    """The largest number that, added to a bfloat16 1, leaves it 1."""

    def is_lost(size: float) -> bool:
        return bool((flow.tensor(1.0, dtype=flow.bfloat16) + size).item() == 1)

    update = given_number(update)
    require(update > 0, "Give a positive size.")
    require(
        not math.isclose(update, 2**-7, rel_tol=0.03),
        "That is the whole gap to the next number. A sum rounds to the nearer of the two.",
    )
    require(not 1 < update < 1.01, "That looks like a weight. Give the size of the update alone.")
    require(is_lost(update * 0.97), f"1 + {update:.3g} is no longer 1 in bfloat16. Go lower.")
    require(
        not is_lost(update * 1.03),
        f"{update:.3g} is lost, but so are larger updates. How far above 1 is the next number?",
    )
    return "A bfloat16 weight ignores an update of up to 0.4% of its size."


@exercise
def check_master_loop(descend: Callable[..., flow.Tensor]) -> str:
    """Gradient descent that computes in float16 and accumulates in float32."""
    seen: list[float] = []

    def run(start: float, slope: Callable[[float], float], lr: float, steps: int) -> float:
        def gradient_at(weight: flow.Tensor) -> flow.Tensor:
            kind = getattr(weight, "dtype", type(weight).__name__)
            require(kind is flow.float16, f"`gradient_at` was given {kind}, not a float16 tensor.")
            seen.append(weight.item())
            return flow.tensor(slope(weight.item()), dtype=flow.float16)

        result = descend(flow.tensor(start), gradient_at, lr, steps)
        require(result is not None, "`descend` returns nothing. Return the weight.")
        return given_number(result)

    # The tolerances leave room for one rounding to float16, at the very end.
    final = run(start=1.0, slope=lambda weight: 1, lr=1e-4, steps=100)
    require(len(seen) == 100, f"100 steps need 100 calls of `gradient_at`, not {len(seen)}.")
    require(
        final != 1,
        "After 100 steps of 0.0001 the result is still 1. In float16, 1 − 0.0001 rounds to 1.",
    )
    require(math.isclose(final, 0.99, abs_tol=5e-4), f"The weight ends at {final:.4f}, not 0.99.")
    require(
        len(set(seen)) > 1,
        "The master moves, but `gradient_at` saw the same weight every time. Cast in each step.",
    )
    final = run(start=2.0, slope=lambda weight: weight, lr=0.1, steps=10)
    require(
        math.isclose(final, 2 * 0.9**10, rel_tol=2e-3),
        f"Where the gradient equals the weight, 10 steps from 2 with `lr=0.1` end at {final:.4f}, "
        f"not {2 * 0.9**10:.4f}.",
    )
    final = run(start=0.0, slope=lambda weight: 1e-4, lr=1e-4, steps=100)
    require(
        math.isclose(final, -1e-6, rel_tol=0.05),
        f"Almost. With a gradient of 0.0001, 100 steps from 0 end at {final:.2g}, not -1e-06. In "
        "float16, `lr * gradient` would underflow: widen the gradient first.",
    )
    # 1.0007 rounds up to float16, and 1.0004 down, so a cast at the very end does not hide this.
    final = run(start=1.0003, slope=lambda weight: -1, lr=1e-4, steps=4)
    require(
        final > 1.0005,
        f"Almost. Four steps of 0.0001 up from 1.0003 end at {final:.4f}, not 1.0007. The master "
        "was rounded to float16 before the first step: cast only the copy.",
    )
    return "The passes run in float16, and the small updates add up all the same."
