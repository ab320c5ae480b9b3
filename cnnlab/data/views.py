"""Test-time augmentation: a model looks at several views of an image, and averages its scores."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from cnnlab.backends.types import Shape
from cnnlab.support.errors import OptionError
from cnnlab.support.options import Flag, Options, Whole


class View(NamedTuple):
    """Pixel (h, w) of the view shows pixel (rows[h], columns[w]) of the image."""

    rows: np.ndarray
    columns: np.ndarray
    weight: float

    def of(self, images: np.ndarray) -> np.ndarray:
        return images.take(self.rows, axis=1).take(self.columns, axis=2)


@dataclass
class Views(Options):
    """A config's `test_augment` section."""

    flip: Flag = False
    shift: Whole = 0

    @classmethod
    def parse(cls, data: Any) -> Self:
        word = str(data).lower()
        if word in ("true", "on", "yes"):
            raise OptionError("say which views to use, as in {flip: true, shift: 1}.")
        return cls() if word in ("false", "none", "off", "no") else super().parse(data)

    def __bool__(self) -> bool:
        return bool(self.flip or self.shift)

    def check_shapes(self, inputs: Shape, outputs: Shape) -> None:
        if self and (len(inputs), len(outputs)) != (3, 1):
            raise OptionError("it needs a model that takes images and gives a vector.")
        if self and self.shift >= min(inputs[:2]):
            problem = f"{self.shift} pixels is too much for {inputs[0]}×{inputs[1]} images."
            raise OptionError(problem, "shift")

    def plan(self, shape: Shape) -> list[View]:
        """The image itself comes first. Its two diagonal shifts together weigh as much as it does,
        and a mirror image as much as its original. Beyond the edge a shift shows the reflection.
        """
        moves = {0: 1 / 2, -self.shift: 1 / 4, self.shift: 1 / 4} if self.shift else {0: 1.0}
        directions = (1, -1) if self.flip else (1,)
        return [
            View(_moved(shape[0], move), _moved(shape[1], move)[::step], weight / len(directions))
            for move, weight in moves.items()
            for step in directions
        ]


def _moved(size: int, move: int) -> np.ndarray:
    return np.pad(np.arange(size), abs(move), mode="reflect")[abs(move) + move :][:size]
