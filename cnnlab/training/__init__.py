"""The training loop, and all that listens to it: checkpoints, progress and signals."""
