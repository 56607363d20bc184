"""Branches and state in a model's Python are kept, or named in every report."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import amptutor as flow
from tests.pytorch.importing.comparing import Inference, assert_close, assert_same_results

pytestmark = pytest.mark.filterwarnings("error:Under torch.autocast")


class Model(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.linear, self.calls, self.last = function, nn.Linear(4, 4), 0, None
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return (self.function(self, self.linear(x)),)


def asserts(model, hidden):
    assert not (hidden > 100).any(), "It has diverged."
    return hidden


def raises(model, hidden):
    if model.training and not hidden.norm() < 100:
        print("It has diverged.")
        raise FloatingPointError
    return hidden


def repairs(model, hidden):
    return (
        hidden.nan_to_num() * 0 if hidden.isinf().any() or not hidden.isfinite().all() else hidden
    )


def drops_a_layer(model, hidden):
    return hidden if torch.rand([]) < 0.1 else hidden.tanh()


def warms_up(model, hidden):
    model.calls += 1
    return hidden if model.calls < 100 else hidden.tanh()


def remembers(model, hidden):
    hidden = hidden if model.last is None else hidden + model.last
    model.last = hidden.detach()
    return hidden


@pytest.mark.filterwarnings("ignore:The import of this")
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (asserts, "checks values"),
        (repairs, "looks for inf or NaN"),
        (raises, "checks values"),
        (drops_a_layer, "branches by chance"),
        (warms_up, "from call to call in calls,"),
        (remembers, "from call to call,"),
        (lambda model, hidden: hidden * random.random(), "Python's random numbers"),
        (lambda model, hidden: hidden * np.random.beta(1, 1), "NumPy's random numbers"),
    ],
)
def test_what_is_lost_is_in_the_report(function, words):
    model, x, generator = Model(function), torch.randn(3, 4), random.getstate()
    with pytest.warns(UserWarning, match=words):
        imported = flow.from_torch(model, example_args=(x,))
    assert (model.calls, model.last, random.getstate()) == (0, None, generator)
    report = flow.diagnose(Inference(imported), x[:2])
    assert str(report).startswith("healthy, with 1 warning") and words in report.warnings[0]


def caches(model, hidden):
    if model.calls != len(hidden):
        model.calls, model.last = len(hidden), torch.arange(len(hidden)).unsqueeze(1)
    model.shown = hidden.detach()
    return hidden * model.last


def normalizes(model, hidden):
    return hidden / hidden.abs().max().item()


def never_drops(model, hidden):
    return hidden if torch.rand([]) < 0.0 else hidden.tanh()


def decodes(model, hidden):
    mask = nn.Transformer.generate_square_subsequent_mask(len(hidden))
    return model.transformer(hidden.flip(0), hidden, tgt_mask=mask)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("function", [caches, normalizes, never_drops, decodes])
def test_what_loses_nothing_gets_no_warning(function):
    model = Model(function, transformer=nn.Transformer(4, 2, 1, 1, 8, dropout=0.0))
    imported = flow.from_torch(model, example_args=(torch.randn(3, 4),))
    assert_same_results(imported, model, torch.randn(3, 4))


def test_layers_that_update_their_own_buffers():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Conv1d(2, 3, 2)),
        nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
        nn.utils.spectral_norm(nn.Conv1d(3, 3, 2)),
    )
    imported = flow.from_torch(model, example_args=(torch.randn(2, 2, 6),))
    for is_training in (True, True, False):
        x = torch.randn(2, 2, 6)
        assert_close(imported.train(is_training)(x), model.train(is_training)(x))
        for name, buffer in model.named_buffers():
            assert_close(imported.state_dict()[name], buffer, name=name)


def follows_in_place(model, hidden):
    with torch.no_grad():
        model.teacher.weight.lerp_(model.linear.weight, 0.1)
    return model.teacher(hidden)


def follows_through_data(model, hidden):
    teacher = model.teacher
    teacher.weight.data = 0.9 * teacher.weight.data + 0.1 * model.linear.weight.data
    teacher.bias.data.mul_(0.5)
    return teacher(hidden)


@pytest.mark.parametrize("function", [follows_in_place, follows_through_data])
def test_a_teacher_moves_with_each_call_and_not_with_the_check(function):
    model = Model(function, teacher=nn.Linear(4, 4).requires_grad_(False))
    start = model.teacher.weight.clone()
    imported = flow.from_torch(model, example_args=(torch.randn(3, 4),))
    assert torch.equal(model.teacher.weight, start)
    assert_close(imported.teacher.weight, start)
    for _ in range(2):
        assert_same_results(imported, model, torch.randn(3, 4))


def installs_a_hook(model, hidden):
    if model.last is None:
        model.last = model.linear.register_forward_hook(lambda *_: model.seen.append(1))
    return model.linear(hidden)


def test_what_the_first_call_sets_up_is_undone_as_a_whole():
    model, x = Model(installs_a_hook, seen=[]), torch.randn(3, 4)
    flow.from_torch(model, example_args=(x,))
    model(x)
    assert model.seen == [1]


def counts_in_a_tensor(model, hidden):
    model.steps += 1
    return hidden


def test_a_counter_in_a_plain_tensor_is_named_and_left_alone():
    model = Model(counts_in_a_tensor, steps=torch.zeros(()))
    with pytest.warns(UserWarning, match="from call to call in steps,"):
        flow.from_torch(model, example_args=(torch.randn(3, 4),))
    assert model.steps == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_by_name():
    model = nn.Sequential(torch.jit.script(nn.ReLU()))
    with pytest.raises(TypeError, match="0 is TorchScript"):
        flow.from_torch(model, example_args=(torch.ones(2),))
