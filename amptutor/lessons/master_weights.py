"""The exercises on master weights."""

import math
from collections.abc import Callable

import amptutor as flow
from amptutor.lessons.checking import exercise, given_as, require


@exercise
def check_lost_update(update: float) -> str:
    """The largest number that, added to a bfloat16 1, leaves it 1."""

    def is_lost(size: float) -> bool:
        return bool((flow.tensor(1.0, dtype=flow.bfloat16) + size).item() == 1)

    require(update > 0, "Give a positive size.")
    require(
        not math.isclose(update, 2**-7, rel_tol=0.03),
        "That is the whole gap to the next number. A sum rounds to the nearer of the two.",
    )
    require(is_lost(update * 0.97), f"1 + {update:.3g} is no longer 1 in bfloat16. Go lower.")
    require(
        not is_lost(update * 1.03),
        f"{update:.3g} is lost, but so are larger updates. How far above 1 is the next number?",
    )
    return "A bfloat16 weight ignores an update of up to 0.4% of its size."


@exercise
def check_master_loop(descend: Callable[..., flow.Tensor]) -> str:
    """Gradient descent that computes in float16 and accumulates in float32."""
    seen = []

    def run(start: float, slope: float, lr: float) -> float:
        def gradient_at(weight: flow.Tensor) -> flow.Tensor:
            require(weight.dtype is flow.float16, f"`gradient_at` was given {weight.dtype}.")
            seen.append(weight.item())
            return flow.tensor(slope, dtype=flow.float16)

        result = descend(flow.tensor(start), gradient_at, lr, 100)
        return float(given_as(result, flow.Tensor, "a tensor").item())

    final = run(start=1.0, slope=1.0, lr=1e-4)
    require(
        final != 1,
        "After 100 steps of 0.0001 the weight is still 1: each difference is rounded to float16.",
    )
    require(math.isclose(final, 0.99, abs_tol=1e-3), f"The weight ends at {final:.4f}, not 0.99.")
    require(
        len(set(seen)) > 1,
        "The master moves, but `gradient_at` saw the same weight every time. Cast in each step.",
    )
    require(
        math.isclose(run(start=0.0, slope=1e-4, lr=1e-4), -1e-6, rel_tol=0.01),
        "Almost. With a gradient of 0.0001, `lr * gradient` underflows in float16 before it "
        "reaches the master. Widen the gradient first.",
    )
    return "The passes run in float16, and the small updates add up in float32."
