"""Pairs a program with its float32 twin, and compares the two on the device.

The twin is the same list of nodes with every half dtype widened, the user's own casts included.
So each tensor has a partner, and both draw the same dropout masks. A node, its partner and their
comparison follow one another, so no tensor lives longer than it does in a training step, and only
a few numbers for each reach the host.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from amptutor.analysis.replaying import widened
from amptutor.backends.base import Backend, DeviceArray
from amptutor.core.dtypes import DType, HostArray, TensorType, float32, float64
from amptutor.core.lazy import Lazy, where
from amptutor.core.lowering import lower_alone
from amptutor.core.op import Call, Op
from amptutor.core.primitives import Buffer, Operand
from amptutor.core.program import INPUT, OUTPUT, STATE, Node, Program
from amptutor.ops import casts

# The input that starts the twin's backward pass. It is 1, so that the scale cannot overflow there.
TWIN_SCALE = "\0twin's scale"
# These hold their input's values, each once.
_REARRANGING = {OUTPUT, "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"}


def largest(dtype: DType) -> float:
    """The largest finite number of a floating format."""
    return float(dtype._limits.max)


def smallest(dtype: DType) -> float:
    """The smallest number above zero of a floating format."""
    return float(dtype._limits.smallest_subnormal)


class Comparison(NamedTuple):
    """A tensor beside its twin. The squares leave out the loss scale, and what is not finite."""

    twin_max: float  # These three are NaN if any element is.
    twin_min: float
    own_max: float
    high: float  # the twin's largest finite element, or 0
    low: float  # its most negative one, or 0
    twin_squares: float
    error_squares: float
    faults: float  # how many elements are inf or NaN where the twin's are something else
    zeroed_squares: float  # of the twin's elements, where this gradient has 0
    flushed_squares: float  # the part of those that is too small for this gradient's format

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def error(self) -> float:
        """The distance from the twin, relative to the twin's L2 norm."""
        if not self.twin_squares:
            return float(self.error_squares > 0)
        return self.share(self.error_squares)

    def share(self, squares: float) -> float:
        return math.sqrt(squares / self.twin_squares) if self.twin_squares else 0.0

    @property
    def has_faults(self) -> bool:
        return self.faults > 0

    @property
    def twin_has_faults(self) -> bool:
        return not (math.isfinite(self.twin_max) and math.isfinite(self.twin_min))

    @property
    def is_wild(self) -> bool:
        """Whether it holds NaN or +inf. A mask holds only -inf."""
        return not self.own_max < math.inf

    @property
    def twin_is_wild(self) -> bool:
        return not self.twin_max < math.inf


def _compare(x: Lazy, twin: Lazy, scale: Lazy | None, is_gradient: bool, flush: float) -> Lazy:
    is_shared = x.formula == twin.formula
    x, twin = (v if v.dtype.is_floating_point else v.to(float32) for v in (x, twin))
    zero = x.constant(0, float64)

    def squares(values: Lazy, counted: Lazy) -> Lazy:
        wide = where(counted, values, 0).to(float64)  # A mask's square overflows float32.
        return (wide * wide).sum()

    finite, twin_finite = x.then("is_finite"), twin.then("is_finite")
    both, regular = finite & twin_finite, where(twin_finite, twin, 0)
    unscaled, scaled_twin = (x, twin) if scale is None else (x / scale, twin * scale)
    zeroed = x.equals(0) & twin_finite if is_gradient else finite
    fields = (
        twin.max(),
        twin.min(),
        x.max(),
        regular.max().maximum(0),
        regular.min().minimum(0),
        squares(twin, both),
        zero if is_shared else squares(unscaled - twin, both),
        zero if is_shared else (~finite & x.differs(twin) & twin.equals(twin)).sum(),
        squares(twin, zeroed) if is_gradient else zero,
        squares(twin, zeroed & (abs(scaled_twin) < flush)) if flush else zero,
    )
    row = Buffer(len(fields), float64)
    places = [Operand(row, (), place) for place in range(len(fields))]
    x.kernels.write((), [field.to(float64).formula for field in fields], places)
    return Lazy.load(x.kernels, (len(fields),), row)


_COMPARE = Op("compare", _compare, dtype=lambda call: float64, never_cast=("x", "twin", "scale"))


def half_copy(
    backend: Backend, array: DeviceArray, kind: TensorType, dtype: DType
) -> tuple[DeviceArray, Comparison]:
    """A weight in `dtype`, and how that compares. No batch or scale changes either."""
    cast = Call(casts.cast, ("x",), (kind,), (("dtype", dtype),))
    (copy,) = backend.run(lower_alone(cast).schedule, [array])
    attributes = (("scale", None), ("is_gradient", False), ("flush", 0.0))
    compare = Call(_COMPARE, ("x", "twin"), (kind._replace(dtype=dtype), kind), attributes)
    (row,) = backend.run(lower_alone(compare).schedule, [copy, array])
    return copy, Comparison(*backend.download(row, float64).tolist())


class Pair(NamedTuple):
    program: Program  # Its report has one comparison for each tensor that needs its own.
    same_values: dict[str, str]  # For the others: the compared tensor that they repeat.

    def read(self, report: HostArray) -> dict[str, Comparison]:
        rows = report.reshape(len(self.program.report), len(Comparison._fields)).tolist()
        found = {n: Comparison(*row) for n, row in zip(self.program.report, rows, strict=True)}
        return found | {name: found[source] for name, source in self.same_values.items()}


def _partner(node: Node, partners: dict[str, str], scale: str | None) -> Node | None:
    """None if the twin can share this node: it is float32, and so was all that led to it."""
    if node.name == scale:
        return node._replace(name=TWIN_SCALE, op=INPUT)
    inputs = tuple(partners[name] for name in node.inputs)
    if inputs == node.inputs and not node.dtype.is_half:
        return None
    name, wide = f"{node.name}\0twin", widened(node)
    if node.definition is None:
        attributes = (("dtype", float32),)
        return Node(name, "cast", wide.type, (node.name,), casts.cast, ("x",), attributes)
    return wide._replace(name=name, inputs=inputs)


def _repeats_its_input(node: Node, program: Program) -> bool:
    if node.op == "cast":
        source = program.by_name[node.inputs[0]].dtype
        return node.dtype in (source, source.compute)
    return node.op.removesuffix("_grad") in _REARRANGING


def pair_with_twin(program: Program, scale: str | None, copies: Collection[str]) -> Pair:
    """`program` has no updates, and `scale` names the leaf that holds the loss scale.

    `copies` are casts that `half_copy` has made already. They become leaves.
    """
    nodes: list[Node] = []
    partners: dict[str, str] = {}
    report: dict[str, str] = {}
    same_values: dict[str, str] = {}
    gradients = set(program.gradients.values())
    for node in program.nodes:
        if node.name in copies:
            partners[node.name] = node.inputs[0]
            nodes.append(Node(node.name, STATE, node.type))
            continue
        partner = _partner(node, partners, scale)
        partners[node.name] = partner.name if partner else node.name
        nodes += [node, partner] if partner else [node]
        is_gradient = node.phase == "backward" or node.name in gradients
        is_telling = node.dtype.is_floating_point or partner is not None
        if not (node.type.size and is_telling and (node.definition or is_gradient)):
            continue
        if _repeats_its_input(node, program):
            source = same_values.get(node.inputs[0], node.inputs[0])
            if source in report:
                same_values[node.name] = source
                continue
        inputs = {"x": node.name, "twin": partners[node.name]}
        attributes: dict[str, object] = {"is_gradient": is_gradient}
        attributes["flush"] = smallest(node.dtype) if is_gradient and node.dtype.is_half else 0.0
        if is_gradient and scale is not None:
            inputs["scale"] = scale
        else:
            attributes["scale"] = None
        report[node.name] = f"{node.name}\0comparison"
        nodes.append(
            Node(
                name=report[node.name],
                op=_COMPARE.name,
                type=TensorType((len(Comparison._fields),), float64),
                inputs=tuple(inputs.values()),
                definition=_COMPARE,
                roles=tuple(inputs),
                attributes=tuple(attributes.items()),
            )
        )
    return Pair(Program(tuple(nodes), report=report), same_values)
