"""What every loss has, and the weighted sum of several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import IGNORED, Array, Final, Shape
from cnnlab.support.errors import InputError, OptionError, suggest
from cnnlab.support.options import SPARE, Choice, NonNegative, convert, rule

Ignore = Annotated[int, rule("a whole number", ge=-(2**31), lt=2**31)]

MOST_PARTS = 8  # of a sum, as each makes a gradient as large as the outputs


@dataclass
class Loss(Choice, family="loss", extensible=True):
    """Its fields are its YAML options. A loss of your own has two methods:

    @dataclass
    class Quartic(cnnlab.losses.Loss, kind="quartic"):
        def forward(self, output, target, xp):
            return ((output - target) ** 4).sum(axis=1)

        def backward(self, output, target, xp):
            return 4 * (output - target) ** 3
    """

    reduction: Literal["mean", "sum"] = field(default="mean", kw_only=True)
    ignore: Ignore = field(default=IGNORED, kw_only=True, metadata=SPARE)  # a mask's void label
    weight: NonNegative = field(default=1.0, kw_only=True, metadata=SPARE)  # its factor in a sum

    built_in: ClassVar[bool] = False  # True for those that each backend computes in one op
    capturable: ClassVar[bool] = False  # a user's own loss may promise to suit a CUDA graph
    methods = ("forward", "backward")

    def forward(self, output: Any, target: Any, xp: Any) -> Any:
        """Each sample's loss, (N,). `xp` is NumPy or CuPy, and labels arrive as one-hot rows."""
        raise NotImplementedError

    def backward(self, output: Any, target: Any, xp: Any) -> Any:
        """The gradient of each sample's loss by its output, shaped like `output`."""
        raise NotImplementedError

    @classmethod
    def parse(cls, data: Any) -> Any:
        if isinstance(data, list | tuple):
            return Sum(convert(list[Loss], data))
        return super().parse(data)

    @property
    def final(self) -> Final | None:
        """The kind of layer that this loss applies by itself."""
        return None

    @property
    def gives_probabilities(self) -> bool:
        """Otherwise predictions are the last layer's outputs, and targets may be any numbers."""
        return self.final is not None

    @property
    def takes_masks(self) -> bool:
        """A user's own loss may be for masks or for values, and only its targets can tell."""
        return self.gives_probabilities or not self.built_in

    @property
    def is_undecided(self) -> bool:
        """Whether it goes with a softmax or a sigmoid alike, and has not been told which."""
        return False

    def decided(self, final: Final) -> "Loss":
        """With that function, if it is undecided."""
        return self

    def takes_pixels(self, outputs: Shape) -> bool:
        """Whether each pixel of such an output has a class, whatever the targets look like."""
        return self.gives_probabilities and len(outputs) == 3

    def check_outputs(self, outputs: Shape) -> None:
        """Raises an OptionError if it cannot take outputs of that shape."""

    def per_sample(self, samples: int) -> float:
        """What each of that many samples counts for in their total."""
        return 1 / samples if self.reduction == "mean" else 1.0

    def finish(self, ops: Backend, z: Array) -> Array:
        """The prediction ŷ."""
        return z if self.final is None else ops.probabilities(self.final, z)

    def fitted(self, targets: np.ndarray, outputs: int) -> "Loss":
        """With any option that depends on the training set worked out."""
        return self

    def __post_init__(self) -> None:
        cls = type(self)
        for method in "forward", "backward":
            if not cls.built_in and getattr(cls, method) is getattr(Loss, method):
                problem = f"cnnlab cannot compute {cls.__name__}."
                raise InputError(f"{problem} Give it a method {method}(self, output, target, xp).")
        if _option(cls, "weight") is not _option(Loss, "weight"):
            raise InputError(
                f"{cls.__name__} has an option weight, by which cnnlab multiplies every loss. "
                "Give yours another name."
            )
        super().__post_init__()


@dataclass
class Sum(Loss):
    """L = Σᵢ weightᵢ Lᵢ. It is what a list of losses stands for, and is stored as that list.

    The parts see the same outputs and targets, so they must agree on what those mean.
    """

    parts: list[Loss]

    def __post_init__(self) -> None:
        if not 1 <= len(self.parts) <= MOST_PARTS:
            raise OptionError(f"a list has 1 to {MOST_PARTS} losses, not {len(self.parts)}.")
        if any(isinstance(part, Sum) for part in self.parts):
            raise OptionError("a list of losses cannot hold another list. Write them all in one.")
        self._agree_on_final()
        self.reduction = _shared("reduction", [part.reduction for part in self.parts])
        # IGNORED is left out anyway, so a part that names no other label follows the rest.
        named = [part.ignore for part in self.parts if part.ignore != IGNORED]
        self.ignore = _shared("ignore", named or [IGNORED])

    def _agree_on_final(self) -> None:
        decided = [part for part in self.parts if part.final and not part.is_undecided]
        if decided and decided[0].final:
            self.parts = [part.decided(decided[0].final) for part in self.parts]
        ours = [part for part in self.parts if part.built_in]
        for part in ours[1:]:
            if part.final != ours[0].final:
                raise OptionError(
                    f"{_meaning(ours[0])}, but {_meaning(part)}, so they cannot be added. "
                    "Change one of them."
                )

    @property
    def kind(self) -> str:  # type: ignore[override]
        return " + ".join(part.kind for part in self.parts)

    @property
    def built_in(self) -> bool:  # type: ignore[override]
        return all(part.built_in for part in self.parts)

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        return all(part.built_in or part.capturable for part in self.parts)

    @property
    def final(self) -> Final | None:
        return next((part.final for part in self.parts if part.final), None)

    @property
    def takes_masks(self) -> bool:
        return all(part.takes_masks for part in self.parts)

    @property
    def is_undecided(self) -> bool:
        return any(part.is_undecided for part in self.parts)

    def decided(self, final: Final) -> Loss:
        return replace(self, parts=[part.decided(final) for part in self.parts])

    def check_outputs(self, outputs: Shape) -> None:
        for part in self.parts:
            part.check_outputs(outputs)

    def fitted(self, targets: np.ndarray, outputs: int) -> Loss:
        parts = [part.fitted(targets, outputs) for part in self.parts]
        is_same = all(new is old for new, old in zip(parts, self.parts, strict=True))
        return self if is_same else replace(self, parts=parts)

    def is_superseded(self) -> bool:
        return any(part.is_superseded() for part in self.parts)

    def plain(self) -> Any:
        return [part.plain() for part in self.parts]


def parts_of(loss: Loss) -> list[Loss]:
    return loss.parts if isinstance(loss, Sum) else [loss]


def with_options(parts: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """A list of losses as a config has it, with each option set in all the parts that have it."""
    parts = [_spelled_out(part) for part in parts]
    known = [_option_names(part) for part in parts]
    if None in known:  # a part is no loss, which parsing will explain
        return parts
    every = list(dict.fromkeys(name for names in known for name in names or []))
    for name in options:
        if name not in every:
            raise OptionError(f"no loss in the list has this option. {suggest(name, every)}", name)
    return [
        part | {name: value for name, value in options.items() if name in (names or [])}
        for part, names in zip(parts, known, strict=True)
    ]


def _spelled_out(part: Any) -> Any:
    if isinstance(part, Loss):
        return part.plain()
    return {"name": part} if isinstance(part, str) else part


def _option_names(part: Any) -> list[str] | None:
    member = Loss.named(str(part.get("name"))) if isinstance(part, dict) else None
    return member and [option.name for option in fields(member)]


def _option(cls: type[Loss], name: str) -> Any:
    return next(option for option in fields(cls) if option.name == name)


def _shared(name: str, values: list[Any]) -> Any:
    different = list(dict.fromkeys(values))
    if len(different) > 1:
        found = " and ".join(map(str, different))
        raise OptionError(f"the losses in the list have {name} {found}. Give them all the same.")
    return different[0]


def _meaning(loss: Loss) -> str:
    return f"{loss.kind} goes with {loss.final}" if loss.final else f"{loss.kind} is for values"
