"""`MultiheadAttention` against PyTorch's, with the same weights."""

import numpy as np
import pytest
import torch

import amptutor as flow
from tests.engine import FunctionGraph
from tests.layers.counterparts import copy_weights, relative_error

WIDTH, HEADS, BATCH, QUERIES, KEYS = 8, 2, 3, 4, 5
RNG = np.random.default_rng(0)
FUTURE = np.triu(np.ones((QUERIES, KEYS), bool), 1)
PADDING = np.arange(KEYS) >= np.array([[5], [3], [1]])
BIAS = RNG.standard_normal((BATCH * HEADS, QUERIES, KEYS), dtype=np.float32)
CASES = {
    "plain": ({}, {}),
    "batch first, each head": ({"batch_first": True}, {"average_attn_weights": False}),
    "other widths": ({"kdim": 3, "vdim": 6, "bias": False}, {"attn_mask": BIAS}),
    "boolean masks": ({}, {"attn_mask": FUTURE, "key_padding_mask": PADDING}),
    "floating masks": ({}, {"attn_mask": BIAS[0], "key_padding_mask": BIAS[:BATCH, 0]}),
    "mixed masks": ({"batch_first": True}, {"attn_mask": BIAS[0], "key_padding_mask": PADDING}),
    "causal": ({}, {"attn_mask": FUTURE, "is_causal": True}),
    "added keys": ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": PADDING}),
    "drops everything": ({"dropout": 1.0}, {}),
}


def pair(device, **settings):
    ours = flow.nn.MultiheadAttention(WIDTH, HEADS, device=device, **settings)
    theirs = torch.nn.MultiheadAttention(WIDTH, HEADS, **settings)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for parameter in ours.parameters():
        flow.nn.init.normal_(parameter, std=0.4)
    copy_weights(ours, theirs)
    return ours, theirs


def sequences(layer):
    shapes = [(QUERIES, BATCH, WIDTH), (KEYS, BATCH, layer.kdim), (KEYS, BATCH, layer.vdim)]
    arrays = [np.random.default_rng(n).standard_normal(s, np.float32) for n, s in enumerate(shapes)]
    return [array.swapaxes(0, 1).copy() if layer.batch_first else array for array in arrays]


def attend(library, layer, arrays, options, **placement):
    tensors = {id(array): library.tensor(array, **placement) for array in arrays}
    options = {
        name: library.tensor(value, **placement) if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }
    output, weights = layer(*(tensors[id(array)] for array in arrays), **options)
    (output.sin().sum() + (0 if weights is None else weights.square().sum())).backward()
    return output, weights


def assert_alike(ours, theirs, arrays, options, device):
    output, weights = attend(flow, ours, arrays, options, device=device)
    expected, expected_weights = attend(torch, theirs, arrays, options)
    assert relative_error(output, expected) < 1e-5
    assert weights is expected_weights is None or relative_error(weights, expected_weights) < 1e-5
    for name, parameter in ours.named_parameters():
        assert relative_error(parameter.grad, theirs.get_parameter(name).grad) < 1e-5, name


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_outputs_weights_and_gradients(case, need_weights, device):
    settings, options = CASES[case]
    ours, theirs = pair(device, **settings)
    assert_alike(ours, theirs, sequences(ours), options | {"need_weights": need_weights}, device)


def test_unbatched_self_attention_in_evaluation(device):
    ours, theirs = pair(device, dropout=0.5, add_bias_kv=True, batch_first=True)
    x = RNG.standard_normal((KEYS, WIDTH), dtype=np.float32)
    assert_alike(ours.eval(), theirs.eval(), [x, x, x], {"key_padding_mask": PADDING[1]}, device)


def test_is_causal_needs_no_mask():
    layer, _ = pair("cpu")
    inputs = [flow.tensor(array) for array in sequences(layer)]
    assert flow.allclose(layer(*inputs, is_causal=True)[0], layer(*inputs, attn_mask=FUTURE)[0])


@pytest.mark.parametrize("policy", ["default", "pytorch"])
@pytest.mark.parametrize("need_weights", [True, False])
def test_a_graph_runs_its_matmuls_in_half(need_weights, policy, device):
    ours, theirs = pair(device)
    arrays = sequences(ours)
    graph = FunctionGraph(
        lambda padding, *inputs: ours(*inputs, padding, need_weights)[0],
        amp=flow.float16,
        policy=policy,
        layer=ours,
    )
    expected, _ = theirs(*map(torch.tensor, (*arrays, PADDING)))
    assert 1e-5 < relative_error(graph(PADDING, *arrays), expected) < 3e-3


@pytest.mark.parametrize("settings", [{"add_bias_kv": True}, {"kdim": 32}])
def test_initialization(settings):
    torch.manual_seed(0)
    ours = flow.nn.MultiheadAttention(256, 4, **settings).state_dict()
    for name, expected in torch.nn.MultiheadAttention(256, 4, **settings).state_dict().items():
        tolerance = 5 / expected.numel() ** 0.5
        assert ours[name].std().item() == pytest.approx(expected.std().item(), rel=tolerance), name


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"key_padding_mask": PADDING.T}, ValueError, r"must have shape \(3, 5\).*batch_first"),
        ({"key_padding_mask": PADDING.astype(int)}, TypeError, "pass mask == 0"),
        ({"attn_mask": BIAS[:BATCH]}, ValueError, r"\(4, 5\) or \(6, 4, 5\)"),
        ({"query": np.ones((BATCH, QUERIES, WIDTH))}, ValueError, "With batch_first=False"),
    ],
)
def test_bad_calls(options, kind, text):
    layer, _ = pair("cpu")
    inputs = dict(zip(("query", "key", "value"), map(flow.tensor, sequences(layer)), strict=True))
    with pytest.raises(kind, match=text):
        layer(**inputs | options)
