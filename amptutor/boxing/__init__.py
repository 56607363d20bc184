"""OneFlow's name for what moves tensors between ranks."""

from amptutor.boxing import nccl

__all__ = ["nccl"]
