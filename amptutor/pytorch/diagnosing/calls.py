"""Notes each op that a model calls, with its module, its line, and the kernels that it ran."""

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from amptutor.pytorch import float32_ops, internals
from amptutor.pytorch.autocasting import HALVES
from amptutor.pytorch.diagnosing.preserving import tensors_in
from amptutor.pytorch.float32_ops import converted_for_fix
from amptutor.support.source import Source

_BRIDGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RUNNER = os.path.join(os.path.dirname(__file__), "running.py")
_LAYERS = os.path.join(float32_ops.TORCH, "nn", "modules")
_CUSTOM_FUNCTION = os.path.join(float32_ops.TORCH, "autograd", "function.py")
_FIX_NAMES = ("ChosenOps.", "WithChosenOps.", "converted_for_fix")
_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_grouped_mm")

READS = ("tolist", "numpy", "array")  # These hand values to Python, and may run no kernel.

Span = tuple[int | None, int | None, int | None, int | None]  # lines, then columns


class Site(NamedTuple):
    """Where an op is called."""

    module: str
    op: str
    line: str  # as `float32_ops` knows it
    source: Source  # the innermost line outside PyTorch
    span: Span  # of the expression on that line
    is_direct: bool  # whether that expression is the op itself, and not a layer that calls it
    in_custom_function: bool
    in_model: bool  # and not in `loss_fn`


@dataclass(eq=False)
class TorchCall:
    op: str
    args: Any
    kwargs: dict[str, Any]
    autocast: Any  # its dtype, or None where it is off
    first_number: int  # of the autograd nodes that it makes
    site: Site | None = None
    result: Any = None
    is_by_fix: bool = False  # a cast that a fix adds
    is_fixed: bool = False  # an op that a fix gives its dtype
    error: str | None = None  # what PyTorch raised, before it was run in float32 instead
    matched_to: Any = None  # the one dtype that its inputs need, now that a fix has mixed them
    read: list[Any] = field(default_factory=list)  # by its kernels
    written: list[Any] = field(default_factory=list)
    casts: list[tuple[Any, Any, int]] = field(default_factory=list)  # from, to, autograd's number
    is_contraction: bool = False
    computes_in_half: bool = False
    flops: int = 0
    half_flops: int = 0

    @property
    def is_in_place(self) -> bool:
        is_asked = self.op.endswith("_") or self.op == "setitem" or self.kwargs.get("inplace")
        return bool(is_asked) and bool(tensors_in(self.args[:1]))


def _contraction_flops(name: str, inputs: list[Any], result: Any) -> int:
    if name in _MATMULS:
        return int(2 * result.numel() * inputs[-2].shape[-1])
    if name == "convolution":
        return int(2 * result.numel() * math.prod(inputs[1].shape[1:]))
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return int(4 * inputs[0].numel() * inputs[1].shape[-2])
    return 0


def _is_of_fix(frame: FrameType) -> bool:
    return frame.f_code.co_qualname.startswith(_FIX_NAMES)


class Calls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Gives each finished call to `on_call`. One that raises in half is run again in float32."""

    def __init__(
        self, device: str, on_call: Callable[[TorchCall], None], *, may_match: bool
    ) -> None:
        super().__init__()
        self._device, self._on_call, self._may_match = device, on_call, may_match
        self._modules: list[str] = []
        self._call: TorchCall | None = None

    @contextlib.contextmanager
    def following(self, model: Any) -> Iterator[None]:
        """A module's own hooks count as its parent's code: a fix to its `forward` misses them."""

        def leave(*_: Any) -> None:
            del self._modules[-1:]

        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = lambda *_, path=path: self._modules.append(path)  # noqa: E731
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(leave, prepend=True))
            with self:
                yield

    def _site(self, func: Any, op: str, start: FrameType) -> Site:
        _, line = float32_ops.op_and_line(func, start)
        frame: FrameType | None = start
        layer = own = None
        in_custom_function = False
        while frame is not None and frame.f_code.co_filename != _RUNNER:
            file = frame.f_code.co_filename
            in_custom_function |= file == _CUSTOM_FUNCTION
            if file.startswith(_LAYERS):
                layer = layer or (None if own else frame)
                if own:
                    break
            elif not (file.startswith((float32_ops.TORCH, _BRIDGE)) or _is_of_fix(frame)):
                own = own or frame
            frame = frame.f_back
        shown = own or layer or start
        span = next(itertools.islice(shown.f_code.co_positions(), shown.f_lasti // 2, None))
        source = Source(shown.f_code.co_filename, shown.f_lineno)
        module, is_direct = "".join(self._modules[-1:]), not (own and layer)
        in_model = bool(self._modules)
        return Site(module, op, line, source, span, is_direct, in_custom_function, in_model)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = getattr(func, "__name__", "op").removeprefix("__").removesuffix("__")
        op = getattr(func.__self__, "__name__", op) if op == "get" else op
        return self._record(op, func, args, kwargs or {}, sys._getframe())

    def _record(self, op: str, func: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        is_on = torch.is_autocast_enabled(self._device)
        autocast = torch.get_autocast_dtype(self._device) if is_on else None
        call = self._call = TorchCall(op, args, kwargs, autocast, internals.next_sequence_number())
        try:
            try:
                call.result = func(*args, **kwargs)
            except (RuntimeError, TypeError) as error:
                if isinstance(error, torch.OutOfMemoryError) or not self._retry(call, func, error):
                    raise
        finally:
            self._call = None
        if call.read or tensors_in(call.result) or op in READS:
            caller: Any = frame.f_back
            call.is_by_fix = caller.f_code.co_qualname.startswith("converted_for_fix")
            while caller.f_code.co_filename.startswith(float32_ops.TORCH):
                caller = caller.f_back
            call.is_fixed = _is_of_fix(caller) and caller.f_locals.get("dtype") is not None
            with internals.unobserved():
                call.site = self._site(func, op, frame)
            self._on_call(call)
        return call.result

    def _retry(self, call: TorchCall, func: Any, error: Exception) -> bool:
        floats = [t for t in tensors_in((call.args, call.kwargs)) if t.is_floating_point()]
        asked = [
            value for value in (*call.args, *call.kwargs.values()) if isinstance(value, torch.dtype)
        ]
        half = next((d for d in (*asked, *(t.dtype for t in floats)) if d in HALVES), None)
        is_mixed = half is not None and any(t.dtype == torch.float32 for t in floats)
        trials = [(torch.float32, False)] if half or call.autocast else []
        if self._may_match and is_mixed and "autocast" not in str(error):
            trials.insert(0, (floats[0].dtype if call.is_in_place else half, True))
        for dtype, is_match in trials:
            args, kwargs = converted_for_fix((call.args, call.kwargs), dtype)
            try:
                with torch.autocast(self._device, enabled=False):
                    call.result = func(*args, **kwargs)
            except (RuntimeError, TypeError):
                continue
            call.casts.clear()
            if is_match:
                call.matched_to = dtype
                return True
            call.error = f"{type(error).__name__}: {error}"
            if call.is_in_place and args[0] is not call.args[0]:
                call.result = call.args[0].copy_(args[0])
            elif half is not None:  # The ops after it get what they would have got.
                call.result = converted_for_fix(call.result, half)
            return True
        return False

    def on_kernel(self, kernel: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, call = kernel.overloadpacket.__name__, self._call
        if call is None:  # Compiled code, such as TorchScript, calls kernels directly.
            again = lambda *args, **kwargs: self.on_kernel(kernel, run, args, kwargs)  # noqa: E731
            return self._record(name, again, args, kwargs, sys._getframe())
        result, inputs = run(*args, **kwargs), tensors_in((args, kwargs))
        call.read += inputs
        outputs = tensors_in(result)
        if names := internals.written_arguments(kernel):
            given = dict(zip(internals.argument_names(kernel), args, strict=False)) | kwargs
            call.written += tensors_in([given.get(each) for each in names])
        if name == "_to_copy":
            if result.dtype != args[0].dtype and result.is_floating_point():
                call.casts.append((args[0], result, internals.next_sequence_number() - 1))
        elif outputs and not kernel.is_view and not outputs[0].is_nested:
            is_half = outputs[0].dtype in HALVES
            flops = _contraction_flops(name, inputs, outputs[0])
            call.is_contraction |= bool(flops)
            call.computes_in_half |= is_half
            call.flops += flops or outputs[0].numel()
            call.half_flops += (flops or outputs[0].numel()) * is_half
        return result
