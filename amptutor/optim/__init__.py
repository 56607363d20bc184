"""Optimizers and learning-rate schedules, written once as tensor code for eager and graph mode."""

from amptutor.optim import lr_scheduler
from amptutor.optim.adam import Adam, AdamW
from amptutor.optim.optimizer import Optimizer
from amptutor.optim.rmsprop import RMSprop
from amptutor.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
