import pytest

import amptutor as flow
from amptutor.amp import black_identity
from tests.engine import batch, bits, classifier, explain, full_graph

X = flow.ones(2, 2)


def test_the_ops_and_casts_of_a_small_network():
    plan = classifier(scaler=flow.amp.GradScaler()).explain(*batch())
    assert [(op.name, op.op, op.module, op.op_class, op.dtype.name) for op in plan.ops] == [
        ("model.fc1/linear_0", "linear", "model.fc1", "white", "float16"),
        ("model/relu_0", "relu", "model", "clear", "float16"),
        ("model.fc2/linear_0", "linear", "model.fc2", "white", "float16"),
        ("cross_entropy_0", "cross_entropy", "", "black", "float32"),
    ]
    assert all(op.should_auto_cast for op in plan.ops) and not plan.warnings
    assert [(cast.source, cast.to.name, cast.consumers) for cast in plan.casts] == [
        *(
            (name, "float16", ("model.fc1/linear_0",))
            for name in ("x", "model.fc1.weight", "model.fc1.bias")
        ),
        *(
            (name, "float16", ("model.fc2/linear_0",))
            for name in ("model.fc2.weight", "model.fc2.bias")
        ),
        ("model.fc2/linear_0", "float32", ("cross_entropy_0",)),
    ]
    for part in ("4 ops: 3 in float16, 6 casts", *(op.reason for op in plan.ops)):
        assert part in str(plan)


def test_dead_ops_are_dropped_before_the_coloring_and_markers_stay():
    def build(x):
        y = (x @ x).tanh()
        y @ x  # Alive, it would make the tanh half.
        return black_identity(y)

    plan = explain(build, X)
    assert [(op.op, op.dtype.is_half) for op in plan.ops] == [
        ("matmul", True),
        ("tanh", False),
        ("black_identity", False),
    ]
    assert plan.ops[1].source == (__file__, build.__code__.co_firstlineno + 1)


def test_each_reason_names_its_rule_and_the_neighbor():
    def build(x):
        between = (x.T @ x).tanh()
        tainted = (between @ x).relu().exp().reshape(2, 2) * 2
        return (x.sigmoid() @ tainted + 1).sin().flatten()

    reasons = {op.name: op.reason for op in explain(build, X).ops}
    for name, part in {
        "transpose_0": "feeds the half op matmul_0",
        "matmul_0": "white: it always runs in float16",
        "tanh_0": "between the white ops matmul_0 and matmul_1",
        "relu_0": "is fed by the half op matmul_1",
        "exp_0": "black: it runs in float32",
        "mul_0": "exp_0 taints it through reshape_0",
        "sigmoid_0": "half does not reach it",
        "add_0": "no path of gray and clear ops leads from it to a white op",
        "sin_0": "stops both colors",
        "flatten_0": "no half neighbor",
    }.items():
        assert part in reasons[name]


def test_stages_are_read_only_views_with_phases():
    stages = classifier(scaler=flow.amp.GradScaler()).explain(*batch()).stages
    assert {node.dtype for node in stages["traced"]} == {flow.float32, flow.int64}
    assert {node.phase for node in stages["cast"]} == {"forward"}
    assert {node.phase for node in stages["train_step"]} == {"forward", "backward", "update"}
    node = next(node for node in stages["cast"] if node.name == "model/relu_0")
    assert (node.op, node.dtype, node.shape, node.inputs) == (
        "relu",
        flow.float16,
        (8, 8),
        ("model.fc1/linear_0",),
    )
    assert "model/relu_0" in str(stages["cast"])
    with pytest.raises(TypeError):
        stages["cast"] = None
    with pytest.raises(AttributeError):
        node.dtype = flow.float32


def test_the_gradient_of_each_cast_is_the_opposite_cast():
    step = classifier().explain(*batch()).stages["train_step"]
    casts = [
        (node.dtype.name, node.shape)
        for node in step
        if (node.op, node.phase) == ("cast", "backward")
    ]
    assert casts[0] == ("float16", (8, 3))
    assert sorted(casts[1:]) == [("float32", shape) for shape in [(3,), (3, 8), (8,), (8, 4)]]


def test_explain_changes_nothing_and_with_no_inputs_describes_the_latest_call():
    graph = full_graph()
    before = bits([graph.state_dict(), flow.get_rng_state()])
    graph.explain(*batch())
    assert bits([graph.state_dict(), flow.get_rng_state()]) == before and not graph.is_compiled
    graph(*batch(rows=5))
    graph.explain(*batch(rows=2))
    assert graph.explain().ops[0].shape == (5, 8)
