"""With the same weights, each model gives the outputs and gradients of its PyTorch version."""

import numpy as np
import pytest
import torch

import amptutor as flow
from tests.layers.counterparts import assert_same_pass, assert_same_state, copy_weights
from tests.models import pytorch_models

SMALL = [
    ("MLP", {}, (5, 64)),
    ("SmallCNN", {}, (5, 1, 8, 8)),
    ("SmallCNN", {"in_channels": 3, "num_classes": 4}, (2, 3, 28, 28)),
    ("MaxoutNet", {}, (5, 1, 8, 8)),
    ("MaxoutNet", {"in_channels": 3, "num_classes": 4, "groups": 3}, (2, 3, 14, 14)),
    ("SmallTransformer", {}, (5, 1, 8, 8)),
    (
        "SmallTransformer",
        {"in_channels": 3, "image_size": 12, "patch_size": 4, "heads": 2},
        (2, 3, 12, 12),
    ),
    ("CausalTransformer", {"vocabulary_size": 11}, (3, 7)),
]


def twins(name, settings, device):
    sizes = {"sizes": [64, 32, 32, 10]} if name == "MLP" else {}
    ours = getattr(flow.models, name)(**sizes, **settings).to(device)
    theirs = getattr(pytorch_models, name)(**settings)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    # At full strength, a deep stack of batch norms amplifies rounding errors a hundredfold.
    for path, module in ours.named_modules():
        if path.startswith("layer") and path.endswith("bn3" if name == "ResNet50" else "bn2"):
            flow.nn.init.constant_(module.weight, val=0.1)
    copy_weights(ours, theirs)
    return ours, theirs


def batch(shape, *, tokens=False):
    rng = np.random.default_rng(0)
    return rng.integers(11, size=shape) if tokens else rng.standard_normal(shape, dtype=np.float32)


@pytest.mark.parametrize(("name", "settings", "shape"), SMALL)
def test_small_models_eagerly(name, settings, shape, device):
    ours, theirs = twins(name, settings, device)
    x = batch(shape, tokens=name == "CausalTransformer")
    assert_same_pass(ours, theirs, [x], device, tolerance=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        *SMALL,
        pytest.param("ResNet18", {"num_classes": 10}, (4, 3, 64, 64), marks=pytest.mark.slow),
    ],
)
def test_a_step_of_a_graph(name, settings, shape, device):
    ours, theirs = twins(name, settings, device)
    x = batch(shape, tokens=name == "CausalTransformer")
    output = theirs(torch.tensor(x))
    target = batch(output.shape)
    loss = torch.nn.functional.mse_loss(output, torch.tensor(target))
    loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=1.0).step()
    sgd = flow.optim.SGD(ours.parameters(), lr=1.0)
    graph = flow.nn.TrainGraph(ours, loss_fn=flow.nn.functional.mse_loss, optimizer=sgd)
    assert graph(x, target).item() == pytest.approx(loss.item(), rel=1e-5)
    assert_same_state(ours, theirs, tolerance=1e-2 if name == "ResNet18" else 1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "parameters"),
    [("ResNet18", {"in_channels": 1, "num_classes": 10}, 11_175_370), ("ResNet50", {}, 25_557_032)],
)
def test_resnets_eagerly(name, settings, parameters, device):
    ours, theirs = twins(name, settings, device)
    assert sum(parameter.numel() for parameter in ours.parameters()) == parameters
    assert {"layer2.0.downsample.1.running_var", "layer4.1.conv2.weight"} <= set(ours.state_dict())
    # Even so damped, ResNet-50's gradients differ by about a part in a thousand.
    x = batch((2, settings.get("in_channels", 3), 64, 64))
    assert_same_pass(ours, theirs, [x], device, tolerance=1e-2)


def test_resnet18_has_torchvisions_size():
    assert sum(parameter.numel() for parameter in flow.models.ResNet18().parameters()) == 11_689_512


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: flow.models.SmallCNN()(flow.ones(5, 64)), "images=True"),
        (lambda: flow.models.SmallTransformer()(flow.ones(5, 1, 28, 28)), "image_size"),
        (lambda: flow.models.SmallTransformer(patch_size=3), "must divide image_size"),
        (lambda: flow.models.SmallTransformer(heads=5), "must divide width"),
        (
            lambda: flow.models.CausalTransformer(vocabulary_size=5, max_length=2)(
                flow.tensor([[1, 2, 3]])
            ),
            "max_length",
        ),
    ],
)
def test_mistakes_name_their_cure(make, text):
    with pytest.raises(ValueError, match=text):
        make()
