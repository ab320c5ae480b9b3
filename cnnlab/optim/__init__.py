"""The optimizers. Each takes the options of its config entry."""

from cnnlab.optim.base import Group as Group
from cnnlab.optim.base import Optimizer as Optimizer
from cnnlab.optim.classic import SGD, Adam, AdamW, RMSprop
from cnnlab.optim.muon import Muon
from cnnlab.support import options

__all__ = ["SGD", "Adam", "AdamW", "Muon", "RMSprop"]

options.shorten_help(Optimizer, *Optimizer.kinds.values())
