"""A user's own code, called as training goes on."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from cnnlab.support.errors import InputError
from cnnlab.support.options import show
from cnnlab.training.history import Row
from cnnlab.training.listener import Listener


class Callback:
    """Override either method, and give an instance to `fit` as one of its `callbacks`.

    class StopEarly(cnnlab.Callback):
        def after_step(self, trainer):
            if trainer.steps == 100:
                trainer.stop()
    """

    def after_step(self, trainer: Any) -> None:
        """The weights have just been updated."""

    def after_epoch(self, trainer: Any, row: Row) -> None:
        """`row` is the history's newest. Columns that are added to it stay there."""


AnyCallback = Callback | Callable[[Any, Row], object]


class Callbacks(Listener):
    """It must come before the listeners that show or save a row."""

    def __init__(self, trainer: Any, given: Iterable[AnyCallback]) -> None:
        if not isinstance(given, Iterable) or isinstance(given, str):
            raise InputError("callbacks is a list. Write callbacks=[yours].")
        self.trainer = trainer
        self.callbacks = list(given)
        for one in self.callbacks:
            if isinstance(one, type):
                raise InputError(
                    f"callbacks: {one.__name__} is a class. Call it: {one.__name__}()."
                )
            if not (isinstance(one, Callback) or _takes_two(one)):
                problem = "is neither a function of (trainer, row) nor a cnnlab.Callback"
                raise InputError(f"callbacks: {show(one)} {problem}.")

    def step_ends(self) -> None:
        for one in self.callbacks:
            if isinstance(one, Callback):
                one.after_step(self.trainer)

    def epoch_ends(self, row: Row) -> None:
        own = dict(row)
        try:
            for one in self.callbacks:
                (one.after_epoch if isinstance(one, Callback) else one)(self.trainer, row)
        finally:
            row.update(own)  # schedules, stopping and resuming rely on these
            row.update({k: v.item() for k, v in row.items() if isinstance(v, np.generic)})


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # some built-in functions, such as print, do not say what they take
        pass
    return True
