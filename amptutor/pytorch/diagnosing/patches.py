"""All that a fix changes in a model, as one value."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from amptutor.formats.dtypes import DType
from amptutor.pytorch import float32_ops
from amptutor.pytorch.diagnosing.op_records import torch_dtype
from amptutor.pytorch.diagnosing.state import poisoned_elements
from amptutor.pytorch.patch_code import OpDtypes, OpKey
from amptutor.support.source import Source


def _for_torch(dtypes: Mapping[OpKey, DType]) -> dict[OpKey, Any]:
    return {key: torch_dtype(dtype) for key, dtype in dtypes.items()}


def fresh_value(name: str) -> float:
    return float("var" in name.rpartition(".")[2])


@dataclass(frozen=True)
class Patch:
    ops: OpDtypes = field(default_factory=dict)
    loss_ops: Mapping[OpKey, DType] = field(default_factory=dict)  # those outside every `forward`
    # Those of them that are in another method, such as `training_step`: by module and method.
    method_ops: Mapping[tuple[str, str], Mapping[OpKey, DType]] = field(default_factory=dict)
    widened: tuple[str, ...] = ()  # parameters and buffers that become float32
    is_all_widened: bool = False
    reset_buffers: tuple[str, ...] = ()
    reset_moments: tuple[str, ...] = ()  # parameters whose optimizer state starts afresh

    @property
    def unreached_ops(self) -> dict[OpKey, DType]:
        """Those that no change to the model can reach."""
        reached = {key for dtypes in self.method_ops.values() for key in dtypes}
        return {key: dtype for key, dtype in self.loss_ops.items() if key not in reached}

    def apply(self, model: Any) -> None:
        """Tensors get new memory, and none is overwritten."""

        def tensor(name: str) -> Any:
            path, _, attribute = name.rpartition(".")
            return getattr(model.get_submodule(path), attribute)

        methods = {(path, "forward"): dtypes for path, dtypes in self.ops.items()}
        for method, dtypes in self.method_ops.items():
            methods[method] = {**methods.get(method, {}), **dtypes}
        try:  # First, so that the wrong model is left as it was.
            modules = [model.get_submodule(path) for path, _ in methods]
            widened, reset = (list(map(tensor, n)) for n in (self.widened, self.reset_buffers))
        except AttributeError as error:
            raise ValueError(f"This fix is for a model with other modules: {error}") from None
        for module, ((_, name), dtypes) in zip(modules, methods.items(), strict=True):
            float32_ops.set_dtypes(module, _for_torch(dtypes), name)
        for value in widened:
            gradient, value.grad, value.data = value.grad, None, value.data.float()
            value.grad = None if gradient is None else gradient.float()
        for name, buffer in zip(self.reset_buffers, reset, strict=True):
            buffer.data = buffer.masked_fill(poisoned_elements(name, buffer), fresh_value(name))

    def apply_to_optimizer(self, model: Any, optimizer: Any) -> None:
        for name in self.reset_moments:
            optimizer.state.pop(model.get_parameter(name), None)
        for parameter, state in optimizer.state.items() if self.widened else ():
            for slot, value in state.items():
                if torch.is_tensor(value) and value.dtype in float32_ops.HALVES:
                    state[slot] = value.to(parameter.dtype)

    def wrapped(self, loss_fn: Any) -> Any:
        if not self.loss_ops or loss_fn is None:
            return loss_fn
        return float32_ops.WithChosenOps(loss_fn, _for_torch(self.loss_ops))


def methods_around(model: Any, source: Source) -> list[tuple[str, str]]:
    """The modules and their methods whose code has this line."""

    def has_line(member: Any) -> bool:
        code = inspect.unwrap(member).__code__ if inspect.isfunction(member) else None
        if code is None or code.co_filename != source.file:
            return False
        return any(line == source.line for _, _, line in code.co_lines())

    return [
        (path, name)
        for path, module in model.named_modules()
        for kind in type(module).__mro__
        if not kind.__module__.startswith("torch.")
        for name, member in vars(kind).items()
        if has_line(member) and not name.startswith("__")
    ]
