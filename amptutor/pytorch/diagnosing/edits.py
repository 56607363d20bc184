"""What to write on a line at fault, and what the field does instead of float32."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from amptutor.observe.replays import Replay
from amptutor.pytorch.diagnosing.calls import Site
from amptutor.pytorch.diagnosing.forward import Called
from amptutor.pytorch.diagnosing.op_records import CONVERSIONS
from amptutor.pytorch.float32_ops import TORCH
from amptutor.support.source import Source

_CASTS = ("to", "type", "type_as", "half", "bfloat16")
_OPERATORS = {ast.MatMult: "matmul", ast.Pow: "pow"}


@dataclass(frozen=True)
class Edit:
    """A change to the source that does by hand what the fix does. It has not been run."""

    source: Source
    line: str  # the whole statement, as it is
    replacement: str


@dataclass(frozen=True, repr=False)
class _AsWritten:
    """Keeps `ast.unparse` from turning 1e9 into 1000000000.0."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _span(node: ast.expr) -> tuple[int | None, ...]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _statement(source: Source) -> ast.stmt | None:
    lines = linecache.getlines(source.file)
    try:
        tree = ast.parse("".join(lines))
    except SyntaxError:
        return None
    simple = (n for n in ast.walk(tree) if isinstance(n, ast.stmt) and not hasattr(n, "body"))
    found = next((n for n in simple if n.lineno <= source.line <= (n.end_lineno or 0)), None)
    for node in ast.walk(found) if found else ():
        if isinstance(node, ast.Constant) and isinstance(node.value, float):
            text = lines[node.lineno - 1].encode()[node.col_offset : node.end_col_offset]
            node.value = _AsWritten(text.decode())  # type: ignore[assignment]
    return found


def _floated(node: ast.expr) -> ast.expr:
    is_float = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "float"
    return node if is_float else ast.Call(ast.Attribute(node, "float"), [], [])


def _widen(node: ast.expr, called: Called) -> bool:
    """Puts `.float()` on the op's half operands. False for a form that it does not know."""
    site, places = called.site, called.half_arguments
    if isinstance(node, ast.BinOp):
        is_reflected = site.op.startswith("r") and site.op != "remainder"
        for side in ("right", "left") if is_reflected else ("left", "right"):
            is_first = side == ("right" if is_reflected else "left")
            is_number = isinstance(getattr(node, side), ast.Constant)
            if not is_number and (0 if is_first else 1) in places:
                setattr(node, side, _floated(getattr(node, side)))
        return True
    if not isinstance(node, ast.Call) or any(isinstance(a, ast.Starred) for a in node.args):
        return False
    method = node.func if isinstance(node.func, ast.Attribute) else None
    if method and method.attr == site.op and site.op in _CASTS:
        method.attr, node.args, node.keywords = "float", [], []
        return True
    is_method = bool(method and method.attr == site.op and site.is_direct)
    is_method = is_method and ast.unparse(node.func).partition(".")[0] not in ("torch", "F", "nn")
    if method and is_method and 0 in places:
        method.value = _floated(method.value)
    for place, argument in enumerate(node.args):
        if place + is_method in places:
            node.args[place] = _floated(argument)
    return bool(places)


def _only_call(expressions: list[ast.expr], op: str) -> ast.expr | None:
    """A watched loop's op comes with its line, but with no columns."""

    def name(node: ast.expr) -> str | None:
        if isinstance(node, ast.BinOp):
            return _OPERATORS.get(type(node.op))
        return getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None

    found = [node for node in expressions if name(node) == op]
    return found[0] if len(found) == 1 else None


def _edit(source: Source, ops: list[Called], device: str) -> Edit:
    statement = _statement(source)
    line = source.code if statement is None else ast.unparse(statement)
    expressions = [n for n in ast.walk(statement) if isinstance(n, ast.expr)] if statement else []
    by_end = {_span(node)[1::2]: node for node in reversed(expressions) if hasattr(node, "func")}
    by_span = {_span(node): node for node in expressions}
    notes = []
    for called in ops:
        span = called.site.span
        node = (
            by_span.get(span) or by_end.get(span[1::2]) or _only_call(expressions, called.site.op)
        )
        if called.site.in_custom_function:
            notes.append("# Give this function float32 inputs, with autocast off.")
        elif node is None or not _widen(node, called):
            notes.append(f"# Compute {called.site.op} in float32.")
    code = line if statement is None else ast.unparse(statement)
    if any(called.is_by_autocast for called in ops):
        code = f'with torch.autocast("{device}", enabled=False):\n    {code}'
    return Edit(source, line, "\n".join([*dict.fromkeys(notes), code]))


def edits_for(ops: Iterable[Called], device: str) -> tuple[Edit, ...]:
    by_line: dict[Source, dict[object, Called]] = {}
    for called in ops:
        if not called.site.source.file.startswith(TORCH):  # as in a bare nn.Sequential
            by_line.setdefault(called.site.source, {})[called.site.span, called.site.op] = called
    return tuple(_edit(source, [*found.values()], device) for source, found in by_line.items())


def _remedy(name: str, site: Site, replay: Replay) -> str | None:
    forward, error = replay.step.forward, replay.raised.get(name, "")
    node, tensor = forward.by_name.get(name), replay.tensors.get(name)
    if site.op == "binary_cross_entropy":
        return "drop the sigmoid, and use binary_cross_entropy_with_logits"
    if "overflow" in error:
        return "fill with torch.finfo(x.dtype).min, which fits every dtype"
    if node is None or tensor is None:
        return None
    is_large = node.dtype.is_half and tensor.peak > node.dtype.format.largest
    after = {forward.by_name[each].op for each in forward.consumers[name]}
    if is_large and site.op in ("matmul", "bmm", "einsum") and after & {"mul", "div", "truediv"}:
        return "scale the query before the matmul, or use scaled_dot_product_attention"
    if is_large and site.op in ("pow", "square"):
        return "use a built-in norm or loss, which squares in float32"
    if is_large and site.op not in CONVERSIONS and node.dtype.format.max_exponent < 127:
        return "use bfloat16, which has the range of float32"
    if site.op.startswith(("clamp", "clip", "sigmoid")):
        return "work with logits (logsigmoid, softplus), or clamp with a larger epsilon"
    if site.op == "add" and len(node.inputs) == 1:
        return "use a larger epsilon, of at least torch.finfo(x.dtype).tiny"
    return None


def better_remedies(sites: Iterable[tuple[str, Site]], replay: Replay) -> Iterator[str]:
    yield from filter(None, (_remedy(name, site, replay) for name, site in sites))
    if any(fault.problem == "vanishes" for fault in replay.state_faults):
        yield "give the optimizer a larger epsilon, such as 1e-4"
    if any(fault.problem == "poisoned" for fault in replay.state_faults):
        yield "load a checkpoint from before the overflow, and diagnose the batch that caused it"
