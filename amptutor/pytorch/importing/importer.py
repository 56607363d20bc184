"""Copies a PyTorch module's tensors, and exports its code once for each kind of call."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from amptutor.formats.dtypes import DType, TensorType, float32
from amptutor.frontend import Tensor, tracing
from amptutor.frontend.state import Parameter, make_state
from amptutor.layers.module import Module
from amptutor.pytorch import internals
from amptutor.pytorch.importing.checking import check
from amptutor.pytorch.importing.exported import Caution, ExportedCall
from amptutor.pytorch.importing.exporting import copy_tensor, export
from amptutor.pytorch.importing.modules import ImportedModule, Part, read_call
from amptutor.pytorch.importing.python_state import same_attributes, same_draws
from amptutor.pytorch.importing.settings import Settings, lent, settings_of
from amptutor.pytorch.importing.survey import survey
from amptutor.pytorch.importing.watching import Following, Watcher
from amptutor.runtime.inputs import Signature
from amptutor.support.errors import GraphError
from amptutor.support.pytree import static_values
from amptutor.support.source import locate, warn

MOST_RECORDINGS = 32


def _tensors(model: Any) -> dict[str, Any]:
    """Tied tensors appear under each of their names."""
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _layout(model: Any) -> dict[str, Any]:
    return {path: (t.shape, t.dtype, t.device) for path, t in _tensors(model).items()}


def _mirror(model: Any) -> ImportedModule:
    """What is one object in PyTorch, module or tensor, is one object here."""
    copies: dict[int, Any] = {}
    for path, tensor in _tensors(model).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{path} has no values yet. Call the model once in PyTorch first.")
        if tensor.device.type != "cpu":
            raise ValueError(
                f"{path} is on {tensor.device}, but a model is imported on the CPU. Pass "
                "module.cpu(), and move the result with .to(device)."
            )
        if id(tensor) not in copies:
            copy = copy_tensor(tensor, path)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            copies[id(tensor)] = (
                Parameter(copy, tensor.requires_grad) if is_parameter else make_state(copy)
            )
    for module in model.modules():
        kind = ImportedModule if module is model else Part
        copies[id(module)] = kind(type(module).__name__, module.extra_repr())
    for module in model.modules():
        part = copies[id(module)]
        settings = settings_of(module).items()
        part.__dict__ |= {name: v for name, v in settings if not hasattr(type(part), name)}
        parameters, buffers, children = internals.registries(module)
        for members in (parameters, buffers, children):
            part.__dict__ |= {name: copies.get(id(member)) for name, member in members.items()}
        for name in buffers:
            part._buffers[name] = internals.is_persistent(module, name)
    root: ImportedModule = copies[id(model)]
    return root


def _backward_hooks(model: Any) -> list[Caution]:
    """An export drops them, and the check of the outputs cannot notice."""
    owners = [*model.named_modules(), *model.named_parameters()]
    hooked = [path for path, owner in owners if internals.has_backward_hooks(owner)]
    text = (
        "Backward hooks are not imported, so the gradients may differ from PyTorch's. "
        f"There are some on {', '.join(path or 'the model itself' for path in hooked)}."
    )
    return [Caution(None, text)] if hooked else []


class Importer:
    """Keeps the PyTorch module for its code. Its weights and settings are not read again."""

    def __init__(self, model: Any, example: Signature) -> None:
        self.model = model
        self.modules = dict(model.named_modules())
        self.state_paths = list(_tensors(model))
        self._layout = _layout(model)
        self._settings = self._original_settings()
        self._floats = [dtype for _, dtype in example.types if dtype.is_floating_point] or [float32]
        self._recordings: dict[object, ExportedCall] = {}
        self._following = Following()
        self._carried: list[Caution] = []  # Only the example can show this.
        self._warned: set[Caution] = set()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _original_settings(self) -> Settings:
        return {path: settings_of(module) for path, module in self.modules.items()}

    def _as_exported(self, kind: TensorType) -> TensorType:
        """A half input under eager AMP must still meet the PyTorch module's float32 weights."""
        is_new = kind.dtype.is_floating_point and kind.dtype not in self._floats
        return TensorType(kind.shape, self._floats[0]) if is_new else kind

    def recording(
        self,
        root: Module,
        signature: Signature,
        state: Mapping[str, Tensor],
        example: Sequence[Tensor] | None = None,
    ) -> ExportedCall:
        """A new export is checked against PyTorch if there is an example."""
        for value in static_values(signature.spec):
            if not isinstance(value, int | float | str | torch.dtype | torch.device | None):
                hint = " Pass PyTorch's dtype." if isinstance(value, DType) else ""
                raise TypeError(
                    "An imported model takes tensors, arrays, numbers, text and None, also in "
                    f"tuples, lists and dicts, but got a {type(value).__name__}.{hint}{locate()}"
                )
        signature = signature._replace(types=tuple(map(self._as_exported, signature.types)))
        parts = dict(root.named_modules(remove_duplicate=False))
        settings = {
            path: {name: vars(parts[path]).get(name, value) for name, value in own.items()}
            for path, own in self._settings.items()
        }
        key = signature, repr(settings)
        if (recording := self._recordings.pop(key, None)) is None:
            with lent(self.modules, settings):
                recording = self._record(signature, state, example)
        self._recordings[key] = recording  # The latest is last.
        if len(self._recordings) > MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        self._report([*recording.cautions, *self._changed_since(settings)])
        return recording

    def _record(
        self, signature: Signature, state: Mapping[str, Tensor], example: Sequence[Tensor] | None
    ) -> ExportedCall:
        """If following a custom backward or a dtype is what fails, does without, and warns."""
        if _layout(self.model) != self._layout:
            raise GraphError(
                "A new kind of call needs a new export, but the PyTorch module has been moved, "
                f"converted or resized since it was imported. Call from_torch again.{locate()}"
            )
        following = self._following
        while True:
            watcher = Watcher(following)
            try:
                with same_attributes(self.model), same_draws() as draws:
                    recording = export(self.model, signature, watcher)
                survey(recording, state, signature.types)
                if example is not None:
                    # Other gradients come from rules of ours that have their own tests.
                    is_custom = following.backwards and watcher.functions.is_used
                    with same_attributes(self.model):
                        self._carried = check(
                            self.model, recording, state, signature, example, is_custom
                        )
                    self._following = following
            except GraphError:
                if following.backwards and watcher.functions.is_used:
                    following = following._replace(backwards=False)
                elif watcher.dtypes.is_used:
                    following = following._replace(dtypes=False)
                else:
                    raise
            else:
                recording.cautions += [*draws, *self._carried, *_backward_hooks(self.model)]
                return recording

    def _changed_since(self, settings: Settings) -> list[Caution]:
        """The settings that were changed on the PyTorch module, and not on its import."""
        return [
            Caution(
                None,
                f"The PyTorch module now has {'.'.join(filter(None, (path, name)))} = {value!r}, "
                f"but the import is a copy and has {settings[path][name]!r}. Set it on the import.",
            )
            for path, now in self._original_settings().items()
            for name, value in now.items()
            if name != "training" and name in settings[path]
            if value not in (self._settings[path][name], settings[path][name])
        ]

    def _report(self, cautions: list[Caution]) -> None:
        """Each is a Python warning once, and a part of every plan and diagnosis."""
        texts = {c: c.text + (locate(c.source) if c.source else "") for c in cautions}
        name = type(self.model).__name__
        if (trace := tracing.current.trace) is not None:
            start = f"The import of this {name} may differ from PyTorch."
            trace.warnings += [f"{start} {text}" for text in texts.values()]
        if new := [text for caution, text in texts.items() if caution not in self._warned]:
            self._warned.update(texts)
            warn(
                f"Under torch.autocast this {name} may run differently from its import, so "
                "confirm a diagnosis with flow.pytorch.diagnose." + "".join(f"\n- {t}" for t in new)
            )


def import_module(model: Any, args: Any, kwargs: Any) -> ImportedModule:
    tracing.refuse_inside_build("from_torch was called", "Import the model before the graph runs.")
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, but got {type(model).__name__}.")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"{path or 'This model'} is TorchScript, which has no Python to export. "
                "Pass the model as it was before torch.jit.script or torch.jit.trace."
            )
    if isinstance(args, Mapping):
        raise TypeError("example_args must be a tuple. Pass keyword inputs as example_kwargs=...")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"example_kwargs must be a dict, but got {type(kwargs).__name__}.")
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    signature, inputs = read_call(args, kwargs or {}, "cpu")
    if not inputs:
        raise ValueError(
            "from_torch needs an example to trace and check the model on: "
            "from_torch(module, example_args=(x,)), or example_kwargs={'input_ids': ids}."
        )
    root = _mirror(model)
    root._importer = Importer(model, signature)
    state = {path: root._tensor_at(path) for path in root._importer.state_paths}
    root._importer.recording(root, signature, state, [tensor.cpu() for tensor in inputs])
    return root
