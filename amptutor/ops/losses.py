"""Losses. They are black: a sum over a batch, or a log of a small number, needs float32."""

import math
from typing import NamedTuple

from amptutor.formats.dtypes import DType
from amptutor.ir.op import Call, Lowering, Op, Trait, floating, promoted
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.strides import broadcast_shapes
from amptutor.ops.activations import log_probabilities, logistic
from amptutor.ops.registry import define, register
from amptutor.support.checks import check_choice, check_number

REDUCTIONS = ("mean", "sum", "none")
DIVERGENCE_REDUCTIONS = (*REDUCTIONS, "batchmean")


def reduce_losses(losses: Lazy, reduction: str, count: Lazy | int | None = None) -> Lazy:
    if check_choice("reduction", reduction, REDUCTIONS) == "none":
        return losses
    if not losses.size:
        raise ValueError("the batch is empty, so it has no loss. Pass at least one example.")
    total = losses.sum()
    return total if reduction == "sum" else total / (losses.size if count is None else count)


def loss_share(grad: Lazy, reduction: str, count: Lazy | int) -> Lazy:
    """The gradient that reaches each element's loss."""
    return grad / count if reduction == "mean" else grad


def check_same_shape(x: Lazy, target: Lazy) -> None:
    # PyTorch broadcasts with a warning, and (N, 1) against (N,) then trains on nonsense.
    if x.shape != target.shape:
        raise ValueError(
            f"the prediction has shape {x.shape} but the target {target.shape}. "
            "Make them equal with reshape, squeeze or expand."
        )


class _Targets(NamedTuple):
    axis: int
    mass: Lazy  # shaped like the scores: how much each class counts for each example
    total: Lazy  # the mass summed over classes, with that axis kept
    divisor: Lazy | int  # of a mean
    keeps_axis: bool = False  # whether the labels have the classes' axis, with length 1


def _labels(x: Lazy, target: Lazy, axis: int) -> Lazy:
    """The labels, with length 1 along the classes. As in OneFlow, they may come that way."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    column = (*before, 1, *after)
    if target.shape == x.shape != column:
        raise TypeError(
            "the target has an entry for each class. If it is one-hot, make labels of it with "
            f"argmax({axis}). cross_entropy also takes it as probabilities, if they are floats."
        )
    if target.shape not in (before + after, column):
        raise ValueError(
            f"scores of shape {x.shape} need labels of shape {before + after}, one for each "
            f"example, but got {target.shape}."
        )
    if not target.dtype.is_integer:
        raise TypeError("class labels must be integers. Convert them with .long() or .astype(int).")
    return target.reshape(column)


def _targets(
    x: Lazy, target: Lazy, weight: Lazy | None, ignore_index: int, label_smoothing: float
) -> _Targets:
    if not x.ndim:
        raise ValueError("expected scores of shape (batch, classes), but got a scalar.")
    axis = min(1, x.ndim - 1)
    classes = x.shape[axis]
    if not classes:
        raise ValueError(f"scores of shape {x.shape} have no classes. Check the last layer's size.")
    class_weight = x.constant(1)
    if weight is not None:
        if weight.shape != (classes,):
            raise ValueError(f"weight must have shape ({classes},), one entry for each class.")
        class_weight = weight.reshape((classes,) + (1,) * (x.ndim - axis - 1))
    smoothing = check_number("label_smoothing", label_smoothing, at_least=0, at_most=1)

    if target.dtype.is_floating_point and target.shape == x.shape:
        mass = (target.to(x.dtype) * (1 - smoothing) + smoothing / classes) * class_weight
        return _Targets(axis, mass, mass.sum(axis, keep=True), x.size // classes)
    labels = _labels(x, target, axis)
    counted = labels.differs(ignore_index)
    labels.require(
        ~counted | ((labels >= 0) & (labels < classes)),
        f"labels must be from 0 to {classes - 1} for {classes} classes, but got {{value}}. "
        "Check the labels and the size of the last layer.",
    )
    mass = (x.positions(axis).equals(labels) & counted).to(x.dtype)
    if weight is None:
        total = counted.to(x.dtype)
    else:
        mass = mass * class_weight
        total = mass.sum(axis, keep=True)
    count = total.sum()
    if smoothing:
        mass = mass * (1 - smoothing) + where(counted, class_weight * (smoothing / classes), 0)
        total = mass.sum(axis, keep=True)
    return _Targets(axis, mass, total, count, keeps_axis=target.ndim == x.ndim)


def _negative_likelihood(log_probability: Lazy, targets: _Targets, reduction: str) -> Lazy:
    # A class that is ruled out with -inf, and is not the target, must not give 0 * inf.
    terms = where(targets.mass.equals(0), 0, -targets.mass * log_probability)
    return reduce_losses(
        terms.sum(targets.axis, keep=targets.keeps_axis), reduction, targets.divisor
    )


def _example_share(grad: Lazy, targets: _Targets, reduction: str) -> Lazy:
    if reduction == "none":
        return grad if targets.keeps_axis else grad.unsqueeze(targets.axis)
    share = loss_share(grad, reduction, targets.divisor)
    # With every label ignored the mean is 0 / 0, and its gradient is 0.
    return (
        where(targets.divisor.equals(0), 0, share) if isinstance(targets.divisor, Lazy) else share
    )


def _cross_entropy_gradient(
    grad: Lazy,
    x: Lazy,
    target: Lazy,
    weight: Lazy | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Lazy:
    targets = _targets(x, target, weight, ignore_index, label_smoothing)
    predicted = log_probabilities(x, targets.axis).then("exp")
    return (predicted * targets.total - targets.mass) * _example_share(grad, targets, reduction)


def _soft_target_gradient(
    grad: Lazy, x: Lazy, target: Lazy, weight: Lazy | None, reduction: str, label_smoothing: float
) -> Lazy:
    # The loss is linear in the target, so its slope is the loss's term for a target of ones.
    targets = _targets(x, target.constant(1, shape=x.shape), weight, -1, 0.0)
    slope = -targets.mass * (1 - label_smoothing) * log_probabilities(x, targets.axis)
    return slope * _example_share(grad, targets, reduction)


def _scores_dtype(call: Call) -> DType:
    if not (dtype := promoted(call)).is_floating_point:
        raise TypeError("the scores must be floating point. Are scores and labels swapped?")
    return dtype


@define(
    "cross_entropy",
    traits=Trait.SATURATES | Trait.CLASS_LOSS,
    op_class="black",
    dtype=_scores_dtype,
    never_cast=("target",),
    gradients={"x": _cross_entropy_gradient, "target": _soft_target_gradient},
)
def cross_entropy(
    x: Lazy,
    target: Lazy,
    weight: Lazy | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Lazy:
    targets = _targets(x, target, weight, ignore_index, label_smoothing)
    return _negative_likelihood(log_probabilities(x, targets.axis), targets, reduction)


def _nll_gradient(
    grad: Lazy,
    input_shape: tuple[int, ...],
    target: Lazy,
    weight: Lazy | None,
    ignore_index: int,
    reduction: str,
) -> Lazy:
    targets = _targets(grad.constant(0, shape=input_shape), target, weight, ignore_index, 0.0)
    return -targets.mass * _example_share(grad, targets, reduction)


@define(
    "nll_loss",
    traits=Trait.CLASS_LOSS,
    op_class="black",
    dtype=_scores_dtype,
    never_cast=("target",),
    gradients={"x": _nll_gradient},
)
def nll_loss(x: Lazy, target: Lazy, weight: Lazy | None, ignore_index: int, reduction: str) -> Lazy:
    if x.ndim:
        _labels(x, target, min(1, x.ndim - 1))  # It takes no probabilities.
    return _negative_likelihood(x, _targets(x, target, weight, ignore_index, 0.0), reduction)


def _distance(name: str, loss: Lowering, slope: Lowering) -> Op:
    """A loss of x - target. `loss` and `slope` take that difference and `beta`."""

    def lower(x: Lazy, target: Lazy, reduction: str, beta: float = 0) -> Lazy:
        check_same_shape(x, target)
        return reduce_losses(loss(x - target, check_number("beta", beta, at_least=0)), reduction)

    def of_x(grad: Lazy, x: Lazy, target: Lazy, reduction: str, beta: float = 0) -> Lazy:
        gradient: Lazy = slope(x - target, beta) * loss_share(grad, reduction, x.size)
        return gradient

    def of_target(grad: Lazy, x: Lazy, target: Lazy, reduction: str, beta: float = 0) -> Lazy:
        return -of_x(grad, x, target, reduction, beta)

    gradients = {"x": of_x, "target": of_target}
    return register(name, lower, op_class="black", dtype=floating, gradients=gradients)


def _smooth_l1(error: Lazy, beta: float) -> Lazy:
    if not beta:
        return abs(error)
    return where(abs(error) < beta, 0.5 * error * error / beta, abs(error) - 0.5 * beta)


def _smooth_l1_slope(error: Lazy, beta: float) -> Lazy:
    if not beta:
        return where(error > 0, 1.0, where(error < 0, -1.0, 0.0))
    return (error / beta).maximum(-1).minimum(1)


mse_loss = _distance("mse_loss", lambda error, beta: error * error, lambda error, beta: 2 * error)
l1_loss = _distance("l1_loss", _smooth_l1, _smooth_l1_slope)
smooth_l1_loss = _distance("smooth_l1_loss", _smooth_l1, _smooth_l1_slope)


def _weighted(value: Lazy, weight: Lazy | None) -> Lazy:
    return value if weight is None else value * weight.expand(value.shape)


def _binary_share(slope: Lazy, grad: Lazy, weight: Lazy | None, reduction: str) -> Lazy:
    return _weighted(slope, weight) * loss_share(grad, reduction, slope.size)


@define(
    "binary_cross_entropy",
    op_class="black",
    dtype=floating,
    gradients={
        "x": lambda grad, x, target, weight, reduction: _binary_share(
            (x - target) / ((1 - x) * x).maximum(1e-12), grad, weight, reduction
        ),
        "target": lambda grad, x, weight, reduction: _binary_share(
            (-x).then("log1p") - x.then("log"), grad, weight, reduction
        ),
    },
)
def binary_cross_entropy(x: Lazy, target: Lazy, weight: Lazy | None, reduction: str) -> Lazy:
    """As in PyTorch, a log is at least -100, so a saturated probability gives a finite loss."""
    check_same_shape(x, target)
    # A NaN passes: it comes from an overflow, which is for the scaler to see.
    x.require(
        ~((x < 0) | (x > 1)),
        "probabilities must be from 0 to 1, but got {value}. "
        "For logits, use binary_cross_entropy_with_logits.",
    )
    of_true, of_false = x.then("log").maximum(-100), (-x).then("log1p").maximum(-100)
    return reduce_losses(_weighted((target - 1) * of_false - target * of_true, weight), reduction)


def _log_sigmoid(x: Lazy) -> Lazy:
    return x.minimum(0) - (-abs(x)).then("exp").then("log1p")


def _logits_gradient(
    grad: Lazy, x: Lazy, target: Lazy, weight: Lazy | None, pos_weight: Lazy | None, reduction: str
) -> Lazy:
    positive = _weighted(target, pos_weight)
    slope = (positive + (1 - target)) * logistic(x) - positive
    return _binary_share(slope, grad, weight, reduction)


@define(
    "binary_cross_entropy_with_logits",
    op_class="black",
    dtype=floating,
    gradients={
        "x": _logits_gradient,
        "target": lambda grad, x, weight, pos_weight, reduction: _binary_share(
            _log_sigmoid(-x) - _weighted(_log_sigmoid(x), pos_weight), grad, weight, reduction
        ),
    },
)
def binary_cross_entropy_with_logits(
    x: Lazy, target: Lazy, weight: Lazy | None, pos_weight: Lazy | None, reduction: str
) -> Lazy:
    check_same_shape(x, target)
    mass = _weighted(target, pos_weight) + (1 - target)
    return reduce_losses(_weighted((1 - target) * x - mass * _log_sigmoid(x), weight), reduction)


def _divergence_share(slope: Lazy, grad: Lazy, reduction: str) -> Lazy:
    count = math.prod(slope.shape[:1]) if reduction == "batchmean" else slope.size
    return slope * (grad / count if reduction.endswith("mean") else grad)


def _divergence_target_gradient(
    grad: Lazy, x: Lazy, target: Lazy, reduction: str, log_target: bool
) -> Lazy:
    slope = target.then("exp") * (target - x + 1) if log_target else target.then("log") - x + 1
    return _divergence_share(slope, grad, reduction)


@define(
    "kl_div",
    op_class="black",
    dtype=floating,
    gradients={
        "x": lambda grad, target, input_shape, reduction, log_target: _divergence_share(
            -(target.then("exp") if log_target else target).expand(input_shape), grad, reduction
        ),
        "target": _divergence_target_gradient,
    },
)
def kl_div(x: Lazy, target: Lazy, reduction: str, log_target: bool) -> Lazy:
    """One target distribution may serve a whole batch."""
    if target.shape[-1:] != x.shape[-1:] or broadcast_shapes(x.shape, target.shape) != x.shape:
        check_same_shape(x, target)
    if log_target:
        terms = target.then("exp") * (target - x)
    else:
        terms = where(target.equals(0), 0, target * target.then("log")) - target * x
    if check_choice("reduction", reduction, DIVERGENCE_REDUCTIONS) == "batchmean":
        return reduce_losses(terms, "mean", math.prod(x.shape[:1]))
    return reduce_losses(terms, reduction)
