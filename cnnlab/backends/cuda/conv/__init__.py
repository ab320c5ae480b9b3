"""Convolution and dense layers, as matrix products on ordinary cores or on tensor cores."""
