"""A model's numbers, as named views of a few flat buffers.

With every trainable weight in one buffer and every gradient in another, an optimizer's step is
one pass over two arrays, however many layers there are.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Annotated, Any, Literal, NoReturn

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Shape
from cnnlab.support.errors import InputError
from cnnlab.support.log import warn
from cnnlab.support.options import rule, show
from cnnlab.support.randomness import stream_key

Init = Literal["he", "glorot", "uniform", "normal", "identity", "zero"]

_RULES = "auto, he, glorot, uniform, identity, zero"
Rule = Literal["auto", "he", "glorot", "uniform", "identity", "zero"]
Deviation = Annotated[float, rule("a number from 0 to 1000", ge=0, le=1000)]
WeightInit = Annotated[Rule | Deviation, rule(f"one of {_RULES}, or a deviation from 0 to 1000")]
ConvInit = Annotated[
    Literal[Rule, "whitening"] | Deviation,
    rule(f"one of {_RULES}, whitening, or a deviation from 0 to 1000"),
]


def draw(rule: Init, shape: Shape, key: int, groups: int = 1) -> np.ndarray:
    """The weights that a layer starts with.

    A weight tensor is (outputs, inputs), or for a convolution (filters, height, width, channels).
    Its fan-in is the number of values that each output adds up.

    he        normal with variance 2 / fan-in, as a ReLU drops half of the signal
    glorot    normal with variance 2 / (fan-in + fan-out)
    uniform   within ±1 / √fan-in, as in PyTorch
    normal    with variance 1
    identity  as uniform, except that output c of each group copies input c of that group
    zero      only for a last layer: before others, all its units would learn the same
    """
    if rule == "zero":
        return np.zeros(shape, np.float32)
    generator = np.random.default_rng(key)
    if rule == "normal":
        return generator.standard_normal(shape, np.float32)
    size = math.prod(shape)
    fan_in = size // shape[0]
    fan_out = size // shape[-1]
    if rule in ("he", "glorot"):
        values = generator.standard_normal(shape, np.float32)
        values *= math.sqrt(2 / fan_in if rule == "he" else 2 / (fan_in + fan_out))
        return values
    values = (2 * generator.random(shape, np.float32) - 1) / math.sqrt(fan_in)
    if rule == "identity":
        for group in np.split(values, groups):
            _copy_inputs(group)
    return values


def _copy_inputs(weights: np.ndarray) -> None:
    """Each filter that has a channel of its own number becomes a single 1, at its centre."""
    both = np.arange(min(weights.shape[0], weights.shape[-1]))
    centre = [(side - 1) // 2 for side in weights.shape[1:-1]]
    weights[both] = 0
    weights[(both, *centre, both)] = 1


ALIGNMENT = 64  # values; each view starts on a boundary that suits any vector load
_MISFIT = "the tensors do not fit the model"


@dataclass(eq=False)
class Parameter:
    """A layer declares it with a shape; `Parameters` gives it memory later."""

    name: str
    shape: Shape
    init: Init | float  # a random rule, or a constant
    trainable: bool
    statistic: bool = False  # measured from the data, not learned, as a running mean is
    for_ops: bool = True  # if not, a user's own layer reads it through `ctx.xp`
    gain: float = 1.0  # what the drawn values are multiplied by
    groups: int = 1  # of a convolution's filters
    value: Array = None
    grad: Array = None  # a built-in layer gets none unless it is trainable
    # For a user's own layer: the arrays that `value` and `grad` stand for, whatever it assigns.
    _memory: dict[str, Array] = field(default_factory=dict, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_filters(self) -> bool:
        """Whether it is a built-in convolution's weight."""
        return self.for_ops and len(self.shape) == 4

    def initial_value(self, seed: int) -> np.ndarray:
        if isinstance(self.init, str):
            return self.gain * draw(self.init, self.shape, stream_key(seed, self.name), self.groups)
        return np.full(self.shape, self.init)

    def lend(self, value: Array, grad: Array) -> None:
        self._memory = {"value": value, "grad": grad}
        self.drop_assigned()

    def store_assigned(self) -> None:
        """`w.grad = dw` only rebinds a name. The optimizer and the model file read the memory."""
        for part, memory in self._memory.items():
            if getattr(self, part) is not memory:
                memory[...] = self.assigned(part)

    def drop_assigned(self) -> None:
        for part, memory in self._memory.items():
            setattr(self, part, memory)

    def assigned(self, part: str) -> Array:
        """What the layer has put in `value` or `grad`. Broadcasting it would hide a mistake."""
        given = getattr(self, part)
        shape = () if isinstance(given, int | float) else getattr(given, "shape", None)
        if shape is None or _without_leading_ones(shape) != _without_leading_ones(self.shape):
            found = show(given) if shape is None else f"shape {shape}"
            advice = " Sum the gradient over the samples, and over the pixels that share a weight."
            if shape and sorted(shape) == sorted(self.shape):
                advice = " Its axes are in another order, so transpose it."
            raise InputError(
                f"{self.name}.{part} was given {found}, but must be an array of shape "
                f"{self.shape}.{advice if part == 'grad' else ''}"
            )
        return given


class OwnParameter(Parameter):
    """One of a user's own layer. It notes which of `value` and `grad` that layer's code uses."""

    in_use = False
    used: frozenset[str] = frozenset()

    def __getattribute__(self, name: str) -> Any:
        if name in ("value", "grad") and self.in_use:
            self.used |= {name}
        return super().__getattribute__(name)

    def __setattr__(self, name: str, given: Any) -> None:
        if name == "grad" and self.in_use:
            self.used |= {name}
        super().__setattr__(name, given)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.name} is a parameter, not an array. Compute with its .value.")

    def warn_of_no_gradient(self) -> None:
        """After backward, and once. It is no error, as a layer may leave one alone on purpose."""
        if self.trainable and self.used == {"value"}:
            self.used |= {"grad"}
            warn(
                f"warning: {self.name} is used, but backward never sets its .grad, so it does not "
                "learn. Set that, or declare it with statistic=True."
            )


def _without_leading_ones(shape: Shape) -> Shape:
    return tuple(dropwhile(lambda size: size == 1, shape))


class Parameters:
    """Allocates the parameters. The trainable ones lie in `weights`, matched by `gradients`."""

    def __init__(self, parameters: Sequence[Parameter], ops: Backend) -> None:
        self.ops = ops
        self.all = list(parameters)
        # A user's own layer may assign a first value in its build.
        self._starts = {p.name: p.assigned("value") for p in self.all if p.value is not None}
        self.trainable = [parameter for parameter in parameters if parameter.trainable]
        self.statistics = [parameter for parameter in parameters if parameter.statistic]
        self.filters: dict[str, Shape] = {p.name: p.shape for p in self.trainable if p.is_filters}
        self.spans: dict[str, slice] = {}
        self.size = 0
        for parameter in self.trainable:
            start = self.size
            self.size += -(-parameter.size // ALIGNMENT) * ALIGNMENT
            self.spans[parameter.name] = slice(start, self.size)

        self.weights = ops.zeros((self.size,))
        self.gradients = ops.zeros((self.size,))
        weights = self.views(self.weights)
        gradients = self.views(self.gradients)
        self.fixed = {p.name: ops.zeros(p.shape) for p in self.all if not p.trainable}
        self.values = {p.name: (weights if p.trainable else self.fixed)[p.name] for p in self.all}
        for p in self.all:
            p.value = self.values[p.name]
            p.grad = gradients.get(p.name)
            if not p.for_ops:  # a frozen one's gradient goes nowhere, so its layer need not ask
                grad = ops.zeros(p.shape) if p.grad is None else p.grad
                p.lend(ops.to_xp(p.value), ops.to_xp(grad))

    def views(self, flat: Array) -> dict[str, Array]:
        """A buffer that is laid out like `weights`, by parameter name."""
        return {p.name: flat[self.spans[p.name]][: p.size].reshape(p.shape) for p in self.trainable}

    def initialize(self, seed: int) -> None:
        for parameter in self.all:
            self.ops.write(self.values[parameter.name], parameter.initial_value(seed))
        for name, start in self._starts.items():
            self.ops.write(self.values[name], np.reshape(start, self.values[name].shape))


def download_all(ops: Backend, arrays: Mapping[str, Array]) -> dict[str, np.ndarray]:
    return {name: ops.download(array) for name, array in arrays.items()}


def write_all(ops: Backend, arrays: Mapping[str, Array], tensors: Mapping[str, np.ndarray]) -> None:
    """Fills each array from the tensor of its name. If one does not fit, nothing changes."""
    tensors = {name: np.asarray(tensor) for name, tensor in tensors.items()}
    require_fit(tensors, {name: array.shape for name, array in arrays.items()})
    for name, tensor in tensors.items():
        if tensor.dtype.kind not in "fiu" or not (abs(tensor) <= np.finfo(ops.dtype).max).all():
            raise InputError(f"{_MISFIT}: {name} holds values that are not finite numbers.")
    for name, array in arrays.items():
        ops.write(array, tensors[name])


def require_fit(tensors: Mapping[str, np.ndarray], shapes: Mapping[str, Shape]) -> None:
    """Raises an InputError unless the tensors have exactly those names and shapes."""
    problems = []
    for name, shape in shapes.items():
        if name not in tensors:
            problems.append(f"{name} is missing")
        elif tensors[name].shape != shape:
            problems.append(f"{name} has shape {tensors[name].shape}, not {shape}")
    problems += [f"{name} is not in the model" for name in tensors if name not in shapes]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(f"{_MISFIT}: {'; '.join(problems[:5])}{more}.")
