"""Replays a graph's batches under any policy, dtype and scale, and changes nothing."""

import glob
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from amptutor.amp.policy import Policy
from amptutor.amp.recipes.recipe import Recipe
from amptutor.amp.scaler import StaticGradScaler
from amptutor.backends.base import Backend, DeviceArray, Executable, Readback
from amptutor.compiler import probe, reference
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.compiler.recipe import layer_recipes
from amptutor.compiler.setup import SCALE, SEED, STEP
from amptutor.formats.dtypes import DType, HostArray, TensorType, float16, float64
from amptutor.frontend import Tensor
from amptutor.inspection.fix_code import fix_code
from amptutor.inspection.flops import half_share
from amptutor.inspection.imported import errors_in_pytorch
from amptutor.inspection.steps import GraphStep
from amptutor.inspection.taps import Taps, overriding_recipes, tapped
from amptutor.ir.lowering import lower_alone
from amptutor.ir.op import Call
from amptutor.ir.program import INPUT
from amptutor.kernels.primitives import raise_failed_check
from amptutor.observe.measurements import Comparison, Magnitudes
from amptutor.observe.operands import LayerOperands, as_matrix
from amptutor.observe.ranges import Ranges, layers_of
from amptutor.observe.replays import Batch, Remedy, Replay, Replayer, Settings
from amptutor.observe.sources import Arguments
from amptutor.ops import casts
from amptutor.runtime.histories import Histories
from amptutor.runtime.inputs import Signature, arrays_for, read_arguments
from amptutor.runtime.members import Members, backend_of, bound_arrays

Data = list[Tensor | HostArray]


class _Inputs(NamedTuple):
    signature: Signature
    data: Data
    step: int  # With the seed, it decides the dropout masks.


def _micro_batches(data: Data, parts: int) -> list[Data]:
    """The inputs of each part, as gradient accumulation splits them. A scalar goes to all."""
    arrays = [np.asarray(value) for value in data]
    pieces = [np.split(array, parts) if array.ndim else [array] * parts for array in arrays]
    return [[piece[part] for piece in pieces] for part in range(parts)]


def _half_copy(
    backend: Backend, array: DeviceArray, kind: TensorType, dtype: DType
) -> tuple[DeviceArray, Comparison]:
    cast = Call(casts.cast, ("x",), (kind,), (("dtype", dtype),))
    (copy,) = backend.run(lower_alone(cast).launch_plan, [array])
    compare = Call(probe.PROBE, ("x", "reference"), (kind._replace(dtype=dtype), kind), ())
    (row,) = backend.run(lower_alone(compare).launch_plan, [copy, array])
    return copy, Comparison(*backend.download(row, float64).tolist())


def _nonfinite_in_leaf(step: GraphStep, data: Data, name: str) -> int:
    inputs = [node.name for node in step.forward.nodes if node.op == INPUT]
    leaves = {**step.compilation.bindings.tensors, **dict(zip(inputs, data, strict=True))}
    return int(np.count_nonzero(~np.isfinite(np.asarray(leaves[name], np.float64))))


class GraphReplayer(Replayer):
    """Remembers each replay's summaries, but holds the memory of only one program at a time."""

    def __init__(self, members: Members, seed: int, calls: Sequence[Arguments]) -> None:
        self._members, self._seed, setup, scaler = members, seed, members.setup, members.scaler
        self.is_training = bool(setup.optimizers)
        self.has_scaler, self.scaler_rule = scaler is not None, scaler._rule if scaler else None
        scale = scaler.get_scale() if scaler and self.is_training else 1.0
        self.settings = Settings(setup.amp_dtype, scale, recipe=setup.recipe)
        # Scales can be tried on a graph that has no scaler, too. Half parameters allow none.
        self.can_scale = self.is_training and not any(
            parameter.dtype.is_half and parameter.requires_grad for parameter in setup.trained
        )
        self._scaling = setup.scaling or (
            StaticGradScaler(1.0)._scaling() if self.can_scale else None
        )
        self._pruned: dict[Signature, Compilation] = {}
        self._steps: dict[tuple[Signature, Settings], GraphStep] = {}
        self._lowered: dict[GraphStep, Compilation] = {}
        self._tapped: dict[GraphStep, tuple[Compilation, list[Taps]]] = {}
        self._loaded: tuple[Compilation, Executable] | None = None
        self._copies: dict[tuple[str, DType], tuple[DeviceArray, Comparison]] = {}
        self._replays: dict[tuple[Batch, Settings], Replay] = {}
        self._inputs: dict[Batch, _Inputs] = {}
        for number, call in enumerate(calls):
            self._add_batch(number, *read_arguments(*call))
        self.batches = list(self._inputs)

    def _add_batch(self, number: int, signature: Signature, data: Data) -> None:
        members, setup = self._members, self._members.setup
        if signature not in self._pruned:
            traced, _ = members.trace(signature, members.backend() or backend_of(data))
            self._pruned[signature] = resume(traced, "prune")
        parts = setup.accumulation_steps if self.is_training else 1
        first = setup.counters.calls.item() * parts
        for part, inputs in enumerate(_micro_batches(data, parts) if parts > 1 else [data]):
            self._inputs[Batch(number, part)] = _Inputs(signature, inputs, first + part)

    def _policy(self, settings: Settings) -> Policy:
        policy = self._members.setup.policy
        kept = dict.fromkeys([*policy.keep_fp32, *map(glob.escape, settings.kept)])
        return policy.replace(keep_fp32=tuple(kept)) if settings.kept else policy

    def step(self, batch: Batch, settings: Settings) -> GraphStep:
        signature, _ = key = (self._inputs[batch].signature, settings._replace(scale=1.0))
        if key not in self._steps:
            changes = {"policy": self._policy(settings), "amp_dtype": settings.dtype}
            pruned = self._pruned[signature].at("prune", recipe=settings.recipe, **changes)
            if settings.overrides_recipes:
                pruned = replace(pruned, program=overriding_recipes(pruned.program))
            self._steps[key] = GraphStep(resume(pruned, "remove_markers"))
        return self._steps[key]

    def recipes(self, settings: Settings) -> list[Recipe]:
        programs = {self.step(batch, settings).forward for batch in self.batches}
        found = (each for p in programs for each in layer_recipes(p, settings.recipe).values())
        return sorted(set(found), key=repr)

    def _lower(self, step: GraphStep, replay: str, until: str = "plan_memory") -> Compilation:
        compilation, target = step.compilation, step.compilation.bindings.backend.target
        changes = {"replay": replay, "scaling": self._scaling, "target": target}
        return resume(compilation.at("remove_markers", **changes), until)

    def replay(self, batch: Batch, settings: Settings) -> Replay:
        if (batch, settings) not in self._replays:
            step = self.step(batch, settings)
            if step not in self._lowered:
                self._lowered[step] = self._lower(step, "compare")
            lowered = self._lowered[step]
            rows, program = (
                self._run(lowered, batch, settings.scale),
                lowered.at("drop_updates").program,
            )
            tensors = {name: Comparison(*row.tolist()) for name, row in rows.items()}
            for node in program.nodes:
                if reference.repeats_its_input(node, program) and node.inputs[0] in tensors:
                    tensors.setdefault(node.name, tensors[node.inputs[0]])
            tensors |= {name: comparison for (name, _), (_, comparison) in self._copies.items()}
            leaves = partial(_nonfinite_in_leaf, step, self._inputs[batch].data)
            self._replays[batch, settings] = Replay(
                batch, settings, step, program, tensors, leaves, errors_in_pytorch(step.compilation)
            )
        return self._replays[batch, settings]

    def operands(self, batch: Batch, settings: Settings) -> list[LayerOperands]:
        step = self.step(batch, settings)
        if step not in self._tapped:
            self._tapped[step] = tapped(self._lower(step, "count", until="drop_updates"))
        lowered, taps = self._tapped[step]
        if not taps:
            return []
        outputs, _ = self._launch(lowered, batch, settings.scale)
        values = {}
        for name, array in zip(lowered.program.outputs, outputs, strict=True):
            node = lowered.program.by_name[name]
            flat = lowered.bindings.backend.download(array, node.dtype)
            values[name] = as_matrix(flat.reshape(node.shape))
        return [each.filled(values) for each in taps]

    def ranges(self) -> Ranges:
        """A half run cannot tell what it flushed to zero, so the reference alone is counted."""
        dtype, scale = self.settings.dtype, self.settings.scale
        settings = Settings(dtype or float16, scale).without_recipes()
        lowered = self._lower(self.step(self.batches[0], settings), "count")
        runs = [self._run(lowered, batch, scale) for batch in self.batches]
        counted = {
            name: Magnitudes.pooled([probe.read_magnitudes(rows[name]) for rows in runs])
            for name in lowered.program.report
        }
        layers = layers_of(lowered.at("drop_updates").program, counted)
        return Ranges(layers, dtype or float16, dtype is not None, scale)

    def _load(self, lowered: Compilation) -> Executable:
        program, bindings = lowered.program, lowered.bindings
        copies = reference.weight_copies(lowered.at("drop_updates").program)
        copies = copies if lowered.setup.replay == "compare" else {}
        leaves = [node for node in program.nodes if node.definition is None and node.op != INPUT]
        bound = {node.name: node for node in leaves if node.name not in copies}
        histories = Histories(self._members.histories)  # What a replay adds is not the graph's.
        tensors = replace(self._members, histories=histories).bound_tensors(bindings)
        memory = bound_arrays([*bound.values()], tensors, bindings)
        arrays = dict(zip(bound, memory, strict=True))
        wanted = {(name, node.dtype) for name, node in copies.items()}
        self._copies = {key: copy for key, copy in self._copies.items() if key in wanted}
        for name, node in copies.items():
            if (name, node.dtype) not in self._copies:
                weight = bindings.tensors[node.inputs[0]]
                array = weight._array_on(bindings.backend)
                copy = _half_copy(bindings.backend, array, weight._type, node.dtype)
                self._copies[name, node.dtype] = copy
            arrays[name] = self._copies[name, node.dtype][0]
        return bindings.backend.load(lowered.launch_plan, [arrays[node.name] for node in leaves])

    def _launch(
        self, lowered: Compilation, batch: Batch, scale: float
    ) -> tuple[list[DeviceArray], HostArray]:
        """The outputs and the report."""
        program, (_, data, step) = lowered.program, self._inputs[batch]
        if self._loaded is None or self._loaded[0] is not lowered:
            self._loaded = None  # Its memory goes before the next program's comes.
            self._loaded = lowered, self._load(lowered)
        fed = {SEED: self._seed, STEP: step, SCALE: scale}
        fed[reference.REFERENCE_SCALE] = 1.0
        given = iter(arrays_for(lowered.bindings.backend, data))
        inputs = [
            np.asarray(fed[node.name], node.dtype.numpy) if node.name in fed else next(given)
            for node in program.nodes
            if node.op == INPUT
        ]
        reports: deque[tuple[Any, Readback]] = deque()
        outputs = self._loaded[1].launch(inputs, reports, None)
        report = reports[0][1].read() if reports else np.zeros(0)
        raise_failed_check(lowered.launch_plan.checks, report)
        return outputs, report

    def _run(self, lowered: Compilation, batch: Batch, scale: float) -> dict[str, HostArray]:
        """The row of each probed node."""
        if not lowered.program.report:
            return {}
        _, report = self._launch(lowered, batch, scale)
        places = probe.report_places(lowered.program, len(lowered.launch_plan.checks))
        return {name: report[at] for name, at in places.items()}

    def half_flops(self, batch: Batch, settings: Settings) -> float:
        return half_share(self.step(batch, settings).forward)

    def remedy(self, settings: Settings, close: Sequence[str]) -> Remedy:
        old, policy = self.settings, self._policy(settings)
        dtype = settings.dtype if settings.dtype is not old.dtype else None
        scale = settings.scale if settings.scale != old.scale else None
        programs = [pruned.program for pruned in self._pruned.values()]
        # A model from another framework knows how to say the fix there.
        imported: dict[str, Any] = {
            p: m for p, m in self._members.modules() if hasattr(m, "_translate_fix")
        }
        translate = next((model._translate_fix for model in imported.values()), None)

        def half_flops(others: list[str]) -> float:
            return self.half_flops(
                self.batches[0], settings._replace(kept=(*settings.kept, *others))
            )

        other_code, note = (
            translate(imported, programs, policy, dtype, scale, half_flops)
            if translate
            else ({}, "")
        )
        return Remedy(
            code=fix_code(self._members, policy, old, settings, close),
            policy=policy if settings.kept else None,
            other_code=other_code,
            note=note,
        )
