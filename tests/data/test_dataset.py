import ml_dtypes
import numpy as np
import pytest

import amptutor as flow
from amptutor.data import Dataset

# Each example is its own scores: four of the five peak at their label.
SCORES = Dataset(x=[[1.0, 0], [0, 1], [2, 1], [0, 3], [5, 4]], y=[0, 1, 0, 1, 1])


class Witness(flow.nn.Module):
    """Returns its input, and notes the modes in which it ran."""

    def __init__(self):
        super().__init__()
        self.frozen = flow.nn.ReLU().eval()
        self.gain = flow.nn.Parameter(flow.ones(1))
        self.seen = set()

    def forward(self, x):
        self.seen.add((self.training, flow.is_grad_enabled(), x.device))
        return x * self.gain


class Predict(flow.nn.Graph):
    def __init__(self, model, *, amp=False):
        super().__init__()
        self.model = model
        self.config.enable_amp(amp)

    def build(self, x):
        return self.model(x)


@pytest.mark.parametrize(
    ("given", "x", "y"),
    [
        (np.float64, np.float32, np.float32),
        (np.float16, np.float16, np.float16),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        (np.uint8, np.uint8, np.int64),
        (bool, bool, np.int64),
    ],
)
def test_dtypes(given, x, y):
    dataset = Dataset(x=np.ones((3, 2), dtype=given), y=np.ones(3, dtype=given))
    assert (dataset.x.dtype, dataset.y.dtype, len(dataset)) == (x, y, 3)


def test_tensors_are_taken_and_arrays_are_not_copied():
    x = np.zeros((2, 3), dtype=np.float32)
    dataset = Dataset(x=x, y=flow.tensor([4, 5]))
    assert dataset.x is x
    assert dataset.y.tolist() == [4, 5]


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (np.ones((3, 2)), [0, 1], ValueError, "x has 3 examples .* y has 2"),
        ([], [], ValueError, "at least one example"),
        (1.0, 0, ValueError, "at least one example"),
        ([[1], [1, 2]], [0, 1], ValueError, "differ in shape"),
        ([[1], [2]], ["cat", "dog"], TypeError, "y must hold real numbers.*np.unique"),
    ],
)
def test_bad_arrays_are_refused(x, y, error, message):
    with pytest.raises(error, match=message):
        Dataset(x=x, y=y)


@pytest.mark.parametrize("wrap", [lambda model: model, Predict], ids=["module", "graph"])
def test_accuracy_evaluates_without_gradients_and_restores_each_mode(wrap, device):
    model = Witness().to(device)
    assert SCORES.accuracy(wrap(model), batch_size=2) == 0.8
    assert {(training, place) for training, _, place in model.seen} == {(False, model.gain.device)}
    assert (model.training, model.frozen.training, flow.is_grad_enabled()) == (True, False, True)


def test_a_module_keeps_no_tape():
    model = Witness()
    SCORES.accuracy(model)
    assert model.seen == {(False, False, "cpu")}


def test_a_graph_is_judged_in_its_own_precision():
    model = flow.nn.Linear(2, 2, bias=False)
    model.load_state_dict({"weight": flow.tensor([[1.0, 0], [0, 1]])})
    close_call = Dataset(x=[[1.0, 1.0001]], y=[1])  # In float16 the two are equal.
    assert close_call.accuracy(Predict(model, amp=False)) == 1
    assert close_call.accuracy(Predict(model, amp=True)) == 0


def test_nan_is_never_right():
    assert Dataset(x=[[np.nan, np.nan], [1, 0]], y=[0, 0]).accuracy(Witness()) == 0.5


def test_each_token_of_a_sequence_counts():
    assert Dataset(x=SCORES.x[None], y=SCORES.y[None]).accuracy(Witness()) == 0.8


@pytest.mark.parametrize(
    ("y", "error", "message"),
    [
        ([0.0, 1.0], TypeError, "needs class numbers"),
        ([1, 2], ValueError, "from 1 to 2, but the model scores only classes 0 to 1"),
        ([[0], [1]], ValueError, r"labels of shape \(2, 1\).*returned \(2, 2\)"),
    ],
)
def test_labels_that_do_not_fit_are_refused_and_the_mode_survives(y, error, message):
    model = Witness()
    with pytest.raises(error, match=message):
        Dataset(x=np.eye(2), y=y).accuracy(model)
    assert model.training


def test_only_a_module_or_an_inference_graph_is_judged():
    model = Witness()
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ValueError, match="would train on these examples"):
        SCORES.accuracy(flow.nn.TrainGraph(model, flow.nn.functional.cross_entropy, sgd))
    with pytest.raises(TypeError, match="takes an nn.Module or an nn.Graph"):
        SCORES.accuracy(np.tanh)


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16, flow.float64], ids=str)
def test_accuracy_of_a_model_in_another_dtype(dtype):
    model = flow.nn.Linear(in_features=2, out_features=2, bias=False)
    with flow.no_grad():
        model.weight.copy_(np.eye(2))
    examples = flow.data.Dataset(x=[[1.0, 0.0], [0.0, 1.0]], y=[0, 0])
    assert examples.accuracy(model.to(dtype=dtype)) == 0.5
