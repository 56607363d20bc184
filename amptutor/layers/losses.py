"""Losses, as functions and as layers. `reduction` is "mean", "sum" or "none"."""

from collections.abc import Callable
from typing import Any

from amptutor.frontend import Tensor
from amptutor.frontend.dispatch import apply
from amptutor.layers.configured import Configured
from amptutor.ops import losses
from amptutor.support.checks import check_choice, check_flag
from amptutor.support.source import warn


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(input)[target], for logits (N, C, ...) and labels (N, ...) or probabilities.

    As in OneFlow, the labels may also be (N, 1, ...). Unreduced losses have the labels' shape.
    """
    return apply(
        losses.cross_entropy,
        x=input,
        target=target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """-input[target], for log-probabilities (N, C, ...) and labels (N, ...)."""
    return apply(
        losses.nll_loss,
        x=input,
        target=target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
    )


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """(input - target)^2. The shapes must be equal."""
    return apply(losses.mse_loss, x=input, target=target, reduction=reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """|input - target|. The shapes must be equal."""
    return apply(losses.l1_loss, x=input, target=target, reduction=reduction)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """d^2 / (2 beta) where d = |input - target| is under `beta`, and d - beta / 2 elsewhere."""
    return apply(losses.smooth_l1_loss, x=input, target=target, reduction=reduction, beta=beta)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """-(target log(input) + (1 - target) log(1 - input)), for probabilities.

    A float16 sigmoid is exactly 1 from a logit of about 8.3 on, and its gradient is lost. Under
    AMP use `binary_cross_entropy_with_logits`.
    """
    return apply(
        losses.binary_cross_entropy, x=input, target=target, weight=weight, reduction=reduction
    )


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(input), without saturating. `pos_weight` weights the 1s."""
    return apply(
        losses.binary_cross_entropy_with_logits,
        x=input,
        target=target,
        weight=weight,
        pos_weight=pos_weight,
        reduction=reduction,
    )


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """target (log(target) - input), for log-probabilities `input` and probabilities `target`.

    The KL divergence is `reduction="batchmean"`, the sum over the batch size. With `log_target`,
    the target is given as log-probabilities too.
    """
    if reduction == "mean":
        warn(
            "kl_div with reduction='mean' also divides by the number of classes. For the KL "
            "divergence, pass reduction='batchmean'."
        )
    log_target = check_flag("log_target", log_target)
    return apply(losses.kl_div, x=input, target=target, reduction=reduction, log_target=log_target)


class Loss(Configured):
    """Its weights are buffers, so that they follow the module to a device."""

    _reductions: tuple[str, ...] = losses.REDUCTIONS

    def __init__(self, function: Callable[..., Tensor], reduction: str, **settings: Any) -> None:
        check_choice("reduction", reduction, self._reductions)
        super().__init__(function, reduction=reduction, **settings)
        for name, value in settings.items():
            if name.endswith("weight"):
                self.register_buffer(name, value)


class CrossEntropyLoss(Loss):
    """`cross_entropy` as a layer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            cross_entropy,
            reduction,
            weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
        )


class NLLLoss(Loss):
    """`nll_loss` as a layer."""

    def __init__(
        self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(nll_loss, reduction, weight=weight, ignore_index=ignore_index)


class MSELoss(Loss):
    """`mse_loss` as a layer."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(mse_loss, reduction)


class L1Loss(Loss):
    """`l1_loss` as a layer."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(l1_loss, reduction)


class SmoothL1Loss(Loss):
    """`smooth_l1_loss` as a layer."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(smooth_l1_loss, reduction, beta=beta)


class BCELoss(Loss):
    """`binary_cross_entropy` as a layer."""

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(binary_cross_entropy, reduction, weight=weight)


class BCEWithLogitsLoss(Loss):
    """`binary_cross_entropy_with_logits` as a layer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(
            binary_cross_entropy_with_logits, reduction, weight=weight, pos_weight=pos_weight
        )


class KLDivLoss(Loss):
    """`kl_div` as a layer."""

    _reductions = losses.DIVERGENCE_REDUCTIONS

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(kl_div, reduction, log_target=log_target)
