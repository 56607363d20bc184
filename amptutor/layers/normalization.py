"""The norms, as functions and as layers. AMP never casts their parameters or statistics."""

from collections.abc import Sequence
from typing import ClassVar

from amptutor.formats.dtypes import DType, Shape, float32, int64
from amptutor.frontend import Tensor, creation, state, tracing
from amptutor.frontend.dispatch import apply
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.writes import Writes
from amptutor.layers import init
from amptutor.layers.module import Module, empty_parameter
from amptutor.ops import normalization
from amptutor.support.checks import check_integer, check_number
from amptutor.support.source import locate


def _shape(normalized_shape: int | Sequence[int]) -> Shape:
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    return tuple(check_integer("normalized_shape", size, at_least=1) for size in sizes)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12
) -> Tensor:
    """input / max(its p-norm along `dim`, eps)."""
    return input / input.norm(p=p, dim=dim, keepdim=True).clamp(min=eps)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last dimensions."""
    shape = _shape(normalized_shape)
    return apply(
        normalization.layer_norm, x=input, weight=weight, bias=bias, normalized_shape=shape, eps=eps
    )


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, over the last dimensions.

    `eps` defaults to the machine epsilon of float32, or for float64 inputs to theirs.
    """
    if eps is None:
        eps = (input.dtype.compute if input.is_floating_point() else float32).format.epsilon
    shape = _shape(normalized_shape)
    return apply(normalization.rms_norm, x=input, weight=weight, normalized_shape=shape, eps=eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each example of (N, C, ...) over each of `num_groups` runs of channels."""
    return apply(
        normalization.group_norm, x=input, weight=weight, bias=bias, num_groups=num_groups, eps=eps
    )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel of (N, C, ...) by the running statistics.

    With `training` it uses the batch's own, and moves the running ones, which must be buffers or
    None, toward them.
    """
    check_number("momentum", momentum, at_least=0, at_most=1)
    return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    batches: Tensor | None = None,
) -> Tensor:
    if not training and (running_mean is None or running_var is None):
        raise ValueError(f"batch_norm needs running statistics, or training=True.{locate()}")
    result = apply(
        normalization.batch_norm,
        x=input,
        weight=weight,
        bias=bias,
        running_mean=None if training else running_mean,
        running_var=None if training else running_var,
        eps=eps,
    )
    if not training:
        return result
    writes: Writes = []
    with no_grad(), tracing.bookkeeping(result):
        count = None
        if batches is not None:
            count = apply(normalization.count_batch, x=batches)
            writes.append((batches, count))
        rate = {"momentum": momentum, "batches": count if momentum is None else None}
        for op, running in (
            (normalization.next_running_mean, running_mean),
            (normalization.next_running_var, running_var),
        ):
            if running is None:
                continue
            if not getattr(running, "_is_state", False):
                raise TypeError(
                    f"In training batch_norm writes to {op.name}, so that must be a buffer. "
                    f"Add it to a module with register_buffer, or pass None.{locate()}"
                )
            writes.append((running, apply(op, x=input, running=running, **rate)))
        state.write(writes)
    return result


class _Norm(Module):
    """A layer with an optional scale, which starts at 1, and shift, which starts at 0."""

    def __init__(
        self, shape: Shape, weight: bool, bias: bool, device: object, dtype: DType | None
    ) -> None:
        super().__init__()
        self.weight = empty_parameter(*shape, device=device, dtype=dtype) if weight else None
        self.bias = empty_parameter(*shape, device=device, dtype=dtype) if weight and bias else None
        _Norm.reset_parameters(self)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Norm):
    """`layer_norm` as a layer."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(_shape(normalized_shape), elementwise_affine, bias, device, dtype)
        self.normalized_shape = _shape(normalized_shape)
        self.eps = check_number("eps", eps, at_least=0)
        self.elementwise_affine = elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        affine = f"elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, eps={self.eps}, {affine}"


class RMSNorm(_Norm):
    """`rms_norm` as a layer."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(_shape(normalized_shape), elementwise_affine, False, device, dtype)
        self.normalized_shape = _shape(normalized_shape)
        self.eps = None if eps is None else check_number("eps", eps, at_least=0)
        self.elementwise_affine = elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        affine = f"elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, eps={self.eps}, {affine}"


class GroupNorm(_Norm):
    """`group_norm` as a layer."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: object = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        check_integer("num_channels", num_channels, at_least=1)
        if num_channels % check_integer("num_groups", num_groups, at_least=1):
            raise ValueError(
                f"num_groups ({num_groups}) must divide num_channels ({num_channels})."
            )
        super().__init__((num_channels,), affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine
        self.eps = check_number("eps", eps, at_least=0)

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"


class _BatchNorm(_Norm):
    _shapes: ClassVar[dict[int, str]]  # the inputs that it takes, by rank
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: object = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        check_integer("num_features", num_features, at_least=1)
        super().__init__((num_features,), affine, bias, device, dtype)
        if momentum is not None:
            check_number("momentum", momentum, at_least=0, at_most=1)
        self.num_features, self.momentum, self.affine = num_features, momentum, affine
        self.eps = check_number("eps", eps, at_least=0)
        self.track_running_stats = track_running_stats
        statistics = {
            "running_mean": creation.zeros(num_features, device=device, dtype=dtype),
            "running_var": creation.ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": creation.zeros((), device=device, dtype=int64),
        }
        for name, value in statistics.items():
            self.register_buffer(name, value if track_running_stats else None)

    def reset_running_stats(self) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            init.constant_(buffer, int(name == "running_var"))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._shapes:
            raise ValueError(
                f"{type(self).__name__} expected shape {' or '.join(self._shapes.values())}, "
                f"but got {input.shape}.{locate()}"
            )
        is_frozen = self.training and not self.track_running_stats
        mean, variance, batches = (
            None if is_frozen else buffer
            for buffer in (self.running_mean, self.running_var, self.num_batches_tracked)
        )
        training = self.training or mean is None
        return _batch_norm(
            input,
            mean,
            variance,
            self.weight,
            self.bias,
            training,
            self.momentum,
            self.eps,
            batches,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={self.affine}, track_running_stats={self.track_running_stats}"
        )


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of (N, C) or (N, C, L). With `momentum=None` all batches count equally.

    In a graph, a step that overflows leaves the running statistics as they were.
    """

    _shapes: ClassVar = {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of images (N, C, H, W). See `BatchNorm1d`."""

    _shapes: ClassVar = {4: "(N, C, H, W)"}
