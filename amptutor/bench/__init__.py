"""`amptutor bench`: our training step beside PyTorch's, on the same weights and the same batch."""
