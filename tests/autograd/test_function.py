"""`autograd.Function`, in eager code and inside `build`."""

import weakref

import numpy as np
import pytest

import amptutor as flow
from tests.autograd import programs
from tests.engine import FunctionGraph, minimizing, weights

grad = flow.autograd.grad
both_modes = pytest.mark.parametrize("run", [lambda f: f, FunctionGraph], ids=["eager", "graph"])


def function(forward, backward=None):
    methods = {"forward": forward} | ({"backward": backward} if backward else {})
    return type("Mine", (flow.autograd.Function,), {k: staticmethod(f) for k, f in methods.items()})


def slope(apply, order=1):
    def differentiated(x):
        x = x.detach().requires_grad_()
        result = apply(x)
        for remaining in reversed(range(order)):
            (result,) = grad(result.sum(), x, create_graph=remaining > 0)
        return result

    return differentiated


class Reverse(flow.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


class Powers(flow.autograd.Function):
    """Saves an input and an output, and returns things that have no gradient."""

    @staticmethod
    def forward(ctx, x):
        exponential, sign = x.exp(), (x > 0).float()
        ctx.save_for_backward(x, exponential)
        ctx.mark_non_differentiable(sign)
        return x**3, exponential, sign, "text"

    @staticmethod
    def backward(ctx, of_cube, of_exponential, of_sign, of_text):
        x, exponential = ctx.saved_tensors
        return of_cube * 3 * x**2 + of_exponential * exponential + of_sign


@both_modes
def test_backward_replaces_the_gradient(run):
    assert run(slope(lambda x: Reverse.apply(x, 3) + x))(flow.ones(2)).tolist() == [-2, -2]


@both_modes
@pytest.mark.parametrize(
    ("used", "expected"),
    [([0], [12, 12]), ([1], [np.e**2] * 2), ([0, 1, 2], [12 + np.e**2] * 2)],
)
def test_several_outputs_to_second_order(run, used, expected):
    def apply(x):
        outputs = Powers.apply(x)
        assert [getattr(o, "requires_grad", o) for o in outputs] == [True, True, False, "text"]
        return sum(outputs[index] for index in used)

    found = [run(slope(apply, order))(flow.tensor([2.0])).item() for order in (1, 2)]
    assert found == pytest.approx(expected)


def test_a_penalty_trains_through_a_saved_output():
    model = weights(w=[1.0])

    def loss_fn(x):
        return grad(Powers.apply(model.w * x)[1].sum(), model.w, create_graph=True)[0].sum()

    minimizing(loss_fn, model, flow.optim.SGD(model.parameters(), lr=1.0))([2.0])
    assert model.w.item() == pytest.approx(1 - 4 * np.e**2)


@both_modes
def test_a_broadcast_gradient_is_summed(run):
    spread = function(lambda ctx, x: x.expand(3, 2), lambda ctx, grad: grad)
    assert run(slope(spread.apply))(flow.ones(2)).tolist() == [3, 3]


@both_modes
def test_a_saved_intermediate_warns_at_second_order(run):
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    sine = function(forward, lambda ctx, grad: grad * ctx.saved_tensors[0])
    assert run(slope(sine.apply))(flow.zeros(1)).item() == 1
    with pytest.warns(UserWarning, match="treat it as a constant"):
        run(slope(lambda x: sine.apply(x) * x, order=2))(flow.zeros(1))


@both_modes
@pytest.mark.parametrize(
    ("backward", "text"),
    [
        (None, "needs `backward`"),
        (lambda ctx, grad: (grad, grad), "each of the 1 arguments"),
        (lambda ctx, grad: grad.sum(), r"of shape \(2,\) for argument 0"),
        (lambda ctx, grad: 1.0, "but returned float"),
    ],
)
def test_a_bad_backward_fails_only_where_it_is_needed(run, backward, text):
    double = function(lambda ctx, x: x * 2, backward)
    assert run(lambda x: double.apply(x.detach().requires_grad_()))(flow.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=text):
        run(slope(double.apply))(flow.ones(2))


def test_a_function_that_applies_itself():
    flip = function(lambda ctx, x: x.flip(0), lambda ctx, grad: flip.apply(grad))
    x = flow.tensor([1.0, 2.0])
    assert FunctionGraph(slope(lambda x: flip.apply(x) * x))(x).tolist() == [4, 2]
    twice = slope(lambda x: flip.apply(x) * x, order=2)
    assert twice(x).tolist() == [2, 2]
    with pytest.raises(flow.GraphError, match="has no second-order gradient"):
        FunctionGraph(twice)(x)


def test_eager_code_may_leave_for_numpy_and_frees_what_it_saved():
    def forward(ctx, x):
        ctx.save_for_backward(x * 2)
        return flow.tensor(x.numpy() ** 2)

    def backward(ctx, grad):
        held.append(weakref.ref(ctx.saved_tensors[0]))
        return flow.tensor(grad.numpy() * ctx.saved_tensors[0].numpy())

    held, x = [], flow.tensor([3.0], requires_grad=True)
    y = function(forward, backward).apply(x)
    y.backward()
    assert x.grad.item() == 6 and held[0]() is None
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()


def test_a_graph_refuses_a_backward_that_writes():
    model = weights(w=[1.0])
    model.register_buffer("seen", flow.zeros(1))
    spy = function(lambda ctx, x: x * 1, lambda ctx, grad: (model.seen.copy_(grad), grad)[1])
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(flow.GraphError, match="cannot write to a buffer"):
        minimizing(lambda x: spy.apply(model.w * x).sum(), model, sgd)([2.0])


@pytest.mark.parametrize(
    ("make", "kept", "dtype"),
    [
        (lambda: programs.product_function(flow, "cuda"), [], flow.float16),
        (lambda: programs.product_function(flow, "cuda"), ["matmul_0"], flow.float32),
        (lambda: lambda x, w: programs.float32_function(flow, "cuda")(x * w), [], flow.float32),
    ],
)
def test_in_a_graph_backward_has_the_precision_of_forward(make, kept, dtype):
    model, apply = weights(w=np.eye(2, dtype=np.float32)), make()
    graph = minimizing(
        lambda x: apply(x, model.w).sum(),
        model,
        flow.optim.SGD(model.parameters(), lr=0.1),
        amp=flow.float16,
        policy=flow.amp.Policy.preset("default").replace(keep_fp32=kept),
    )
    nodes = graph.explain(flow.ones(2, 2)).stages["differentiated"]
    products = [(node.phase, node.dtype) for node in nodes if node.op == "matmul"]
    assert products == [("forward", dtype), ("backward", dtype)]
