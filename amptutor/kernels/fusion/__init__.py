"""Passes that make fewer and longer kernels. `compiler/fusing.py` runs them in order."""
