"""Tensors, and the one dispatch point through which they compute, eagerly or into a trace."""

# Tensor's methods call `dispatch`, which makes tensors. Starting here resolves that circle.
from amptutor.frontend.tensor import Tensor

__all__ = ["Tensor"]
