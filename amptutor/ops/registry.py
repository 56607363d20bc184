"""The op types that a user's code can call and a policy can name."""

from collections.abc import Callable
from typing import Any

from amptutor.ir.op import Lowering, Op

BUILT_IN: dict[str, Op] = {}
CUSTOM: dict[str, Op] = {}


def register(name: str, lower: Lowering, **fields: Any) -> Op:
    """Makes and registers an op. `fields` are those of `Op`."""
    assert name not in BUILT_IN, name
    BUILT_IN[name] = Op(name, lower, **fields)
    return BUILT_IN[name]


def define(name: str, **fields: Any) -> Callable[[Lowering], Op]:
    """`register` as a decorator of the lowering."""
    return lambda lower: register(name, lower, **fields)
