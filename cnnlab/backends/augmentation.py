"""The options for augmentation, with the exact meaning that both backends give them.

They apply to an H×W image after it is normalised, in the order below.

With image_key = random_bits(random_bits(key, epoch), the image's row in the data set), and
draw(i) = random_bits(image_key, i):

crop    stretches a box over the whole image, bilinearly. With u(i) = draw(i) / 2³², the box has
        the share a = crop + (1 − crop) u(5) of the area, and r = (4/3)^(2 u(6) − 1) times the
        image's proportions: its height is H min(√(a/r), 1) and its width W min(√(a r), 1). It
        starts u(7) of the way down the room that is left, and u(8) across.
flip    mirrors left and right if draw(0) is odd. "alternate" mirrors if epoch + the first
        epoch's draw(0) is odd.
shift   output (h, w) shows (h + draw(1) % (2·shift + 1) − shift, w + the same of draw(2)).
        Beyond the edge is 0, or with `fill: reflect` the mirror image (−1 shows 1).
cutout  zeroes a square of that side, clipped to the image, whose first row and column are
        draw(3) % H − cutout // 2 and draw(4) % W − cutout // 2.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from cnnlab.support.errors import OptionError
from cnnlab.support.options import Options, Whole, rule


@dataclass
class Augment(Options):
    """Random changes to each training image, drawn afresh in every epoch."""

    flip: Annotated[bool | Literal["alternate"], rule("true, false or alternate")] = False
    shift: Whole = 0
    fill: Literal["zero", "reflect"] = "zero"
    cutout: Whole = 0
    crop: Annotated[float, rule("a number above 0, up to 1", gt=0, le=1)] | None = None

    def __bool__(self) -> bool:
        return bool(self.flip or self.shift or self.cutout or self.crop)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self and len(shape) != 3:
            raise OptionError("only images can be augmented; the input is a vector.")
        for option, pixels in (("shift", self.shift), ("cutout", self.cutout)):
            if pixels >= min(shape[:2]):
                problem = f"{pixels} pixels is too much for {shape[0]}×{shape[1]} images."
                raise OptionError(problem, option)
