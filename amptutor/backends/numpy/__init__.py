"""The reference back end: every kernel in plain NumPy.

Half values live in float32 arrays, rounded to the half grid, and go straight to BLAS. So
here AMP has a GPU's numerics and saves neither time nor memory.
"""

from amptutor.backends.numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
