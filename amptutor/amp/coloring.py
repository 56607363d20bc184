"""Gives each op of a forward graph its precision, and a sentence that says why."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from amptutor.amp.policy import Policy, class_of, matches, paths_of, suggestion
from amptutor.amp.sweeps import Sets, describe_sweeps, run_sweeps
from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, TensorType, float32
from amptutor.ir.decisions import Coloring, Decision, colored_inputs, is_castable
from amptutor.ir.lowering import lower_alone
from amptutor.ir.op import Call, OpClass
from amptutor.ir.program import Node, Program
from amptutor.ops import casts
from amptutor.support.errors import GraphError
from amptutor.support.source import locate


def _listed_class(node: Node, policy: Policy) -> OpClass:
    assert node.definition is not None
    if node.definition in casts.FOLLOWERS:
        return node.definition.op_class
    custom = node.region.classes.get(node.op) if node.region else None
    return custom or class_of(policy, node.definition)


def _classify(node: Node, program: Program, policy: Policy, half: DType) -> Decision:
    """The class that the algorithm sees, with the first half of the reason."""
    region, listed = node.region, _listed_class(node, policy)
    if region and region.dtype not in (None, half):
        raise GraphError(
            f"This auto_cast region asks for {region.dtype}, but the graph's AMP dtype is {half}. "
            f"Leave out the region's dtype, or pass it to enable_amp.{locate(region.source)}"
        )
    treated_as: OpClass = listed
    if not is_castable(node.dtype) or not colored_inputs(node, program):
        treated_as, reason = "unlisted", f"{node.op} has no float32 work here that could be half"
    elif region and not region.enable:
        treated_as, reason = "black", f"{node.op} is inside auto_cast(enable=False), so it is black"
    elif entry := next((entry for entry in policy.keep_fp32 if matches(entry, node)), None):
        treated_as, reason = "black", f"keep_fp32 matches it with {entry!r}, so it is black"
    elif region and node.op in region.classes:
        reason = f"The region's custom_{listed}_list makes {node.op} {listed}"
    else:
        reason = f"{node.op} is {listed}"
    return Decision(listed, treated_as, False, reason)


def _conclude(name: str, start: Decision, sets: Sets, half: DType) -> Decision:
    member = sets.half.get(name) or sets.black.get(name)
    if member is None:
        if start.treated_as == "unlisted":
            ending = ": it stays as it is, and stops both colors."
        elif start.treated_as == "clear":
            ending = ", and no half neighbor passed its color on, so it stays float32."
        elif name in sets.candidates:
            ending = (
                f" and leads to the white op {sets.candidates[name].seed}, "
                "but half does not reach it from a white op before it, so it stays float32."
            )
        else:
            ending = (
                ", and no path of gray and clear ops leads from it to a white op, "
                "so it stays float32."
            )
        return start._replace(reason=start.reason + ending)

    if member.cause is None:
        ending = f": it always runs in {half}." if name in sets.half else ": it runs in float32."
    elif member.sweep == 2:
        through = "" if member.cause == member.seed else f" through {member.cause}"
        ending = f", and the black op {member.seed} taints it{through}, so it stays float32."
    elif member.sweep == 4:
        after = sets.candidates[name].seed
        ending = f" and lies between the white ops {member.seed} and {after}, so it runs in {half}."
    else:
        relation = "is fed by" if member.sweep == 5 else "feeds"
        ending = f" and {relation} the half op {member.cause}, so it runs in {half} too."
    return start._replace(
        is_half=name in sets.half,
        reason=start.reason + ending,
        sweep=member.sweep,
        cause=member.cause,
    )


def per_op_dtypes(call: Call, op_class: OpClass, half: DType) -> list[DType]:
    """PyTorch's and Paddle's rule, which sees one op at a time: the dtypes for its inputs."""
    castable = [
        role not in call.op.never_cast and is_castable(kind.dtype)
        for role, kind in zip(call.roles, call.types, strict=True)
    ]
    if call.op in casts.FOLLOWERS:
        return [kind.dtype for kind in call.types]
    target = {"white": half, "black": float32}.get(op_class)
    if target is None and any(castable) and dtypes.promote(call.operands) is float32:
        target = float32
    return [target if target and c else k.dtype for c, k in zip(castable, call.types, strict=True)]


def _color_op_by_op(
    program: Program, starts: Mapping[str, Decision], half: DType
) -> dict[str, Decision]:
    types = {node.name: node.type for node in program.nodes}
    decisions = {}
    for name, start in starts.items():
        node = program.by_name[name]
        call = node.call(program.by_name)._replace(types=tuple(types[n] for n in node.inputs))
        wanted = per_op_dtypes(call, start.treated_as, half)
        types[name] = lower_alone(with_dtypes(call, wanted)).type
        dtype, cause = types[name].dtype, None
        if start.treated_as in ("white", "black"):
            ending = f": its inputs are cast to {half if start.treated_as == 'white' else float32}."
        else:
            cause = next(
                (n for n in colored_inputs(node, program) if types[n].dtype is dtype), None
            )
            ending = f": it takes the dtype of its widest input, {cause}." if cause else "."
        is_half = dtype is half and start.treated_as != "black"
        decisions[name] = start._replace(is_half=is_half, reason=start.reason + ending, cause=cause)
    return decisions


def with_dtypes(call: Call, wanted: Sequence[DType]) -> Call:
    pairs = zip(call.types, wanted, strict=True)
    return call._replace(types=tuple(TensorType(kind.shape, dtype) for kind, dtype in pairs))


def _explain_followers(decisions: dict[str, Decision], ops: list[Node]) -> dict[str, Decision]:
    """No class decides for these, but the dtype of another tensor."""
    for node in ops:
        if node.definition in casts.FOLLOWERS:
            like = node.inputs[node.roles.index("like")]
            reason = f"The model's code makes this {node.op} follow the dtype of {like}."
            decisions[node.name] = decisions[node.name]._replace(reason=reason)
    return decisions


def _unmatched_entries(policy: Policy, ops: list[Node]) -> tuple[str, ...]:
    warnings = []
    for entry in policy.keep_fp32:
        if not any(matches(entry, node) for node in ops):
            paths = {path for node in ops for path in paths_of(node)}
            fix = suggestion(entry, sorted(paths)) or " print(graph.explain(...)) lists the names."
            warnings.append(f"keep_fp32 entry {entry!r} matches no op or module.{fix}")
    return tuple(warnings)


def color(program: Program, policy: Policy, half: DType | None) -> Coloring:
    """Decides on a forward graph that has no dead ops. With `half` None, AMP is off."""
    ops = [node for node in program.nodes if node.is_user_op]
    if half is None:
        classes = {node.name: _listed_class(node, policy) for node in ops}
        reason = "AMP is off for this graph, so every op keeps its dtype."
        decisions = {name: Decision(c, c, False, reason) for name, c in classes.items()}
        return Coloring(None, policy.algorithm, decisions)

    starts = {node.name: _classify(node, program, policy, half) for node in ops}
    warnings = _unmatched_entries(policy, ops)
    if policy.algorithm == "per_op":
        decisions = _explain_followers(_color_op_by_op(program, starts, half), ops)
        return Coloring(half, "per_op", decisions, (), warnings)
    sets = run_sweeps(
        {name: start.treated_as for name, start in starts.items()},
        {node.name: [n for n in colored_inputs(node, program) if n in starts] for node in ops},
    )
    decisions = {name: _conclude(name, start, sets, half) for name, start in starts.items()}
    for node in ops:
        if node.dtype.is_half and node.op != "cast":
            reason = f"Its inputs were {node.dtype} already, and AMP casts only float32 values."
            decisions[node.name] = decisions[node.name]._replace(reason=reason)
    return Coloring(
        half, "sweep", _explain_followers(decisions, ops), describe_sweeps(sets), warnings
    )
