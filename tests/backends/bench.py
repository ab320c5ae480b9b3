"""A test bench: carries NumPy arrays to a backend, and holds its results against a reference."""

import math

import numpy as np

# The largest error allowed, as a share of the reference's largest value.
TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-12}

ALIGNMENT = 64  # In the flat buffers, each parameter starts at a multiple of this many values.
STALE = 12345.0  # what a gradient's place holds before the op, which must not show afterwards


class Bench:
    def __init__(self, backend, rng):
        self.backend = backend
        self.rng = rng
        self._untouchable = []  # (array, the values it must keep, what to say if it does not)

    def normal(self, *shape, mean=0.0, spread=1.0):
        """Random float64 values that float32 holds exactly, so every precision starts level."""
        return self.rng.normal(mean, spread, shape).astype(np.float32).astype(np.float64)

    def input(self, values):
        """The values on the backend. Each `check` makes sure that no op has changed them."""
        if values is None:
            return None
        values = np.asarray(values)
        if values.dtype.kind == "f":
            values = values.astype(self.backend.dtype)
        array = self.backend.upload(values.copy())
        self._untouchable.append((array, values, "an op changed its input"))
        return array

    def state(self, values):
        """The values as a slice of a flat buffer, for an op to change. Its neighbours must stay."""
        values = np.asarray(values)
        stop = ALIGNMENT + values.size
        flat = self.backend.zeros((stop + ALIGNMENT,))
        margin = np.full(ALIGNMENT, STALE)
        self.backend.write(flat, np.concatenate([margin, values.ravel(), margin]))
        for part in flat[:ALIGNMENT], flat[stop:]:
            self._untouchable.append((part, margin, "an op wrote beside its slice"))
        return flat[ALIGNMENT:stop].reshape(values.shape)

    def place(self, *shape):
        """Where an op writes a parameter's gradient."""
        return self.state(np.full(shape, STALE))

    def check(self, array, expected, *, slack=1, size=None):
        """Errors count against `size`, by default the largest finite value that is expected."""
        expected = np.asarray(expected, np.float64)
        actual = self.backend.download(array)
        assert (actual.shape, actual.dtype) == (expected.shape, self.backend.dtype)
        assert (tuple(array.shape), array.dtype) == (actual.shape, actual.dtype)
        if size is None:
            size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=slack * self.tolerance * size)
        for other, values, complaint in self._untouchable:
            assert np.array_equal(self.backend.download(other), values, equal_nan=True), complaint

    def check_exactly(self, array, expected):
        self.check(array, expected, slack=0)

    @property
    def tolerance(self):
        return TOLERANCE[self.backend.dtype]


def differentiate(torch, function, inputs, dy):
    """(y, the gradient of Σ y·dy by each input), by PyTorch in float64."""
    leaves = [torch.tensor(values, dtype=torch.float64, requires_grad=True) for values in inputs]
    y = function(*leaves)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    return y.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)


def shape_name(shape):
    return "x".join(map(str, shape))


def random_shape(seed, most_values):
    """Two or four axes of any length, as dense layers and convolutions give."""
    rng = np.random.default_rng(seed)
    while True:
        shape = tuple(rng.integers(1, 40, rng.choice([2, 4])).tolist())
        if 8 <= math.prod(shape) <= most_values:
            return shape
