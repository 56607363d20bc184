"""For an op that has no translation, asks PyTorch how it is made of simpler ones.

Autocast sees inside a composite op that is on none of its lists, so such a body is colored op by
op. Any other op is a kernel to autocast. Its body becomes one op here too: it has the class that
CUDA's lists give it, computes in float32, and rounds once.
"""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from amptutor.formats.dtypes import DType, TensorType
from amptutor.ir.op import OpClass
from amptutor.pytorch import internals
from amptutor.pytorch.autocast_lists import CUDA_RULES
from amptutor.pytorch.importing import formulas
from amptutor.pytorch.importing.exported import TAKE, ExportedCall, ExportedOp, Name, names_in
from amptutor.pytorch.importing.exporting import copy_tensor
from amptutor.pytorch.importing.notes import Note, their_dtype
from amptutor.pytorch.importing.steps import StepWriter, as_data, memory_of, op_of
from amptutor.pytorch.importing.writes import resolve_writes

_CLASSES: dict[str, OpClass] = {"half": "white", "float32": "black", "float32_result": "black"}


def _overload(op: str) -> Any:
    namespace, _, name = op.rpartition("::")
    try:
        return functools.reduce(getattr, [namespace or "aten", *name.split(".")], torch.ops)
    except AttributeError:
        raise NotImplementedError from None


def _is_composite(function: Any) -> bool:
    return bool(function.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def _decomposition(function: Any) -> Any:
    if _is_composite(function):
        return function.decompose
    return internals.private("torch._decomp", "decomposition_table").get(function)


def _class_of(step: ExportedOp, function: Any) -> OpClass | None:
    """None if the body is to be colored op by op."""
    if any(isinstance(value, DType) for value in (*step.args, *step.kwargs.values())):
        return None  # The result's dtype is not AMP's to choose.
    rule = CUDA_RULES.get(step.op.removesuffix(".default"))
    if rule is None and _is_composite(function) and not formulas.has(step):
        return None
    return _CLASSES.get(rule or "", "unlisted")


class _Recorder(internals.DispatchMode):
    """Writes a step for each op that a decomposition calls."""

    def __init__(self, step: ExportedOp) -> None:
        super().__init__()
        self.writer, self._step = StepWriter(), step
        self._named: dict[int, tuple[Name, Any]] = {}  # It keeps each tensor, and so its id.

    def remember(self, name: Name, tensor: Any) -> Any:
        self._named[id(tensor)] = name, tensor
        return tensor

    def name_of(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        if id(value) not in self._named:  # as from torch.tensor(...)
            name = self.writer.declare(f"{self._step.result}/constant_{len(self._named)}", value)
            with internals.unobserved():
                self.writer.recording.constants[name] = copy_tensor(value, name)
            self.remember(name, value)
        return self._named[id(value)][0]

    def _add(self, value: Any, op: tuple[str, bool], args: Any, kwargs: Any) -> Name:
        label = f"{self._step.result}/{len(self.writer.recording.steps)}"
        name = self.writer.add(
            label, value, op, (args, kwargs), Note(self._step.source, ()), self._step.module
        )
        self.remember(name, value)
        return name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(map(torch.is_tensor, internals.tree_leaves(result))):
            name = self._add(result, op_of(func), *as_data((args, kwargs or {}), self.name_of))
            for position, part in enumerate(result if isinstance(result, tuple | list) else ()):
                self._add(part, ("getitem", False), (name, position), {})
        return result


def _as_argument(value: Any, tensors: Mapping[Name, Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_argument(item, tensors) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_as_argument(item, tensors) for item in value]
    if isinstance(value, DType):
        return their_dtype(value)
    return tensors[value] if isinstance(value, Name) else value


def _alone(step: ExportedOp, inputs: list[Name], results: int | None = None) -> ExportedCall:
    if results is None:
        return ExportedCall(inputs=inputs, steps=[step], outputs=[step.result])
    pick = replace(step, op="getitem", kwargs={}, is_formula=False)
    parts = [
        replace(pick, result=Name(f"{step.result}/{i}"), args=(step.result, i))
        for i in range(results)
    ]
    names = [part.result for part in parts]
    return ExportedCall(inputs=inputs, steps=[step, *parts], outputs=names, returned=tuple(names))


def _record(step: ExportedOp, function: Any, types: Mapping[Name, TensorType]) -> ExportedCall:
    recorder = _Recorder(step)
    writer, body = recorder.writer, recorder.writer.recording
    fake_mode = internals.private("torch._subclasses", "FakeTensorMode")(allow_non_fake_inputs=True)
    # In inference mode a composite op reaches a dispatch mode whole. oneDNN would hide an LSTM.
    with fake_mode, torch.inference_mode(), torch.backends.mkldnn.flags(enabled=False):
        tensors = {n: torch.empty(t.shape, dtype=their_dtype(t.dtype)) for n, t in types.items()}
        body.inputs = [writer.declare(n, recorder.remember(n, t)) for n, t in tensors.items()]
        args, kwargs = _as_argument((step.args, step.kwargs), tensors)
        decomposition = _decomposition(function)
        if function.is_view and not _is_composite(function):
            view = memory_of(function(*args, **kwargs))
            assert view is not None
            taken = (step.args[0], view.addresses())
            return _alone(replace(step, op=TAKE, args=taken, kwargs={}), body.inputs)
        if decomposition is None:
            raise NotImplementedError
        with recorder:
            result = decomposition(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        body.returned = as_data(result, recorder.name_of)
    body.outputs = names_in(body.returned)
    resolve_writes(body, writer.memories)
    return body


def _evaluate(step: ExportedOp, function: Any) -> ExportedCall:
    """An op with no tensors in it, such as a window function, is a constant."""
    args, kwargs = _as_argument((step.args, step.kwargs), {})
    constant = copy_tensor(function(*args, **kwargs), step.op)
    return ExportedCall(constants={step.result: constant}, outputs=[step.result])


def decompose(step: ExportedOp, types: Mapping[Name, TensorType]) -> ExportedOp:
    """The step with a body. `types` are those of the tensors that it reads."""
    function = _overload(step.op)
    inner = replace(step, regions=(), has_grad=True, writes=False)
    op_class = _class_of(step, function) if types else None
    if op_class is not None:
        types = {name: kind._replace(dtype=kind.dtype.compute) for name, kind in types.items()}
    if formulas.has(step):
        body = _alone(replace(inner, is_formula=True), list(types), formulas.count_results(step))
        return replace(step, body=body, op_class=op_class)
    try:
        with warnings.catch_warnings(action="ignore"):
            is_constant = not types and torch.Tag.nondeterministic_seeded not in function.tags
            body = _evaluate(inner, function) if is_constant else _record(inner, function, types)
    except (RuntimeError, AssertionError) as error:  # NotImplementedError is the first kind.
        raise NotImplementedError from error
    return replace(step, body=body, op_class=op_class)
