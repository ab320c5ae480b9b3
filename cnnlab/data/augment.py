"""The options for random changes to training images. The backends carry them out."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cnnlab.backends.augmentation import Augmentation
from cnnlab.backends.base import Shape
from cnnlab.support.errors import OptionError
from cnnlab.support.options import Options, Whole, rule
from cnnlab.support.randomness import stream_key


@dataclass
class Augment(Options):
    flip: Annotated[bool | Literal["alternate"], rule("true, false or alternate")] = False
    shift: Whole = 0
    fill: Literal["zero", "reflect"] = "zero"
    cutout: Whole = 0
    crop: Annotated[float, rule("a number above 0, up to 1", gt=0, le=1)] | None = None

    def plan(self, shape: Shape, seed: int) -> Augmentation | None:
        """What to do to samples of that shape, if anything."""
        if not (self.flip or self.shift or self.cutout or self.crop):
            return None
        if len(shape) != 3:
            raise OptionError("only images can be augmented; the input is a vector.", "augment")
        for option, pixels in (("shift", self.shift), ("cutout", self.cutout)):
            if pixels >= min(shape[:2]):
                problem = f"{pixels} pixels is too much for {shape[0]}×{shape[1]} images."
                raise OptionError(problem, "augment", option)
        key = stream_key(seed, "augment")
        reflect = self.fill == "reflect"
        return Augmentation(key, self.flip, self.shift, reflect, self.cutout, self.crop or 0.0)
