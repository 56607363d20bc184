"""Modules, layers and graphs."""

from amptutor.frontend.state import Parameter
from amptutor.layers.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from amptutor.layers.attention import Embedding
from amptutor.layers.containers import ModuleDict, ModuleList, ParameterList, Sequential
from amptutor.layers.convolution import Conv1d, Conv2d
from amptutor.layers.linear import Dropout, Flatten, Identity, Linear
from amptutor.layers.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from amptutor.layers.module import Module
from amptutor.layers.multihead_attention import MultiheadAttention
from amptutor.layers.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from amptutor.layers.pooling import (
    AdaptiveAvgPool2d,
    AdaptiveMaxPool2d,
    AvgPool2d,
    Maxout,
    MaxPool2d,
)
from amptutor.layers.resampling import Upsample
from amptutor.layers.transposed_convolution import ConvTranspose1d, ConvTranspose2d
from amptutor.nn import functional, init, utils
from amptutor.nn.graph import Graph
from amptutor.nn.train_graph import TrainGraph

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool2d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Graph",
    "GroupNorm",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Maxout",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "Parameter",
    "ParameterList",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "TrainGraph",
    "Upsample",
    "functional",
    "init",
    "utils",
]
