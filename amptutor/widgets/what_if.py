"""Changes that a learner tries in the explorer: their effect, and the code that makes them real.

The step's source colors it again. The graph is never touched.
"""

import ast
import glob
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from amptutor.amp.policy import Policy
from amptutor.formats.dtypes import DType, float16
from amptutor.ir.program import Node, Program
from amptutor.observe.steps import ObservedStep
from amptutor.ops import casts
from amptutor.viz.details import place_of
from amptutor.viz.scene import counted, printable

RESULT = -1  # In place of the number of an input.
_MARKERS = {"white": casts.white_identity, "black": casts.black_identity}


@dataclass(frozen=True)
class WhatIf:
    preset: str | None = None  # None is the graph's own policy.
    classes: Mapping[str, str] = field(default_factory=dict)  # By op type.
    kept: tuple[str, ...] = ()  # Op names and module paths to keep in float32.
    markers: Mapping[tuple[str, int], str] = field(default_factory=dict)  # By op and input.

    def __bool__(self) -> bool:
        return bool(self.preset or self.classes or self.kept or self.markers)

    def policy(self, base: ObservedStep) -> Policy:
        policy = Policy.preset(self.preset) if self.preset else base.policy or Policy()
        for op, op_class in self.classes.items():
            policy = policy.with_class(op, op_class)
        entries = [*policy.keep_fp32, *map(glob.escape, self.kept)]
        return policy.replace(keep_fp32=entries) if self.kept else policy

    def dtype(self, base: ObservedStep) -> DType:
        """Any change turns AMP on, or it could show nothing."""
        return base.coloring.dtype or float16

    def apply(self, base: ObservedStep) -> ObservedStep:
        if not self:
            return base
        return base.recolored(self.policy(base), self.dtype(base), self.marked(base.uncast)[0])

    def marked(self, program: Program) -> tuple[Program, dict[str, tuple[str, int]]]:
        """The program with the markers in it, and the place of each by its name."""
        if not self.markers:
            return program, {}
        nodes: dict[str, Node] = {}
        places: dict[str, tuple[str, int]] = {}
        results: dict[str, str] = {}
        given: dict[str | None, dict[str, str]] = {}  # By op: markers on its inputs.

        def mark(op: Node, place: int, value: Node) -> str:
            definition, module = _MARKERS[self.markers[op.name, place]], op.module
            alone = sum(n.is_user_op and n.module == module for n in program.nodes) == 1
            if alone and (value.definition or value.module != module):
                module = module.rpartition(".")[0]  # Around the call of a layer, not inside it.
            stem = f"{module}/{definition.name}" if module else definition.name
            numbered = (f"{stem}_{number}" for number in itertools.count())
            name = next(n for n in numbered if n not in program.by_name and n not in nodes)
            places[name] = op.name, place
            nodes[name] = op._replace(
                name=name,
                op=definition.name,
                type=value.type,
                inputs=(value.name,),
                definition=definition,
                roles=("x",),
                attributes=(),
                requires_grad=value.requires_grad,
                module=module,
            )
            return name

        for node in program.nodes:
            inputs = [results.get(name, name) for name in node.inputs]
            for place, name in enumerate(inputs):
                if (node.name, place) in self.markers:
                    inputs[place] = mark(node, place, nodes[name])
                    given.setdefault(node.name, {})[name] = inputs[place]
                else:  # A layer's bookkeeping reads what its op was given.
                    inputs[place] = given.get(node.origin, {}).get(name, name)
            nodes[node.name] = node._replace(inputs=tuple(inputs))
            if (node.name, RESULT) in self.markers:
                results[node.name] = mark(node, RESULT, node)
        return program.with_nodes(nodes.values()), places

    def code(self, base: ObservedStep) -> str:
        """Python that has the same effect. Empty if nothing has changed."""
        parts = [self._marker_code(base, *place) for place in self.markers]
        start = f"flow.amp.Policy.preset({self.preset!r})" if self.preset else "graph.config.policy"
        lines = [f"policy = {start}"]
        for op, op_class in self.classes.items():
            lines.append(f"policy = policy.with_class(op={op!r}, op_class={op_class!r})")
        if self.kept:
            entries = ", ".join(repr(glob.escape(name)) for name in self.kept)
            lines.append(f"policy = policy.replace(keep_fp32=[*policy.keep_fp32, {entries}])")
        lines.append(f"graph.config.enable_amp(True, dtype=flow.{self.dtype(base)}, policy=policy)")
        if replace(self, markers={}) or (self and base.coloring.dtype is None):
            parts.append("\n".join(lines))
        return "\n\n".join(parts)

    def _marker_code(self, base: ObservedStep, name: str, place: int) -> str:
        program = base.uncast
        node, function = program.by_name[name], f"flow.amp.{self.markers[name, place]}_identity"
        assert node.source is not None
        where, line = place_of(node.source), printable(node.source.code)
        on_line = [n.name for n in program.nodes if n.is_user_op and n.source == node.source]
        statement = re.fullmatch(r"(return |\w+ = )([^#;]+)", line)
        # A line whose only work is this op can be rewritten. In any other, the user knows best.
        if place == RESULT and on_line == [name] and statement and _is_whole(statement[2]):
            rewritten = f"{statement[1]}{function}({statement[2]})"
            return f"# In {where}, replace\n#     {line}\n# with\n{rewritten}"
        what = "the result" if place == RESULT else f"the input {node.roles[place]!r}"
        quoted = f"\n#     {line}" if line else ""
        neighbors = [program.by_name[other] for other in on_line]
        if others := len({n.module for n in neighbors if n.op == node.op} - {node.module}):
            quoted += f"\n# (which also runs this op in {counted(others, 'other module')})"
        return (
            f"# In {where}{quoted}\n# pass {what} of {printable(name)} through the marker:\n"
            f"value = {function}(value)"
        )


def _is_whole(expression: str) -> bool:
    """Whether this is one value, and does not go on in the next line."""
    try:
        return not isinstance(
            ast.parse(expression, mode="eval").body, ast.Tuple | ast.List | ast.Dict
        )
    except SyntaxError:
        return False
