"""What can be seen to be wrong in a colored graph without running it.

These are worked out when `plan.warnings` is read, and so cost an ordinary call nothing. A line of
the user's code gets each warning once, however many layers run it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.formats.dtypes import DType, HostArray, float16
from amptutor.formats.rounding import convert
from amptutor.inspection.imported import errors_in_pytorch, is_imported
from amptutor.ir.op import Trait
from amptutor.ir.program import BUFFER, CONSTANT, OUTPUT, Node, Program
from amptutor.support.errors import GraphError
from amptutor.support.source import Source, locate

# A key that says which warnings are the same, and the text.
_Keyed = tuple[object, str]


def _lost_value(values: HostArray, dtype: DType) -> tuple[float, float] | None:
    """A value that does not survive, and what it becomes. A table may lose its tiniest entries."""
    values = values[np.isfinite(values) & (values != 0)]
    if not values.size:
        return None
    value = values[np.argmax(np.abs(values))]
    rounded = float(convert(np.array([value]), dtype)[0])
    return (float(value), rounded) if rounded == 0 or math.isinf(rounded) else None


def _behind_views(program: Program, name: str) -> Node:
    node = program.by_name[name]
    while node.has(Trait.VIEW):
        node = program.by_name[node.inputs[0]]
    return node


def _constants_of(node: Node, compilation: Compilation) -> Iterator[HostArray]:
    """The constants that this half node rounds."""
    if node.op == "cast":
        leaf = _behind_views(compilation.stages["cast"], node.inputs[0])
        if leaf.op in (CONSTANT, BUFFER) and leaf.dtype.is_floating_point:
            yield compilation.bindings.tensors[leaf.name].numpy().astype(np.float64)
    for name, value in node.attributes:
        if isinstance(value, int | float):
            is_mask = node.has(Trait.SCALES) and value < -1  # as in (1 - mask) * -1e9
            if is_mask or (node.definition and name in node.definition.fills):
                yield np.array([value], np.float64)


def _lost_constants(compilation: Compilation) -> Iterator[_Keyed]:
    errors = errors_in_pytorch(compilation)
    for node in compilation.stages["cast"].nodes:
        if not node.dtype.is_half:
            continue
        for values in _constants_of(node, compilation):
            if lost := _lost_value(values, node.dtype):
                value, rounded = lost
                advice = (
                    "As an epsilon it guards against nothing. Use a larger one"
                    if rounded == 0
                    else "Zero times it is NaN, and so is the softmax of a row that it fills. "
                    "Use a value that fits"
                )
                if node.name in errors:
                    advice = (
                        "PyTorch raises a RuntimeError here. "
                        "Use a value that fits, such as torch.finfo(x.dtype).min"
                    )
                user = node.name
                if node.is_inserted_cast:
                    user = compilation.stages["cast"].consumers[node.name][0]
                text = f"The constant {value:.4g} becomes {rounded:g} in {node.dtype}, in {user}."
                fix = f"{advice}, or keep the op in float32."
                yield (node.source, value), f"{text} {fix}{locate(node.source)}"


def _missing_scaler(compilation: Compilation) -> Iterator[_Keyed]:
    setup, nodes = compilation.setup, compilation.stages["cast"].nodes
    if not setup.optimizers or setup.scaling is not None:
        return
    if any(node.dtype is float16 and node.requires_grad for node in nodes):
        has_half_weights = any(parameter.dtype.is_half for parameter in setup.trained)
        first = "Keep the model in float32 and let AMP make the half copies. " * has_half_weights
        yield (
            None,
            "This graph trains in float16 with no loss scaler, so gradients under 3e-8 become 0. "
            f"{first}Call set_grad_scaler(flow.amp.GradScaler()), or use bfloat16.",
        )


def _half_weights(compilation: Compilation) -> Iterator[_Keyed]:
    groups = (group for optimizer in compilation.setup.optimizers for group in optimizer.groups)
    rounded = (p for g in groups if g.settings["weight_rounding"] == "nearest" for p in g.params)
    for dtype in dict.fromkeys(p.dtype for p in rounded if p.dtype.is_half and p.requires_grad):
        lost = "an update that is small beside its weight is rounded away"
        if any(map(is_imported, compilation.stages["cast"].nodes)):
            state = (
                " PyTorch keeps an optimizer's state in float16 too, where Adam's epsilon is 0 and "
                "its update can be NaN. Ours is float32."
            )
            text = (
                f"The imported model trains {dtype} weights, so {lost}."
                f"{state * (dtype is float16)} A diagnosis of a graph does not judge updates, "
                "but flow.pytorch.diagnose(..., optimizer=optimizer) does. "
                "To be safe, call model.float() and let AMP make the half copies."
            )
        else:
            text = (
                f"This graph trains {dtype} weights, so {lost}. That happens often, and a "
                "diagnosis does not judge updates. Keep float32 master weights with model.float() "
                "and let AMP make the half copies, or give the optimizer "
                'weight_rounding="stochastic" or "kahan".'
            )
        yield dtype, text


def _author(cast: Node) -> str:
    return "AMP" if cast.is_inserted_cast else f"your {cast.name}"


def _round_trips(compilation: Compilation) -> Iterator[_Keyed]:
    program = compilation.stages["cast"]
    nodes = program.by_name

    def changes_dtype(node: Node) -> bool:
        return node.op == "cast" and node.dtype is not nodes[node.inputs[0]].dtype

    def only_goes_back(first: Node, dtype: DType) -> bool:
        waiting = list(program.consumers[first.name])
        while waiting:
            user = nodes[waiting.pop()]
            if user.has(Trait.VIEW):
                waiting += program.consumers[user.name]
            elif (user.op, user.dtype) != ("cast", dtype):
                return False
        return True

    for second in filter(changes_dtype, program.nodes):
        first = _behind_views(program, second.inputs[0])
        if not changes_dtype(first) or nodes[first.inputs[0]].dtype is not second.dtype:
            continue
        if not (first.dtype.is_floating_point and second.dtype.is_floating_point):
            continue
        if first.dtype.is_half:
            effect = f"It arrives rounded, and as inf or 0 if {first.dtype} cannot hold it."
        elif second.dtype.is_half and only_goes_back(first, second.dtype):
            effect = (
                f"Nothing is computed in {first.dtype} in between. "
                "To keep the next op in float32, put it inside auto_cast(enable=False)."
            )
        else:
            continue
        source = second.source if first.is_inserted_cast and second.is_user_op else first.source
        text = (
            f"A cast round trip: {first.inputs[0]} is cast to {first.dtype} by {_author(first)}, "
            f"and straight back to {second.dtype} by {_author(second)}. {effect}{locate(source)}"
        )
        yield (first.source, first.dtype), text


def _precisions(program: Program) -> dict[str, list[object]]:
    """Each op's dtype, and the dtypes that each of its inputs goes through on its way there."""

    def way(name: str) -> list[DType]:
        nodes = [program.by_name[name]]
        while nodes[-1].is_inserted_cast:
            nodes.append(program.by_name[nodes[-1].inputs[0]])
        return [node.dtype for node in nodes]

    ops = (node for node in program.nodes if node.is_user_op or node.op == OUTPUT)
    return {node.name: [node.dtype, *map(way, node.inputs)] for node in ops}


def _changes_nothing(compilation: Compilation, without: Program) -> bool:
    try:
        variant = resume(replace(compilation.at("prune"), program=without), "remove_markers")
    except GraphError:  # Without it, the dtypes would not even match.
        return False
    return _precisions(variant.program) == _precisions(compilation.stages["cast"])


def _without_markers(program: Program, source: Source | None) -> Program:
    stands_for: dict[str, str] = {}
    nodes = []
    for node in program.nodes:
        node = node._replace(inputs=tuple(stands_for.get(name, name) for name in node.inputs))
        if node.has(Trait.MARKER) and node.source == source:
            stands_for[node.name] = node.inputs[0]
        else:
            nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _idle_markers(compilation: Compilation) -> Iterator[_Keyed]:
    traced, pruned = compilation.stages["traced"], compilation.stages["pruned"]
    live = {node.source for node in pruned.nodes if node.has(Trait.MARKER)}
    for source, op in {n.source: n.op for n in traced.nodes if n.has(Trait.MARKER)}.items():
        if source not in live:
            why = f"its result is not used. Write x = {op}(x)"
        elif compilation.coloring.dtype is None:
            why = "AMP is off for this graph. Call config.enable_amp(True)"
        elif not _changes_nothing(compilation, _without_markers(pruned, source)):
            continue
        elif op == "black_identity":
            why = (
                "every op has the same precision without it. It only taints the gray ops after it; "
                "for a matmul, use auto_cast(enable=False)"
            )
        else:
            why = "every op has the same precision without it. Each op's reason says what decides"
        yield source, f"This {op} does nothing: {why}.{locate(source)}"


def _idle_regions(compilation: Compilation) -> Iterator[_Keyed]:
    pruned = compilation.stages["pruned"]
    for source, region in {n.region.source: n.region for n in pruned.nodes if n.region}.items():
        lifted = (
            node._replace(region=node.region.parent)
            if node.region and node.region.source == source
            else node
            for node in pruned.nodes
        )
        is_parent = any(
            n.region and n.region.parent and n.region.parent.source == source for n in pruned.nodes
        )
        if compilation.coloring.dtype is None:
            why = "AMP is off for this graph. Call config.enable_amp(True)"
        elif is_parent or not _changes_nothing(compilation, pruned.with_nodes(lifted)):
            continue  # An inner region inherits from it, and so may need it.
        elif region.enable:
            why = "AMP is on here anyway, and every op has the same precision without it"
        else:
            why = (
                "its ops are float32 anyway. A value that overflowed before it is still inf "
                "inside, so put it around the op that makes the value"
            )
        yield source, f"This auto_cast region does nothing: {why}.{locate(source)}"


def static_warnings(compilation: Compilation) -> tuple[str, ...]:
    found: dict[object, str] = {}
    checks = _lost_constants, _missing_scaler, _half_weights, _round_trips
    for check in (*checks, _idle_markers, _idle_regions):
        for key, text in check(compilation):
            found.setdefault((check, key), text)
    return tuple(found.values())
