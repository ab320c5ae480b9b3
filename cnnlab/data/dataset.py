"""What every source of data returns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    x: np.ndarray  # images (N, H, W, C), uint8 where the source has them so; or vectors (N, F)
    y: np.ndarray  # labels (N,), counted from 0; or values to regress on


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split | None
    validation: Split | None = None
    classes: list[str] | None = None  # by label; None where the source names none
