"""Code that is called as training goes on: a user's own, and cnnlab's bars and checkpoints."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from cnnlab.support.errors import InputError
from cnnlab.support.options import show
from cnnlab.training.history import Row


class Callback:
    """Override `after_step` or `after_epoch`, and give an instance to `fit` in its `callbacks`.

    class StopEarly(cnnlab.Callback):
        def after_step(self, trainer):
            if trainer.steps == 100:
                trainer.stop()
    """

    def after_step(self, trainer: Any) -> None:
        """The weights have just been updated."""

    def after_epoch(self, trainer: Any, row: Row) -> None:
        """`row` is the history's newest. Columns that are added to it stay there."""

    # The rest are for cnnlab's own callbacks.

    def during_tuning(self, done: int, total: int) -> None:
        """A GPU has timed the plans of that many of its problems. The first call says 0."""

    def during_features(self, done: int, total: int) -> None:
        """The frozen layers have seen that many samples, once and for all epochs."""

    def during_epoch(self, epoch: int, done: int, total: int, scores: Row) -> None:
        """That many samples have been learned from. The first call of an epoch says 0."""

    def wants_pause(self) -> bool:
        """Asked after each step. If any callback on any rank says yes, all get `during_pause`."""
        return False

    def during_pause(self) -> None:
        """Training stands between two steps, and can be saved."""

    def after_last_step(self) -> None:
        """Training is over, finished or not."""


AnyCallback = Callback | Callable[[Any, Row], object]


class _Function(Callback):
    def __init__(self, function: Callable[[Any, Row], object]) -> None:
        self._function = function

    def after_epoch(self, trainer: Any, row: Row) -> None:
        self._function(trainer, row)


def as_callbacks(given: Iterable[AnyCallback]) -> list[Callback]:
    """What a user has passed as `callbacks`."""
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise InputError("callbacks is a list. Write callbacks=[yours].")
    return [one if isinstance(one, Callback) else _Function(_checked(one)) for one in given]


def _checked(function: Any) -> Any:
    if isinstance(function, type):
        name = function.__name__
        raise InputError(f"callbacks: {name} is a class. Call it: {name}().")
    try:
        inspect.signature(function).bind(None, None)
    except TypeError as error:
        problem = "is neither a function of (trainer, row) nor a cnnlab.Callback"
        raise InputError(f"callbacks: {show(function)} {problem}.") from error
    except ValueError:  # some built-in functions, such as print, do not say what they take
        pass
    return function
