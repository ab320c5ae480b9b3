"""What a layer is, and what it works with."""

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Annotated, Any, ClassVar, Self, cast

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Clock, Shape
from cnnlab.layers.parameters import Init, OwnParameter, Parameter
from cnnlab.support.errors import InputError, Key, OptionError, under
from cnnlab.support.options import Choice, Flag, Number, Options, checked, rule, show

Name = Annotated[str, rule("a name of letters, digits, '_', '-' and '.'", pattern=r"^[\w.-]+$")]


@dataclass
class Trace:
    """What passed through one layer. For an activation φ these are the course's ā, a and Δ."""

    signal: Array  # what it received
    output: Array
    delta: Array = None  # ∂L/∂signal
    output_gradient: Array = None  # ∂L/∂output

    def download(self, ops: Backend) -> "Trace":
        arrays = (self.signal, self.output, self.delta, self.output_gradient)
        return Trace(*(None if array is None else ops.download(array) for array in arrays))


@dataclass
class Context:
    """One pass through the network: the ops, the mode, and what forward leaves for backward."""

    ops: Backend
    training: bool
    clock: Clock = None
    seed: int = 0
    learning: bool = False  # whether running statistics may move
    need_dx: bool = True  # whether anything wants the gradient of this layer's input
    traces: dict[str, Trace] | None = None  # collects every layer's arrays, if given
    _saved: dict[str | None, tuple[Any, ...]] = field(default_factory=dict)

    @property
    def xp(self) -> Any:
        """NumPy or CuPy: the array library for a user's own layer."""
        return self.ops.xp

    def save(self, layer: "Layer", *values: Any) -> None:
        """Keeps the values only if backward will come to this layer. A trace may go anywhere."""
        if not isinstance(layer, Layer):
            raise InputError("ctx.save takes the layer first, as in ctx.save(self, x).")
        if self.traces is not None or (self.training and (self.need_dx or layer.learns())):
            self._saved[layer.name] = values

    def restore(self, layer: "Layer") -> tuple[Any, ...]:
        """Hands over what the layer saved, so that its memory is freed as backward moves on."""
        if layer.name not in self._saved:
            raise InputError(
                f"{layer.name}: ctx.restore finds nothing. Call ctx.save(self, …) in forward, "
                "whatever the mode, and ctx.restore(self) just once in backward."
            )
        return self._saved.pop(layer.name)


@dataclass
class Layer(Choice, family="kind of layer", extensible=True):
    """A function with a derivative. Its fields are its YAML options.

    Shapes leave out the batch axis; arrays have it. A layer of your own looks like this:

    @dataclass
    class Double(Layer, kind="double"):
        def forward(self, x, ctx):
            return 2 * x

        def backward(self, dy, ctx):
            return 2 * dy
    """

    name: Name | None = field(default=None, kw_only=True)

    has_own_values: ClassVar[bool] = True  # False if the summary counts no activations for it
    # True if output number i still stands for input number i, as after an activation or a flatten.
    keeps_features: ClassVar[bool] = False
    capturable: ClassVar[bool] = False  # a user's own layer may promise to suit a CUDA graph
    methods = ("build", "forward", "backward")

    def build(self, shape: Shape) -> Shape:
        """Checks the input's shape, declares parameters, and returns the output's shape."""
        return shape

    def forward(self, x: Array, ctx: Context) -> Array:
        raise InputError(f"{self.name} has no method forward(self, x, ctx). Give it one.")

    def backward(self, dy: Array, ctx: Context) -> Array:
        """Given dy = ∂L/∂y, writes the parameters' gradients and returns dx = ∂L/∂x."""
        raise InputError(f"{self.name} has no method backward(self, dy, ctx). Give it one.")

    def macs(self) -> int:
        """The multiply-adds with weights, for one sample."""
        return 0

    def branches(self) -> dict[str, list["Layer"]]:
        """The lists of layers inside this one, by option."""
        return {}

    def inside(self) -> dict[Key, list["Layer"]]:
        """Those lists by their place in a config, where one option may hold several."""
        return {(option,): branch for option, branch in self.branches().items()}

    def holding(self, lists: list[list["Layer"]]) -> Self:
        """A copy with other lists inside. It shares this layer's parameters."""
        other = copy(self)
        for option, branch in zip(self.branches(), lists, strict=True):
            setattr(other, option, branch)
        return other

    def declare(
        self, name: str, shape: Shape, init: Init | float, statistic: bool = False
    ) -> Parameter:
        """A new parameter, from `build`. No gradient moves a `statistic`."""
        trainable = getattr(self, "trainable", True) and not statistic
        init = checked("init", Init if isinstance(init, str) else Number, init)
        shape = as_shape(shape, f"{self.name}: declare was given, for {name},")
        if self.output_shape or any(p.name == f"{self.name}.{name}" for p in self.parameters):
            raise InputError(f"{self.name}: declare {name} in build, and only once.")
        if init == "identity" and len(shape) < 2:
            raise OptionError(f"{name} is a vector, which has no identity.", "init")
        kind = Parameter if self.built_in else OwnParameter
        parameter = kind(f"{self.name}.{name}", shape, init, trainable, statistic, self.built_in)
        self.parameters.append(parameter)
        return parameter

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parameters: list[Parameter] = []
        self.input_shape: Shape = ()
        self.output_shape: Shape = ()

    def learns(self) -> bool:
        return any(p.trainable for layer in walk([self]) for p in layer.parameters)

    def misfit(self, problem: str) -> OptionError:
        """The error for an input that this layer cannot take."""
        return OptionError(f"{self.name} gets {show_shape(self.input_shape)}, but {problem}")

    @classmethod
    def parse(cls, data: Any) -> Self:
        """From `kind`, `kind: first option` or `kind: {options}`."""
        if isinstance(data, str):
            data = {data: None}
        if not isinstance(data, dict) or len(data) != 1:
            raise OptionError(
                f"{show(data)} is not one layer. Start each with '- ', and indent its options "
                "further than its kind."
            )
        ((kind, options),) = data.items()
        member = cls.lookup(kind)
        with under(kind):
            if not isinstance(options, dict | None):
                options = member.spell_out(options)
            return member.from_mapping(options)

    @classmethod
    def spell_out(cls, value: Any) -> dict[str, Any]:
        """The options that `kind: value` is short for."""
        own = [option.name for option in fields(cls) if not option.kw_only]
        if not own:
            raise OptionError(f"{cls.kind} takes no value, but got {show(value)}.")
        return {own[0]: value}

    def plain(self) -> Any:
        unset = [o.name for o in fields(self) if o.default is getattr(self, o.name) is None]
        options = {key: value for key, value in Options.plain(self).items() if key not in unset}
        return {self.written_name(): options} if options else self.written_name()


@dataclass
class Learner(Layer):
    """A layer with parameters."""

    trainable: Flag = field(default=True, kw_only=True)

    def declare_weight(self, shape: Shape, init: Any) -> Parameter:
        """By the layer's `init` option: a rule, or the deviation of a normal distribution."""
        if isinstance(init, str):
            return self.declare("weight", shape, "he" if init == "auto" else cast(Init, init))
        weight = self.declare("weight", shape, "normal")
        weight.gain = init
        return weight


def value_of(parameter: Parameter | None) -> Array:
    return None if parameter is None else parameter.value


def grad_of(parameter: Parameter | None) -> Array:
    return None if parameter is None else parameter.grad


def as_shape(given: Any, source: str) -> Shape:
    """A shape from a layer's code. `source` starts the sentence that refuses it."""
    sizes = tuple(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(size, Real) and size % 1 == 0 and float(size) >= 0 for size in sizes):
        raise InputError(
            f"{source} {show(given)}, not a shape of whole numbers such as (8, 8, 3). "
            "Leave out the batch axis, and divide with //."
        )
    return tuple(map(int, sizes))


def show_shape(shape: Shape) -> str:
    return f"a vector of {math.prod(shape)}" if len(shape) < 2 else "×".join(map(str, shape))


def head_index(layers: Sequence[Layer]) -> int:
    """Where the layer that makes the outputs stands: only activations and the like follow it."""
    return max((index for index, one in enumerate(layers) if not one.keeps_features), default=0)


def walk(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Every layer in reading order: a container, then what it holds."""
    for layer in layers:
        yield layer
        for branch in layer.inside().values():
            yield from walk(branch)
