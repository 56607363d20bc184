"""A matmul whose operands are buffers with tables of offsets."""

from typing import NamedTuple

import numpy as np

from amptutor.backends.numba.jobs import (
    HostAddress,
)
from amptutor.formats.dtypes import HostArray


class IndexedMatrices(NamedTuple):
    """Element (i, j) of matrix m is at `m * step + first[i] + second[j]`, counted from `start`."""

    start: HostAddress
    step: int
    first: HostArray
    second: HostArray


class TiledMatmul(NamedTuple):
    batch: int
    left: IndexedMatrices  # rows by depth
    right: IndexedMatrices  # depth by columns
    target_rows: HostArray  # Its columns are neighbors.
    target_step: int
    bias: HostAddress | None = None
    bias_step: int = 0

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Rows, depth and columns."""
        return len(self.left.first), len(self.right.first), len(self.right.second)


def line(length: int, stride: int) -> HostArray:
    return np.arange(length, dtype=np.int64) * stride
