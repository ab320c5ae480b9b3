"""The training loop and its step, the callbacks that follow it, and its checkpoints."""
