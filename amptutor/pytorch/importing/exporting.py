"""Runs `torch.export` without decompositions, and reads its graph into a `ExportedCall`."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx.traceback import preserve_node_meta

from amptutor.formats.dtypes import DType, TensorType
from amptutor.frontend import Tensor, conversion
from amptutor.pytorch.importing.exported import READ_DTYPE, ExportedCall, ExportedOp, Name
from amptutor.pytorch.importing.outputs import Slot, map_results
from amptutor.pytorch.importing.watching import (
    NOTE,
    Note,
    Watcher,
    our_dtype,
    their_dtype,
    without_autocast,
)
from amptutor.pytorch.importing.writes import Memory, resolve_writes
from amptutor.runtime.inputs import Signature
from amptutor.support.errors import GraphError
from amptutor.support.pytree import unflatten
from amptutor.support.source import calling_line

# Where a tensor lies and how it is laid out are the engine's business.
_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}


def copy_tensor(tensor: Any, name: str) -> Tensor:
    if our_dtype(tensor.dtype) is None or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} is a {tensor.layout} tensor of {tensor.dtype}, but amptutor has only dense "
            f"tensors of {', '.join(map(str, DType))}. Convert it first."
        )
    return conversion.from_dlpack(tensor.detach().cpu().contiguous())


@dataclass
class _Call:
    """One call of the model, as a function from tensors to tensors, whatever it takes and gives."""

    signature: Signature
    watcher: Watcher
    returned: Any = None
    assigned: tuple[str, ...] = ()  # the buffers whose next values follow the results

    def run(self, model: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
        args, kwargs = unflatten(self.signature.spec, iter(tensors))
        before = dict(model.named_buffers(remove_duplicate=False))
        results: list[Any] = []
        self.returned = map_results(
            self.watcher.call(model, args, kwargs), lambda value: _as_slot(value, results)
        )
        # The export loses `self.buffer = value` in any module but the outermost.
        after = dict(model.named_buffers(remove_duplicate=False))
        self.assigned = tuple(p for p, old in before.items() if after.get(p, old) is not old)
        return (*results, *(after[path] for path in self.assigned))


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, call: _Call) -> None:
        super().__init__()
        self.model, self.run = model, call.run

    def forward(self, *tensors: Any) -> Any:
        return self.run(self.model, tensors)


def _as_slot(value: Any, results: list[Any]) -> Any:
    if torch.is_tensor(value):
        results.append(value)
        return Slot(len(results) - 1)
    if isinstance(value, int | float | str | None):
        return value
    kind = type(value).__name__
    fix = (
        "Pass use_cache=False, in example_kwargs and in each call."
        if "Cache" in kind
        else "Return tensors, alone or in tuples, lists, dicts and dataclasses."
    )
    raise GraphError(f"The model returns a {kind}, which cannot be imported. {fix}")


def _path(name: str) -> str:
    """A module's or a tensor's path, without that of `_Flat`."""
    return name.partition(".")[2]


class _Reader:
    def __init__(self, watcher: Watcher) -> None:
        self.recording = ExportedCall(cautions=watcher.cautions)
        self.memories: dict[Name, Memory] = {}
        self.notes = watcher.notes
        self.note = Note(calling_line(), ())

    def name(self, node: Any, scope: str = "") -> Name:
        name, value = Name(scope + node.name), node.meta.get("val")
        is_dense = torch.is_tensor(value) and value.layout == torch.strided
        if is_dense and all(isinstance(size, int) for size in value.shape):
            storage = value.untyped_storage()._cdata
            shape = tuple(value.shape)
            self.memories[name] = Memory(storage, shape, value.stride(), value.storage_offset())
        return name

    def read(self, module: Any, inputs: Sequence[Any], scope: str, has_grad: bool) -> Any:
        """Adds a graph's steps, with those of the blocks in it, and returns its outputs."""
        nodes = module.graph.nodes
        values = dict(zip((n for n in nodes if n.op == "placeholder"), inputs, strict=True))

        def plain(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(plain, value))
            if isinstance(value, torch.dtype):
                return our_dtype(value) or str(value)
            if isinstance(value, torch.device | torch.layout | torch.memory_format):
                return str(value)
            return values[value] if isinstance(value, torch.fx.Node) else value

        for node in (node for node in nodes if node.op != "placeholder"):
            args = plain(node.args)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
                values[node] = self.read(args[1], args[2:], f"{scope}{node.name}/", args[0])
            elif node.target is operator.getitem and isinstance(args[0], tuple):
                values[node] = args[0][args[1]]
            else:
                values[node] = self.name(node, scope)
                kwargs = {k: plain(v) for k, v in node.kwargs.items() if k not in _PLACEMENT}
                self.add_step(node, values[node], args, kwargs, has_grad)
        raise AssertionError("A graph ends with its output.")

    def add_step(
        self, node: Any, name: Name, args: Any, kwargs: Mapping[str, Any], has_grad: bool
    ) -> None:
        # A node that the export added by itself goes with the one before it.
        position = node.meta.get("custom", {}).get(NOTE)
        self.note = self.note if position is None else self.notes[position]
        op, writes = _op_of(node.target)
        if op == "_assert_tensor_metadata.default":
            if position is None or not self.note.reads_dtype:
                return
            op, args, kwargs = READ_DTYPE, args[:1], {}
        value, kind, problem = node.meta.get("val"), None, None
        if name in self.memories and (dtype := our_dtype(value.dtype)):
            kind = TensorType(self.memories[name].shape, dtype)
        elif name in self.memories:
            problem = f"it makes a tensor of {value.dtype}"
        elif torch.is_tensor(value):
            problem = "its result is sparse, or has a shape that depends on values"
        if "out" in kwargs:
            problem = "the argument out= is not supported"
        modules = list(node.meta.get("nn_module_stack", {}).values())
        self.recording.steps.append(
            ExportedOp(
                result=name,
                op=op,
                args=args,
                kwargs=kwargs,
                type=kind,
                module=_path(modules[-1][0]) if modules else "",
                source=self.note.source,
                regions=self.note.regions,
                has_grad=has_grad,
                writes=writes,
                problem=problem,
            )
        )


def _op_of(target: Any) -> tuple[str, bool]:
    """An op's name, and whether it writes to its first argument."""
    if not isinstance(target, torch._ops.OpOverload):
        return getattr(target, "__name__", str(target)), False
    if target.namespace != "aten":
        return str(target).replace(".", "::", 1), False
    name, overload = target.__name__.split(".")
    first = next(iter(target._schema.arguments), None)
    if first is None or first.alias_info is None or not first.alias_info.is_write:
        return target.__name__, False
    # "__iand__" becomes "__and__". Ops such as unsqueeze_ change a shape, but no element.
    pure = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    return f"{pure}.{overload}", torch.Tag.inplace_view not in target.tags


def export(model: Any, signature: Signature) -> ExportedCall:
    """Records `model` for one kind of call, in the train or eval mode that it is in."""
    watcher = Watcher()
    call = _Call(signature, watcher)
    examples = tuple(torch.zeros(shape, dtype=their_dtype(d)) for shape, d in signature.types)
    try:
        with torch.enable_grad(), preserve_node_meta(), without_autocast(watcher.regions):
            program = torch.export.export(_Flat(model, call), examples, strict=False)
    except GraphError:
        raise
    except Exception as error:
        first_line = next(iter(str(error).strip().splitlines()), "")
        source = watcher.notes[-1].source if watcher.notes else None
        place = f"\n  after or at {source}: {source.code}" if source else ""
        raise GraphError(
            f"torch.export could not trace this {type(model).__name__} on tensors "
            f"({', '.join(map(str, signature.types))}). {type(error).__name__}: {first_line}\n"
            "Check that the model runs on these arguments in PyTorch, and that no `if` or shape "
            f"in it depends on a tensor's values.{place}"
        ) from error

    reader = _Reader(watcher)
    recording = reader.recording
    inputs = [reader.name(node) for node in program.graph.nodes if node.op == "placeholder"]
    for name, spec in zip(inputs, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            recording.inputs.append(name)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            recording.state[name] = _path(spec.target)
        else:
            recording.constants[name] = copy_tensor(program.constants[spec.target], spec.target)
    outputs = reader.read(program.graph_module, inputs, "", True)
    by_path = {path: name for name, path in recording.state.items()}
    count = len(outputs) - len(call.assigned)
    recording.outputs, recording.returned = list(outputs[:count]), call.returned
    recording.updates = dict(zip([by_path[p] for p in call.assigned], outputs[count:], strict=True))
    resolve_writes(recording, reader.memories)
    return recording
