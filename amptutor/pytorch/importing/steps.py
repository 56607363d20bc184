"""Turns PyTorch's calls into steps, whether an export or a decomposition made them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from amptutor.formats.dtypes import TensorType
from amptutor.pytorch import internals
from amptutor.pytorch.importing.exported import CallSource, ExportedCall, ExportedOp, Name
from amptutor.pytorch.importing.notes import Note, our_dtype
from amptutor.pytorch.importing.writes import Memory
from amptutor.support.errors import GraphError

# Where a tensor lies and how it is laid out are the engine's business.
_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}


def as_data(value: Any, name_of: Callable[[Any], Any]) -> Any:
    """An argument with no PyTorch in it. `name_of` gets all that may stand for a tensor."""
    if isinstance(value, Mapping):
        return {k: as_data(item, name_of) for k, item in value.items() if k not in _PLACEMENT}
    if isinstance(value, tuple | list):
        return tuple(as_data(item, name_of) for item in value)
    if isinstance(value, torch.dtype):
        return our_dtype(value) or str(value)
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return str(value)
    return name_of(value)


def op_of(target: Any) -> tuple[str, bool]:
    """An op's name, and whether it writes to its first argument."""
    if not hasattr(target, "overloadpacket"):
        return getattr(target, "__name__", str(target)), False
    if target.namespace != "aten":
        return str(target).replace(".", "::", 1), False
    name, overload = target.__name__.split(".")
    first = internals.argument_names(target)[:1]
    if not name.endswith("_") or first != internals.written_arguments(target)[:1]:
        return target.__name__, False
    # "__iand__" becomes "__and__". Ops such as unsqueeze_ change a shape, but no element.
    pure = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    return f"{pure}.{overload}", torch.Tag.inplace_view not in target.tags


def memory_of(value: Any) -> Memory | None:
    is_dense = torch.is_tensor(value) and value.layout == torch.strided
    if not is_dense or not all(isinstance(size, int) for size in value.shape):
        return None
    if internals.private("torch._C._functorch", "is_functorch_wrapped_tensor")(value):
        raise GraphError(
            "This model uses torch.vmap or torch.func, which cannot be imported. "
            "Write that part with batched ops."
        )
    storage = internals.member(value.untyped_storage(), "_cdata")
    return Memory(storage, tuple(value.shape), value.stride(), value.storage_offset())


class StepWriter:
    def __init__(self) -> None:
        self.recording = ExportedCall()
        self.memories: dict[Name, Memory] = {}

    def declare(self, label: str, value: Any) -> Name:
        """`value` is a tensor with no elements, or whatever else a call gave."""
        if (memory := memory_of(value)) is not None:
            self.memories[Name(label)] = memory
        return Name(label)

    def add(
        self,
        label: str,
        value: Any,
        op: tuple[str, bool],
        arguments: tuple[Any, Mapping[str, Any]],
        note: Note,
        module: str,
    ) -> Name:
        name, kind, problem = self.declare(label, value), None, None
        if name in self.memories and (dtype := our_dtype(value.dtype)):
            kind = TensorType(self.memories[name].shape, dtype)
        elif name in self.memories:
            problem = f"it makes a tensor of {value.dtype}"
        elif torch.is_tensor(value):
            problem = "its result is sparse, or has a shape that depends on values"
        if "out" in arguments[1]:
            problem = "the argument out= is not supported"
        source = note.source
        if op[1] and isinstance(source, CallSource):
            source = CallSource.of(source, source.site._replace(writes=True))
        self.recording.steps.append(
            ExportedOp(
                result=name,
                op=op[0],
                args=arguments[0],
                kwargs=arguments[1],
                type=kind,
                module=module,
                source=source,
                regions=note.regions,
                has_grad=note.has_grad,
                writes=op[1],
                problem=problem,
            )
        )
        return name
