"""The words in which layers and backends speak to each other."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Array = Any
"""An array in the backend's memory."""

Shape = tuple[int, ...]
Function = Literal[
    "relu",
    "leaky_relu",
    "relu6",
    "gelu",
    "exact_gelu",
    "silu",
    "hardswish",
    "sigmoid",
    "hardsigmoid",
    "tanh",
]
KEEPS_OUTPUT = {
    **dict.fromkeys(("relu", "sigmoid", "tanh"), True),
    **dict.fromkeys(("leaky_relu", "gelu", "exact_gelu", "silu"), False),
    # In 16 bits, a y just short of the bend would be rounded onto it.
    **dict.fromkeys(("relu6", "hardswish", "hardsigmoid"), False),
}
"""Where φ′ can be had from y = φ(x), backward gets y and not x: the next layer keeps it anyway."""

LossKind = Literal["cross_entropy", "binary_cross_entropy", "quadratic", "mse", "mae"]
Final = Literal["softmax", "sigmoid"]  # what turns a network's scores into probabilities

IGNORED = 255
"""In a mask, a pixel without a label. So a mask has at most 255 classes, and fits in bytes."""


class Tick(NamedTuple):
    """All that changes from one batch to the next."""

    step: int = 1  # the update that this batch belongs to, counted from 1 over the whole run
    epoch: int = 0  # counted from 0
    position: int = 0  # where the batch starts in the epoch's order of samples
    lr: float = 0.0


Clock = Any
"""A Tick in the backend's memory, where its ops can read it."""

Work = Callable[[], Sequence[Array] | None]
"""It asks for ops, and may return some of the activations that they give."""

Replay = Callable[[Hashable, Work], Any]
"""replay(key, work) has the effect of work() on the backend's arrays, and gives its results."""


class LossOptions(NamedTuple):
    """Which formula a loss has. They stand with the op `loss`."""

    kind: LossKind
    smoothing: float = 0.0
    class_weights: Array | None = None  # c, with a weight for each output
    units: Array | None = None  # (2, K): the mean and the std that standardise each target
    gamma: float = 0.0  # the exponent that makes either cross-entropy a focal loss


TOTALS = 4
"""How many running totals a loss keeps."""


class Tally(NamedTuple):
    """Where a loss keeps its score from batch to batch, and what it reads of the run's state."""

    totals: Array  # float64, which each batch adds to
    clock: Clock  # for the step at which a loss is not finite
    loss_scale: Array | None = None  # from `new_loss_scale`


class Segment(NamedTuple):
    """A stretch of the flat parameter buffer that shares a learning rate and a weight decay."""

    start: int
    stop: int
    lr_factor: float
    weight_decay: float


class Matrix(NamedTuple):
    """A convolution's filters in the flat parameter buffer, with a row for each."""

    start: int
    rows: int
    columns: int
    lr_factor: float
    weight_decay: float


class MuonOptions(NamedTuple):
    """See optim.Muon."""

    momentum: float
    nesterov: bool
    steps: int
    renormalize: bool


NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
"""a, b and c in X ← a X + (b A + c A²) X, where A = X Xᵀ."""


class Tuning(NamedTuple):
    """What a backend may do to find the fastest plan for each of a run's convolutions."""

    mode: bool | Literal["auto"]  # the config's `tune`
    multiply_adds: float  # of all that this process is about to train
    known: Mapping[str, str]  # plans that must be kept, from a checkpoint or from rank 0
    follows: bool = False  # if so it takes only those, and times nothing
    progress: Callable[[int, int], None] = lambda done, total: None
