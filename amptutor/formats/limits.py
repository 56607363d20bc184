"""A dtype's range and precision, under the names that PyTorch gives them."""

import math
from dataclasses import dataclass

from amptutor.formats.dtypes import DType, check_dtype, float32


@dataclass(init=False)
class finfo:
    """The limits of a floating dtype. `min` is the most negative number, and `tiny` the smallest
    normal one.

    Inside `build` a tensor still has the dtype from before coloring. To get the limits that AMP
    imposes there, name the half dtype.
    """

    dtype: str
    bits: int
    eps: float
    max: float
    min: float
    tiny: float
    smallest_normal: float
    resolution: float

    def __init__(self, type: DType = float32) -> None:
        if not check_dtype(type).is_floating_point:
            raise TypeError(f"finfo needs a floating-point dtype, but got {type}.")
        limits = type.format
        self.dtype, self.bits, self.eps = str(type), 8 * type.itemsize, limits.epsilon
        self.max, self.min = limits.largest, -limits.largest
        self.tiny = self.smallest_normal = limits.smallest_normal
        self.resolution = 10.0 ** math.ceil(math.log10(limits.epsilon))
