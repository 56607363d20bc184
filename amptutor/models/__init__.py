"""Example models, written as a user would write them."""

from amptutor.models.mlp import MLP

__all__ = ["MLP"]
