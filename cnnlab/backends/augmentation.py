"""The exact meaning of each augmentation, so that both backends make the same batches."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Augmentation:
    """Random changes to an H×W image, applied after normalising, in this order.

    With image_key = random_bits(random_bits(key, epoch), the image's row in the data set), and
    draw(i) = random_bits(image_key, i):

    crop    stretches a box over the whole image, bilinearly. With u(i) = draw(i) / 2³², the box has
            the share a = crop + (1 − crop) u(5) of the area, and r = (4/3)^(2 u(6) − 1) times the
            image's proportions: its height is H min(√(a/r), 1) and its width W min(√(a r), 1). It
            starts u(7) of the way down the room that is left, and u(8) across. 0 means no crop.
    flip    mirrors left and right if draw(0) is odd. "alternate" mirrors if epoch + the first
            epoch's draw(0) is odd.
    shift   output (h, w) shows (h + draw(1) % (2·shift + 1) − shift, w + the same of draw(2)).
            Beyond the edge is 0, or with `reflect` the mirror image (−1 shows 1).
    cutout  zeroes a square of that side, clipped to the image, whose first row and column are
            draw(3) % H − cutout // 2 and draw(4) % W − cutout // 2.
    """

    key: int
    flip: bool | Literal["alternate"] = False
    shift: int = 0
    reflect: bool = False
    cutout: int = 0
    crop: float = 0.0
