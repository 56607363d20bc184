"""Automatic mixed precision: policies, markers, regions and loss scalers."""

from amptutor.amp.autocasting import autocast, custom_bwd, custom_fwd
from amptutor.amp.control import auto_cast, black_identity, white_identity
from amptutor.amp.policy import Policy
from amptutor.amp.scaler import GradScaler, StaticGradScaler

__all__ = [
    "GradScaler",
    "Policy",
    "StaticGradScaler",
    "auto_cast",
    "autocast",
    "black_identity",
    "custom_bwd",
    "custom_fwd",
    "white_identity",
]
