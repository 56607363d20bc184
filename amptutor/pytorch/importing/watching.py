"""Watches a model's Python while it is exported, for what `torch.export` does not keep.

The export knows only lines in functions named `forward`, records `autocast("cuda")` as disabled
where there is no GPU, and freezes without a trace whatever Python did with a dtype.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode

from amptutor.formats import dtypes
from amptutor.pytorch.importing.exported import Autocast, Caution
from amptutor.support.source import Source

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "bool"}
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.DType}
NOTE = "amptutor"


def our_dtype(dtype: Any) -> dtypes.DType | None:
    return _DTYPES.get(dtype)


def their_dtype(dtype: dtypes.DType) -> Any:
    return getattr(torch, dtype.name)


class Note(NamedTuple):
    """What is known of the ops that one call of a torch function made."""

    source: Source
    regions: tuple[Autocast, ...]
    reads_dtype: bool = False


def _model_frames() -> Iterator[FrameType]:
    """From the innermost frame out to where the model was called."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_model.__code__:
        if frame.f_code.co_filename not in (__file__, contextlib.__file__):
            yield frame
        frame = frame.f_back


def call_model(module: Any, args: Any, kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _is_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def _interest(frame: FrameType) -> int:
    """`self.linear1(x)` in a transformer layer says more than `F.linear(...)` in `Linear`."""
    owner = frame.f_locals.get("self")
    is_plumbing = frame.f_code.co_filename == torch.nn.modules.module.__file__
    if is_plumbing or not isinstance(owner, torch.nn.Module):
        return 0
    return 2 if owner._modules and not isinstance(owner, torch.nn.Sequential) else 1


def _model_line() -> Source:
    """The innermost line outside PyTorch; in a model made only of PyTorch's layers, theirs."""
    frames = list(_model_frames())
    frame = next((f for f in frames if not _is_torch(f)), None) or max(frames, key=_interest)
    return Source(frame.f_code.co_filename, frame.f_lineno)


@contextlib.contextmanager
def without_autocast(regions: list[Autocast]) -> Iterator[None]:
    """Autocast blocks cast nothing, and are kept in `regions` while they are open."""
    initialize = torch.autocast.__init__

    def create(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: Any = None,
    ) -> None:
        # Disabled, it does not ask whether there is a GPU.
        initialize(self, device_type, dtype, False, cache_enabled)
        self._enabled, self._asked_dtype = enabled, dtype

    def enter(self: Any) -> Any:
        dtype = our_dtype(getattr(self, "_asked_dtype", self.fast_dtype))
        enabled = bool(self._enabled) and (dtype is None or dtype.is_half)
        regions.append(Autocast(enabled, dtype if enabled else None, _model_line()))
        return self

    def leave(self: Any, *exception: object) -> None:
        regions.pop()

    # The fused kernel that attention layers use for inference is off under autocast too.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.autocast("cpu", enabled=False),
            mock.patch.multiple(torch.autocast, __init__=create, __enter__=enter, __exit__=leave),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Tags each exported node with a position in `notes`."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[Note] = []
        self.regions: list[Autocast] = []
        self.cautions: list[Caution] = []

    def call(self, module: Any, args: Any, kwargs: Any) -> Any:
        is_enabled = torch.is_autocast_enabled

        def ask(*args: Any, **kwargs: Any) -> Any:
            if not _is_torch(sys._getframe(1)):
                text = "asks whether autocast is on, and was imported with the answer no"
                self.cautions.append(Caution(_model_line(), text))
            return is_enabled(*args, **kwargs)

        with mock.patch.object(torch, "is_autocast_enabled", ask), self:
            return call_model(module, args, kwargs)

    def _noted(self, *, reads_dtype: bool = False) -> Any:
        self.notes.append(Note(_model_line(), tuple(self.regions), reads_dtype))
        return annotate({NOTE: len(self.notes) - 1})

    def _mark_dtype_read(self, tensor: Any) -> None:
        if tensor.is_floating_point() and not _is_torch(next(_model_frames())):
            with self._noted(reads_dtype=True):
                torch.ops.aten._assert_tensor_metadata(tensor, dtype=tensor.dtype)

    def _note_custom_function(self) -> None:
        for frame in _model_frames():
            if frame.f_code is torch.autograd.Function.apply.__code__:
                text = "calls an autograd.Function, whose own backward is not imported"
                caller = frame.f_back or frame
                source = Source(caller.f_code.co_filename, caller.f_lineno)
                if source.file != torch.utils.hooks.__file__:  # Those have their own warning.
                    self.cautions.append(Caution(source, text))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if getattr(func, "__self__", None) is torch._C.TensorBase.dtype:
            self._mark_dtype_read(args[0])
            return func(*args, **kwargs)
        self._note_custom_function()
        if name == "register_hook":
            text = "registers a backward hook, which is not imported"
            self.cautions.append(Caution(_model_line(), text))
        if name.startswith("new_") or name.endswith("_like"):
            if args and "dtype" not in kwargs:
                self._mark_dtype_read(args[0])
        elif name in _CASTS and args and torch.is_tensor(args[0]):
            targets = [*args[1:], *kwargs.values()]
            for model in filter(torch.is_tensor, targets):
                self._mark_dtype_read(model)
            is_move = all(isinstance(t, str | torch.device | bool | None) for t in targets)
            if name == "to" and is_move and not kwargs.get("copy"):
                return args[0]  # The export would record a cast to the dtype that it has now.
            # A cast to the same dtype returns its input, and the export would then take all later
            # uses of the input for uses of the cast. Under AMP the two differ.
            with self._noted():
                return func(torch.ops.aten.alias(args[0]), *args[1:], **kwargs)
        with self._noted():
            return func(*args, **kwargs)
