"""Runs `torch.export` without decompositions, and reads its graph into an `ExportedCall`."""

import contextlib
import io
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx.traceback import preserve_node_meta

from amptutor.formats.dtypes import DType
from amptutor.frontend import Tensor, conversion
from amptutor.pytorch.importing.custom_functions import cut_out_backwards
from amptutor.pytorch.importing.exported import ExportedCall, Name
from amptutor.pytorch.importing.notes import (
    ARGUMENT,
    IGNORED,
    NOTE,
    Note,
    Notes,
    our_dtype,
    their_dtype,
    without_autocast,
)
from amptutor.pytorch.importing.outputs import Slot, map_results
from amptutor.pytorch.importing.steps import StepWriter, as_data, op_of
from amptutor.pytorch.importing.watching import Watcher
from amptutor.pytorch.importing.writes import resolve_writes
from amptutor.runtime.inputs import Signature
from amptutor.support.errors import GraphError
from amptutor.support.pytree import unflatten
from amptutor.support.source import calling_line

# Calls that leave a node, but compute nothing.
_IDLE = ("_assert_tensor_metadata.", "_assert_async.", "promote_types.", "result_type.")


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


class _Reader(StepWriter):
    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self.recording.cautions = notes.cautions
        self.notes, self.note = notes.notes, Note(calling_line(), ())
        self.marked: list[Name] = []  # the arguments of the next step of our own

    def read(self, node: Any) -> None:
        # A node that the export added by itself goes with the one before it.
        position = node.meta.get("custom", {}).get(NOTE)
        self.note = note = self.note._replace(op=None) if position is None else self.notes[position]
        op, (args, kwargs) = op_of(node.target), as_data((node.args, node.kwargs), _name_of)
        if note.op == ARGUMENT:
            self.marked.append(args[0])
        is_unused = node.target is operator.getitem and not node.users
        if op[0].startswith(_IDLE) or is_unused or note.op == IGNORED:
            return
        if note.op is not None:
            op, args, kwargs, self.marked = (note.op, False), tuple(self.marked), note.kwargs, []
        modules = list(node.meta.get("nn_module_stack", {}).values())
        module = _path(modules[-1][0]) if modules else ""
        self.add(node.name, node.meta.get("val"), op, (args, kwargs), note, module)


def _name_of(value: Any) -> Any:
    return Name(value.name) if isinstance(value, torch.fx.Node) else value


def export(model: Any, signature: Signature, watcher: Watcher) -> ExportedCall:
    """Records `model` for one kind of call, in the train or eval mode that it is in."""
    call, notes = _Call(signature, watcher), watcher.notes
    examples = tuple(torch.zeros(shape, dtype=their_dtype(d)) for shape, d in signature.types)
    try:
        with (
            torch.enable_grad(),
            preserve_node_meta(),
            without_autocast(notes.regions),
            contextlib.redirect_stderr(io.StringIO()),  # A failed export prints its whole graph.
            warnings.catch_warnings(),
        ):
            # The check finds out whether such an attribute matters.
            warnings.filterwarnings("ignore", "The tensor attribute")
            program = torch.export.export(_Flat(model, call), examples, strict=False)
    except GraphError:
        raise
    except Exception as error:
        first_line = next(iter(str(error).strip().splitlines()), "")
        source = notes.notes[-1].source if notes.notes else None
        place = f"\n  after or at {source}: {source.code}" if source else ""
        raise GraphError(
            f"torch.export could not trace this {type(model).__name__} on tensors "
            f"({', '.join(map(str, signature.types))}). {type(error).__name__}: {first_line}\n"
            "Check that the model runs on these arguments in PyTorch, and that no `if` or shape "
            "in it depends on a tensor's values. flow.pytorch.diagnose needs no export, and takes "
            f"such models too.{place}"
        ) from error

    reader, nodes = _Reader(notes), list(program.graph.nodes)
    recording = reader.recording
    inputs = [reader.declare(n.name, n.meta["val"]) for n in nodes if n.op == "placeholder"]
    for name, spec in zip(inputs, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            recording.inputs.append(name)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            recording.state[name] = _path(spec.target)
        else:
            recording.constants[name] = copy_tensor(program.constants[spec.target], spec.target)
    for node in nodes[len(inputs) : -1]:
        reader.read(node)
    outputs = as_data(nodes[-1].args[0], _name_of)
    by_path = {path: name for name, path in recording.state.items()}
    count = len(outputs) - len(call.assigned)
    recording.outputs, recording.returned = list(outputs[:count]), call.returned
    recording.updates = dict(zip([by_path[p] for p in call.assigned], outputs[count:], strict=True))
    resolve_writes(recording, reader.memories)
    cut_out_backwards(recording)
    return recording
