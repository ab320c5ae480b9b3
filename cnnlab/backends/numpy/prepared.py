"""What inference works out from the weights alone, kept for as long as they stay the same.

For a few images, folding batch norm and transforming the filters take longer than the convolution.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

MOST_WEIGHT_BYTES = 1 << 28  # of the layers that are kept. Each takes up to five times its own.

Made = TypeVar("Made")


class Prepared:
    """The backend calls `forget` in every op that can change a weight or a running average."""

    def __init__(self) -> None:
        # What was kept for a block goes when the block does, as those of `embed` soon will.
        self._asked: WeakKeyDictionary[Any, Hashable] = WeakKeyDictionary()
        self._kept: WeakKeyDictionary[Any, tuple[int, Any]] = WeakKeyDictionary()

    def get(self, block: Hashable, case: Hashable, size: int, make: Callable[[], Made]) -> Made:
        """It is kept once a block meets the same case twice running, so one call keeps nothing."""
        if self._asked.get(block) != case:
            self._asked[block] = case
            self._kept.pop(block, None)
            return make()
        if block in self._kept:
            return self._kept[block][1]
        made = make()
        if size + sum(held for held, _ in self._kept.values()) <= MOST_WEIGHT_BYTES:
            self._kept[block] = size, made
        return made

    def forget(self) -> None:
        self._asked.clear()
        self._kept.clear()
