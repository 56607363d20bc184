"""PyTorch's names for regions: `autocast`, and the decorators of an `autograd.Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from amptutor.amp.control import auto_cast, check_device_type
from amptutor.formats.dtypes import DType, bfloat16, float16, float32
from amptutor.frontend import Tensor, tracing
from amptutor.frontend.function import FunctionCtx
from amptutor.frontend.grad_mode import set_grad_enabled
from amptutor.ir import regions
from amptutor.ir.decisions import is_castable
from amptutor.ir.op import Call
from amptutor.ir.program import Program
from amptutor.ir.regions import Region
from amptutor.support.checks import check_flag
from amptutor.support.source import locate

_DEFAULT_DTYPES = {"cuda": float16, "cpu": bfloat16}


def _as_they_are(region: Region, call: Call) -> list[DType]:
    return [kind.dtype for kind in call.types]


class autocast(auto_cast):
    """`auto_cast` with PyTorch's arguments. It applies to tensors on any device.

    `device_type` picks the default dtype: float16 for "cuda", bfloat16 for "cpu". In eager code,
    `enabled=False` casts nothing. Weights are cast anew for each op, so either value of
    `cache_enabled` gives the same results.
    """

    def __init__(
        self,
        device_type: str = "cuda",
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if callable(device_type):
            raise TypeError('autocast needs parentheses as a decorator: @autocast("cuda").')
        self._default = _DEFAULT_DTYPES[check_device_type("device_type", device_type)]
        if cache_enabled is not None:
            check_flag("cache_enabled", cache_enabled)
        self._enabled = check_flag("enabled", enabled)
        is_half = enabled and dtype is not float32
        super().__init__(is_half, dtype=dtype if is_half else None)

    def _region(self, parent: Region | None) -> Region:
        region = super()._region(parent)
        if not self._enabled:
            return replace(region, input_dtypes=_as_they_are)
        if not region.enable:  # As in PyTorch, float32 means that matmuls widen their inputs too.
            return replace(region, parent=parent or replace(region, enable=True))
        is_traced = tracing.current.trace is not None  # There the default is the graph's dtype.
        dtype = region.dtype or (None if is_traced else self._default)
        return replace(region, dtype=dtype, expects_amp=True)


def idle_autocasts(program: Program) -> list[str]:
    """Warnings for a graph without AMP, in which the same code would turn AMP on eagerly."""
    sources = (n.region.source for n in program.nodes if n.region and n.region.expects_amp)
    return [
        "This autocast has no effect, because AMP is off for this graph. "
        f"Call config.enable_amp(True), or pass amp= to TrainGraph.{locate(source)}"
        for source in dict.fromkeys(sources)
    ]


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread's innermost `autocast` or `auto_cast` region is an enabled one."""
    check_device_type("device_type", device_type)
    return regions.current.region is not None and regions.current.region.enable


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype of the innermost region, or else the default for `device_type`."""
    default = _DEFAULT_DTYPES[check_device_type("device_type", device_type)]
    region = regions.current.region
    if region is None or region.dtype is None:
        tracing.refuse_inside_build(
            "get_autocast_dtype was called",
            "Precisions are decided after build has run. Use the dtype that you gave enable_amp.",
        )
    return default if region is None else region.dtype or float16


def _cast(value: Any, dtype: DType) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if is_castable(value.dtype) else value
    if type(value) is dict:
        return {key: _cast(item, dtype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype) for item in value)
    return value


def _context(decorator: str, args: tuple[Any, ...]) -> FunctionCtx:
    if not args or not isinstance(args[0], FunctionCtx):
        raise TypeError(
            f"{decorator} is for a method of an autograd.Function whose first argument is ctx. "
            "Call the function through its class: MyFunction.apply(...)."
        )
    return args[0]


def custom_fwd(
    fwd: Callable[..., Any] | None = None,
    *,
    device_type: str = "cuda",
    cast_inputs: DType | None = None,
) -> Any:
    """Decorates a `Function`'s forward, and notes its region for `custom_bwd`.

    With `cast_inputs`, under autocast or in a graph, the floating inputs are cast to that dtype,
    and `forward` runs with autocast off.
    """
    check_device_type("device_type", device_type)
    if not (
        cast_inputs is None or (isinstance(cast_inputs, DType) and cast_inputs.is_floating_point)
    ):
        raise TypeError(f"cast_inputs must be a floating dtype or None, but got {cast_inputs!r}.")
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)
    on, off = auto_cast(), autocast(device_type, enabled=False)

    @functools.wraps(fwd)
    def forward(*args: Any, **kwargs: Any) -> Any:
        ctx, region = _context("custom_fwd", args), regions.current.region
        if region is None and tracing.current.trace is not None:
            region = on._region(None)  # A graph's AMP needs no region.
        ctx._region, ctx._has_custom_fwd = region, True
        if cast_inputs is None or region is None or not region.enable:
            return fwd(*args, **kwargs)
        # The copies keep their history: saved, they may be needed for a second-order gradient.
        with set_grad_enabled(ctx._is_recorded):
            args, kwargs = _cast(args, cast_inputs), _cast(kwargs, cast_inputs)
        with off:
            ctx._region = regions.current.region
            return fwd(*args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str = "cuda") -> Any:
    """Decorates a `Function`'s backward, which then runs in the region of its forward."""
    check_device_type("device_type", device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(*args: Any, **kwargs: Any) -> Any:
        ctx = _context("custom_bwd", args)
        if not ctx._has_custom_fwd:
            raise TypeError(f"{ctx._name}.backward has custom_bwd, so forward needs custom_fwd.")
        with tracing.outside_regions():
            regions.current.region = ctx._region
            return bwd(*args, **kwargs)

    return backward
