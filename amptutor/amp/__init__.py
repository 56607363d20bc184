"""Automatic mixed precision: policies, markers, regions, loss scalers and recipes."""

from amptutor.amp.autocasting import autocast, custom_bwd, custom_fwd
from amptutor.amp.control import auto_cast, black_identity, white_identity
from amptutor.amp.policy import Policy
from amptutor.amp.recipes.eager import use_recipe
from amptutor.amp.recipes.operands import quantize
from amptutor.amp.recipes.recipe import Recipe
from amptutor.amp.scaler import GradScaler, StaticGradScaler
from amptutor.formats.quantizer import Quantizer

__all__ = [
    "GradScaler",
    "Policy",
    "Quantizer",
    "Recipe",
    "StaticGradScaler",
    "auto_cast",
    "autocast",
    "black_identity",
    "custom_bwd",
    "custom_fwd",
    "quantize",
    "use_recipe",
    "white_identity",
]
