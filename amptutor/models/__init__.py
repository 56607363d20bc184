"""Example models, written as a user would write them."""

from amptutor.models.convolutional import MaxoutNet, SmallCNN
from amptutor.models.mlp import MLP
from amptutor.models.resnet import ResNet18, ResNet50
from amptutor.models.transformer import CausalTransformer, SmallTransformer, TransformerBlock

__all__ = [
    "MLP",
    "CausalTransformer",
    "MaxoutNet",
    "ResNet18",
    "ResNet50",
    "SmallCNN",
    "SmallTransformer",
    "TransformerBlock",
]
