"""The exercises of "fp8, and why it needs a scale"."""

from collections.abc import Callable

import numpy as np

import amptutor as flow
from amptutor.formats.dtypes import HostArray
from amptutor.lessons.checking import exercise, given_as, require
from amptutor.lessons.round_trips import (
    gaussian,
    relative_error,
    require_e4m3,
    require_full_window,
    tried,
)


@exercise
def check_round_trip(round_trip: Callable[..., flow.Tensor]) -> str:
    """Current scaling in E4M3, with one scale for the tensor."""
    x = np.abs(gaussian(32, 32))
    cases = {
        "values near 1": (x, "Take the amax to 448, round, and divide by the same scale."),
        "values near 0.00001": (x * 1e-5, "Scale them up into the window before rounding."),
        "values near 0.000000001": (x * 1e-9, "Keep the floor under the amax as low as 1e-12."),
        "values near 10,000": (x * 1e4, "The amax must land on 448, and not above it."),
        "negative values": (-x, "The amax is the largest magnitude, whatever its sign."),
        "values up to 0": (x.min() - x, "Only a tensor of zeros has an amax of 0."),
        "values from 3 to 7": (x + 3, "The amax is measured from zero."),
    }
    for kind, (values, advice) in cases.items():
        result = tried(round_trip, values)
        error = relative_error(result, values)
        require(error < 0.04, f"For {kind}, the result is {error:.0%} off, and not 3%. {advice}")
        require_e4m3(
            result.reshape(1, -1),
            f"For {kind}, the result has more different values than E4M3 has under one scale. "
            "Either `to_e4m3` did not round it, or parts of it have scales of their own.",
        )
    require_full_window(round_trip)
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
    quantizer = recipe.input or flow.amp.Quantizer("e4m3", scale=None)
    require(
        quantizer.scale == "delayed" and not recipe.exclude,
        "Keep delayed scaling for the layer's input: the task is to make it safe.",
    )
    require(
        quantizer.format == "e4m3",
        "Keep E4M3 for the input. Delayed scaling fills any format's window to the top, so another "
        "format changes the precision of every step, and makes no room.",
    )
    weight = flow.tensor(np.eye(64, dtype=np.float32))

    def error_in_step(x: HostArray) -> float:
        with flow.amp.use_recipe(recipe):
            return relative_error(flow.nn.functional.linear(flow.tensor(x), weight).numpy(), x)

    x = gaussian(64, 64)
    _, ordinary, spike = error_in_step(x), error_in_step(x), error_in_step(30 * x)
    rounding = relative_error(flow.amp.quantize(flow.tensor(x), "fp8_tensorwise").numpy(), x)
    require(
        ordinary < 1.25 * rounding,
        f"An ordinary step is now {ordinary:.0%} off. Room at the top of the window is taken from "
        "its bottom, where values are flushed.",
    )
    require(
        spike < 1.1 * ordinary,
        f"The spike is still clipped: it is {spike:.1%} off, and an ordinary step {ordinary:.1%}. "
        "How many powers of two does a factor of 30 need?",
    )
    return "The spike fits, and the ordinary steps have lost next to nothing."
