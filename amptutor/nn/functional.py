"""The layers as functions."""

from amptutor.frontend.functions.assembly import pad
from amptutor.frontend.functions.elementwise import sigmoid, tanh
from amptutor.frontend.functions.indexing import one_hot
from amptutor.frontend.functions.linear_algebra import linear
from amptutor.frontend.functions.reductions import log_softmax, softmax
from amptutor.layers.activations import elu, gelu, leaky_relu, relu, silu, softplus
from amptutor.layers.attention import embedding, scaled_dot_product_attention
from amptutor.layers.convolution import conv1d, conv2d
from amptutor.layers.linear import dropout
from amptutor.layers.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)
from amptutor.layers.normalization import batch_norm, group_norm, layer_norm, normalize, rms_norm
from amptutor.layers.pooling import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    max_pool2d,
    maxout,
)
from amptutor.layers.resampling import interpolate
from amptutor.layers.transposed_convolution import conv_transpose1d, conv_transpose2d

__all__ = [
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "maxout",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "tanh",
]
