"""Notes on the nodes of an export: each one's line, autocast blocks and grad mode.

The export knows only lines in functions named `forward`, and records `autocast("cuda")` as disabled
where there is no GPU. A note can also turn a node into a step of our own.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx.traceback import annotate

from amptutor.formats import dtypes
from amptutor.pytorch import internals
from amptutor.pytorch.float32_ops import op_and_line
from amptutor.pytorch.importing.exported import Autocast, CallSite, CallSource, Caution
from amptutor.pytorch.patch_code import op_key
from amptutor.support.source import Source

_TORCH = os.path.dirname(torch.__file__) + os.sep
_HERE = os.path.dirname(__file__) + os.sep
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.DType}
NOTE = "amptutor"
ARGUMENT = "argument"  # The node's input is an argument of the next step of our own.
IGNORED = "ignored"  # a step of our own that was taken back


def our_dtype(dtype: Any) -> dtypes.DType | None:
    return _DTYPES.get(dtype)


def their_dtype(dtype: dtypes.DType) -> Any:
    return getattr(torch, dtype.name)


class Note(NamedTuple):
    """What is known of the ops that one call of a torch function made."""

    source: Source
    regions: tuple[Autocast, ...]
    has_grad: bool = True
    op: str | None = None  # for a step of our own, which has these keyword arguments
    kwargs: Mapping[str, Any] = {}


def call_model(module: Any, args: Any, kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _frames() -> Iterator[FrameType]:
    """From the innermost frame out to where the model was called."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_model.__code__:
        if not frame.f_code.co_filename.startswith((_HERE, contextlib.__file__)):
            yield frame
        frame = frame.f_back


def _is_fix(frame: FrameType) -> bool:
    """Of our own PyTorch fix, which the model may have been given."""
    return frame.f_code.co_qualname.startswith(
        ("ChosenOps.", "WithChosenOps.", "converted_for_fix")
    )


def model_frames() -> Iterator[FrameType]:
    return itertools.filterfalse(_is_fix, _frames())


def is_in_fix() -> bool:
    return _is_fix(next(_frames()))


def is_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def _interest(frame: FrameType) -> int:
    """`self.linear1(x)` in a transformer layer says more than `F.linear(...)` in `Linear`."""
    owner = frame.f_locals.get("self")
    is_plumbing = frame.f_code.co_filename == torch.nn.modules.module.__file__
    if is_plumbing or not isinstance(owner, torch.nn.Module):
        return 0
    return 2 if list(owner.children()) and not isinstance(owner, torch.nn.Sequential) else 1


def model_line() -> Source:
    """The innermost line outside PyTorch; in a model made only of PyTorch's layers, theirs."""
    frames = list(model_frames())
    frame = next((f for f in frames if not is_torch(f)), None) or max(frames, key=_interest)
    return Source(frame.f_code.co_filename, frame.f_lineno)


def call_site(func: Any, frame: FrameType, paths: Mapping[int, str]) -> CallSite:
    """`frame` is that of a function mode, and `paths` has the model's modules by their ids."""
    op, line = op_and_line(func, frame)
    owners = (f.f_locals.get("self") for f in _frames() if f.f_code.co_name == "forward")
    modules = [owner for owner in owners if id(owner) in paths]
    key = op_key(modules[0], op, line) if modules else (op, line)
    return CallSite((*(paths[id(module)] for module in modules), ""), op, line, key)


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
        enabled = bool(internals.member(self, "_enabled")) and (dtype is None or dtype.is_half)
        regions.append(Autocast(enabled, dtype if enabled else None, model_line()))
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


class Notes:
    """Tags each exported node with a position in `notes`."""

    def __init__(self) -> None:
        self.notes: list[Note] = []
        self.regions: list[Autocast] = []
        self.cautions: list[Caution] = []
        self.is_writing = False  # whether the torch calls that are made now have their note
        self.grad_mode: bool | None = None  # what notes say in place of PyTorch's own
        self.site: CallSite | None = None  # of the torch call that is being made
        self.in_custom_function = False

    @property
    def has_grad(self) -> bool:
        return torch.is_grad_enabled() if self.grad_mode is None else self.grad_mode

    def caution(self, text: str) -> None:
        self.cautions.append(Caution(model_line(), f"This line {text}."))

    def _source(self) -> Source:
        if self.site is None:
            return model_line()
        # A custom backward is out of a fix's reach, but follows the dtypes that it is given.
        site = self.site._replace(key="everything") if self.in_custom_function else self.site
        return CallSource.of(model_line(), site)

    @contextlib.contextmanager
    def noted(self, op: str | None = None, **kwargs: Any) -> Iterator[None]:
        self.notes.append(Note(self._source(), tuple(self.regions), self.has_grad, op, kwargs))
        with self.setting("is_writing", True), annotate({NOTE: len(self.notes) - 1}):
            yield

    @contextlib.contextmanager
    def setting(self, name: str, value: object) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    @contextlib.contextmanager
    def step(self, op: str, tensors: Sequence[Any], **kwargs: Any) -> Iterator[None]:
        """The one op in this block becomes the step `op(*tensors, **kwargs)`, of the same type."""
        with self.noted(ARGUMENT):
            for tensor in tensors:
                internals.aten_op("_assert_tensor_metadata")(tensor)
        with self.noted(op, **kwargs):
            yield
