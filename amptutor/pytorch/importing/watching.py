"""Watches a model's Python while it is exported, for what `torch.export` does not keep."""

import builtins
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from amptutor.pytorch import internals
from amptutor.pytorch.importing.branches import Branches
from amptutor.pytorch.importing.custom_functions import FUNCTION_BASE, CustomFunctions
from amptutor.pytorch.importing.dtype_reads import DtypeOf, DtypeReads, map_arguments, plain
from amptutor.pytorch.importing.limits import Limit, choosing, finfo
from amptutor.pytorch.importing.notes import (
    Notes,
    call_model,
    call_site,
    is_torch,
    model_frames,
    model_line,
)
from amptutor.support.errors import GraphError
from amptutor.support.source import locate

_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "bool"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
# These take a tensor with no dimensions wherever they take a number.
_TAKE_TENSORS = _CLAMPS | {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul"),
    *("div", "rdiv", "idiv", "truediv", "rtruediv", "itruediv"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill", "fill", "setitem"),
}
_FILLS = {"tensor", "as_tensor", "new_tensor", "scalar_tensor", "full", "full_like", "new_full"}
# Given a dtype, functions whose names end so cast their input to it before they compute.
_CAST_THEIR_INPUT = ("softmax", "softmin", "sum", "mean", "prod", "norm")
_TELL_A_SIZE = (torch.Tensor.element_size, torch.Tensor.itemsize, torch.Tensor.nbytes)
_ASK_AUTOCAST = (
    *("is_autocast_enabled", "is_autocast_cpu_enabled"),
    *("get_autocast_dtype", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype"),
)


class Following(NamedTuple):
    """What an export tries to keep. What it does not, it names in a caution."""

    backwards: bool = True
    dtypes: bool = True


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, following: Following) -> None:
        super().__init__()
        self.notes = Notes()
        self.dtypes = DtypeReads(self.notes, following.dtypes)
        self.functions = CustomFunctions(self.notes, following.backwards)
        self._branches = Branches(self.notes)
        self._paths: dict[int, str] = {}

    def call(self, module: Any, args: Any, kwargs: Any) -> Any:
        self._paths = {id(part): path for path, part in module.named_modules()}
        apply = classmethod(lambda *args, **kwargs: self.functions.apply(*args, **kwargs))
        questions: dict[str, Any] = {
            name: functools.partial(self._ask, getattr(torch, name))
            for name in _ASK_AUTOCAST
            if hasattr(torch, name)
        }
        try:
            with (
                mock.patch.multiple(torch, finfo=finfo, **questions),
                mock.patch.multiple(builtins, max=choosing(max), min=choosing(min)),
                mock.patch.object(FUNCTION_BASE, "apply", apply),
                mock.patch.object(torch.Tensor, "__bool__", self._branches.as_method()),
                internals.without_value_checks(),
                self,
            ):
                return call_model(module, args, kwargs)
        finally:
            self.dtypes.is_open = False

    def _ask(self, question: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        answer = question(*args, **kwargs)
        if is_torch(caller):
            return answer
        if isinstance(answer, torch.dtype):
            self.notes.caution(f"acts on a dtype that autocast sets, and was imported for {answer}")
        elif caller.f_code.co_name == "maybe_autocast":
            return True  # transformers asks only to skip a block that would change nothing.
        else:
            self.notes.caution("asks whether autocast is on, and was imported with the answer no")
        return answer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "_set_grad_enabled":  # The notes have the grad mode, so the export need not.
            with internals.without_function_modes():
                return func(*args, **kwargs)
        if self.notes.is_writing:
            return func(*args, **kwargs)
        if getattr(func, "__self__", None) is torch.Tensor.dtype:
            return self.dtypes.read(args[0], func(*args))
        if func is torch.result_type:
            return self._result_type(func(*args, **kwargs), *args, *kwargs.values())
        tells_a_size = func in _TELL_A_SIZE or getattr(func, "__self__", None) in _TELL_A_SIZE
        if tells_a_size and not is_torch(next(model_frames())) and self.dtypes.may_change(args[0]):
            self.dtypes.freeze(args[0])
        if getattr(func, "__self__", None) is torch.Tensor.data:  # An export loses track of it.
            data = self._run(torch.Tensor.detach, args[:1], {})
            if name == "__get__":
                return data
            with self.notes.setting("grad_mode", False):
                self._run(torch.Tensor.copy_, (data, args[1]), {})
            return None
        if name == "register_hook":
            self.notes.caution("registers a backward hook, which is not imported")
        if func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            raise GraphError(
                "This model differentiates in its forward, which an export cannot keep. "
                f"flow.pytorch.diagnose runs it as it is.{locate(model_line())}"
            )
        if torch.is_tensor(out := kwargs.get("out")):
            result = self.__torch_function__(func, types, args, {**kwargs, "out": None})
            return self._run(torch.Tensor.copy_, (out, result), {})
        with self.notes.setting("site", call_site(func, sys._getframe(), self._paths)):
            return self._export_call(func, name, args, kwargs)

    def _export_call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        like = self._dtype_giver(name, args, kwargs)
        if name in _CASTS and args and torch.is_tensor(args[0]):
            return self._cast(func, args, kwargs, like)
        if like is not None and name.endswith(_CAST_THEIR_INPUT):
            args, kwargs = self._with_input_cast(args, kwargs, like)
        result = self._with_limits(func, args, kwargs)
        self._branches.observe(name, args, result)
        if like is not None and torch.is_tensor(result):
            return self.dtypes.cast_like(result, like)
        # The wider of a half dtype and float32 is the same for each.
        if like is not None and not any(a is torch.float32 or a is torch.float64 for a in args):
            self.dtypes.freeze(like)
        return result

    def _with_input_cast(self, args: Any, kwargs: Any, like: Any) -> Any:
        """The arguments of `f(x.type_as(like))`, from those of `f(x, dtype=like.dtype)`."""

        def convert(value: Any) -> Any:
            if type(value) is DtypeOf:
                return None
            return self.dtypes.cast_like(value, like) if torch.is_tensor(value) else value

        return map_arguments((args, kwargs), convert)

    def _result_type(self, dtype: Any, *operands: Any) -> Any:
        """It is the dtype of the operands' sum, so one element of that stands in for them."""
        floats = {id(v): v for v in operands if torch.is_tensor(v) and v.is_floating_point()}
        if not floats:
            return dtype
        like, *others = floats.values()
        if others:
            with self.notes.noted():
                first, second = (v.flatten()[:1] if v.dim() else v for v in (like, *others))
                like = first + second
        return self.dtypes.read(like, dtype)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self.notes.noted():
            return func(*map_arguments(args, plain), **map_arguments(kwargs, plain))

    def _dtype_giver(self, name: str, args: Any, kwargs: Any) -> Any:
        """The tensor whose dtype this call's result is to have, if autocast may change that."""
        given = [*args, *kwargs.values()]
        for value in given:
            if type(value) is DtypeOf and value.reads is self.dtypes:
                return value.tensor
        like = None
        if name in _CASTS:
            like = next(filter(torch.is_tensor, given[1:]), None)
        elif (name.startswith("new_") or name.endswith("_like")) and kwargs.get("dtype") is None:
            like = next(filter(torch.is_tensor, given), None)
        return like if like is not None and self.dtypes.may_change(like) else None

    def _cast(self, func: Any, args: Any, kwargs: Any, like: Any) -> Any:
        if like is not None:
            return self.dtypes.cast_like(args[0], like)
        targets = [*args[1:], *kwargs.values()]
        if func.__name__ == "type" and not targets:
            self.dtypes.freeze(args[0])
        if func.__name__ == "to" and all(
            isinstance(target, str | torch.device | torch.memory_format | bool | None)
            for target in targets
        ):  # The export would record a cast to the dtype that it has now.
            return self._run(torch.clone, args[:1], {}) if kwargs.get("copy") else args[0]
        # A cast to the same dtype returns its input, and the export would then take all later
        # uses of the input for uses of the cast. Under AMP the two differ.
        alias = self._run(torch.ops.aten.alias, args[:1], {})
        return self._run(func, (alias, *args[1:]), kwargs)

    def _with_limits(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a call. A number from `finfo` among its arguments becomes a tensor if it can."""
        name = getattr(func, "__name__", "").strip("_")

        def is_limit(value: Any) -> bool:
            return type(value) is Limit and value.reads is self.dtypes

        def as_tensor(value: Any) -> Any:
            if is_limit(value):
                return value.as_tensor()
            is_bound = name in _CLAMPS and isinstance(value, int | float)
            return self._run(torch.scalar_tensor, (value,), {}) if is_bound else value

        limits = list(filter(is_limit, (*args, *kwargs.values())))
        if limits and name in _TAKE_TENSORS:
            args, kwargs = [*map(as_tensor, args)], {k: as_tensor(v) for k, v in kwargs.items()}
        elif limits and name in _FILLS:
            filled, value = self._run(func, args, kwargs), as_tensor(limits[0])
            with self.notes.noted():
                value = value if filled.dtype == value.dtype else value.to(filled.dtype)
                return value.expand(filled.shape).clone(memory_format=torch.contiguous_format)
        else:
            map_arguments((args, kwargs), lambda value: is_limit(value) and value.frozen())
        return self._run(func, args, kwargs)
