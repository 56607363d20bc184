"""Answers `if tensor:` during an export, where one answer will do for the whole run.

An export has no values, so it stops at any branch on one. But a check that only raises or logs can
be left out, a search for inf or NaN can find none, and a layer that is dropped by chance can be
kept. Each gets a warning.
"""

import ast
import functools
import inspect
import operator
import sys
import textwrap
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from amptutor.pytorch.importing.notes import Notes

_TRUTH = torch.Tensor.__bool__
_LOGGING = {"print", "breakpoint", "warn", "warning", "warning_once", "debug", "info", "error"}


@functools.lru_cache(maxsize=1024)
def statements_of(code: CodeType) -> list[ast.stmt]:
    """With the line numbers of their file. There are none if that cannot be read."""
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    except (OSError, SyntaxError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _only_complains(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func).rpartition(".")[2] in _LOGGING
    return isinstance(statement, ast.Raise)


def _operand_for(test: ast.expr, outcome: bool) -> bool:
    """What gives `test` this outcome. A tensor is costly to ask, so it is the last operand."""
    if isinstance(test, ast.BoolOp):
        return _operand_for(test.values[-1], outcome)
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _operand_for(test.operand, not outcome)
    return outcome


def _answer_that_passes(code: CodeType, line: int) -> bool | None:
    """None unless the line is in an `assert`, or in an `if` that only raises or logs."""
    for node in statements_of(code):
        is_check = isinstance(node, ast.Assert) or (
            isinstance(node, ast.If) and not node.orelse and all(map(_only_complains, node.body))
        )
        test: Any = getattr(node, "test", None)
        if is_check and test.lineno <= line <= test.end_lineno:
            return _operand_for(test, isinstance(node, ast.Assert))
    return None


class _Answer(NamedTuple):
    tensor: Any
    value: bool
    caution: str  # "" if there can be no other answer


class Branches:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        # By id. Each entry keeps its tensor, and so its id.
        self._draws: dict[int, Any] = {}
        self._answers: dict[int, _Answer] = {}

    def observe(self, name: str, args: Any, result: Any) -> None:
        """Follows `x.isnan().any()`, and `torch.rand([]) < p`, which is LayerDrop."""
        name, first = name.strip("_"), id(args[0]) if args else 0
        if name == "rand":
            self._draws[id(result)] = result
        elif name in ("lt", "le", "gt", "ge") and first in self._draws:
            if isinstance(chance := args[-1], int | float):
                caution = "branches by chance, and the import always goes the usual way"
                answer = getattr(operator, name)(0.5, chance)
                self._answers[id(result)] = _Answer(result, answer, caution * (0 < chance < 1))
        elif name in ("isfinite", "isnan", "isinf"):
            caution = "looks for inf or NaN, and the import goes on as if it found none"
            self._answers[id(result)] = _Answer(result, name == "isfinite", caution)
        elif name in ("any", "all", "invert", "logical_not") and first in self._answers:
            _, answer, caution = self._answers[first]
            self._answers[id(result)] = _Answer(result, answer == (name in ("any", "all")), caution)

    def as_method(self) -> Callable[[Any], bool]:
        """To take the place of `Tensor.__bool__`."""

        def __bool__(tensor: Any) -> bool:
            return self._truth(tensor, sys._getframe(1))

        return __bool__

    def _truth(self, tensor: Any, caller: FrameType) -> bool:
        has_no_value = getattr(tensor, "constant", tensor) is None
        if has_no_value and id(tensor) in self._answers:
            _, answer, caution = self._answers[id(tensor)]
            if caution:
                self._notes.caution(caution)
            return answer
        passes = _answer_that_passes(caller.f_code, caller.f_lineno) if has_no_value else None
        if passes is None:
            return bool(_TRUTH(tensor))
        self._notes.caution("checks values in order to raise or log, and the import does not")
        return passes
