"""A fix as code to paste. It stands alone, because a report may have no name, or be in a file."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amptutor.formats.dtypes import DType
from amptutor.pytorch import patch_code
from amptutor.pytorch.diagnosing.patches import Patch, fresh_value
from amptutor.pytorch.diagnosing.running import DiagnosisJob
from amptutor.pytorch.patch_code import dtypes_code, module_code
from amptutor.support.names import Namespaces, find_name, free_name


class _Names:
    """What the user's code calls things. With no namespaces, these are the usual names."""

    def __init__(self, job: DiagnosisJob, namespaces: Namespaces) -> None:
        self._model, self.namespaces = job.model, namespaces
        # For a model with no name, one that is not taken: the code must not change another.
        self.stand_in, self.uses_stand_in = free_name("model", namespaces), False
        self.loss_fn = self._find(lambda value: value is job.loss_fn) if job.loss_fn else None
        # A watched run may hand over a copy of the optimizer, which has the same groups.
        groups = getattr(job.optimizer, "param_groups", None)
        self.optimizer = self._find(
            lambda value: isinstance(value, torch.optim.Optimizer) and value.param_groups is groups
        )
        self.scaler = self._find(lambda value: isinstance(value, torch.amp.GradScaler)) or "scaler"

    def _find(self, is_target: Callable[[Any], bool]) -> str | None:
        return find_name(is_target, self.namespaces)

    def module(self, path: str) -> str:
        """From the outermost module that has a name: a `ModuleDict` of several may have none."""
        parts = path.split(".") if path else []
        for depth in range(len(parts) + 1):
            outer = self._model.get_submodule(".".join(parts[:depth]))
            if name := self._find(lambda value, outer=outer: value is outer):  # type: ignore[misc]
                return module_code(".".join(parts[depth:]), name)
        self.uses_stand_in = True
        return module_code(path, self.stand_in)

    def tensor(self, name: str) -> str:
        path, _, attribute = name.rpartition(".")
        if attribute.isidentifier():
            return f"{self.module(path)}.{attribute}"
        return f"getattr({self.module(path)}, {attribute!r})"


def _ops(patch: Patch, names: _Names) -> Iterator[str]:
    for path, dtypes in patch.ops.items():
        yield f"set_dtypes({names.module(path)}, {dtypes_code(dtypes)})"
    for (path, method), dtypes in patch.method_ops.items():
        yield f"set_dtypes({names.module(path)}, {dtypes_code(dtypes)}, {method!r})"
    if patch.unreached_ops and names.loss_fn:
        yield f"{names.loss_fn} = ChosenOps({dtypes_code(patch.loss_ops)})({names.loss_fn})"
    elif patch.unreached_ops:
        yield "# Put the lines that compute your loss inside `with fixed_ops:`."
        yield f"fixed_ops = ChosenOps({dtypes_code(patch.unreached_ops)})"


def _state(patch: Patch, names: _Names) -> Iterator[str]:
    if patch.is_all_widened:
        yield f"{names.module('')}.float()"
    else:
        yield from (f"{t}.data = {t}.data.float()" for t in map(names.tensor, patch.widened))
    if patch.widened and (optimizer := names.optimizer):
        yield f"{optimizer}.load_state_dict({optimizer}.state_dict())  # widens its state"
        yield f"{optimizer}.zero_grad()"
    elif patch.widened:
        yield "# Make the optimizer after this, or load its state again."
    for name in patch.reset_buffers:
        yield f"{names.tensor(name)}.nan_to_num_(*[{fresh_value(name)}] * 3)"
    for name in patch.reset_moments:
        yield f"{names.optimizer or 'optimizer'}.state.pop({names.tensor(name)}, None)"


def _loop(
    job: DiagnosisJob, dtype: DType | None, scale: float | None, names: _Names
) -> Iterator[str]:
    device = f'"{job.device.type}"'
    weight = next((name for name, _ in job.model.named_parameters()), None)
    if job.like_cuda and weight:  # The code may be pasted here, or on the GPU that it is meant for.
        device = f"{names.tensor(weight)}.device.type"
    if dtype is not None:
        name = free_name("autocast", names.namespaces, may_replace=torch.autocast)
        yield f"# Run the forward pass and the loss inside `with {name}:`."
        yield f"{name} = torch.autocast({device}, dtype=torch.{dtype})"
    if scale is not None:
        start = f"init_scale=2.0**{math.log2(scale):.0f}"
        yield f"{names.scaler} = torch.amp.GradScaler({device}, {start})"


def _lines(
    job: DiagnosisJob, patch: Patch, dtype: DType | None, scale: float | None, names: _Names
) -> list[str]:
    return [*_ops(patch, names), *_state(patch, names), *_loop(job, dtype, scale, names)]


def users_code(
    job: DiagnosisJob,
    patch: Patch,
    dtype: DType | None,
    scale: float | None,
    namespaces: Namespaces,
) -> str:
    """With the user's own names. `dtype` and `scale` are None if they stay as they are."""
    names = _Names(job, namespaces)
    used = ["ChosenOps"] * bool(patch.unreached_ops)
    used += ["set_dtypes"] * bool(patch.ops or patch.method_ops)
    imports = [f"from amptutor.pytorch import {', '.join(used)}"] * bool(used)
    lines = _lines(job, patch, dtype, scale, names)
    if names.uses_stand_in:
        kind = type(job.model).__name__
        if isinstance(job.model, torch.nn.ModuleDict):
            kind += f" with the keys {list(job.model)}"
        lines.insert(0, f"# `{names.stand_in}` stands for the {kind} that was diagnosed.")
    return "\n".join(["import torch", *imports, "", *lines])


def plain_code(job: DiagnosisJob, patch: Patch, dtype: DType | None, scale: float | None) -> str:
    """For a module named `model`, with no need of amptutor."""
    start = patch_code.definitions() if patch.ops or patch.loss_ops else "import torch\n"
    return "\n".join([start, *_lines(job, patch, dtype, scale, _Names(job, ()))])
