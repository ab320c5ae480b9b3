"""The options for augmentation, with the exact meaning that both backends give them.

With image_key = random_bits(random_bits(key, epoch), the image's row in the data set), let
draw(i) = random_bits(image_key, i), u(i) = draw(i) / 2³², and around(a, i) = a (2 u(i) − 1).
These apply to an H×W image first, in this order:

saturation     v ← g + (1 + around(saturation, 13)) (v − g), where g is the pixel's grey.
contrast       v ← m + (1 + around(contrast, 12)) (v − m), where m is the image's mean grey.
brightness     v ← (1 + around(brightness, 11)) v. No value is clipped.
flip_vertical  mirrors top and bottom if draw(9) is odd.
rotate         turns by around(rotate, 10) degrees about the centre, bilinearly. It uncovers `fill`.

These follow. A 0 here is 0 after normalising:

crop    stretches a box over the whole image, bilinearly. The box has the share
        a = crop + (1 − crop) u(5) of the area, and r = (4/3)^(2 u(6) − 1) times the
        image's proportions: its height is H min(√(a/r), 1) and its width W min(√(a r), 1). It
        starts u(7) of the way down the room that is left, and u(8) across. Where a photo is
        wider or taller than the input, data/windows.py moves the image over it to match.
flip    mirrors left and right if draw(0) is odd. "alternate" mirrors if epoch + the first
        epoch's draw(0) is odd.
shift   output (h, w) shows (h + draw(1) % (2·shift + 1) − shift, w + the same of draw(2)).
        Beyond the edge is 0, or with `fill: reflect` the mirror image (−1 shows 1).
cutout  zeroes a square of that side, clipped to the image, whose first row and column are
        draw(3) % H − cutout // 2 and draw(4) % W − cutout // 2.

Last, sample n of a batch of N takes in a part of sample N − 1 − n, and so do its targets. The part
s is entry draw(15) % 1024 of a table of Beta(α, α). With both options, an odd draw(14) cuts.

mixup   (1 − s) of its own and s of the other.
cutmix  a box of round(H √s) × round(W √s) from the other. Its first row is draw(16) modulo the
        number of places where it fits, and its first column the same of draw(17).

A mask moves as its image does, but takes the nearest pixel. What a shift or a rotation uncovers is
IGNORED there. Colour and cutout leave it alone.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from cnnlab.support.errors import OptionError
from cnnlab.support.options import Flag, Options, Whole, rule

Strength = Annotated[float, rule("a number from 0 to 1", ge=0, le=1)]
Alpha = Annotated[float, rule("a number from 0 to 100", ge=0, le=100)]

LUMA = (0.299, 0.587, 0.114)  # the grey of red, green and blue. Other channels count alike.
# A table of whole numbers gives both backends the same boxes.
TABLE_SIZE = 1024
ONE = 1 << 16


@dataclass
class Augment(Options):
    """Random changes to each training image, drawn afresh in every epoch."""

    flip: Annotated[bool | Literal["alternate"], rule("true, false or alternate")] = False
    shift: Whole = 0
    fill: Literal["zero", "reflect"] = "zero"
    cutout: Whole = 0
    crop: Annotated[float, rule("a number above 0, up to 1", gt=0, le=1)] | None = None
    flip_vertical: Flag = False
    rotate: Annotated[float, rule("a number of degrees from 0 to 180", ge=0, le=180)] = 0.0
    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    mixup: Alpha = 0.0
    cutmix: Alpha = 0.0

    def __bool__(self) -> bool:
        return self.moves or self.recolours or self.mixes or bool(self.cutout)

    @property
    def moves(self) -> bool:
        return bool(self.flip or self.shift or self.crop or self.flip_vertical or self.rotate)

    @property
    def recolours(self) -> bool:
        return bool(self.brightness or self.contrast or self.saturation)

    @property
    def has_first_pass(self) -> bool:
        return bool(self.recolours or self.flip_vertical or self.rotate)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def mixing_table(self) -> np.ndarray:
        """int32 (2, TABLE_SIZE), in units of 1 / ONE: mixup's s, and cutmix's √s."""
        rows = _beta_quantiles(self.mixup or 1), np.sqrt(_beta_quantiles(self.cutmix or 1))
        return np.rint(ONE * np.array(rows)).astype(np.int32)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self and len(shape) != 3:
            raise OptionError("only images can be augmented; the input is a vector.")
        for option, pixels in (("shift", self.shift), ("cutout", self.cutout)):
            if pixels >= min(shape[:2]):
                problem = f"{pixels} pixels is too much for {shape[0]}×{shape[1]} images."
                raise OptionError(problem, option)


NO_AUGMENT = Augment()


def _beta_quantiles(alpha: float) -> np.ndarray:
    """Evenly likely values of Beta(α, α), whose density is proportional to (s (1 − s))^(α − 1).

    It is symmetric, so half will do. Writing s = vᵖ / 2 takes away its infinity at 0.
    """
    power = max(1 / alpha, 1)
    edges = np.linspace(0, 1, 1 << 14)
    v = (edges[1:] + edges[:-1]) / 2
    below = np.cumsum([0, *(v ** (power * alpha - 1) * (2 - v**power) ** (alpha - 1))])
    wanted = (np.arange(TABLE_SIZE // 2) + 0.5) / (TABLE_SIZE // 2)
    half = np.interp(wanted, below / below[-1], edges) ** power / 2
    return np.concatenate([half, 1 - half[::-1]])
