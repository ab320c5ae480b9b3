"""The optimizers. Each takes the options of its config entry."""

from cnnlab.optim.base import Group as Group
from cnnlab.optim.base import Optimizer as Optimizer
from cnnlab.optim.optimizers import SGD, Adam, AdamW, Muon, RMSprop
from cnnlab.support import options

__all__ = ["SGD", "Adam", "AdamW", "Muon", "RMSprop"]

options.shorten_help(Optimizer, *Optimizer.kinds.values())
