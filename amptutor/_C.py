"""The markers under the names that OneFlow's examples use."""

from amptutor.amp import black_identity as amp_black_identity
from amptutor.amp import white_identity as amp_white_identity

__all__ = ["amp_black_identity", "amp_white_identity"]
