"""The float32 replay's counts, against NumPy's rounding, eager gradients and real half steps."""

import numpy as np
import pytest

import amptutor as flow
from amptutor.viz.ranges import verdict
from amptutor.widgets import RangeExplorer
from tests import cuda_on_cpu

F = flow.nn.functional
HALVES = [flow.float16, flow.bfloat16]


def measure_ranges(graph, *inputs):
    return RangeExplorer(graph, *inputs)._ranges


class Forward(flow.nn.Graph):
    def __init__(self, function, policy="all_half"):
        super().__init__()
        self.function = function
        self.config.enable_amp(True, policy=policy)

    def build(self, x):
        return self.function(x)


def training(model, *, loss_fn=F.cross_entropy, amp=flow.float16, scaler=None):
    adam = flow.optim.Adam(model.parameters(), lr=0.01)
    return flow.nn.TrainGraph(model, loss_fn=loss_fn, optimizer=adam, amp=amp, scaler=scaler)


def deep_model():
    flow.manual_seed(0)
    return flow.models.MLP(sizes=[64, *[16] * 6, 10], activation="sigmoid", init="default")


def small_cnn():
    flow.manual_seed(0)
    layers = [flow.nn.Conv2d(1, 4, kernel_size=3), flow.nn.BatchNorm2d(4), flow.nn.Dropout(p=0.5)]
    return flow.nn.Sequential(*layers, flow.nn.Flatten(), flow.nn.Linear(144, 10))


def values(ranges, name, kind):
    return next(layer for layer in ranges.layers if layer.name == name).values[kind]


def lost(array, dtype, exponent):
    array = array[np.isfinite(array) & (array != 0)]
    with np.errstate(over="ignore"):
        rounded = np.ldexp(array, exponent).astype(dtype.numpy).astype(np.float32)
    return np.count_nonzero(rounded == 0), np.count_nonzero(np.isinf(rounded))


@pytest.fixture(scope="module")
def batch():
    train, _ = flow.data.digits()
    return train.x[:64], train.y[:64]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_counts_are_those_of_real_rounding_at_every_edge(dtype):
    edges = np.float32(np.outer(2.0 ** np.arange(-149, 127), [1, 1.5, 2 - 2**-8, 2 - 2**-11]))
    x = np.concatenate([edges, -np.nextafter(edges, 0), np.nextafter(edges, np.inf)]).ravel()
    x = np.concatenate([x, np.float32([0, np.inf, -np.inf, np.nan, np.finfo("float32").max])])
    counted = values(measure_ranges(Forward(flow.neg), x), "x", "activations").magnitudes
    assert counted.nonfinite == 3
    for k in (0, 1, 7, 16, 40):
        assert (counted.flushed(dtype, k), counted.overflowed(dtype, k)) == lost(x, dtype, k)


def test_a_layer_has_its_own_result_and_gradients(batch):
    model = deep_model()
    ranges = measure_ranges(training(model), *batch)
    result = flow.nn.Parameter(model.fc1(flow.tensor(batch[0])).detach())
    rest = result
    for layer in list(model.children())[1:]:
        rest = layer(rest.sigmoid())
    F.cross_entropy(rest, flow.tensor(batch[1])).backward()
    F.cross_entropy(model(flow.tensor(batch[0])), flow.tensor(batch[1])).backward()
    expected = {
        "activations": [result],
        "gradients": [result.grad],
        "weight_gradients": [model.fc1.weight.grad, model.fc1.bias.grad],
    }
    for kind, tensors in expected.items():
        array = np.concatenate([tensor.numpy().ravel() for tensor in tensors])
        histogram = np.bincount(np.frexp(array[array != 0])[1] + 148, minlength=277)
        counted = values(ranges, "model.fc1/linear_0", kind).magnitudes
        assert np.abs(counted.histogram - histogram).sum() <= 2  # Sums may differ in the last bit.
    flushed = values(ranges, "model.fc1/linear_0", "gradients").magnitudes.flushed(flow.float16)
    assert flushed == lost(result.grad.numpy(), flow.float16, exponent=0)[0] > 0
    assert not values(ranges, "cross_entropy_0", "activations").is_half


@pytest.mark.parametrize("model", [deep_model, small_cnn])
def test_the_highest_safe_scale_is_where_a_real_step_begins_to_skip(model, batch):
    x, y = batch[0].reshape((-1, 1, 8, 8) if model is small_cnn else (-1, 64)), batch[1]
    safe = measure_ranges(training(model()), x, y).highest_safe_exponent(flow.float16)
    for exponent in (safe, safe + 1):
        graph = training(model(), scaler=flow.amp.GradScaler(init_scale=2.0**exponent))
        run = flow.record(graph)
        graph(x, y)
        assert run.skipped[0] == (exponent > safe)


class Tangle(flow.nn.Module):
    """A shared layer, a value with three consumers, a marker, and float32 ops between half ones."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm = flow.nn.Linear(64, 64), flow.nn.LayerNorm(64)

    def forward(self, x):
        x = flow.amp.white_identity(self.fc(x))
        return self.fc(self.norm(x) + self.fc(x * x.tanh())) @ self.fc.weight.t()


def test_every_half_gradient_of_a_real_step_is_counted_once(batch):
    graph, seen = training(Tangle()), []
    ranges = measure_ranges(graph, *batch)
    graph.register_tensor_hook(lambda step, stats: seen.extend(stats))
    graph(*batch)
    half = [entry for entry in seen if entry.phase == "backward" and entry.dtype.is_half]
    assert ranges.gradients.counts.sum() == sum(entry.size for entry in half) > 0


def test_a_result_and_its_gradient_are_counted_alike(batch):
    ranges = measure_ranges(training(small_cnn()), batch[0].reshape(-1, 1, 8, 8), batch[1])
    for layer in ranges.layers[1:-1]:
        result, gradient = (layer.values[kind].magnitudes for kind in ("activations", "gradients"))
        assert result.counts.sum() == gradient.counts.sum(), layer.name


def test_it_changes_no_state_and_fires_no_hook(batch):
    x, y = batch[0].reshape(-1, 1, 8, 8), batch[1]
    measured, untouched = (training(small_cnn(), scaler=flow.amp.GradScaler()) for _ in range(2))
    heard = []
    for register in ("register_pass_hook", "register_step_hook", "register_tensor_hook"):
        getattr(measured, register)(lambda *event: heard.append(event))
    measured.inject_overflow()
    untouched.inject_overflow()
    random_state = flow.get_rng_state()
    measure_ranges(measured, x, y)
    measured.flush()
    assert not heard and not measured.is_compiled
    np.testing.assert_equal(flow.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in measured.model.parameters())

    runs = flow.record(measured), flow.record(untouched)
    for _ in range(3):
        measure_ranges(measured, x, y)
        measured(x, y)
        untouched(x, y)
    for field in ("step", "loss", "loss_scale", "skipped"):
        np.testing.assert_array_equal(*(getattr(run, field) for run in runs))
    for name, tensor in measured.model.state_dict().items():
        np.testing.assert_array_equal(tensor.numpy(), untouched.model.state_dict()[name].numpy())


def test_magnitudes_do_not_depend_on_the_scale_or_on_amp_being_on(batch):
    scaler = flow.amp.GradScaler(init_scale=2.0**100)
    scaled = measure_ranges(training(deep_model(), scaler=scaler), *batch)
    plain = measure_ranges(training(deep_model(), amp=None), *batch)
    np.testing.assert_array_equal(scaled.gradients.counts, plain.gradients.counts)
    assert (scaled.loss_scale, scaled.amp_is_on) == (2.0**100, True)
    assert (plain.loss_scale, plain.amp_is_on) == (1, False)


def test_half_weights_and_inputs_are_widened_too(batch):
    graph = training(deep_model().half())
    ranges = measure_ranges(graph, flow.tensor(batch[0]).half(), batch[1])
    counted = values(ranges, "model.fc1/linear_0", "gradients").magnitudes
    assert counted.nonzero == 64 * 16 and counted.flushed(flow.float16) > counted.nonzero / 2


def test_accumulation_counts_all_micro_batches_with_their_larger_gradients(batch):
    whole, split = training(deep_model()), training(deep_model())
    split.config.set_gradient_accumulation_steps(4)
    one, four = (
        values(measure_ranges(graph, *batch), "model.fc7/linear_0", "gradients").magnitudes
        for graph in (whole, split)
    )
    np.testing.assert_array_equal(np.roll(one.histogram, 2), four.histogram)


def test_verdicts_tell_apart_what_a_scale_can_and_cannot_cure(batch):
    def says(graph, *inputs, exponent=0):
        return verdict(measure_ranges(graph, *inputs), flow.float16, exponent)

    x, y = batch
    assert "none overflow." in says(training(deep_model()), x, y)
    assert "One inf is enough" in says(training(deep_model()), x, y, exponent=30)
    assert "x overflows float16 in the forward" in says(training(deep_model()), x * 1e6, y)
    assert "no format can save" in says(training(deep_model()), x * np.nan, y)
    masked = says(Forward(lambda x: x.masked_fill(x == 0, -np.inf).softmax(dim=1)), x)
    assert "masked_fill_0 has an inf" in masked and "No activation overflows" in masked
    assert "No activation overflows" in says(Forward(flow.exp), x)
    assert "keeps every op in float32" in says(Forward(flow.exp, policy="default"), x)


def test_bad_arguments_are_named(batch):
    x, y = batch
    with pytest.raises(TypeError, match="Wrap a model in nn.TrainGraph"):
        measure_ranges(deep_model(), x)
    with pytest.raises(TypeError, match="takes the arguments of build"):
        measure_ranges(training(deep_model()))
    with pytest.raises(ValueError, match="The batch is empty"):
        measure_ranges(training(deep_model()), x[:0], y[:0])
    with pytest.raises(ValueError, match="cross_entropy"):
        measure_ranges(training(deep_model()), x, y + 10)


ON_TWO_DEVICES = """
import numpy as np
import amptutor as flow
x, y = next(iter(flow.data.digits()[0].batches(batch_size=8, steps=1)))
found = []
for device in ("cpu", "cuda"):
    flow.manual_seed(0)
    model = flow.models.MLP(sizes=[64, 16, 10]).to(device)
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = flow.nn.TrainGraph(model, loss_fn=flow.nn.functional.cross_entropy, optimizer=sgd)
    found.append(graph._step_source.ranges(((x, y), {})).gradients.counts)
print(found[0].sum(), np.abs(found[0] - found[1]).sum())
"""


@pytest.mark.slow
def test_the_cuda_back_end_counts_as_the_cpu_does():
    child = cuda_on_cpu.run("-c", ON_TWO_DEVICES)
    assert child.returncode == 0, child.stderr
    total, difference = map(int, child.stdout.split())
    assert total > 1000 and difference <= 4  # A sum's last bit may carry a value over an edge.
