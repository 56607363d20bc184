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
from amptutor.layers.containers import ModuleDict, ModuleList, ParameterList, Sequential
from amptutor.layers.linear import Dropout, Flatten, Identity, Linear
from amptutor.layers.losses import CrossEntropyLoss, MSELoss, NLLLoss
from amptutor.layers.module import Module
from amptutor.nn import functional, init

__all__ = [
    "ELU",
    "GELU",
    "CrossEntropyLoss",
    "Dropout",
    "Flatten",
    "Identity",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NLLLoss",
    "Parameter",
    "ParameterList",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "functional",
    "init",
]
