"""What a recipe does to one linear layer: each matmul, beside the same one unquantized.

Both get the same operands, so the error is this layer's own, whatever came before it. Diagnosis and
the table of recipes both measure with this, for a graph and for a PyTorch model.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from amptutor.amp.recipes.recipe import OPERANDS, Recipe, quantizers_of
from amptutor.formats.dtypes import HostArray, float32, float64, int64
from amptutor.frontend import Tensor, creation, tracing
from amptutor.frontend.dispatch import apply
from amptutor.observe.operands import LayerOperands
from amptutor.ops import quantizing

# A result's column is huge from this many times the median norm. Units that seldom fire spread a
# gradient's columns widely in any run.
_HUGE_IN_OUTPUT, _HUGE_IN_GRADIENT = 30, 1000


class Limits(NamedTuple):
    """Relative errors. Training averages a gradient's noise over steps, and so bears more of it."""

    usual: float  # Rounding alone stays under this, so more means that values are lost.
    output: float
    gradient: float


def limits_of(recipe: Recipe, matmul: str) -> Limits:
    """By the coarser format of that matmul's operands."""
    own = (q for name, q in quantizers_of(recipe).items() if OPERANDS[name].matmul == matmul)
    bits = min((quantizer.elements.bits for quantizer in own), default=32)
    if bits <= 4:
        return Limits(usual=0.4, output=0.5, gradient=0.7)
    if bits <= 8:
        return Limits(usual=0.15, output=0.3, gradient=0.6)
    return Limits(usual=0.02, output=0.04, gradient=0.1)


@dataclass(frozen=True)
class MatmulError:
    """One of a layer's three matmuls under a recipe."""

    layer: str  # as `Recipe.exclude` takes it
    op: str  # the name of this call of it
    matmul: str  # "output", "grad_input" or "grad_weight"
    error: float  # relative to the same matmul of unquantized operands
    limit: float  # what the recipe's format is allowed
    usual: float  # what its rounding alone stays under
    operand: str  # the field of `Recipe` whose quantization costs the most
    flushed: float  # the share of that operand's nonzero values that become zero
    clipped: float  # the share of them that lie above the largest value that is kept
    amax: float  # that operand's largest magnitude
    median: float  # and the median of those that are not zero

    @property
    def is_over_limit(self) -> bool:
        return not self.error <= self.limit


def _row_squares(matrix: HostArray) -> HostArray:
    squares: HostArray = np.einsum("ij,ij->i", matrix, matrix)
    return squares


def _distance(result: HostArray, exact: HostArray, *, by_sample: bool) -> float:
    """The L2 distance from `exact`, relative to its norm.

    One huge sample would hide that all others are lost. So `by_sample` also measures with each row
    shrunk to the norm of a smallish one, and takes the larger of the two.
    """
    errors, sizes = _row_squares(result - exact), _row_squares(exact)
    if not sizes.any():
        return float(errors.any())
    error = errors.sum() / sizes.sum()
    if by_sample:
        weights = 1 / np.maximum(sizes, np.quantile(sizes[sizes > 0], 0.25))
        error = max(error, errors @ weights / (sizes @ weights))
    return math.sqrt(error)


def _error(result: HostArray, exact: HostArray, *, is_forward: bool) -> float:
    """One huge feature would hide the others too. So this also measures without such columns."""
    error, sizes = _distance(result, exact, by_sample=is_forward), _row_squares(exact.T)
    if not sizes.any():
        return error
    factor = _HUGE_IN_OUTPUT if is_forward else _HUGE_IN_GRADIENT
    usual = sizes <= factor**2 * np.median(sizes[sizes > 0])
    if usual.all():
        return error
    return max(error, _distance(result[:, usual], exact[:, usual], by_sample=is_forward))


def _quantized(x: Tensor, operand: str, recipe: Recipe, history: HostArray | None) -> Tensor:
    quantizer, arguments = getattr(recipe, operand), dict[str, Any]()
    if quantizer is None:
        return x
    if quantizer.is_stochastic:  # A key of its own leaves the user's random numbers as they were.
        zero = creation.tensor(0, int64)
        arguments |= {"seed": zero, "step": zero, "stream": list(OPERANDS).index(operand)}
    if quantizer.scale == "delayed":
        amaxes = np.abs(x.numpy()).max().reshape(1) if history is None else history
        arguments |= {"history": creation.tensor(amaxes, float32), "margin": recipe.margin}
    axis = OPERANDS[operand].axis
    return apply(
        quantizing.quantize, x=x, quantizer=quantizer, axis=axis, dtype=float32, **arguments
    )


def _before_and_after(
    layer: LayerOperands, operand: str, recipe: Recipe
) -> tuple[HostArray, HostArray]:
    """With the summed axis last. An inf or NaN is no fault of a recipe's, and counts as zero."""
    matmul, name, axis = OPERANDS[operand]
    values = layer.tensors[name]
    with tracing.outside_regions():
        x = creation.tensor(np.where(np.isfinite(values), values, 0), float32)
        if matmul == "grad_weight" and recipe.hadamard:
            x = apply(quantizing.rotate, x=x)
        quantized = _quantized(x, operand, recipe, layer.histories.get(operand))
    before, after = (np.asarray(each.numpy(), float64.numpy) for each in (x, quantized))
    return (before, after) if axis else (before.T, after.T)


def _measure(layer: LayerOperands, matmul: str, recipe: Recipe) -> MatmulError:
    names = [name for name, operand in OPERANDS.items() if operand.matmul == matmul]
    pairs = [_before_and_after(layer, name, recipe) for name in names]
    (left, narrow_left), (right, narrow_right) = pairs
    exact, is_forward = left @ right.T, matmul == "output"
    error, *alone = (
        _error(a @ b.T, exact, is_forward=is_forward)
        for a, b in ((narrow_left, narrow_right), (narrow_left, right), (left, narrow_right))
    )
    worse = int(alone[1] > alone[0] or getattr(recipe, names[0]) is None)
    before, after = pairs[worse]
    sizes, kept = np.abs(before[before != 0]), np.abs(after[before != 0])
    top = kept.max(initial=0) * (1 + getattr(recipe, names[worse]).elements.epsilon) or math.inf
    limits, count = limits_of(recipe, matmul), sizes.size or 1
    return MatmulError(
        layer=layer.name,
        op=layer.paths[0],
        matmul=matmul,
        error=error,
        limit=limits.output if is_forward else limits.gradient,
        usual=limits.usual,
        operand=names[worse],
        flushed=int(np.count_nonzero(kept == 0)) / count,
        clipped=int(np.count_nonzero(sizes > top)) / count,
        amax=float(sizes.max(initial=0)),
        median=float(np.median(sizes)) if sizes.size else 0.0,
    )


def measure_layer(layer: LayerOperands, recipe: Recipe) -> list[MatmulError]:
    """Each matmul that ran and has a quantized operand.

    Delayed scaling goes by the layer's histories or, where it has none, by this step's own amax.
    """
    if not all(tensor.size for tensor in layer.tensors.values()):
        return []
    quantized = {OPERANDS[name].matmul for name in quantizers_of(recipe)}
    return [_measure(layer, matmul, recipe) for matmul in layer.matmuls if matmul in quantized]


def excess(entry: MatmulError) -> float:
    """Orders errors that have different limits. At 100% all is lost, so more counts no more."""
    return min(entry.error, 1) / entry.limit
