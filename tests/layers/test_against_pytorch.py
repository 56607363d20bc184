"""Each layer against PyTorch's: state dict, default initialization, outputs and gradients."""

import numpy as np
import pytest
import torch

import amptutor as flow
from tests.layers.counterparts import assert_same_pass, copy_weights, relative_error

RNG = np.random.default_rng(0)
MATRIX, OTHER = RNG.standard_normal((2, 6, 40), dtype=np.float32)
SEQUENCES = RNG.standard_normal((3, 40, 5), dtype=np.float32)
IMAGES = RNG.standard_normal((2, 8, 7, 6), dtype=np.float32)
PROBABILITIES, TARGETS = RNG.uniform(0.05, 0.95, (2, 6, 40)).astype(np.float32)
WEIGHTS = RNG.uniform(0.5, 2, 40).astype(np.float32)
LABELS = np.array([0, 3, 39, 3, 7, 1])
FILTERS = {"in_channels": 8, "out_channels": 64}
SIGNAL_FILTERS = {"in_channels": 40, "out_channels": 64}

LAYERS = [
    ("Linear", {"in_features": 40, "out_features": 100}, MATRIX),
    ("Linear", {"in_features": 40, "out_features": 100, "bias": False}, MATRIX),
    ("Conv2d", FILTERS | {"kernel_size": 3}, IMAGES),
    ("Conv2d", FILTERS | {"kernel_size": (3, 2), "stride": 2, "padding": (2, 1)}, IMAGES),
    ("Conv2d", FILTERS | {"kernel_size": 3, "dilation": 2, "groups": 4, "bias": False}, IMAGES),
    (
        "Conv2d",
        FILTERS | {"kernel_size": (2, 3), "padding": "same", "padding_mode": "reflect"},
        IMAGES,
    ),
    ("Conv2d", FILTERS | {"kernel_size": 3, "padding": (1, 2), "padding_mode": "circular"}, IMAGES),
    (
        "Conv1d",
        SIGNAL_FILTERS | {"kernel_size": 3, "stride": 2, "padding": 1, "groups": 4},
        SEQUENCES,
    ),
    (
        "Conv1d",
        SIGNAL_FILTERS | {"kernel_size": 2, "padding": "same", "padding_mode": "circular"},
        SEQUENCES,
    ),
    (
        "ConvTranspose1d",
        SIGNAL_FILTERS | {"kernel_size": 3, "stride": 2, "output_padding": 1},
        SEQUENCES,
    ),
    (
        "ConvTranspose2d",
        FILTERS | {"kernel_size": (4, 3), "stride": 2, "padding": 1, "groups": 2},
        IMAGES,
    ),
    ("Upsample", {"scale_factor": 2}, IMAGES),
    ("Upsample", {"size": [9, 4], "mode": "bilinear", "align_corners": True}, IMAGES),
    ("Embedding", {"num_embeddings": 40, "embedding_dim": 30}, LABELS),
    ("Embedding", {"num_embeddings": 40, "embedding_dim": 30, "padding_idx": -1}, LABELS),
    ("BatchNorm1d", {"num_features": 40}, MATRIX),
    ("BatchNorm1d", {"num_features": 40, "momentum": None, "eps": 0.1}, SEQUENCES),
    ("BatchNorm2d", {"num_features": 8, "momentum": 0.3}, IMAGES),
    ("BatchNorm2d", {"num_features": 8, "affine": False}, IMAGES),
    ("BatchNorm2d", {"num_features": 8, "track_running_stats": False, "bias": False}, IMAGES),
    ("LayerNorm", {"normalized_shape": 40}, MATRIX),
    ("LayerNorm", {"normalized_shape": (7, 6), "bias": False, "eps": 0.1}, IMAGES),
    ("LayerNorm", {"normalized_shape": [40], "elementwise_affine": False}, MATRIX),
    ("RMSNorm", {"normalized_shape": 40}, MATRIX),
    ("RMSNorm", {"normalized_shape": 40, "eps": 0.1, "elementwise_affine": False}, MATRIX),
    ("GroupNorm", {"num_groups": 2, "num_channels": 8}, IMAGES),
    ("GroupNorm", {"num_groups": 8, "num_channels": 40, "affine": False, "eps": 0.1}, SEQUENCES),
    ("MaxPool2d", {"kernel_size": 2}, IMAGES),
    (
        "MaxPool2d",
        {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 2, "ceil_mode": True},
        IMAGES,
    ),
    ("AvgPool2d", {"kernel_size": [3, 2], "padding": 1, "count_include_pad": False}, IMAGES),
    ("AvgPool2d", {"kernel_size": 2, "ceil_mode": True, "divisor_override": 3}, IMAGES),
    ("AdaptiveMaxPool2d", {"output_size": (3, None)}, IMAGES),
    ("AdaptiveAvgPool2d", {"output_size": (1, 1)}, IMAGES),
    ("Flatten", {}, IMAGES),
    ("Identity", {}, IMAGES),
    ("Dropout", {"p": 1.0, "inplace": True}, MATRIX),
    ("ReLU", {"inplace": True}, MATRIX),
    ("LeakyReLU", {"negative_slope": 0.2, "inplace": True}, MATRIX),
    ("ELU", {"alpha": 0.5, "inplace": True}, MATRIX),
    ("SiLU", {"inplace": True}, MATRIX),
    ("GELU", {"approximate": "tanh"}, MATRIX),
    ("Softplus", {"beta": 2.0}, MATRIX),
    ("Tanh", {}, MATRIX),
    ("Sigmoid", {}, MATRIX),
    ("Softmax", {"dim": 0}, MATRIX),
    ("LogSoftmax", {"dim": 1}, MATRIX),
    ("CrossEntropyLoss", {"weight": WEIGHTS, "label_smoothing": 0.1}, MATRIX, LABELS),
    ("NLLLoss", {"ignore_index": 3, "reduction": "sum"}, MATRIX, LABELS),
    ("MSELoss", {"reduction": "none"}, MATRIX, OTHER),
    ("L1Loss", {"reduction": "sum"}, MATRIX, OTHER),
    ("SmoothL1Loss", {"beta": 0.5}, MATRIX, OTHER),
    ("KLDivLoss", {"reduction": "batchmean"}, MATRIX, TARGETS),
    ("BCELoss", {"weight": WEIGHTS}, PROBABILITIES, TARGETS),
    ("BCEWithLogitsLoss", {"weight": WEIGHTS, "pos_weight": 1 / WEIGHTS}, MATRIX, TARGETS),
]
each_layer = pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [pytest.param(name, settings, inputs, id=name) for name, settings, *inputs in LAYERS],
)


def make(library, name, settings):
    given = {k: library.tensor(v) if isinstance(v, np.ndarray) else v for k, v in settings.items()}
    return getattr(library.nn, name)(**given)


@each_layer
def test_state_dict_and_initialization(name, settings, inputs):
    torch.manual_seed(0)
    ours, theirs = make(flow, name, settings), make(torch, name, settings)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
    again = make(torch, name, settings).state_dict()
    for key, tensor in theirs.state_dict().items():
        actual, expected = ours.state_dict()[key].numpy(), tensor.numpy()
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if torch.equal(tensor, again[key]):
            np.testing.assert_array_equal(actual, expected)
            continue
        np.testing.assert_array_equal(actual == 0, expected == 0)
        levels = [0.05, 0.25, 0.5, 0.75, 0.95]
        noise = 7 * expected.std() / np.sqrt(expected.size)
        assert np.quantile(actual, levels) == pytest.approx(
            np.quantile(expected, levels), abs=noise
        )


@each_layer
def test_training_and_then_evaluation(name, settings, inputs, device):
    ours, theirs = make(flow, name, settings).to(device), make(torch, name, settings)
    for parameter in ours.parameters():
        flow.nn.init.normal_(parameter)
    copy_weights(ours, theirs)
    for training, order in ((True, 1), (True, -1), (False, 1)):
        ours.train(mode=training)
        theirs.train(mode=training)
        first = inputs[0] * order if "Norm" in name else inputs[0]
        assert_same_pass(ours, theirs, [first, *inputs[1:]], device, tolerance=1e-5)


def test_every_layer_is_compared():
    containers = {"Module", "ModuleDict", "ModuleList", "ParameterList", "Sequential"}
    exported = {name: getattr(flow.nn, name) for name in flow.nn.__all__}
    layers = {
        n for n, v in exported.items() if isinstance(v, type) and issubclass(v, flow.nn.Module)
    }
    # PyTorch has no Maxout, and the attention has a file of its own.
    assert layers - {name for name, *_ in LAYERS} - containers == {"Maxout", "MultiheadAttention"}


def test_a_transposed_convolution_reaches_the_output_size_that_a_call_asks_for():
    settings = FILTERS | {"kernel_size": 3, "stride": 2, "padding": 1}
    ours, theirs = (make(library, "ConvTranspose2d", settings) for library in (flow, torch))
    copy_weights(ours, theirs)
    for size in ([14, 11], (2, 64, 13, 12)):
        expected = theirs(torch.tensor(IMAGES), output_size=size)
        assert relative_error(ours(IMAGES, output_size=size), expected) < 1e-5
    with pytest.raises(ValueError, match=r"from \(13, 11\) to \(14, 12\), but got \(15, 12\)"):
        ours(IMAGES, output_size=(15, 12))


def test_inplace_leaves_the_input_alone():
    x = flow.tensor([-1.0, 2.0])
    assert flow.nn.functional.relu(x, inplace=True).tolist() == [0, 2]
    assert x.tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("name", "settings", "text"),
    [
        ("Conv2d", FILTERS | {"kernel_size": 0}, "kernel_size must be at least 1"),
        ("Conv2d", FILTERS | {"kernel_size": 3, "groups": 3}, "must divide in_channels"),
        ("Conv2d", FILTERS | {"kernel_size": 3, "padding": "full"}, "padding must be one of"),
        ("Conv2d", FILTERS | {"kernel_size": 3, "padding_mode": "ones"}, "padding_mode must be"),
        ("MaxPool2d", {"kernel_size": 2, "stride": 0}, "stride must be at least 1"),
        ("AdaptiveAvgPool2d", {"output_size": (1, 1, 1)}, "output_size must be an integer or"),
        ("Maxout", {"groups": 1}, "groups must be at least 2"),
        ("BatchNorm2d", {"num_features": 4, "momentum": 2}, "momentum must be"),
        ("GroupNorm", {"num_groups": 3, "num_channels": 8}, "must divide num_channels"),
        ("LayerNorm", {"normalized_shape": 4, "eps": -1}, "eps must be"),
        ("Embedding", {"num_embeddings": 4, "embedding_dim": 2, "padding_idx": 4}, "from -4 to 3"),
        ("L1Loss", {"reduction": "max"}, "reduction must be one of"),
    ],
)
def test_bad_settings_fail_when_the_layer_is_made(name, settings, text):
    with pytest.raises(ValueError, match=text):
        make(flow, name, settings)
