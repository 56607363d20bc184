"""Examples to train on: two real data sets, and a holder for your own arrays."""

from amptutor.data.dataset import Dataset
from amptutor.data.fashion import fashion_mnist
from amptutor.data.handwritten import digits

__all__ = ["Dataset", "digits", "fashion_mnist"]
