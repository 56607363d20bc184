"""One operand of a matmul under a recipe: its blocks, their scales, and what is lost.

Every number comes from the ops that a training step runs.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from amptutor.amp.recipes.recipe import OPERANDS, Recipe
from amptutor.formats.dtypes import HostArray, float32, int64
from amptutor.formats.quantizer import Quantizer, block_shape, depends_on_axis, stored_bytes
from amptutor.frontend import creation, tracing
from amptutor.frontend.dispatch import apply
from amptutor.ir.op import Op
from amptutor.observe.delayed_scales import CLIPS_ABOVE
from amptutor.ops import quantizing


@dataclass(frozen=True, eq=False)
class LayerOperand:
    """A tensor as a matrix, with all its leading axes as rows, before any recipe has touched it."""

    matrix: HostArray  # in float32
    name: str  # a field of `Recipe`
    layer: str = ""  # the op's name; empty for a tensor that comes from no graph
    recipe: Recipe | None = None  # the one that the graph applies to this layer
    history: HostArray | None = None  # its earlier amaxes, if the graph keeps them
    loss_scale: float = 1.0  # what a gradient has been multiplied by


class Outlier(NamedTuple):
    row: int
    column: int
    value: float


class Losses(NamedTuple):
    flushed: int
    clipped: int
    total: int  # the values that could be lost: all but zeros, inf and NaN


def _run(op: Op, x: HostArray, **arguments: Any) -> HostArray:
    with tracing.outside_regions():
        return apply(op, x=creation.tensor(x, float32), **arguments).numpy()


def _finite_magnitudes(x: HostArray) -> HostArray:
    return np.where(np.isfinite(x), np.abs(x), 0)


@dataclass(frozen=True, eq=False)
class QuantizedOperand:
    """The added outlier is in no count and no error: the question is what the others pay for it."""

    operand: LayerOperand
    recipe: Recipe
    outlier: Outlier | None = None

    @property
    def quantizer(self) -> Quantizer | None:
        quantizer: Quantizer | None = getattr(self.recipe, self.operand.name)
        return quantizer

    @property
    def axis(self) -> int:
        return OPERANDS[self.operand.name].axis

    @property
    def is_rotated(self) -> bool:
        return self.recipe.hadamard and OPERANDS[self.operand.name].matmul == "grad_weight"

    def _rotated(self, matrix: HostArray) -> HostArray:
        return _run(quantizing.rotate, matrix) if self.is_rotated else matrix

    @cached_property
    def given(self) -> HostArray:
        """The matrix with the outlier in it."""
        matrix = self.operand.matrix.copy()
        if self.outlier is not None:
            matrix[self.outlier.row, self.outlier.column] = self.outlier.value
        return matrix

    @cached_property
    def values(self) -> HostArray:
        """What the quantizer gets. A rotation pads the rows to a multiple of 16."""
        return self._rotated(self.given)

    @property
    def has_own_history(self) -> bool:
        history = self.operand.history
        return history is not None and bool(history.any()) and not self.is_rotated

    @cached_property
    def earlier_amax(self) -> float:
        """For delayed scaling. Without a history, earlier steps were this, less the outlier."""
        if self.operand.history is not None and self.has_own_history:
            return float(self.operand.history[: self.recipe.history_length].max())
        return float(_finite_magnitudes(self._rotated(self.operand.matrix)).max())

    def _arguments(self, quantizer: Quantizer) -> dict[str, Any]:
        arguments = {"quantizer": quantizer, "axis": self.axis}
        if quantizer.scale == "delayed":
            history = creation.tensor([self.earlier_amax], float32)
            arguments |= {"history": history, "margin": self.recipe.margin}
        return arguments

    @cached_property
    def quantized(self) -> HostArray:
        if self.quantizer is None:
            return self.values
        arguments = self._arguments(self.quantizer)
        if self.quantizer.is_stochastic:  # A fixed draw, which leaves the user's generator alone.
            zero = creation.tensor(0, int64)
            arguments |= {"seed": zero, "step": zero, "stream": 0}
        return _run(quantizing.quantize, self.values, dtype=float32, **arguments)

    @cached_property
    def block(self) -> tuple[int, int]:
        """Its rows and columns, as the matrix is shown."""
        quantizer = self.quantizer or Quantizer("e4m3")
        order = -1 if self.axis == 0 and depends_on_axis(quantizer) else 1
        height, width = block_shape(quantizer, *self.values.shape[::order])[::order]
        return height, width

    def _for_each_block(self, part: str) -> HostArray:
        quantizer = self.quantizer or Quantizer("tf32", scale=None)
        return _run(quantizing.block_scales, self.values, part=part, **self._arguments(quantizer))

    @cached_property
    def amaxes(self) -> HostArray:
        return self._for_each_block("amax")

    @cached_property
    def scales(self) -> HostArray:
        """What each block is multiplied by."""
        return self._for_each_block("multiplier")

    def _spread(self, by_block: HostArray) -> HostArray:
        rows, columns = map(np.arange, self.values.shape)
        return by_block[np.ix_(rows // self.block[0], columns // self.block[1])]

    @cached_property
    def counted(self) -> HostArray:
        mask: HostArray = np.isfinite(self.values) & (self.values != 0)
        if self.outlier is not None and not self.is_rotated:
            mask[self.outlier.row, self.outlier.column] = False
        return mask

    @cached_property
    def flushed(self) -> HostArray:
        mask: HostArray = (self.quantized == 0) & (self.values != 0)
        return mask

    @cached_property
    def clipped(self) -> HostArray:
        """Times their scale, these lie beyond the format's largest number."""
        if self.quantizer is None:
            return np.zeros(self.values.shape, bool)
        limits = self.quantizer.elements.largest * CLIPS_ABOVE / self.scales.astype(np.float64)
        return _finite_magnitudes(self.values) > self._spread(limits)

    def losses(self, within: HostArray | bool = True) -> Losses:
        counted = self.counted & within
        masks = (self.flushed & counted, self.clipped & counted, counted)
        return Losses(*(int(np.count_nonzero(mask)) for mask in masks))

    @cached_property
    def peak(self) -> tuple[int, int]:
        """The place of the outlier, or else of the largest magnitude."""
        if self.outlier is not None:
            return self.outlier.row, self.outlier.column
        row, column = np.unravel_index(_finite_magnitudes(self.values).argmax(), self.values.shape)
        return int(row), int(column)

    @property
    def peak_block(self) -> HostArray:
        """Which values are in one block with the peak."""
        is_chosen = np.zeros(self.scales.shape, bool)
        is_chosen[self.peak[0] // self.block[0], self.peak[1] // self.block[1]] = True
        return self._spread(is_chosen)

    @cached_property
    def read_back(self) -> HostArray:
        """`quantized` with any rotation undone, to be compared with `given`."""
        if not self.is_rotated:
            return self.quantized
        rotation = self._rotated(np.eye(quantizing.HADAMARD_SIZE)).astype(np.float64)
        groups = self.quantized.reshape(-1, len(rotation), self.given.shape[1])
        with np.errstate(invalid="ignore"):
            restored: HostArray = (rotation.T @ groups).reshape(self.values.shape)
        return restored[: len(self.given)]

    @cached_property
    def error(self) -> float:
        """The L2 distance from the given values, relative to their norm."""
        return self._error(np.isfinite(self.read_back))

    @property
    def error_of_mixed(self) -> float:
        """That of the values which a rotation mixes with the outlier."""
        (row, column), size = self.peak, quantizing.HADAMARD_SIZE
        is_mixed = np.zeros(self.given.shape, bool)
        is_mixed[row - row % size :][:size, column] = True
        return self._error(is_mixed & np.isfinite(self.read_back))

    def _error(self, is_counted: HostArray) -> float:
        if self.outlier is not None:
            is_counted[self.outlier[:2]] = False
        given = self.given[is_counted].astype(np.float64)
        norm = np.linalg.norm(given)
        return float(np.linalg.norm(self.read_back[is_counted] - given) / norm) if norm else 0.0

    @property
    def bits_per_value(self) -> float | None:
        """With the scales, as hardware would store it."""
        if self.quantizer is None:
            return None
        rows, length = self.values.shape[:: -1 if self.axis == 0 else 1]
        return 8 * sum(stored_bytes(self.quantizer, rows, length)) / self.given.size
