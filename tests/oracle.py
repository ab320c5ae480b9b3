"""Every op from its definition, in float64 NumPy, with no thought of speed.

The op tests hold each backend against this, so they need no PyTorch. It shares no code with cnnlab,
and test_oracle.py holds it against PyTorch in turn. An op that takes dy returns (y, the gradient of
Σ y·dy by each input).
"""

import math

import numpy as np

# ---- Windows. A `case` is a Case from backends/sliding.py. ----


def _padded(x, case, fill=0.0):
    return np.pad(x, [(0, 0), case.margins(0), case.margins(1), (0, 0)], constant_values=fill)


def _unpadded(x, case):
    (top, _), (left, _) = case.margins(0), case.margins(1)
    return x[:, top : top + case.input[0], left : left + case.input[1]]


def _taps(padded, case):
    """For each place (r, s) in the window, a view of the cell there in every window."""
    for r, s in np.ndindex(case.kernel):
        h, w = r * case.dilation[0], s * case.dilation[1]
        ends = (padded.shape[1] - case.reach(0) + h + 1, padded.shape[2] - case.reach(1) + w + 1)
        yield (r, s), padded[:, h : ends[0] : case.stride[0], w : ends[1] : case.stride[1]]


def conv(case, x, w, b, dy):
    """Each group is a convolution of its own."""
    b, axes = np.broadcast_to(b, len(w)), (3, 0, 0, 3)
    groups = (np.split(a, case.groups, axis) for a, axis in zip((x, w, b, dy), axes, strict=True))
    y, dx, dw, db = zip(*(_one_group(case, *one) for one in zip(*groups, strict=True)), strict=True)
    return np.concatenate(y, 3), np.concatenate(dx, 3), np.concatenate(dw), np.concatenate(db)


def _one_group(case, x, w, b, dy):
    padded = _padded(x, case)
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(w)
    for ((r, s), cells), (_, dcells) in zip(_taps(padded, case), _taps(dx, case), strict=True):
        y += np.tensordot(cells, w[:, r, s].T, 1)
        dcells += np.tensordot(dy, w[:, r, s], 1)
        dw[:, r, s] = np.tensordot(dy, cells, [(0, 1, 2), (0, 1, 2)])
    return y + b, _unpadded(dx, case), dw, dy.sum(axis=(0, 1, 2))


def dense(x, w, b, dy):
    return x @ w.T + b, dy @ w, dy.T @ x, dy.sum(axis=0)


def max_pool(case, x, dy):
    """The first of a window's largest cells wins."""
    padded = _padded(x, case, fill=-np.inf)
    windows, dx = np.stack([cells for _, cells in _taps(padded, case)]), np.zeros_like(padded)
    for index, (_, dcells) in enumerate(_taps(dx, case)):
        dcells += dy * (windows.argmax(axis=0) == index)
    return windows.max(axis=0), _unpadded(dx, case)


def avg_pool(case, x, dy):
    def window_sums(values):
        return sum(cells for _, cells in _taps(_padded(values, case), case))

    inside, dx = window_sums(np.ones_like(x)), _padded(np.zeros_like(x), case)
    for _, dcells in _taps(dx, case):
        dcells += dy / inside
    return window_sums(x) / inside, _unpadded(dx, case)


# ---- Other layers ----


def batch_norm(x, gamma, beta, dy, eps, running=None):
    """With no `running` (mean, variance) it takes the batch's. The chain rule goes step by step."""
    others = tuple(range(x.ndim - 1))
    mean, variance = running or (x.mean(axis=others), x.var(axis=others))
    centred, sigma = x - mean, np.sqrt(variance + eps)
    dx = dy * gamma / sigma
    if not running:
        dvariance = -0.5 * (dy * gamma * centred).sum(axis=others) / sigma**3
        dx = dx + dvariance * 2 * centred / (x.size / x.shape[-1])
        dx = dx - dx.mean(axis=others)
    y = gamma * centred / sigma + beta
    return y, dx, (dy * centred / sigma).sum(axis=others), dy.sum(axis=others)


def group_norm(x, groups, gamma, beta, dy, eps):
    """x is (N, L, C). Each sample's group is normalised as batch norm would a channel."""

    def as_channels(values):
        by_group = values.reshape(*x.shape[:2], groups, -1)
        return by_group.transpose(1, 3, 0, 2).reshape(-1, len(x) * groups)

    def as_samples(values):
        return values.reshape(x.shape[1], -1, len(x), groups).transpose(2, 0, 3, 1).reshape(x.shape)

    x_hat, dx = map(as_samples, batch_norm(as_channels(x), 1, 0, as_channels(dy * gamma), eps)[:2])
    return gamma * x_hat + beta, dx, (dy * x_hat).sum(axis=(0, 1)), dy.sum(axis=(0, 1))


def scale_channels(x, w, dy):
    return x * w, dy * w, (dy * x).reshape(-1, len(w)).sum(axis=0)


def gate(x, g, dy):
    if g.shape == x.shape:
        return x * g, dy * g, dy * x
    return x * g[:, None, None], dy * g[:, None, None], (dy * x).sum(axis=(1, 2))


def _normal_share(x):
    """Φ(x). For x + ih it is Φ(x) + ih times the normal density, which is Φ's definition."""
    share = np.vectorize(math.erfc)(-x.real / np.sqrt(2)) / 2
    density = np.exp(-(x.real**2) / 2) / np.sqrt(2 * np.pi)
    return share + 1j * x.imag * density if np.iscomplexobj(x) else share


def _held(x, low, high):
    return np.where(x.real <= low, low, np.where(x.real >= high, high, x))


ACTIVATIONS = {
    "relu": lambda x, slope: np.where(x.real > 0, x, 0),
    "leaky_relu": lambda x, slope: np.where(x.real > 0, x, slope * x),
    "gelu": lambda x, slope: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "sigmoid": lambda x, slope: (1 + np.tanh(x / 2)) / 2,
    "tanh": lambda x, slope: np.tanh(x),
    "relu6": lambda x, slope: _held(x, 0, 6),
    "exact_gelu": lambda x, slope: x * _normal_share(x),
    "silu": lambda x, slope: x * (1 + np.tanh(x / 2)) / 2,
    "hardswish": lambda x, slope: x * _held(x + 3, 0, 6) / 6,
    "hardsigmoid": lambda x, slope: _held(x + 3, 0, 6) / 6,
}


def activation(function, x, dy, slope=0.0):
    """φ(x + ih) = φ(x) + ih φ′(x) for a tiny h, so no derivative needs to be written down."""
    both = ACTIVATIONS[function](x + 1e-30j, slope)
    return ACTIVATIONS[function](x, slope), dy * both.imag / 1e-30


def _log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def softmax(x, dy):
    y = np.exp(_log_softmax(x))
    jacobian = y[..., None] * (np.eye(x.shape[-1]) - y[..., None, :])
    return y, (dy[..., None] * jacobian).sum(axis=-2)


def product(x, group, dy):
    factors = x.reshape(*dy.shape, group)
    others = [np.delete(factors, i, axis=-1).prod(axis=-1) for i in range(group)]
    return factors.prod(axis=-1), (dy[..., None] * np.stack(others, axis=-1)).reshape(x.shape)


def loss(kind, z, t, smoothing=0.0, class_weights=1.0):
    """The sum of the samples' losses, and its gradient. The targets t are values (N, K)."""
    if kind == "quadratic":
        return np.square(z - t).sum() / 2, z - t
    if kind == "mse":
        return np.square(z - t).sum() / z.shape[1], 2 * (z - t) / z.shape[1]
    if kind == "mae":
        return np.abs(z - t).sum() / z.shape[1], (1.0 * (z > t) - (z < t)) / z.shape[1]
    if kind == "binary_cross_entropy":
        total = (t * np.logaddexp(0, -z) + (1 - t) * np.logaddexp(0, z)).sum()
        return total, ACTIVATIONS["sigmoid"](z, 0) - t
    assert kind == "cross_entropy"
    c = np.broadcast_to(class_weights, z.shape[1:])
    own = np.array([[np.average(c, weights=row) if row.any() else 1.0] for row in t])
    a, log_p = own * ((1 - smoothing) * t + smoothing / z.shape[1]), _log_softmax(z)
    return -(a * log_p).sum(), np.exp(log_p) * a.sum(axis=1, keepdims=True) - a


# ---- Updates. Each changes w in place, and keeps its running averages in the dict `state`. ----


def clip(gradients, max_norm):
    return gradients * min(1, max_norm / (np.linalg.norm(gradients) + 1e-6))


def sgd(w, g, state, lr, weight_decay, momentum, nesterov):
    g = g + weight_decay * w
    v = state["v"] = momentum * state.get("v", 0) + g
    w -= lr * (g + momentum * v if nesterov else v)


def rmsprop(w, g, state, lr, weight_decay, alpha, eps, momentum):
    g = g + weight_decay * w
    s = state["s"] = alpha * state.get("s", 0) + (1 - alpha) * g * g
    v = state["v"] = momentum * state.get("v", 0) + g / (np.sqrt(s) + eps)
    w -= lr * v


def adam(w, g, state, lr, weight_decay, betas, eps, decoupled):
    if decoupled:
        w *= 1 - lr * weight_decay
    else:
        g = g + weight_decay * w
    t = state["t"] = state.get("t", 0) + 1
    m = state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    v = state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
    w -= lr * m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


def muon(w, g, state, lr, weight_decay, momentum, nesterov, steps, renormalize):
    """w and g are matrices. Newton-Schulz is applied to the singular values themselves."""
    v = state["v"] = momentum * state.get("v", 0) + g
    x = g + momentum * v if nesterov else v
    left, s, right = np.linalg.svd(x / (np.linalg.norm(x) + 1e-7), full_matrices=False)
    for _ in range(steps):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    if renormalize:
        w *= np.sqrt(len(w)) / np.linalg.norm(w)
    w -= lr * weight_decay * w + lr * (left * s) @ right
