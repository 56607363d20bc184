"""The layers as functions."""

from amptutor.frontend.functions.elementwise import relu, sigmoid, tanh
from amptutor.frontend.functions.linear_algebra import linear
from amptutor.frontend.functions.reductions import log_softmax, softmax
from amptutor.layers.activations import elu, gelu, leaky_relu, silu, softplus
from amptutor.layers.linear import dropout
from amptutor.layers.losses import cross_entropy, mse_loss, nll_loss

__all__ = [
    "cross_entropy",
    "dropout",
    "elu",
    "gelu",
    "leaky_relu",
    "linear",
    "log_softmax",
    "mse_loss",
    "nll_loss",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
