"""The checks of exercises.ipynb. Each takes a student's class and gives a verdict.

Values are compared with a worked example and with cnnlab's own layer, and gradients with finite
differences. A check stops at the first fault, and goes from the simplest case to the hardest, so
that the case which fails suggests the cause.
"""

import linecache
import logging
import re
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from html import escape
from unittest.mock import patch

import numpy as np

import cnnlab
from cnnlab import layers as L

SOLVED = "Solved."
UNSOLVED = "Not solved yet."
WRONG = "Not right yet."
SLOW_LINES = 20_000  # of Python that run for 16 images. Loops over r and s need far fewer.


@dataclass(repr=False)
class Verdict:
    state: str
    reason: str

    def __bool__(self):
        return self.state == SOLVED

    def __repr__(self):
        return f"{self.state} {self.reason}"

    def _repr_html_(self):
        colour = {SOLVED: "#009e73", UNSOLVED: "#999999", WRONG: "#e69f00"}[self.state]
        style = f"border-left: 4px solid {colour}; padding: 0.3em 0.8em; white-space: pre-wrap"
        return f'<div style="{style}"><b>{self.state}</b> {escape(self.reason)}</div>'


class Fault(Exception):
    """What a check has found. Its text is for the student."""


def exercise(check):
    """Turns what a check returns or raises into a verdict."""

    @wraps(check)
    def judge(cls):
        try:
            with _without_warnings():
                return Verdict(SOLVED, check(cls))
        except Fault as fault:
            return Verdict(WRONG, str(fault))
        except Exception as error:
            return _explain(error, cls)

    return judge


@contextmanager
def _without_warnings():
    """The verdict says once what a warning would say at every trial."""
    logger = logging.getLogger("cnnlab")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _explain(error, cls):
    """Names the student's line. cnnlab may have wrapped its error in one that says more."""
    cause = error.__cause__ or error
    files = {one.__code__.co_filename for one in vars(cls).values() if hasattr(one, "__code__")}
    files.discard("<string>")  # the methods that @dataclass wrote
    steps = traceback.walk_tb(cause.__traceback__)
    own = [(frame, number) for frame, number in steps if frame.f_code.co_filename in files]
    said = str(error) if isinstance(error, cnnlab.Error) else f"{type(error).__name__}: {error}"
    if not own:
        return Verdict(WRONG, said)
    frame, number = own[-1]
    method = frame.f_code.co_name
    if isinstance(cause, NotImplementedError):
        return Verdict(UNSOLVED, f"Write {method}, then run this cell again.")
    line = linecache.getline(frame.f_code.co_filename, number).strip()
    return Verdict(WRONG, f"{method} fails at this line:\n    {line}\n{said}{_shapes(frame, line)}")


def _shapes(frame, line):
    """Those of the arrays that the line names, as most errors come from a wrong one."""
    arrays = dict(frame.f_locals)
    for name, part in getattr(arrays.get("self"), "__dict__", {}).items():
        arrays[f"self.{name}.value"] = getattr(part, "value", None)
    shapes = [
        f"{name} is {array.shape}"
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and re.search(rf"(?<![\w.]){re.escape(name)}\b", line)
    ]
    return f"\nThere, {', '.join(shapes)}." if shapes else ""


# ---- What the checks share ----


def _random(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def _model(layer, shape, *weights):
    model = cnnlab.Model([layer], shape, "quadratic", "numpy", "fp64")
    if weights:
        model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    return model


def _is_close(found, expected, tolerance=1e-5):
    same_shape = np.shape(found) == np.shape(expected)
    return same_shape and np.allclose(found, expected, tolerance, tolerance)


def _require(condition, text):
    if not condition:
        raise Fault(text)


def _require_example(found, expected, hint):
    shown = [np.round(np.squeeze(values), 4).tolist() for values in (found, expected)]
    _require(
        _is_close(found, expected),
        f"For the example above, forward gives {shown[0]} in place of {shown[1]}. {hint}",
    )


def _require_same_outputs(mine, built_in, shape, hint):
    weights = [_random(*value.shape) for value in _model(built_in, shape).state_dict().values()]
    x = _random(3, *shape) - 1
    found, expected = (_model(layer, shape, *weights).forward(x) for layer in (mine, built_in))
    _require(_is_close(found, expected), f"forward differs from cnnlab's own layer. {hint}")


def _require_gradients(layer, shape, **hints):
    """`hints` has a sentence for dx, and one for each parameter."""
    for row in cnnlab.gradcheck(layer, shape).rows:
        name = row.name.rpartition(".")[2]
        what = "dx" if name == "dx" else f"the gradient of the {name}"
        _require(row.ok, f"forward is right, but gradcheck finds {what} wrong. {hints[name]}")


def _dx(model, x, dy, training=True):
    (trace,) = model.trace(x, output_gradient=dy, training=training).values()
    return trace.delta


def _speed(layer):
    """A sentence if training would take too long."""
    model = _model(layer, (32, 32, 8))
    x = _random(16, 32, 32, 8)
    dy = model.forward(x)
    if _lines_run(lambda: _dx(model, x, dy)) < SLOW_LINES:
        return ""
    return " But it is slow, and training will take minutes. Loop only over r and s."


def _lines_run(work):
    """Unlike the time that they take, their number is the same on any computer."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace if count < SLOW_LINES else None

    usual = sys.gettrace()  # a debugger's, perhaps
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(usual)
    return count


def _empty_backward(layer, dy, ctx):
    """Training mode runs backward too, but forward should get its verdict before that exists."""
    for parameter in layer.parameters:
        parameter.grad[...] = 0
    return dy


# ---- The six exercises ----


@exercise
def dense(cls):
    model = _model(cls(3), [2], [[1, 2], [3, 4], [5, 6]], [0, 0, 10])
    hint = "W has a row for each unit, and the bias is added to every sample."
    _require_example(model.forward([[1.0, 2]]), [[5, 11, 27]], hint)
    _require_same_outputs(cls(5), L.Dense(5), [6], hint)
    _require_gradients(
        cls(5),
        [6],
        dx="Each input gets the dy of every unit, times the weight between them.",
        weight="It is a sum over the samples, not a mean, of dy times x.",
        bias="It is the sum of dy over the samples, not their mean.",
    )
    return "The outputs and all three gradients are right."


@exercise
def cross_entropy(cls):
    loss = cls()
    scores = np.log([[0.2, 0.5, 0.1, 0.2], [0.25, 0.25, 0.25, 0.25]])
    target = np.eye(4)[[1, 3]]

    def run(method, output):
        result = method(output.copy(), target.copy(), np)
        _require(result is not None, f"{method.__name__} returns nothing.")
        return result

    hint = "Return one loss for each sample, with the natural logarithm."
    _require_example(run(loss.forward, scores), np.log([2, 4]), hint)
    _require(
        _is_close(run(loss.forward, scores + 3), np.log([2, 4])),
        "Adding 3 to every score must not change the loss. Divide by each row's sum.",
    )
    extreme = scores + np.array([[1000], [-1000]])
    hint = "fails for scores near 1000 or −1000. Subtract each row's largest score first."
    _require(_is_close(run(loss.forward, extreme), np.log([2, 4])), f"forward {hint}")
    _require(
        _is_close(run(loss.forward, 1000 * np.eye(4)[[0, 3]]), [1000, 0]),
        "forward fails where a probability rounds to 0. Simplify its logarithm by hand.",
    )
    gradient = run(loss.backward, scores)
    _require(
        not _is_close(len(scores) * gradient, np.exp(scores) - target),
        "Do not divide the gradient by the number of samples. cnnlab takes the mean.",
    )
    # The softmax only makes gradcheck draw whole labels as the targets.
    _require(
        cnnlab.gradcheck(cnnlab.Model([L.Softmax()], [4], loss, "numpy")).ok,
        "forward is right, but gradcheck finds backward wrong. It needs the probabilities, and "
        "output holds the scores. The true class's gradient is negative.",
    )
    _require(_is_close(run(loss.backward, extreme), gradient), f"backward {hint}")
    return "The loss and its gradient are right, even for huge scores."


@exercise
def conv(cls):
    model = _model(cls(1, 2, 1, 0), (3, 3, 1), np.reshape([1, 2, 3, 4], (1, 2, 2, 1)), [1])
    found = model.forward(np.arange(1.0, 10).reshape(1, 3, 3, 1))
    hint = "Do not flip or transpose the filter, and add the bias once."
    _require_example(found, np.reshape([38, 48, 68, 78], (1, 2, 2, 1)), hint)
    shape = (9, 7, 2)
    for (stride, padding), hint in {
        (1, 0): "Each filter sums over all the channels, and has a bias of its own.",
        (1, 2): "Pad all four sides of each image with zeros.",
        (2, 1): "With a stride, window p starts at row p · stride of the padded image.",
    }.items():
        built_in = L.Conv(5, 3, stride, padding)
        _require_same_outputs(cls(5, 3, stride, padding), built_in, shape, hint)
    for (stride, padding), hint in {
        (3, 0): "Each output stamps its filter, unflipped and times its dy, onto its window.",
        (1, 0): "It is right until windows overlap. There the stamps must add up: use +=.",
        (1, 2): "It is right without padding. Cut the border off all four sides of dx.",
        (2, 1): "It fails with both a stride and padding. Stamp the windows that forward read.",
    }.items():
        _require_gradients(
            cls(5, 3, stride, padding),
            shape,
            dx=hint,
            weight="Sum dy times the padded input over all the samples and all the windows.",
            bias="Sum dy over the samples, the rows and the columns.",
        )
    return f"It is right, with strides and padding too.{_speed(cls(8))}"


@exercise
def max_pool(cls):
    found = _model(cls(2, 1), (2, 3, 1)).forward(np.reshape([1.0, 5, 2, 3, 4, 0], (1, 2, 3, 1)))
    _require_example(found, np.full((1, 1, 2, 1), 5), "Take each window's largest value.")
    shape = (9, 7, 2)
    cases = {
        (2, 2): "Each window's largest input gets all of its dy, and the others get none.",
        (3, 2): "It is right until windows overlap. An input may win several: use +=.",
    }
    for size, stride in cases:
        hint = "Each channel has its own maximum, which may be negative."
        _require_same_outputs(cls(size, stride), L.MaxPool(size, stride), shape, hint)
    for (size, stride), hint in cases.items():
        _require_gradients(cls(size, stride), shape, dx=hint)
    dx = _dx(_model(cls(2, 2), (2, 2, 1)), np.ones((1, 2, 2, 1)), np.ones((1, 1, 1, 1)))
    _require(
        _is_close(dx.sum(), 1),
        f"If a window's values are all equal, dx adds up to {dx.sum():g} times dy. It must add "
        "up to dy, so choose one winner.",
    )
    return f"It is right, with overlapping windows and with ties.{_speed(cls())}"


@exercise
def batch_norm(cls):
    shape = (9, 7, 3)
    x = _random(4, *shape) * [3, 0.5, 0] + [2, -1, 5]  # the last channel has no variance
    dy = _random(*x.shape)[::-1]
    weights = ([2, 3, -1], [1, -1, 0.5], [1, -2, 4], [4, 0.5, 2])
    mine, built_in = (_model(layer, shape, *weights) for layer in (cls(), L.BatchNorm()))
    with patch.object(cls, "backward", _empty_backward):
        _check_batch_statistics(mine, built_in, x)
        _check_running_statistics(mine, built_in, x)
    _require_gradients(
        cls(),
        shape,
        dx="It has three terms, as x also moves the mean and σ. All are multiplied by γ / σ.",
        weight="It is the sum of dy · x̂ over the samples, the rows and the columns.",
        bias="It is the sum of dy over the samples, the rows and the columns.",
    )
    mine, built_in = (_model(layer, shape, *weights) for layer in (cls(), L.BatchNorm()))
    _require(
        _is_close(_dx(mine, x, dy, training=False), _dx(built_in, x, dy, training=False)),
        "Unless ctx.training, the mean and σ do not depend on x, so dx has only its first term.",
    )
    return "It is right in training and in prediction."


def _check_batch_statistics(mine, built_in, x):
    (found,), (expected,) = (one.trace(x, output_gradient=x).values() for one in (mine, built_in))
    _require(np.isfinite(found.output).all(), "A channel with no variance gives NaN. Add eps.")
    _require(
        _is_close(found.output, expected.output),
        "In training, forward differs from cnnlab's own layer. Take each channel's mean and "
        "variance over the samples, the rows and the columns, and put eps under the root.",
    )


def _check_running_statistics(mine, built_in, x):
    def agree():
        """cnnlab corrects the variance by m / (m − 1), which a solution may do or not."""
        pairs = zip(mine.state_dict().values(), built_in.state_dict().values(), strict=True)
        return all(_is_close(found, expected, 0.005) for found, expected in pairs)

    _require(agree(), "The running averages may move only if ctx.learning is true.")
    _require(
        _is_close(mine.forward(x), built_in.forward(x)),
        "Unless ctx.training, forward must use the running mean and the running variance.",
    )
    for model in (mine, built_in):
        cnnlab.Trainer(model, "sgd").step(x, x, lr=0)
    _require(
        agree(),
        "After a training step, the running averages are wrong. Each must move a tenth of the "
        "way (the momentum) towards the batch's mean or variance.",
    )


@exercise
def adam(cls):
    x = _random(8, 4)
    y = _random(8, 1)

    def weights_after(optimizer, steps, inputs):
        model = _model(L.Dense(1), [4], np.zeros((1, 4)), [0])
        trainer = cnnlab.Trainer(model, optimizer)
        for step in range(steps):
            trainer.step(inputs, y, lr=0.1 / (step + 1))
        return model.state_dict()["dense1.weight"]

    def agree(steps, inputs):
        found = weights_after(cls(), steps, inputs)
        return _is_close(found, weights_after(cnnlab.optim.Adam(), steps, inputs))

    first = weights_after(cls(), 1, x)
    _require(first.any(), "The weights do not move. Change w in place, as in w -= step.")
    _require(np.isfinite(first).all(), "The first step gives NaN. Its number t is 1, and v ≥ 0.")
    _require(
        _is_close(abs(first), np.full((1, 4), 0.1)),
        f"The first step is {10 * abs(first).max():.3g} times lr, where it should be lr itself. "
        "Use the argument lr, and correct both averages for starting at 0.",
    )
    _require(agree(1, x), "The first step goes uphill. Subtract it.")
    _require(
        agree(5, x),
        "The first step is right, but later ones are not. Change m and v in place, as in "
        "m[...] = …, so that state keeps them. Use the argument lr, and the step's number.",
    )
    _require(
        agree(1, x * [1, 1, 1e-6, 0]),
        "It fails for gradients that are tiny or 0. Add eps after taking the root.",
    )
    return "It takes the same steps as cnnlab's own Adam."


def remaining(*classes):
    """A sentence that names the exercises still to solve, or "" if there are none."""
    checks = (dense, cross_entropy, conv, max_pool, batch_norm, adam)
    names = [cls.__name__ for check, cls in zip(checks, classes, strict=True) if not check(cls)]
    return f"Nothing is trained yet. First solve {', '.join(names)}." if names else ""
