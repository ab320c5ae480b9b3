"""Runs a user's own optimizer, one parameter at a time, and keeps what it puts in `state`."""

import dis
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Segment, Shape
from cnnlab.optim.base import Buffers, Optimizer
from cnnlab.support.errors import InputError
from cnnlab.support.log import warn

STATE = "state/"  # starts its tensors' names in a checkpoint
TRIAL_STEPS = 64

State = dict[str, Any]


class _Part(NamedTuple):
    """One parameter. Its arrays are `xp`'s views of the flat buffers."""

    w: Any
    gradient: Any
    lr_factor: float
    decay: float


class OwnUpdate:
    """It needs Python at every step, so a GPU replays the step only up to here."""

    def __init__(
        self,
        optimizer: Optimizer,
        ops: Backend,
        buffers: Buffers,
        segments: Sequence[Segment],
        places: Mapping[str, tuple[int, Shape]],
    ) -> None:
        """`places` has each parameter's start in the buffers, and its shape."""
        _check_rate(optimizer)
        self._optimizer = optimizer
        self._ops = ops
        self._buffers = buffers
        self._parts = {
            name: _Part(
                self._view(buffers.weights, start, shape),
                self._view(buffers.gradients, start, shape),
                segment.lr_factor,
                segment.weight_decay,
            )
            for name, (start, shape) in places.items()
            for segment in segments
            if segment.start <= start < segment.stop
        }
        self._states: dict[str, State] = {name: {} for name in self._parts}
        self._is_examined = not self._parts

    def _view(self, flat: Array, start: int, shape: Shape) -> Any:
        return self._ops.to_xp(flat[start : start + int(np.prod(shape))].reshape(shape))

    def run(self, lr: float) -> None:
        """`lr` is the clock's. A step whose gradient has overflowed in fp16 is left out."""
        ops = self._ops
        loss_scale = self._buffers.loss_scale
        unscale = 1.0 if loss_scale is None else ops.unscale(loss_scale)
        if not unscale:
            return
        moved = False
        try:
            with ops.running_layer(self._optimizer.kind):
                for name, part in self._parts.items():
                    moved |= self._step(part, self._states[name], lr * part.lr_factor, unscale)
                if not self._is_examined:
                    self._examine(moved)
        finally:
            ops.changed(self._buffers.weights)

    def _step(self, part: _Part, state: State, lr: float, unscale: float) -> bool:
        """It says whether `apply` has moved w, as long as that is in doubt."""
        w = part.w
        grad = part.gradient * unscale  # a copy, which `apply` may change or keep
        if part.decay and self._optimizer.decoupled:
            w *= 1 - lr * part.decay
        elif part.decay:
            grad += part.decay * w
        before = None if self._is_examined else w.copy()
        self._apply(w, grad, state, lr)
        return before is not None and bool((w != before).any())

    def _apply(self, w: Any, grad: Any, state: State, lr: float) -> None:
        optimizer = self._optimizer
        settings = dict(vars(optimizer))
        try:
            optimizer.apply(w, grad, state, lr, self._ops.xp)
        except KeyError as error:
            raise InputError(
                f"{optimizer.kind}: apply finds no {error}. Each parameter's state starts empty, "
                f"so write state.setdefault({error}, xp.zeros_like(w))."
            ) from error
        changed = [key for key, value in vars(optimizer).items() if settings.get(key) is not value]
        if changed:
            raise InputError(
                f"{optimizer.kind}: apply changes self.{changed[0]}, which all parameters share "
                f'and no checkpoint holds. Keep it in state["{changed[0]}"].'
            )
        for key, value in state.items():
            if value is w or (w.base is not None and getattr(value, "base", None) is w.base):
                raise InputError(f"{optimizer.kind}: state[{key!r}] is w itself. Keep w.copy().")
            if not (isinstance(key, str) and self._form_of(value)):
                raise InputError(
                    f"{optimizer.kind}: state[{key!r}] is a {type(value).__name__}. A checkpoint "
                    'holds arrays and numbers, each under a name of its own, as in state["v"].'
                )

    # ---- Slips that raise nothing ----

    def _examine(self, moved: bool) -> None:
        """A first step may leave things alone by chance, so a trial has the last word."""
        unused = _all_zero(list(self._states.values()))
        if unused or not moved:
            moved, state = self._trial()
            unused &= _all_zero([state])
        kind = self._optimizer.kind
        if not moved:
            raise InputError(
                f"{kind}: apply leaves w as it was. Change it in place, as in w -= lr * grad. "
                "w = w - lr * grad only makes a new array, and what apply returns is not used."
            )
        for key in sorted(unused):
            warn(
                f"warning: {kind}: state[{key!r}] stays 0. Store its new value with "
                f"state[{key!r}] = …, as assigning to a name of your own leaves state as it was."
            )
        self._is_examined = True

    def _trial(self) -> tuple[bool, State]:
        """Large steps on a copy of each shape of parameter, until one moves."""
        xp = self._ops.xp
        generator = np.random.default_rng(0)
        for start in {part.w.ndim: part.w for part in self._parts.values()}.values():
            w = start.copy()
            state: State = {}
            for _ in range(TRIAL_STEPS):
                self._apply(w, xp.asarray(generator.standard_normal(w.shape), w.dtype), state, 0.1)
                if (w != start).any() and not _all_zero([state]):
                    break
            if (w != start).any():
                return True, state
        return False, {}

    # ---- In a checkpoint ----

    def _form_of(self, value: Any) -> str | None:
        """Each comes back in its form, as 0.9**t has another type for NumPy's t than Python's."""
        if isinstance(value, np.generic | np.ndarray | self._ops.xp.ndarray):
            form = "scalar" if isinstance(value, np.generic) else "array"
            return form if value.dtype.kind in "biuf" else None
        return "number" if isinstance(value, int | float) else None

    def tensors(self) -> dict[str, np.ndarray]:
        """By names such as "state/conv1.weight/array/v"."""
        with self._ops.working():
            return {
                f"{STATE}{name}/{self._form_of(value)}/{key}": _on_host(value)
                for name, state in self._states.items()
                for key, value in state.items()
            }

    def restore(self, tensors: Mapping[str, np.ndarray]) -> None:
        forms = {
            "array": lambda tensor: self._ops.xp.array(tensor),
            "scalar": lambda tensor: tensor[()],
            "number": lambda tensor: tensor.item(),
        }
        states: dict[str, State] = {name: {} for name in self._parts}
        with self._ops.working():
            for path, tensor in tensors.items():
                name, _, rest = path.removeprefix(STATE).partition("/")
                form, _, key = rest.partition("/")
                if name not in states or form not in forms or (form != "array" and tensor.ndim):
                    raise InputError(f"the tensors do not fit the model: {path} is not in it.")
                states[name][key] = forms[form](tensor)
        self._states = states


def _check_rate(optimizer: Optimizer) -> None:
    """With self.lr in place of its argument lr, `apply` would seem to work."""
    code = getattr(type(optimizer).apply, "__code__", None)
    if not code or code.co_argcount != 6 or "lr" not in code.co_names:
        return
    lr = code.co_varnames[4]  # of self, w, grad, state, lr, xp
    uses = (one for one in dis.get_instructions(code) if re.search("FAST|CELL|CLOSURE", one.opname))
    if not any(lr in one.argrepr.split(", ") for one in uses):
        raise InputError(
            f"{optimizer.kind}: apply reads self.lr, which follows neither the schedule nor the "
            "groups. Use the argument lr."
        )


def _on_host(value: Any) -> np.ndarray:
    return value.get() if hasattr(value, "get") else np.array(value)  # CuPy's arrays have `get`


def _all_zero(states: list[State]) -> set[str]:
    """The keys that hold nothing but 0 for every parameter."""
    items = [item for state in states for item in state.items()]
    return {key for key, _ in items} - {key for key, value in items if np.any(value)}
