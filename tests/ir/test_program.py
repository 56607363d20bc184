"""The checker that runs after each pass can fail, in each way that a program can be broken."""

from dataclasses import replace

import pytest

import amptutor as flow
from amptutor.ir.verify import verify
from tests.engine import explain


def retyped(node):
    return node._replace(type=node.type._replace(dtype=flow.float16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.with_nodes(reversed(p.nodes)), "before one of its inputs"),
        (lambda p: p.with_nodes([*p.nodes, p.nodes[-1]]), "defined twice"),
        (lambda p: p.with_nodes([*p.nodes[:-1], retyped(p.nodes[-1])]), "not of type float16"),
        (lambda p: replace(p, outputs=("lost",)), "lost is needed"),
        (lambda p: replace(p, updates={"x": "sum_0"}), "does not have the type of x"),
    ],
)
def test_a_broken_program_names_its_pass(change, message):
    program = explain(lambda x: x.sum(), flow.ones(2))._step.compilation.stages["traced"]
    verify(program, "traced")
    with pytest.raises(flow.GraphError, match=f"'faulty'.*{message}"):
        verify(change(program), "faulty")
