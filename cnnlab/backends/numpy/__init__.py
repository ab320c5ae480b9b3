"""The CPU backend: NumPy alone, with a file for each family of ops."""

from cnnlab.backends.numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
