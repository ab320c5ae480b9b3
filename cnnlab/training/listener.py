"""How progress bars, checkpoints and signals follow the training loop."""

from cnnlab.training.history import Row


class Listener:
    """The loop calls these methods. A listener overrides those that it needs."""

    def tuned(self, done: int, total: int) -> None:
        """A GPU has timed the plans of that many of its problems. The first call says 0."""

    def computed_features(self, done: int, total: int) -> None:
        """The frozen layers have seen that many samples, once and for all epochs."""

    def epoch_begins(self, epoch: int, samples: int) -> None:
        """`epoch` counts from 1."""

    def progressed(self, samples: int, loss: float, accuracy: float | None) -> None:
        """The epoch's figures so far."""

    def step_ends(self) -> None:
        """The update has been asked for. A GPU may still be working on it."""

    def wants_pause(self) -> bool:
        """Asked after each step. If any listener on any rank says yes, all hear `paused`."""
        return False

    def paused(self) -> None:
        """The loop stands between two steps, and can be saved."""

    def epoch_ends(self, row: Row) -> None:
        """The row is in the history already."""

    def close(self) -> None:
        """The run is over, finished or not."""
