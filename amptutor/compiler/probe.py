"""The probe: one op that reduces a tensor, on the device, to a short row for the host.

Alone, a tensor is counted octave by octave, for tensor hooks and ranges. Beside its float32
reference it is compared, for diagnosis. A probe comes right after its tensor, which therefore
lives no longer than it would without.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from amptutor.compiler.compilation import Compilation
from amptutor.formats.dtypes import HostArray, float32, float64, int64
from amptutor.ir.lowering import lower_alone
from amptutor.ir.op import Call, Op
from amptutor.ir.program import OUTPUT, Node, Program
from amptutor.kernels.contractions import paste, scatter_add
from amptutor.kernels.lazy import Lazy, where
from amptutor.kernels.primitives import Buffer, Operand
from amptutor.observe.measurements import LOWEST, OCTAVES, Magnitudes, TensorStatistics

LABEL = "statistics/"  # In a program's report, before the name of the probed node.


def _count(x: Lazy, smallest_normal: float, edges: tuple[float, ...] = ()) -> Lazy:
    """The counts of `Magnitudes`; then the subnormals, and the least and greatest magnitudes."""
    slots = len(edges) + 1
    zeros = OCTAVES * slots
    # Each row is counted apart, so that a GPU has many to work on at once.
    rows = math.gcd(x.size, 256) if x.size > 4096 * slots**2 else 1
    magnitude = abs(x.to(float64).reshape((rows, x.size // rows)))
    finite = magnitude.then("is_finite")
    regular = finite & (magnitude > 0)
    held = where(regular, magnitude, 1).maximum(2.0**LOWEST).minimum(float32.format.largest)
    octave = held.then("exponent")
    slot = (octave - LOWEST) * slots + int(slots > 1)
    for edge in edges:  # The nudge carries only the values beyond this edge into another octave.
        slot = slot + (held / edge).then("exponent") - octave
    slot = where(regular, slot.to(int64), where(finite, zeros, zeros + 1))
    ones = held.constant(1).stored().expand(slot.shape)
    parts = {
        0: scatter_add(ones, slot, 1, zeros + 2).sum(0),
        zeros + 2: (regular & (magnitude < smallest_normal)).sum().unsqueeze(0),
        zeros + 3: where(regular, magnitude, math.inf).min().unsqueeze(0),
        zeros + 4: where(finite, magnitude, 0).max().unsqueeze(0),
    }
    pieces = [
        (lambda whole, start=start, part=part: whole.narrow(0, start, part.size), part)
        for start, part in parts.items()
    ]
    return paste((zeros + 5,), float64, pieces)


def _compare(
    x: Lazy,
    reference: Lazy,
    scale: Lazy | None = None,
    is_gradient: bool = False,
    flush: float = 0.0,
) -> Lazy:
    """The fields of `Comparison`."""
    is_shared = x.formula == reference.formula
    x, reference = (v if v.dtype.is_floating_point else v.to(float32) for v in (x, reference))
    zero = x.constant(0, float64)

    def squares(values: Lazy, counted: Lazy) -> Lazy:
        wide = where(counted, values, 0).to(float64)  # A mask's square overflows float32.
        return (wide * wide).sum()

    finite, reference_finite = x.then("is_finite"), reference.then("is_finite")
    both, regular = finite & reference_finite, where(reference_finite, reference, 0)
    unscaled, scaled_reference = (x, reference) if scale is None else (x / scale, reference * scale)
    zeroed = x.equals(0) & reference_finite if is_gradient else finite
    fields = (
        reference.max(),
        reference.min(),
        x.max(),
        regular.max().maximum(0),
        regular.min().minimum(0),
        squares(reference, both),
        zero if is_shared else squares(unscaled - reference, both),
        zero if is_shared else (~finite & x.differs(reference) & reference.equals(reference)).sum(),
        squares(reference, zeroed) if is_gradient else zero,
        squares(reference, zeroed & (abs(scaled_reference) < flush)) if flush else zero,
    )
    row = Buffer(len(fields), float64)
    places = [Operand(row, (), place) for place in range(len(fields))]
    x.kernels.write((), [field.to(float64).formula for field in fields], places)
    return Lazy.load(x.kernels, (len(fields),), row)


PROBE = Op(
    "statistics",
    lambda **arguments: (_compare if "reference" in arguments else _count)(**arguments),
    dtype=lambda call: float64,
    never_cast=("x", "reference", "scale"),
)


def probe(name: str, inputs: Mapping[str, Node], **attributes: Any) -> Node:
    """The node that measures `inputs`, for the node `name`."""
    types = tuple(node.type for node in inputs.values())
    call = Call(PROBE, tuple(inputs), types, tuple(attributes.items()))
    return Node(
        name=f"{name}:{PROBE.name}",
        op=PROBE.name,
        type=lower_alone(call).type,
        inputs=tuple(node.name for node in inputs.values()),
        definition=PROBE,
        roles=call.roles,
        attributes=call.attributes,
        module=PROBE.name,
        phase="update",
    )


def add_statistics(step: Compilation) -> Compilation:
    """Probes every activation and gradient, for tensor hooks."""
    nodes, report = [], dict(step.program.report)
    for node in step.program.nodes:
        nodes.append(node)
        is_op = node.definition is not None and node.op != OUTPUT and node.phase != "update"
        if is_op and node.dtype.is_floating_point and node.type.size:
            nodes.append(probe(node.name, {"x": node}, smallest_normal=node.dtype.smallest_normal))
            report[LABEL + node.name] = nodes[-1].name
    return replace(step, program=replace(step.program, nodes=tuple(nodes), report=report))


def report_places(program: Program, start: int) -> dict[str, slice]:
    """Where each label's values lie in a report that opens with `start` checks."""
    sizes = {label: program.by_name[name].type.size for label, name in program.report.items()}
    ends = np.cumsum([start, *sizes.values()]).tolist()
    return dict(zip(sizes, map(slice, ends, ends[1:]), strict=True))


def read_magnitudes(row: HostArray) -> Magnitudes:
    return Magnitudes(row[:-3].astype(np.int64))


def read_statistics(node: Node, row: HostArray) -> TensorStatistics:
    zeros, nonfinite, subnormals, least, greatest = row[OCTAVES:].tolist()
    return TensorStatistics(
        name=node.name,
        phase=node.phase,
        dtype=node.dtype,
        size=node.type.size,
        min_abs=least if least < math.inf else 0.0,
        max_abs=greatest,
        zeros=int(zeros),
        subnormals=int(subnormals),
        nonfinite=int(nonfinite),
        histogram=row[:OCTAVES].astype(np.int64),
        module=node.module,
        origin=node.origin,
    )
