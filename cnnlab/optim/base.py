"""What all optimizers share.

An optimizer holds only its settings. Its running averages belong to the Trainer that uses it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Clock, Matrix, Segment, Shape
from cnnlab.support.errors import InputError, OptionError
from cnnlab.support.options import Choice, NonNegative, Options, Text


class Buffers(NamedTuple):
    """What an update works on. The first three hold flat arrays with the same layout."""

    weights: Array
    gradients: Array
    slots: dict[str, Array]  # the running averages, by name
    loss_scale: Array | None = None  # only in fp16


class Layout(NamedTuple):
    """Where in the flat buffers an update works, and with which rate and decay."""

    segments: list[Segment]  # stretches whose weights each move by themselves
    matrices: list[Matrix]  # for Muon, which moves a whole matrix at once


Members = Callable[[str], Collection[str]]
"""For a pattern of layers' names, the names of the parameters inside those layers."""


@dataclass
class Group(Options):
    """Parameters whose names match a pattern such as `batchnorm*.bias`.

    A pattern that matches no parameter may name layers or blocks instead, such as `block4_*`.
    """

    match: Text
    lr_factor: NonNegative = 1.0
    decay_factor: NonNegative = 1.0

    def among(self, names: Collection[str], members: Members) -> list[str]:
        """Those of the parameters that it matches."""
        matched = [name for name in names if fnmatchcase(name, self.match)]
        return matched or [name for name in members(self.match) if name in names]


@dataclass
class Optimizer(Choice, family="known optimizer", extensible=True):
    """Its fields are its YAML options. An optimizer of your own has one method:

    @dataclass
    class Momentum(cnnlab.optim.Optimizer, kind="my_momentum"):
        beta: float = 0.9

        def apply(self, w, grad, state, lr, xp):
            v = state.setdefault("v", xp.zeros_like(w))
            v[...] = self.beta * v + grad
            w -= lr * v
    """

    lr: NonNegative = 1e-3
    weight_decay: NonNegative = field(default=0.0, kw_only=True)
    groups: list[Group] = field(default_factory=list, kw_only=True)

    decoupled: ClassVar[bool] = False  # whether the decay shrinks w, and stays out of the gradient
    methods = ("apply",)
    has_variants = True  # such as an Adam with other defaults

    def apply(self, w: Any, grad: Any, state: dict[str, Any], lr: float, xp: Any) -> None:
        """Changes one parameter w in place. `state` is its own, and lasts from step to step.

        `lr` follows the schedule and the groups, and `grad` has the weight decay in it.
        """
        raise NotImplementedError

    def __post_init__(self) -> None:
        cls = type(self)
        if cls.apply is Optimizer.apply and cls.update is Optimizer.update:
            problem = f"{cls.__name__} has no method apply(self, w, grad, state, lr, xp)."
            raise InputError(f"{problem} Give it one.")
        code = getattr(cls.apply, "__code__", None)
        if code and "weight_decay" in code.co_names:
            raise InputError(
                f"{cls.__name__}.apply reads weight_decay, which cnnlab has already added to grad. "
                "Leave it out. To have w shrunk instead, as in AdamW, write decoupled = True in "
                "the class."
            )
        super().__post_init__()

    @property
    def own(self) -> "Optimizer | None":
        """The user's own optimizer that takes the segments of its Layout, if one does."""
        return None if type(self).apply is Optimizer.apply else self

    def slots(self) -> tuple[str, ...]:
        """The names of the running averages that it keeps for every weight."""
        return ()

    def update(self, ops: Backend, buffers: Buffers, layout: Layout, clock: Clock) -> None:
        """The part of a step that the backend's ops do. own.py does a user's own."""

    @property
    def clock_lr(self) -> float:
        """The rate that the schedule scales. Those of a Layout are multiples of it."""
        return self.lr

    def layout(
        self, spans: dict[str, slice], filters: dict[str, Shape], members: Members = lambda _: ()
    ) -> Layout:
        """`spans` places each parameter in the buffers. `filters` are those of convolutions."""
        segments: list[Segment] = []
        for name, (lr_factor, decay) in self.settings(spans, members).items():
            start = spans[name].start
            stop = spans[name].stop
            if segments and segments[-1][1:] == (start, lr_factor, decay):  # the last one goes on
                start = segments.pop().start
            segments.append(Segment(start, stop, lr_factor, decay))
        return Layout(segments, [])

    def settings(self, names: Collection[str], members: Members) -> dict[str, tuple[float, float]]:
        """Each parameter's factor on the rate, and its decay. Its first matching group counts."""
        if not hasattr(self, "groups"):
            raise InputError(f"{type(self).__name__}.__init__ must call super().__init__(lr).")
        group_of: dict[str, Group] = {}
        for index, group in enumerate(self.groups):
            matched = group.among(names, members)
            if not matched:
                problem = f"'{group.match}' matches no trainable parameter of this optimizer."
                example = f" They have names like {next(iter(names))}." if names else ""
                raise OptionError(problem + example, "groups", index, "match")
            if group_of.keys() >= set(matched):
                problem = (
                    f"'{group.match}' would do nothing: a parameter takes the first group that "
                    f"matches it, and all of these have one, as {matched[0]} has "
                    f"'{group_of[matched[0]].match}'. Put this group before that, or remove it."
                )
                raise OptionError(problem, "groups", index, "match")
            group_of = dict.fromkeys(matched, group) | group_of
        groups = {name: group_of.get(name) or Group("*") for name in names}
        return {n: (g.lr_factor, self.weight_decay * g.decay_factor) for n, g in groups.items()}
