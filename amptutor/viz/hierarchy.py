"""A program as a reader thinks of it: units, nested in groups that can be folded.

A program has far more nodes than a picture can bear, so most of them are attached to something
else. Parameters and a recipe's quantizations become rows of the op that reads them, and inserted
casts ride on edges and rows. All the ops that differentiate one forward op are one unit. Forward,
backward and update are three columns; a value that passes from one column to another is named
there, and has no edge. In the update, one parameter's ops stand for all that are like them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from amptutor.amp.recipes.recipe import Recipe
from amptutor.ir.program import INPUT, OUTPUT, STATE, Node, Phase, Program
from amptutor.ir.regions import Region
from amptutor.observe.steps import ObservedStep
from amptutor.ops import quantizing
from amptutor.viz.alike import Likeness, find_alike
from amptutor.viz.quantizers import Quantization

# A group with more children than this is cut into runs, so that even a flat graph can be folded.
_MOST_CHILDREN, _RUN_LENGTH = 250, 32
# In a graph of more units than this, all is folded but a focus and its nearest neighbors.
_FEW_UNITS, _NEIGHBORS = 30, 2


@dataclass(eq=False)
class Group:
    """A column, one call of a module, an `auto_cast` region, a part of the update, or a run."""

    key: str
    kind: Literal["column", "module", "region", "section", "run"]
    label: str
    phase: Phase
    parent: Group | None = None
    children: list[Group | Unit] = field(default_factory=list)

    @property
    def can_fold(self) -> bool:
        return self.kind not in ("column", "region")


class Row(NamedTuple):
    """A bound tensor that a unit reads, or a parameter's gradient that it delivers."""

    label: str
    value: Node
    casts: tuple[Node, ...]
    never_cast: bool = False


@dataclass(eq=False)
class Unit:
    """The least that gets a box of its own."""

    key: str
    kind: Literal["op", "gradient", "value"]
    label: str
    phase: Phase
    nodes: list[Node]
    owner: str = ""  # The module that consists of this op alone, and so gets no frame.
    parent: Group | None = None
    rows: list[Row] = field(default_factory=list)
    quantizations: list[Quantization] = field(default_factory=list)
    repeats_for: str = ""  # In the update, what it has a node for each of: "parameter", say.


class Wire(NamedTuple):
    source: Unit
    target: Unit
    value: Node | None  # As it leaves the source; None for several values.
    casts: tuple[Node, ...] = ()


def ancestors(item: Group | Unit) -> list[Group]:
    """The groups around an item, the outermost first."""
    found = []
    while item.parent is not None:
        item = item.parent
        found.append(item)
    return found[::-1]


def walk(group: Group) -> Iterator[Group | Unit]:
    """Everything inside a group, in the order of the program."""
    stack = group.children[::-1]
    while stack:
        yield (item := stack.pop())
        if isinstance(item, Group):
            stack += item.children[::-1]


def _region_label(region: Region) -> str:
    arguments = [f"enable={region.enable}"]
    for op_class in ("white", "black"):
        if listed := sorted(op for op, c in region.classes.items() if c == op_class):
            arguments.append(f"{op_class}: {', '.join(listed)}")
    return f"auto_cast({'; '.join(arguments)})"


def _scopes(node: Node) -> list[Region | str]:
    regions: list[Region | str] = []
    region = node.region
    while region is not None:
        regions.insert(0, region)
        region = region.parent
    parts = node.module.split(".") if node.module else []
    return [*regions, *(".".join(parts[: end + 1]) for end in range(len(parts)))]


def _is_of_recipe(node: Node) -> bool:
    return node.is_inserted_quantization or node.definition is quantizing.rotate


class Hierarchy:
    """The columns of one program, its wires, and the unit that each shown node belongs to."""

    def __init__(self, program: Program, focus: str | None = None) -> None:
        self.program = program
        self.columns: dict[Phase, Group] = {}
        self.groups: dict[str, Group] = {}
        self.unit_of: dict[str, Unit] = {}
        self.wires: list[Wire] = []
        self._calls: Counter[str] = Counter()
        self._mirrors: dict[Group, Group] = {}

        shown = [n for n in program.nodes if n.definition and not self._is_conduit(n)]
        self._add_forward([node for node in shown if node.phase == "forward"])
        for node in shown:
            if node.phase == "backward":
                self._add_gradient(node)
        if program.report:  # Only a whole step reports.
            update = [node for node in shown if node.phase == "update"]
            alike = find_alike(program, update)
            for node in update:
                self._add_update(node, alike.get(node.name, Likeness(node.name, "")))
            scaler = self.groups.get("section:scaler")
            if scaler and not any(node.op == "div" and node.module == "scaler" for node in update):
                scaler.label = "norm"  # With no scaler, there is nothing to unscale.
        self._connect([node for node in shown if node.name in self.unit_of])
        if focus in self.unit_of and sum(n.phase == "forward" for n in shown) > _FEW_UNITS:
            self._fold_away_from(self.unit_of[focus])
        for group in list(self.groups.values()):
            self._cut_into_runs(group)

    @staticmethod
    def of(step: ObservedStep, stage: str, focus: str | None = None) -> Hierarchy:
        """The recipe is applied later than the forward stages, but they show what it will do."""
        hierarchy = Hierarchy(step.stages[stage], focus)
        if stage in ("colored", "cast"):
            hierarchy._foresee(step.layer_recipes)
        return hierarchy

    def _foresee(self, recipes: Mapping[str, Recipe]) -> None:
        for layer, recipe in recipes.items():
            for operand in ("input", "weight"):
                if quantizer := getattr(recipe, operand):
                    self.unit_of[layer].quantizations.append(Quantization(operand, quantizer))

    def count_quantizations(self) -> tuple[int, int]:
        """In the forward pass, and in the backward pass."""
        counts = Counter(u.phase for u in set(self.unit_of.values()) for _ in u.quantizations)
        return counts["forward"], counts["backward"]

    def is_amp_cast(self, node: Node) -> bool:
        """Whether this is a cast that AMP inserted, or the gradient of one."""
        origin = self.program.by_name.get(node.origin or "")
        undoes_one = node.phase == "backward" and origin is not None and origin.is_inserted_cast
        return node.is_inserted_cast or (node.op == "cast" and undoes_one)

    def trace_back(self, name: str) -> tuple[Node, tuple[Node, ...]]:
        """The node that computed a value, and the casts that it went through since."""
        node, casts = self.program.by_name[name], []
        while self._is_conduit(node):
            if node.op != OUTPUT and not _is_of_recipe(node):
                casts.append(node)
            node = self.program.by_name[node.inputs[0]]
        return node, tuple(casts[::-1])

    def _is_conduit(self, node: Node) -> bool:
        if node.op == OUTPUT:
            return self.program.by_name[node.inputs[0]].phase == "update"
        return self.is_amp_cast(node) or _is_of_recipe(node)

    def _column(self, phase: Phase) -> Group:
        if phase not in self.columns:
            self.columns[phase] = self.groups[phase] = Group(phase, "column", phase, phase)
        return self.columns[phase]

    def _adopt(self, parent: Group, item: Group | Unit) -> None:
        item.parent = parent
        parent.children.append(item)
        if isinstance(item, Group):
            self.groups[item.key] = item
        else:
            self.unit_of.update((node.name, item) for node in item.nodes)

    def _add_forward(self, nodes: list[Node]) -> None:
        # Modules and regions nest in each other either way. The one that spans more ops is outside.
        spans: list[dict[Region | str, list[Node]]] = []
        for node in nodes:
            before = spans[-1] if spans else {}
            spans.append({scope: before.get(scope, []) for scope in _scopes(node)})
            for members in spans[-1].values():
                members.append(node)

        column = self._column("forward")
        stack: list[tuple[Hashable, Group]] = []
        for node, span in zip(nodes, spans, strict=True):
            path = sorted(span, key=lambda scope: -len(span[scope]))
            path = [s for s in path if isinstance(s, Region) or len(span[s]) > 1]
            for depth, scope in enumerate(path):
                if depth >= len(stack) or stack[depth][0] != scope:
                    parent = stack[depth - 1][1] if depth else column
                    stack[depth:] = [(scope, self._add_scope(scope, parent))]
            del stack[len(path) :]
            framed = next((scope for scope in reversed(path) if isinstance(scope, str)), "")
            unit = Unit(f"op:{node.name}", "op", node.op, "forward", [node])
            unit.owner = node.module.removeprefix(framed).lstrip(".")
            if node.op == OUTPUT:
                unit.kind = "value"
                unit.label = "loss" if node.name in self.program.losses else "output"
            self._adopt(stack[-1][1] if stack else column, unit)

    def _add_scope(self, scope: Region | str, parent: Group) -> Group:
        if isinstance(scope, Region):
            group = Group("region", "region", _region_label(scope), "forward")
        else:
            group = Group(f"module:{scope}", "module", scope, "forward")
        self._calls[group.key] += 1
        group.key += f"@{self._calls[group.key]}"
        self._adopt(parent, group)
        return group

    def _add_gradient(self, node: Node) -> None:
        """The backward column mirrors the groups of the forward one."""
        parent = self._column("backward")
        forward = self.unit_of.get(node.origin or "")
        if forward is None or forward.phase != "forward":
            self._adopt(parent, Unit(f"op:{node.name}", "op", node.op, "backward", [node]))
            return
        for group in ancestors(forward)[1:]:
            if group not in self._mirrors:
                mirror = Group(f"gradient:{group.key}", group.kind, group.label, "backward")
                self._mirrors[group] = mirror
                self._adopt(parent, mirror)
            parent = self._mirrors[group]
        key = f"gradient:{forward.key}"
        unit = next((item for item in reversed(parent.children) if item.key == key), None)
        if isinstance(unit, Unit):
            unit.nodes.append(node)
            self.unit_of[node.name] = unit
        else:
            label = f"∂ {forward.label}"
            self._adopt(parent, Unit(key, "gradient", label, "backward", [node], forward.owner))

    def _add_update(self, node: Node, likeness: Likeness) -> None:
        if likeness.first != node.name:
            self.unit_of[node.name] = self.unit_of[likeness.first]
            self.unit_of[node.name].nodes.append(node)
            return
        parent = self._column("update")
        label = "buffers" if node.origin and node.source else node.module or "graph"
        if node.definition is quantizing.record_amax:
            label = "histories"
        if node.op == "inject_overflow" and label == "graph":
            label = "scaler"  # It comes before the scaler, and the rest of its section after.
        if (key := f"section:{label}") not in self.groups:
            self._adopt(parent, Group(key, "section", label, "update"))
        unit = Unit(f"op:{node.name}", "op", node.op, "update", [node], repeats_for=likeness.noun)
        self._adopt(self.groups[key], unit)

    def _connect(self, nodes: Iterable[Node]) -> None:
        # A gradient is shown where the backward pass computes it, before it is averaged.
        gradients = {name: self.program.by_name[g] for name, g in self.program.gradients.items()}
        parameters = {
            node.origin if node.origin and node.op == "unpack_mean" else node.name: name
            for name, node in gradients.items()
        }
        entries: dict[tuple[Phase, str], Unit] = {}

        def entry(phase: Phase, label: str, value: Node | None = None) -> Unit:
            """A value that enters a column, from the caller or from another column."""
            if (phase, label) not in entries:
                unit = Unit(f"{phase}:{label}", "value", label, phase, [value] if value else [])
                entries[phase, label] = unit
                unit.parent = self._column(phase)
                unit.parent.children.insert(0, unit)
                if value is not None:
                    self.unit_of.setdefault(value.name, unit)
            return entries[phase, label]

        def deliver(name: str) -> None:
            value, casts = self.trace_back(name)
            if value.phase == "backward" and value.name in self.unit_of:
                label = "∂ " + parameters.get(name, "parameter").rpartition(".")[2]
                self.unit_of[value.name].rows.append(Row(label, value, casts))

        delivered = set(parameters)
        for node in nodes:
            assert node.definition is not None
            target = self.unit_of[node.name]
            for role, name in zip(node.roles, node.inputs, strict=True):
                if node.definition is quantizing.record_amax and role == "x":
                    continue  # An operand of some layer, which passes between columns.
                self._add_quantization(target, self.program.by_name[name])
                value, casts = self.trace_back(name)
                source = self.unit_of.get(value.name)
                if value.definition and source is not None and source.phase == node.phase:
                    self.wires.append(Wire(source, target, value, casts))
                elif node.phase == "backward":
                    if value.op == STATE and value.module == "scaler":
                        self.wires.append(
                            Wire(entry("backward", "loss scale", value), target, value)
                        )
                elif value.op == INPUT or (value.definition and node.phase == "forward"):
                    source = entry(node.phase, value.name, value)
                    self.wires.append(Wire(source, target, value, casts))
                elif value.phase == "backward":
                    delivered.add(name)
                    self.wires.append(Wire(entry("update", "gradients"), target, None))
                elif node is not target.nodes[0]:
                    continue  # The first one's tensors stand for this one's.
                elif value.definition is None and (value.op != STATE or node.phase == "update"):
                    label = value.name.removeprefix(node.module).lstrip("./") or value.name
                    target.rows.append(Row(label, value, casts, role in node.definition.never_cast))
        order = {node.name: place for place, node in enumerate(self.program.nodes)}
        for _, name in sorted((order[parameters.get(key) or key], key) for key in delivered):
            deliver(name)

    def _add_quantization(self, unit: Unit, operand: Node) -> None:
        if operand.is_inserted_quantization:
            attributes: dict[str, Any] = dict(operand.attributes)
            is_rotated = self.program.by_name[operand.inputs[0]].definition is quantizing.rotate
            unit.quantizations.append(
                Quantization(attributes["operand"], attributes["quantizer"], is_rotated)
            )

    def _add_run(self, parent: Group, key: str, label: str, members: list[Group | Unit]) -> None:
        run = Group(f"{parent.key}|{key}", "run", label, parent.phase, children=members)
        self._adopt(parent, run)
        for member in members:
            member.parent = run

    def _fold_away_from(self, unit: Unit) -> None:
        """At each level around the unit, what comes earlier is one run, and so is the rest."""
        path: list[Group | Unit] = [*ancestors(unit), unit]
        for group, inner in zip(ancestors(unit), path[1:], strict=True):
            children, group.children = group.children, []
            place, near = children.index(inner), _NEIGHBORS if inner is unit else 0
            start, stop = max(place - near, 0), place + near + 1
            name = group.label.rpartition(".")[2] if group.kind == "module" else ""
            name = ".".join(group.label.split(".")[-2:]) if name.isdigit() else name
            parts = {
                "earlier": children[:start],
                "": children[start:stop],
                "later": children[stop:],
            }
            for word, members in parts.items():
                if word and sum(member.kind != "value" for member in members) > 1:
                    self._add_run(group, word, f"{word} in {name or 'the step'}", members)
                else:
                    group.children += members

    def _cut_into_runs(self, group: Group) -> None:
        level, most = 0, _MOST_CHILDREN
        while len(group.children) > most:
            level, most = level + 1, _RUN_LENGTH
            children, group.children = group.children, []
            for number, start in enumerate(range(0, len(children), _RUN_LENGTH), start=1):
                members = children[start : start + _RUN_LENGTH]
                self._add_run(group, f"{level}.{number}", f"part {number}", members)
