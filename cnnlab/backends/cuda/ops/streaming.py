"""An array that stays on the host, and passes through the GPU one step's rows at a time."""

import numpy as np

from cnnlab.backends.cuda.runtime.gpu import Gpu


class Streamed:
    """The sample at position p of the epoch's order lies in row p % len(ring) of the ring.

    The ring has two halves. While the GPU computes with one, the other is being filled.
    """

    def __init__(self, gpu: Gpu, values: np.ndarray, rows: int) -> None:
        self.device, self.rows = gpu.device, rows
        self.values = values  # never copied whole: it may be a file that is larger than memory
        self.ring = gpu.empty((2 * rows, *values.shape[1:]), values.dtype)
        pinned = self.device.allocate_pinned(self.ring.nbytes)
        self._pinned = pinned.view(values.dtype).reshape(self.ring.shape)
        # For each half: when the GPU is done with its rows, and when their copy has arrived.
        self._used = [self.device.mark()] * 2
        self._arrived = [self.device.mark()] * 2
        self._half = 0  # the one that was filled last

    def fetch(self, rows: np.ndarray, position: int) -> None:
        """Sends values[rows], which stand in the order from `position` on."""
        if position % self.rows or len(rows) > self.rows:
            raise ValueError(f"{len(rows)} rows at {position} are not one step of {self.rows}")
        self._used[self._half] = self.device.mark()
        half = self._half = position // self.rows % 2
        place = slice(half * self.rows, half * self.rows + len(rows))

        self._arrived[half].synchronize()  # until then the last copy may still read `_pinned`
        self._pinned[place] = self.values[rows]
        self._arrived[half] = self.device.copy_in_beside(
            self.ring[place].address, self._pinned[place], after=self._used[half]
        )
