"""Tensors, and the one dispatch point through which they compute, eagerly or into a trace."""

from amptutor.frontend.tensor import Tensor

__all__ = ["Tensor"]
