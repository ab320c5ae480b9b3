"""The plain reference: each op is its formula in NumPy, with a file for each family of ops."""

from cnnlab.backends.numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
