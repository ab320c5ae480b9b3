"""Checks that a user can run: backpropagation against finite differences, and the backends."""
