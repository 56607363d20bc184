"""Adds each half activation's largest magnitude to a step's report, for headroom over time.

The probe behind tensor hooks counts every tensor octave by octave, which takes several steps'
time. A peak is one more reduction, and only the forward pass has them.
"""

from dataclasses import replace

from amptutor.compiler.compilation import Compilation
from amptutor.formats.dtypes import TensorType, float32
from amptutor.ir.op import Op, Trait
from amptutor.ir.program import PARAMETER, Node, Program
from amptutor.kernels.lazy import Lazy, where

LABEL = "peak/"  # In a program's report, before the name of the measured node.


def _peak(x: Lazy, mask: float | None) -> Lazy:
    return abs(x if mask is None else where(x <= mask, 0, x)).max()


_PEAK = Op("peak", _peak, dtype=lambda call: float32, never_cast=("x",))


def _can_overflow(node: Node, program: Program) -> bool:
    if node.definition is None or node.phase != "forward":
        return False
    if not (node.dtype.is_half and node.type.size):
        return False
    if node.op == "cast":
        return program.by_name[node.inputs[0]].op != PARAMETER
    only_moves = node.has(Trait.VIEW | Trait.ALIAS | Trait.REARRANGES)
    return not only_moves and node.definition.op_class != "clear"


def add_peaks(step: Compilation) -> Compilation:
    nodes, report = [], dict(step.program.report)
    for node in step.program.nodes:
        nodes.append(node)
        if _can_overflow(node, step.program):
            # An attention mask is -inf, or the format's lowest number, on purpose.
            mask = None if node.is_contraction else -node.dtype.format.largest
            peak = Node(
                name=f"{node.name}:{_PEAK.name}",
                op=_PEAK.name,
                type=TensorType((), float32),
                inputs=(node.name,),
                definition=_PEAK,
                roles=("x",),
                attributes=(("mask", mask),),
                phase="update",
            )
            nodes.append(peak)
            report[LABEL + node.name] = peak.name
    if len(nodes) == len(step.program.nodes):
        return step
    return replace(step, program=replace(step.program, nodes=tuple(nodes), report=report))
