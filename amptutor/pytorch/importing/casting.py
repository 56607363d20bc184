"""Casts and limits for a traced float32 that may turn out half under AMP."""

from amptutor.formats.dtypes import DType, float32
from amptutor.frontend import Tensor, creation, tracing
from amptutor.frontend.dispatch import apply
from amptutor.ir.decisions import is_castable
from amptutor.ops import casts


def cast(x: Tensor, dtype: DType) -> Tensor:
    """In a trace, a cast to float32 is always kept."""
    is_kept = dtype is float32 and tracing.current.trace is not None
    return apply(casts.cast, x=x, dtype=dtype) if is_kept or dtype is not x.dtype else x


def cast_like(x: Tensor, like: Tensor) -> Tensor:
    if x is like:
        return x
    if tracing.current.trace is None or not is_castable(like.dtype):
        return cast(x, like.dtype)
    return apply(casts.cast_like, x=x, like=like)


def finfo(*likes: Tensor, values: tuple[tuple[tuple[DType, ...], float], ...]) -> Tensor:
    if tracing.current.trace is None:
        value = dict(values)[tuple(like.dtype for like in likes)]
        return creation.tensor(value, dtype=float32, device=likes[0].device)
    return apply(casts.finfo, **dict(zip(("like", "other"), likes, strict=False)), values=values)
