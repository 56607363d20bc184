"""The exercises of "fp8, and why it needs a scale"."""

from collections.abc import Callable

import numpy as np

import amptutor as flow
from amptutor.formats.dtypes import HostArray
from amptutor.lessons.checking import exercise, given_as, require
from amptutor.lessons.round_trips import gaussian, relative_error, require_e4m3, tried


@exercise
def check_round_trip(round_trip: Callable[..., flow.Tensor]) -> str:
    """Current scaling in E4M3, with one scale for the tensor."""
    x = np.abs(gaussian(32, 32))
    cases = {
        "values near 1": (x, "Take the amax to 448, round, and divide by the same scale."),
        "values near 0.00001": (x * 1e-5, "Scale them up into the window before rounding."),
        "values near 10,000": (x * 1e4, "The amax must land on 448, and not above it."),
        "negative values": (-x, "The amax is the largest magnitude, whatever its sign."),
    }
    for kind, (values, advice) in cases.items():
        result = tried(round_trip, values)
        error = relative_error(result, values)
        require(error < 0.04, f"For {kind}, the result is {error:.0%} off, and not 3%. {advice}")
        require_e4m3(result.reshape(1, -1))
    wide = np.geomspace(1, 1 / 8000, 256, dtype=np.float32).reshape(16, 16)
    require(
        np.abs(tried(round_trip, wide) / wide - 1).max() < 0.07,
        "Values 8,000 times smaller than the amax lose digits, though the window has room for "
        "them. Put the amax at its top, 448.",
    )
    require(
        not tried(round_trip, np.zeros_like(x)).any(),
        "A tensor of zeros does not come back as zeros. Its amax is 0: keep the scale finite.",
    )
    return "Tiny or huge, a tensor now comes back about 3% off."


@exercise
def check_spike(recipe: flow.amp.Recipe | str) -> str:
    """Delayed scaling that bears a step with 30 times the usual input."""
    recipe = flow.amp.Recipe.preset(recipe) if isinstance(recipe, str) else recipe
    recipe = given_as(recipe, flow.amp.Recipe, "a `Recipe`")
    require(
        recipe.input is not None and recipe.input.scale == "delayed" and not recipe.exclude,
        "Keep delayed scaling for the layer's input: the task is to make it safe.",
    )
    weight = flow.tensor(np.eye(64, dtype=np.float32))

    def error_in_step(x: HostArray) -> float:
        with flow.amp.use_recipe(recipe):
            return relative_error(flow.nn.functional.linear(flow.tensor(x), weight).numpy(), x)

    x = gaussian(64, 64)
    _, ordinary, spike = error_in_step(x), error_in_step(x), error_in_step(30 * x)
    require(
        ordinary < 0.06,
        f"An ordinary step is now {ordinary:.0%} off. Room at the top of the window is taken from "
        "its bottom, where values are flushed.",
    )
    require(
        spike < 1.1 * ordinary,
        f"The spike is still clipped: it is {spike:.1%} off, and an ordinary step {ordinary:.1%}. "
        "How many powers of two does a factor of 30 need?",
    )
    return "The spike fits, and the ordinary steps have lost next to nothing."
