"""Grad mode: one flag per thread that says whether ops are recorded for `backward`."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar, cast

from amptutor.support.checks import check_flag

Function = TypeVar("Function", bound=Callable[..., Any])


class _Mode(threading.local):
    enabled = True


class _Saved(threading.local):
    """What one object's `with` blocks will restore: a stack, so it can be entered again."""

    def __init__(self) -> None:
        self.modes: list[bool] = []


_mode = _Mode()


def is_grad_enabled() -> bool:
    """Whether this thread records ops for `backward`."""
    return _mode.enabled


class _GradMode:
    def __init__(self, mode: bool) -> None:
        self.mode = mode
        self._saved = _Saved()

    def __enter__(self) -> Self:
        self._saved.modes.append(_mode.enabled)
        _mode.enabled = self.mode
        return self

    def __exit__(self, *exception: object) -> None:
        _mode.enabled = self._saved.modes.pop()

    def __call__(self, function: Function) -> Function:
        return decorate(function, _GradMode(self.mode))


def decorate(function: Function, context: Any) -> Function:
    """Runs each call inside a reusable context; a generator only while its own body runs."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with context:
            return function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume, argument = generator.send, None
        while True:
            try:
                with context:
                    item = resume(argument)
            except StopIteration as stop:
                return stop.value
            try:
                resume, argument = generator.send, (yield item)
            except GeneratorExit:
                with context:
                    generator.close()
                raise
            except BaseException as error:
                resume, argument = generator.throw, error

    wrapper = generate if inspect.isgeneratorfunction(function) else call
    return cast(Function, functools.wraps(function)(wrapper))


class set_grad_enabled(_GradMode):
    """Turns gradient recording on or off: as a bare call, a `with` block or a decorator.

    A bare call cannot know that it is one, so the mode changes at once. A `with` block or a
    decorator then takes that change back before it does its own work.
    """

    def __init__(self, mode: bool) -> None:
        super().__init__(check_flag("mode", mode))
        self._before_call: tuple[int, bool] | None = (threading.get_ident(), _mode.enabled)
        _mode.enabled = mode

    def _undo_call(self) -> None:
        if self._before_call and self._before_call[0] == threading.get_ident():
            _mode.enabled = self._before_call[1]
        self._before_call = None

    def __enter__(self) -> Self:
        self._undo_call()
        return super().__enter__()

    def __call__(self, function: Function) -> Function:
        self._undo_call()
        return super().__call__(function)


class _BareDecorator(_GradMode):
    """Lets `@no_grad` stand for `@no_grad()`."""

    def __new__(cls, mode: Any = None) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)


class no_grad(_BareDecorator):
    """Turns gradient recording off in a `with` block or a decorated function."""

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_BareDecorator):
    """Turns gradient recording on in a `with` block or a decorated function."""

    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_BareDecorator):
    """As `no_grad`; with `mode=False`, as `enable_grad`."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not check_flag("mode", mode))
