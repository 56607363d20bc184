"""The kinds of models that people train: each one's loss, gradients and verdict."""

import pytest
import transformers

import amptutor as flow
from tests.pytorch.diagnosing import zoo
from tests.pytorch.importing.comparing import assert_close, assert_same_gradients

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Under torch.autocast")]
SCALES = {"convnext": 2**15}  # Its blocks are scaled by 1e-6, and so are their gradients.
REFUSED = {"deberta_v3": "depends on a tensor's values", "wgan_gp": "differentiates in its forward"}


def mamba():
    config = transformers.MambaConfig(
        vocab_size=96, hidden_size=16, num_hidden_layers=1, state_size=4
    )
    return zoo.causal(config)


def bloom():  # Its activation is an autograd.Function.
    return zoo.causal(transformers.BloomConfig(vocab_size=96, hidden_size=16, n_layer=1, n_head=2))


def swin():
    config = transformers.SwinConfig(
        image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4, num_labels=3
    )
    return zoo.classifier(config)


MODELS = zoo.ZOO | {make.__name__: make for make in (mamba, bloom, swin)}


def without_dropout(model):
    """The two libraries draw different numbers."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(module, name, 0.0)
    return model


@pytest.mark.parametrize("name", [name for name in MODELS if name not in REFUSED])
def test_it_matches_pytorch_and_is_healthy(name, device):
    model, example = MODELS[name]()
    imported = flow.from_torch(model.train(), example_args=example).to(device)
    graph = flow.nn.TrainGraph(
        imported,
        loss_fn=None,
        optimizer=flow.optim.SGD([p for p in imported.parameters() if p.requires_grad]),
        scaler=None
        if "bfloat16" in name
        else flow.amp.GradScaler(init_scale=SCALES.get(name, 256)),
        amp=flow.bfloat16 if "bfloat16" in name else flow.float16,
        policy="pytorch",
    )
    report = flow.diagnose(graph, *example)
    assert report.verdict == "healthy", report
    assert not any("may differ from PyTorch" in warning for warning in report.warnings)

    _, inputs = MODELS[name]()  # Not the example.
    theirs, ours = without_dropout(model), without_dropout(imported)
    expected, loss = theirs(*inputs), ours(*inputs)
    expected.backward()
    loss.backward()
    tolerance = 5e-2 if "bfloat16" in name else 1e-3
    assert_close(loss, expected, tolerance / 10)
    assert_same_gradients(imported, model, tolerance)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_says_why_and_what_to_use(name):
    model, example = MODELS[name]()
    with pytest.raises(flow.GraphError, match=f"{REFUSED[name]}.*flow.pytorch.diagnose"):
        flow.from_torch(model, example_args=example)
