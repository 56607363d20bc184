"""What must hold for any graph, under any policy."""

from collections import Counter

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import amptutor as flow
from amptutor.amp import auto_cast
from tests.engine import HALVES, FunctionGraph, bits, minimizing, weights

OPS = {
    "matmul": flow.matmul,
    "add": flow.add,
    "mul": flow.mul,
    "maximum": flow.maximum,
    "where": lambda a, b: flow.where(a > b, a, b),
    "cat": lambda a, b: flow.cat([a, b])[1:3],
    "tanh": lambda a, _: a.tanh(),
    "relu": lambda a, _: a.relu(),
    "sin": lambda a, _: a.sin(),
    "transpose": lambda a, _: a.transpose(0, 1),
    "softmax": lambda a, _: a.softmax(dim=1),
    "scaled": lambda a, b: a * b.mean(),
    "layer_norm": lambda a, b: flow.nn.functional.layer_norm(a, 2, weight=b[0]),
    "white": lambda a, _: flow.amp.white_identity(a),
    "black": lambda a, _: flow.amp.black_identity(a),
    "float": lambda a, _: a.float(),
}
# An op, how far back each of its inputs lies, and whether its region has AMP on.
STEP = st.tuples(
    st.sampled_from(["matmul"] * 3 + list(OPS)),
    st.integers(1, 3),
    st.integers(1, 8),
    st.sampled_from([True] * 5 + [False]),
)
STEPS = st.lists(STEP, min_size=4, max_size=16)
POLICIES = st.sampled_from(["default", "oneflow", "pytorch", "paddle", "all_half"])
X, W = np.random.default_rng(seed=0).uniform(-1, 1, size=(2, 2, 2)).astype(np.float32)


def seeded(examples):
    phases = (Phase.generate, Phase.shrink)
    return settings(
        max_examples=examples, phases=phases, derandomize=True, database=None, deadline=None
    )


def compute(steps, x, w):
    values = [w, x]
    for op, first, second, enable in steps:
        with auto_cast(enable=enable):
            values.append(OPS[op](*(values[-min(back, len(values))] for back in (first, second))))
    return values[-1], values[len(values) // 2]


@seeded(examples=150)
@given(steps=STEPS, policy=POLICIES, half=st.sampled_from(HALVES))
def test_types_verify_colors_are_apart_and_casts_are_shared(steps, policy, half):
    graph = FunctionGraph(lambda x, w: compute(steps, x, w), amp=half, policy=policy)
    plan = graph.explain(X, W)  # The compiler verifies the types of every stage.
    ops, nodes = {op.name: op for op in plan.ops}, {n.name: n for n in plan.stages["colored"]}

    if plan.sweeps:
        black = set(plan.sweeps[1].added)
        in_half = {name for sweep in plan.sweeps[3:] for name in sweep.added}
        assert not black & in_half
        assert in_half == {name for name, op in ops.items() if op.dtype is half}
    for op in plan.ops:
        if op.op_class == "black" or not op.should_auto_cast:
            assert op.dtype is not half
        elif op.op_class == "white" and op.dtype.is_floating_point:
            assert op.dtype is half
        assert op.reason.endswith(".")

    assert set(Counter((cast.source, cast.to) for cast in plan.casts).values()) <= {1}
    for cast in plan.casts:
        assert {nodes[cast.source].dtype, cast.to} == {half, flow.float32}
        assert cast.consumers and (cast.source in ops or cast.source in ("x", "w"))
    assert not any(node.op.endswith("identity") for node in plan.stages["cast"])
    assert {node.dtype for node in nodes.values() if node.op == "output"} == {flow.float32}


@seeded(examples=40)
@given(steps=STEPS, half=st.sampled_from([None, *HALVES]))
def test_a_graph_takes_the_very_step_of_eager_code(steps, half):
    def loss_of(model):
        last, middle = compute(steps, flow.tensor(X), model.w)
        return (last * model.w + middle).sum()

    eager, traced = weights(w=W), weights(w=W)
    # A graph reads a transposed tensor where it lies, and so may add it up in another order.
    steps = [step for step in steps if step[0] != "transpose"]
    if half is None:
        steps = [(*step[:3], False) for step in steps]
    with auto_cast(enable=half is not None, dtype=half):
        loss = loss_of(eager)
    loss.backward()
    flow.optim.SGD(eager.parameters(), lr=1.0).step()
    sgd = flow.optim.SGD(traced.parameters(), lr=1.0)
    graph = minimizing(lambda: loss_of(traced), traced, sgd, amp=half, policy="pytorch")
    assert bits(graph()) == bits(loss)
    assert bits(traced.state_dict()) == bits(eager.state_dict())
