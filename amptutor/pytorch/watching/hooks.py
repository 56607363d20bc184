"""Tells a listener what a training loop does, and leaves no trace afterwards.

Nothing is put on the user's objects, so a model that is copied or pickled meanwhile carries no hook
away. PyTorch has global hooks only for optimizers; the rest are wrappers on its classes.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amptutor.pytorch import internals

Function = Callable[..., Any]
FAILED: Any = object()  # the output of a call that raised


class Listener(Protocol):
    modules: list[Any]  # those whose call is in progress, the outermost first
    is_sampling: bool  # in the outermost one

    def without_sampler(self) -> contextlib.AbstractContextManager[None]: ...
    def before_call(self, module: Any, args: Any, kwargs: Any) -> Any: ...
    def after_call(self, token: Any, output: Any) -> None: ...
    def before_scale(self) -> None: ...
    def after_scale(self, loss: Any, scaled: Any) -> None: ...
    def before_backward(self, loss: Any) -> None: ...
    def after_backward(self) -> None: ...
    def before_scaler(self, scaler: Any, optimizer: Any) -> None: ...
    def after_unscale(self, optimizer: Any) -> None: ...
    def after_scaler_step(self, scaler: Any, optimizer: Any) -> None: ...
    def after_scaler_update(self, scaler: Any) -> None: ...
    def before_update(self, optimizer: Any) -> None: ...
    def after_update(self, optimizer: Any) -> None: ...


class _Local(threading.local):
    is_paused = False


_local = _Local()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """No listener hears of what runs in the block."""
    was_paused, _local.is_paused = _local.is_paused, True
    try:
        yield
    finally:
        _local.is_paused = was_paused


def _is_on_stack(frame: FrameType | None) -> bool:
    current: FrameType | None = sys._getframe() if frame else None
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None


class Hooks:
    def __init__(self, listener: Listener, on_error: Callable[[Exception], None]) -> None:
        """`on_error` gets what the listener raises. Unless it raises too, the hooks go deaf."""
        self._listener, self._on_error = listener, on_error
        self._thread: int | None = threading.get_ident()
        self._undo = contextlib.ExitStack()
        self._in_backward = False
        self._update_frame: FrameType | None = None
        # A compiled function that breaks its graph calls the wrappers, and must not compile us.
        self._tell: Function = torch.compiler.disable(self._call_listener)
        try:
            self._install()
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        self._thread = self._update_frame = None  # `torch.compile` may hold on to a wrapper.
        self._undo.close()
        del self._listener, self._on_error

    def _install(self) -> None:
        scaler = torch.amp.GradScaler
        self._wrap(torch.nn.Module, "__call__", self._module_call)
        self._wrap(torch.Tensor, "backward", self._backward)
        self._wrap(torch.autograd, "backward", self._backward)
        self._wrap(scaler, "scale", self._scale)
        self._wrap(scaler, "unscale_", functools.partial(self._scaler_step, is_unscale=True))
        self._wrap(scaler, "step", functools.partial(self._scaler_step, is_unscale=False))
        self._wrap(scaler, "update", self._scaler_update)
        # Under a dispatch mode, autograd takes other formulas for some ops, with other last bits.
        self._wrap(torch.autograd, "grad", self._unsampled)
        # Leaving `inference_mode` puts back whether a dispatch mode was on when it was entered.
        # If ours had gone meanwhile, every later op would raise. So it is off at both ends.
        self._wrap(torch.inference_mode, "__enter__", self._unsampled)
        self._wrap(torch.inference_mode, "__exit__", self._unsampled)
        for register, hook in [
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ]:
            self._undo.callback(register(torch.compiler.disable(hook)).remove)

    def _wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        wrapper: Any = functools.wraps(original)(make(original))
        wrapper.hooks = self
        internals.never_compile(wrapper.__code__)

        def restore() -> None:
            # Blocks may end in any order: a wrapper under another goes when that one does.
            current = getattr(owner, name)
            while getattr(current, "hooks", None) and current.hooks._thread is None:
                current = current.__wrapped__
            setattr(owner, name, current)

        self._undo.callback(restore)
        setattr(owner, name, wrapper)

    def _call_listener(self, name: str, *args: Any) -> Any:
        if self._thread != threading.get_ident() or _local.is_paused:
            return None
        try:
            _local.is_paused = True
            with internals.without_function_modes():
                return getattr(self._listener, name)(*args)
        except Exception as error:
            self._on_error(error)
            self._thread = None
            return None
        finally:
            _local.is_paused = False

    def _module_call(self, original: Function) -> Function:
        is_compiling, current_thread = torch.compiler.is_compiling, threading.get_ident

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._thread != current_thread() or self._in_backward:
                return original(module, *args, **kwargs)
            modules = self._listener.modules
            if _local.is_paused or (modules and not self._listener.is_sampling):
                return original(module, *args, **kwargs)
            if not modules and (internals.is_in_transform() or torch.jit.is_tracing()):
                return original(module, *args, **kwargs)
            token = None if modules else self._tell("before_call", module, args, kwargs)
            output = FAILED
            try:
                modules.append(module)
                output = original(module, *args, **kwargs)
                return output
            finally:
                modules.pop()
                if token is not None:
                    self._tell("after_call", token, output)

        return call

    def _backward(self, original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._in_backward:
                return original(*args, **kwargs)
            if self._thread != threading.get_ident():
                return original(*args, **kwargs)
            self._tell("before_backward", args[0] if args else kwargs.get("tensors"))
            try:
                self._in_backward = True
                result = original(*args, **kwargs)
            finally:
                self._in_backward = False
            self._tell("after_backward")
            return result

        return backward

    def _scale(self, original: Function) -> Function:
        def scale(scaler: Any, outputs: Any) -> Any:
            if torch.compiler.is_compiling() or not scaler.is_enabled():
                return original(scaler, outputs)
            self._tell("before_scale")
            scaled = original(scaler, outputs)
            self._tell("after_scale", outputs, scaled)
            return scaled

        return scale

    def _scaler_step(self, original: Function, *, is_unscale: bool) -> Function:
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enabled():
                return original(scaler, optimizer, *args, **kwargs)
            self._tell("before_scaler", scaler, optimizer)
            result = original(scaler, optimizer, *args, **kwargs)
            if is_unscale:
                self._tell("after_unscale", optimizer)
            else:
                self._tell("after_scaler_step", scaler, optimizer)
            return result

        return step

    def _scaler_update(self, original: Function) -> Function:
        def update(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(scaler, *args, **kwargs)
            if scaler.is_enabled():
                self._tell("after_scaler_update", scaler)
            return result

        return update

    def _unsampled(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._thread != threading.get_ident():
                return original(*args, **kwargs)
            with self._listener.without_sampler():
                return original(*args, **kwargs)

        return call

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        # One optimizer's step may call another's, or its base class's. A count would be wrong
        # after an exception, for which there is no hook.
        if self._thread != threading.get_ident() or _is_on_stack(self._update_frame):
            return None
        self._update_frame = _frame_of_step()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._call_listener("before_update", optimizer)  # The compiler is off already.
            return None

        def first_closure() -> Any:
            """The gradients exist only once it has run. L-BFGS runs it again, which is no news."""
            if has_run:
                with paused():
                    return closure()
            has_run.append(True)
            loss = closure()
            self._tell("before_update", optimizer)
            return loss

        has_run: list[bool] = []
        if len(args) > 1:
            return (args[0], first_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": first_closure}

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if _frame_of_step() is self._update_frame:
            self._update_frame = None
            self._call_listener("after_update", optimizer)


def _frame_of_step() -> FrameType | None:
    """That of PyTorch's wrapper of `step`, which is calling its hooks."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.optim.optimizer":
        frame = frame.f_back
    return frame
