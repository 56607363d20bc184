"""The ops as functions, with PyTorch's names and arguments. Most are also `Tensor` methods."""
