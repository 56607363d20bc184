"""The exercises of "Outliers and blocks"."""

from collections.abc import Callable

import numpy as np

import amptutor as flow
from amptutor.formats.quantizer import block_shape, stored_bytes
from amptutor.lessons.checking import exercise, given_as, require
from amptutor.lessons.round_trips import (
    gaussian,
    relative_error,
    require_e4m3,
    require_full_window,
    tried,
)


@exercise
def check_rowwise(round_trip: Callable[..., flow.Tensor]) -> str:
    """Current scaling in E4M3, with a scale for each row."""
    x = gaussian(256, 256)  # Square, so that a scale on the wrong axis runs, and can be told why.
    result = tried(round_trip, x)
    error = relative_error(result, x)
    require(
        error < 0.04,
        f"Ordinary values come back {error:.0%} off, and not 3%. Take each row's amax to 448, and "
        "round. Scale back by the same number.",
    )
    x[0, 0] = -1e8
    result = tried(round_trip, x)
    require(
        relative_error(result[1:, 1:], x[1:, 1:]) < 0.04,
        "An outlier in the first row still spoils the other rows. Take an amax for each row.",
    )
    require(
        relative_error(result[1:, 0], x[1:, 0]) < 0.04,
        "The outlier spoils its column, so the scales are the columns'. Reduce over `dim=1`, with "
        "`keepdim=True`.",
    )
    require(
        relative_error(result[0], x[0]) < 0.07,
        "A negative outlier is clipped. The amax is the largest magnitude, whatever its sign.",
    )
    require_e4m3(
        result,
        "A row has more different values than E4M3 has under one scale. Either `to_e4m3` did not "
        "round it, or parts of it have scales of their own.",
    )
    require_full_window(round_trip)
    x[1] *= 1e-9
    require(
        relative_error(tried(round_trip, x)[1], x[1]) < 0.04,
        "A row of tiny values is flushed. Scale it up too: keep the floor under the amax as low "
        "as 1e-12.",
    )
    x[1] = 0
    require(
        not tried(round_trip, x)[1].any(),
        "A row of zeros does not come back as zeros. Its amax is 0: keep the scale finite.",
    )
    return "The outlier now costs only its own row."


@exercise
def check_quantizer(quantizer: flow.amp.Quantizer) -> str:
    """Few values lost to an outlier in every row, with few bits."""
    quantizer = given_as(quantizer, flow.amp.Quantizer, "a `Quantizer`")
    x = gaussian(64, 256)
    x[:, 0] = 1e7
    require(
        block_shape(quantizer, *x.shape)[1] >= 8,
        "Keep blocks at least 8 long. A matmul sums along the row, and needs runs with one scale.",
    )
    bits = 8 * sum(stored_bytes(quantizer, *x.shape)) / x.size
    require(
        bits <= 8.5,
        f"That stores {bits:.3g} bits for each value. Use fewer scales, or smaller ones.",
    )
    seen = flow.amp.quantize(flow.tensor(x), quantizer).numpy()
    require(
        relative_error(seen[:, 0], x[:, 0]) < 0.25,
        "The outliers themselves are clipped, and the model needs them. Choose another scale.",
    )
    flushed = np.mean(seen[:, 1:] == 0)
    require(
        flushed < 0.15,
        f"{flushed:.0%} of the other values are flushed. How many of them share a scale with an "
        "outlier, and how narrow is the format's window?",
    )
    return f"{flushed:.0%} of the other values are flushed, at {bits:.3g} bits for each value."
