"""Each mistake gets a message that says what to do, and changes nothing."""

import numpy as np
import pytest
import torch

import amptutor as flow
from amptutor import GraphError, nn
from tests.engine import FunctionGraph, batch, bits, classifier, full_graph, minimizing, weights

X, Y = batch()


def test_no_build():
    class Forward(nn.Graph):
        def forward(self, x):
            return x

    with pytest.raises(GraphError, match="Forward has no build method. Define `def build"):
        Forward()(X)


@pytest.mark.parametrize("base", [nn.Graph, nn.Module])
@pytest.mark.parametrize("member", [nn.ReLU(), 3])
def test_no_super_init(base, member):
    class Careless(base):
        def __init__(self):
            self.member = member

    with pytest.raises(GraphError, match=r"Careless.__init__ must call super\(\).__init__\(\)"):
        Careless()(X)


def test_an_optimizer_with_no_backward_and_the_reverse():
    model = weights(w=[1.0])
    graph = FunctionGraph(lambda: model.w.sum(), model=model)
    graph.add_optimizer(flow.optim.SGD(model.parameters()))
    with pytest.raises(GraphError, match=r"Call loss.backward\(\) in build"):
        graph()
    with pytest.warns(UserWarning, match="Call add_optimizer to train"):
        FunctionGraph(lambda: model.w.sum().backward(), model=model)()


def test_an_optimizer_for_another_model():
    model, other = weights(w=[1.0]), weights(w=[1.0])
    with pytest.raises(GraphError, match="none of the optimizer's parameters"):
        minimizing(lambda: model.w.sum(), model, flow.optim.SGD(other.parameters()))()


INSIDE_BUILD = {
    r"`if tensor:`.*amptutor\.where": lambda g, x: x if x.sum() > 0 else -x,
    r"\.numpy\(\).*Return the tensor": lambda g, x: x.numpy(),
    r"\.item\(\)": lambda g, x: x.sum().item(),
    r"float\(tensor\)": lambda g, x: float(x.sum()),
    "A NumPy function": lambda g, x: np.exp(x),
    r"\.tolist\(\)": lambda g, x: g.model.fc1.bias.tolist(),
    r"\.grad was read.*clip_grad_max_norm": lambda g, x: nn.utils.clip_grad_norm_(
        g.model.parameters(), max_norm=1.0
    ),
    "optimizer.step.*add_optimizer": lambda g, x: g.sgd.step(),
    "optimizer.zero_grad": lambda g, x: g.sgd.zero_grad(),
    "scaler.update.*set_grad_scaler": lambda g, x: g.grad_scaler.update(),
    "Create layers in __init__": lambda g, x: nn.Linear(4, 4)(x),
    "A module was moved": lambda g, x: g.model.half(),
    "A graph was called": lambda g, x: g(x),
    "state_dict was called": lambda g, x: g.model.state_dict(),
    "load_state_dict was called": lambda g, x: g.model.load_state_dict({}, strict=False),
}


@pytest.mark.parametrize("message", INSIDE_BUILD)
def test_what_cannot_be_traced_is_named_with_its_line(message):
    model = flow.models.MLP([4, 3])
    graph = FunctionGraph(lambda x: INSIDE_BUILD[message](graph, x), model=model)
    graph.sgd = flow.optim.SGD(model.parameters())
    graph.set_grad_scaler(flow.amp.GradScaler())
    with pytest.raises(GraphError, match=rf"(?s){message}.*at .*test_mistakes\.py:\d+: \S"):
        graph(X)
    assert flow.is_grad_enabled() and (flow.ones(1) + 1).item() == 2


def test_a_tensor_kept_from_build_has_no_values():
    kept = []
    FunctionGraph(lambda x: kept.append(x + 1))(X)
    for use in (lambda t: t.numpy(), lambda t: t + 1, FunctionGraph(lambda x: x)):
        with pytest.raises(GraphError, match="add_0.*Return it from build"):
            use(kept[0])


def test_mismatched_shapes_give_the_op_the_module_the_shapes_and_the_line():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(6, 2))

    def build(x):
        return model(x)

    with pytest.raises(ValueError) as caught:
        FunctionGraph(build, model=model)(X)
    for part in (
        "linear(x: float32[8, 5], weight: float32[2, 6]",
        "in model.1",
        __file__,
        "return model(x)",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, np.where(Y == 0, 3, Y)), ValueError, r"cross_entropy.*\b3\b"),
        ((X, Y - 1), ValueError, "cross_entropy.*-1"),
        ((X[:0], Y[:0]), ValueError, "batch is empty"),
        (([], []), ValueError, "batch is empty"),
        ((X, Y[:4]), ValueError, r"labels of shape \(8,\)"),
        ((X, Y.astype(float)), TypeError, "labels must be integers"),
        ((X, None), TypeError, "for target, but got None"),
        ((X, {1, 2}), TypeError, "A graph takes tensors"),
        (([[1.0], [1.0, 2.0]], Y), ValueError, "one length"),
        ((X,), TypeError, r"build\(x, y, \*more\): missing"),
    ],
)
def test_a_bad_batch_changes_nothing(arguments, error, message, device):
    graph = full_graph(device)
    run = flow.record(graph)
    graph(X, Y)
    before = bits(graph.state_dict())
    with pytest.raises(error, match=message):
        graph(*arguments)
        graph.flush()  # A GPU reports a bad label late.
    assert bits(graph.state_dict()) == before
    graph(X, Y)
    assert run.step.tolist() == [0, 1]


SETTING_UP = [
    (lambda: classifier(amp=True), TypeError, "amptutor.float16, amptutor.bfloat16 or None"),
    (lambda: classifier(amp=torch.float16), TypeError, "such as amptutor.float16"),
    (lambda: classifier(amp=flow.float32), ValueError, "leave AMP off"),
    (lambda: classifier(scaler=flow.amp.GradScaler), TypeError, r"GradScaler\(\.\.\.\)"),
    (lambda: classifier().config.enable_amp(flow.bfloat16), TypeError, "dtype=amptutor.bfloat16"),
    (lambda: classifier().config.set_gradient_accumulation_steps(0), ValueError, "at least 1"),
    (lambda: classifier().eval(), AttributeError, "use model.eval"),
    (lambda: classifier()(X, Y).backward(), RuntimeError, "call backward inside build"),
    (lambda: classifier().explain(), GraphError, "Pass a batch"),
    (lambda: FunctionGraph(abs, model=torch.nn.ReLU()), TypeError, "from_torch"),
    (lambda: FunctionGraph(abs, config={}), GraphError, "uses the name 'config'"),
    (lambda: FunctionGraph(abs).inject_overflow(), GraphError, "add_optimizer"),
    (lambda: FunctionGraph(lambda: np.ones(1))(), GraphError, "Return tensors"),
    (lambda: nn.TrainGraph(nn.ReLU(), nn.MSELoss, None), TypeError, "or an instance"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), SETTING_UP)
def test_mistakes_in_setting_up(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
