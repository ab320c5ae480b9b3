"""Blocks of layers that the GPU computes as one."""
