"""Runs chosen ops of a module in float32. It needs only PyTorch, and a fix quotes it as it is."""

import linecache
import os
import sys
from typing import Any

import torch

TORCH = os.path.dirname(torch.__file__) + os.sep
HALVES = (torch.float16, torch.bfloat16)


def op_and_line(func: Any, frame: Any) -> tuple[str, str]:
    """An op is known by its name, and by the text of the line that calls it."""
    while frame.f_code.co_name == "__torch_function__" or (
        frame.f_code.co_filename.startswith(TORCH)
        and not frame.f_code.co_filename.startswith(os.path.join(TORCH, "nn", "modules"))
    ):
        frame = frame.f_back
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
    return name, line or f"line {frame.f_lineno}"


def converted_for_fix(x: Any, dtype: Any) -> Any:
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return type(x)(*converted_for_fix(list(x), dtype))
    if type(x) in (tuple, list):
        return type(x)([converted_for_fix(item, dtype) for item in x])
    if isinstance(x, dict):
        return type(x)(**{key: converted_for_fix(item, dtype) for key, item in x.items()})
    if isinstance(x, torch.dtype):
        return dtype if x in HALVES else x
    return x.to(dtype) if torch.is_tensor(x) and x.dtype in (*HALVES, torch.float32) else x


class ChosenOps(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Runs ops in the dtypes that `set_dtypes` takes: in a `with` block, or around a function."""

    def __init__(self, dtypes: dict[Any, Any]) -> None:
        self.dtypes = dtypes

    def __call__(self, function: Any) -> Any:
        return WithChosenOps(function, self.dtypes)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (op, line), kwargs = op_and_line(func, sys._getframe()), kwargs or {}
        dtype = self.dtypes.get((op, line)) or self.dtypes.get(op)
        if dtype is None and op not in ("get", "set", "setitem") and not op.endswith("_"):
            dtype = self.dtypes.get("everything")
        if dtype is None:
            return func(*args, **kwargs)
        args, kwargs = converted_for_fix((args, kwargs), dtype)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return args[0] if op in ("half", "bfloat16") else func(*args, **kwargs)


class WithChosenOps:
    """Takes the place of a `forward`. Unlike a closure, it can be copied and pickled."""

    def __init__(self, forward: Any, dtypes: dict[Any, Any]) -> None:
        self.__wrapped__, self.dtypes = forward, dtypes

    def __reduce__(self) -> Any:
        """Each run of a fix defines this class anew, and pickle takes only the latest."""
        return sys.modules[self.__module__].WithChosenOps, (self.__wrapped__, self.dtypes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "everything" in self.dtypes:
            args, kwargs = converted_for_fix((args, kwargs), torch.float32)
        with ChosenOps(self.dtypes):
            output = self.__wrapped__(*args, **kwargs)
        return converted_for_fix(output, torch.float32) if "output" in self.dtypes else output


def set_dtypes(module: Any, dtypes: dict[Any, Any], method: str = "forward") -> None:
    """Gives a module's ops dtypes, by (op, line), an op on any line, "output" or "everything"."""
    forward = getattr(module, method)
    if type(forward).__name__ == "WithChosenOps":
        forward, dtypes = forward.__wrapped__, forward.dtypes | dtypes
    setattr(module, method, WithChosenOps(forward, dtypes))
