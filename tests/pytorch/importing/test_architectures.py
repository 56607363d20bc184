"""Small random configurations of real architectures: outputs, gradients, state and plans."""

import numpy as np
import pytest
import torch

import amptutor as flow
from tests.pytorch.importing import models
from tests.pytorch.importing.comparing import Inference, assert_close, assert_same_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Under torch.autocast")
ATTENTION = "scaled_dot_product_attention"

# For each: ops that must have stayed whole, with a module of theirs and the dtype under autocast.
BIG_OPS = {
    models.encoder_layer: [
        ("self_attn", ATTENTION, "float16"),
        ("linear1", "linear", "float16"),
        ("norm2", "layer_norm", "float32"),
    ],
    models.resnet: [
        ("resnet.embedder.embedder.convolution", "conv2d", "float16"),
        ("resnet.embedder.embedder.normalization", "batch_norm", "float16"),
        ("", "cross_entropy", "float32"),
    ],
    models.gpt2: [
        ("transformer.h.0.attn.c_attn", "linear", "float16"),
        ("transformer.h.0.attn", ATTENTION, "float16"),
        ("transformer.h.0.mlp.act", "pow", "float32"),
    ],
    models.distilbert: [
        ("distilbert.transformer.layer.0.attention", ATTENTION, "float16"),
        ("distilbert.transformer.layer.0.ffn.activation", "gelu", "float16"),
    ],
    models.t5: [
        ("decoder.block.0.layer.2.DenseReluDense.wo", "linear", "float16"),
        ("encoder.final_layer_norm", "rsqrt", "float32"),
    ],
}


def output_and_loss(result):
    if isinstance(result, dict):
        return result.logits, result.loss
    return result, (result[..., ::2] ** 3).mean()


@pytest.mark.parametrize("make", BIG_OPS, ids=lambda make: make.__name__)
def test_an_import_matches_pytorch(make, device):
    model, inputs = make()
    imported = flow.from_torch(model, example_kwargs=inputs).to(device)
    assert list(imported.state_dict()) == list(model.state_dict())
    assert [n for n, _ in imported.named_buffers()] == [n for n, _ in model.named_buffers()]

    _, inputs = make()  # Not the example.
    ours, theirs = output_and_loss(imported(**inputs)), output_and_loss(model(**inputs))
    for mine, expected in zip(ours, theirs, strict=True):
        assert_close(mine, expected)
    ours[1].backward()
    theirs[1].backward()
    assert_same_gradients(imported, model)
    state = imported.state_dict()
    for name, expected in model.state_dict().items():
        assert_close(state[name], expected, name=name)

    plan = Inference(imported).explain(**inputs)
    found = {(op.module, op.op, str(op.dtype)) for op in plan.ops}
    for module, op, dtype in BIG_OPS[make]:
        assert (f"model.{module}".rstrip("."), op, dtype) in found
    assert {op.module.removeprefix("model").lstrip(".") for op in plan.ops} <= {
        path for path, _ in model.named_modules()
    }
    linears = [op.source.code for op in plan.ops if op.op == "linear"]
    assert not any("F.linear(input" in code for code in linears)
    folder = "torch/nn/modules" if make is models.encoder_layer else "transformers"
    assert all(folder in op.source.file.replace("\\", "/") for op in plan.ops)


class Trainer(flow.nn.Graph):
    def __init__(self, model, lr):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=lr))

    def build(self, **inputs):
        loss = self.model(**inputs).loss
        loss.backward()
        return loss


@pytest.mark.parametrize("make", [models.resnet, models.gpt2], ids=lambda make: make.__name__)
def test_a_graph_trains_it_as_pytorch_does(make, device):
    model, inputs = make()
    graph = Trainer(flow.from_torch(model, example_kwargs=inputs).to(device), lr=0.01)
    sgd = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        sgd.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        sgd.step()
        assert_close(graph(**inputs), loss)
    state = graph.model.state_dict()
    for name, expected in model.state_dict().items():
        assert_close(state[name], expected, tolerance=1e-3, name=name)


def test_it_trains_under_amp_with_dropout(device):
    model, inputs = models.distilbert()
    graph = Trainer(flow.from_torch(model.train(), example_kwargs=inputs).to(device), lr=0.5)
    graph.config.enable_amp(True, dtype=flow.float16, policy="pytorch")
    graph.set_grad_scaler(flow.amp.GradScaler(init_scale=1024))
    losses = [graph(**inputs).item() for _ in range(20)]
    assert "dropout" in {op.op for op in graph.explain().ops}
    assert np.mean(losses[-3:]) < losses[0] - 0.5


def test_a_cache_in_the_output_is_refused_with_the_cure():
    model, inputs = models.gpt2()
    with pytest.raises(flow.GraphError, match="use_cache=False"):
        flow.from_torch(model, example_args=(inputs["input_ids"],))
