"""One step's activations and gradients, layer by layer, against the range of a half format."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from amptutor.formats.dtypes import DType
from amptutor.ir.program import INPUT, OUTPUT, PARAMETER, Node, Program
from amptutor.observe.measurements import HIGHEST, LOWEST, Format, Magnitudes

# What is measured of a layer: its result, that result's gradient, and its parameters' gradients.
ACTIVATIONS, GRADIENTS, WEIGHT_GRADIENTS = KINDS = ("activations", "gradients", "weight_gradients")


@dataclass(frozen=True)
class Values:
    """One kind of value of one layer."""

    magnitudes: Magnitudes
    is_half: bool  # Whether AMP holds them in half anywhere. If not, the range is no danger.


@dataclass(frozen=True)
class Layer:
    """An op that the user's code called, or an input."""

    name: str
    values: Mapping[str, Values]  # By kind, for the kinds that it has.


@dataclass(frozen=True)
class Ranges:
    """The true magnitudes in one step, without any loss scale."""

    layers: tuple[Layer, ...]
    dtype: DType  # The graph's half format, or float16 if AMP is off.
    amp_is_on: bool
    loss_scale: float  # The one that the graph's next step will use.

    @cached_property
    def total(self) -> Layer:
        """All values that are held in half."""
        values = {}
        for kind in KINDS:
            found = [layer.values[kind] for layer in self.layers if kind in layer.values]
            if in_half := [each.magnitudes for each in found if each.is_half]:
                values[kind] = Values(Magnitudes.pooled(in_half), is_half=True)
        return Layer("All layers", values)

    @cached_property
    def gradients(self) -> Magnitudes:
        """All gradients that are held in half, of activations and of weights."""
        totals = self.total.values
        return Magnitudes.pooled([totals[k].magnitudes for k in totals if k != ACTIVATIONS])

    def with_nonfinite(self, kind: str) -> list[str]:
        """The layers whose values of this kind have an inf or NaN even in float32."""
        found = [layer for layer in self.layers if kind in layer.values]
        return [layer.name for layer in found if layer.values[kind].magnitudes.nonfinite]

    def highest_safe_exponent(self, dtype: Format) -> int | None:
        """The largest k at which a scale of 2^k overflows no gradient, if there is such a k."""
        if not self.gradients.nonzero or self.with_nonfinite(WEIGHT_GRADIENTS):
            return None
        candidates = range(HIGHEST, LOWEST, -1)
        return next((k for k in candidates if not self.gradients.overflowed(dtype, k)), None)


def layers_of(program: Program, counted: Mapping[str, Magnitudes]) -> tuple[Layer, ...]:
    """`counted` has the magnitudes of each of the program's `holders`."""
    values: defaultdict[str, dict[str, Values]] = defaultdict(dict)
    for (layer, kind), nodes in holders(program).items():
        magnitudes = Magnitudes.pooled([counted[node.name] for node in nodes])
        values[layer][kind] = Values(magnitudes, nodes[0].dtype.is_half)
    return tuple(Layer(n.name, values[n.name]) for n in program.nodes if n.name in values)


def holders(program: Program) -> dict[tuple[str, str], list[Node]]:
    """By layer and kind, the nodes that hold its values: the half ones, if there are any."""
    found: defaultdict[tuple[str, str], list[Node]] = defaultdict(list)
    for node, layer, kind in _attributions(program):
        if node.dtype.is_floating_point and node.type.size:
            found[layer, kind].append(node)
    return {
        place: [node for node in nodes if node.dtype.is_half] or nodes
        for place, nodes in found.items()
    }


def _attributions(program: Program) -> Iterator[tuple[Node, str, str]]:
    """Each activation and gradient, with the layer and the kind that it belongs to."""
    nodes = program.by_name

    def uncast(name: str) -> Node:
        while nodes[name].is_inserted_cast or nodes[name].op == OUTPUT:
            name = nodes[name].inputs[0]
        return nodes[name]

    def is_layer(node: Node) -> bool:
        return node.is_user_op or node.op == INPUT

    places: dict[str, tuple[str, str]] = {}
    for node in program.nodes:
        if node.phase == "forward":
            is_copy = node.is_inserted_cast and node.dtype.is_half
            if is_layer(node) or (is_copy and is_layer(uncast(node.name))):
                yield node, uncast(node.name).name, ACTIVATIONS
        elif node.phase == "backward" and node.origin is not None:
            forward, position = nodes[node.origin], dict(node.attributes).get("position")
            if position is not None or node.op == "cast":
                # The gradient of one input of `forward`.
                target = uncast(forward.inputs[position or 0])
                if is_layer(target):
                    places[node.name] = target.name, GRADIENTS
                elif target.op == PARAMETER:
                    while forward.is_inserted_cast:
                        forward = nodes[program.consumers[forward.name][0]]
                    places[node.name] = forward.name, WEIGHT_GRADIENTS
            elif summands := [name for name in node.inputs if name in places]:
                # A value with several consumers gets the sum of their gradients.
                places[node.name] = places[summands[-1]]
            if node.name in places:
                yield node, *places[node.name]
