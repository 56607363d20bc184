"""All that a fix changes in a model, as one value that can be applied or printed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from amptutor.formats.dtypes import DType
from amptutor.pytorch import float32_ops, patch_code
from amptutor.pytorch.diagnosing.op_records import torch_dtype
from amptutor.pytorch.diagnosing.state import poisoned_elements
from amptutor.pytorch.patch_code import OpDtypes, OpKey, module_code


def _for_torch(dtypes: Mapping[OpKey, DType]) -> dict[OpKey, Any]:
    return {key: torch_dtype(dtype) for key, dtype in dtypes.items()}


def _fresh_value(name: str) -> float:
    return float("var" in name.rpartition(".")[2])


@dataclass(frozen=True)
class Patch:
    ops: OpDtypes = field(default_factory=dict)
    loss_ops: Mapping[OpKey, DType] = field(default_factory=dict)  # those of `loss_fn`
    widened: tuple[str, ...] = ()  # parameters and buffers that become float32
    is_all_widened: bool = False
    reset_buffers: tuple[str, ...] = ()
    reset_moments: tuple[str, ...] = ()  # parameters whose optimizer state starts afresh

    def apply(self, model: Any) -> None:
        """Tensors get new memory, and none is overwritten."""

        def tensor(name: str) -> Any:
            path, _, attribute = name.rpartition(".")
            return getattr(model.get_submodule(path), attribute)

        try:  # First, so that the wrong model is left as it was.
            modules = [model.get_submodule(path) for path in self.ops]
            widened, reset = (list(map(tensor, n)) for n in (self.widened, self.reset_buffers))
        except AttributeError as error:
            raise ValueError(f"This fix is for a model with other modules: {error}") from None
        for module, dtypes in zip(modules, self.ops.values(), strict=True):
            float32_ops.set_dtypes(module, _for_torch(dtypes))
        for value in widened:
            gradient, value.grad, value.data = value.grad, None, value.data.float()
            value.grad = None if gradient is None else gradient.float()
        for name, buffer in zip(self.reset_buffers, reset, strict=True):
            buffer.data = buffer.masked_fill(poisoned_elements(name, buffer), _fresh_value(name))

    def apply_to_optimizer(self, model: Any, optimizer: Any) -> None:
        for name in self.reset_moments:
            optimizer.state.pop(model.get_parameter(name), None)
        for parameter, state in optimizer.state.items() if self.widened else ():
            for slot, value in state.items():
                if torch.is_tensor(value) and value.dtype in float32_ops.HALVES:
                    state[slot] = value.to(parameter.dtype)

    def wrapped(self, loss_fn: Any) -> Any:
        if not self.loss_ops:
            return loss_fn
        return float32_ops.WithChosenOps(loss_fn, _for_torch(self.loss_ops))

    def code(self) -> list[str]:
        has_ops = self.ops or self.loss_ops
        lines = [patch_code.op_dtypes_code(self.ops)] if has_ops else ["import torch", ""]
        if self.loss_ops:
            lines.append(
                f"loss_fn = WithChosenOps(loss_fn, {patch_code.dtypes_code(self.loss_ops)})"
            )

        def tensor(name: str) -> str:
            path, _, attribute = name.rpartition(".")
            return f"getattr({module_code(path, 'model')}, {attribute!r})"

        if self.widened:
            lines.append("# Make the optimizer after this, or load its state again.")
        if self.is_all_widened:
            lines.append("model.float()")
        else:
            lines += [f"{tensor(n)}.data = {tensor(n)}.data.float()" for n in self.widened]
        for name in self.reset_buffers:
            lines.append(f"{tensor(name)}.nan_to_num_(*[{_fresh_value(name)}] * 3)")
        for name in self.reset_moments:
            lines.append(f"optimizer.state.pop(model.get_parameter({name!r}), None)")
        return lines
