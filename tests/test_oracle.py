"""The oracle of the op tests, against PyTorch in float64."""

import numpy as np
import pytest

from tests import oracle
from tests.backends import test_conv, test_pool, test_update
from tests.backends.bench import differentiate
from tests.backends.sliding import from_torch


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape)


@pytest.fixture
def F(torch):
    return torch.nn.functional


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, 0, 1e-12 * max(np.abs(theirs).max(), 1))


@pytest.mark.parametrize("case", test_conv.CASES.values(), ids=test_conv.CASES)
def test_conv(torch, F, normal, case):
    def conv(x, w, b):
        options = case.stride, 0, case.dilation, case.groups
        return from_torch(F.conv2d(case.to_torch(torch, x), w.permute(0, 3, 1, 2), b, *options))

    *inputs, dy = (normal(*s) for s in (case.x_shape, case.w_shape, [case.filters], case.y_shape))
    assert_same(oracle.conv(case, *inputs, dy), differentiate(torch, conv, inputs, dy))


def test_dense(torch, F, normal):
    *inputs, dy = normal(5, 7), normal(3, 7), normal(3), normal(5, 3)
    assert_same(oracle.dense(*inputs, dy), differentiate(torch, F.linear, inputs, dy))


@pytest.mark.parametrize("case", test_pool.CASES.values(), ids=test_pool.CASES)
def test_pools(torch, F, normal, case):
    def max_pool(x):
        return from_torch(F.max_pool2d(case.to_torch(torch, x, -np.inf), case.kernel, case.stride))

    def with_padding(x):
        return from_torch(F.avg_pool2d(case.to_torch(torch, x), case.kernel, case.stride))

    def avg_pool(x):
        """Dividing by the share of each window that is input leaves the padding out."""
        return with_padding(x) / with_padding(torch.ones_like(x))

    x, dy = normal(*case.x_shape).round(), normal(*case.y_shape)  # whole numbers make ties
    assert_same(oracle.max_pool(case, x, dy), differentiate(torch, max_pool, [x], dy))
    assert_same(oracle.avg_pool(case, x, dy), differentiate(torch, avg_pool, [x], dy))


@pytest.mark.parametrize("from_batch", [True, False])
def test_batch_norm(torch, F, normal, from_batch):
    *inputs, dy = 1 + 2 * normal(3, 4, 5, 6), normal(6), normal(6), normal(3, 4, 5, 6)
    running = None if from_batch else (normal(6), 0.1 + normal(6) ** 2)

    def batch_norm(x, gamma, beta):
        fixed = (None, None) if from_batch else map(torch.tensor, running)
        return F.batch_norm(x.reshape(-1, 6), *fixed, gamma, beta, from_batch, eps=0.01).view_as(x)

    expected = differentiate(torch, batch_norm, inputs, dy)
    assert_same(oracle.batch_norm(*inputs, dy, 0.01, running), expected)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_norm(torch, F, normal, groups):
    def group_norm(x, gamma, beta):
        return F.group_norm(x.transpose(1, 2), groups, gamma, beta, 0.01).transpose(1, 2)

    x, gamma, beta, dy = 1 + 2 * normal(3, 5, 6), normal(6), normal(6), normal(3, 5, 6)
    expected = differentiate(torch, group_norm, [x, gamma, beta], dy)
    assert_same(oracle.group_norm(x, groups, gamma, beta, dy, 0.01), expected)


def test_gates_and_scales(torch, normal):
    x, dy, w, g = normal(2, 3, 4, 5), normal(2, 3, 4, 5), normal(5), normal(2, 5)
    assert_same(oracle.scale_channels(x, w, dy), differentiate(torch, torch.mul, [x, w], dy))
    assert_same(oracle.gate(x, x + 1, dy), differentiate(torch, torch.mul, [x, x + 1], dy))
    expected = differentiate(torch, lambda x, g: x * g.view(2, 1, 1, 5), [x, g], dy)
    assert_same(oracle.gate(x, g, dy), expected)


@pytest.mark.parametrize("function", oracle.ACTIVATIONS)
def test_activations(torch, F, normal, function):
    options = {"leaky_relu": {"negative_slope": 0.2}, "gelu": {"approximate": "tanh"}}

    def activate(x):
        if function == "hardsigmoid":  # the gradient of PyTorch's own has 1/6 only in float32
            return F.relu6(x + 3) / 6
        return getattr(F, function.removeprefix("exact_"))(x, **options.get(function, {}))

    x, dy = np.append(2 * normal(92), [0, -3, 3, 6, -20, 20, -1e4, 1e4]), normal(100)
    assert_same(oracle.activation(function, x, dy, 0.2), differentiate(torch, activate, [x], dy))


def test_softmax_and_product(torch, normal):
    x, dy = 3 * normal(2, 5, 6).round(), normal(2, 5, 6)  # with some factors of 0
    assert_same(oracle.softmax(x, dy), differentiate(torch, lambda x: x.softmax(-1), [x], dy))
    expected = differentiate(torch, lambda x: x.unflatten(-1, (2, 3)).prod(-1), [x], dy[..., :2])
    assert_same(oracle.product(x, 3, dy[..., :2]), expected)


def test_losses(torch, F, normal):
    z, t, weights = 3 * normal(9, 4), np.abs(np.tanh(normal(9, 4))), np.array([0.5, 2, 0, 1])
    target, options = torch.tensor(t), {"reduction": "sum"}
    smoothed = {"reduction": "none", "label_smoothing": 0.2}
    own_weights = target @ torch.tensor(weights) / target.sum(1)
    for kind, total in {
        "quadratic": lambda z: F.mse_loss(z, target, **options) / 2,
        "binary_cross_entropy": lambda z: F.binary_cross_entropy_with_logits(z, target, **options),
        "cross_entropy": lambda z: F.cross_entropy(z, target, **smoothed) @ own_weights,
    }.items():
        assert_same(oracle.loss(kind, z, t, 0.2, weights), differentiate(torch, total, [z], 1.0))


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", options) for options in test_update.SGD_OPTIONS.values()]
    + [(name, one) for name in ("Adam", "AdamW") for one in test_update.ADAM_OPTIONS.values()],
)
def test_optimizers(torch, normal, name, options):
    w, state = normal(30), {}
    theirs = torch.tensor(w)
    optimizer = getattr(torch.optim, name)([theirs], lr=0.1, weight_decay=0.3, **options)
    for _ in range(10):
        theirs.grad = torch.tensor(g := normal(30))
        optimizer.step()
        if name == "SGD":
            oracle.sgd(w, g, state, 0.1, 0.3, **options)
        else:
            oracle.adam(w, g, state, 0.1, 0.3, **options, decoupled=name == "AdamW")
    assert_same([w], [theirs.numpy()])


def test_clip(torch, normal):
    parameter = torch.zeros(30, dtype=torch.float64)
    parameter.grad = torch.tensor(g := normal(30))
    torch.nn.utils.clip_grad_norm_([parameter], 0.25)
    assert_same([oracle.clip(g, 0.25)], [parameter.grad.numpy()])
