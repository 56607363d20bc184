import numpy as np
import pytest

import amptutor as flow
from amptutor import nn, ops
from tests.engine import FunctionGraph, explain, minimizing, weights


@pytest.fixture(autouse=True)
def forgotten():
    """The op table and the all_half preset must not meet these ops."""
    before = dict(ops.CUSTOM)
    yield
    ops.CUSTOM.clear()
    ops.CUSTOM.update(before)


def scaled_square(op_class="unlisted"):
    return flow.custom_op(
        "scaled_square",
        lambda x, y, divisor=1: x * x * y / divisor,
        lambda grad, x, y, divisor=1: (grad * 2 * x * y / divisor, grad * x * x / divisor),
        op_class=op_class,
    )


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_values_and_gradients_with_broadcasting(mode, device):
    op, model = scaled_square(), weights(device, x=[1.0, 3.0], y=[2.0])
    sgd = flow.optim.SGD(model.parameters(), lr=1.0)

    def loss_fn():
        return op(model.x, model.y, divisor=2).sum()

    if mode == "graph":
        loss = minimizing(loss_fn, model, sgd)()
    else:
        (loss := loss_fn()).backward()
        sgd.step()
    assert (loss.item(), model.x.tolist(), model.y.tolist()) == (10, [-1, -3], [-3])


def test_it_computes_in_float32_and_rounds_each_result_once(device):
    x = flow.tensor([300.0], dtype=flow.float16, device=device, requires_grad=True)
    result = scaled_square()(x, x.detach(), divisor=1000)  # 300 * 300 is beyond float16.
    result.backward()
    assert (result.dtype, result.item(), x.grad.item()) == (flow.float16, np.float16(27000), 180)


@pytest.mark.parametrize(
    ("op_class", "is_half"), [("unlisted", False), ("gray", True), ("black", False)]
)
def test_it_is_colored_as_one_node(op_class, is_half):
    op = scaled_square(op_class)

    def build(x):
        return op(x @ x, x) @ x

    _, planned, _ = explain(build, flow.ones(2, 2)).ops
    assert (planned.name, planned.op_class) == ("scaled_square_0", op_class)
    assert planned.dtype.is_half is is_half
    policy = flow.amp.Policy.preset("default").with_class("scaled_square", "white")
    assert explain(build, flow.ones(2, 2), policy=policy).ops[1].dtype.is_half


def test_backward_need_not_be_the_true_gradient_and_masks_have_none(device):
    offset = flow.tensor(0.5)
    rounding = flow.custom_op(
        "straight_through",
        lambda x, mask: flow.where(mask, (x + offset).floor(), x),
        lambda grad, x, mask: (grad, None),
    )
    x = flow.tensor([0.75, 0.75], device=device, requires_grad=True)
    result = rounding(x, [True, False])
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist()) == ([1, 0.75], [1, 1])
    assert FunctionGraph(rounding)(x, [False, True]).tolist() == [0.75, 1]


def test_settings_that_are_equal_but_of_other_types_are_told_apart():
    times = flow.custom_op("times", lambda x, by: x * by, lambda grad, x, by: grad * by)
    assert [times([1], by=by).dtype for by in (1, 1.0)] == [flow.int64, flow.float32]
    with pytest.raises(TypeError, match="by position"):
        times([1], by=[1])
    with pytest.raises(TypeError, match="needs a tensor"):
        times(1, by=1)


WEIGHT = nn.Parameter([1.0])


@pytest.mark.parametrize(
    ("name", "forward", "backward", "message"),
    [
        ("relu", lambda x: x, lambda grad, x: grad, "built-in.*'my_relu'"),
        ("mine", lambda x: (x, x), lambda grad, x: grad, "one tensor"),
        ("mine", lambda x: x, lambda grad, x: (grad, grad), "one gradient for each of its 1"),
        ("mine", lambda x: x, lambda grad, x: grad.sum(), r"shape \(2,\)"),
        ("mine", lambda x: x * WEIGHT, lambda grad, x: grad, "Pass parameters as arguments"),
        ("mine", lambda x: x + flow.rand(2), lambda grad, x: grad, "cannot draw random"),
    ],
)
def test_mistakes(name, forward, backward, message):
    with pytest.raises((TypeError, ValueError, flow.GraphError), match=message):
        flow.custom_op(name, forward, backward)(flow.ones(2))


def gain(x):
    return x * 2


@pytest.mark.parametrize("run", [lambda f: f, FunctionGraph], ids=["eager", "graph"])
@pytest.mark.filterwarnings("ignore:This graph compiles again")
def test_it_follows_what_its_functions_read(run, monkeypatch):
    settings, shift, table = {"slope": 1.0}, 0, np.zeros(1, np.float32)
    op = flow.custom_op(
        "shifted", lambda x: gain(x) + shift + table, lambda grad, x: grad * settings["slope"]
    )

    def value_and_slope(x):
        x = x.detach().requires_grad_()
        return flow.cat([op(x), *flow.autograd.grad(op(x), x)])

    call, x = run(value_and_slope), flow.ones(1)
    assert call(x).tolist() == [2, 1]
    monkeypatch.setitem(globals(), "gain", lambda x: x * 5)
    assert call(x).tolist() == [5, 1]
    shift = 10
    assert call(x).tolist() == [15, 1]
    table[0] = 100
    assert call(x).tolist() == [115, 1]
    settings["slope"] = 3.0
    assert call(x).tolist() == [115, 3]


def test_it_follows_an_object_among_its_arguments():
    class Settings:
        factor = 2

    settings, x = Settings(), flow.ones(1)
    op = flow.custom_op("times", lambda x, s: x * s.factor, lambda grad, x, s: grad * s.factor)
    assert op(x, settings).item() == 2
    settings.factor = 3
    assert op(x, settings).item() == 3


def test_second_order_differentiates_its_backward_and_respects_detach():
    x = flow.tensor([3.0], requires_grad=True)
    for factor, expected in ((lambda x: x, 18), (lambda x: x.detach(), 9)):
        cube = flow.custom_op("cube", lambda x: x**3, lambda g, x, f=factor: g * 3 * x * f(x))
        (slope,) = flow.autograd.grad(cube(x), x, create_graph=True)
        assert flow.autograd.grad(slope, x)[0].item() == expected
