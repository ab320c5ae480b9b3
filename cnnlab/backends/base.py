"""The ops that a backend provides. Layers, losses and optimizers are written against these alone.

They come in five interfaces, which `Backend` joins:

machine.py        Machine: the hardware and its memory;  BatchOps: gathering and augmenting
layer_ops.py      LayerOps: each layer's forward and backward pass
training_ops.py   LossOps: the losses;  UpdateOps: the optimizers

Conventions:

- Arrays are contiguous, and images are N×H×W×C. Above the backend, code may use an array's
  `shape`, `dtype` and `reshape`, and slice its first axis; everything else is an op.
- An op returns its result and leaves its inputs alone. The exceptions say so: the gradient of a
  parameter is written into its place in the flat buffer (`dw`, `db`, …), and state is updated.
- Activations and their gradients are in the backend's `precision`. Where that has 16 bits, they
  come only from `gather_inputs` and from other ops, and `download` gives them as float32.
- A sum always runs in the same order, so the same inputs give the same bits.
- NaN travels through every op, so that a diverged run shows in its loss.
"""

from cnnlab.backends.block import Block, Fused
from cnnlab.backends.layer_ops import LayerOps
from cnnlab.backends.machine import BatchOps, Machine
from cnnlab.backends.training_ops import LossOps, UpdateOps


class Backend(BatchOps, LayerOps, LossOps, UpdateOps, Machine):
    """See the module's docstring. The formulas stand with the layers, losses and optimizers."""

    def note(self) -> str:
        """Such as "numpy in fp32 (AVX2 kernels, 8 threads)"."""
        return f"{self.name} in {self.precision} ({self.describe()})"

    def unfused(self) -> "Backend":
        """The backend for `fuse: false`, which works on the same arrays."""
        return self

    def fuse(self, block: Block, training: bool = True) -> Fused | None:
        """A faster way to compute the block than op by op, if this backend has one.

        Without `training`, the caller promises to run it only for inference.
        """
        return None
