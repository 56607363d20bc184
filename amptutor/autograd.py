"""Gradients as values, and functions with a backward of their own."""

from amptutor.frontend.backward import backward, grad
from amptutor.frontend.function import Function, FunctionCtx

__all__ = ["Function", "FunctionCtx", "backward", "grad"]
