"""What the checks of a learner's own quantizer share."""

from collections.abc import Callable

import numpy as np

import amptutor as flow
from amptutor.formats.dtypes import HostArray
from amptutor.lessons.checking import require, returned_tensor


def gaussian(*shape: int) -> HostArray:
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def relative_error(result: HostArray, exact: HostArray) -> float:
    return float(np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact))


def tried(round_trip: Callable[..., flow.Tensor], values: HostArray) -> HostArray:
    try:
        result = returned_tensor(round_trip(flow.tensor(values)), "round_trip").float().numpy()
    except ZeroDivisionError:  # A scale in Python raises where one in a tensor gives NaN.
        return np.full_like(values, np.nan)
    require(result.shape == values.shape, f"The shape {values.shape} became {result.shape}.")
    return result


def require_e4m3(blocks: HostArray, mistake: str) -> None:
    """Each row shares a scale, so it can hold only eight magnitudes in each octave."""
    for block in np.abs(blocks):
        require(len(np.unique(block[block > 0.51 * block.max()])) <= 8, mistake)


def require_full_window(round_trip: Callable[..., flow.Tensor]) -> None:
    """Only a scale made from the amax suits both many values near it and one alone."""
    for large in (np.s_[0, 0], np.s_[:, ::2]):
        values = np.tile(np.geomspace(1 / 4000, 1 / 8000, 256, dtype=np.float32), (256, 1))
        values[large] = 1
        result = tried(round_trip, values)
        require(
            np.abs(result / values - 1).max() < 0.07,
            "Values 8,000 times smaller than the amax lose digits, or the largest are clipped, "
            "though the window has room for both. Put the amax at its top, 448.",
        )
